"""Runs the experiments behind a page of the manual, and makes its tables and figures:

python examples/reproduce.py papers --data DIR

Whatever has been run already is skipped. The runs on slow links need root on Linux.
"""

import argparse
import sys
from pathlib import Path

from reproduction import figures, papers, quality
from reproduction.experiment import Results
from reproduction.launch import can_limit_links, run_benchmark, run_experiments

PAGES = {"papers": papers, "quality": quality}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("page", choices=PAGES)
    add("--data", required=True, help="the folder that holds the unpacked data sets")
    add("--download", action="store_true", help="first fetch the data into that folder")
    add("--output", default="runs/reproduce", type=Path)
    arguments = parser.parse_args()

    page, results = PAGES[arguments.page], Results(arguments.output)
    if page is papers and not can_limit_links():
        print("Leaving out the runs on slow links: benchmarks/network.py fails.", file=sys.stderr)
    data = ["--data", arguments.data]
    run_experiments(page.EXPERIMENTS, results, data + ["--download"] * arguments.download)
    tables = page.tables(results)
    if page is papers:
        tables["Selection time and layer norms"] = run_benchmark("selection", data, results)
        if can_limit_links():
            tables["Slow link"] = run_benchmark("link", [], results)
        figures.draw(results, arguments.output / "figures")
    else:
        figures.draw_peers(results, arguments.output / "figures")
    report = arguments.output / f"{arguments.page}.md"
    report.write_text("\n".join(f"## {title}\n\n{text}" for title, text in tables.items()), "utf-8")
    print(f"The tables are in {report}.")


if __name__ == "__main__":
    main()

# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
C_FILES := $(wildcard csrc/*.c csrc/simd/*.c)
C_HEADERS := $(wildcard csrc/*.h csrc/simd/*.h csrc/simd/*.inc)
C_TESTS := $(wildcard tests/c/*.c)
TWO_RANKS := OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2

.PHONY: demo test test-full test-huge bench reproduce quality lint

demo: .venv/installed
	$(TWO_RANKS) examples/demo.py

test: .venv/installed
	$(BIN)/pytest -q -m "not slow"

# Slower: frameworks, sanitizers, memory and packaging.
test-full: .venv/installed-full
	$(BIN)/pytest -q -m slow
	$(BIN)/pytest -q tests/full

# Needs 16 GB of memory.
test-huge: .venv/installed
	$(BIN)/pytest -q tests/huge

bench: .venv/installed
	$(BIN)/python benchmarks/topk.py
	$(TWO_RANKS) benchmarks/hook.py --method deft exdyna spardl
	$(TWO_RANKS) benchmarks/catchup.py

# With DATA=DIR they read the data sets there. Without, they download them into data/.
DATA_FLAGS = $(if $(DATA),--data "$(DATA)",--data data --download)

reproduce: .venv/installed
	$(BIN)/python examples/reproduce.py papers $(DATA_FLAGS)

quality: .venv/installed
	$(BIN)/python examples/reproduce.py quality $(DATA_FLAGS)

PYTHON_HEADERS = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
C_FLAGS = -std=c11 -Icsrc -isystem $(PYTHON_HEADERS) -DPy_LIMITED_API=0x030A0000

lint: .venv/installed-full
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(C_HEADERS) $(C_TESTS)
	$(BIN)/clang-tidy --quiet $(C_FILES) -- $(C_FLAGS)
	$(CC) $(C_FLAGS) -O3 -Wall -Wextra -Werror -fPIC -shared $(C_FILES) -o /dev/null

.venv/installed: pyproject.toml setup.py $(C_FILES) $(C_HEADERS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[examples,test]"
	touch $@

.venv/installed-full: .venv/installed
	$(BIN)/pip install --quiet --editable ".[lightning,accelerate,transformers,lint]" build
	touch $@

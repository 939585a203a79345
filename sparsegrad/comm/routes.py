"""Spreading something from every rank to every other in stages, with few messages from each.

The ranks are cut into near-equal groups, and each group again, down to single ranks. In a stage,
all members of a group hold the same message, and each hears from one member of every sibling group.
"""

import functools
import itertools
from typing import NamedTuple


class Stage(NamedTuple):
    sources: dict[int, range]  # in rank order: whom this rank hears from, and for which group
    targets: list[int]  # both have this rank itself


@functools.cache
def stages(rank: int, ranks: int, widest: int) -> tuple[Stage, ...]:
    """The fewest stages that each combine at most `widest` groups."""
    depth = next(d for d in itertools.count(1) if widest**d >= ranks)
    members, outermost_first = range(ranks), []
    for left in range(depth, 0, -1):
        count = next(c for c in itertools.count(1) if c**left >= len(members))
        edges = (len(members) * i // count for i in range(count + 1))
        groups = [members[start:stop] for start, stop in itertools.pairwise(edges)]
        members = next(group for group in groups if rank in group)
        outermost_first.append(_stage(rank, groups, groups.index(members)))
    return tuple(reversed(outermost_first))


def _stage(rank: int, groups: list[range], own: int) -> Stage:
    def source(listener: int, its_group: int, group: range) -> int:
        # The shift spreads the extra work of a smaller group over its members.
        place = listener - groups[its_group].start + its_group
        return listener if listener in group else group[place % len(group)]

    everyone = ((peer, index) for index, group in enumerate(groups) for peer in group)
    return Stage(
        sources={source(rank, own, group): group for group in groups},
        targets=[peer for peer, index in everyone if source(peer, index, groups[own]) == rank],
    )

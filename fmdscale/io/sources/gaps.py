"""Laying out the frames that exist, when an acquisition was stopped early, skipped some or has uneven channels.

No frame moves to another time or depth: one that was not taken leaves a gap, which is read as NaN.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fmdscale.kernels.types import Array

GAP = -1

STOPPED = "ends within a time point, as when an acquisition is stopped. That time point is left out."
HAS_GAPS = "lacks some frames, as when a position or a channel is skipped. They are NaN, so the pixels are floats."
_UNEVEN_CHANNELS = "has channels that differ in planes, size or pixel type. Each kind goes into a group of its own."
_UNEVEN_NUMBERS = "starts a stack whose {} numbers are unevenly spaced. They are taken in order."
_SPARSEST = 100  # places for each frame; emptier than that, the numbers do not count captures or planes


class Slot(NamedTuple):
    """The field of view, channel, plane and capture of one frame, numbered as the source numbers them."""

    field: Hashable
    channel: Hashable
    plane: int
    capture: int
    kind: Hashable = None  # channels of different kinds cannot share an array


class Grid(NamedTuple):
    """Channels of one field of view that have the same planes."""

    field: Any
    tables: dict[Any, Array]  # by channel: the index of the slot at each (plane, capture), or `GAP`
    part: int  # 0 for the field's first grid


Notes = list[tuple[int, str]]  # the index of a slot, and a line about its file


def _ticks(numbers: Collection[int]) -> tuple[list[int], bool]:
    """The sorted numbers, with any that a counter skipped filled in, and whether they are evenly spaced."""
    ordered = sorted(numbers)
    steps = {after - before for before, after in pairwise(ordered)}
    if 1 in steps and ordered[-1] - ordered[0] < _SPARSEST * len(ordered):
        return list(range(ordered[0], ordered[-1] + 1)), True
    return ordered, len(steps) < 2


def _ranks(numbers: Collection[int], what: str, example: int, notes: Notes) -> dict[int, int]:
    ticks, is_even = _ticks(numbers)
    if not is_even:
        notes.append((example, _UNEVEN_NUMBERS.format(what)))
    return {number: rank for rank, number in enumerate(ticks)}


def _capture_ranks(slots: Sequence[Slot], stacks: Sequence[list[int]], notes: Notes) -> list[dict[int, int]]:
    """For each stack, the position in time of each of its capture numbers.

    Stacks that have a number in common share one time axis. Any other starts at its own first capture.
    """
    numbers = [{slots[i].capture for i in stack} for stack in stacks]
    uses = Counter(number for own in numbers for number in own)
    sharing = {i for i, own in enumerate(numbers) if any(uses[number] > 1 for number in own)}
    shared = set[int]().union(*(numbers[i] for i in sharing))
    clock = _ranks(shared, "capture", stacks[min(sharing, default=0)][0], notes)
    return [clock if i in sharing else _ranks(own, "capture", stacks[i][0], notes) for i, own in enumerate(numbers)]


def _table(indices: list[int], planes: list[int], captures: list[int], notes: Notes) -> Array:
    table = np.full((max(planes) - min(planes) + 1, max(captures) + 1), GAP)
    table[np.subtract(planes, min(planes)), captures] = indices
    if min(captures) < max(captures) and GAP in table[:, -1] and GAP not in table[:, -2]:
        notes.append((int(table[:, -1].max()), STOPPED))
        return table[:, :-1]
    return table


def grids_of(slots: Sequence[Slot]) -> tuple[list[Grid], Notes]:
    """Sort frames into grids, in the order of their first frames. Of two frames in one place, the later one counts."""
    stacks: dict[tuple[Hashable, Hashable], list[int]] = defaultdict(list)
    depths: dict[Hashable, dict[int, int]] = defaultdict(dict)
    for i, slot in enumerate(slots):
        stacks[slot.field, slot.channel].append(i)
        depths[slot.field].setdefault(slot.plane, i)
    notes: Notes = []
    planes = {field: _ranks(own, "plane", min(own.values()), notes) for field, own in depths.items()}
    clocks = _capture_ranks(slots, list(stacks.values()), notes)
    fields: dict[Hashable, dict[Hashable, dict[Hashable, Array]]] = defaultdict(lambda: defaultdict(dict))
    for ((field, channel), indices), clock in zip(stacks.items(), clocks, strict=True):
        depth = [planes[field][slots[i].plane] for i in indices]
        table = _table(indices, depth, [clock[slots[i].capture] for i in indices], notes)
        fields[field][min(depth), max(depth), slots[indices[0]].kind][channel] = table
    grids = [Grid(field, tables, i) for field, kinds in fields.items() for i, tables in enumerate(kinds.values())]
    notes += [(int(next(iter(grid.tables.values())).max()), _UNEVEN_CHANNELS) for grid in grids if grid.part]
    return grids, notes

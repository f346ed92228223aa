"""Averaging a frame's neighbours in groups, each of which a method sees as one image.

On each side of the frame the groups double in length: the frames at distance 1, 2-3, 4-7, 8-15 and 16-31. So a long
context costs little more than a short one. A stack with both time and depth adds the nearest frame on each side along
its other axis.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.denoise.tiling import Window
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.types import Array, Floats

LEVELS = 5
MOST_NEIGHBOURS = 2**LEVELS - 1  # on each side
GROUPS = 2 * LEVELS + 2
CELL = 32  # the pixels of one square of this side are shifted together

_GROUP = attrgetter("group")

Scaling = tuple[np.float32, np.float32]  # the offset that is taken from a pixel, and the factor for the rest

UNSHIFTED = np.zeros((1, 1, 2), np.int32)


def group_of(lag: int) -> int:
    """The group of the frame that lies ``lag`` frames after this one, or before it if ``lag`` is negative."""
    return 2 * (abs(lag).bit_length() - 1) + (lag > 0)


class Neighbour(NamedTuple):
    """A nearby frame, with the shifts and the gain that lay it onto the frame that is being denoised."""

    pixels: Array  # uint16 or float32, with NaN in its holes
    group: int
    shifts: Array  # (row of cells, column of cells, 2): how far down and right the frame's scene lies in this one
    gain: float  # what brings its light to the frame's


class GroupMeans(NamedTuple):
    """Each group's mean and its number of frames. As the network takes them, 2x2 pixels become four channels."""

    means: Floats  # (group, 4, y / 2, x / 2)
    counts: Floats  # (group, y / 2, x / 2): the fewest frames in any pixel of the block. A mean of none is 0


@inline
def _add_rectangle(
    pixels: Array, source: tuple[int, int], box: tuple[int, int, int, int], scaling: Scaling, sums: Floats, gaps: Floats
) -> None:
    """Add to a ``box`` of the window (top, bottom, left, right) the pixels that lie ``source`` further down and right.

    Indices are unsigned, or the test for negative ones would keep the loops from being vectorised.
    """
    (down, across), (top, bottom, left, right), (offset, gain) = source, box, scaling
    first, end = min(max(left, -across), right), max(min(right, pixels.shape[1] - across), left)
    for y in range(top, bottom):
        start, stop = (first, end) if 0 <= y + down < len(pixels) and first < end else (right, right)
        row, source_row = np.uintp(y), np.uintp(y + down)
        for x in range(start, stop):
            value = (np.float32(pixels[source_row, np.uintp(x + across)]) - offset) * gain
            sums[row, np.uintp(x)] += value if value == value else np.float32(0)
        for x in range(start, stop if isinstance(pixels[0, 0], np.float32) else start):
            gaps[row, np.uintp(x)] += np.float32(np.isnan(pixels[source_row, np.uintp(x + across)]))
        for x in range(left, start):
            gaps[row, np.uintp(x)] += 1
        for x in range(stop, right):
            gaps[row, np.uintp(x)] += 1


@kernel
def _add_shifted(
    pixels: Array, shifts: Array, scaling: Scaling, corner: tuple[int, int], sums: Floats, gaps: Floats
) -> None:
    """Add a neighbour to a window's ``sums``, and count in ``gaps`` where it is out of view or has a hole."""
    (top, left), (height, width) = corner, sums.shape
    last_row, last, y = len(shifts) - 1, shifts.shape[1] - 1, 0
    while y < height:
        row, x = min((top + y) // CELL, last_row), 0
        bottom = height if row == last_row else min((row + 1) * CELL - top, height)
        while x < width:
            cell = min((left + x) // CELL, last)
            down, across = shifts[row, cell, 0], shifts[row, cell, 1]
            while cell < last and shifts[row, cell + 1, 0] == down and shifts[row, cell + 1, 1] == across:
                cell += 1
            right = width if cell == last else min((cell + 1) * CELL - left, width)
            _add_rectangle(pixels, (top + down, left + across), (y, bottom, x, right), scaling, sums, gaps)
            x = right
        y = bottom


@kernel
def _take_mean(sums: Floats, gaps: Floats, members: int, means: Floats, counts: Floats) -> None:
    """Fill in one group's blocks, and clear ``sums`` and ``gaps`` for the next."""
    one, all_members = np.float32(1), np.float32(members)
    for y in range(len(counts)):
        for x in range(counts.shape[1]):
            fewest = all_members
            for place in range(4):
                row, column = np.uintp(2 * y + place // 2), np.uintp(2 * x + place % 2)
                count = all_members - gaps[row, column]
                means[place, y, x], fewest = sums[row, column] / max(count, one), min(fewest, count)
            counts[y, x] = fewest
    for y in range(len(sums)):
        for x in range(sums.shape[1]):
            sums[y, x] = gaps[y, x] = 0


def group_means(
    neighbours: Sequence[Neighbour], window: Window, shape: tuple[int, ...], offset: float, unit: float
) -> GroupMeans:
    """The means in a window of the frame, less ``offset`` and over ``unit``.

    ``shape`` is the window's after padding, and is even. Like the frame's tile, the means are padded by mirroring.
    """
    height, width = (part.stop - part.start for part in window)
    half = shape[0] // 2, shape[1] // 2
    out = GroupMeans(np.zeros((GROUPS, 4, *half), np.float32), np.zeros((GROUPS, *half), np.float32))
    sums, gaps = np.zeros((2, height, width), np.float32)
    corner, padding = (window[0].start, window[1].start), [(0, shape[0] - height), (0, shape[1] - width)]
    for group, grouped in groupby(sorted(neighbours, key=_GROUP), _GROUP):
        members = list(grouped)
        for pixels, _, shifts, gain in members:
            _add_shifted(pixels, shifts, (np.float32(offset), np.float32(gain / unit)), corner, sums, gaps)
        totals = sums, gaps
        if shape != (height, width):
            totals = np.pad(sums, padding, "symmetric"), np.pad(gaps, padding, "symmetric")
            sums[:], gaps[:] = 0, 0
        _take_mean(*totals, len(members), out.means[group], out.counts[group])
    return out

"""Averaging a frame's neighbours in groups, each of which a method sees as one image.

On each side of the frame the groups double in length: the frames at distance 1, 2-3, 4-7, 8-15 and 16-31. So a long
context costs little more than a short one. A stack with both time and depth adds the nearest frame on each side along
its other axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.denoise.tiling import Window
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.types import Array, Floats

LEVELS = 5
MOST_NEIGHBOURS = 2**LEVELS - 1  # on each side
GROUPS = 2 * LEVELS + 2
CELL = 32  # the pixels of one square of this side are shifted together

UNSHIFTED = np.zeros((1, 1, 2), np.int32)


def group_of(lag: int) -> int:
    """The group of the frame that lies ``lag`` frames after this one, or before it if ``lag`` is negative."""
    return 2 * (abs(lag).bit_length() - 1) + (lag > 0)


class Neighbour(NamedTuple):
    """A nearby frame, with the shifts and the gain that lay it onto the frame that is being denoised."""

    pixels: Array  # uint16 or float32, with NaN in its holes
    has_holes: bool
    group: int
    shifts: Array  # (row of cells, column of cells, 2): how far down and right the frame's scene lies in this one
    gain: float  # what brings its light to the frame's


class GroupMeans(NamedTuple):
    """Each group's mean and its number of frames. As the network takes them, 2x2 pixels become four channels."""

    means: Floats  # (group, 4, y / 2, x / 2)
    counts: Floats  # (group, y / 2, x / 2): the fewest frames in any pixel of the block. A mean of none is 0


@inline
def _add_run(source: Array, has_holes: bool, offset: np.float32, gain: np.float32, sums: Floats, gaps: Floats) -> None:
    if has_holes:
        for x in range(len(source)):
            value = (np.float32(source[x]) - offset) * gain
            sums[x] += value if value == value else np.float32(0)
            gaps[x] += np.float32(value != value)
    else:
        for x in range(len(source)):
            sums[x] += (np.float32(source[x]) - offset) * gain


@kernel
def _add_shifted(
    pixels: Array,
    has_holes: bool,
    shifts: Array,
    offset: float,
    gain: float,
    corner: tuple[int, int],
    sums: Floats,
    gaps: Floats,
) -> None:
    """Add a neighbour to a window's ``sums``, and count in ``gaps`` where it is out of view or has a hole."""
    (top, left), (height, width) = corner, pixels.shape
    right, last = left + sums.shape[1], shifts.shape[1] - 1
    for y in range(len(sums)):
        cells, start = shifts[min((top + y) // CELL, len(shifts) - 1)], left
        while start < right:
            cell = min(start // CELL, last)
            down, across = cells[cell, 0], cells[cell, 1]
            while cell < last and cells[cell + 1, 0] == down and cells[cell + 1, 1] == across:
                cell += 1
            stop = right if cell == last else min((cell + 1) * CELL, right)
            first, end = min(max(start, -across), stop), max(min(stop, width - across), start)
            if 0 <= top + y + down < height and first < end:
                source, at = pixels[top + y + down, first + across : end + across], first - left
                _add_run(source, has_holes, np.float32(offset), np.float32(gain), sums[y, at:], gaps[y, at:])
            else:
                first = end = stop
            for x in range(start, first):
                gaps[y, x - left] += 1
            for x in range(end, stop):
                gaps[y, x - left] += 1
            start = stop


@kernel
def _take_mean(sums: Floats, gaps: Floats, members: int, means: Floats, counts: Floats) -> None:
    """Fill in one group's blocks, and clear ``sums`` and ``gaps`` for the next."""
    for y in range(len(sums)):
        line, missing, fewest = sums[y], gaps[y], counts[y // 2]
        for x in range(len(line)):
            missing[x] = np.float32(members) - missing[x]
            line[x] /= max(missing[x], np.float32(1))
        even, odd = means[2 * (y % 2), y // 2], means[2 * (y % 2) + 1, y // 2]
        for x in range(len(line) // 2):
            even[x], odd[x] = line[2 * x], line[2 * x + 1]
            count = min(missing[2 * x], missing[2 * x + 1])
            fewest[x] = min(fewest[x], count) if y % 2 else count
        line[:], missing[:] = 0, 0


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
    for group in range(GROUPS):
        if members := [neighbour for neighbour in neighbours if neighbour.group == group]:
            for pixels, has_holes, _, shifts, gain in members:
                _add_shifted(pixels, has_holes, shifts, offset, gain / unit, corner, sums, gaps)
            totals = sums, gaps
            if shape != (height, width):
                totals = np.pad(sums, padding, "symmetric"), np.pad(gaps, padding, "symmetric")
                sums[:], gaps[:] = 0, 0
            _take_mean(*totals, len(members), out.means[group], out.counts[group])
    return out

"""Holes, the pixels that are not measurements.

They are NaN, infinity, values that the noise model rules out, and the lines of one value that motion correction leaves.
"""

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.noise.vst import lowest_value
from fmdscale.kernels.types import Array, Floats, as_floats

# Noise goes this many photons under the transform's floor less than once in a million pixels.
_IMPOSSIBLE_PHOTONS = 6
_WELL_LIT = 24  # lit pixels in a line: by chance, an equally bright line has none only once in 10^10

LEAST_FINITE = np.finfo(np.float32).min


def least_possible(noise: NoiseModel) -> np.float32:
    """The lowest value that this noise model allows. A lower one is a dead pixel or a border of zeros."""
    least = lowest_value(noise) - _IMPOSSIBLE_PHOTONS * noise.a if noise.a > 0 else -np.inf
    return np.float32(max(least, float(LEAST_FINITE)))


@kernel
def has_holes(frame: Floats, least: np.float32) -> bool:
    pixels, measured = frame.ravel(), 0
    for i in range(len(pixels)):
        measured += (pixels[i] >= least) & (pixels[i] < np.inf)
    return measured < len(pixels)


def find_holes(frame: Floats, least: np.float32) -> Array:
    return np.asarray(~((frame >= least) & (frame < np.inf)))


@inline
def _mean_nearby(frame: Floats, least: np.float32, y: int, x: int, stride: int) -> float:
    height, width = frame.shape
    total, count = 0.0, 0
    for row in range(y - 2 * stride, y + 2 * stride + 1, stride):
        for column in range(x - 2 * stride, x + 2 * stride + 1, stride):
            if 0 <= row < height and 0 <= column < width and least <= frame[row, column] < np.inf:
                total += frame[row, column]
                count += 1
    return total / count if count else np.nan


@kernel
def fill_holes(frame: Floats, least: np.float32, tile: Floats, top: int, left: int, far_value: float) -> None:
    """Fill a tile's holes from the nearest pixels of the whole frame, so that tiling changes nothing."""
    for y in range(tile.shape[0]):
        for x in range(tile.shape[1]):
            if not least <= tile[y, x] < np.inf:
                tile[y, x] = far_value
                for stride in (1, 3, 9):
                    mean = _mean_nearby(frame, least, top + y, left + x, stride)
                    if not np.isnan(mean):
                        tile[y, x] = mean
                        break


@kernel
def _lit_per_line(frame: Floats, fill: np.float32) -> tuple[Array, Array]:
    """How many pixels of each row, and of each column, are not ``fill``."""
    rows, columns = np.zeros(len(frame), np.int32), np.zeros(frame.shape[1], np.int32)
    for y in range(len(frame)):
        for x in range(frame.shape[1]):
            lit = np.int32(frame[y, x] != fill)
            rows[y] += lit
            columns[x] += lit
    return rows, columns


@kernel
def _constant_rows(frame: Floats) -> Floats:
    """The value of each row that holds only one."""
    values, count = np.empty(len(frame), np.float32), 0
    for y in range(len(frame)):
        x = 0
        while x < frame.shape[1] and frame[y, x] == frame[y, 0]:
            x += 1
        if x == frame.shape[1] > 0:
            values[count] = frame[y, 0]
            count += 1
    return values[:count]


def _blank_runs(lit: Array) -> Array:
    """Which lines hold only the fill value, given how many other pixels each has.

    A photon counter in the dark gives lines of zeros by chance. So a run of them counts only beside a well-lit line.
    """
    blank = np.zeros(len(lit), bool)
    if not lit.all():
        edges = np.flatnonzero(np.diff(lit == 0, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            blank[start:stop] = lit[max(start - 1, 0) : stop + 1].max() >= _WELL_LIT
    return blank


def _blank_lines(frame: Floats, constants: Floats) -> Array:
    """A mask of the rows and columns that hold only zeros, or only the commonest of the ``constants``."""
    blank = np.zeros(frame.shape, bool)
    values, counts = np.unique(constants, return_counts=True)
    for fill in {np.float32(0), values[counts.argmax()]}:
        rows, columns = map(_blank_runs, _lit_per_line(frame, fill))
        blank[rows] = blank[:, columns] = True
    return blank


def with_blank_lines_marked(frames: Array) -> Floats:
    """``(..., y, x)`` frames as floats, with NaN in the rows and columns that motion correction filled with one value.

    The input is never changed, and is copied only if it has such lines or is of another type.
    """
    marked = pixels = as_floats(frames)
    for at in np.ndindex(pixels.shape[:-2]):
        constants = np.concatenate([_constant_rows(pixels[at]), _constant_rows(pixels[at].T)])
        if len(constants) and (blank := _blank_lines(pixels[at], constants)).any():
            marked = pixels.copy() if marked is pixels else marked
            marked[at][blank] = np.nan
    return marked


def with_holes_marked(frame: Array, noise: NoiseModel) -> tuple[Floats, bool]:
    """The frame as floats with NaN in its holes, and whether it has any. The input is never changed."""
    pixels, least = with_blank_lines_marked(frame), least_possible(noise)
    if not has_holes(pixels, least):
        return pixels, False
    return np.where(find_holes(pixels, least), np.float32(np.nan), pixels), True

"""Measuring how far the scene has moved between two frames, as a whole and region by region."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

from fmdscale.kernels.filters import box_mean, filter_valid
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.types import Array, Floats, as_floats

REGION = 32  # the side of a region, in thumbnail pixels
SMALLEST_SIDE = 24  # of a frame that can be aligned

_BINOMIAL = as_floats(np.array([1, 5, 10, 10, 5, 1]) / 32)
_LARGEST_THUMBNAIL = 2**18
_BRIGHTEST = 4.0  # noise deviations; contrast is capped, so that one bright object does not steer all around it
_RADIUS = 2  # thumbnail pixels that are searched on each side of the guess
_SIZE = 2 * _RADIUS + 1
_ENERGY, _AREA = _SIZE**2, _SIZE**2 + 1  # where these lie in a region's sums, after the error at each offset
_ATTEMPTS = 3  # searches, each around the best offset of the one before
_NOISE_AREA = 3.0  # thumbnail pixels over which noise is correlated
_SIGNIFICANT = 4.5  # standard errors of a correlation
_CLEAR_PEAK = 6.0


class Displacement(NamedTuple):
    """Down and right, in thumbnail pixels."""

    matches: bool  # whether the frames share a scene at all
    whole: Array  # (2,)
    local: Array  # (rows, columns, 2): what each region adds to that


def halvings(shape: tuple[int, ...]) -> int:
    """How many times a frame is halved for its thumbnail."""
    return max(int(np.ceil(np.log2(shape[0] * shape[1] / _LARGEST_THUMBNAIL) / 2)), 1) if min(shape) >= 256 else 1


def thumbnail(stabilised: Floats) -> Floats:
    """A smaller frame, without the finest scale (mostly noise) and the coarsest (mostly illumination)."""
    small = stabilised
    for _ in range(halvings(stabilised.shape)):
        small = filter_valid(np.pad(small, 2, "symmetric"), _BINOMIAL, 2)
    return as_floats(np.clip(small - box_mean(small, 9), -_BRIGHTEST, _BRIGHTEST))


@inline
def _sum_products(first: Floats, second: Floats, down: int, across: int, line: Floats, sums: Array) -> None:
    """Fill in each region's squared differences at each offset, and both frames' energy and area at the middle one.

    All offsets use the same pixels of ``first``, so that they can be compared. ``line`` is scratch space for one row.
    """
    height, width = first.shape
    left, right = max(_RADIUS - across, 0), min(width - _RADIUS - across, width)
    for row in range(len(sums)):
        top, bottom = max(row * REGION, _RADIUS - down), min((row + 1) * REGION, height, height - _RADIUS - down)
        for offset in range(_ENERGY + 1):
            is_energy = offset == _ENERGY
            further_down = down + (0 if is_energy else offset // _SIZE - _RADIUS)
            further_right = across + (0 if is_energy else offset % _SIZE - _RADIUS)
            for x in range(width):
                line[x] = 0
            for y in range(top, bottom):
                for x in range(left, right):
                    own = first[np.uintp(y), np.uintp(x)]
                    other = second[np.uintp(y + further_down), np.uintp(x + further_right)]
                    line[np.uintp(x)] += own * own + other * other if is_energy else (own - other) * (own - other)
            for column in range(sums.shape[1]):
                start, stop, total = max(column * REGION, left), min((column + 1) * REGION, right), 0.0
                for x in range(start, stop):
                    total += line[np.uintp(x)]
                sums[row, column, offset], sums[row, column, _AREA] = total, max(bottom - top, 0) * max(stop - start, 0)


@inline
def _vertex(errors: Array, best: int, place: int, stride: int) -> float:
    """Where the error is least along one axis, from a parabola through the best offset."""
    if not 0 < place < _SIZE - 1:
        return float(place - _RADIUS)
    before, after = errors[best - stride] - errors[best], errors[best + stride] - errors[best]
    return float(place - _RADIUS + (before - after) / (2 * (before + after) + 1e-30))


@inline
def _best_offset(sums: Array, row: Any, column: Any, reach: Any, pooled: Array) -> tuple[bool, float, float]:
    """Whether the frames correlate beyond chance in the regions within ``reach`` of one, and at which offset best.

    With a reach of 1, the regions around it count for a part. ``pooled`` is scratch space.
    """
    best, share = 0, 0.3 if reach == 1 else 1.0
    for i in range(len(pooled)):
        pooled[i] = 0
        for y in range(max(row - reach, 0), min(row + reach + 1, len(sums))):
            for x in range(max(column - reach, 0), min(column + reach + 1, sums.shape[1])):
                pooled[i] += sums[y, x, i] * (share if y != row else 1.0) * (share if x != column else 1.0)
        best = i if i < _ENERGY and pooled[i] < pooled[best] else best
    if not (1 - pooled[best] / pooled[_ENERGY]) * math.sqrt(pooled[_AREA] / _NOISE_AREA) > _SIGNIFICANT:
        return False, 0.0, 0.0
    return True, _vertex(pooled, best, best // _SIZE, _SIZE), _vertex(pooled, best, best % _SIZE, 1)


@kernel
def _measure(
    first: Floats, second: Floats, down: int, across: int, line: Floats, sums: Array, pooled: Array, local: Array
) -> tuple[bool, float, float]:
    """The displacement of the whole. What each region adds goes into ``local``.

    Constants are passed as ``intp``, since numba would compile a stage again for each literal.
    """
    _sum_products(first, second, down, across, line, sums)
    matches, y, x = _best_offset(sums, np.intp(0), np.intp(0), len(sums) + sums.shape[1], pooled)
    for row in range(len(sums)):
        for column in range(sums.shape[1]):
            found, own_y, own_x = _best_offset(sums, row, column, np.intp(1), pooled)
            local[row, column, 0] = own_y - y if matches and found else 0.0
            local[row, column, 1] = own_x - x if matches and found else 0.0
    return matches, y, x


def displacement(first: Floats, second: Floats, guess: Array) -> Displacement:
    """Where the scene of the first thumbnail lies in the second. It is looked for within a few pixels of ``guess``."""
    regions, down, across = [-(-size // REGION) for size in first.shape], round(guess[0]), round(guess[1])
    scratch = np.empty(first.shape[1], np.float32), np.empty((*regions, _AREA + 1)), np.empty(_AREA + 1)
    local = np.empty((*regions, 2))
    for attempt in range(_ATTEMPTS):
        matches, y, x = _measure(first, second, down, across, *scratch, local)
        if max(abs(y), abs(x)) < 1 or attempt == _ATTEMPTS - 1:
            break
        down, across = down + round(y), across + round(x)
    return Displacement(matches, np.array([down + y, across + x]) * matches, local)


def jump(first: Floats, second: Floats) -> Array:
    """A guess at any distance: the peak of the cross-correlation if that is clear, and else no shift."""
    shape = [fft.next_fast_len(size, real=True) for size in first.shape]
    correlation = fft.irfft2(fft.rfft2(second, shape) * fft.rfft2(first, shape).conj(), shape)
    peak = np.unravel_index(correlation.argmax(), shape)
    if not correlation[peak] > max(_CLEAR_PEAK * correlation.std(), 1.3 * correlation[0, 0]):
        return np.zeros(2)
    return np.array([(at + size // 2) % size - size // 2 for at, size in zip(peak, shape, strict=True)], float)

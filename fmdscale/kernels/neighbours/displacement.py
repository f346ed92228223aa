"""Measuring how far the scene has moved between two frames, as a whole and region by region."""

from typing import NamedTuple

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
def _sum_products(first: Floats, second: Floats, down: int, across: int, errors: Array, energies: Array) -> None:
    """For each region: squared differences at each offset, and both frames' energy and area at the middle one.

    All offsets use the same pixels of ``first``, so that they can be compared.
    """
    height, width = first.shape
    left, right = max(_RADIUS - across, 0), min(width - _RADIUS - across, width)
    if right <= left:
        return
    lines = np.empty((_SIZE * _SIZE + 1, right - left), np.float32)
    for row in range(len(errors)):
        top, bottom = max(row * REGION, _RADIUS - down), min((row + 1) * REGION, height, height - _RADIUS - down)
        lines[:] = 0
        for y in range(top, bottom):
            own = first[y, left:right]
            for offset in range(_SIZE * _SIZE):
                line, other = lines[offset], second[y + down + offset // _SIZE - _RADIUS]
                other = other[left + across + offset % _SIZE - _RADIUS :]
                for x in range(len(own)):
                    line[x] += (own[x] - other[x]) ** 2
            line, other = lines[-1], second[y + down, left + across :]
            for x in range(len(own)):
                line[x] += own[x] ** 2 + other[x] ** 2
        for column in range(errors.shape[1]):
            start, stop = max(column * REGION - left, 0), max(min((column + 1) * REGION, right) - left, 0)
            for offset in range(_SIZE * _SIZE):
                errors[row, column, offset] = lines[offset, start:stop].sum()
            energies[row, column, 0] = lines[-1, start:stop].sum()
            energies[row, column, 1] = max(bottom - top, 0) * max(stop - start, 0)


@inline
def _best_offset(errors: Array, energy: Array) -> tuple[bool, float, float]:
    """Whether the frames correlate beyond chance, and where the error is least, from a parabola through it."""
    best = errors.argmin()
    if not (1 - errors[best] / energy[0]) * np.sqrt(energy[1] / _NOISE_AREA) > _SIGNIFICANT:
        return False, 0.0, 0.0
    found = np.empty(2)
    for axis, (place, stride) in enumerate(((best // _SIZE, _SIZE), (best % _SIZE, 1))):
        found[axis] = place - _RADIUS
        if 0 < place < _SIZE - 1:
            before, after = errors[best - stride] - errors[best], errors[best + stride] - errors[best]
            found[axis] += (before - after) / (2 * (before + after) + 1e-30)
    return True, found[0], found[1]


@inline
def _pooled(values: Array, row: int, column: int) -> Array:
    """A region's sums, with a share of those around it."""
    total = np.zeros(values.shape[2])
    for y in range(max(row - 1, 0), min(row + 2, len(values))):
        for x in range(max(column - 1, 0), min(column + 2, values.shape[1])):
            for i in range(len(total)):
                total[i] += values[y, x, i] * (0.3 if y != row else 1) * (0.3 if x != column else 1)
    return total


@kernel
def _measure(first: Floats, second: Floats, down: int, across: int) -> tuple[bool, Array, Array]:
    rows, columns = -(-first.shape[0] // REGION), -(-first.shape[1] // REGION)
    errors, energies = np.zeros((rows, columns, _SIZE * _SIZE)), np.zeros((rows, columns, 2))
    local, matches, y, x = np.zeros((rows, columns, 2)), False, 0.0, 0.0
    for attempt in range(3):
        errors[:], energies[:] = 0, 0
        _sum_products(first, second, down, across, errors, energies)
        matches, y, x = _best_offset(errors.sum(0).sum(0), energies.sum(0).sum(0))
        if max(abs(y), abs(x)) < 1 or attempt == 2:
            break
        down, across = down + round(y), across + round(x)
    if not matches:
        return False, np.zeros(2), local
    for row in range(rows):
        for column in range(columns):
            found, local_y, local_x = _best_offset(_pooled(errors, row, column), _pooled(energies, row, column))
            if found:
                local[row, column] = local_y - y, local_x - x
    return True, np.array([down + y, across + x]), local


def displacement(first: Floats, second: Floats, guess: Array) -> Displacement:
    """Where the scene of the first thumbnail lies in the second. It is looked for within a few pixels of ``guess``."""
    return Displacement(*_measure(first, second, round(guess[0]), round(guess[1])))


def jump(first: Floats, second: Floats) -> Array:
    """A guess at any distance: the peak of the cross-correlation if that is clear, and else no shift."""
    shape = [fft.next_fast_len(size, real=True) for size in first.shape]
    correlation = fft.irfft2(fft.rfft2(second, shape) * fft.rfft2(first, shape).conj(), shape)
    peak = np.unravel_index(correlation.argmax(), shape)
    if not correlation[peak] > max(_CLEAR_PEAK * correlation.std(), 1.3 * correlation[0, 0]):
        return np.zeros(2)
    return np.array([(at + size // 2) % size - size // 2 for at, size in zip(peak, shape, strict=True)], float)

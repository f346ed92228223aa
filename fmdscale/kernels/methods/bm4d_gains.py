"""Telling change from noise: the gain of each detail along time, in each band of each block.

The gain is Wiener's, ``change / (1 + change)``, where ``change`` estimates the energy of the detail's signal over that
of its noise. It is 0 unless some evidence passes its threshold:

- the detail's energy in the block and those that overlap it;
- its energy over some 50 pixels, which shows a change that is faint but widespread;
- the energy of its sides, and the change in the next longer span. These only hint that the detail changes too;
- the share of the blocks around whose mean differs from that in the adjacent frames. Where most do, the neighbours show
  another scene, and every detail is kept: the block is then that of the frame alone.
"""

from functools import lru_cache

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.bm4d_details import DETAILS, OCTAVE
from fmdscale.kernels.methods.patches import PATCH, STEP
from fmdscale.kernels.neighbours.groups import LEVELS
from fmdscale.kernels.simd import LANES, aligned_zeros, load, maximum, minimum, splat, store
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats, as_floats

_NEAR = np.array([0.21, 0.58, 0.21], np.float32)  # the weights of adjacent blocks
_WIDE = np.array([0.12, 0.24, 0.28, 0.24, 0.12], np.float32)
_WIDE_STEP = 3  # in blocks
REACH = BLOCK + STEP * (len(_NEAR) // 2 + len(_WIDE) // 2 * _WIDE_STEP)

# How much the change grows with each kind of evidence. A steep slope leaves the fine shrinking to BM3D.
_NEAR_SLOPE, _WIDE_SLOPE, _SIDES_SLOPE, _OUTER_SLOPE = 7.5, 0.8, 0.2, 0.015
_MOST_HINTED = 1.2
_OUTER_RELIEF = 4.0  # where the next longer span changes, the near threshold is divided by up to this plus 1
_UNLIKE_THRESHOLD, _UNLIKE_SLOPE = 2.8, 8.0  # for the wide energy in the first band of the first detail
_LEAST_SPECTRUM = 1e-4


def _band_weights() -> Array:
    """From ``(horizontal, vertical)`` frequencies to bands. Higher bands are wider, and the first is the mean alone."""
    centres = np.bincount(OCTAVE, np.arange(BLOCK)) / np.bincount(OCTAVE)
    along_axis = np.exp(-0.5 * ((np.arange(BLOCK)[:, None] - centres) / (0.15 + 0.5 * centres)) ** 2)
    return np.kron(*[along_axis / along_axis.sum(axis=0)] * 2)


def _thresholds() -> Floats:
    """As ``(detail, near or wide or sides, band)``.

    They fall with the number of coefficients in a band. The local ones also fall with the span, since slow change is
    commoner than fast, and a mistake lets less noise through.
    """
    coefficients = 1 / (_band_weights() ** 2).sum(axis=0)
    local = 0.65 ** np.array([*range(LEVELS), 1])[:, None] / coefficients**0.25
    return as_floats(np.stack(np.broadcast_arrays(10.6 * local, 0.8 / coefficients**0.5, 4 * local), axis=1))


_THRESHOLDS = _thresholds()
_MOST_WIDE = 0.4 * _THRESHOLDS[:, 0]  # from one block, so that a bright event does not pass for a wide one


@lru_cache(maxsize=64)
def pooling_for(spectrum_bytes: bytes) -> Floats:
    """The matrix that `excess_energies` takes, for noise of this spectrum."""
    spectrum = np.maximum(np.frombuffer(spectrum_bytes).reshape(BLOCK, BLOCK).T, _LEAST_SPECTRUM)
    return as_floats(_band_weights() / spectrum.reshape(PATCH, 1))


@inline
def _mirrored(index: int, size: int) -> int:
    index %= 2 * size
    return min(index, 2 * size - 1 - index)


@inline
def _weighted_sum(source: Floats, starts: Array, taps: Floats, out: Floats, start: int, length: int) -> None:
    for at in range(0, length, 2 * LANES):
        first = second = splat(0)
        for i in range(len(taps)):
            first += taps[i] * load(source, starts[i] + at)
            second += taps[i] * load(source, starts[i] + at + LANES)
        store(out, start + at, first)
        store(out, start + at + LANES, second)


@kernel
def _smooth_blocks(values: Floats, taps: Floats, step: int) -> Floats:
    """A separable filter over the grid of blocks, which is mirrored at its edges. The taps are ``step`` apart."""
    rows, columns = values.shape[:2]
    size = DETAILS * LANES
    out, line = np.empty_like(values), aligned_zeros(columns * size)
    above, beside = np.empty(len(taps), np.intp), np.empty((columns, len(taps)), np.intp)
    for column, i in np.ndindex(beside.shape):
        beside[column, i] = _mirrored(column + (i - len(taps) // 2) * step, columns) * size
    for row in range(rows):
        for i in range(len(taps)):
            above[i] = _mirrored(row + (i - len(taps) // 2) * step, rows) * columns * size
        _weighted_sum(values, above, taps, line, 0, columns * size)
        for column in range(columns):
            _weighted_sum(line, beside[column], taps, out, (row * columns + column) * size, size)
    return out


@kernel
def _weigh_evidence(near: Floats, wide: Floats, sides: Floats, thresholds: Floats) -> Floats:
    """The gains, which are written over ``near``."""
    for block in range(0, near.size, DETAILS * LANES):
        unlike = _UNLIKE_SLOPE * maximum(splat(wide.flat[block]) - _UNLIKE_THRESHOLD, 0)
        for level in range(DETAILS - 1, -1, -1):
            if level >= LEVELS - 1:  # the second axis and the longest span have no span around them
                outer = splat(0)
            at, limits = block + level * LANES, 3 * level * LANES
            near_limit = load(thresholds, limits) * (outer + 1) / ((_OUTER_RELIEF + 1) * outer + 1)
            hinted = _SIDES_SLOPE * maximum(load(sides, at) - load(thresholds, limits + 2 * LANES), 0)
            change = minimum(hinted + _OUTER_SLOPE * outer, _MOST_HINTED)
            change += _NEAR_SLOPE * maximum(load(near, at) - near_limit, 0)
            change += _WIDE_SLOPE * maximum(load(wide, at) - load(thresholds, limits + LANES), 0)
            outer = change
            if level < LEVELS:
                change = maximum(change, unlike)
            store(near, at, change / (1 + change))
    return near


def gains_of(excess: Floats) -> Floats:
    """From `excess_energies` to the gains that `shrink_details` takes."""
    near, sides = (_smooth_blocks(energies, _NEAR, 1) for energies in excess)
    wide = _smooth_blocks(np.minimum(near, _MOST_WIDE), _WIDE, _WIDE_STEP)
    return _weigh_evidence(near, wide, sides, _THRESHOLDS)

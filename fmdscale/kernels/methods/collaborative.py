"""Collaborative filtering, the core of both stages of BM3D: transform, shrink and aggregate groups.

The vertical transform of a block's columns is shared by every block that holds them, so it is
taken once per pixel and kept in a ring of rows, as ``ring[y, x, frequency]``. A block is then 64
consecutive values, and needs no transpose. Estimates are summed in that same form, and a row is
transformed back when no later group can reach it.
"""

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.patches import PATCH, STEP
from fmdscale.kernels.simd import (
    HALF,
    LANES,
    Eight,
    Vector,
    add_halves,
    aligned_zeros,
    load,
    load_eight,
    load_eight_halves,
    load_halves,
    shuffle,
    splat,
    store,
    store_eight,
    store_halves,
    total,
    transpose,
    where_greater,
)
from fmdscale.kernels.transforms import BLOCK, dct, haar, inverse_dct, inverse_haar
from fmdscale.kernels.types import Array, Floats

GROUP = 16

_KAISER = np.kaiser(BLOCK, 2.0).astype(np.float32)
_SPECTRUM = BLOCK * LANES  # a pair of blocks
_ROOT_HALF = np.float32(0.5**0.5)
_swap_halves = shuffle([*range(HALF, LANES), *range(HALF)])
_set_first = shuffle([LANES, *range(1, LANES)])
_join_halves = shuffle([*range(HALF), *range(LANES + HALF, 2 * LANES)])


@inline
def _forward(x: Eight, wiener: bool) -> Eight:
    return dct(x) if wiener else haar(x)


@inline
def _inverse(x: Eight, wiener: bool) -> Eight:
    return inverse_dct(x) if wiener else inverse_haar(x)


@inline
def _enter_row(image: Floats, y: int, ring: Floats, start: int, wiener: bool) -> None:
    width = image.shape[1]
    for x in range(0, width, LANES):
        columns = transpose(_forward(load_eight(image, y * width + x, width), wiener))
        for i in range(HALF):
            at = start + (x + i) * BLOCK
            store_halves(ring, at, at + HALF * BLOCK, columns[i])


@inline
def _retire_row(sums: Floats, weights: Floats, start: int, y: int, image: Floats, cover: Floats, wiener: bool) -> None:
    width = image.shape[1]
    for x in range(0, width, LANES):
        at = start + x * BLOCK
        rows = _inverse(transpose(load_eight_halves(sums, at, at + HALF * BLOCK)), wiener)
        # A block's weight was put at its corner alone: spread it with the window.
        weight = splat(0)
        for i in range(BLOCK):
            weight += _KAISER[i] * load(weights, LANES + start // BLOCK + x - i)
        for i in range(BLOCK):
            at = (y + i) * width + x
            store(image, at, load(image, at) + _KAISER[i] * rows[i])
            store(cover, at, load(cover, at) + _KAISER[i] * weight)
    sums[start : start + width * BLOCK] = 0
    weights[LANES + start // BLOCK : LANES + start // BLOCK + width] = 0


@inline
def _transform_blocks(ring: Floats, places: Array, group: Floats, wiener: bool) -> None:
    for pair in range(HALF):
        blocks = load_eight_halves(ring, places[pair], places[pair + HALF])
        store_eight(group, pair * _SPECTRUM, LANES, _forward(blocks, wiener))


@inline
def _across_halves(x: Vector) -> Vector:
    """The last level of the group's Haar transform, which is its own inverse."""
    return _ROOT_HALF * _swap_halves(x, x) + _join_halves(_ROOT_HALF, -_ROOT_HALF) * x


@inline
def _along_group(group: Floats, at: int) -> Eight:
    f = haar(load_eight(group, at, _SPECTRUM))
    return (_across_halves(f[0]), *f[1:])


@inline
def _gain(pilot: Vector, level: Vector, wiener: bool) -> Vector:
    energy = pilot * pilot
    return energy / (energy + level) if wiener else where_greater(energy, level, 1, 0)


@inline
def _four_gains(pilot: Vector, level: Vector, wiener: bool) -> Vector:
    a, b, c, d = pilot
    return _gain(a, level, wiener), _gain(b, level, wiener), _gain(c, level, wiener), _gain(d, level, wiener)


@inline
def _shrink_group(group: Floats, pilot: Floats, variance: Floats, strength: Floats, wiener: bool) -> np.float32:
    """Shrink the group's spectrum in place, and give the variance that is left in it."""
    left = splat(0)
    for u in range(BLOCK):
        f = _along_group(group, u * LANES)
        p = _along_group(pilot, u * LANES) if wiener else f
        noise = load_halves(variance, u * BLOCK, u * BLOCK)
        level = strength[1] * noise
        g = _four_gains(p[:4], level, wiener) + _four_gains(p[4:], level, wiener)
        mean_gain = _gain(p[0], _join_halves(strength[0], strength[1]) * noise, wiener)
        if u == 0:
            mean_gain = _set_first(mean_gain, 1)  # the group's brightness is never shrunk
        kept = mean_gain * mean_gain
        for i in range(1, HALF):
            kept += g[i] * g[i]
        left += noise * kept
        coarse = _across_halves(mean_gain * f[0]), g[1] * f[1], g[2] * f[2], g[3] * f[3]
        fine = g[4] * f[4], g[5] * f[5], g[6] * f[6], g[7] * f[7]
        store_eight(group, u * LANES, _SPECTRUM, inverse_haar(coarse + fine))
    return np.float32(total(left))


@inline
def _aggregate(group: Floats, weight: np.float32, places: Array, sums: Floats, weights: Floats, wiener: bool) -> None:
    for pair in range(HALF):
        low, high = places[pair], places[pair + HALF]
        columns = _inverse(load_eight(group, pair * _SPECTRUM, LANES), wiener)
        for i in range(BLOCK):
            add_halves(sums, low + i * BLOCK, high + i * BLOCK, weight * _KAISER[i] * columns[i])
        weights[np.uintp(LANES + (low >> 3))] += weight
        weights[np.uintp(LANES + (high >> 3))] += weight


@inline
def _mean_variance(variances: Floats, block: int, members: Array, nearest: Array, out: Floats) -> None:
    """The noise of a group: the mean, over its members, of that in the nearest block of the grid."""
    a = b = c = d = splat(0)
    for rank in range(GROUP):
        at = (block + nearest[members[rank]]) * PATCH
        a, b = a + load(variances, at), b + load(variances, at + LANES)
        c, d = c + load(variances, at + 2 * LANES), d + load(variances, at + 3 * LANES)
    for i, sums in enumerate((a, b, c, d)):
        store(out, i * LANES, sums * (1 / GROUP))


@kernel
def filter_groups(
    noisy: Floats,
    pilot: Floats,
    matches: Array,
    radius: int,
    variances: Floats,
    strength: Floats,
    wiener: bool,
    sparse: bool,
) -> Floats:
    """One stage: hard thresholding in the Haar basis, or Wiener filtering in the DCT basis.

    ``variances`` are the noise's in that basis, as ``(block, horizontal frequency, vertical frequency)``:
    one block for all, or each block of the grid, row by row.
    ``strength`` multiplies them: one factor for the group's mean block, one for the rest.
    ``sparse`` takes every other group. The width is a multiple of 16.
    """
    height, width = noisy.shape
    rows, columns, _ = matches.shape
    side = 2 * radius + 1
    pitch = (width + 2) * BLOCK  # off a power of two, or all rows would share their cache sets
    ring, pilot_ring, sums = (
        aligned_zeros(side * pitch),
        aligned_zeros(side * pitch if wiener else 0),
        aligned_zeros(side * pitch),
    )
    weights = aligned_zeros(LANES + side * pitch // BLOCK)
    group, pilot_group = aligned_zeros(HALF * _SPECTRUM), aligned_zeros(HALF * _SPECTRUM)
    image, cover = np.zeros_like(noisy), np.zeros_like(noisy)
    offsets, places = np.empty(side * side, np.int32), np.empty(GROUP, np.intp)
    variance, nearest = variances[0].copy(), np.empty(side * side, np.int32)
    for at in range(side * side):
        nearest[at] = (at // side - radius + STEP // 2) // STEP * columns + (at % side - radius + STEP // 2) // STEP
    entered = retired = 0
    for row in range(rows):
        top = row * STEP
        while entered <= min(top + radius, height - BLOCK):
            _enter_row(noisy, entered, ring, entered % side * pitch, wiener)
            if wiener:
                _enter_row(pilot, entered, pilot_ring, entered % side * pitch, wiener)
            entered += 1
        for dy in range(side):
            start = (top + dy - radius) % side * pitch
            for dx in range(side):
                offsets[np.uintp(dy * side + dx)] = start + (dx - radius) * BLOCK
        for column in range(columns):
            if sparse and (row + column) & 1 and 0 < row < rows - 1 and 0 < column < columns - 1:
                continue
            for rank in range(GROUP):
                places[rank] = offsets[matches[row, column, rank]] + column * STEP * BLOCK
            if len(variances) > 1:
                _mean_variance(variances, row * columns + column, matches[row, column], nearest, variance)
            _transform_blocks(ring, places, group, wiener)
            if wiener:
                _transform_blocks(pilot_ring, places, pilot_group, wiener)
                left = _shrink_group(group, pilot_group, variance, strength, True)
            else:
                left = _shrink_group(group, group, variance, strength, False)
            _aggregate(group, np.float32(1) / np.sqrt(left), places, sums, weights, wiener)
        while retired < (top + STEP - radius if row < rows - 1 else entered):
            _retire_row(sums, weights, retired % side * pitch, retired, image, cover, wiener)
            retired += 1
    image /= cover
    return image

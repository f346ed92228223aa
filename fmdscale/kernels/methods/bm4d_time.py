"""Shrinking 8x8 blocks along time (or depth): the first half of `Bm4d`.

A block of the frame is the mean over its whole context plus five details. Each detail is the difference between the
means over two nested spans: the frame less the mean of 3 frames, that less the mean of 7, and so on to 63. Like Haar
wavelets, the details have uncorrelated noise. Where the scene holds still they are noise alone, and are dropped. Where
all are kept, they add up to the frame.

The choice is made in 16 bands of a block's DCT, which fill one vector. A block's transform takes eight vectors, one
for each horizontal frequency. Their low halves hold a detail. Their high halves hold the difference between the frames
that the detail adds before and after, which is further evidence of change.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.denoise.base import Context
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.patches import PATCH, STEP
from fmdscale.kernels.neighbours.groups import LEVELS
from fmdscale.kernels.simd import (
    HALF,
    LANES,
    Eight,
    Vector,
    add_halves,
    aligned_zeros,
    load,
    load_eight,
    load_halves,
    maximum,
    shuffle,
    splat,
    store,
    transpose,
)
from fmdscale.kernels.transforms import BLOCK, dct, inverse_dct
from fmdscale.kernels.types import Array, Floats, as_floats

DETAILS = LEVELS + 1  # the last is the frame less its mean with the neighbours along a second axis
OCTAVE = np.array([0, 1, 2, 2, 3, 3, 3, 3])  # of each DCT frequency; a band is an octave along each axis

NEAR = np.array([0.21, 0.58, 0.21], np.float32)  # weights of adjacent blocks
WIDE = np.array([0.12, 0.24, 0.28, 0.24, 0.12], np.float32)
WIDE_STEP = 3  # in blocks
REACH = BLOCK + STEP * (len(NEAR) // 2 + len(WIDE) // 2 * WIDE_STEP)

LEAST_VARIANCE = np.float32(0.02)  # in squared photons: about one photon in a block
WINDOW = np.sin(np.pi * (np.arange(BLOCK) + 0.5) / BLOCK).astype(np.float32) ** 2


class Rule(NamedTuple):
    near_threshold: float = 14.0
    near_slope: float = 5.5
    wide_threshold: float = 4.5
    wide_slope: float = 1.1
    side_threshold: float = 5.0
    side_weight: float = 3.0
    side_half: float = 1.0
    outer_weight: float = 4.0
    outer_half: float = 1.5
    doubt: float = 0.0
    dof: float = 1.0
    width: float = 0.45
    growth: float = 0.5
    inherit: float = 0.02
    side_slope: float = 0.2
    side_wide: float = 0.0


RULE = Rule()

_PAIR = BLOCK * LANES
_swap_halves = shuffle([*range(HALF, LANES), *range(HALF)])
_join_halves = shuffle([*range(HALF), *range(LANES + HALF, 2 * LANES)])
_interleave = shuffle([side + lane + odd for side in (0, LANES) for lane in range(4) for odd in (0, 12)])
_octave_0, _octave_1, _octave_2, _octave_3 = (shuffle([*(4 * u + OCTAVE).tolist()] * 2) for u in range(4))


@inline
def _by_coefficient(bands: Vector) -> Eight:
    third, fourth = _octave_2(bands, bands), _octave_3(bands, bands)
    return _octave_0(bands, bands), _octave_1(bands, bands), third, third, fourth, fourth, fourth, fourth


@inline
def _transform_sides(means: Floats, level: int, y: int, x: int, out: Floats, start: int) -> None:
    """The DCT of one block in the groups before and after the frame, side by side."""
    width = means.shape[3]
    plane = means.shape[2] * width
    for i in range(BLOCK):
        even = (8 * level + 2 * (i % 2)) * plane + (y + i) // 2 * width + x // 2
        odd = even + plane - 4  # the four values that are wanted come last, so that no load passes the array's end
        before, after = load_halves(means, even, odd), load_halves(means, even + 4 * plane, odd + 4 * plane)
        store(out, start + i * LANES, _interleave(before, after))
    _transform(out, start)


@inline
def _transform(pairs: Floats, start: int) -> None:
    coefficients = dct(transpose(dct(load_eight(pairs, start, LANES))))
    for u in range(BLOCK):
        store(pairs, start + u * LANES, coefficients[u])


@inline
def _split_block(
    tile: Floats, means: Floats, counts: Floats, row: int, column: int, parts: Floats, shares: Floats, light: Floats
) -> None:
    """Fill ``parts`` with a block's details, and last its mean over the whole context.

    ``shares`` gets each part's noise variance over that of one frame, which is 0 for a detail that has no neighbours.
    ``light`` gets the mean intensity of the frames in each detail.
    """
    y, x, mean = row * STEP, column * STEP, DETAILS * _PAIR
    for i in range(BLOCK):
        at = (y + i) * tile.shape[1] + x
        store(parts, mean + i * LANES, load_halves(tile, at, at))
    _transform(parts, mean)
    frames = np.float32(1)
    for turn in range(DETAILS):
        level = (turn + LEVELS) % DETAILS  # the second axis comes first, while the mean is still the frame alone
        before, after = counts[2 * level, row, column], counts[2 * level + 1, row, column]
        weight = np.float32(1) / (frames + before + after)
        shares[level] = (before + after) * weight / frames
        if shares[level] == 0:
            continue
        start, weights = level * _PAIR, _join_halves(before * weight, after * weight)
        _transform_sides(means, level, y, x, parts, start)
        brightness = parts[mean]
        for u in range(BLOCK):
            sides, inner = load(parts, start + u * LANES), load(parts, mean + u * LANES)
            change = weights * (inner - sides)
            detail = change + _swap_halves(change, change)
            store(parts, start + u * LANES, _join_halves(detail, sides - _swap_halves(sides, sides)))
            if level < LEVELS:
                store(parts, mean + u * LANES, inner - detail)
        light[level] = (brightness - parts[start]) / np.float32(BLOCK)
        if level < LEVELS:
            frames += before + after
    shares[DETAILS] = np.float32(1) / frames


@inline
def _band_energies(parts: Floats, start: int, pooling: Floats) -> tuple[Vector, Vector]:
    """Of a detail, and of the difference between its sides. The coefficients are squared in place."""
    for u in range(BLOCK):
        coefficients = load(parts, start + u * LANES)
        store(parts, start + u * LANES, coefficients * coefficients)
    squares = parts[start:]
    details = sides = splat(0)
    for u in range(BLOCK):
        detail = side = splat(0)
        for v in range(BLOCK):
            weights = load(pooling, (u * BLOCK + v) * LANES)
            detail += squares[u * LANES + v] * weights
            side += squares[u * LANES + HALF + v] * weights
        details, sides = details + detail, sides + side
    return details, sides


@kernel
def excess_energies(tile: Floats, means: Floats, counts: Floats, a: float, b: float, pooling: Floats) -> Floats:
    """Each band's energy over that of its noise, less 1, as ``(row, column, detail, detail or sides, band)``."""
    _, rows, columns = counts.shape
    excess = aligned_zeros(rows * columns * DETAILS * 2 * LANES)
    parts = aligned_zeros((DETAILS + 1) * _PAIR)
    shares, light = np.empty(DETAILS + 1, np.float32), np.empty(DETAILS, np.float32)
    for row in range(rows):
        for column in range(columns):
            _split_block(tile, means, counts, row, column, parts, shares, light)
            for level in range(DETAILS):
                if shares[level] == 0:
                    continue
                at = ((row * columns + column) * DETAILS + level) * 2 * LANES
                variance = max(a * light[level] + b, LEAST_VARIANCE)
                details, sides = _band_energies(parts, level * _PAIR, pooling)
                store(excess, at, details * (1 / (variance * shares[level])) - 1)
                before, after = counts[2 * level, row, column], counts[2 * level + 1, row, column]
                if before * after > 0:
                    store(excess, at + LANES, sides * (before * after / (variance * (before + after))) - 1)
    return excess.reshape(rows, columns, DETAILS, 2, LANES)


@inline
def _mirrored(index: int, size: int) -> int:
    return min(max(index, -1 - index), max(min(2 * size - 1 - index, size - 1), 0))


@kernel
def smooth_blocks(values: Floats, taps: Floats, step: int) -> Floats:
    """A separable filter over the first two axes, whose taps are ``step`` apart. The grid is mirrored at its edges."""
    rows, columns = values.shape[:2]
    size = values[0, 0].size
    out, line = aligned_zeros(values.size), aligned_zeros(columns * size)
    starts = np.empty(len(taps), np.intp)
    for row in range(rows):
        for i in range(len(taps)):
            starts[i] = _mirrored(row + (i - len(taps) // 2) * step, rows) * columns * size
        _weighted_sum(values, starts, taps, line, 0, columns * size)
        for column in range(columns):
            for i in range(len(taps)):
                starts[i] = _mirrored(column + (i - len(taps) // 2) * step, columns) * size
            _weighted_sum(line, starts, taps, out, (row * columns + column) * size, size)
    return out.reshape(values.shape)


@inline
def _weighted_sum(source: Floats, starts: Array, taps: Floats, out: Floats, start: int, length: int) -> None:
    for at in range(0, length, 2 * LANES):
        first = second = splat(0)
        for i in range(len(taps)):
            first += taps[i] * load(source, starts[i] + at)
            second += taps[i] * load(source, starts[i] + at + LANES)
        store(out, start + at, first)
        store(out, start + at + LANES, second)


@inline
def _change(near: Floats, wide: Floats, at: int, outer: Vector, spread: Vector, rule: Rule) -> Vector:
    """The energy of a detail's signal over that of its noise. ``outer`` is the same for the next longer span."""
    sides = maximum(load(near, at + LANES) - rule.side_threshold * spread, 0)
    evidence = rule.outer_weight * outer / (outer + rule.outer_half) + rule.side_weight * sides / (
        sides + rule.side_half
    )
    local = maximum(load(near, at) - rule.near_threshold * spread / (1 + evidence), 0)
    return (
        rule.inherit * outer
        + rule.side_slope * sides
        + rule.side_wide * maximum(load(wide, at + LANES) - rule.wide_threshold * 0.25 * spread, 0)
        + rule.near_slope * local
        + rule.wide_slope * maximum(load(wide, at) - rule.wide_threshold * 0.25 * spread, 0)
    )


@inline
def _add_detail(parts: Floats, level: int, gain: Vector) -> None:
    gains = _by_coefficient(gain)
    for u in range(BLOCK):
        at = DETAILS * _PAIR + u * LANES
        store(parts, at, load(parts, at) + gains[u] * load(parts, level * _PAIR + u * LANES))


@kernel
def shrink_details(
    tile: Floats,
    means: Floats,
    counts: Floats,
    a: float,
    b: float,
    near: Floats,
    wide: Floats,
    spread: Floats,
    rule: Rule,
) -> tuple[Floats, Floats]:
    """The tile, and the variance of the noise that is left in each coefficient of each block, if it was white."""
    _, rows, columns = counts.shape
    height, width = tile.shape
    image, cover = np.zeros(tile.size + HALF, np.float32), np.zeros(tile.size + HALF, np.float32)
    variances = np.empty((rows * columns, BLOCK, BLOCK), np.float32)
    parts = aligned_zeros((DETAILS + 1) * _PAIR)
    shares, light = np.empty(DETAILS + 1, np.float32), np.empty(DETAILS, np.float32)
    window = load_halves(WINDOW.copy(), 0, 0)
    for row in range(rows):
        for column in range(columns):
            _split_block(tile, means, counts, row, column, parts, shares, light)
            block = row * columns + column
            left = own = splat(shares[DETAILS])  # the noise's variance, and the frame's weight
            change = splat(0)
            for level in range(LEVELS - 1, -1, -1):
                if shares[level] > 0:
                    change = _change(near, wide, (block * DETAILS + level) * 2 * LANES, change, load(spread, 0), rule)
                    gain = change / (1 + change)
                    _add_detail(parts, level, gain)
                    left, own = (
                        left + gain * (gain + rule.doubt * (1 - gain)) * shares[level],
                        own + gain * shares[level],
                    )
            if shares[LEVELS] > 0:
                change = _change(near, wide, (block * DETAILS + LEVELS) * 2 * LANES, splat(0), load(spread, 0), rule)
                gain = change / (1 + change)
                _add_detail(parts, LEVELS, own * (gain - 1))
                left -= own * own * (1 - gain * gain) * shares[LEVELS]
            lefts = _by_coefficient(left * max(a * parts[DETAILS * _PAIR] / BLOCK + b, LEAST_VARIANCE))
            for u in range(0, BLOCK, 2):
                store(variances, block * PATCH + u * BLOCK, _join_halves(lefts[u], lefts[u + 1]))
            pixels = inverse_dct(transpose(inverse_dct(load_eight(parts, DETAILS * _PAIR, LANES))))
            for i in range(BLOCK):
                at = (row * STEP + i) * width + column * STEP
                add_halves(image, at, tile.size, WINDOW[i] * window * pixels[i])
                add_halves(cover, at, tile.size, WINDOW[i] * window)
    return (image[: tile.size] / cover[: tile.size]).reshape(height, width), variances


def block_counts(counts: Floats) -> Floats:
    """The fewest frames that each group has in any pixel of each block, from those in each 2x2 pixels."""
    cells = np.minimum(counts[:, ::2], counts[:, 1::2])
    cells = np.minimum(cells[:, :-1], cells[:, 1:])
    cells = np.minimum(cells[..., ::2], cells[..., 1::2])
    return as_floats(np.minimum(cells[..., :-1], cells[..., 1:]))


@lru_cache(maxsize=64)
def band_weights(spectrum_bytes: bytes, rule: Rule) -> tuple[Floats, Floats]:
    """The matrix from squared coefficients to the bands' energies, and their standard deviations under noise alone."""
    centres = np.bincount(OCTAVE, np.arange(BLOCK)) / np.bincount(OCTAVE)
    along_axis = np.exp(-0.5 * ((np.arange(BLOCK)[:, None] - centres) / (rule.width + rule.growth * centres)) ** 2)
    weights = np.kron(*[along_axis / along_axis.sum(axis=0)] * 2)
    spectrum = np.maximum(np.frombuffer(spectrum_bytes).reshape(BLOCK, BLOCK).T, 1e-4)
    spread = np.sqrt(2 * (weights**2).sum(axis=0)) * (NEAR @ NEAR)
    return as_floats(weights / spectrum.reshape(PATCH, 1)), as_floats(
        spread.mean() * (spread / spread.mean()) ** rule.dof
    )


def shrink_along_time(tile: Floats, context: Context, rule: Rule = RULE) -> tuple[Floats, Floats]:
    """Average each block over as much of its context as shows the same scene. See `shrink_details` for the result."""
    means, counts, noise = context
    blocks = tile, means, block_counts(counts), float(noise.a), float(noise.b)
    pooling, spread = band_weights(noise.spectrum.astype(float).tobytes(), rule)
    near = smooth_blocks(excess_energies(*blocks, pooling), NEAR, 1)
    return shrink_details(*blocks, near, smooth_blocks(near, WIDE, WIDE_STEP), spread, rule)

"""Splitting 8x8 blocks into details along time (or depth), and putting them together again.

A block of the frame is its mean over the whole context plus five details. Each detail is the difference between the
means over two nested spans: the frame less the mean of 3 frames, that less the mean of 7, and so on to 63. Like Haar
wavelets, the details have uncorrelated noise. Where the scene holds still they are noise alone. A sixth detail is the
frame less its mean with the two neighbours along a second axis.

Details are measured and shrunk in 16 bands of a block's DCT, which fill one vector. A block's transform takes eight
vectors, one for each horizontal frequency. Their low halves hold a detail. Their high halves hold its *sides*: the
difference between the frames that it adds before and after.
"""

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
    shuffle,
    splat,
    store,
    store_eight,
    total,
    transpose,
)
from fmdscale.kernels.transforms import BLOCK, dct, inverse_dct
from fmdscale.kernels.types import Floats, as_floats

DETAILS = LEVELS + 1
OCTAVE = np.array([0, 1, 2, 2, 3, 3, 3, 3])  # of each DCT frequency; a band is an octave along each axis

_LEAST_VARIANCE = np.float32(0.02)  # that of about one photon in a block
_TINY = np.float32(1e-6)
_PAIR = BLOCK * LANES  # the values in a block's eight vectors
_MEAN = DETAILS * _PAIR  # where the mean lies, after the details

# Windows that sum to 1 where blocks overlap: for a block inside the tile, the first, and the last.
_RISE = np.sin(np.pi * (np.arange(STEP) + 0.5) / BLOCK) ** 2
_WINDOWS = as_floats(np.block([[_RISE, 1 - _RISE], [np.ones(STEP), 1 - _RISE], [_RISE, np.ones(STEP)]]))

_swap_halves = shuffle([*range(HALF, LANES), *range(HALF)])
_join_halves = shuffle([*range(HALF), *range(LANES + HALF, 2 * LANES)])
_set_first = shuffle([LANES, *range(1, LANES)])
_spread_first = shuffle([0] * LANES)
_interleave = shuffle([side + lane + odd for side in (0, LANES) for lane in range(4) for odd in (0, 12)])
_octave_0, _octave_1, _octave_2, _octave_3 = (shuffle([*(4 * u + OCTAVE).tolist()] * 2) for u in range(4))


class TileInContext(NamedTuple):
    """A tile and its context, as the kernels take them."""

    tile: Floats
    means: Floats
    counts: Floats  # (group, row, column): the fewest frames in any pixel of a block
    a: np.float32
    b: np.float32


def as_blocks(tile: Floats, context: Context) -> TileInContext:
    counts = np.minimum(context.counts[:, ::2], context.counts[:, 1::2])
    counts = np.minimum(counts[..., ::2], counts[..., 1::2])
    counts = np.minimum(counts[:, :-1], counts[:, 1:])
    counts = np.minimum(counts[..., :-1], counts[..., 1:])
    return TileInContext(
        tile, context.means, as_floats(counts), np.float32(context.noise.a), np.float32(context.noise.b)
    )


@inline
def _by_coefficient(bands: Vector) -> Eight:
    third, fourth = _octave_2(bands, bands), _octave_3(bands, bands)
    return _octave_0(bands, bands), _octave_1(bands, bands), third, third, fourth, fourth, fourth, fourth


@inline
def _variance(first_coefficient: np.float32, a: np.float32, b: np.float32) -> np.float32:
    """Of one frame's noise in a block."""
    return max(a * first_coefficient / np.float32(BLOCK) + b, _LEAST_VARIANCE)


@inline
def _transform(parts: Floats, start: int) -> Eight:
    return dct(transpose(dct(load_eight(parts, start, LANES))))


@inline
def _read_sides(means: Floats, level: int, y: int, x: int, parts: Floats) -> None:
    """Copy one block of the groups before and after the frame, side by side."""
    width = means.shape[3]
    plane = means.shape[2] * width
    for i in range(BLOCK):
        even = (8 * level + 2 * (i & 1)) * plane + (y + i) // 2 * width + x // 2
        odd = even + plane - 4  # the four values that are wanted come last, so that no load passes the array's end
        before, after = load_halves(means, even, odd), load_halves(means, even + 4 * plane, odd + 4 * plane)
        store(parts, level * _PAIR + i * LANES, _interleave(before, after))


@inline
def _split_block(
    blocks: TileInContext, row: int, column: int, parts: Floats, shares: Floats, brightness: Floats
) -> None:
    """Fill ``parts`` with a block's details and then its mean.

    ``shares`` gets each part's noise variance over that of one frame, which is 0 for a detail without neighbours.
    ``brightness`` gets the first coefficient of the mean of each detail's frames.
    """
    tile, means, counts, _, _ = blocks
    y, x = row * STEP, column * STEP
    for i in range(BLOCK):
        at = (y + i) * tile.shape[1] + x
        store(parts, _MEAN + i * LANES, load_halves(tile, at, at))
    store_eight(parts, _MEAN, LANES, _transform(parts, _MEAN))
    frames = np.float32(1)
    for turn in range(DETAILS):
        level = turn - 1 if turn else LEVELS  # the second axis comes first, while the mean is still the frame alone
        before, after = counts[2 * level, row, column], counts[2 * level + 1, row, column]
        weight = np.float32(1) / (frames + before + after)
        shares[level] = (before + after) * weight / frames
        if before + after == 0:
            continue
        start, weights, inner_brightness = level * _PAIR, _join_halves(before, after) * weight, parts[_MEAN]
        _read_sides(means, level, y, x, parts)
        sides = _transform(parts, start)
        for u in range(BLOCK):
            inner = load(parts, _MEAN + u * LANES)
            step = weights * (inner - sides[u])
            detail = step + _swap_halves(step, step)
            store(parts, start + u * LANES, _join_halves(detail, sides[u] - _swap_halves(sides[u], sides[u])))
            if turn:
                store(parts, _MEAN + u * LANES, inner - detail)
        brightness[level] = inner_brightness - parts[start]
        if turn:
            frames += before + after
    shares[DETAILS] = np.float32(1) / frames


@inline
def _band_energies(parts: Floats, start: int, pooling: Floats) -> tuple[Vector, Vector]:
    """Of a detail and of its sides. Their coefficients are squared in place."""
    for u in range(BLOCK):
        coefficients = load(parts, start + u * LANES)
        store(parts, start + u * LANES, coefficients * coefficients)
    details = sides = splat(0)
    for u in range(BLOCK):
        detail = side = splat(0)
        for v in range(BLOCK):
            weights, at = load(pooling, (u * BLOCK + v) * LANES), start + u * LANES + v
            detail += parts[np.uintp(at)] * weights
            side += parts[np.uintp(at + HALF)] * weights
        details, sides = details + detail, sides + side
    return details, sides


@kernel
def excess_energies(blocks: TileInContext, pooling: Floats) -> Floats:
    """Each band's energy over that of its noise, less 1, as ``(details or sides, row, column, detail, band)``.

    ``pooling`` is the matrix from a block's squared coefficients to its bands. What has no neighbours gets 0.
    """
    _, _, counts, a, b = blocks
    _, rows, columns = counts.shape
    size = rows * columns * DETAILS * LANES
    excess, parts = aligned_zeros(2 * size), aligned_zeros(_MEAN + _PAIR)
    shares, brightness = np.empty(DETAILS + 1, np.float32), np.empty(DETAILS, np.float32)
    for row in range(rows):
        for column in range(columns):
            _split_block(blocks, row, column, parts, shares, brightness)
            for level in range(DETAILS):
                if shares[level] == 0:
                    continue
                at, variance = ((row * columns + column) * DETAILS + level) * LANES, _variance(brightness[level], a, b)
                details, sides = _band_energies(parts, level * _PAIR, pooling)
                store(excess, at, details / (variance * shares[level]) - 1)
                before, after = counts[2 * level, row, column], counts[2 * level + 1, row, column]
                if before * after > 0:
                    store(excess, size + at, sides * (before * after / (variance * (before + after))) - 1)
    return np.asarray(excess.reshape(2, rows, columns, DETAILS, LANES))


@inline
def _add_detail(parts: Floats, level: int, gain: Vector) -> None:
    gains = _by_coefficient(gain)
    for u in range(BLOCK):
        at = _MEAN + u * LANES
        store(parts, at, load(parts, at) + gains[u] * load(parts, level * _PAIR + u * LANES))


@inline
def _add_own_shape(parts: Floats, level: int, gain: Vector) -> None:
    """Of what ``gain`` drops from a detail, keep the part that has the shape of the block as it is so far.

    A cell that lights up keeps its outline. The outline's bands may be too weak to stand out of the noise one by one,
    and without them the transient would spill out of the cell. This is kept as far as the block's mean changes.
    """
    dropped = _by_coefficient(_set_first(1 - gain, 0))
    overlap = energy = splat(0)
    for u in range(BLOCK):
        shape = load(parts, _MEAN + u * LANES)
        overlap += dropped[u] * shape * load(parts, level * _PAIR + u * LANES)
        energy += dropped[u] * shape * shape
    growth = _spread_first(gain, gain) * (total(_join_halves(overlap, 0)) / (total(_join_halves(energy, 0)) + _TINY))
    for u in range(BLOCK):
        shape = load(parts, _MEAN + u * LANES)
        store(parts, _MEAN + u * LANES, shape + growth * dropped[u] * shape)


@inline
def _join_block(parts: Floats, shares: Floats, gains: Floats, start: int) -> Vector:
    """Add the shrunk details to the mean. Give each band's noise variance, over that of one frame."""
    left = frame_weight = splat(shares[DETAILS])
    for level in range(LEVELS - 1, -1, -1):
        if shares[level] > 0:
            gain = load(gains, start + level * LANES)
            _add_own_shape(parts, level, gain)
            _add_detail(parts, level, gain)
            # More than the square of the gain, since a detail is more often kept where its noise is large.
            left += 0.5 * gain * (gain + 1) * shares[level]
            frame_weight += gain * shares[level]
    if shares[LEVELS] > 0:
        # The second axis cleans the frame itself, for as much as the frame weighs in the result.
        gain = load(gains, start + LEVELS * LANES)
        _add_detail(parts, LEVELS, frame_weight * (gain - 1))
        left -= frame_weight * frame_weight * (1 - 0.5 * gain * (gain + 1)) * shares[LEVELS]
    return left


@inline
def _window(index: int, count: int) -> int:
    return 1 if index == 0 else 2 if index == count - 1 else 0


@kernel
def shrink_details(blocks: TileInContext, gains: Floats) -> tuple[Floats, Floats]:
    """Multiply the details by ``gains``, which are ``(row, column, detail, band)``, and put the tile together.

    Returns:
        The tile, and the variance of the noise that is left in each block's coefficients, were it white.
    """
    tile, _, counts, a, b = blocks
    _, rows, columns = counts.shape
    image = np.zeros(tile.size + HALF, np.float32)  # the unused halves of vectors go past the tile
    variances = np.empty((rows * columns, BLOCK, BLOCK), np.float32)
    parts, windows = aligned_zeros(_MEAN + _PAIR), _WINDOWS.copy()
    shares, brightness = np.empty(DETAILS + 1, np.float32), np.empty(DETAILS, np.float32)
    for row in range(rows):
        for column in range(columns):
            block = row * columns + column
            _split_block(blocks, row, column, parts, shares, brightness)
            share = _join_block(parts, shares, gains, block * DETAILS * LANES)
            left = _by_coefficient(share * _variance(parts[_MEAN], a, b))
            for u in range(0, BLOCK, 2):
                store(variances, block * PATCH + u * BLOCK, _join_halves(left[u], left[u + 1]))
            pixels = inverse_dct(transpose(inverse_dct(load_eight(parts, _MEAN, LANES))))
            across = load_halves(windows, _window(column, columns) * BLOCK, 0)
            for i in range(BLOCK):
                at = (row * STEP + i) * tile.shape[1] + column * STEP
                add_halves(image, at, tile.size, windows[_window(row, rows), i] * across * pixels[i])
    return image[: tile.size].reshape(tile.shape), variances

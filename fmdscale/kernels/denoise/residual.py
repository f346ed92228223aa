"""Statistics of the residual, the raw frame less its result, that tell noise from lost structure.

None uses a noise model, and none changes with the frame's offset, gain or size. They are taken in tiles of 8x16 pixels,
each in units of its own residual's deviation. Tiles are then averaged twice: evenly, which shows the quiet parts of a
frame, and by their residual's variance, which shows the parts that hold most of the error.
"""

from typing import NamedTuple

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.simd import (
    LANES,
    Eight,
    Vector,
    load,
    load_eight,
    maximum,
    minimum,
    splat,
    store,
    total,
    transpose,
)
from fmdscale.kernels.transforms import BLOCK, dct
from fmdscale.kernels.types import Array, Floats, as_floats

_TILE = BLOCK * LANES
_OVERHANG = 4  # columns to the right of a tile that its fourth differences read
_SPECTRA, _MOMENTS = 3, 15
_TINY = np.float32(1e-12)


class Residual(NamedTuple):
    """What was measured in one frame's residual. ``features`` is the input of the network behind ``harm_risk``."""

    tiles: int  # that were measured; not those that are blank, hold NaN, or were left as they were
    removed: float  # the residual's share of the raw frame's variance at the finest scale, averaged over tiles
    features: Array


@inline
def _spectra(rows: Eight) -> Eight:
    return dct(transpose(dct(rows)))


@inline
def _share_removed(residual: Vector, raw: Vector) -> Vector:
    """How much of each coefficient the denoiser took: from 0 to 1."""
    return minimum(maximum(residual * raw / (raw * raw + _TINY), 0), 1)


@inline
def _fourth_difference(a: Vector, b: Vector, c: Vector, d: Vector, e: Vector) -> Vector:
    """It keeps the variance of white noise, and next to nothing of a scene that the optics have blurred."""
    return (a + e - 4 * (b + d) + 6 * c) * 70**-0.5


@inline
def _along_row(tile: Floats, at: int) -> Vector:
    return _fourth_difference(*load_eight(tile, at, 1)[:5])


@inline
def _add(sums: Floats, at: int, values: Vector, variance: np.float32) -> None:
    """Into the even sum, and into the weighted one that follows it."""
    weighted = at + len(sums) // 2
    store(sums, at, load(sums, at) + values)
    store(sums, weighted, load(sums, weighted) + variance * values)


@inline
def _add_spectra(raw: Floats, residual: Floats, variance: np.float32, sums: Floats) -> None:
    before, taken = _spectra(load_eight(raw, 0, 2 * LANES)), _spectra(load_eight(residual, 0, 2 * LANES))
    for u in range(BLOCK):
        energy = before[u] * before[u]
        _add(sums, u * LANES, taken[u] * taken[u], variance)
        _add(sums, _TILE + u * LANES, energy / (energy + 2), variance)
        _add(sums, 2 * _TILE + u * LANES, _share_removed(taken[u], before[u]), variance)


@inline
def _moments(raw: Floats, residual: Floats, level: float, variance: float, out: Array) -> None:
    """Powers of the residual, also after a 2x2 mean, and what is left of both images at the finest scale."""
    third = fourth = smooth2 = smooth3 = smooth4 = coupling = fine_raw = fine = shares = splat(0)
    for y in range(BLOCK - 1):
        at = 2 * LANES * y
        a, b = load(residual, at), load(residual, at + 1)
        c, d = load(residual, at + 2 * LANES), load(residual, at + 2 * LANES + 1)
        smooth, rough = (a + b + c + d) * 0.5, (a - b - c + d) * 0.5
        square = smooth * smooth
        third, fourth, coupling = third + a * a * a, fourth + a * a * a * a, coupling + smooth * rough * rough
        smooth2, smooth3, smooth4 = smooth2 + square, smooth3 + square * smooth, smooth4 + square * square
    for at in range(0, 2 * _TILE, 2 * LANES):
        store(raw, at, _along_row(raw, at))
        store(residual, at, _along_row(residual, at))
    raw_rows, residual_rows = load_eight(raw, 0, 2 * LANES), load_eight(residual, 0, 2 * LANES)
    for y in range(BLOCK - 4):
        before = _fourth_difference(raw_rows[y], raw_rows[y + 1], raw_rows[y + 2], raw_rows[y + 3], raw_rows[y + 4])
        taken = _fourth_difference(
            residual_rows[y], residual_rows[y + 1], residual_rows[y + 2], residual_rows[y + 3], residual_rows[y + 4]
        )
        share = _share_removed(taken, before)
        fine_raw, fine, shares = fine_raw + before * before, fine + taken * taken, shares + share * share
    for i, sums in enumerate((third, smooth3, coupling, fourth, smooth2, smooth4)):
        out[i] = total(sums) / (_TILE - LANES)
    for i, sums in enumerate((fine, shares)):
        out[6 + i] = total(sums) / (_TILE // 2)
    floor, loudness = np.log((out[6] + 1e-6) / (out[7] + 1e-2)), np.log(variance)
    out[8], out[9], out[10] = min(total(fine) / (total(fine_raw) + _TINY), 1), floor, floor * floor
    out[11], out[12], out[13], out[14] = loudness, level, level * level, level * loudness


@kernel
def _sum_tiles(noisy: Floats, denoised: Floats) -> tuple[Array, Array, Array]:
    """The even and the weighted sums: of the tiles themselves, of their spectra and of their moments."""
    height, width = noisy.shape
    weights, spectra, moments = np.zeros(2), np.zeros(2 * _SPECTRA * _TILE), np.zeros((2, _MOMENTS))
    of_row, of_tile = np.zeros(len(spectra), np.float32), np.zeros(_MOMENTS)
    raw, residual = np.zeros(2 * _TILE, np.float32), np.zeros(2 * _TILE, np.float32)
    for top in range(0, height - BLOCK + 1, BLOCK):
        for left in range(0, width - _OVERHANG if width >= LANES + _OVERHANG else 0, LANES):
            start = top * width + min(left, width - LANES - _OVERHANG)
            first = noisy[top, start - top * width]
            squares = levels = overhang = relief = splat(0)
            for at in range(start, start + BLOCK * width, width):
                change = load(noisy, at) - load(denoised, at)
                squares, levels = squares + change * change, levels + load(denoised, at)
                relief += abs(load(noisy, at) - first)
                overhang += load(noisy, at + _OVERHANG) - load(denoised, at + _OVERHANG)
            variance, level = total(squares) / np.float32(_TILE), total(levels) / np.float32(_TILE)
            if not (total(relief) > 0 and variance > (1e-6 * level) ** 2 and np.isfinite(variance + total(overhang))):
                continue
            scale = np.float32(1) / np.sqrt(variance)
            for y in range(BLOCK):
                for x in (0, _OVERHANG):
                    pixels = load(noisy, start + y * width + x)
                    store(raw, 2 * LANES * y + x, (pixels - level) * scale)
                    store(residual, 2 * LANES * y + x, (pixels - load(denoised, start + y * width + x)) * scale)
            _add_spectra(raw, residual, variance, of_row)
            _moments(raw, residual, np.float64(level), np.float64(variance), of_tile)
            for side, weight in enumerate((1.0, np.float64(variance))):
                weights[side] += weight
                for i in range(_MOMENTS):
                    moments[side, i] += weight * of_tile[i]
        spectra += of_row
        of_row[:] = 0
    return weights, spectra, moments


def measure_residual(noisy: Array, denoised: Array) -> Residual:
    """``features`` is empty if no tile could be measured."""
    weights, spectra, moments = _sum_tiles(as_floats(noisy), as_floats(denoised))
    if not weights[0]:
        return Residual(0, np.nan, np.empty(0))
    # A tile is two blocks, and coefficients are pooled in squares of four.
    bands = spectra.reshape(2, _SPECTRA, 4, 2, 2, 4, 2).mean(axis=(3, 4, 6)) / weights[:, None, None, None]
    bands[:, :2] = np.log(bands[:, :2] + 1e-4)
    means = moments / weights[:, None]
    odd, even, (removed, floor, floor_square, loudness, level, level_square, both) = np.split(means.T, [3, 8])
    variance = weights[1] / weights[0]
    contrast = np.maximum(level_square - level**2, 0) + variance
    features = (
        bands.ravel(),
        np.arcsinh(odd).ravel(),
        np.log(even + 1e-4).ravel(),
        removed,
        floor,
        np.sqrt(np.maximum(floor_square - floor**2, 0)),
        loudness - np.log(variance),
        np.log(contrast / variance),
        (both - level * loudness) / np.sqrt(contrast),
    )
    return Residual(int(weights[0]), float(removed[0]), np.concatenate(features))

"""Putting back the spots that a denoiser erased, although the raw frame shows them.

What a denoiser removes should be noise alone. A matched filter for spots runs over that residual, and around each
place where it responds more than the noise model explains, the smoothed residual is added back to the result.

Planes are flat buffers of rows, ``pitch`` apart and padded with zeros, so that a filter needs no case for the edges.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.noise.model import NoiseModel, filtered_variance
from fmdscale.kernels.simd import LANES, Vector, load, maximum, minimum, splat, sqrt, store, total, where_greater
from fmdscale.kernels.threads import parallel_map
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Floats, as_floats

_SPOT_SIGMAS = 1.2, 2.4  # in pixels; between them, they match spots from 0.7 to 4 within a tenth or so
_WINDOW = 1.25, 2.9  # in spot sigmas along each axis: between these, what is put back falls from all to none

# In standard deviations past the threshold. The share that is put back grows as a square, so that a doubtful peak
# keeps its rank among the others and adds next to no noise.
_FADE = 2.0
_DARK_HANDICAP = 1.0  # in standard deviations: dark spots are rarer than bright ones
_SKEW = 1.5  # of a photomultiplier's noise, over that of a photon count
_LEAST_PHOTONS = np.float32(0.15)  # for the variance, or each photon in the dark would be a spot
_RAW_SHARE = np.float32(0.25)  # of the variance that the raw pixel implies
_BAND = 128  # rows that are searched at a time
_HALO = 14  # rows that reach a band, through the wider filter and its window


class _Noise(NamedTuple):
    """The noise model's variance, ``a * mean + b``, and its skew."""

    a: float
    b: float
    skew: float  # its third moment over its second


class _Filter(NamedTuple):
    """The matched filter for spots of one size, and the window in which such a spot is put back."""

    taps: Floats  # once they smooth the residual, and twice they are the matched filter
    window: Floats
    deviation: float  # of the matched filter's response to noise of unit variance


@lru_cache(maxsize=256)
def _matched_filter(sigma: float, spectrum_bytes: bytes) -> _Filter:
    radius, reach = round(1.7 * sigma), int(_WINDOW[1] * sigma)
    taps = np.exp(-((np.arange(-radius, radius + 1) / sigma) ** 2))
    taps /= taps.sum()
    window = np.interp(abs(np.arange(-reach, reach + 1)) / sigma, _WINDOW, (1, 0))
    twice = np.convolve(taps, taps)
    variance = filtered_variance(np.frombuffer(spectrum_bytes).reshape(BLOCK, BLOCK), twice)
    least = (twice @ twice) ** 2 / 4  # a spectrum that was estimated can be near zero by mistake
    return _Filter(as_floats(taps), as_floats(window), math.sqrt(max(variance, least)))


@inline
def _standardise(
    noisy: Floats, denoised: Floats, a: np.float32, b: np.float32, residuals: Floats, deviations: Floats
) -> None:
    """One row's residual in standard deviations, and those deviations. Both are zero in holes."""
    for x in range(len(noisy)):
        # Beside a very bright edge the result can be far too dark, and would then claim a tiny deviation.
        deviation = np.sqrt(max(a * denoised[x] + b, _RAW_SHARE * (a * noisy[x] + b), _LEAST_PHOTONS * a * a))
        residual = (noisy[x] - denoised[x]) / deviation
        known = abs(residual) < np.float32(np.inf)
        residuals[x], deviations[x] = residual if known else np.float32(0), deviation if known else np.float32(0)


@inline
def _gather(held: Vector, weight: float, values: Vector, dilate: bool) -> Vector:
    return maximum(held, weight * values) if dilate else held + weight * values


@inline
def _filter(plane: Floats, taps: Floats, pitch: int, scratch: Floats, out: Floats, dilate: bool) -> None:
    """A separable filter. With ``dilate``, it takes the largest of the weighted pixels in place of their sum."""
    radius = len(taps) // 2
    for source, target, stride in ((plane, scratch, 1), (scratch, out, pitch)):
        for at in range(_HALO // 2 * pitch, len(plane) - _HALO // 2 * pitch, 2 * LANES):
            left = right = splat(0)
            for i in range(len(taps)):
                start = at + (i - radius) * stride
                left = _gather(left, taps[i], load(source, start), dilate)
                right = _gather(right, taps[i], load(source, start + LANES), dilate)
            store(target, at, left)
            store(target, at + LANES, right)


@inline
def _share(score: Vector, skew: float, deviation: Vector, threshold: float) -> Vector:
    """How much to put back for a response of ``score`` deviations. A square root takes the skew out of it."""
    if total(where_greater(maximum(score, -_DARK_HANDICAP - score), threshold, 1, 0)) == 0:
        return splat(0)
    bright = 2 * score / (1 + sqrt(1 + abs(score) * skew / deviation))
    share = minimum(maximum(maximum(bright, -_DARK_HANDICAP - score) - threshold, 0) * (1 / _FADE), 1)
    return where_greater(deviation, 0, share * share, 0)


@kernel
def _restore_band(
    noisy: Floats, above: Floats, band: Floats, below: Floats, noise: _Noise, matched: _Filter, threshold: float
) -> None:
    """Change ``band`` of the result in place. ``noisy`` also covers the rows ``above`` and ``below`` it."""
    (a, b, skew), (taps, window, deviation) = noise, matched
    pitch = -(-(noisy.shape[1] + _HALO) // (2 * LANES)) * 2 * LANES
    top = _HALO + _HALO // 2
    planes = np.zeros((4, (len(band) + 2 * top) * pitch), np.float32)
    values, deviations, smoothed, scratch = planes[0], planes[1], planes[2], planes[3]
    y = 0
    for rows in (above, band, below):
        for row in rows:
            at = (top - len(above) + y) * pitch
            _standardise(noisy[y], row, np.float32(a), np.float32(b), values[at:], deviations[at:])
            y += 1
    _filter(values, taps, pitch, scratch, smoothed, False)
    _filter(smoothed, taps, pitch, scratch, values, False)
    for at in range(0, len(values), LANES):
        score = load(values, at) * (1 / deviation)
        store(values, at, _share(score, deviation * skew, load(deviations, at), threshold))
    _filter(values, window, pitch, scratch, values, True)
    for y in range(len(band)):
        at = (top + y) * pitch
        row, shares, residuals, scales = band[y], values[at:], smoothed[at:], deviations[at:]
        for x in range(len(row)):
            row[x] += shares[x] * residuals[x] * scales[x]


def _restore_at_scale(noisy: Floats, denoised: Floats, noise: _Noise, matched: _Filter, threshold: float) -> None:
    def restore(band: tuple[int, Floats, Floats]) -> None:
        top, above, below = band
        raw, own = noisy[top - len(above) : top + _BAND + len(below)], denoised[top : top + _BAND]
        _restore_band(raw, above, own, below, noise, matched, threshold)

    # Each band sees its neighbours as they were, so the order in which bands are done changes nothing.
    bands = [
        (top, denoised[max(top - _HALO, 0) : top].copy(), denoised[top + _BAND : top + _BAND + _HALO].copy())
        for top in range(0, len(noisy), _BAND)
    ]
    parallel_map(restore, bands)


def _apparent_skew(noisy: Floats, denoised: Floats) -> float:
    """The residual's third moment over its second. A flat field's model has no gain, yet its noise is still skewed."""
    rows = slice(None, None, max(noisy.size >> 18, 1))
    residual = np.nan_to_num(noisy[rows].astype(float) - denoised[rows], posinf=0, neginf=0)
    squares = residual * residual
    return max(float((squares * residual).sum() / squares.sum()), 0.0) if squares.any() else 0.0


def restore_spots(noisy: Floats, denoised: Floats, noise: NoiseModel, threshold: float) -> None:
    """Add what stands out of the residual to ``denoised``, in place. NaN in ``denoised`` marks a hole.

    Nothing is put back under ``threshold`` standard deviations of the noise, and all from two more.
    """
    spectrum = noise.spectrum.astype(float).tobytes()
    figures = _Noise(float(noise.a), float(noise.b), _SKEW * float(noise.a) or _apparent_skew(noisy, denoised))
    for sigma in _SPOT_SIGMAS:
        _restore_at_scale(noisy, denoised, figures, _matched_filter(sigma, spectrum), float(threshold))

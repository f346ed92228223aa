"""Comparing a frame, and what a denoiser removed from it, with the noise that the model predicts."""

import math

import numpy as np

from fmdscale.kernels.denoise.holes import least_possible
from fmdscale.kernels.denoise.tiling import middle
from fmdscale.kernels.jit import kernel
from fmdscale.kernels.noise.model import NoiseModel, filtered_variance
from fmdscale.kernels.types import Array, Floats, as_floats

# In standard errors of the mean. A fainter signal counts as this large, so that a shift of 0.5% is at least three.
_FAINTEST = 600

_CURVATURE = np.array([1, -2, 1]) / 6**0.5  # a filter that keeps the variance of white noise
_PATCH = 32
_MEDIAN_SQUARE = 0.455  # of a normal deviate
_ROUNDING = 1e-4  # of a value: a smaller deviation is not noise


@kernel
def _sums(noisy: Floats, denoised: Floats, least: np.float32) -> Array:
    """Over the measured pixels: their count, and the sums of their values, changes and squared changes."""
    sums = np.zeros((4, noisy.shape[1]))
    for y in range(len(noisy)):
        for x in range(noisy.shape[1]):
            change = np.float64(denoised[y, x]) - noisy[y, x]
            known = np.isfinite(change) & (noisy[y, x] >= least)
            sums[0, x] += known
            sums[1, x] += noisy[y, x] if known else np.float32(0)
            sums[2, x] += change if known else 0.0
            sums[3, x] += change * change if known else 0.0
    return sums


def compare_with_model(noisy: Array, denoised: Array, noise: NoiseModel) -> tuple[float, float]:
    """The mean's shift as a share of the signal, and the residual's variance over the model's. Holes do not count."""
    sums = _sums(as_floats(noisy), as_floats(denoised), least_possible(noise)).sum(axis=1)
    with np.errstate(all="ignore"):
        mean, shift, removed = sums[1:] / sums[0]
        variance = max(noise.a * mean + noise.b, np.float64(0))
        offset = 0.0 if math.isnan(noise.offset) else noise.offset
        signal = np.fmax(abs(mean - offset), _FAINTEST * np.sqrt(variance / sums[0]))
        return shift / signal if shift else shift, removed / variance if variance else np.nan


def is_blank(frame: Array) -> bool:
    """Whether it has at most one value, NaN aside."""
    return not np.fmax.reduce(frame, None) > np.fmin.reduce(frame, None)


def noise_exceeds(frame: Array, noise: NoiseModel) -> bool:
    """Whether a twentieth of the frame's middle is over twice as noisy as a model of constant variance says.

    An unknown model counts as no noise. Each patch is judged by its median, so spots and edges do not count.
    """
    pixels = as_floats(frame[middle(frame.shape, 512)])
    rows, columns = ((size - 2) // _PATCH for size in pixels.shape)
    if min(rows, columns) < 1:
        return False
    expected = noise.b * max(filtered_variance(noise.spectrum, _CURVATURE), 0.1) if noise.is_noisy else 0.0
    with np.errstate(all="ignore"):
        fine = np.diff(np.diff(pixels, 2, axis=0), 2, axis=1) / 6
        loud = fine**2 > _MEDIAN_SQUARE * np.maximum(2 * expected, (_ROUNDING * pixels[1:-1, 1:-1]) ** 2)
    shares = loud[: rows * _PATCH, : columns * _PATCH].reshape(rows, _PATCH, columns, _PATCH).mean(axis=(1, 3))
    return bool(np.mean(shares > 0.5) > 0.05)

"""Keeping a denoised frame true to its measurements.

Real variance is not exactly linear in the mean, so the VST leaves a bias of a percent or two. What
a denoiser removes should have no coarse structure: any that it has is added back.
"""

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.types import Array, Floats, as_floats

_CELL = 16
_BLURRED = (3 / 8) ** 2  # the share of a cell's variance that `_blur` leaves
_MOST_DEVIATIONS = np.float32(6)


@kernel
def _limit(noisy: Floats, denoised: Floats, a: np.float32, b: np.float32) -> Floats:
    for i in range(len(noisy)):
        most = _MOST_DEVIATIONS * np.sqrt(max(a * max(noisy[i], denoised[i]) + b, np.float32(0)) + a * a)
        change = denoised[i] - noisy[i]
        denoised[i] = noisy[i] + np.copysign(most, change) if abs(change) > most else denoised[i]
    return denoised


def within_noise(noisy: Floats, denoised: Floats, noise: NoiseModel) -> Floats:
    """No pixel moves by more than noise could have moved it, however little a method expects its contrast."""
    flat = _limit(as_floats(noisy).ravel(), as_floats(denoised).ravel(), np.float32(noise.a), np.float32(noise.b))
    return flat.reshape(noisy.shape)


@inline
def _cell_residuals(noisy: Floats, denoised: Floats) -> tuple[Array, Array, Array]:
    """Each cell's sum of residuals, number of pixels, and sum of denoised values."""
    height, width = noisy.shape
    totals, lines = np.zeros((3, -(-height // _CELL), -(-width // _CELL))), np.empty((3, width), np.float32)
    residuals, valid, light = lines[0], lines[1], lines[2]
    for row in range(totals.shape[1]):
        lines[:] = 0
        for y in range(row * _CELL, min((row + 1) * _CELL, height)):
            for x in range(width):
                residual = noisy[y, x] - denoised[y, x]
                finite = np.isfinite(residual)
                residuals[x] += residual if finite else np.float32(0)
                valid[x] += np.float32(finite)
                light[x] += denoised[y, x] if finite else np.float32(0)
        for kind in range(3):
            for x in range(width):
                totals[kind, row, x // _CELL] += lines[kind, x]
    return totals[0], totals[1], totals[2]


@inline
def _add_interpolated(frame: Floats, cells: Array) -> None:
    height, width = frame.shape
    centres = (np.arange(cells.shape[1]) + 0.5) * _CELL - 0.5
    lines = np.empty((len(cells), width), np.float32)
    for row in range(len(cells)):
        for x in range(width):
            left = min(max((x - _CELL // 2) // _CELL, 0), len(centres) - 1)
            along = min(max((x - centres[left]) / _CELL, 0.0), 1.0)
            right = min(left + 1, len(centres) - 1)
            lines[row, x] = cells[row, left] + along * (cells[row, right] - cells[row, left])
    for y in range(height):
        place = min(max((y + 0.5) / _CELL - 0.5, 0.0), len(cells) - 1.0)
        above, below = lines[int(place)], lines[min(int(place) + 1, len(cells) - 1)]
        down = np.float32(place - int(place))
        for x in range(width):
            frame[y, x] += above[x] + down * (below[x] - above[x])


@inline
def _blur(cells: Array) -> Array:
    for _ in range(2):
        turned = np.empty((cells.shape[1], cells.shape[0]))
        for row in range(len(cells)):
            above, below = cells[max(row - 1, 0)], cells[min(row + 1, len(cells) - 1)]
            for column in range(cells.shape[1]):
                turned[column, row] = (above[column] + below[column]) / 4 + cells[row, column] / 2
        cells = turned
    return cells


@kernel
def _restore(noisy: Floats, denoised: Floats, a: float, b: float, threshold: float) -> None:
    sums, counts, light = _cell_residuals(noisy, denoised)
    if counts.sum() > 0:
        pixels = np.maximum(_blur(counts), 1e-9)
        bias, variance = _blur(sums) / pixels, np.maximum(a * _blur(light) / pixels + b, 0) * _BLURRED / pixels
        bias *= np.maximum(1 - threshold**2 * variance / (bias**2 + 1e-300), 0)
        bias += (sums.sum() - (bias * counts).sum()) / counts.sum()
        _add_interpolated(denoised, bias)


def restore_brightness(noisy: Floats, denoised: Floats, noise: NoiseModel, threshold: float) -> None:
    """Add the residual, blurred over about 14 pixels (sigma), to ``denoised`` in place. The frame keeps its mean.

    Under ``threshold`` standard deviations of its own noise, the blurred residual is left out.
    """
    coarse = float(noise.spectrum[0, 0])
    _restore(noisy, denoised, coarse * noise.a, coarse * noise.b, float(threshold))

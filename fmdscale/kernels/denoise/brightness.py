"""Keeping a denoised frame true to its measurements.

Real variance is not exactly linear in the mean, so the VST leaves a bias of a percent or two. What
a denoiser removes should have no coarse structure: any that it has is added back.
"""

import numpy as np
from scipy import ndimage

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.types import Array, Floats, as_floats

_CELL = 16
_BLURRED = (3 / 8) ** 2  # the share of a cell's variance that `_blurred` leaves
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


@kernel
def _sum_cells(noisy: Floats, denoised: Floats, lines: Floats, totals: Array) -> None:
    """Add to ``totals`` each cell's residuals, number of pixels and denoised values. ``lines`` starts as zeros."""
    height, width = noisy.shape
    for row in range(totals.shape[1]):
        for y in range(row * _CELL, min((row + 1) * _CELL, height)):
            for x in range(width):
                residual = noisy[np.uintp(y), x] - denoised[np.uintp(y), x]
                finite = abs(residual) < np.float32(np.inf)
                lines[0, x] += residual if finite else np.float32(0)
                lines[1, x] += np.float32(finite)
                lines[2, x] += denoised[np.uintp(y), x] if finite else np.float32(0)
        for kind in range(3):
            for x in range(width):
                totals[kind, row, x // _CELL] += lines[kind, x]
                lines[kind, x] = 0


@kernel
def _add_interpolated(frame: Floats, cells: Array, lines: Floats) -> None:
    """Add values at the cells' centres to a frame. ``lines`` is scratch space, a row for each row of cells."""
    (height, width), last = frame.shape, cells.shape[1] - 1
    for row in range(len(cells)):
        for x in range(width):
            place = min(max((x + 0.5) / _CELL - 0.5, 0.0), last)
            left, right = cells[row, int(place)], cells[row, min(int(place) + 1, last)]
            lines[row, x] = left + (place - int(place)) * (right - left)
    for y in range(height):
        place = min(max((y + 0.5) / _CELL - 0.5, 0.0), len(cells) - 1.0)
        above, below = np.uintp(place), np.uintp(min(int(place) + 1, len(cells) - 1))
        down = np.float32(place - int(place))
        for x in range(width):
            frame[y, x] += lines[above, x] + down * (lines[below, x] - lines[above, x])


def _blurred(cells: Array) -> Array:
    for axis in (-2, -1):
        cells = ndimage.correlate1d(cells, [0.25, 0.5, 0.25], axis, mode="nearest")
    return cells


def restore_brightness(noisy: Floats, denoised: Floats, noise: NoiseModel, threshold: float) -> None:
    """Add the residual, blurred over about 14 pixels (sigma), to ``denoised`` in place. The frame keeps its mean.

    Under ``threshold`` standard deviations of its own noise, the blurred residual is left out.
    """
    totals = np.zeros((3, *(-(-size // _CELL) for size in noisy.shape)))
    _sum_cells(noisy, denoised, np.zeros((3, noisy.shape[1]), np.float32), totals)
    if not (counts := totals[1]).any():
        return
    sums, pixels, light = _blurred(totals)
    pixels = np.maximum(pixels, 1e-9)
    bias, variance = sums / pixels, np.maximum(noise.a * light / pixels + noise.b, 0) * noise.spectrum[0, 0]
    bias *= np.maximum(1 - threshold**2 * variance * _BLURRED / pixels / (bias**2 + 1e-30), 0)
    bias += (totals[0].sum() - (bias * counts).sum()) / counts.sum()
    _add_interpolated(denoised, bias, np.empty((len(bias), noisy.shape[1]), np.float32))

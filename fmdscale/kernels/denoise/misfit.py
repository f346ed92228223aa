"""Finding where a result has lost the frame's scene, and mending it with a more cautious method's result.

Neighbours mislead where the scene changes wholly from frame to frame, as in dense bright blinking, and a network can
erase a texture unlike any that it has seen. Either way, what was removed is larger than the noise.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from fmdscale.kernels.noise.model import NoiseModel, filtered_variance
from fmdscale.kernels.types import Array, Floats, as_floats

_CELL = 4  # 2x2 blocks on a side
_SUM, _DIFFERENCE = np.array([1, 1]) / 2**0.5, np.array([1, -1]) / 2**0.5
_EXCESS = 1.8, 2.6  # the energy removed over that of noise: up to the first, chance explains it
_MOST_MODEL_ERROR = 2.5
_LEAST_PHOTONS = 0.3  # for the variance, since a few photons in the dark are no structure


def _local_means(values: Array) -> Array:
    """For each cell, the mean over it and the cells around it."""
    rows, columns = (size // _CELL for size in values.shape[1:])
    lines = values[:, : rows * _CELL, : columns * _CELL].reshape(len(values), rows, _CELL, -1).sum(axis=2)
    cells = sum(lines[..., at::_CELL] for at in range(_CELL)) / _CELL**2
    return np.asarray(ndimage.uniform_filter(cells, 3, axes=(1, 2)))


def _misfit(noisy: Array, denoised: Floats, noise: NoiseModel, trusts_model: bool) -> Floats | None:
    """For each pixel, from 0 to 1, how clearly more than noise was removed around it. None if that is nowhere."""
    height, width = (size // 2 * 2 for size in noisy.shape)
    if min(height, width) < 2 * _CELL:
        return None
    raw = as_floats(noisy[:height, :width])
    with np.errstate(invalid="ignore", over="ignore"):
        residual = raw - denoised[:height, :width]
        sums, differences = residual[::2] + residual[1::2], residual[::2] - residual[1::2]
        smooth, fine = (sums[:, ::2] + sums[:, 1::2]) / 2, (differences[:, ::2] - differences[:, 1::2]) / 2
        variance = np.maximum(noise.a * raw[::2, ::2] + np.float32(noise.b), _LEAST_PHOTONS * noise.a**2)
        parts = np.stack([smooth * smooth, fine * fine, variance])
    removed, fine, variance = _local_means(np.where(np.isfinite(parts), parts, 0))
    # The finest scale stands in for the model where it shows more noise, so a model that is too low raises no alarm.
    shown = fine / max(filtered_variance(noise.spectrum, _DIFFERENCE), 0.1)
    expected = filtered_variance(noise.spectrum, _SUM) * np.clip(shown, variance, _MOST_MODEL_ERROR * variance)
    excess = removed / np.maximum(expected, 1e-30)
    if trusts_model:
        excess = np.maximum(excess, shown / np.maximum(variance, 1e-30))
    shares = np.interp(excess, _EXCESS, (0, 1))
    if not shares.any():
        return None
    places = np.meshgrid(*((np.arange(size) + 0.5) / (2 * _CELL) - 0.5 for size in noisy.shape), indexing="ij")
    return as_floats(ndimage.map_coordinates(ndimage.maximum_filter(shares, 3), places, order=1, mode="nearest"))


def mend_misfit(
    noisy: Array, denoised: Floats, noise: NoiseModel, cautious: Callable[[], Floats], trusts_model: bool
) -> None:
    """Blend ``denoised`` in place into the ``cautious`` result, where too much was removed. The frame keeps its mean.

    Args:
        trusts_model: Count an excess at the finest scale too, which may only mean that the noise model is too low.
            That suits a cautious method which is nearly as good.
    """
    if (shares := _misfit(noisy, denoised, noise, trusts_model)) is not None:
        known = np.isfinite(denoised)
        shares, change = shares[known], cautious()[known] - denoised[known]
        denoised[known] += shares * (change - np.sum(shares * change) / max(shares.sum(), 1))

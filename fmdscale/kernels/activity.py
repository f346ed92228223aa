"""Detecting local changes of brightness, such as cells that light up, that are too faint to show in single pixels."""

import numpy as np

from fmdscale.kernels.estimators.subset import sampled_captures
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array

_FEWEST = 8  # captures, and blocks


def _variance_beyond(values: Array, basis: Array) -> float:
    return float(np.mean((values - basis @ np.linalg.lstsq(basis, values)[0]) ** 2))


def activity(sample: Array, count: int) -> float:
    """How many times more the means of 8x8 blocks vary over a stack than from one capture to the next.

    It is 1 for a still scene, whatever its noise. Bleaching, flicker and a steady creep are taken out of each block
    first. Three standard errors are subtracted, and the figure is NaN if it cannot be measured.

    Args:
        sample: ``(plane, capture, y, x)``, the `sampled_captures` of a stack of ``count``.
    """
    (planes, captures), (rows, columns) = sample.shape[:2], (size // BLOCK for size in sample.shape[2:])
    blocks = sample[..., : rows * BLOCK, : columns * BLOCK].reshape(planes, captures, rows, BLOCK, columns, BLOCK)
    light = blocks.mean((3, 5), dtype=float).swapaxes(0, 1).reshape(captures, -1)
    times = sampled_captures(count)
    light, times = light[present := np.isfinite(light).any(1)], times[present]
    light = light[:, np.isfinite(light).all(0)]
    if min(light.shape) < _FEWEST:
        return np.nan
    pairs = light[: len(light) // 2 * 2].reshape(-1, 2, light.shape[1])
    trends = [np.ones(len(pairs)), times[: 2 * len(pairs) : 2]]
    slow, fast = (
        _variance_beyond(part, np.stack([part.mean(1), *trends], axis=1))
        for part in (pairs.sum(1), pairs[:, 0] - pairs[:, 1])
    )
    return float(slow / fast / (1 + 6 / np.sqrt((len(pairs) - 3) * light.shape[1]))) if fast > 0 else np.nan

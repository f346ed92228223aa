"""The ``cnn`` noise estimator: it runs the network on crops, and gives points of variance against mean to be fitted."""

import numpy as np
import torch
from torch import nn

from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.threads import available_cores
from fmdscale.kernels.types import Array
from fmdscale.nets.devices import cpu_threads
from fmdscale.nets.noise_cnn import CROP

_SMALLEST_SIDE = 32
_MOST_CROPS = 32


def measure_with_network(stack: Array, model: nn.Module) -> Evidence:
    height, width = (min(size, CROP) for size in stack.shape[-2:])
    if min(height, width) < _SMALLEST_SIDE:
        return Evidence(note=f"the frames are under {_SMALLEST_SIDE} pixels wide")
    rows, columns = (
        np.linspace(0, size - side, -(-size // side)).astype(int)
        for size, side in zip(stack.shape[-2:], (height, width), strict=True)
    )
    crops = [frame[y : y + height, x : x + width] for plane in stack for frame in plane for y in rows for x in columns]
    crops = [crop for crop in crops if np.isfinite(crop).all() and crop.min() < crop.max()]
    if not crops:
        return Evidence(note="the frames are blank" if np.isfinite(stack).any() else "")
    chosen = np.array(
        [crops[i] for i in np.unique(np.linspace(0, len(crops) - 1, _MOST_CROPS).astype(int))], np.float32
    )
    with torch.inference_mode(), cpu_threads(available_cores()):
        levels, log_variances = (part.double().numpy().ravel() for part in model(torch.from_numpy(chosen)[:, None]))
    variances = np.exp(log_variances)
    curve = np.stack([levels, variances, np.full(len(levels), height * width / 8)], axis=1)
    return Evidence("cnn", curve, float(np.sqrt(np.median(variances))) / 12)

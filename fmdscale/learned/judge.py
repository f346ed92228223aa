"""A small network that tells from a frame's residual whether denoising made the frame worse."""

import io
from collections.abc import Sequence
from functools import cache

import numpy as np

from fmdscale.io.weights_file import read_bundled
from fmdscale.kernels.denoise.residual import Residual
from fmdscale.kernels.types import Array

_FEWEST_TILES = 16  # about 48x48 pixels; it was trained on 64x64 and more


@cache
def _layers() -> Sequence[Array]:
    """Each layer's weights, with its biases as the last column."""
    with np.load(io.BytesIO(read_bundled("judge.npz"))) as stored:
        return [table.astype(float) for table in stored.values()]


def _sigmoid(values: Array) -> Array:
    return np.asarray((1 + np.tanh(values / 2)) / 2)


def harm_risk(residual: Residual) -> float:
    """The probability that the result is further from the scene than the raw frame. NaN if too little was measured."""
    if residual.tiles < _FEWEST_TILES:
        return np.nan
    values = residual.features
    for layer in _layers():
        sums = np.einsum("oi,i->o", layer[:, :-1], values) + layer[:, -1]
        values = sums * _sigmoid(sums)
    return float(_sigmoid(sums[0]))

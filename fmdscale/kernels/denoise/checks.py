"""What a denoiser took out of a frame, against what the noise model says was there."""

import math

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.types import Array, Floats, as_floats

# Standard errors. A fainter signal counts as this much, so that 0.5% of it is three.
_FAINTEST = 600


@kernel
def _check(noisy: Floats, denoised: Floats, a: float, b: float, offset: float) -> tuple[float, float]:
    sums = np.zeros((4, noisy.shape[1]))
    for y in range(len(noisy)):
        for x in range(noisy.shape[1]):
            change = np.float64(denoised[y, x]) - noisy[y, x]
            known = np.isfinite(change)
            sums[0, x] += known
            sums[1, x] += noisy[y, x] if known else np.float32(0)
            sums[2, x] += change if known else 0.0
            sums[3, x] += change * change if known else 0.0
    count = sums[0].sum()
    mean, shift, removed = sums[1].sum() / count, sums[2].sum() / count, sums[3].sum() / count
    variance = a * mean + b
    signal = np.fmax(abs(mean - offset), _FAINTEST * np.sqrt(variance / count))
    return shift / signal if shift else shift, removed / variance


def check_frame(noisy: Array, denoised: Array, a: float, b: float, offset: float) -> tuple[float, float]:
    """The mean's shift as a share of the signal, and the residual's variance over the model's."""
    return _check(
        as_floats(noisy), as_floats(denoised), float(a), float(b), 0.0 if math.isnan(offset) else float(offset)
    )

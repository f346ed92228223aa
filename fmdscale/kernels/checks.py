"""What a denoiser took out of a frame, against what the noise model says was there."""

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.types import Array, Floats, as_floats


@kernel
def _sums(noisy: Floats, denoised: Floats) -> Array:
    sums = np.zeros((4, noisy.shape[1]))
    for y in range(len(noisy)):
        for x in range(noisy.shape[1]):
            change = np.float64(denoised[y, x]) - noisy[y, x]
            known = np.isfinite(change)
            sums[0, x] += known
            sums[1, x] += noisy[y, x] if known else np.float32(0)
            sums[2, x] += change if known else 0.0
            sums[3, x] += change * change if known else 0.0
    return np.asarray(sums.sum(axis=1))


def check_frame(noisy: Array, denoised: Array, a: float, b: float, offset: float) -> tuple[float, float]:
    """The mean's shift as a share of the signal, and the residual's variance over the model's.

    A faint signal counts as 600 standard errors, so that 0.5% of it is three and a blank frame does not
    give a huge share.
    """
    count, total, change, squares = _sums(as_floats(noisy), as_floats(denoised))
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = a * total / count + b
        signal = np.fmax(abs(total / count - np.nan_to_num(offset)), 600 * np.sqrt(variance / count))
        return change / count / signal if change else 0 * change / count, squares / count / variance

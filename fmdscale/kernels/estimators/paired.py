"""Estimators that take a noise-free reference (Bähler et al. 2022, PoGaIN).

The reference may be the mean of the very captures that are measured. It then holds a share
``own = 1 / captures`` of each one's noise, and every estimator allows for that.
"""

import numpy as np

from fmdscale.kernels.denoise.pipeline import denoise_frame
from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.estimators.fitting import NO_SLOPE
from fmdscale.kernels.estimators.likelihood import known_pairs, maximise_likelihood
from fmdscale.kernels.methods.bm3d import Bm3d
from fmdscale.kernels.noise.model import NoiseModel, assumed_offset
from fmdscale.kernels.types import Array

PAIRED_ESTIMATORS = ("variance", "cumulant", "likelihood")

_MOST_PIXELS = 2**19  # for the likelihood
_FEWEST_PIXELS = 16


def _model(a: float, b: float, offset: float | None) -> NoiseModel:
    return NoiseModel(float(a), float(b), assumed_offset(a, b) if offset is None else offset)


def _by_variance(noisy: Array, clean: Array, own: float, offset: float | None) -> NoiseModel | None:
    """Least squares of ``(z - x)**2`` on ``[x, 1]``; None if the slope is not clearly positive."""
    squares, centred = (noisy - clean) ** 2 / (1 - own), clean - clean.mean()
    covariance, spread = np.mean(squares * centred), np.mean(centred**2)
    if not covariance > 3 * np.std((squares - squares.mean()) * centred) / np.sqrt(len(clean)):
        return None
    model = _model(covariance / spread, squares.mean() - covariance / spread * clean.mean(), offset)
    dark = float(np.quantile(clean[::7], 0.1)) if offset is None else offset
    for _ in range(3 if own else 0):  # read noise in the reference flattens the slope
        a = covariance / max(spread - own * max(model.a * dark + model.b, 0), spread / 4)
        model = _model(a, squares.mean() - a * clean.mean(), offset)
    return model


def _by_cumulants(noisy: Array, clean: Array, own: float, offset: float) -> NoiseModel | None:
    """Solve ``k3 = u + 3va + ma**2``, then ``b = k2 - v - ma``."""
    n, z, x = len(noisy), noisy - noisy.mean(), clean - clean.mean()
    k2, k3 = np.mean(z * z) * n / (n - 1), np.mean(z * z * z) * n * n / ((n - 1) * (n - 2))
    variance = (k2 - np.mean(x * x)) / (1 - own)
    linear = 3 * (np.mean(x * x) - own * variance) * (1 - own)
    quadratic, excess = (clean.mean() - offset) * (1 - own**2), k3 - np.mean(x * x * x)
    discriminant = linear**2 + 4 * quadratic * excess
    if not (excess > 0 and discriminant > 0):
        return None
    a = 2 * excess / (linear + np.sqrt(discriminant))
    return _model(a, variance - a * clean.mean(), offset)


def _is_own_mean(reference: Array, mean: Array, noisy: Array, captures: int) -> bool:
    """Whether the reference is the mean of these captures: equal but for rounding, or too close to be independent."""
    reference, mean_values = known_pairs(reference, mean)
    if captures < 2 or len(reference) == 0:
        return False
    gaps = reference - mean_values
    rounded = np.abs(gaps).max() <= 0.5001 and np.array_equal(reference, np.rint(reference))
    return bool(rounded or np.mean(gaps**2) < 0.25 * np.var(np.subtract(*known_pairs(noisy, mean))) / captures)


def _matched_in_brightness(mean: Array, noisy: Array) -> Array:
    """The mean, scaled to each capture: bleaching is not noise."""
    matched = np.array(np.broadcast_to(mean, noisy.shape), np.float64)
    for place in np.ndindex(noisy.shape[:-2]):
        frame, clean = known_pairs(noisy[place], matched[place])
        if len(clean) and (spread := clean.var()) > 0:
            gain = np.mean((clean - clean.mean()) * frame) / spread
            matched[place] = frame.mean() + gain * (matched[place] - clean.mean())
    return matched


def _as_if_independent(noisy: Array, mean: Array, own: float, model: NoiseModel) -> tuple[Array, Array]:
    """Noisy and clean pixels as the likelihood needs them, with a reference that holds none of the frames' noise.

    The mean is denoised, and each frame's residual is scaled to the full noise and added to it.
    """
    noise = NoiseModel(own * model.a, own * model.b, model.offset)
    clean = np.reshape([denoise_frame(frame, noise, Bm3d("fast")) for plane in mean for frame in plane], mean.shape)
    return known_pairs(clean + (noisy - mean) / np.sqrt(1 - own), clean)


def measure_paired(
    noisy: Array, reference: Array, mean: Array, captures: int, estimator: str, offset: float | None
) -> Evidence:
    """Fit the noise model to frames and their reference, with one of the `PAIRED_ESTIMATORS`.

    ``mean`` is that of all the stack's ``captures``, and ``noisy`` holds some of them.
    """
    own = 1 / captures if _is_own_mean(reference, mean, noisy, captures) else 0.0
    frames, reference = noisy, _matched_in_brightness(mean, noisy) if own else reference
    noisy, clean = known_pairs(frames, reference)
    if len(noisy) < _FEWEST_PIXELS or np.array_equal(noisy, clean):
        return Evidence(note="no noise to measure" if len(noisy) else "")
    model = _by_variance(noisy, clean, own, offset)
    if model and estimator == "cumulant":
        model = _by_cumulants(noisy, clean, own, model.offset)
    if model and estimator == "likelihood":
        if own:
            noisy, clean = _as_if_independent(frames, reference, own, model)
        stride = len(noisy) // _MOST_PIXELS + 1
        model = maximise_likelihood(
            noisy[::stride].copy(), clean[::stride].copy(), model, offset is None and model.offset > 0
        )
    if model is None:
        return Evidence(estimator, fitted=_model(0, np.mean((noisy - clean) ** 2) / (1 - own), offset), note=NO_SLOPE)
    return Evidence(estimator, fitted=model)

"""Shrinking a measured map toward its mean by its own uncertainty, so that its noise is not printed on every frame."""

import numpy as np

from fmdscale.kernels.types import Array, Floats

_MOST_FITTED = 2**15
_ROUNDS = 60
_VALUES_AT_ONCE = 2**16
_LEAST_WEIGHT = 1e-6  # of each width, for defects that are too rare to be among the fitted values
_WIDTHS = np.array([0, 0.5, 1, 2, 4, 8, 16, 64, 256, 4096], np.float32)  # in typical uncertainties


def _likelihoods(deviations: Array, noise: Array, signal: Array) -> Array:
    """``(width, value)``, up to a factor for each value."""
    total = signal + noise
    logs = -0.5 * (deviations**2 / total + np.log(total))
    return np.asarray(np.exp(np.maximum(logs - logs.max(axis=0), -60)))


def shrink(deviations: Array, variances: Array | float) -> Floats:
    """The expected true deviations from the mean, given measured ones with errors of these variances.

    The true ones are taken to follow a mixture of centred normal distributions, which is fitted to the data (adaptive
    shrinkage; Stephens 2017). So a map that is only noise becomes flat, while outliers keep their whole size.
    """
    values = np.asarray(deviations, np.float32).ravel()
    noise = np.broadcast_to(np.asarray(variances, np.float32), deviations.shape).ravel()
    step = len(values) // _MOST_FITTED | 1
    if not (unit := float(np.median(noise[::step]))) > 0:
        return values.reshape(deviations.shape)
    noise, signal = np.maximum(noise, np.float32(1e-3 * unit)), unit * _WIDTHS[:, None] ** 2
    fitted, weights = _likelihoods(values[::step], noise[::step], signal), 0.1 ** _WIDTHS.clip(0, 2)
    for _ in range(_ROUNDS):
        weights = weights * np.mean(fitted / (weights[:, None] * fitted).sum(axis=0), axis=1)
        weights = np.maximum(weights, np.float32(_LEAST_WEIGHT))
    shrunk = np.empty_like(values)
    for start in range(0, len(values), _VALUES_AT_ONCE):
        part = slice(start, start + _VALUES_AT_ONCE)
        shares = weights[:, None] * _likelihoods(values[part], noise[part], signal)
        shrunk[part] = values[part] * (shares * signal / (signal + noise[part])).sum(axis=0) / shares.sum(axis=0)
    return shrunk.reshape(deviations.shape)


def shrink_map(measured: Array, variances: Array | float) -> Floats:
    """`shrink` for a sensor. What a column or a row shares is known far better than one pixel, so it goes first."""
    variances = np.broadcast_to(np.asarray(variances, np.float32), measured.shape)
    pattern = np.full(measured.shape, np.median(measured), np.float32)
    for axis in (0, 1):
        rest = measured - pattern
        lines = np.median(rest, axis=axis, keepdims=True)
        scatter = np.median(abs(rest - lines)) * 1.4826
        np.clip(rest, lines - 3 * scatter, lines + 3 * scatter, out=rest)
        lines = rest.mean(axis=axis, keepdims=True)
        pattern += lines.mean() + shrink(lines - lines.mean(), scatter**2 / measured.shape[axis])
    return np.asarray(pattern + shrink(measured - pattern, variances), np.float32)

"""The generalised Anscombe transform and its inverses (Makitalo and Foi 2013).

``f(z) = 2 / a * sqrt(a * z + 3/8 * a**2 + b)`` grows without bound as ``a`` goes to 0, and would
lose its detail in float32. Where it passes 2,000 at ``z = 0``, that value is taken off, which
leaves ``z / sqrt(b)`` at ``a = 0``.
"""

import math
from functools import lru_cache

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.types import Array, Floats, as_floats

INVERSES = ("exact", "closed-form", "asymptotic", "algebraic")

_LARGEST_PEDESTAL = 2000.0
_KNOTS = 512
_ASYMPTOTIC_FROM = 64.0  # photons; the asymptotic inverse is then exact to 1e-4 of one

_PHOTONS = np.linspace(0, np.sqrt(_ASYMPTOTIC_FROM), 96) ** 2
_COUNTS = np.arange(128)
_POISSON = np.exp(-_PHOTONS)[:, None] * np.cumprod(
    np.where(_COUNTS > 0, _PHOTONS[:, None] / np.maximum(_COUNTS, 1), 1), axis=1
)
_DEVIATES = np.linspace(-6, 6, 241)
_NORMAL = np.exp(-(_DEVIATES**2) / 2) / np.exp(-(_DEVIATES**2) / 2).sum()


def _is_shifted(a: float, b: float) -> bool:
    return b > 0 and 2 * math.sqrt(b) > _LARGEST_PEDESTAL * a


@kernel
def _stabilise(z: Floats, a: float, b: float, shifted: bool) -> Floats:
    out = np.empty_like(z)
    lift, root = 0.375 * a * a + b, math.sqrt(max(b, 0.0))
    for i in range(len(z)):
        variance = a * z[i] + lift
        deviation = math.sqrt(0.0 if variance < 0 else variance)
        out[i] = (2 * z[i] + 0.75 * a) / (deviation + root) if shifted else 2 / a * deviation
    return out


def anscombe(frame: Array, noise: NoiseModel) -> Floats:
    """Make the noise's variance 1 (Zhang et al. 2019, eq. 4)."""
    a, b = float(noise.a), float(noise.b)
    return _stabilise(as_floats(frame).ravel(), a, b, _is_shifted(a, b)).reshape(frame.shape)


def counts_photons(noise: NoiseModel) -> bool:
    """Whether stabilised values are about twice the root of the photons, with nothing taken off."""
    return not _is_shifted(noise.a, noise.b)


def lowest_value(noise: NoiseModel) -> float:
    """The value under which the transform is flat."""
    return -noise.b / noise.a - 0.375 * noise.a if noise.a > 0 else -math.inf


@lru_cache(maxsize=256)
def _exact_bias(read_variance: float) -> tuple[float, float, Array]:
    """What the exact inverse adds to ``D**2 / 4``, in photons, on an even grid of ``D``."""
    under_root = _COUNTS[:, None] + math.sqrt(read_variance) * _DEVIATES + 0.375 + read_variance
    by_count = (2 * np.sqrt(np.maximum(under_root, 0)) * _NORMAL).sum(axis=1)
    expected = (_POISSON * by_count).sum(axis=1)
    grid = np.linspace(expected[0], expected[-1], _KNOTS)
    bias = np.interp(grid, expected, _PHOTONS + read_variance - expected**2 / 4)
    return grid[0], (_KNOTS - 1) / (grid[-1] - grid[0]), bias


@kernel
def _invert(values: Floats, a: float, b: float, start: float, density: float, bias: Array) -> Floats:
    out = np.empty_like(values)
    for i in range(len(values)):
        d = 0.0 if values[i] < 0 else np.float64(values[i])
        place = (d - start) * density
        place = min(place, len(bias) - 1.001) if place > 0 else 0.0
        knot = np.uint32(place)
        low, high = bias[knot], bias[knot + np.uint32(1)]
        out[i] = a * (d * d / 4 + low + (place - knot) * (high - low)) - b / a
    return out


def _closed_form(values: Array, a: float, b: float) -> Array:
    """Zhang et al. 2019, eq. 5, in image units. It diverges at small values, so it stops at zero photons."""
    d = np.maximum(values.astype(np.float64), 2 * math.sqrt(3 / 8))
    root = math.sqrt(3 / 2)
    return np.asarray(a * (d**2 / 4 + root / 4 / d - 11 / 8 / d**2 + 5 / 8 * root / d**3 - 1 / 8) - b / a)


def inverse_anscombe(values: Array, noise: NoiseModel, method: str = "exact") -> Floats:
    """Back to image units. All but ``algebraic`` invert the transform's expectation.

    Under the value for zero photons the exact inverse goes on falling, so a dark background keeps
    its mean.
    """
    a, b = float(noise.a), float(noise.b)
    constant = -3 / 8 if method == "algebraic" else -1 / 8
    if _is_shifted(a, b):
        gain, pedestal = np.float32(math.sqrt(b)), np.float32(a * constant)
        values = as_floats(values)
        return as_floats(values * (gain + np.float32(a / 4) * values) + pedestal)
    if method == "closed-form" and a > 0:
        return as_floats(_closed_form(values, a, b))
    table = (0.0, 0.0, np.full(2, constant))
    if method == "exact" and a > 0 and noise.read_variance < _ASYMPTOTIC_FROM * a**2:
        table = _exact_bias(noise.read_variance / a**2)
    return _invert(as_floats(values).ravel(), a, b, *table).reshape(values.shape)

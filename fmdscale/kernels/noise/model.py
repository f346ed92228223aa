"""The noise model: ``Var(z) = a * E(z) + b``, and how that variance spreads over frequencies."""

from typing import NamedTuple

import numpy as np

from fmdscale.kernels.transforms import BLOCK, DCT
from fmdscale.kernels.types import Array

WHITE = np.ones((BLOCK, BLOCK))
WHITE.flags.writeable = False

# What a unit of covariance at each lag adds to the variance of each DCT coefficient.
_BY_LAG = np.stack(
    [np.diag(DCT @ np.maximum(np.eye(BLOCK, k=k), np.eye(BLOCK, k=-k)) @ DCT.T) for k in range(BLOCK)], axis=1
)
_TO_LAGS = np.linalg.pinv(_BY_LAG[:, :4]).T


class NoiseModel(NamedTuple):
    """In the image's own units. ``spectrum`` is the relative variance of 8x8 DCT coefficients."""

    a: float
    b: float
    offset: float
    spectrum: Array = WHITE

    @property
    def is_noisy(self) -> bool:
        """False for a noise-free model and for an unknown one, which is NaN."""
        return bool(self.a > 0 or self.b > 0)

    @property
    def read_variance(self) -> float:
        """The variance in the dark."""
        return max(self.b + self.a * self.offset, 0.0)


def assumed_offset(a: float, b: float) -> float:
    """``a`` and ``b`` cannot tell offset from read noise: take the least offset that fits them."""
    return max(-b / a, 0.0) if a > 0 else 0.0 * a


def spectrum_of(correlation: Array) -> Array:
    """The spectrum of noise whose correlation along each axis, at lags 0, 1, ..., is given."""
    along_axis = _BY_LAG[:, : len(correlation)] @ correlation
    return np.outer(along_axis, along_axis)


def axis_correlations(spectrum: Array) -> Array:
    """The correlation of adjacent pixels along y and along x, as ``(2, ...)``, from ``(..., 8, 8)`` spectra."""
    covariance = np.stack([spectrum.mean(axis=-1), spectrum.mean(axis=-2)]) @ _TO_LAGS
    return np.asarray(covariance[..., 1] / covariance[..., 0])


def neighbour_correlation(spectrum: Array) -> Array:
    """The correlation of adjacent pixels, averaged over both axes, from ``(..., 8, 8)`` spectra."""
    return np.asarray(np.round(axis_correlations(spectrum).mean(axis=0), 12) + 0.0)


def filtered_variance(spectrum: Array, taps: Array) -> float:
    """The variance of unit noise with this spectrum, after a filter with these taps along each axis."""
    overlap = np.pad(np.correlate(taps, taps, "full")[len(taps) - 1 :], (0, 3))[:4]
    weights = _TO_LAGS @ (overlap * [1, 2, 2, 2])
    return float(weights @ spectrum @ weights)


def patch_covariance(spectrum: Array, side: int = BLOCK) -> Array:
    """The noise's covariance between the pixels of a square patch, of side 8 or less."""
    inner = DCT[:, (BLOCK - side) // 2 :][:, :side]
    basis = np.kron(inner, inner)
    return np.asarray(np.einsum("k,ki,kj->ij", spectrum.ravel(), basis, basis, optimize=False))


def in_basis(spectrum: Array, basis: Array) -> Array:
    """The variances of the coefficients of another separable 8x8 transform."""
    share = (basis @ DCT.T) ** 2
    return np.asarray(share @ spectrum @ share.T)

"""PURE-LET (Luisier, Blu and Unser 2011), on photon counts and with no VST.

Each subband of an undecimated Haar transform is shrunk by a linear expansion of thresholds. Its
weights minimise an unbiased estimate of the subband's Poisson-Gaussian risk, once for each frame.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.pipeline import fitting_sample
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.noise.model import NoiseModel, patch_covariance
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats, as_floats

_LEVELS = 5
_TERMS = 6
_SIGNS = ((1, -1), (-1, 1), (-1, -1))  # of the second half of each detail's filter, down and across
_F = np.float32


class _Band(NamedTuple):
    """One subband of the Haar transform, with what is needed to tell its noise from its signal."""

    detail: Floats
    smooth: Floats
    context: Floats  # the energy of the details around it, which is independent of its own noise
    slope: np.float32  # the detail's variance is `slope * smooth + floor`
    floor: np.float32


@inline
def _terms(detail: np.float32, variance: np.float32, context: np.float32) -> tuple[np.float32, ...]:
    """What may be taken from a detail: by a low and a high threshold, in any, busy and very busy surroundings.

    All fade for a large detail, so a bright spot neither sways the weights nor suffers from them.
    """
    inverse = _F(1) / variance
    own, around = min(detail * detail * inverse, _F(1e6)), min(context * inverse * _F(1 / 2.5), _F(1e6))
    own, around = own * own, around * around
    low, high = detail * _F(25) / (_F(25) + own), detail * _F(400) / (_F(400) + own)
    busy, very = around * around / (_F(1) + around * around), around / (_F(16) + around)
    return low, high, low * busy, high * busy, low * very, high * very


@inline
def _variance(band: _Band, smooth: np.float32) -> np.float32:
    return max(band.slope * smooth + band.floor, _F(0.25) * band.slope * band.slope, _F(0.25) * band.floor)


@kernel
def _shrink(band: _Band, weights: Floats) -> Floats:
    out = np.empty_like(band.detail)
    w0, w1, w2, w3, w4, w5 = weights
    for y in range(len(out)):
        for x in range(out.shape[1]):
            t = _terms(band.detail[y, x], _variance(band, band.smooth[y, x]), band.context[y, x])
            out[y, x] = band.detail[y, x] - (w0 * t[0] + w1 * t[1] + w2 * t[2] + w3 * t[3] + w4 * t[4] + w5 * t[5])
    return out


@kernel
def _normal_equations(band: _Band, stride: int, typical: np.float32) -> tuple[Array, Array]:
    """The terms' products with each other, and PURE's estimate of their products with the noise.

    That takes each term with one photon fewer on either side; for Gaussian noise, its derivative.
    Details with far more than the ``typical`` variance count less, or one bright spot would decide all.
    """
    width = band.detail.shape[1]
    terms, targets = np.empty((_TERMS, width), np.float32), np.zeros((_TERMS, width), np.float32)
    products = np.zeros((_TERMS, _TERMS, width), np.float32)
    for y in range(0, len(band.detail), stride):
        for x in range(width):
            detail, smooth, context = band.detail[y, x], band.smooth[y, x], band.context[y, x]
            variance = max(band.slope * smooth + band.floor, _F(0))
            counted = min(max(band.slope * smooth, _F(0)) / _variance(band, smooth), _F(1))  # Poisson's share of it
            fewer = _variance(band, smooth - counted * band.slope)
            photon = max(band.slope, _F(0.1) * np.sqrt(fewer))
            own = _terms(detail, _variance(band, smooth), context)
            lower, higher = _terms(detail - photon, fewer, context), _terms(detail + photon, fewer, context)
            weight, shifted = typical / (typical + _variance(band, smooth)), typical / (typical + fewer)
            for k in range(_TERMS):
                terms[k, x] = own[k] * np.sqrt(weight)
                slope = (higher[k] - lower[k]) / (_F(2) * photon)
                targets[k, x] += detail * (weight * own[k] - _F(0.5) * shifted * (lower[k] + higher[k]))
                targets[k, x] += shifted * variance * slope
        for k in range(_TERMS):
            for j in range(_TERMS):
                for x in range(width):
                    products[k, j, x] += terms[k, x] * terms[j, x]
    return products.astype(np.float64).sum(axis=2), targets.astype(np.float64).sum(axis=1)


@kernel
def _energy_around(detail: Floats, distance: int) -> Floats:
    """The mean square of the eight details whose pixels border on this one's."""
    height, width = detail.shape
    out, line = np.empty_like(detail), np.empty(width + 2 * distance, np.float32)
    for y in range(height):
        own = detail[y]
        above = detail[y - distance if y >= distance else min(y + distance, height - 1)]
        below = detail[y + distance if y + distance < height else max(y - distance, 0)]
        middle, right = line[distance:], line[2 * distance :]
        for x in range(width):
            middle[x] = above[x] * above[x] + below[x] * below[x] + own[x] * own[x]
        for x in range(distance):
            line[x], middle[width + x] = middle[min(x + distance, width - 1)], middle[max(width + x - 2 * distance, 0)]
        for x in range(width):
            out[y, x] = (line[x] + right[x] + above[x] * above[x] + below[x] * below[x]) * _F(1 / 8)
    return out


def _split(image: Floats, distance: int, axis: int) -> tuple[Floats, Floats]:
    """Half the sum and half the difference of each pixel and the one ``distance`` on, mirrored at the end."""
    size = image.shape[axis]
    mirror = np.pad(np.arange(size), (0, distance), mode="symmetric")[max(size, distance) :]
    partner = np.concatenate([image[:, distance:] if axis else image[distance:], image.take(mirror, axis)], axis)
    partner += image
    partner *= _F(0.5)
    return partner, image - partner


def _join(smooth: Floats, detail: Floats, distance: int, axis: int) -> Floats:
    """Each pixel is the first of one pair and the second of another: take the mean of both."""
    later, earlier = ((slice(None),) * axis + (part,) for part in (slice(distance, None), slice(-distance)))
    image = smooth + detail
    image[later] += smooth[earlier]
    image[later] -= detail[earlier]
    image[later] *= _F(0.5)
    return image


def _band_variances(spectrum: Array) -> Array:
    """For each level and band, the share of a pixel's variance that its detail has."""
    covariance, shares = patch_covariance(spectrum), np.empty((_LEVELS, len(_SIGNS)))
    for level in range(3):
        half = 2**level
        for band, signs in enumerate(_SIGNS):
            taps = np.kron(*(np.pad(np.repeat([1, sign], half), BLOCK // 2 - half) for sign in signs)) / (2 * half) ** 2
            shares[level, band] = taps @ covariance @ taps
    for level in range(3, _LEVELS):  # coarser details see the lowest frequencies only
        shares[level] = (shares[2] * BLOCK**2 + 3 * spectrum[0, 0]) / 4 / 4 ** (level + 1)
    return np.maximum(shares, 1e-9)


def _unit(noise: NoiseModel) -> float:
    """A photon, or the read noise if that is larger."""
    return max(noise.a, noise.read_variance**0.5)


def _analyse(smooth: Floats, noise: NoiseModel) -> Iterator[list[_Band]]:
    slope, floor = noise.a / _unit(noise), (noise.b + noise.a * noise.offset) / _unit(noise) ** 2
    for level, shares in enumerate(_band_variances(noise.spectrum)):
        (smooth, across), (down, diagonal) = (_split(half, 2**level, 1) for half in _split(smooth, 2**level, 0))
        yield [
            _Band(detail, smooth, _energy_around(detail, 2 ** (level + 1)), _F(slope * share), _F(floor * share))
            for detail, share in zip((across, down, diagonal), shares, strict=True)
        ]


def _best_weights(band: _Band, level: int) -> Floats:
    typical = max(
        float(np.quantile(band.slope * band.smooth[::8, ::8] + band.floor, 0.7)), float(band.slope) ** 2, 1e-20
    )
    stride = min(2 ** (level + 1), max(len(band.detail) // 64, 1))
    products, targets = _normal_equations(band, stride, _F(4 * typical))
    # Where a small or even frame leaves a weight open, it leans to a plain threshold.
    usual, lean = np.eye(_TERMS)[0], 2 * 4**level * typical + 1e-7 * np.trace(products)
    return as_floats(np.linalg.solve(products + lean * np.eye(_TERMS), targets + lean * usual))


@dataclass(frozen=True)
class PureLet(Denoiser):
    """The method ``purelet``. Its domain is photons, or the read noise if that is larger."""

    reach = 3 * 2**_LEVELS

    def to_domain(self, pixels: Floats, noise: NoiseModel) -> Floats:
        return (pixels - _F(noise.offset)) / _F(_unit(noise))

    def from_domain(self, values: Floats, noise: NoiseModel) -> Floats:
        return values * _F(_unit(noise)) + _F(noise.offset)

    def prepare(self, frame: Array, noise: NoiseModel) -> tuple[NoiseModel, list[list[Floats]]]:
        levels = _analyse(fitting_sample(frame, noise, self), noise)
        return noise, [[_best_weights(band, level) for band in bands] for level, bands in enumerate(levels)]

    def denoise(self, tile: Floats, prepared: tuple[NoiseModel, list[list[Floats]]]) -> Floats:
        noise, weights = prepared
        shrunk = []
        for bands, level_weights in zip(_analyse(tile, noise), weights, strict=True):
            shrunk.append(list(map(_shrink, bands, level_weights)))
            smooth = bands[0].smooth
        for level in reversed(range(_LEVELS)):
            across, down, diagonal = shrunk.pop()
            smooth = _join(_join(smooth, across, 2**level, 1), _join(down, diagonal, 2**level, 1), 2**level, 0)
        return smooth

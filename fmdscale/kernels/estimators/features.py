"""What the judge is shown: the spectrum of a field's quiet blocks, and the signs that tell noise from a scene.

Noise is alike in quiet and busy regions, follows one line from dark to bright at every frequency, is nearly
Gaussian, and is new in each frame. A scene fails some of these, and leaves a white floor at the finest scale.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.estimators.dct import RING, RING_SIZES
from fmdscale.kernels.estimators.field import BlockSpectra
from fmdscale.kernels.estimators.fitting import Line
from fmdscale.kernels.estimators.ranks import ascending, median, quantile
from fmdscale.kernels.transforms import DCT
from fmdscale.kernels.types import Array

_BAND_STARTS = np.array([0, 1, 3, 5, 7, 9, 11])
_BAND_SIZES = np.add.reduceat(RING_SIZES, _BAND_STARTS)
_IS_ODD = np.arange(len(RING_SIZES)) % 2 == 1
_CLASSES = np.array([0, 0.08, 0.3, 0.55, 0.8, 1])  # shares of the blocks, from the quietest
_QUIET = 0.3
_FEWEST_QUIET = 24
_STRUCK = 4  # times the usual energy: a hot pixel or a cosmic ray
_MOST_FOR_MOMENTS = 512
_COARSE = (RING >= 1) & (RING <= 6)
_TO_PIXELS = np.kron(DCT, DCT)[_COARSE][:, ::3].astype(np.float32)


class Signs(NamedTuple):
    """What a field's blocks show of noise and scene: the judge's input, and the parts of it that other tests use."""

    quiet: Array  # the 64 energies of quiet blocks, over their variance at the finest scale
    blocks: int  # how many are quiet
    calm: Array  # blocks whose neighbours are smooth
    skew: float  # of their coarse detail
    features: Array  # of which the first 64 are the logarithms of ``quiet``


def _log(values: Array | float) -> Array:
    return np.asarray(np.log(np.maximum(values, 1e-4)))


def _bands(rings: Array) -> Array:
    return np.asarray(np.add.reduceat(rings, _BAND_STARTS, axis=-1) / _BAND_SIZES)


def _by_quietness(rings: Array, roughness: Array) -> tuple[Array, Array]:
    """The blocks from the quietest up, in two orders: one for measuring the even rings, and one for the odd.

    Each is ranked by the rings that it does not measure, so that picking quiet blocks does not pick low noise.
    """
    even, odd = (ascending(rings[first:7:2].sum(axis=0) * roughness) for first in (1, 2))
    return even, odd


def _moments(spectra: Array, variance: Array) -> Array:
    """The skewness and kurtosis of the blocks' coarse detail."""
    pixels = np.einsum("bk,kp->bp", spectra[:, _COARSE], _TO_PIXELS) / np.sqrt(variance)[:, None]
    squares = pixels**2
    power = max(squares.mean(), 1e-30)
    return np.array([np.arcsinh(3 * (squares * pixels).mean() / power**1.5), _log((squares**2).mean() / power**2 / 3)])


def _context(field: BlockSpectra, variance: Array, line: Line, count: int, is_rounded: bool, is_series: bool) -> Array:
    """Figures about the recording as a whole: its size, light, contrast, rounding and clipping."""
    dark, usual, bright = np.sort(variance)[np.array([1, 10, 19]) * len(variance) // 20]
    photons = min(usual / line.a**2, 1e5) if line.a > 0 else 1e5
    size = np.log(min(count, 4096)) / 2
    rounding = min(1 / 12 / dark, 2) if is_rounded else 0
    clipped = np.sqrt([field.low.mean(), field.high.mean()])
    return np.array([size, np.log(photons) / 3, line.has_slope, np.log(bright / dark), rounding, is_series, *clipped])


def read_signs(field: BlockSpectra, variance: Array, line: Line, is_rounded: bool, is_series: bool) -> Signs:
    """Measure the judge's input. ``variance`` is each block's at the finest scale, as ``line`` gives it."""
    # In the darkest blocks, rounding and stray photons are not the noise that matters. Clipping flattens others.
    clipped = np.maximum(field.low * (variance > line.a**2 * 2), 4 * field.high)
    is_lit = variance >= min(line.a**2 / 2, quantile(variance, 0.7))
    fine = field.rings[9:].sum(axis=0) / variance
    kept = is_lit & (clipped <= max(0.1, median(clipped[is_lit])))
    kept = np.flatnonzero(kept & (fine <= _STRUCK * median(fine[kept])))
    scale = (1 / variance[kept]).astype(np.float32)
    rings = field.rings[:, kept] * scale
    orders = _by_quietness(rings, field.roughness[kept])
    count = min(max(int(_QUIET * len(kept)), _FEWEST_QUIET), len(kept))

    def mean_bands(values: Array, picks: tuple[Array, ...]) -> Array:
        even, odd = (values[:, pick].mean(axis=1) for pick in picks)
        return _log(_bands(np.where(_IS_ODD, odd, even)))

    def part(order: Array, start: float, stop: float) -> Array:
        return order[int(start * len(order)) : int(np.ceil(stop * len(order)))]

    quietest = tuple(order[:count] for order in orders)
    even, odd = (np.einsum("bk,b->k", field.spectra[kept[pick]] ** 2, scale[pick]) / count for pick in quietest)
    quiet = np.maximum(np.where(_IS_ODD[RING], odd, even), 1e-4).astype(np.float64)
    usual = mean_bands(rings, quietest)
    found = [mean_bands(rings, tuple(part(order, *span) for order in orders)) - usual for span in pairwise(_CLASSES)]
    by_level = ascending(field.surroundings[kept])
    for span in ((0, 0.25), (0.25, 0.75), (0.75, 0.95), (0.95, 1)):
        is_member = np.zeros(len(kept), bool)
        is_member[part(by_level, *span)] = True
        found.append(mean_bands(rings, tuple(part(order[is_member[order]], 0, 0.5) for order in orders)) - usual)
    found += [mean_bands(other[:, kept] * scale, quietest) - usual for other in (field.slow, field.still)]
    # Every block counts here, since those that were left out above may have raised the line.
    brightest = ascending(field.levels)[-len(variance) // 12 :]
    found += [_log(_bands((field.rings[:, brightest] / variance[brightest]).mean(axis=1))) - usual]
    calm = ascending(field.roughness[kept])[: max(len(kept) // 2, count)]
    logs = _log(_bands(rings[:, calm].T))
    found += [_log(logs.std(axis=0) * np.sqrt(_BAND_SIZES / 2)), _log(np.diff(logs, axis=1).std(axis=0))]
    some = kept[calm[:: len(calm) // _MOST_FOR_MOMENTS + 1]]
    found += [_moments(field.spectra[some], variance[some])]
    context = _context(field, variance, line, len(kept), is_rounded, is_series)
    features = np.concatenate([np.log(quiet), *found, context]).astype(np.float32)
    return Signs(quiet, count, kept[calm[:count]], float(np.sinh(found[-1][0]) / 3), features)

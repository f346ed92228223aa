"""Correlated noise as it was measured, for detectors whose spectrum is unlike any that the judge has learned."""

import numpy as np

from fmdscale.kernels.estimators.dct import RING, ring_sums
from fmdscale.kernels.estimators.features import Signs
from fmdscale.kernels.estimators.field import BlockSpectra, ring_mean
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array

_CLEAR_COLOUR = 2.0  # middle over finest frequencies
_TEXTURE_SCATTER = 1.5  # of block energies, over what noise alone gives
_NOISE_SCATTER = 1.1
_SHORT_RANGE = 5.5  # low over middle frequencies
_MANY = 100  # quiet blocks
_MOST_SKEW = 0.35
_MOST_RAISED = 4.0  # over the judge's figure
_SCENE_RINGS = 3  # the scene leaks into the rings under this one, even in quiet blocks


def _scatter(field: BlockSpectra, signs: Signs) -> float:
    """How unevenly the middle band is spread over calm blocks, against the finest. Noise gives about 1."""
    rings = ring_sums(field.spectra[signs.calm] ** 2, 1 / signs.quiet)
    ratios = np.log((ring_mean(rings, 3, 6) + 1e-6) / (ring_mean(rings, 8, 14) + 1e-6))
    return float(np.ptp(np.quantile(ratios, [0.1, 0.9])) / 2.563 / np.sqrt(2 / 22 + 2 / 28))


def _without_scene(spectrum: Array) -> Array:
    """Cap the lowest frequencies by what the rest imply, if the spectrum is one along y times one along x."""
    terms = np.hstack([np.eye(BLOCK)[frequency.ravel()] for frequency in np.indices((BLOCK, BLOCK))])
    clear = (RING >= _SCENE_RINGS) & (RING < BLOCK)  # further out, rounding adds a white floor
    smooth = np.exp(terms @ np.linalg.lstsq(terms[clear], np.log(spectrum[clear]))[0])
    capped = np.where(RING < _SCENE_RINGS, np.minimum(spectrum, smooth), spectrum)
    capped[0] = min(smooth[0], 1.3 * capped[RING == 1].mean())
    return capped


def _bands(spectrum: Array) -> list[float]:
    """The mean energy at low, middle and the finest frequencies."""
    return [spectrum[(first <= RING) & (last >= RING)].mean() for first, last in ((2, 3), (5, 7), (10, 14))]


def is_short_range(spectrum: Array) -> bool:
    """Whether only close neighbours are correlated, as in a detector. The optics spread a scene further."""
    low, middle, _ = _bands(spectrum)
    return bool(low < _SHORT_RANGE * middle)


def measured_colour(field: BlockSpectra, signs: Signs, judged: Array) -> Array | None:
    """The quiet blocks' spectrum, if it shows no sign of the scene.

    It may lie far over the ``judged`` one only if many blocks pass stricter tests.
    """
    low, middle, fine = _bands(signs.quiet)
    # Short-range correlation levels off toward low frequencies; a scene climbs ever faster.
    levels_off = middle / fine > _CLEAR_COLOUR and low / middle < 1.15 * (middle / fine) ** 1.5
    if not levels_off or abs(signs.skew) > _MOST_SKEW or (scatter := _scatter(field, signs)) > _TEXTURE_SCATTER:
        return None
    is_proven = signs.blocks >= _MANY and scatter < _NOISE_SCATTER and is_short_range(signs.quiet)
    return _without_scene(signs.quiet) if is_proven or low < _MOST_RAISED * _bands(judged)[0] else None

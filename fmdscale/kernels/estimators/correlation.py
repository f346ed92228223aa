"""Taking the spectrum of correlated noise as it was measured, where nothing in it looks like the scene.

The judge knows only the detectors that it was trained on, and this serves the others. Unless a comment says otherwise,
a limit is the 99th percentile over blank fields from simulated detectors, as ``python -m recipes.noise_judge.gates``
prints it. So noise alone rarely fails a test, and anything beyond that counts as the scene.
"""

import numpy as np

from fmdscale.kernels.estimators.dct import RING, ring_sums
from fmdscale.kernels.estimators.features import Signs
from fmdscale.kernels.estimators.field import BlockSpectra, ring_mean
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array

# Middle over finest frequencies. White noise alone reaches 1.3, and 1.75 with faint blinking in simulated movies.
_CLEAR_COLOUR = 1.8
_SHORT_RANGE = 7.0  # low over middle frequencies. Bilinear demosaicing, the widest filter, gives over 6
_MOST_SKEW = 0.3
_MOST_SCATTER = 1.4
_MOST_RAISED = 2.8  # the measured low frequencies over the judge's
_MOST_FOR_MEAN = 1.3  # the variance of a block's mean over that of its first ring
# To overrule the judge by more than that, the scatter must be known to a tenth: its standard error is 0.89 / sqrt(n).
MANY_BLOCKS = 80
_USUAL_SCATTER = 1.2  # and be under the 95th percentile for so many blocks
_SCENE_RINGS = 3  # the first rings hold a block's slope and curvature, which even a smooth scene has


def energy_scatter(field: BlockSpectra, signs: Signs) -> float:
    """How much the ratio of middle to fine energy varies between blocks, over what noise alone gives."""
    rings = ring_sums(field.spectra[signs.calm] ** 2, 1 / signs.quiet)
    ratios = np.log((ring_mean(rings, 3, 6) + 1e-6) / (ring_mean(rings, 8, 14) + 1e-6))
    return float(np.ptp(np.quantile(ratios, [0.1, 0.9])) / 2.563 / np.sqrt(2 / 22 + 2 / 28))


def _without_scene(spectrum: Array) -> Array:
    """The spectrum with the scene taken out of its lowest frequencies.

    They are capped at what the other frequencies predict, if the spectrum is a product of one along y and one along x.
    """
    terms = np.hstack([np.eye(BLOCK)[frequency.ravel()] for frequency in np.indices((BLOCK, BLOCK))])
    clear = (RING >= _SCENE_RINGS) & (RING < BLOCK)  # further out, rounding adds a white floor
    smooth = np.exp(terms @ np.linalg.lstsq(terms[clear], np.log(spectrum[clear]))[0])
    capped = np.where(RING < _SCENE_RINGS, np.minimum(spectrum, smooth), spectrum)
    capped[0] = min(smooth[0], _MOST_FOR_MEAN * capped[RING == 1].mean())
    return capped


def band_energies(spectrum: Array) -> list[float]:
    """The mean energy at low, middle and the finest frequencies."""
    return [spectrum[(first <= RING) & (last >= RING)].mean() for first, last in ((2, 3), (5, 7), (10, 14))]


def is_short_range(spectrum: Array) -> bool:
    """Whether only close neighbours are correlated, as in a detector. The optics spread a scene further."""
    low, middle, _ = band_energies(spectrum)
    return bool(low < _SHORT_RANGE * middle)


def measured_colour(field: BlockSpectra, signs: Signs, judged: Array, is_series: bool) -> Array | None:
    """The quiet blocks' spectrum, if it is that of correlated noise and shows no sign of the scene. Else None.

    It may be far higher than the judge's spectrum, ``judged``, only if many blocks pass a stricter test.
    """
    low, middle, fine = band_energies(signs.quiet)
    # A white floor, such as rounding adds, cancels in these differences.
    levels_off = middle > _CLEAR_COLOUR * fine and low - fine < _SHORT_RANGE * (middle - fine)
    # In differences between frames, skew cancels, and what is left is the chance of a few outliers.
    is_skewed = abs(signs.skew) > _MOST_SKEW and not is_series
    if not levels_off or is_skewed or (scatter := energy_scatter(field, signs)) > _MOST_SCATTER:
        return None
    is_proven = signs.blocks >= MANY_BLOCKS and scatter < _USUAL_SCATTER
    return _without_scene(signs.quiet) if is_proven or low < _MOST_RAISED * band_energies(judged)[0] else None

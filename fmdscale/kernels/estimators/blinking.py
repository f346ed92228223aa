"""Telling fine blinking spots from noise in a movie, and measuring the noise between them.

Such spots are new in each frame and reach the finest scale, so their spectrum is that of correlated noise. But a
detector's gain shows in its noise twice: as the slope of variance against the still scene's brightness, and as the
third cumulant over the variance. Blinking raises the second figure to the height of a spot, and leaves the first alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.estimators.evidence import Evidence, gentle_curve
from fmdscale.kernels.estimators.fitting import Line, fit_line, line_of
from fmdscale.kernels.estimators.ranks import ascending, median, quantile
from fmdscale.kernels.estimators.subset import sampled_rows
from fmdscale.kernels.filters import filter_valid
from fmdscale.kernels.noise.model import axis_correlations, patch_covariance
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats

BLINKING = "fine spots blink: calibrated on the pixels between them"

_PIXELS, _FEWEST_PIXELS = 2**14, 2**10  # of a frame from each run, together
_MOST_RUNS = 4
_PATCH = 3  # pixels a side
_OUTLIER = 4  # standard deviations: cosmic rays and bright spots, which no estimator takes for noise
_SURE = 3  # standard errors
# The most that a detector's two gains differ: by 3/2 in an EMCCD, times 4/3 if its noise is then blurred.
_GAINS_APART = 2
_TOO_HIGH = 1.5  # the model's variance over that of the changes
_ONE_SIDED = 0.2  # the third cumulant's terms: their sum over the sum of their sizes
# The change over two frames against that over one: 1 if spots are new in each frame, 3 for diffusion and 8 for drift.
_ABRUPT = 2.3
_BLURRED = 0.06  # the correlation of neighbours, for spots of 0.4 pixels in sigma
_QUIETEST, _QUIET = 0.02, 0.2  # shares of the patches
_TOO_QUIET = 0.6  # of the energy that the model predicts for the quietest patches
_LEVELS = 8
_DISCOUNT = 6  # an exponent, which leaves half of a figure whose two quantiles are a tenth apart, and 2% at a half


class Changes(NamedTuple):
    """How pixels differ between two consecutive frames. Each field has an entry for each sampled pixel."""

    energy: Array  # half the squared difference, whose mean is the variance
    level: Array  # the mean of the two frames
    other_level: Array  # the mean of the run's other frames, whose noise is independent of theirs
    patch_energy: Array  # the mean energy of the pixel and its eight neighbours
    # The other frames' mean over those nine. It averages out an sCMOS camera's uneven offsets, which are contrast
    # without shot noise.
    guide_level: Array
    still_level: Array  # the least brightness of those nine in any frame of the run, which leaves out the spots


def _trend(values: Array, levels: Array) -> Array:
    """The least-squares line of these values against the levels, at each level."""
    contrast = levels - levels.mean()
    return np.asarray(values.mean() + contrast * np.sum(values * contrast) / max(np.sum(contrast**2), 1e-30))


def sample_changes(runs: Sequence[Sequence[Floats]]) -> Changes | None:
    """The first and the last pair of frames of some runs. None if too few pixels lie in runs of three or more."""
    runs = [run for run in runs if len(run) > 2]
    runs = runs[:: max(-(-len(runs) // _MOST_RUNS), 1)]
    parts, taps = [], np.full(_PATCH, 1 / _PATCH, np.float32)
    for run in runs:
        rows = sampled_rows(len(run[0]), run[0].shape[1], _PIXELS // len(runs), BLOCK)
        frames = np.array([frame[rows] for frame in run])
        frames[frames >= clipping_limits(frames)[1]] = np.nan
        still = np.min([filter_valid(frame, taps, 1) for frame in frames], axis=0)
        for pair, others in ((frames[:2], frames[2:]), (frames[-2:], frames[:-2])):
            energy, level, other = (pair[0] - pair[1]) ** 2 / 2, (pair[0] + pair[1]) / 2, (others[0] + others[-1]) / 2
            patch, guide = filter_valid(energy, taps, 1), filter_valid(other, taps, 1)
            if (known := (patch > 0) & np.isfinite(still)).any():
                energy, level, other = (image[1:-1, 1:-1][known] for image in (energy, level, other))
                other += _trend(level - other, still[known])  # bleaching and flicker
                parts.append([energy, level, other, patch[known], guide[known], still[known]])
    if sum(len(part[0]) for part in parts) < 2 * _FEWEST_PIXELS:
        return None
    return Changes(*(np.concatenate(field, dtype=np.float64) for field in zip(*parts, strict=True)))


def _z_score(terms: Array) -> float:
    """The sum of these terms over its standard error. The two pairs of a run are not independent, hence the 2."""
    return float(terms.sum() / max(np.sqrt(2 * np.sum(terms**2)), 1e-300))


def _noise_quantile(share: float, freedom: float) -> float:
    """The quantile of the mean of ``freedom`` squares of unit Gaussian noise."""
    return float(2 * special.gammaincinv(freedom / 2, share) / freedom)


def _has_quieter_patches(changes: Changes, line: Line, spectrum: Array) -> bool:
    """Whether more patches hardly change than noise of this variance and spectrum allows."""
    covariance = patch_covariance(spectrum, _PATCH)
    quietest = _noise_quantile(_QUIETEST, np.trace(covariance) ** 2 / np.sum(covariance**2))
    is_quieter = changes.patch_energy < _TOO_QUIET * quietest * line.variance(changes.still_level)
    return bool(is_quieter.mean() > _QUIETEST)


def takes_blinking_for_noise(evidence: Evidence, changes: Changes, is_of_differences: bool) -> bool:
    """Whether the evidence's noise has a gain that the still scene contradicts. False if that scene has no contrast.

    Args:
        is_of_differences: False for evidence of single frames, which may share noise that ``changes`` then lack.
    """
    line = line_of(evidence)
    energy, level, other, _, guide, still = changes
    usual = max(line.variance(level.mean()), 1e-30)
    # One limit serves all levels, since one that rose with the level would give the variance a slope.
    # It is at least four photons, which are rare in a dim movie but are its noise.
    brightest = line.variance(quantile(still[::7], 0.99))
    limit = _OUTLIER**2 * max(brightest, usual, line.a**2, median(energy[::7]) / _noise_quantile(0.5, 1))
    kept = (energy < limit) & ((level - other) ** 2 < limit)
    # The slope is rise over run. Taking the contrast from the other frames keeps the pair's own noise out of both.
    weight = kept / np.maximum(line.variance(guide), usual / 2) ** 2
    contrast = weight * (guide - np.average(guide, weights=weight))
    rise, run = (contrast * (values - np.average(values, weights=weight)) for values in (energy, level))

    def is_slope_under(gain: float) -> bool:
        return _z_score(rise - gain * run) < -_SURE

    if _z_score(run) < 2 * _SURE:
        return False
    spare, is_bright = kept * (energy - line.variance(level) / _TOO_HIGH), guide > guide.mean() + guide.std()
    if is_of_differences and min(_z_score(spare), _z_score(spare[is_bright])) < -_SURE:
        return True
    third = kept * 2 * energy * (level - other)  # its mean is the third cumulant
    variance = np.maximum(line.variance((level + other) / 2), usual / 2)
    if _z_score(third / (variance * np.sqrt(variance))) < _SURE:
        return False
    if not is_slope_under(np.sum(third / variance) / np.sum(kept * energy / variance) / _GAINS_APART):
        return False
    # Something blinks. But the estimator may have told it from the noise, as it does with wider spots.
    only_adds_light = third.sum() > _ONE_SIDED * abs(third).sum()
    is_abrupt = np.sum((level - other) ** 2) < _ABRUPT * energy.sum()
    if only_adds_light and is_abrupt and axis_correlations(evidence.spectrum).min() > _BLURRED:
        return True
    if only_adds_light and is_slope_under(line.a):
        return True
    return (is_of_differences or bool(only_adds_light)) and _has_quieter_patches(changes, line, evidence.spectrum)


def noise_between_spots(changes: Changes) -> Evidence:
    """White noise with the variance of the patches that change least, at each brightness of the still scene.

    Where spots leave no gaps, those patches hold the spots' flanks and overstate the noise. Their energies then
    spread further than those of noise do, and the figure is lowered steeply with that spread.
    """
    groups = np.array_split(ascending(changes.still_level), _LEVELS)
    stills, levels = ([median(field[group]) for group in groups] for field in (changes.still_level, changes.level))
    energies = np.array([quantile(changes.patch_energy[group], _QUIET) for group in groups])
    relative = changes.patch_energy / np.interp(changes.still_level, stills, energies)
    quietest, quiet = (quantile(relative, at) / _noise_quantile(at, _PATCH**2) for at in (_QUIETEST, _QUIET))
    variances = energies * quietest * min(quietest / quiet, 1) ** _DISCOUNT
    curve = np.column_stack([levels, variances, np.full(_LEVELS, len(relative) / _LEVELS / _PATCH**2)])
    if not fit_line(curve, float(np.sqrt(variances.mean()))).has_slope:
        curve = gentle_curve(float(np.mean(levels)), float(variances.min()))
    return Evidence("single", curve, note=BLINKING)

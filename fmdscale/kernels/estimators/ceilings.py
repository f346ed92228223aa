"""Upper limits on the noise, from pixels or small patches. Each replaces an estimate that the scene has raised."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.estimators.dct import block_spectra
from fmdscale.kernels.estimators.evidence import Evidence, gentle_curve, level_curve
from fmdscale.kernels.estimators.fitting import line_of
from fmdscale.kernels.estimators.ranks import ascending, median, quantile
from fmdscale.kernels.types import Array, Floats

CROWDED = "the scene is too crowded to tell from noise: calibrated on the darkest pixels"
SHARP = "the scene is too sharp to tell from noise: calibrated on the darkest patches"

_TAIL, _TAIL_WIDTH = (0.002, 0.02), 0.824  # two quantiles, and their distance in a normal distribution
_SAMPLE = 2**13  # pixels of a run
_FEWEST_PIXELS = 1024
_ONE_SIDED = 5  # the pixels' variance over that of their lower tail
_SPARSE = 0.2  # deviations from the darkest pixels to the mean; under it, events are too rare to be a crowd
_DARK = 0.35  # deviations from them to the median; under it, most pixels caught no photon
_FEATURELESS = 2.5  # the variance of blocks' levels, over what noise alone gives
_MOST_DETECTOR_SKEW = 1.7  # skewness times that distance: 1 for counted photons, 1.5 for an EMCCD and 2 for speckle
_BLURRED = 0.06  # the correlation of neighbours
_TAKEN = 0.1  # of the crowd's variance; a lower figure for the noise has not mistaken it
_MOST_RUNS = 4
_AGREED = 1.3
_PATCH = 4
_DARKEST_SHARE = 0.15  # of the patches
_QUIETER = 6  # correlation hides up to a third of this in a small patch
_FLAT_LINE = 0.15  # the variance at the dark level over that at the mean; under it, the dark level is a mere detail
_STRUCTURED = 10  # the scene's variance over the noise's


class _Floor(NamedTuple):
    """The darkest pixels under a crowd."""

    level: float
    variance: float
    crowd: float  # the variance of all the pixels


def _sample(frames: Sequence[Floats]) -> Array:
    """About `_SAMPLE` finite pixels, spread evenly over the frames."""
    step = len(frames) * frames[0].size // _SAMPLE | 1
    pixels = np.concatenate([frame.ravel()[::step] for frame in frames]).astype(np.float64)
    return np.asarray(pixels[np.isfinite(pixels)])


def _relief(run: Sequence[Floats]) -> float:
    """The variance between blocks of the run's mean, scaled so that white noise gives its own variance."""
    levels = np.array([block_spectra(frame)[:, 0] for frame in run], np.float64).mean(axis=0)
    levels = levels[np.isfinite(levels)]
    return float(levels.var() * len(run)) if len(levels) > 1 else np.inf


def _correlation(run: Sequence[Floats], lag: int = 1) -> float:
    """The correlation of pixels ``lag`` apart, along y or x, whichever is less. A movie is differenced first."""
    changes = np.diff(run, axis=0) if len(run) > 1 else run[0][None]
    variance = float(np.nanvar(changes))
    steps = changes[:, lag:] - changes[:, :-lag], changes[..., lag:] - changes[..., :-lag]
    return min(1 - float(np.nanmean(step**2)) / (2 * variance) for step in steps)


def _crowd_floor(run: Sequence[Floats], is_white: bool = False) -> _Floor | None:
    """The level and variance of the darkest pixels, if the brighter ones look like a crowd of spots. Else None."""
    if len(pixels := _sample(run)) < _FEWEST_PIXELS:
        return None
    (lowest, low), mean, deviation = (quantile(pixels, at) for at in _TAIL), pixels.mean(), pixels.std()
    floor = ((low - lowest) / _TAIL_WIDTH) ** 2
    low += 2 * np.sqrt(floor)  # from the tail to the level that it spreads around
    if not 0 < _ONE_SIDED * floor < deviation**2 or mean - low < _SPARSE * deviation:
        return None
    if (relief := _relief(run) / deviation**2) > _FEATURELESS * 3**2:  # the most that any correlation explains
        return None
    if relief > _FEATURELESS * (1 + 2 * max(correlation := _correlation(run), 0)) ** 2:
        return None
    skew = np.mean((pixels - mean) ** 3) * (mean - low) / deviation**4
    is_speckle = skew > _MOST_DETECTOR_SKEW and median(pixels) - low > _DARK * deviation
    # In one frame, the correlation may be that of a fine scene which was rightly told from white noise.
    is_blurred = correlation > _BLURRED and (len(run) > 1 or not is_white)
    # Wider spots under true white noise reach further than their weak correlation implies.
    is_blurred = is_blurred and _correlation(run, 2) < correlation**2 + _BLURRED / 4
    return _Floor(low, floor, deviation**2) if is_blurred or is_speckle else None


def noise_under_crowd(evidence: Evidence, runs: Sequence[Sequence[Floats]]) -> Evidence | None:
    """The variance of the darkest pixels, if the evidence takes a crowd of fine spots for noise. Else None.

    Such spots reach the finest scale, as noise does. But they only add light, so the darkest pixels spread far less
    than the rest. That is also true of a detector that catches few photons. So the frames must also show no other
    scene, and their "noise" must be correlated, or more skewed than any detector's.
    """
    runs, is_white = runs[:: -(-len(runs) // _MOST_RUNS)], bool((evidence.spectrum == 1).all())
    floors = [floor for run in runs if (floor := _crowd_floor(run, is_white))]
    if 2 * len(floors) < len(runs):
        return None
    level, variance, crowd = np.median(floors, axis=0)
    if np.average(evidence.curve[:, 1], weights=evidence.curve[:, 2]) < max(_ONE_SIDED * variance, _TAKEN * crowd):
        return None
    return Evidence("single", gentle_curve(level, variance), motion=evidence.motion, note=CROWDED)


def unless_dark_patches_are_quieter(evidence: Evidence, frame: Floats) -> Evidence:
    """The evidence, or the variance in the frame's darkest patches if it claims far more noise than they show.

    In a bright, sharp scene every block may hold an edge, while smaller patches fit between the objects.
    """
    rows, columns = (size // _PATCH for size in frame.shape)
    patches = frame[: rows * _PATCH, : columns * _PATCH].reshape(rows, _PATCH, columns, _PATCH).swapaxes(1, 2)
    patches = patches.reshape(-1, _PATCH**2)[:: rows * columns // _SAMPLE + 1].astype(np.float64)
    patches = patches[np.ptp(patches, axis=1) > 0]  # neither holes nor masks
    if not len(evidence.curve) or patches.size < _FEWEST_PIXELS:
        return evidence
    dark = patches[ascending(patches.mean(axis=1))[: int(_DARKEST_SHARE * len(patches))]]
    level, variance, line = dark.mean(), median(dark.var(axis=1, ddof=1)), line_of(evidence)
    claimed, usual = line.variance(level), line.variance(patches.mean())
    is_clipped = np.mean(dark == dark.min()) > _DARKEST_SHARE
    if is_clipped or claimed < max(_QUIETER * variance, _FLAT_LINE * usual) or patches.var() < _STRUCTURED * usual:
        return evidence
    return Evidence("single", gentle_curve(level, variance), motion=evidence.motion, note=SHARP)


def unless_differences_are_lower(evidence: Evidence, runs: Sequence[Sequence[Floats]]) -> Evidence:
    """The evidence of each pixel's differences in time, unless that of single frames, ``evidence``, is clearly lower.

    It is for frames too small for blocks. They have no quiet region, so a fine scene passes for noise in each.
    """
    first, second = np.concatenate([np.reshape([run[:-1], run[1:]], (2, -1)) for run in runs], axis=1, dtype=float)
    known = np.isfinite(first) & np.isfinite(second)
    levels, energies = (first[known] + second[known]) / 2, (first[known] - second[known]) ** 2 / 2
    if len(curve := level_curve(levels, levels, energies, 1, 0 * levels, 0 * levels)) == 0:
        return evidence
    # Noise alone scatters these levels by most of a deviation.
    differences = Evidence("stack", curve, float(np.sqrt(energies.mean())) / 3)
    level = float(levels.mean())
    in_time, in_space = (line_of(found).variance(level) for found in (differences, evidence))
    return differences if in_time < _AGREED * in_space else evidence

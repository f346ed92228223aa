"""Noise and its spectrum, where the scene may be in every measurement: one frame, or captures that differ.

Too low a figure leaves some noise in, and too high a one erases the scene. So each step starts from what a scene
can fake least: the finest scale, the quietest blocks, and the fastest change in time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.estimators.correlation import measured_colour
from fmdscale.kernels.estimators.curves import finest_curve, fitted_variance, level_error, whole_curve
from fmdscale.kernels.estimators.dct import RING, RING_SIZES
from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.estimators.features import Signs, read_signs
from fmdscale.kernels.estimators.field import BlockSpectra, ring_mean
from fmdscale.kernels.estimators.judge import judge
from fmdscale.kernels.estimators.ranks import ascending, quantile
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats

FEWEST_BLOCKS = 12
# The judge's odds at which noise is taken as correlated: with the measurement to confirm it, and without.
_POSSIBLE, _LIKELY = -1.0, 1.5
_SURE = 0.92  # a share of noise over this is all of it, within the judge's error


class Observation(NamedTuple):
    """A first measurement of a field, at the finest scale only, with what the judge needs to extend it."""

    darkest: float  # a tenth of the pixels are under it
    curve: Array  # at the finest scale
    variance: Array  # of each block, by that curve
    signs: Signs
    is_series: bool  # of differences between frames, not of single frames


def observe(field: BlockSpectra, runs: Sequence[Sequence[Floats]]) -> Observation | None:
    """Measure the field of these runs at the finest scale. None if it has too few blocks or shows no noise."""
    # The lowest value may be a blank border.
    pixels = np.concatenate([run[0].ravel()[:: run[0].size // 2**10 | 1] for run in runs])
    lit = pixels[pixels > np.fmin.reduce(pixels)]
    darkest = quantile(lit, 0.1) if len(lit) else np.inf
    if len(field.levels) < FEWEST_BLOCKS or len(curve := finest_curve(field, darkest)) == 0:
        return None
    variance, line = fitted_variance(curve, field, level_error(field, ring_mean(field.rings, 5, 8)), darkest)
    is_rounded = np.array_equal(lit, np.rint(lit))
    is_series = len(runs[0]) > 1
    return Observation(darkest, curve, variance, read_signs(field, variance, line, is_rounded, is_series), is_series)


def level_ends(field: BlockSpectra) -> tuple[Array, Array]:
    """The darker blocks and the brightest, for each of which the judge gives a figure."""
    order = ascending(field.levels)
    return order[: len(order) * 3 // 5], order[-len(order) // 12 :]


def _by_ring(spectrum: Array) -> Array:
    return np.asarray((np.bincount(RING, spectrum) / RING_SIZES)[RING])


def measure_field(field: BlockSpectra, seen: Observation) -> Evidence:
    """Measure the noise at the frequencies that the judge finds nearly free of the scene, less the scene's share."""
    quiet, (odds, floor, noise, bright) = seen.signs.quiet, judge(seen.signs)
    measured = measured_colour(field, seen.signs, noise, seen.is_series) if odds > _POSSIBLE else None
    if is_white := measured is None and odds < _LIKELY:
        noise = np.full(RING.size, floor)
    elif measured is not None:
        noise, bright = measured, 1.0
    # A coefficient counts by the share of it that is noise.
    chance = 1 + 1.5 * np.sqrt(2 / seen.signs.blocks / RING_SIZES[RING])
    share = np.minimum(_by_ring(noise / quiet) * chance, 1)
    weights = (share / share[RING >= 4].max()) ** 6 / (noise / noise.mean() + 0.1) * (RING >= 4)
    found = (weights * noise).sum() / (weights * quiet).sum()
    spectrum = noise / noise.mean()
    usual = np.maximum(_by_ring(quiet / noise), 1) * noise
    curve = whole_curve(field, seen.darkest, seen.variance, noise, usual, weights, seen.is_series and not is_white)
    if len(curve) == 0:
        curve = seen.curve * [1, noise.mean(), 1]
    else:
        curve[:, 1] *= np.interp(found, [0, _SURE**3, _SURE], [0, _SURE**3, 1])
    if bright < _SURE**2:
        ends = [(field.levels[part].mean(), seen.variance[part].mean() * noise.mean()) for part in level_ends(field)]
        (dark_level, dark), (bright_level, top) = ends
        slope = max(top * bright - dark, 0) / max(bright_level - dark_level, 1e-30)
        curve[:, 1] = np.minimum(curve[:, 1], (dark + slope * np.maximum(curve[:, 0] - dark_level, 0)) / _SURE)
    error = level_error(field, seen.variance * noise[0])
    return Evidence(
        "single",
        curve,
        error,
        np.ones((BLOCK, BLOCK)) if is_white else spectrum.reshape(BLOCK, BLOCK),
        darkest=seen.darkest,
    )

"""Curves of variance against level, measured at the frequencies that the scene does not reach.

A scene's detail fades toward high frequencies. So a block counts in one band of frequencies only if the next lower
band shows little but noise. Choosing by another band does not bias the one that is measured.
"""

from itertools import pairwise

import numpy as np

from fmdscale.kernels.estimators.dct import ring_sums
from fmdscale.kernels.estimators.evidence import level_curve
from fmdscale.kernels.estimators.field import BlockSpectra, ring_mean
from fmdscale.kernels.estimators.fitting import Line, fit_line, steepest_slope
from fmdscale.kernels.estimators.ranks import ascending, median, quantile
from fmdscale.kernels.types import Array

_BANDS = ((1, 3), (4, 6), (7, 9), (10, 14))
_CLEAN_BAND = 1.6  # times the energy of quiet blocks
_FLAT = 12  # times the variance of a block's level
_FEWEST_ALIKE = 256
_GROUPS, _FEWEST_IN_GROUP = 10, 40
_LEAST_MOVED = 0.2  # a share of the blocks
_UNEVEN = 1.5  # the mean energy over that quantile; noise gives about 1.2
_USUAL = 0.65  # a little over the median of that ratio in a flat field


def level_error(field: BlockSpectra, variance: Array) -> float:
    """The standard error of a curve's levels, for noise of this variance. A smaller range of levels gives no slope."""
    return float(np.sqrt(np.mean(variance / field.pixels))) / 3


def fitted_variance(curve: Array, field: BlockSpectra, error: float, darkest: float) -> tuple[Array, Line]:
    """The variance that the line through this curve gives each block, and that line."""
    line = fit_line(curve, error, darkest)
    return np.maximum(line.variance(field.levels), curve[:, 1].min() / 2), line


def curve_of(field: BlockSpectra, energies: Array, samples: Array, variance: Array) -> Array:
    """A curve from the blocks' energies, each a mean of ``samples`` squares. ``variance`` is that of a block's mean.

    Grouping blocks by their own noisy level would bend the curve. So they are grouped by their neighbours' level, and
    by their own only as far as it differs from that by more than noise.
    """
    apart = field.levels - field.surroundings
    squares = apart**2 * field.pixels / variance
    trust = np.ones(len(apart))
    for alike in np.array_split(ascending(field.surroundings), min(len(apart) // _FEWEST_ALIKE + 1, 6)):
        trust[alike] = np.where(squares[alike] < _FLAT, 1 - _USUAL / max(median(squares[alike]), _USUAL), 1)
    kept = samples > 0
    parts = field.surroundings + trust * apart, field.levels, energies, samples, field.low, field.high
    return level_curve(*(part[kept] for part in parts))


def _possible(curve: Array, darkest: float) -> Array:
    """The curve without those points to which a line would give dark pixels a negative variance."""
    curve = curve[np.argsort(curve[:, 0], kind="stable")]
    level, variance, samples = curve.T
    above = np.maximum(level - darkest, 1e-30)
    slopes = np.minimum.accumulate(steepest_slope(above, variance * (1.15 + 3 * np.sqrt(2 / samples))))
    return np.asarray(curve[variance <= slopes * above])


def finest_curve(field: BlockSpectra, darkest: float) -> Array:
    """The variance at the finest scale, whatever the noise's spectrum. A tenth of the pixels are under ``darkest``."""
    fine, below = ring_mean(field.rings, 9, 14), ring_mean(field.rings, 5, 8)
    samples, usual = np.full(len(fine), 21.0), np.full(len(fine), median(below))
    curve = _possible(curve_of(field, fine, samples, usual), darkest)
    if len(curve) == 0:
        return curve
    variance = fitted_variance(curve, field, level_error(field, usual), darkest)[0]
    for _ in range(2):
        quiet = quantile(below / variance, 0.25) * variance
        if len(cleaner := _possible(curve_of(field, fine, samples * (below <= 2.2 * quiet), 1.25 * quiet), darkest)):
            curve, variance = cleaner, fitted_variance(cleaner, field, level_error(field, quiet), darkest)[0]
    return curve


def _by_level(levels: Array) -> list[Array]:
    """The blocks in groups of like brightness, in even steps of the noise. Small groups are left out."""
    root = np.sqrt(levels - levels.min())
    steps = np.minimum(root * (_GROUPS / max(root.max(), 1e-30)), _GROUPS - 1).astype(np.intp)
    return [np.flatnonzero(steps == step) for step in np.flatnonzero(np.bincount(steps) >= _FEWEST_IN_GROUP)]


def _least_moved(energies: Array, groups: list[Array]) -> Array:
    """A mask of the blocks to measure: all of a group or, if its energies are too uneven for noise, its quietest.

    Motion can be strongest in a middle band, where the band below gives no warning of it. ``energies`` are those of
    all the other bands, so that choosing by them does not bias the one that is measured.
    """
    kept = np.ones(len(energies), bool)
    for group in groups:
        if energies[group].mean() > _UNEVEN * (quiet := quantile(energies[group], _LEAST_MOVED)):
            kept[group] = energies[group] <= quiet
    return kept


def whole_curve(
    field: BlockSpectra, darkest: float, variance: Array, noise: Array, quiet: Array, weights: Array, may_move: bool
) -> Array:
    """The variance over all frequencies.

    Args:
        variance: Each block's, as known so far.
        noise: The noise's spectrum, over ``variance``.
        quiet: The spectrum of quiet blocks, over ``variance``: noise, and what is left of the scene.
        weights: How far each coefficient is trusted.
        may_move: Whether motion may outweigh the noise at middle frequencies: in differences with correlated noise.
    """
    energies = field.spectra**2
    rings, expected = ring_sums(energies, weights), ring_sums(noise[None] / noise.mean(), weights)
    whitened = ring_sums(energies, 1 / np.maximum(quiet, 0.1 * noise.mean()))
    usual = ring_sums(quiet[None], 1 / np.maximum(quiet, 0.1 * noise.mean()))
    total, samples = np.zeros(len(variance)), np.zeros(len(variance))
    groups = _by_level(field.levels) if may_move else []
    for below, (first, last) in pairwise(_BANDS):
        is_clean = ring_mean(whitened, *below) < _CLEAN_BAND * variance * ring_mean(usual, *below)
        if may_move:
            others = np.delete(whitened, np.r_[0, first : last + 1], axis=0).sum(axis=0)
            is_clean &= _least_moved(others / variance, groups)
        total += is_clean * rings[first : last + 1].sum(axis=0)
        samples += is_clean * expected[first : last + 1].sum()
    return _possible(curve_of(field, total / np.maximum(samples, 1e-30), samples, variance * noise[0]), darkest)

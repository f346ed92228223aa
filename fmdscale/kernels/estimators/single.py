"""Noise from one frame, with its spectrum: Foi's curve, refined on the DCT of 8x8 blocks.

One frame cannot tell fine texture from correlated noise for certain. The noise is taken as white
unless the finest scales are clearly coloured, and coloured alike all over the flat areas.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.estimators.dct import RING, around, band, grid_of, split_blocks
from fmdscale.kernels.estimators.evidence import Evidence, level_curve
from fmdscale.kernels.estimators.fitting import fit_line
from fmdscale.kernels.estimators.foi import measure_foi
from fmdscale.kernels.noise.model import WHITE
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats

_FLAT_SHARE = 0.25
_FEWEST_BLOCKS = 24
_LONE_SPOT = 2.5  # times the median energy: a spot that the neighbours did not show
_BANDS = ((1, 3), (4, 6), (7, 9), (10, 14))
_CLEAN_BAND = 1.6
_CLEAR_COLOUR = 1.15  # middle over finest frequencies
_TEXTURE_SCATTER = 1.5  # of block energies, over what noise alone gives
_SCENE_RINGS = 3  # the scene leaks into the rings under this one, even in flat blocks


class _Field(NamedTuple):
    """The usable blocks of some frames."""

    levels: Array
    surroundings: Array  # the neighbours' level
    energies: Array
    low: Array
    high: Array
    structure: Array  # judged from the neighbours alone, so choosing by it does not choose weak noise


def _field(frame: Floats, limits: tuple[float, float]) -> _Field:
    blocks = split_blocks(frame, limits)
    energies = blocks.spectra**2
    coarse, fine = (around(band(energies, *rings).reshape(grid_of(frame))).ravel() for rings in ((1, 3), (7, 14)))
    parts = (
        blocks.levels,
        around(blocks.levels.reshape(grid_of(frame))).ravel() / 8,
        energies,
        blocks.low,
        blocks.high,
        coarse / np.maximum(fine, 1e-30),
    )
    return _Field(*(part[blocks.usable] for part in parts))


def _flat_energies(field: _Field, variance: Array, gain: float) -> Array:
    """The flattest blocks' energies, over the variance expected at their level."""
    # In the darkest blocks, rounding and stray photons are not the noise that matters.
    lit = np.flatnonzero((variance >= min(gain**2 / 2, np.quantile(variance, 0.7))) & (field.high == 0))
    flat = lit[np.argsort(field.structure[lit], kind="stable")[: max(int(_FLAT_SHARE * len(lit)), _FEWEST_BLOCKS)]]
    energies = field.energies[flat] / variance[flat, None].astype(np.float32)
    coarse = band(energies, 1, 5)
    return np.asarray(energies[coarse <= _LONE_SPOT * np.median(coarse)] if len(flat) else energies)


def _scatter(energies: Array, spectrum: Array) -> float:
    """How unevenly the middle band is spread over blocks, against the finest. Noise gives about 1."""
    whitened = energies / spectrum
    ratios = np.log((band(whitened, 3, 6) + 1e-6) / (band(whitened, 8, 14) + 1e-6))
    quartiles = np.quantile(ratios, [0.1, 0.9])
    return float(np.ptp(quartiles) / 2.563 / np.sqrt(2 / 22 + 2 / 28))


def _without_scene(spectrum: Array) -> Array:
    """Cap the lowest frequencies by what the rest imply, if the spectrum is one along y times one along x."""
    terms = np.hstack([np.eye(BLOCK)[frequency.ravel()] for frequency in np.indices((BLOCK, BLOCK))])
    clear = (RING >= _SCENE_RINGS) & (RING < BLOCK)  # further out, rounding adds a white floor
    smooth = np.exp(terms @ np.linalg.lstsq(terms[clear], np.log(spectrum[clear]))[0])
    capped = np.where(RING < _SCENE_RINGS, np.minimum(spectrum, smooth), spectrum)
    capped[0] = min(smooth[0], 1.3 * capped[RING == 1].mean())
    return capped


def _spectrum(flat: Array) -> Array:
    """Relative to the variance that ``flat`` was divided by."""
    if len(flat) < _FEWEST_BLOCKS // 2:
        return WHITE.ravel()
    measured = np.maximum(flat.mean(axis=0, dtype=np.float64), 1e-6)
    low, middle, fine = (float(band(measured[None], *rings)[0]) for rings in ((2, 3), (5, 7), (10, 14)))
    coloured = middle / fine > _CLEAR_COLOUR + 1.5 / np.sqrt(len(flat))
    # Short-range correlation levels off toward low frequencies; a scene climbs ever faster.
    levels_off = low / middle < 1.15 * (middle / fine) ** 1.5
    if not (coloured and levels_off and _scatter(flat, measured) < _TEXTURE_SCATTER):
        return WHITE.ravel()
    return _without_scene(measured)


def _curve_beyond_scene(field: _Field, variance: Array, spectrum: Array) -> Array:
    """Measure each block in the bands that its part of the scene does not reach.

    A scene fades with frequency. A band counts where the one below it shows little but noise,
    which says nothing about the band's own noise.
    """
    weights = (1 / (spectrum + 0.1)).astype(np.float32)
    weighted, expected = field.energies * weights, (spectrum * weights).astype(np.float32)[None]
    bands = [band(weighted, *rings) / band(expected, *rings) for rings in _BANDS]
    total, samples = np.zeros(len(variance)), np.zeros(len(variance))
    for below, energy, (first, last) in zip(bands, bands[1:], _BANDS[1:], strict=False):
        count = (below < _CLEAN_BAND * variance) * expected[0, (first <= RING) & (last >= RING)].sum()
        total, samples = total + count * energy, samples + count
    kept = samples > 0
    is_flat = (field.levels - field.surroundings) ** 2 < 12 * variance * spectrum[0] / RING.size
    guide = np.where(is_flat, field.surroundings, field.levels)
    return level_curve(
        guide[kept],
        field.levels[kept],
        total[kept] / samples[kept],
        samples[kept],
        field.low[kept],
        field.high[kept],
    )


def _expected_variance(evidence: Evidence, levels: Array) -> tuple[Array, float]:
    line = fit_line(evidence.curve, evidence.level_error)
    return np.maximum(line.variance(levels), evidence.curve[:, 1].min() / 2), line.a


def measure_single(frames: Sequence[Floats]) -> Evidence:
    evidence, limits = measure_foi(frames), clipping_limits(np.stack(frames))
    field = _Field(*map(np.concatenate, zip(*(_field(frame, limits) for frame in frames), strict=True)))
    if len(evidence.curve) == 0 or len(field.levels) < _FEWEST_BLOCKS:
        return evidence
    variance, gain = _expected_variance(evidence, field.levels)
    spectrum = _spectrum(_flat_energies(field, variance, gain))
    variance, spectrum = variance * spectrum.mean(), spectrum / spectrum.mean()
    level_error = float(np.sqrt(np.median(variance) * spectrum[0])) / (3 * BLOCK)
    for _ in range(2):
        if len(curve := _curve_beyond_scene(field, variance, spectrum)):
            evidence = Evidence("single", curve, level_error, spectrum.reshape(BLOCK, BLOCK))
            variance, _ = _expected_variance(evidence, field.levels)
    return evidence

"""Frames as a field of 8x8 blocks to measure noise in, with as much of the scene taken out as time allows.

A run of consecutive frames is transformed along time by orthonormal polynomials. Noise that is new in each frame
has the same variance in every such band. A still scene lies wholly in the first band, and one that moves or
changes smoothly fades toward the last, so the noise is measured in the last.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fmdscale.kernels.estimators.dct import RING_SIZES, Blocks, around, grid_of, ring_sums, split_blocks
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats

_FEWEST_BLOCKS = 16  # to compare two frames' brightness
_STRUCTURED = 12  # coarse over fine energy


class BlockSpectra(NamedTuple):
    """The measurable blocks of some runs of frames.

    Each entry has a value for each block along its last axis, and ``spectra`` along its first.
    """

    spectra: Floats  # (block, 64); the first coefficient is about the local mean
    rings: Floats  # (ring, block): the spectra's squares, summed over each ring
    slow: Floats  # the same for the slowest change in time; ``rings`` itself for single frames
    still: Floats  # the same for the run's mean
    levels: Array
    surroundings: Array  # the neighbours' level
    pixels: Array  # how many pixels' worth each level is a mean of
    roughness: Array  # the neighbours' coarse over their fine energy, which owes nothing to this block's noise
    low: Array  # share of pixels clipped
    high: Array


def ring_mean(rings: Array, first: int, last: int) -> Array:
    """Each block's mean energy over the coefficients whose ring is from ``first`` to ``last``."""
    return np.asarray(rings[first : last + 1].sum(axis=0) / RING_SIZES[first : last + 1].sum())


def brightness(means: Array) -> Array:
    """Each frame's signal over the first's, from ``(frame, block)`` means. Bleaching scales it, but not the offset."""
    if means.shape[1] < _FEWEST_BLOCKS:
        return np.ones(len(means))
    spreads, apart = means.std(axis=1), (means - means[0]).std(axis=1)
    related = apart.max() < 0.7 * spreads.max() < 3 * spreads.min()
    return np.asarray(spreads / spreads[0] if related else np.ones(len(means)))


def _time_bands(signals: Array) -> Array:
    """Orthonormal weights over a run's frames. All rows but the first cancel a still scene of this brightness."""
    bands: list[Array] = []
    times = np.linspace(-1, 1, len(signals))
    for power in range(len(signals)):
        band = signals * times**power
        for earlier in bands:
            band = band - (band * earlier).sum() * earlier
        bands.append(band / np.sqrt((band**2).sum()))
    return np.array(bands)


def _fields_of(run: Sequence[Blocks], grid: tuple[int, int]) -> list[BlockSpectra]:
    """The blocks of one run, once for each of its fastest bands in time."""
    usable = np.logical_and.reduce([blocks.usable for blocks in run])
    varies = usable & np.logical_or.reduce([blocks.varies for blocks in run])
    if not varies.any():
        return []
    levels = np.stack([blocks.levels for blocks in run])
    weights = _time_bands(brightness(levels[:, usable]))
    neighbours = around(usable.reshape(grid).astype(np.float64)).ravel()

    def near(values: Array) -> Array:
        """The mean over the usable neighbours; a block's own value if there are none."""
        total = around(np.where(usable, values, 0).astype(np.float64).reshape(grid)).ravel()
        return np.asarray(np.where(neighbours > 0, total / np.maximum(neighbours, 1), values))

    spectra = np.einsum("jt,tbk->jbk", weights.astype(np.float32), np.stack([blocks.spectra for blocks in run]))
    means = BLOCK * np.einsum("jt,tb->jb", weights, levels)
    spectra[0, :, 0] = (means[0] - near(means[0])) * np.sqrt(8 / 9)
    spectra[1:, :, 0] = means[1:] - means[1:, usable].mean(axis=1, keepdims=True) * (usable.sum() >= _FEWEST_BLOCKS)
    rings = [ring_sums(band**2) for band in spectra]
    low, high = (np.mean([getattr(blocks, end) for blocks in run], axis=0) for end in ("low", "high"))
    # Clipping can be undone where noise reaches the limit, but not where the scene does.
    is_structured = ring_mean(rings[0], 1, 3) > _STRUCTURED * ring_mean(rings[-1], 4, 14)
    is_spoilt = is_structured & (high > 0)
    kept = varies & ~is_spoilt if np.sum(varies & ~is_spoilt) >= _FEWEST_BLOCKS else varies
    fields = []
    for band in range(len(run) - max(len(run) // 2, 1), len(run)):
        level = np.einsum("t,tb->b", weights[band] ** 2, levels)
        roughness = near(ring_mean(rings[band], 1, 3)) / np.maximum(near(ring_mean(rings[band], 7, 14)), 1e-30)
        pixels = np.full(len(level), BLOCK**2 / np.sum(weights[band] ** 4))
        parts: list[Any] = [rings[band], rings[min(1, band)], rings[0], level, near(level), pixels, roughness]
        parts = [part[..., kept] for part in (*parts, low * ~is_structured, high)]
        fields.append(BlockSpectra(spectra[band, kept], *parts))
    return fields


def field_of(runs: Sequence[Sequence[Floats]], limits: tuple[float, float]) -> BlockSpectra | None:
    """The blocks of these runs of frames. A run of one frame is measured as it is. None if no block is usable."""
    fields = [
        field for run in runs for field in _fields_of([split_blocks(frame, limits) for frame in run], grid_of(run[0]))
    ]
    if not fields:
        return None
    spectra, *rest = zip(*fields, strict=True)
    return BlockSpectra(np.concatenate(spectra), *(np.concatenate(part, axis=-1) for part in rest))

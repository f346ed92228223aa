"""Noise from repeated captures: their differences hold the noise and none of a still scene."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.estimators.dct import RING, Blocks, band, split_blocks
from fmdscale.kernels.estimators.evidence import Evidence, level_curve
from fmdscale.kernels.estimators.fitting import fit_line
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats

# Over this, captures differ by so much more than their noise that the scene is not still.
MOVING = 0.1

_QUIET_SHARE = 0.3
_FEWEST_BLOCKS = 16
_STRUCK = 5  # times the variance: a block that a cosmic ray hit
_ROUNDS = 3


class _Difference(NamedTuple):
    """Two captures, block by block."""

    guide: Array  # the level in other captures, where there are any
    levels: Array
    energies: Array  # (blocks, 64), of the difference
    structure: Array  # low-frequency energy of the sum, which noise leaves independent of the difference
    low: Array
    high: Array


def _subtract(first: Blocks, second: Blocks, plane: Sequence[Blocks] = ()) -> _Difference:
    usable = first.usable & second.usable
    x, y = first.spectra[usable], second.spectra[usable]
    gain = shift = 0.0
    if len(x):
        # Bleaching and flicker scale the signal, not the offset: regress on the block means.
        means = x[:, 0].astype(np.float64), y[:, 0].astype(np.float64)
        spreads = [np.std(mean) for mean in means]
        related = len(x) >= _FEWEST_BLOCKS and np.std(means[0] - means[1]) < 0.7 * max(spreads) < 3 * min(spreads)
        gain = float(spreads[1] / spreads[0]) if related else 1.0
        shift = float(np.mean(means[1] - gain * means[0])) if len(x) >= _FEWEST_BLOCKS else 0.0
    weight = np.float32(1 / (1 + gain**2))
    difference = y - np.float32(gain) * x
    difference[:, 0] -= shift
    levels = (y[:, 0] + gain**2 * x[:, 0].astype(np.float64)) * weight / BLOCK
    structure = band((x + np.float32(gain) * y) ** 2, 1, 3) * weight
    clipped = ((first.low + second.low)[usable] / 2, (first.high + second.high)[usable] / 2)
    others = [blocks.levels[usable] for blocks in plane if blocks is not first and blocks is not second]
    return _Difference(
        np.mean(others, axis=0) if others else levels, levels, difference**2 * weight, structure, *clipped
    )


def _joined(pairs: Sequence[tuple[Blocks, Blocks, Sequence[Blocks]]]) -> _Difference:
    return _Difference(*map(np.concatenate, zip(*(_subtract(*pair) for pair in pairs), strict=True)))


def _curve(difference: _Difference, energies: Array, samples: float) -> Array:
    return level_curve(difference.guide, difference.levels, energies, samples, difference.low, difference.high)


def _motion(near: _Difference, far: _Difference) -> float:
    """By what share captures differ more than noise explains, close in time or far apart.

    Motion hardly reaches the finest scale, nor blocks without structure. The first gives the
    noise's strength by level, and the second its share at each frequency.
    """
    fine = band(near.energies, 7, 14)
    curve = _curve(near, fine, 36)
    if len(curve) == 0:
        return np.nan
    curve = curve[np.argsort(curve[:, 0], kind="stable")]
    near_scale, far_scale = (np.interp(pair.levels, curve[:, 0], curve[:, 1]) for pair in (near, far))
    fine, whole = fine / near_scale, band(near.energies, 1, 14) / near_scale
    quiet = np.argsort(near.structure / near_scale, kind="stable")[: max(int(_QUIET_SHARE * len(fine)), _FEWEST_BLOCKS)]
    noise = fine.mean() * whole[quiet].sum() / max(fine[quiet].sum(), 1e-30)
    distant = (band(far.energies, 1, 14) / far_scale).sum() / max(len(far_scale), 1)
    chance = 1 / np.sqrt(len(quiet))
    return max(float(max(whole.mean(), distant) / noise - 1 - chance), 0.0)


def shared_structure(frames: Sequence[Floats]) -> float:
    """The low-frequency energy of two captures' sum over that of their difference: 1 if they share nothing."""
    first, second = (split_blocks(frame, (-np.inf, np.inf)) for frame in frames[:2])
    difference = _subtract(first, second)
    return float(difference.structure.sum() / max(band(difference.energies, 1, 3).sum(), 1e-30))


def measure_stack(planes: Sequence[Sequence[Floats]]) -> Evidence:
    """Each plane has two or more distinct captures, in order; each odd one is next in time to the one before."""
    limits = clipping_limits(np.stack([frame for plane in planes for frame in plane[:2]]))
    blocks = [[split_blocks(frame, limits) for frame in plane] for plane in planes]
    every = _joined([(*pair, plane) for plane in blocks for pair in list(pairwise(plane))[::2]])
    near, energy = every, band(every.energies, 1, 14)
    for remaining in reversed(range(_ROUNDS)):
        curve = _curve(near, energy, RING.size - 1)
        if len(curve) == 0:
            return Evidence(note="no noise to measure")
        variance = np.maximum(fit_line(curve).variance(near.levels), curve[:, 1].min())
        if (usual := energy < _STRUCK * variance).all() or not remaining:
            break
        near, energy = _Difference(*(part[usual] for part in near)), energy[usual]
    # Blocks count by their variance, up to that of the scene's middle: the dark ones matter least.
    weight = 1 / np.maximum(variance, np.mean(variance))
    spectrum = np.einsum("bk,b->k", near.energies, weight.astype(np.float32)).astype(np.float64)
    spectrum[0] = min(spectrum[0], 1.5 * spectrum[RING == 1].max())  # uneven flicker is not noise
    spectrum /= spectrum.mean()
    curve[:, 1] /= spectrum[1:].mean()
    level_error = float(np.sqrt(np.median(variance) * spectrum[0] / (2 * RING.size)))
    level_error /= 4 if min(map(len, planes)) > 2 else 1  # guided levels are means of many blocks
    motion = _motion(every, _joined([(plane[0], plane[-1], ()) for plane in blocks]))
    return Evidence("stack", curve, level_error, spectrum.reshape(BLOCK, BLOCK), motion)

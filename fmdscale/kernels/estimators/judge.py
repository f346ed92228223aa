"""A small network that tells how much of a measured spectrum is noise.

No single rule separates correlated noise from crowded spots or fine texture, so the judge weighs all the signs in
`features`. It learned from simulations in which too high a figure cost far more than too low a one
(``recipes/noise_judge``). Whatever it says, the noise is never taken as more than was measured.
"""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.estimators.dct import RING, RING_SIZES
from fmdscale.kernels.estimators.features import Signs
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array

LAYERS = 3


def _averages() -> Array:
    """Rows that give each ring, the step to it and, less their rings, each 2x2 cell and the first row and column."""
    rings = np.eye(len(RING_SIZES))[RING].T / RING_SIZES[:, None]
    beside = np.eye(RING.size) - rings[RING]
    cells = beside.reshape(4, 2, 4, 2, -1).mean(axis=(1, 3)).reshape(16, -1)
    return np.vstack([rings, np.diff(rings, axis=0), cells, beside[1:BLOCK], beside[BLOCK::BLOCK]])


_AVERAGES = _averages()


class Verdict(NamedTuple):
    """The judge's answer: whether the noise is correlated, and how strong it is in either case."""

    odds: float  # the logarithm of the odds that the noise is correlated
    floor: float  # its energy if it is white
    coloured: Array  # its 64 energies if not, in the units of `Signs.quiet`, at the darker levels
    bright: float  # the factor on those at the brightest levels


@cache
def _weights() -> Mapping[str, Array]:
    with (files("fmdscale") / "weights" / "noise-judge.npz").open("rb") as file, np.load(file) as tables:
        return {name: tables[name].astype(np.float64) for name in tables}


def inputs_of(features: Array) -> Array:
    """The network's inputs. The spectrum is averaged so it cannot be memorised, and small figures are magnified."""
    spectrum, others = features[..., : RING.size], features[..., RING.size :]
    averages = np.einsum("...k,ik->...i", spectrum, _AVERAGES)
    return np.asarray(np.arcsinh(3 * np.concatenate([averages, others], axis=-1)))


def judge(signs: Signs) -> Verdict:
    """Run the network. Its spectrum is capped at the measured one, within the error of that."""
    weights = _weights()
    values = np.clip((inputs_of(signs.features) - weights["centre"]) / weights["scale"], -6, 6)
    for layer in range(LAYERS):
        values = np.einsum("oi,i->o", weights[f"weight{layer}"], np.maximum(values, 0) if layer else values)
        values += weights[f"bias{layer}"]
    (odds, floor, bright), (guess, trust) = values[:3], values[3:].reshape(2, RING.size)
    measured = np.log(signs.quiet)
    blend = guess + (measured - guess) * (1 + np.tanh(trust / 2)) / 2
    coloured = np.exp(np.minimum(blend, measured + 2 * np.sqrt(2 / signs.blocks)))
    return Verdict(odds, np.exp(min(floor, 0)), coloured, np.exp(bright))

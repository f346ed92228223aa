"""EPLL (Zoran and Weiss 2011): a mixture of Gaussians over 8x8 patches, by half-quadratic splitting.

Two accelerations are FEPLL's (Parameswaran, Deledalle, Denis and Nguyen 2019): each round takes
another sparse grid of patches, and a component is chosen by its leading directions and a flat tail.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fmdscale.kernels.denoise.base import Denoiser, Prior
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.patches import (
    PATCH,
    PATCH_DCT,
    add_patch,
    combine_rows,
    eight_products,
    in_eights,
    mirrored,
    read_patch,
    whitening,
)
from fmdscale.kernels.noise.model import WHITE, NoiseModel
from fmdscale.kernels.simd import LANES, aligned_zeros, load, minimum, splat, store, where_greater
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats, as_floats

COMPONENTS = 200

_BETAS = (1, 4, 8, 16, 32)
_GRID = 3
_GRID_STARTS = ((0, 0), (1, 2), (2, 1), (0, 1), (1, 0))
_LEADING = 24
_TRAINING_NOISE = 0.003  # variance added while learning, so that no component collapses


class _Mixture(NamedTuple):
    """The Gaussian mixture, in the coefficients of patches whose noise has been whitened."""

    log_weights: Array
    variances: Array  # (component, direction), largest first
    directions: Floats  # (component, direction, coefficient)
    by_coefficient: Floats
    leading: Floats


class _Costs(NamedTuple):
    """Twice the negative log-posterior is ``constant + tail * |x|**2 + sum(excess * (direction . x)**2)``."""

    constant: Floats
    tail: Floats
    excess: Floats


def _as_mixture(weights: Array, covariances: Array, leading: int) -> _Mixture:
    variances, vectors = np.linalg.eigh(covariances)
    by_coefficient = as_floats(vectors[..., ::-1])
    directions = as_floats(by_coefficient.transpose(0, 2, 1))
    first = in_eights(directions[:, :leading].reshape(-1, PATCH))
    return _Mixture(np.log(weights), np.maximum(variances[:, ::-1], 0), directions, by_coefficient, first)


def _costs(mixture: _Mixture, noise: float) -> _Costs:
    leading = 8 * len(mixture.leading) // len(mixture.variances)
    head = mixture.variances[:, :leading] + noise
    rest = max(PATCH - 1 - leading, 0)
    tail = mixture.variances[:, leading:].sum(axis=1) / max(rest, 1) + noise
    constant = np.log(head).sum(axis=1) + rest * np.log(tail) - 2 * mixture.log_weights
    inverse_tail = 1 / tail * (rest > 0)
    return _Costs(as_floats(constant), as_floats(inverse_tail), as_floats(1 / head - inverse_tail[:, None]))


@inline
def _choose(signals: Floats, leading: Floats, costs: _Costs, across: Floats, choices: Floats) -> None:
    """The most probable component for each of 16 signals."""
    for lane in range(LANES):
        for k in range(PATCH):
            across[k * LANES + lane] = signals[lane, k]
    energy, least, choice = splat(0), splat(np.inf), splat(0)
    for k in range(PATCH):
        energy += load(across, k * LANES) * load(across, k * LANES)
    eights = len(leading) // len(costs.tail)
    for component in range(len(costs.tail)):
        cost = costs.constant[component] + costs.tail[component] * energy
        for eight in range(eights):
            for i, product in enumerate(eight_products(leading, component * eights + eight, across, 0)):
                cost += costs.excess[component, 8 * eight + i] * product * product
        least, choice = minimum(cost, least), where_greater(least, cost, component, choice)
    store(choices, 0, choice)


@kernel
def _filter(
    image: Floats,
    top: int,
    left: int,
    whiten: Floats,
    colour: Floats,
    bases: tuple[Floats, Floats, Floats],
    costs: _Costs,
    gains: Floats,
) -> Floats:
    directions, by_coefficient, leading = bases
    sums, cover = np.zeros_like(image), np.zeros_like(image)
    signals, across = aligned_zeros(LANES * PATCH).reshape(LANES, PATCH), aligned_zeros(PATCH * LANES)
    patch, spare, means, choices = (
        aligned_zeros(PATCH),
        aligned_zeros(PATCH),
        aligned_zeros(LANES),
        aligned_zeros(LANES),
    )
    columns = np.arange(left, image.shape[1] - BLOCK + 1, _GRID)
    for y in range(top, image.shape[0] - BLOCK + 1, _GRID):
        for first in range(0, len(columns), LANES):
            run = columns[first : first + LANES]
            for lane, x in enumerate(run):
                means[lane] = read_patch(image, y, x, patch)
                combine_rows(patch, whiten, signals[lane])
            _choose(signals, leading, costs, across, choices)
            for lane, x in enumerate(run):
                component = int(choices[lane])
                combine_rows(signals[lane], by_coefficient[component], patch)
                for k in range(PATCH):
                    patch[k] *= gains[component, k]
                combine_rows(patch, directions[component], spare)
                combine_rows(spare, colour, patch)
                add_patch(sums, cover, y, x, patch, means[lane], np.float32(1))
    return np.where(cover > 0, sums / cover, image)


@kernel
def _assign(signals: Floats, leading: Floats, costs: _Costs) -> Floats:
    choices, across = np.empty(len(signals), np.float32), aligned_zeros(PATCH * LANES)
    for first in range(0, len(signals), LANES):
        _choose(signals[first : first + LANES], leading, costs, across, choices[first:])
    return choices


def learn_mixture(patches: Floats, rounds: int = 20, components: int = COMPONENTS) -> dict[str, Array]:
    """Hard EM on clean, stabilised patches. It starts from classes of contrast and orientation."""
    signals = as_floats(patches[: len(patches) // LANES * LANES] @ whitening(WHITE)[0].T)
    ranks = np.argsort(np.argsort(np.linalg.norm(signals, axis=1)))
    contrast = (ranks / len(ranks)) ** 2 * components // 10
    angle = np.arctan2(signals[:, 1], signals[:, BLOCK]) % np.pi
    labels = (10 * contrast + np.minimum(angle / np.pi * 10, 9)).astype(int)
    for _ in range(rounds):
        members = [signals[labels == label].astype(np.float64) for label in np.unique(labels)]
        weights = np.array([len(some) for some in members]) / len(signals)
        # A few patches would leave directions without variance: lend each some, from its own diagonal.
        covariances = np.array(
            [(some.T @ some + 8 * np.diag((some**2).mean(axis=0))) / (len(some) + 8) for some in members]
        )
        mixture = _as_mixture(weights, covariances, PATCH)
        labels = _assign(signals, mixture.leading, _costs(mixture, _TRAINING_NOISE))
    directions = mixture.directions.astype(np.float16)
    return {"weights": weights, "variances": mixture.variances.astype(np.float32), "directions": directions}


@lru_cache(maxsize=4)
def _for_spectrum(prior: Prior, spectrum: bytes) -> tuple[Floats, Floats, _Mixture]:
    whiten, colour = whitening(np.frombuffer(spectrum))
    tables, scale = prior.tables(), np.einsum("ij,ij->i", whiten, PATCH_DCT)
    factors = tables["directions"] * np.sqrt(tables["variances"], dtype=np.float64)[..., None] * scale
    mixture = _as_mixture(tables["weights"], factors.transpose(0, 2, 1) @ factors, _LEADING)
    return as_floats(whiten.T), as_floats(colour.T), mixture


@dataclass(frozen=True)
class Epll(Denoiser):
    """The method ``epll``, with a mixture that was learned beforehand."""

    prior: Prior

    multiple = _GRID
    reach = len(_BETAS) * BLOCK

    def prepare(self, frame: Array, noise: NoiseModel) -> Any:
        return _for_spectrum(self.prior, noise.spectrum.astype(np.float64).tobytes())

    def denoise(self, tile: Floats, prepared: Any) -> Floats:
        whiten, colour, mixture = prepared
        noisy, inside = mirrored(tile, 2 * _GRID)
        estimate = noisy
        for beta, (top, left) in zip(_BETAS, _GRID_STARTS, strict=True):
            gains = as_floats(mixture.variances / (mixture.variances + 1 / beta))
            smooth = _filter(estimate, top, left, whiten, colour, mixture[2:], _costs(mixture, 1 / beta), gains)
            estimate = (noisy + beta * smooth) / (1 + beta)
        return estimate[inside]

    def parameters(self) -> dict[str, Any]:
        return {"weights": self.prior.sha256}

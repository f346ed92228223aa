"""Denoising by sparse codes of 8x8 patches (Elad and Aharon 2006).

Coding is batch OMP, and learning approximate K-SVD (Rubinstein, Zibulevsky and Elad 2008). Both
work on DCT coefficients divided by their noise, so that one error bound holds for any spectrum.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fmdscale.kernels.denoise.base import Denoiser, Prior
from fmdscale.kernels.denoise.pipeline import fitting_sample
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.patches import (
    PATCH,
    add_patch,
    combine_rows,
    mirrored,
    read_patch,
    sample_patches,
    whitening,
)
from fmdscale.kernels.noise.model import WHITE, NoiseModel
from fmdscale.kernels.simd import LANES, aligned_zeros, load, maximum, splat, store, tag, total
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats, as_floats

ATOMS = 256

_ERROR_BOUND = 1.1**2 * (PATCH - 1)
_MOST_ATOMS = 32
_NOISY_WEIGHT = 0.02  # of the input, against the mean of the patches
_TRAINING_PATCHES = 24_000
_ROUNDS = 10
_VISIBLE = 4.0  # the norm of a clean patch that noise would not hide


class Dictionary(NamedTuple):
    """Unit atoms as rows, and what coding needs of them."""

    atoms: Floats
    by_coefficient: Floats
    gram: Floats


class _Workspace(NamedTuple):
    """The buffers that coding one patch needs, so that they are allocated only once."""

    correlations: Floats
    projections: Floats  # of every atom, on each direction that the chosen atoms have added
    chosen: Array
    code: Floats
    scratch: Floats


@inline
def _workspace() -> _Workspace:
    projections = aligned_zeros(_MOST_ATOMS * ATOMS).reshape(_MOST_ATOMS, ATOMS)
    return _Workspace(
        aligned_zeros(ATOMS),
        projections,
        np.zeros(_MOST_ATOMS, np.intp),
        aligned_zeros(_MOST_ATOMS),
        aligned_zeros(PATCH),
    )


@inline
def _best_atom(correlations: Floats, scratch: Floats) -> int:
    best = splat(0)
    for run in range(ATOMS // LANES):
        best = maximum(best, tag(abs(load(correlations, run * LANES)), run, ATOMS // LANES - 1))
    store(scratch, 0, best)
    bits, lane = scratch.view(np.int32), 0
    for i in range(1, LANES):
        lane = i if bits[i] > bits[lane] else lane
    return int((bits[lane] & (ATOMS // LANES - 1)) * LANES + lane)


@inline
def _encode(signal: Floats, dictionary: Dictionary, bound: float, most: int, work: _Workspace) -> int:
    """Add atoms until the error is within the bound. Leaves them and their weights in ``work``."""
    correlations, projections, chosen, code, scratch = work
    squares = splat(0)
    for i in range(0, PATCH, LANES):
        squares += load(signal, i) * load(signal, i)
    error, count = total(squares), 0
    if error > bound:
        combine_rows(signal, dictionary.by_coefficient, correlations)
    while error > bound and count < most:
        atom = _best_atom(correlations, scratch)
        novelty = np.float32(1)
        for i in range(count):
            scratch[i] = projections[i, atom]
            novelty -= scratch[i] * scratch[i]
        if novelty < 1e-3:
            break
        combine_rows(scratch[:count], projections, projections[count])
        scale = np.float32(1) / np.sqrt(novelty)
        weight = correlations[atom] * scale
        for i in range(0, ATOMS, LANES):
            added = (load(dictionary.gram, atom * ATOMS + i) - load(projections, count * ATOMS + i)) * scale
            store(projections, count * ATOMS + i, added)
            store(correlations, i, load(correlations, i) - weight * added)
        chosen[count], code[count], error, count = atom, weight, error - weight * weight, count + 1
    for i in range(count - 1, -1, -1):
        for later in range(i + 1, count):
            code[i] -= projections[i, chosen[later]] * code[later]
        code[i] /= projections[i, chosen[i]]
    return count


@inline
def _add_multiple(target: Floats, source: Floats, weight: np.float32) -> None:
    for i in range(0, PATCH, LANES):
        store(target, i, load(target, i) + weight * load(source, i))


@kernel
def _filter(image: Floats, whiten: Floats, dictionary: Dictionary, pixel_atoms: Floats, bound: float) -> Floats:
    sums, cover = np.zeros_like(image), np.zeros_like(image)
    patch, signal, work = aligned_zeros(PATCH), aligned_zeros(PATCH), _workspace()
    for y in range(image.shape[0] - BLOCK + 1):
        for x in range(y & 1, image.shape[1] - BLOCK + 1, 2):
            mean = read_patch(image, y, x, patch)
            combine_rows(patch, whiten, signal)
            count = _encode(signal, dictionary, bound, _MOST_ATOMS, work)
            patch[:] = 0
            for i in range(count):
                _add_multiple(patch, pixel_atoms[work.chosen[i]], work.code[i])
            add_patch(sums, cover, y, x, patch, mean, np.float32(1 / np.sqrt(count + 1)))
    return np.asarray(sums / np.maximum(cover, np.float32(1e-6)))


@kernel
def _products(left: Floats, right: Floats) -> Floats:
    out = np.empty((len(left), right.shape[1]), np.float32)
    for i in range(len(left)):
        combine_rows(left[i], right, out[i])
    return out


@kernel
def _improve(signals: Floats, dictionary: Dictionary, bound: float, most: int) -> Floats:
    """One round: code every signal, then refit each atom and its weights to the signals that use it."""
    atoms, residuals, work = dictionary.atoms.copy(), signals.copy(), _workspace()
    weights = np.zeros((ATOMS, len(signals)), np.float32)
    for n in range(len(signals)):
        for i in range(_encode(signals[n], dictionary, bound, most, work)):
            weights[work.chosen[i], n] = work.code[i]
            _add_multiple(residuals[n], atoms[work.chosen[i]], -work.code[i])
    for k in range(ATOMS):
        users, fitted = np.flatnonzero(weights[k]), np.zeros(PATCH, np.float32)
        if len(users) < 8:  # too few to tell the atom from their noise
            continue
        for user in users:
            _add_multiple(residuals[user], atoms[k], weights[k, user])
            _add_multiple(fitted, residuals[user], weights[k, user])
        atoms[k] = fitted / np.sqrt((fitted * fitted).sum())
        for user in users:
            overlap = splat(0)
            for i in range(0, PATCH, LANES):
                overlap += load(residuals[user], i) * load(atoms[k], i)
            _add_multiple(residuals[user], atoms[k], -total(overlap))
    return atoms


def _as_dictionary(atoms: Array) -> Dictionary:
    unit = as_floats(atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-4))
    return Dictionary(unit, as_floats(unit.T), _products(unit, as_floats(unit.T)))


def overcomplete_dct() -> Array:
    """As ``(256, 64)`` pixels. Its flat atom is never used, since patches lose their mean."""
    waves = np.cos(np.outer(np.arange(16), np.arange(BLOCK)) * np.pi / 16)
    waves[1:] -= waves[1:].mean(axis=1, keepdims=True)
    return np.asarray(np.kron(waves, waves))


def _whitened_dictionary(atoms: Array, whiten: Array) -> Dictionary:
    return _as_dictionary(_products(as_floats(atoms), as_floats(whiten.T)))


def _learn(patches: Floats, whiten: Array, rounds: int, bound: float, most_atoms: int, most_patches: int) -> Dictionary:
    signals = _products(patches, as_floats(whiten.T))
    signals = as_floats(signals[np.einsum("ij,ij->i", signals, signals) > bound][:most_patches])
    dictionary = _whitened_dictionary(overcomplete_dct(), whiten)
    for _ in range(rounds):
        dictionary = _as_dictionary(_improve(signals, dictionary, bound, most_atoms))
    return dictionary


def learn_dictionary(patches: Floats, rounds: int = 40) -> dict[str, Array]:
    """A global dictionary from clean, stabilised patches. They are scaled alike, so that faint ones count."""
    norms = np.linalg.norm(patches, axis=1, keepdims=True)
    visible = (patches / np.maximum(norms, _VISIBLE))[norms[:, 0] > _VISIBLE]
    whiten, colour = whitening(WHITE)
    return {"atoms": _products(_learn(visible, whiten, rounds, 0.01, 3, len(visible)).atoms, as_floats(colour.T))}


@dataclass(frozen=True)
class KsvdDct(Denoiser):
    """The method ``ksvd-dct``, whose dictionary is the overcomplete DCT."""

    multiple = 2
    reach = BLOCK

    def _dictionary(self, frame: Array, noise: NoiseModel, whiten: Array) -> Dictionary:
        return _whitened_dictionary(overcomplete_dct(), whiten)

    def prepare(self, frame: Array, noise: NoiseModel) -> tuple[Floats, Dictionary, Floats]:
        whiten, colour = whitening(noise.spectrum)
        dictionary = self._dictionary(frame, noise, whiten)
        return as_floats(whiten.T), dictionary, _products(dictionary.atoms, as_floats(colour.T))

    def denoise(self, tile: Floats, prepared: tuple[Floats, Dictionary, Floats]) -> Floats:
        padded, inside = mirrored(tile, BLOCK)
        smooth = _filter(padded, *prepared, _ERROR_BOUND)[inside]
        return smooth + np.float32(_NOISY_WEIGHT) * (tile - smooth)


@dataclass(frozen=True)
class Ksvd(KsvdDct):
    """The method ``ksvd``, whose dictionary is learned on each noisy frame."""

    def _dictionary(self, frame: Array, noise: NoiseModel, whiten: Array) -> Dictionary:
        sample = mirrored(fitting_sample(frame, noise, self), BLOCK // 2)[0]
        patches = sample_patches(sample, min(3 * _TRAINING_PATCHES, sample.size), np.random.default_rng(0))
        return _learn(patches, whiten, _ROUNDS, _ERROR_BOUND, _MOST_ATOMS, _TRAINING_PATCHES)


@dataclass(frozen=True)
class KsvdGlobal(KsvdDct):
    """The method ``ksvd-global``, whose dictionary was learned beforehand."""

    prior: Prior

    def _dictionary(self, frame: Array, noise: NoiseModel, whiten: Array) -> Dictionary:
        return _whitened_dictionary(self.prior.tables()["atoms"], whiten)

    def parameters(self) -> dict[str, Any]:
        return {"weights": self.prior.sha256}

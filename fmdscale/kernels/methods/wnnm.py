"""Weighted nuclear norm minimisation (Gu, Zhang, Zuo and Feng 2014).

A group's singular values come from its small Gram matrix, by one-sided Jacobi rotations, for 16
groups at once: a vector holds one entry of each. Groups are found by BM3D's block matching.
"""

from dataclasses import dataclass

import numpy as np

from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.filters import box_mean
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.matching import match_blocks
from fmdscale.kernels.methods.patches import (
    LEAST_WHITENED,
    STEP,
    correlatedness,
    in_eights,
    mirrored,
    multiply,
    whitened,
)
from fmdscale.kernels.noise.model import patch_covariance
from fmdscale.kernels.simd import LANES, Vector, aligned_zeros, load, maximum, splat, sqrt, store, where_greater
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats, as_floats

_SIDE, _GROUP, _ROUNDS, _RADIUS = 6, 70, 8, 15
_SIZE = _SIDE * _SIDE
_PITCH = 41 * LANES  # from one patch or column to the next; off a power of two, and room for five eights
_FEEDBACK = 0.1  # of what was removed, before each round
_NOISE_LEFT = 0.54
_WEIGHT = 2 * 2**0.5 * _GROUP**0.5
_SWEEPS = 4
_WHITENING = 0.8


@inline
def _four_dots(matrix: Floats, start: int, stride: int, vector: Floats, at: int, step: int, length: int) -> Vector:
    """Four sums of ``length`` products, which share one factor."""
    a = b = c = d = splat(0)
    for k in range(length):
        x, first = load(vector, at + k * step), start + k * stride
        a, b = a + x * load(matrix, first), b + x * load(matrix, first + LANES)
        c, d = c + x * load(matrix, first + 2 * LANES), d + x * load(matrix, first + 3 * LANES)
    return a, b, c, d


@inline
def _outer_products(left: Floats, right: Floats, count: int, out: Floats) -> None:
    """The sum of ``count`` outer products of rows, where that is symmetric."""
    for i in range(_SIZE):
        for j in range(0, i + 1, 4):
            for k, entry in enumerate(_four_dots(left, j * LANES, _PITCH, right, i * LANES, _PITCH, count)):
                store(out, i * _PITCH + (j + k) * LANES, entry)
                store(out, (j + k) * _PITCH + i * LANES, entry)


@inline
def _dot(matrix: Floats, p: int, q: int) -> Vector:
    even = odd = splat(0)
    for at in range(0, _SIZE * LANES, 2 * LANES):
        even += load(matrix, p * _PITCH + at) * load(matrix, q * _PITCH + at)
        odd += load(matrix, p * _PITCH + at + LANES) * load(matrix, q * _PITCH + at + LANES)
    return even + odd


@inline
def _orthogonalise(matrix: Floats, norms: Floats) -> None:
    """Rotate pairs of rows until each is an eigenvector times its eigenvalue; ``norms`` gets their squares."""
    for sweep in range(_SWEEPS + 1):
        for p in range(_SIZE):
            store(norms, p * LANES, _dot(matrix, p, p))
        # Along diagonals, so that a rotation seldom waits for the one before it.
        for diagonal in range(1, 2 * _SIZE - 2 if sweep < _SWEEPS else 0):
            for p in range(max(diagonal - _SIZE + 1, 0), (diagonal + 1) // 2):
                q = diagonal - p
                overlap, first, second = _dot(matrix, p, q), load(norms, p * LANES), load(norms, q * LANES)
                gap = 0.5 * (second - first)
                root = sqrt(gap * gap + overlap * overlap) + 1e-30
                tangent = overlap / (gap + where_greater(0, gap, 0 - root, root))
                tangent = where_greater(abs(overlap), 1e-18, tangent, 0)
                cosine = 1 / sqrt(1 + tangent * tangent)
                sine = cosine * tangent
                store(norms, p * LANES, first - tangent * overlap)
                store(norms, q * LANES, second + tangent * overlap)
                for at in range(0, _SIZE * LANES, LANES):
                    x, y = load(matrix, p * _PITCH + at), load(matrix, q * _PITCH + at)
                    store(matrix, p * _PITCH + at, cosine * x - sine * y)
                    store(matrix, q * _PITCH + at, sine * x + cosine * y)


@inline
def _shrink_group(
    group: Floats, variance: Vector, gram: Floats, scaled: Floats, projector: Floats, spare: Floats
) -> None:
    """Shrink the singular values of each lane's group, about its mean patch, in place."""
    mean = spare[_PITCH:]
    for at in range(0, _SIZE * LANES, LANES):
        sums = splat(0)
        for n in range(_GROUP):
            sums += load(group, n * _PITCH + at)
        store(mean, at, sums * (1 / _GROUP))
        for n in range(_GROUP):
            store(group, n * _PITCH + at, load(group, n * _PITCH + at) - load(mean, at))
    _outer_products(group, group, _GROUP, gram)
    trace = splat(1e-6)
    for i in range(_SIZE):
        trace += load(gram, i * (_PITCH + LANES))
    unit = 1e3 / trace  # fourth powers must fit float32
    for at in range(0, len(gram), LANES):
        store(gram, at, load(gram, at) * unit)
    _orthogonalise(gram, spare)
    for p in range(_SIZE):
        squared = load(spare, p * LANES) + 1e-30
        discriminant = 1 - 4 * _WEIGHT * variance * unit / sqrt(squared)
        gain = where_greater(discriminant, 0, (1 + sqrt(maximum(discriminant, 0))) * 0.5 / squared, 0)
        for at in range(p * _PITCH, p * _PITCH + _SIZE * LANES, LANES):
            store(scaled, at, gain * load(gram, at))
    _outer_products(gram, scaled, _SIZE, projector)
    for n in range(_GROUP):
        for j in range(0, _SIZE, 4):
            for k, entry in enumerate(_four_dots(projector, j * LANES, _PITCH, group, n * _PITCH, LANES, _SIZE)):
                store(spare, (j + k) * LANES, entry + load(mean, (j + k) * LANES))
        for at in range(0, _SIZE * LANES, LANES):
            store(group, n * _PITCH + at, load(spare, at))


@kernel
def _filter(image: Floats, variances: Floats, matches: Array, whiten: Floats, colour: Floats) -> Floats:
    rows, columns, _ = matches.shape
    width, side, flat = image.shape[1], 2 * _RADIUS + 1, image.ravel()
    totals = np.zeros((image.size, 2), np.float32)
    pixels, group = aligned_zeros(_GROUP * _PITCH), aligned_zeros(_GROUP * _PITCH)
    gram, scaled, projector = (
        aligned_zeros(_SIZE * _PITCH),
        aligned_zeros(_SIZE * _PITCH),
        aligned_zeros(_SIZE * _PITCH),
    )
    spare, variance, levels = aligned_zeros(2 * _PITCH), aligned_zeros(LANES), aligned_zeros(LANES)
    corners = np.empty((LANES, _GROUP), np.intp)
    inside = (np.arange(_SIZE) // _SIDE + 1) * width + np.arange(_SIZE) % _SIDE + 1  # the middle of a matched block
    for first in range(0, rows * columns, LANES):
        lanes = min(LANES, rows * columns - first)
        for lane in range(lanes):
            row, column = divmod(first + lane, columns)
            centre = row * STEP + BLOCK // 2, column * STEP + BLOCK // 2
            variance[lane], levels[lane] = variances[centre], image[centre]
            for n in range(_GROUP):
                dy, dx = divmod(np.intp(matches[row, column, n]), side)
                corners[lane, n] = corner = (row * STEP + dy - _RADIUS) * width + column * STEP + dx - _RADIUS
                for k in range(_SIZE):
                    pixels[np.uintp(n * _PITCH + k * LANES + lane)] = flat[np.uintp(corner + inside[k])] - levels[lane]
        for n in range(_GROUP):
            multiply(whiten, pixels, n * _PITCH, group, n * _PITCH)
        _shrink_group(group, load(variance, 0), gram, scaled, projector, spare)
        for n in range(_GROUP):
            multiply(colour, group, n * _PITCH, pixels, n * _PITCH)
        for lane in range(lanes):
            for n in range(_GROUP):
                for k in range(_SIZE):
                    at = np.uintp(corners[lane, n] + inside[k])
                    totals[at, 0] += pixels[np.uintp(n * _PITCH + k * LANES + lane)] + levels[lane]
                    totals[at, 1] += np.float32(1)
    return np.where(totals[:, 1] > 0, totals[:, 0] / totals[:, 1], flat).reshape(image.shape)


def _whitening(spectrum: Array) -> tuple[Floats, Floats]:
    """Into the 6x6 DCT, where Gram matrices are nearly diagonal already, at unit noise; and back."""
    waves = np.cos(np.pi * np.outer(np.arange(_SIDE), np.arange(_SIDE) + 0.5) / _SIDE)
    basis = np.kron(*[waves / np.linalg.norm(waves, axis=1, keepdims=True)] * 2)
    variances = np.einsum("ki,ij,kj->k", basis, patch_covariance(spectrum, _SIDE), basis)
    deviation = np.sqrt(np.maximum(variances, LEAST_WHITENED))[:, None]
    return in_eights(basis / deviation), in_eights((basis * deviation).T)


@dataclass(frozen=True)
class Wnnm(Denoiser):
    """The method ``wnnm``: rounds of matching similar patches and shrinking each group toward low rank."""

    multiple = STEP
    reach = _ROUNDS * (2 * _RADIUS + BLOCK + 2)

    def denoise(self, tile: Floats, prepared: Array) -> Floats:
        noisy, inside = mirrored(tile, STEP)
        whiten, colour = _whitening(prepared)
        estimate, variances = noisy, np.ones_like(noisy)
        for done in range(_ROUNDS):
            estimate = estimate + np.float32(_FEEDBACK) * (noisy - estimate)
            if done:
                variances = as_floats(_NOISE_LEFT**2 * np.abs(1 - box_mean((noisy - estimate) ** 2, _SIDE + 1)))
            if done % 2 == 0:
                matches = match_blocks(
                    whitened(estimate, 0 if done else _WHITENING * correlatedness(prepared)), _RADIUS, _GROUP
                )
            estimate = _filter(estimate, variances, matches, whiten, colour)
        return estimate[inside]

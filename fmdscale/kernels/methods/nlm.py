"""Non-local means (Buades, Coll and Morel 2005), block by block (Coupé et al. 2008).

Each 7x7 patch on a grid of 4 becomes the weighted mean of the patches within 10 pixels.
"""

from dataclasses import dataclass

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.patches import FAR, STEP, disc_widths, mirrored, split_phases
from fmdscale.kernels.noise.model import patch_covariance
from fmdscale.kernels.simd import LANES, Vector, aligned_zeros, load, maximum, minimum, splat, store
from fmdscale.kernels.types import Array, Floats

_SIDE, _RADIUS = 7, 10
_SEARCH = 2 * _RADIUS + 1
_WINDOW = np.sin(np.pi * (np.arange(_SIDE) + 1) / (_SIDE + 1)).astype(np.float32)
_DECAY = 0.9  # of the weights, in standard deviations of the distance between two noisy copies


@inline
def _row(phases: Floats, at: int, shifts: Array, dx: int) -> Vector:
    """One row of 16 patches."""
    s = shifts[dx:]
    left = load(phases, at + s[0]), load(phases, at + s[1]), load(phases, at + s[2]), load(phases, at + s[3])
    return (*left, load(phases, at + s[4]), load(phases, at + s[5]), load(phases, at + s[6]))


@inline
def _distances(guide: Floats, origin: int, shifts: Array, widths: Array, out: Floats) -> None:
    pitch = guide.shape[1] * guide.shape[2]
    out[:] = 0
    for y in range(_SIDE):
        o0, o1, o2, o3, o4, o5, o6 = _row(guide, origin + y * pitch, shifts, _RADIUS)
        for dy in range(_SEARCH):
            line, first = origin + (y + dy - _RADIUS) * pitch, _RADIUS - widths[dy]
            p1, p2, p3, p4, p5, p6, _ = _row(guide, line, shifts, first)
            for dx in range(first, _SEARCH - first):
                p0, p1, p2, p3, p4, p5, p6 = p1, p2, p3, p4, p5, p6, load(guide, line + shifts[np.uintp(dx + 6)])
                a, b, c, d, e, f, g = o0 - p0, o1 - p1, o2 - p2, o3 - p3, o4 - p4, o5 - p5, o6 - p6
                at = (dy * _SEARCH + dx) * LANES
                store(out, at, load(out, at) + a * a + b * b + c * c + d * d + e * e + f * f + g * g)


@inline
def _to_weights(distances: Floats, widths: Array, expected: np.float32, rate: np.float32) -> Vector:
    """``exp(-rate * excess)`` as ``(1 - rate * excess / 8)**8``, in place. Gives their sum."""
    weights = splat(0)
    for dy in range(_SEARCH):
        for dx in range(_RADIUS - widths[dy], _RADIUS + widths[dy] + 1):
            at = (dy * _SEARCH + dx) * LANES
            weight = minimum(maximum(1 - (load(distances, at) - expected) * (rate / 8), 0), 1)
            for _ in range(3):
                weight = weight * weight
            store(distances, at, weight)
            weights += weight
    return weights


@inline
def _add_means(
    image: Floats, origin: int, shifts: Array, widths: Array, weights: Floats, scale: Vector, sums: Floats
) -> None:
    pitch = image.shape[1] * image.shape[2]
    for y in range(_SIDE):
        a = b = c = d = e = f = g = splat(0)
        for dy in range(_SEARCH):
            line, first = origin + (y + dy - _RADIUS) * pitch, _RADIUS - widths[dy]
            p1, p2, p3, p4, p5, p6, _ = _row(image, line, shifts, first)
            for dx in range(first, _SEARCH - first):
                p0, p1, p2, p3, p4, p5, p6 = p1, p2, p3, p4, p5, p6, load(image, line + shifts[np.uintp(dx + 6)])
                w = load(weights, (dy * _SEARCH + dx) * LANES)
                a, b, c, d, e, f, g = a + w * p0, b + w * p1, c + w * p2, d + w * p3, e + w * p4, f + w * p5, g + w * p6
        # Left and right halves of patches are summed apart, so the order is the same in any tiling.
        for x, mean in enumerate((a, b, c, d, e, f, g)):
            at = x // STEP * image.size + origin + y * pitch + shifts[_RADIUS + x]
            store(sums, at, load(sums, at) + _WINDOW[y] * _WINDOW[x] * scale * mean)


@kernel
def _filter(tile: Floats, expected: float, rate: float) -> Floats:
    image, guide = split_phases(tile, _RADIUS, np.float32(0)), split_phases(tile, _RADIUS, FAR)
    cells, margin = image.shape[2], _RADIUS // STEP + 1
    shifts = np.arange(-_RADIUS, _RADIUS + _SIDE)
    shifts = shifts % STEP * cells + shifts // STEP
    widths, weights = disc_widths(_RADIUS), aligned_zeros(_SEARCH * _SEARCH * LANES)
    sums = np.zeros((2, *image.shape), np.float32)
    for top in range(0, len(tile) - _SIDE + 1, STEP):
        for left in range(0, tile.shape[1] // STEP - 1, LANES):
            origin = (top + _RADIUS) * STEP * cells + margin + left
            _distances(guide, origin, shifts, widths, weights)
            total = _to_weights(weights, widths, np.float32(expected), np.float32(rate))
            _add_means(image, origin, shifts, widths, weights, 1 / total, sums)
    cover, out = _WINDOW[:STEP].copy(), np.empty_like(tile)
    cover[: _SIDE - STEP] += _WINDOW[STEP:]
    for y in range(len(tile)):
        for phase in range(STEP):
            one, other, target = (
                sums[0, y + _RADIUS, phase, margin:],
                sums[1, y + _RADIUS, phase, margin:],
                out[y, phase:],
            )
            for cell in range(tile.shape[1] // STEP):
                target[STEP * cell] = (one[cell] + other[cell]) / (cover[y % STEP] * cover[phase])
    return out


def _distance_moments(spectrum: Array) -> tuple[float, float]:
    """The mean and deviation of the distance between two noisy copies of a patch."""
    covariance = patch_covariance(spectrum, _SIDE)
    return 2 * float(np.trace(covariance)), float(np.sqrt(8 * (covariance**2).sum()))


@dataclass(frozen=True)
class NonLocalMeans(Denoiser):
    """``strength`` over 1 smooths more."""

    strength: float = 1.0

    multiple = STEP
    reach = _RADIUS + _SIDE + 1

    def __post_init__(self) -> None:
        if not (isinstance(self.strength, int | float) and self.strength > 0):
            raise InputError(f"strength is {self.strength!r}, but must be a positive number.")

    def denoise(self, tile: Floats, prepared: Array) -> Floats:
        mean, deviation = _distance_moments(prepared)
        padded, inside = mirrored(tile, STEP)
        return _filter(padded, mean, 1 / (_DECAY * self.strength * deviation))[inside]

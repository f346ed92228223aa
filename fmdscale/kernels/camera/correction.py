"""Making a frame look as if all its pixels had one offset, one gain and about one noise.

Offset and gain are undone exactly. A noisy pixel is then averaged with what its neighbours predict for it, by the
inverse of its variance, and a dead one is replaced by that. Estimators and denoisers need to know nothing of the maps.
"""

from typing import NamedTuple

import numpy as np

from fmdscale.kernels.camera.maps import CameraMaps
from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.types import Array, Floats, as_floats

RESIDUAL_VARIANCE = 2.25  # of `residual_at` in white noise of variance 1

_LEAST_EXCESS = 0.25  # a pixel whose variance is within this share of a typical one's is left alone
_MOST_PULL = 5  # in deviations of the pixel's own noise, so that no real light is taken away
_SAMPLED_PIXELS = 2048


class Typical(NamedTuple):
    """The pixel that all others are made to resemble."""

    offset: float
    variance: float


def correction_tables(maps: CameraMaps) -> tuple[Floats, Typical]:
    """As ``(3, y, x)``: each pixel's offset, the inverse of its relative gain, and its variance, infinite if dead."""
    alive = ~maps.dead
    # With means rather than medians, the frame's brightness stays what it was without its defects.
    offset = float(np.mean(maps.offset, where=alive & ~maps.hot, dtype=np.float64))
    gain = np.float32(np.mean(maps.gain, where=alive, dtype=np.float64))
    tables = np.stack([maps.offset, gain / maps.gain, maps.variance]).astype(np.float32, copy=False)
    tables[2] *= tables[1] ** 2
    tables[:, maps.dead] = np.array([[offset], [1], [np.inf]])
    return tables, Typical(offset, maps.typical_variance)


@inline
def residual_at(frame: Floats, y: int, x: int) -> float:
    """A pixel less what its eight neighbours predict. It is 0 on any quadratic surface, and on any pattern of lines."""
    sides = frame[y - 1, x] + frame[y + 1, x] + frame[y, x - 1] + frame[y, x + 1]
    corners = frame[y - 1, x - 1] + frame[y - 1, x + 1] + frame[y + 1, x - 1] + frame[y + 1, x + 1]
    return frame[y, x] - 0.5 * sides + 0.25 * corners  # type: ignore[no-any-return]


@inline
def _shot_noise_slope(light: Floats, read_variance: float) -> float:
    """Roughly, the variance that each count of light adds in this frame.

    A gain map cannot tell it: makers give theirs in counts per electron, or relative to its mean.
    """
    height, width = light.shape
    step = max(int(np.sqrt(light.size / _SAMPLED_PIXELS)), 3)
    limit, variance, level = np.inf, 0.0, 0.0
    for _ in range(3):  # each round leaves out more of the noisy pixels
        squares, total, count = 0.0, 0.0, 0
        for y in range(1, height - 1, step):
            for x in range(1 + y % 3, width - 1, step):
                square = residual_at(light, y, x) ** 2 / RESIDUAL_VARIANCE
                if square < limit:
                    squares, total, count = squares + square, total + light[y, x], count + 1
        variance, level = squares / max(count, 1), total / max(count, 1)
        limit = 12 * variance
    return max(variance - read_variance, 0.0) / max(level, np.sqrt(read_variance), 1e-12)


@inline
def _neighbour_means(light: Floats, variance: Floats, sound: float, y: int, x: int, step: int) -> tuple[float, ...]:
    """The weighted sum and the weight of the four side neighbours, then of the four corners. Noisy ones count less."""
    height, width = light.shape
    sides, side_weight, corners, corner_weight = 0.0, 0.0, 0.0, 0.0
    for dy in range(-1, 2):
        for dx in range(-1, 2):
            row, column = y + step * dy, x + step * dx
            if (dy or dx) and 0 <= row < height and 0 <= column < width and abs(light[row, column]) < np.inf:
                weight = 1.0 if variance[row, column] <= sound else sound / variance[row, column]
                if dy and dx:
                    corners, corner_weight = corners + weight * light[row, column], corner_weight + weight
                else:
                    sides, side_weight = sides + weight * light[row, column], side_weight + weight
    return sides, side_weight, corners, corner_weight


@inline
def _pulled(light: Floats, tables: Floats, read_variance: float, slope: float, y: int, x: int) -> float:
    """A noisy or dead pixel's light, with the help of its neighbours."""
    step, sound = 1, max(3 * read_variance, 1e-12)
    sides, side_weight, corners, corner_weight = _neighbour_means(light, tables[2], sound, y, x, step)
    while side_weight + corner_weight == 0:  # inside a patch of dead pixels
        step += 1
        if step > 16:
            return light[y, x]  # type: ignore[no-any-return]
        sides, side_weight, corners, corner_weight = _neighbour_means(light, tables[2], sound, y, x, step)
    predicted = (sides + corners) / (side_weight + corner_weight)
    shot = slope * max(predicted, 0.0)
    usual, own = read_variance + shot, tables[2, y, x] + shot * tables[1, y, x]
    if own <= (1 + _LEAST_EXCESS) * usual:
        return light[y, x]  # type: ignore[no-any-return]
    if side_weight > 1.5 and corner_weight > 3.5 and step == 1:
        # The plain mean is too low on top of a spot. Add the curvature, as far as it stands out of the noise.
        curvature = sides / side_weight - corners / corner_weight
        doubt = 4 * usual * (1 / side_weight + 1 / corner_weight)
        if curvature**2 > doubt:
            predicted += (1 - doubt / curvature**2) * (sides / side_weight + curvature - predicted)
    weight, reach = (usual / own) ** 0.75, _MOST_PULL * np.sqrt(own)
    return light[y, x] + min(max((1 - weight) * (predicted - light[y, x]), -reach), reach)  # type: ignore[no-any-return]


@kernel
def _correct(frame: Floats, tables: Floats, offset: float, read_variance: float, kept: Floats, out: Floats) -> None:
    """``kept`` are the two values that are no measurements, or NaN."""
    height, width = frame.shape
    light, base, floor, ceiling = np.empty_like(frame), np.float32(offset), kept[0], kept[1]
    for y in range(height):
        for x in range(width):
            value, counts = frame[y, x], (frame[y, x] - tables[0, y, x]) * tables[1, y, x]
            is_kept = (value == floor) | (value == ceiling)
            light[y, x] = value - base if is_kept else counts
            out[y, x] = value if is_kept else counts + base
    slope, noisy = _shot_noise_slope(light, read_variance), np.float32((1 + 2 * _LEAST_EXCESS) * read_variance)
    for y in range(height):
        for x in range(width):
            if tables[2, y, x] > noisy and abs(frame[y, x]) < np.inf:
                out[y, x] = _pulled(light, tables, read_variance, slope, y, x) + base


def _saturation(frame: Floats) -> float:
    highest = np.fmax.reduce(frame, axis=None)
    return clipping_limits(frame)[1] if np.count_nonzero(frame == highest) > 6 else np.inf


def correct_frame(frame: Array, tables: Floats, typical: Typical, out: Floats) -> None:
    """Correct one frame into ``out``. Blank frames, NaN, saturated pixels and zeros far under the offset stay."""
    pixels = as_floats(frame)
    if pixels.flat[0] == pixels.flat[-1] and (pixels == pixels.flat[0]).all():
        out[...] = pixels
        return
    floor = 0 if typical.offset > 6 * np.sqrt(typical.variance) else np.nan
    kept = np.array([floor, _saturation(pixels)], np.float32)
    _correct(pixels, as_floats(tables), typical.offset, typical.variance, kept, out)

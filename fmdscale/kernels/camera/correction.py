"""Making a frame look as if all its pixels had one offset, one gain and about one noise.

Offset and gain are undone exactly. A noisy pixel is then averaged with what its neighbours predict for it, according
to its variance, and a dead one is replaced by that. Estimators and denoisers need to know nothing of the maps.
"""

from typing import NamedTuple

import numpy as np

from fmdscale.kernels.camera.maps import CameraMaps, even_sample, robust_deviation
from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.filters import box_mean
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.types import Array, Floats, as_floats

RESIDUAL_VARIANCE = 2.25  # of `residual_at` in white noise of variance 1

_LEAST_NOISY = 2  # times the typical read variance. A pixel with less is never mixed with its neighbours.
_WIDEST_PATCH = 16
_MOST_PULL = 5  # in deviations of the pixel's own noise, so that no real light is taken away
_SLOPE_PIXELS, _GAIN_PIXELS = 2**10, 2**14  # how many of a frame's are sampled
_SMOOTH_SIDE = 15
# The shares of a gain map's fine pattern that may be false, and how likely each is before a frame is seen.
_FALSE_SHARES, _PRIOR = np.array([0, 0.25, 0.5, 0.75, 1]), np.array([0.64, 0.02, 0.02, 0.02, 0.3])


class Typical(NamedTuple):
    """The pixel that all others are made to resemble."""

    offset: float
    variance: float
    gains_differ: bool


def _fine_pattern(scale: Floats) -> Floats:
    """The small differences between nearby pixels: the part of a gain map that may be only its own noise."""
    if scale.min() == scale.max():
        return np.zeros_like(scale)
    fine = scale - box_mean(scale, _SMOOTH_SIDE)
    fine[abs(fine) > 5 * robust_deviation(even_sample(fine))] = 0
    return fine


def correction_tables(maps: CameraMaps) -> tuple[Floats, Typical]:
    """For each pixel: its offset, its inverse relative gain, its variance (infinite if dead), and `_fine_pattern`."""
    # With means rather than medians, the frame's brightness stays what it was without its defects.
    offset = float(maps.offset[~(maps.dead | maps.hot)].mean())
    gain = maps.gain[~maps.dead].mean()
    tables = np.empty((4, *maps.dead.shape), np.float32)
    tables[0] = maps.offset
    np.divide(gain, maps.gain, out=tables[1])
    np.multiply(maps.variance, tables[1] ** 2, out=tables[2])
    tables.reshape(4, -1)[:3, np.flatnonzero(maps.dead)] = np.array([[offset], [1], [np.inf]])
    tables[3] = _fine_pattern(tables[1])
    return tables, Typical(offset, maps.typical_variance, bool(tables[3].any()))


@inline
def residual_at(frame: Floats, y: int, x: int) -> float:
    """A pixel less what its eight neighbours predict. It is 0 on any quadratic surface, and on any pattern of lines."""
    sides = frame[y - 1, x] + frame[y + 1, x] + frame[y, x - 1] + frame[y, x + 1]
    corners = frame[y - 1, x - 1] + frame[y - 1, x + 1] + frame[y + 1, x - 1] + frame[y + 1, x + 1]
    return frame[y, x] - 0.5 * sides + 0.25 * corners  # type: ignore[no-any-return]


@kernel
def _shot_noise_slope(light: Floats, read_variance: float) -> float:
    """Roughly, the variance that each count of light adds in this frame.

    A gain map cannot tell it: makers give theirs in counts per electron, or relative to its mean.
    """
    height, width = light.shape
    step = max(int(np.sqrt(light.size / _SLOPE_PIXELS)), 3)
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


@kernel
def _pattern_in_frame(light: Floats, fine: Floats, read_variance: float, slope: float) -> tuple[float, float]:
    """The weighted regression of a corrected frame on the pattern that it was multiplied by, and its variance."""
    step = max(int(np.sqrt(light.size / _GAIN_PIXELS)), 3)
    product, energy, scatter = 0.0, 0.0, 0.0
    for y in range(1, light.shape[0] - 1, step):
        for x in range(1, light.shape[1] - 1, step):
            residual = residual_at(light, y, x)
            # This mix of the pixel and its neighbours shares no noise with the residual.
            level = 0.2 * (light[y, x] + light[y - 1, x] + light[y + 1, x] + light[y, x - 1] + light[y, x + 1])
            level += 0.2 / RESIDUAL_VARIANCE * residual
            variance = RESIDUAL_VARIANCE * (read_variance + slope * level)
            if level > 0 and 0 < residual**2 < 16 * variance:
                expected = level * residual_at(fine, y, x)
                term = expected * residual / variance
                product, energy, scatter = product + term, energy + expected**2 / variance, scatter + term**2
    return product / energy, scatter / energy**2


def _false_share(light: Floats, fine: Floats, read_variance: float, slope: float) -> float:
    """How much of the gain map's fine pattern the frame does not bear out.

    A maker's map does not say how certain it is, and many are mostly noise. Dividing by one prints it on the frame.
    """
    share, variance = _pattern_in_frame(light, fine, read_variance, slope)
    if not (np.isfinite(share) and variance > 0):
        return 0.0
    misfit = (share - _FALSE_SHARES) ** 2 / (2 * variance)
    odds = _PRIOR * np.exp(misfit.min() - misfit)
    return round(float((odds * _FALSE_SHARES).sum() / odds.sum()), 1)


@inline
def _add(sums: tuple[float, float], light: float, variance: float, sound: float) -> tuple[float, float]:
    """Add a neighbour to a weighted sum and its weight. It counts less if it is noisy, and not if dead or NaN."""
    weight = sound / max(variance, sound)
    return (sums[0] + weight * light, sums[1] + weight) if abs(light) < np.inf else sums


@inline
def _either_side(at: int, step: int, size: int) -> tuple[np.uintp, np.uintp]:
    """Two positions ``step`` away. One that would lie outside is mirrored."""
    last = size - 1
    return np.uintp(min(abs(at - step), last)), np.uintp(max(last - abs(last - at - step), 0))


@inline
def _predict(around: tuple[float, float, float, float], read_variance: float, slope: float) -> tuple[float, float]:
    """A pixel's light and the variance of its shot noise, from the sums and weights of its sides and corners."""
    sides, side_weight, corners, corner_weight = around
    predicted = (sides + corners) / (side_weight + corner_weight)
    shot = slope * max(predicted, 0.0)
    if side_weight > 1.5 and corner_weight > 3.5:
        # The plain mean is too low on top of a spot. Add the curvature, as far as it stands out of the noise.
        curvature = sides / side_weight - corners / corner_weight
        doubt = 4 * (read_variance + shot) * (1 / side_weight + 1 / corner_weight)
        if curvature**2 > doubt:
            predicted += (1 - doubt / curvature**2) * (sides / side_weight + curvature - predicted)
    return predicted, shot


@inline
def _pull(difference: float, usual: float, own: float) -> float:
    """How far a pixel of variance ``own`` moves toward its prediction, which is ``difference`` away."""
    # A power of 1/2 would leave it a typical pixel's variance, and 1 would give it its due weight in a mean.
    root = np.sqrt(min(usual / own, 1.0))
    weight, reach = root * np.sqrt(root), _MOST_PULL * np.sqrt(own)
    return min(max((1 - weight) * difference, -reach), reach)  # type: ignore[no-any-return]


@kernel
def _light(frame: Floats, tables: Floats, false_share: float, offset: float, kept: Floats, light: Floats) -> None:
    """The counts above the offset, at the mean gain. ``kept`` are the two values that are no measurements, or NaN."""
    share, base, floor, ceiling = np.float32(false_share), np.float32(offset), kept[0], kept[1]
    offsets, scales, fine = tables[0].ravel(), tables[1].ravel(), tables[3].ravel()
    pixels, flat = frame.ravel(), light.ravel()
    for i in range(len(pixels)):
        counts = (pixels[i] - offsets[i]) * (scales[i] - share * fine[i])
        flat[i] = pixels[i] - base if (pixels[i] == floor) | (pixels[i] == ceiling) else counts


@kernel
def _mend(light: Floats, tables: Floats, offset: float, read_variance: float, slope: float, out: Floats) -> None:
    """Pull the noisy pixels toward their neighbours, and add the offset."""
    (height, width), variance, base = light.shape, tables[2], np.float32(offset)
    noisy, sound = np.float32(_LEAST_NOISY * read_variance), max(3 * read_variance, 1e-12)
    columns = np.empty(width, np.int64)
    for y in range(height):
        for x in range(width):
            out[y, x] = light[y, x] + base
        count = 0
        for x in range(width):  # listed without a branch, which could not be predicted
            columns[np.uintp(count)] = x
            count += variance[y, x] > noisy
        for i in range(count):
            x = columns[i]
            for step in range(1, _WIDEST_PATCH):  # it goes past 1 only inside a patch of dead pixels
                (up, down), (left, right) = _either_side(y, step, height), _either_side(x, step, width)
                row, column, sides, corners = np.uintp(y), np.uintp(x), (0.0, 0.0), (0.0, 0.0)
                for at in ((up, column), (down, column), (row, left), (row, right)):
                    sides = _add(sides, light[at], variance[at], sound)
                for at in ((up, left), (up, right), (down, left), (down, right)):
                    corners = _add(corners, light[at], variance[at], sound)
                if sides[1] + corners[1] > 0:
                    predicted, shot = _predict(sides + corners, read_variance, slope)
                    own = variance[y, x] + shot * tables[1, y, x]
                    out[y, x] += _pull(predicted - light[y, x], read_variance + shot, own)
                    break


def correct_frame(frame: Array, tables: Floats, typical: Typical, out: Floats) -> None:
    """Correct one frame into ``out``. Blank frames, NaN, saturated pixels and zeros far under the offset stay."""
    pixels, tables = as_floats(frame), as_floats(tables)
    if np.isnan(highest := pixels.max()):
        highest = np.fmax.reduce(pixels, axis=None)
    if (ties := np.count_nonzero(pixels == highest)) in (0, pixels.size):
        out[...] = pixels
        return
    floor = 0 if typical.offset > 6 * np.sqrt(typical.variance) else np.nan
    kept = np.array([floor, clipping_limits(pixels)[1] if ties > 6 else np.nan], np.float32)
    _light(pixels, tables, 0.0, typical.offset, kept, light := np.empty_like(pixels))
    slope = _shot_noise_slope(light, typical.variance)
    if typical.gains_differ and (share := _false_share(light, tables[3], typical.variance, slope)):
        _light(pixels, tables, share, typical.offset, kept, light)
        slope = _shot_noise_slope(light, typical.variance)
    _mend(light, tables, typical.offset, typical.variance, slope, out)
    if ties > 6:  # taking the offset off and adding it again may have rounded them
        out[(pixels == kept[1]) & (abs(out - kept[1]) < 1e-6 * abs(kept[1]))] = kept[1]

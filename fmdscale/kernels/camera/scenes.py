"""Finding a camera's defects in ordinary images, with no dark frames.

A defect is in the same pixel of every frame, and its neighbours have no share in it. Whatever comes through the optics
is blurred over the neighbours too, so a feature of the sample is told from a defect even if it never moves.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fmdscale.kernels.camera.maps import CameraMaps, robust_deviation
from fmdscale.kernels.camera.shrinkage import shrink
from fmdscale.kernels.types import Array, Floats, as_floats

_SURE = 6  # standard errors
_MARGIN = 8  # rows that a strip needs around it
_STRIP_VALUES = 2**21
_RANGE_SQUARED = 3.15  # the mean square of the range of eight normal values, without the highest and the lowest
_MEAN_ROOT = 0.822  # the mean square root of the magnitude of a standard normal value
_PATCH = 15  # pixels a side, over which the usual spread is measured
_COLUMNS = 15  # patterns that are wider cannot be told from illumination
# Batcher's network, which sorts eight values by exchanging these pairs.
_SORT_HALVES, _MERGE_HALVES = "01 23 45 67 02 13 46 57 12 56", "04 15 26 37 24 35 12 34 56"


class DefectEvidence(NamedTuple):
    """Maps of how each pixel differs from its neighbours over all frames."""

    excess: Floats  # in counts
    error: Floats  # the standard error of that
    halo: Floats  # how much brighter the neighbours are than those further out
    scatter: Floats  # its variance over that of its neighbours
    variance: Floats  # its neighbours' variance, in their dimmer frames


def _box(frames: Array, height: int, width: int) -> Floats:
    return np.asarray(ndimage.uniform_filter(frames, (1, height, width), mode="mirror"))


def _ring(frames: Floats) -> list[Floats]:
    """Each pixel's four side neighbours, then its four corners."""
    padded, (height, width) = np.pad(frames, [(0, 0), (1, 1), (1, 1)], "reflect"), frames.shape[1:]
    places = (0, 1), (2, 1), (1, 0), (1, 2), (0, 0), (2, 2), (0, 2), (2, 0)
    return [padded[:, y : y + height, x : x + width] for y, x in places]


def _sort(ring: list[Floats], exchanges: str) -> None:
    for low, high in (map(int, pair) for pair in exchanges.split()):
        ring[low], ring[high] = np.minimum(ring[low], ring[high]), np.maximum(ring[low], ring[high])


def _neighbourhood(frames: Floats) -> tuple[Floats, Floats, Floats]:
    """The median, curvature and variance of the eight pixels around each. One defect among them hardly moves these."""
    _sort(ring := _ring(frames), _SORT_HALVES)
    curvature = as_floats((ring[1] + ring[2] - ring[5] - ring[6]) / 2)
    _sort(ring, _MERGE_HALVES)
    variance = (ring[6] - ring[1]) ** 2 / np.float32(_RANGE_SQUARED)
    # At the border the ring holds some pixels twice. In very dim light, most rings hold one value.
    floor = 0.1 * np.percentile(variance[:, ::4, ::4], 75, axis=(1, 2), keepdims=True).astype(np.float32)
    smooth = np.maximum(_box(variance, 5, 5), floor)
    return (ring[3] + ring[4]) / 2, curvature, np.maximum(smooth, np.float32(max(1e-4 * smooth.mean(), 1e-20)))


def _residual(excess: Floats, curvature: Floats, variance: Floats) -> Floats:
    """The excess over the neighbours, less what their curvature explains: much in bright frames, none in dim ones."""
    deviation = np.sqrt(variance[:, ::3, ::3])
    x, y = (np.clip(values[:, ::3, ::3] / deviation, -3, 3) for values in (curvature, excess))
    slopes = np.sum(x * y, axis=(1, 2), keepdims=True) / np.sum(x * x + 1e-6, axis=(1, 2), keepdims=True)
    return np.asarray(excess - slopes * curvature, np.float32)


def _median(values: Floats) -> Floats:
    ordered = np.sort(values, axis=0)
    return np.asarray((ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2)


def _location(values: Floats, variance: Floats) -> Floats:
    """A weighted mean over the frames, in which none pulls by over 2.5 deviations from the median."""
    middle, limit = _median(values), 2.5 * np.sqrt(variance)
    return np.asarray(middle + (np.clip(values - middle, -limit, limit) / variance).sum(0) / (1 / variance).sum(0))


def _measure_strip(frames: Floats, own: slice) -> tuple[Floats, Floats]:
    """These rows of `DefectEvidence`, and each frame's weighted sum and weight for each column's excess."""
    around, curvature, variance = _neighbourhood(frames)
    residual, halo = _residual(frames - around, curvature, variance)[:, own], (around - _box(around, 7, 7))[:, own]
    cleaned = np.where(abs(frames - around) > 4 * np.sqrt(variance), around, frames)[:, own]
    variance = variance[:, own]
    weights = _box(variance, 1, _COLUMNS).astype(float) ** -2
    columns = np.stack([(weights * (cleaned - _box(cleaned, 1, _COLUMNS))).sum(1), weights.sum(1)])
    excess, precision = _location(residual, variance), (1 / variance).sum(0)
    # The largest tenth are left out: cosmic rays, and spots that lay on the pixel in a few frames.
    scatter = np.sort((residual - excess) ** 2 / variance, axis=0)[: max(len(frames) * 9 // 10, 1)].mean(0)
    maps = excess, np.sqrt(1.3 / precision), _location(halo, variance), scatter, len(frames) / precision
    return np.stack(maps), columns


def _column_pattern(sums: Array, weights: Array) -> Array:
    """Each column's offset from the mean of those around it, given ``(frame, x)`` sums."""
    profiles = sums / weights
    pattern = np.median(profiles, axis=0)
    scatter = 1.4826 * np.median(abs(profiles - pattern), axis=0)
    # A median's variance is 1.6 times a mean's. The margin above that keeps smooth remains of the scenes out.
    errors = 2.5 * np.maximum(scatter, np.median(scatter)) ** 2 / len(profiles)
    # A line or an edge that all the scenes share is several columns wide.
    wide = np.median([np.roll(pattern, 1), pattern, np.roll(pattern, -1)], axis=0)
    features = abs(wide) > 4 * robust_deviation(pattern)
    return np.where(ndimage.maximum_filter1d(features, _COLUMNS + 2), 0, shrink(pattern, errors))


def gather_evidence(frames: Array) -> tuple[DefectEvidence, Array]:
    """Compare each pixel with its neighbours in ``(frame, y, x)`` without NaN. Also gives the columns' offsets."""
    count, height, width = frames.shape
    rows = max(_STRIP_VALUES // (count * width), 4 * _MARGIN)
    maps, columns = np.empty((len(DefectEvidence._fields), height, width), np.float32), np.zeros((2, count, width))
    for top in range(0, height, rows):
        start = max(top - _MARGIN, 0)
        strip = as_floats(frames[:, start : top + rows + _MARGIN])
        maps[:, top : top + rows], sums = _measure_strip(strip, slice(top - start, top - start + rows))
        columns += sums
    maps[0] -= np.median(maps[0], axis=0)
    return DefectEvidence(*maps), _column_pattern(*columns)


def _spread_of(scores: Floats) -> Floats:
    """The scores' standard deviation in the whole frame, or around each pixel if it is larger there.

    It is, where every frame is bright: the small differences in the pixels' gains then look like offsets.
    """
    local = (ndimage.uniform_filter(np.sqrt(abs(scores)), _PATCH, mode="mirror") / _MEAN_ROOT) ** 2
    return np.asarray(np.maximum(local, max(float(np.percentile(abs(scores), 90)) / 1.645, 0.3)))


def find_defects(evidence: DefectEvidence) -> tuple[Array, Array]:
    """Masks of the pixels whose offset is surely off, and of those that are surely noisy."""
    excess, error, halo, scatter, _ = evidence
    logs = np.log(np.maximum(scatter, 1e-6))
    usual, high = np.percentile(logs, [50, 90])
    # A noisy pixel's excess is less certain than its neighbours' noise suggests.
    scores = excess / error / np.sqrt(np.maximum(np.exp(logs - usual) / 2, 1))
    halo_scores = abs(halo) / error / max(robust_deviation(halo / error), 1e-6)
    is_feature = (halo_scores > 3.5) & (abs(halo) > 0.04 * abs(excess))
    # On the flank of a bead the halo passes through zero, so there its neighbours' halo tells.
    is_flank = ndimage.maximum_filter(np.where(halo_scores > 4.5, abs(halo), 0), 5) > 0.25 * abs(excess)
    off = abs(scores) > _SURE * _spread_of(scores)
    off &= abs(excess) > 0.2 * ndimage.maximum_filter(abs(excess), 3)  # and not the echo of a hotter neighbour
    around = np.maximum(ndimage.uniform_filter(logs, _PATCH, mode="mirror"), usual)
    noisy = logs > around + max(_SURE * (high - usual) / 1.282, np.log(2))
    return off & ~is_feature & ~is_flank, noisy & ~(is_feature & (halo > 2 * error * np.sqrt(scatter)))


def fixed_share(frames: Array) -> float:
    """How still the scene is: of the places that show structure, the share where it is the same in all frames."""
    side = min(int(np.sqrt(_STRIP_VALUES / len(frames))), *frames.shape[1:])
    top, left = ((size - side) // 2 for size in frames.shape[1:])
    around, _, variance = _neighbourhood(as_floats(frames[:, top : top + side, left : left + side]))
    detail = _box(around, 3, 3) - _box(around, 11, 11)
    detail -= np.median(detail, axis=(0, 1))  # the columns' pattern
    whole, fixed = (_box(values[None], 9, 9)[0] for values in ((detail**2).mean(0), _median(detail) ** 2))
    has_structure = whole > 0.2 * np.percentile(variance.mean(0), 25)
    return float(np.mean(fixed[has_structure] > 0.6 * whole[has_structure])) if has_structure.any() else 0.0


def maps_from_scenes(frames: Array) -> tuple[CameraMaps, Array, Array]:
    """The maps, and the hot and the noisy pixels.

    Light cannot be told from offset here. So the offset map holds only the differences between pixels, and the
    variance of sound pixels is that of the background.
    """
    evidence, columns = gather_evidence(frames)
    off, noisy = find_defects(evidence)
    offset = (columns + np.where(off, evidence.excess, 0)).astype(np.float32)
    background = np.percentile(evidence.variance, 25)
    extra = np.maximum(evidence.scatter / max(float(np.median(evidence.scatter)), 1e-6) - 1, 0) * evidence.variance
    # What is left of a hot pixel's offset, since it is known only so well, counts as its noise.
    variance = background + np.where(off | noisy, extra, 0) + np.where(off, evidence.error**2, 0)
    hot = off & (evidence.excess > 0)
    return CameraMaps(offset, variance.astype(np.float32), np.ones_like(offset)), hot, noisy & ~hot


def glaring_defects(frames: Array) -> Array:
    """The pixels that are hot or noisy beyond doubt, from as little as one frame.

    The noise of a few photons has long tails, so here a pixel must also stand out of the whole frame's differences.
    """
    evidence, _ = gather_evidence(frames)
    off, noisy = find_defects(evidence)
    usual = np.percentile(abs(evidence.excess), 98)
    hot = off & (evidence.excess > np.maximum(10 * evidence.error, 4 * usual))
    if len(frames) < 8:
        return np.asarray(hot & (evidence.excess > 10 * np.sqrt(evidence.variance + usual**2 / 4)))
    return np.asarray(hot | (noisy & (evidence.scatter > 3 * np.percentile(evidence.scatter, 98))))

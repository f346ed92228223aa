"""Each pixel's mean and variance over any number of frames, in one pass and without cosmic rays."""

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.types import Array, Floats, as_floats

_MOST_RAYS = 4  # in one pixel
_RAY_DEVIATIONS = 8
_SAMPLED_PIXELS = 1024


@inline
def _insert(highest: Floats, y: int, x: int, value: float) -> None:
    rank = _MOST_RAYS - 1
    while rank and highest[rank - 1, y, x] < value:
        highest[rank, y, x] = highest[rank - 1, y, x]
        rank -= 1
    highest[rank, y, x] = value


@kernel
def _accumulate(frames: Floats, counts: Array, sums: Array, highest: Floats) -> None:
    for y in range(frames.shape[1]):
        for t in range(len(frames)):
            for x in range(frames.shape[2]):
                value = frames[t, y, x]
                if abs(value) < np.inf:
                    counts[y, x] += 1
                    sums[0, y, x] += value
                    sums[1, y, x] += np.float64(value) ** 2
                    if value > highest[_MOST_RAYS - 1, y, x]:
                        _insert(highest, y, x, value)


@kernel
def _without_rays(counts: Array, sums: Array, highest: Floats, least_variance: float) -> Floats:
    """The count, mean and variance of each pixel, less those of its highest values that lie far above all others."""
    out = np.empty((3, *counts.shape), np.float32)
    for y in range(counts.shape[0]):
        for x in range(counts.shape[1]):
            count, total, squares = np.float64(counts[y, x]), sums[0, y, x], sums[1, y, x]
            kept = count, total, squares
            for value in highest[: counts[y, x] // 3, y, x]:
                count, total, squares = count - 1, total - value, squares - np.float64(value) ** 2
                variance = max((squares - total**2 / count) / (count - 1), least_variance)
                if value > total / count + _RAY_DEVIATIONS * np.sqrt(variance):
                    kept = count, total, squares
            count, total, squares = kept
            out[0, y, x], out[1, y, x] = count, total / count
            out[2, y, x] = max(squares - total**2 / count, 0.0) / (count - 1)
    return out


def sampled_pixels(shape: tuple[int, ...]) -> tuple[Array, ...]:
    """The same scattered pixels for all frames of one shape."""
    size = shape[0] * shape[1]
    return np.unravel_index(np.random.default_rng(0).choice(size, min(size, _SAMPLED_PIXELS), replace=False), shape)


class Moments:
    """Running sums. Those of whole counts are exact, so the order and grouping of the frames change nothing."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.counts, self.sums = np.zeros(shape, np.int32), np.zeros((2, *shape))
        self.highest = np.full((_MOST_RAYS, *shape), -np.inf, np.float32)
        self.samples: dict[int, Floats] = {}  # `sampled_pixels` of each run of frames, by its position

    def add(self, position: int, frames: Array) -> None:
        """Take in a run of frames. Those that hold only zeros were never exposed, and are passed over."""
        exposed = [bool(frame.flat[0] or frame.any()) for frame in frames]
        frames = as_floats(frames if all(exposed) else frames[exposed])
        _accumulate(frames, self.counts, self.sums, self.highest)
        rows, columns = sampled_pixels(self.counts.shape)
        sample = frames[:, rows, columns]
        self.samples[position] = sample[np.isfinite(sample).any(axis=1)]

    def merge(self, other: "Moments") -> None:
        self.counts += other.counts
        self.sums += other.sums
        self.samples |= other.samples
        for values in other.highest:
            for own in self.highest:
                own[...], values = np.maximum(own, values), np.minimum(own, values)

    @property
    def sample(self) -> Floats:
        """``(frame, pixel)``, in the frames' order."""
        return np.concatenate([self.samples[position] for position in sorted(self.samples)])

    def statistics(self, least_variance: float) -> Floats:
        """The maps of the count, mean and variance. A ray is judged by its pixel's variance, or this if larger."""
        return _without_rays(self.counts, self.sums, self.highest, least_variance)

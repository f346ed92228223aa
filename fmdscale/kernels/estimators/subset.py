"""Which frames, planes and tiles of a stack calibration measures. The choice does not depend on chunks or padding."""

from collections.abc import Sequence

import numpy as np

from fmdscale.kernels.types import Array

RUN = 4  # consecutive frames that are measured together

_PAIR_STARTS = (0, 2, 6, 12, 24, 48, 198, 998, 7998)
_RUNS_IN_AN_OCTAVE = 6
_MOST_PLANES = 4
_MOST_PIXELS = 2**20
_LARGE_FRAME = 2**23  # a run is held whole before it is cropped
_TILE = 64


def sampled_captures(count: int) -> Array:
    """Pairs of neighbours at growing distances, whatever the stack's length."""
    captures = np.add.outer(_PAIR_STARTS, (0, 1)).ravel()
    return captures[captures < count]


def sampled_runs(count: int, height: int, width: int) -> list[range]:
    """Runs of consecutive frames from the start of a stack to its end, whatever its length.

    The gaps between them grow to a sixth of the distance from the start, or to half of it if the frames are large.
    """
    runs, start, length = [], 0, RUN if height * width <= _LARGE_FRAME else 2
    in_an_octave = _RUNS_IN_AN_OCTAVE // (3 if height * width > _MOST_PIXELS else 1)
    while start < count:
        runs.append(range(start, min(start + length, count)))
        start += max(start // in_an_octave // RUN, 1) * RUN
    return runs


def sampled_planes(count: int) -> Array:
    return np.unique(((np.arange(_MOST_PLANES) + 0.5) * count / _MOST_PLANES).astype(np.intp))


def sampled_rows(height: int, width: int, pixels: int = _MOST_PIXELS, band: int = _TILE) -> Array:
    """Every row, or for a frame of over ``pixels``, bands spread evenly over it."""
    bands = max(pixels // (band * width), 2)
    if height <= (bands + 1) * band:
        return np.arange(height)
    starts = (np.arange(bands) + 0.5) * height / bands - band / 2
    return np.add.outer(starts.astype(np.intp) // 2 * 2, np.arange(band)).ravel()


def by_signal(levels: Array, count: int) -> Array:
    """The positions of ``count`` of these levels, in order. Half are spread evenly, and half cover the levels' range.

    So a little signal in a large dark field is found, and the dark is too.
    """
    if len(levels) <= count:
        return np.arange(len(levels))
    order = np.argsort(levels, kind="stable")
    root = np.sqrt(levels[order] - levels[order[0]])
    steps = np.diff(root, prepend=0) / max(root[-1], 1e-30) + 1 / len(levels)
    ranks = np.searchsorted(np.cumsum(steps), (np.arange(count) + 0.5) / count * steps.sum())
    # Where several picks meet at one rank, the others move down to the next free ones.
    ranks = np.minimum.accumulate((np.minimum(ranks, len(levels) - 1) - np.arange(count))[::-1])[::-1]
    return np.sort(order[np.maximum(ranks, 0) + np.arange(count)])


def _tile_starts(size: int) -> tuple[Array, int]:
    side = _TILE if size >= _TILE else size // 8 * 8 or size
    return np.linspace(0, size - side, -(-size // side)).astype(np.intp) // 2 * 2, side


def crop_by_signal(frames: Sequence[Array], pixels: int) -> list[Array]:
    """About ``pixels`` of each frame: the same tiles of them all, one under another. Blank tiles are left out."""
    if frames[0].size <= pixels:
        return list(frames)
    (tops, height), (lefts, width) = map(_tile_starts, frames[0].shape)
    levels, spans = np.zeros((2, len(tops), len(lefts)))
    columns = np.add.outer(lefts, np.arange(0, width, 3))
    with np.errstate(invalid="ignore", over="ignore"):
        for frame in frames[:: max(len(frames) - 1, 1)]:
            for row, top in enumerate(tops):
                some = frame[top : top + height : 3][:, columns].astype(np.float32).transpose(1, 0, 2)
                some = some.reshape(len(lefts), -1)
                low, high = np.fmin.reduce(some, axis=1), np.fmax.reduce(some, axis=1)
                levels[row] += np.where(np.isnan(some), low[:, None], some).mean(axis=1)
                spans[row] += high - low
    candidates = np.flatnonzero(np.isfinite(levels) & (spans > 0))
    count = max(pixels // (height * width), 1)
    chosen = candidates[by_signal(levels.ravel()[candidates], count)] if len(candidates) else np.zeros(1, np.intp)
    corners = list(zip(tops[chosen // len(lefts)], lefts[chosen % len(lefts)], strict=True))
    return [np.concatenate([frame[y : y + height, x : x + width] for y, x in corners]) for frame in frames]

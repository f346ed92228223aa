"""Finding the frames of a stack that were taken at another gain or offset.

More or less light moves a frame along the line of variance against level. Another setting moves it off that line.
"""

import numpy as np

from fmdscale.kernels.denoise.holes import with_blank_lines_marked
from fmdscale.kernels.estimators.dct import RING, block_spectra
from fmdscale.kernels.estimators.subset import sampled_rows
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats

POINTS = 6  # in a frame's summary
UNKNOWN = -1  # the group of a frame that shows no noise

_PIXELS = 2**14
_FRAMES_AT_ONCE = 64
_FINE = np.flatnonzero(RING >= 9)
_FEWEST_BLOCKS = 3
_POINT_ERROR = 0.05
_CELLS = 16
_MOST_JUMPS = 64
_MOST_GROUPS = 12
_APART = 0.18  # the relative difference of two lines that makes them two settings
_SURE = 50  # and the chi-square


def _summarise(spectra: Floats) -> Array:
    """From the spectra of each frame's blocks, ``(frame, block, 64)``. Blocks are put in bins by their level."""
    fine = spectra[..., _FINE]
    with np.errstate(over="ignore", invalid="ignore"):
        energies = np.einsum("fbk,fbk->fb", fine, fine).astype(float) / len(_FINE)
        levels = np.where((energies > 0) & (energies < np.inf), spectra[..., 0].astype(float) / BLOCK, np.nan)
    above = levels - np.fmin.reduce(levels, axis=1, keepdims=True)
    shares = np.sqrt(above / np.maximum(np.fmax.reduce(above, axis=1, keepdims=True), 1e-30))
    is_member = np.minimum(np.floor(POINTS * shares), POINTS - 1)[:, None] == np.arange(POINTS)[:, None]
    counts = is_member.sum(axis=-1, keepdims=True)
    middle = np.concatenate([(counts - 1) // 2, counts // 2], axis=-1)
    medians = [
        np.take_along_axis(np.sort(np.where(is_member, values[:, None], np.inf)), middle, -1).mean(-1, keepdims=True)
        for values in (levels, energies)
    ]
    return np.where(counts >= _FEWEST_BLOCKS, np.concatenate([*medians, counts * len(_FINE) * 2 / np.pi], axis=-1), 0)


def summarise(frames: Array) -> Array:
    """A coarse curve at the finest scale for each of ``(..., y, x)`` frames, as ``(..., POINTS, 3)``.

    A point is a level, its variance and the samples behind it, which are 0 where there is none. All are NaN for a
    frame that was never captured.
    """
    if frames.ndim != 3:
        return summarise(frames[None])[0] if frames.ndim == 2 else np.stack([summarise(some) for some in frames])
    rows = sampled_rows(frames.shape[1], frames.shape[2], _PIXELS, BLOCK)
    summaries = np.zeros((len(frames), POINTS, 3))
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        if min(frames.shape[1:]) >= BLOCK:
            bands = with_blank_lines_marked(frames[some, rows[: len(rows) // BLOCK * BLOCK]])
            spectra = block_spectra(bands.reshape(-1, frames.shape[2]))
            summaries[some] = _summarise(spectra.reshape(len(bands), -1, BLOCK**2))
    for empty in np.flatnonzero(~summaries.any(axis=(1, 2))) if frames.dtype.kind == "f" else ():
        summaries[empty] = np.nan if np.isnan(frames[empty]).all() else 0
    return summaries


def typical(points: Array) -> tuple[Array, Array]:
    """The mean level and variance of each frame's summary; 0 where it is empty."""
    total = np.maximum(points[..., 2].sum(axis=-1), 1)
    level, variance = ((points[..., column] * points[..., 2]).sum(axis=-1) / total for column in (0, 1))
    return level, variance


def _moments(points: Array) -> Array:
    """For each frame, the six sums that fit a line to its points by their relative errors, and their count."""
    x, y, samples = np.moveaxis(points, -1, 0)
    x = x - x[samples > 0].mean()
    weight = samples / (2 + samples * _POINT_ERROR**2) / np.where(samples > 0, y, 1) ** 2
    terms = [weight * term for term in (1, x, y, x * x, x * y, y * y)]
    return np.stack([term.sum(axis=-1) for term in (*terms, samples > 0)], axis=-1)


def _misfit(moments: Array) -> Array:
    """The chi-square of the best line that does not fall."""
    weight, x, y, xx, xy, yy, _ = np.moveaxis(moments, -1, 0)
    leverage, rise = xx - x * x / weight, np.maximum(xy - x * y / weight, 0)
    return np.asarray(yy - y * y / weight - rise**2 / np.maximum(leverage, 1e-9 * xx + 1e-300))


def _distance(first: Array, second: Array) -> Array:
    """How badly one line fits two sets of points, given their `_moments`. Over 1, they need a line each."""
    apart = _misfit(first) + _misfit(second)
    # Where the scene reaches the finest scale, the points stray from their own lines too.
    scatter = np.maximum(apart / np.maximum(first[..., 6] + second[..., 6] - 4, 1), 1)
    excess = (_misfit(first + second) - apart) / scatter
    return np.asarray(np.minimum(excess * (1 / first[..., 5] + 1 / second[..., 5]) / _APART**2, excess / _SURE))


def _segment_starts(points: Array) -> Array:
    """The frames at which the gain or offset may change.

    They follow each clear jump in level or variance. To find slow changes, each sixteenth of the stack also gives one.
    """
    level, variance = typical(points)
    jumps = np.maximum(abs(np.diff(np.log(variance))) / 0.15, 2 * abs(np.diff(level)) / np.sqrt(variance[1:]))
    largest = np.argsort(-jumps, kind="stable")[:_MOST_JUMPS]
    cells = np.array_split(np.arange(len(jumps)), min(_CELLS, len(jumps)))
    ends = [*largest[jumps[largest] > 1], *(cell[jumps[cell].argmax()] for cell in cells)]
    return np.unique([0, *np.add(ends, 1)])


def _is_one_setting(segments: Array) -> bool:
    """Whether one line fits all segments: each with the largest, and the two sides of each boundary with each other."""
    before, largest = np.cumsum(segments, axis=0), segments[segments[:, 5].argmax()]
    return not (
        (_distance(segments, largest) > 1).any() or (_distance(before[:-1], before[-1] - before[:-1]) > 1).any()
    )


def _gather(segments: Array) -> Array:
    """A group number for each segment. The two most alike groups are joined for as long as one line fits them."""
    labels, groups = np.arange(len(segments)), segments.copy()
    while len(left := np.unique(labels)) > 1:
        distances = _distance(groups[left, None], groups[left]) + np.diag(np.full(len(left), np.inf))
        if distances.min() > 1 and len(left) <= _MOST_GROUPS:
            break
        first, second = left[list(np.unravel_index(distances.argmin(), distances.shape))]
        groups[first] += groups[second]
        labels[labels == second] = first
    return np.asarray(np.unique(labels, return_inverse=True)[1])


def group_frames(points: Array) -> Array:
    """Number the frames so that those at one gain and offset share a number, from ``(frame, point, 3)`` summaries."""
    known = points[..., 2].any(axis=1)
    groups = np.where(known, 0, UNKNOWN)
    if known.sum() > 1:
        starts = _segment_starts(points[known])
        segments = np.add.reduceat(_moments(points[known]), starts)
        if not _is_one_setting(segments):
            groups[known] = np.repeat(_gather(segments), np.diff(starts, append=known.sum()))
    return groups

"""Shifts that lay a frame's neighbours onto it.

Displacements are measured between frames 1, 2, 4, 8 and 16 apart. For each frame, least squares then joins the
measurements among its neighbours into one path. No frame beyond those neighbours has a say, so the result is the same
however a movie is cut into blocks. Shifts are whole pixels, which leaves the noise as it is.
"""

from collections.abc import Sequence

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.neighbours.displacement import REGION, Displacement, displacement, halvings, jump
from fmdscale.kernels.neighbours.groups import CELL, LEVELS
from fmdscale.kernels.threads import parallel_map_in_runs
from fmdscale.kernels.types import Array, Floats

_UNMATCHED_WEIGHT = 1e-3
_PATH_ERROR = 0.35  # a place on the path has about this share of a measurement's variance
# In pixels: motion no larger than this is taken for error. Activity and noise move a region more than a frame.
_LEAST_MOTION, _LEAST_LOCAL_MOTION = 0.15, 0.45


def _measure_pairs(thumbnails: Sequence[Floats | None], reach: int) -> dict[tuple[int, int], Displacement]:
    """Each longer step is first guessed from its two halves."""
    found: dict[tuple[int, int], Displacement] = {}

    def measure(pair: tuple[int, int]) -> Displacement:
        start, stop = pair
        first, second, middle = thumbnails[start], thumbnails[stop], (start + stop) // 2
        assert first is not None and second is not None
        halves = [found.get(half) for half in ((start, middle), (middle, stop))]
        known = [half.whole for half in halves if half and half.matches]
        if len(known) == 2:
            return displacement(first, second, known[0] + known[1])
        return displacement(first, second, jump(first, second) if stop - start <= 2 else sum(known, np.zeros(2)))

    present = {i for i, small in enumerate(thumbnails) if small is not None}
    size = max((small.size for small in thumbnails if small is not None), default=1)
    for lag in (2**level for level in range(LEVELS) if 2**level <= 2 * reach):
        pairs = [(i, i + lag) for i in sorted(present) if i + lag in present]
        found |= zip(pairs, parallel_map_in_runs(measure, pairs, size), strict=True)
    return found


def _interpolation(cells: int, regions: int, region_side: int) -> Array:
    """The matrix that takes values at the centres of regions to the centres of cells, along one axis."""
    places = ((np.arange(cells) + 0.5) * CELL / region_side - 0.5).clip(0, regions - 1)
    return np.asarray(np.maximum(1 - abs(places[:, None] - np.arange(regions)), 0))


@kernel
def _normal_equations(starts: Array, ends: Array, matches: Array, steps: Array, count: int) -> tuple[Array, Array]:
    normal, pulls = 1e-6 * np.eye(count), np.zeros((count, steps.shape[1]))
    for pair in range(len(starts)):
        weight = 1.0 if matches[pair] else _UNMATCHED_WEIGHT
        for own, other, sign in ((starts[pair], ends[pair], -1), (ends[pair], starts[pair], 1)):
            normal[own, own] += weight
            normal[own, other] -= weight
            for i in range(steps.shape[1]):
                pulls[own, i] += sign * weight * steps[pair, i]
    return normal, pulls


def _fit_path(starts: Array, ends: Array, matches: Array, steps: Array) -> tuple[Array, Array, Array]:
    """The frames that are in any pair, their places by least squares, and the variance of a measured step."""
    is_measured = np.zeros(ends.max() + 1, bool)
    is_measured[starts] = is_measured[ends] = True
    rank = np.cumsum(is_measured) - 1
    starts, ends = rank[starts], rank[ends]
    places = np.linalg.solve(*_normal_equations(starts, ends, matches, steps, rank[-1] + 1))
    misfits = (places[ends] - places[starts] - steps)[matches]
    return np.flatnonzero(is_measured), places, np.square(misfits).sum(0) / max(len(misfits) - len(places), 1)


class Alignment:
    """The motion in a run of frames. A frame whose thumbnail is None is not aligned."""

    def __init__(self, thumbnails: Sequence[Floats | None], shape: tuple[int, ...], reach: int) -> None:
        self.shape, self.scale = shape, 2 ** halvings(shape)
        found = _measure_pairs(thumbnails, reach)
        self.pairs = np.array(list(found), int).reshape(-1, 2)
        self.matches = np.array([pair.matches for pair in found.values()], bool)
        self.steps = self.scale * np.array([np.append(pair.whole, pair.local) for pair in found.values()])
        self.regions = next((pair.local.shape[:2] for pair in found.values()), (1, 1))

    def _path(self, first: int, stop: int) -> Array | None:
        """Each frame's place, as a whole and then region by region, shrunk by how uncertain it is."""
        inside = (self.pairs[:, 0] >= first) & (self.pairs[:, 1] < stop)
        if not (matches := self.matches[inside]).any():
            return None
        (starts, ends), steps = (self.pairs[inside] - first).T, self.steps[inside]
        frames, found, scatter = _fit_path(starts, ends, matches, steps)
        least = np.where(np.arange(found.shape[1]) < 2, _LEAST_MOTION, _LEAST_LOCAL_MOTION)
        path = np.zeros((stop - first, found.shape[1]))
        variance = found.var(0) + 1e-12
        motion = variance - _PATH_ERROR * scatter
        path[frames] = found * np.where(motion > least**2, motion / variance, 0)
        return path

    def shifts(self, frame: int, first: int, stop: int) -> Array:
        """For each of the frames from ``first`` to ``stop``: `Neighbour.shifts` onto ``frame``."""
        path = self._path(first, stop)
        if path is None:
            return np.zeros((stop - first, 1, 1, 2), np.int32)
        path = path - path[frame - first]
        shifts = path[:, None, None, :2]
        if path[:, 2:].any():
            down, across = (
                _interpolation(-(-size // CELL), regions, REGION * self.scale)
                for size, regions in zip(self.shape, self.regions, strict=True)
            )
            local = path[:, 2:].reshape(-1, *self.regions, 2).transpose(0, 3, 1, 2)
            shifts = shifts + (down @ local @ across.T).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(np.rint(shifts), np.int32)

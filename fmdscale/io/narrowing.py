"""Reading only the frames that a selection needs.

Dask reads a whole block and then indexes it. An opened array instead cuts its blocks at the edges of the selection
first, so that one time point of a long movie costs one frame and not a block of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from fmdscale.kernels.types import Array

Chunks = tuple[tuple[int, ...], ...]
Key = tuple[Any, ...]

_MOST_RUNS = 1024  # of neighbouring frames; with more, the tasks would cost more than the reading saves


def _cut_around(sizes: tuple[int, ...], wanted: Array) -> tuple[int, ...]:
    """Block sizes with an edge at each end of each run of wanted positions, if that at least halves the reading."""
    edges, positions = np.cumsum([0, *sizes]), np.unique(wanted)
    touched = np.diff(edges)[np.unique(np.searchsorted(edges, positions, "right") - 1)].sum()
    ends = np.setxor1d(positions, positions + 1)
    if 2 * len(positions) > touched or len(ends) > 2 * _MOST_RUNS:
        return sizes
    return tuple(np.diff(np.union1d(edges, ends)).tolist())


def _full_key(key: Any, ndim: int) -> Key | None:
    """One index for each axis, or None if the key adds axes, holds masks, or picks points along several axes."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if (at := next((i for i, part in enumerate(parts) if part is ...), None)) is not None:
        parts[at : at + 1] = [slice(None)] * (ndim - len(parts) + 1)
    indices = [part for part in parts if not isinstance(part, slice)]
    if any(not isinstance(part, int | np.integer | list | np.ndarray) for part in indices):
        return None
    arrays = list(map(np.asarray, indices))
    if any(array.dtype.kind not in "iu" or array.ndim > 1 for array in arrays) or sum(a.ndim for a in arrays) > 1:
        return None
    return (*parts, *[slice(None)] * (ndim - len(parts)))


class Opened(da.Array):
    """An opened array, or a selection from it. Any other operation gives a plain dask array."""

    _in_blocks: Callable[[Chunks], Any]  # gives the whole array in these blocks
    _whole_chunks: Chunks
    _series_axes: Sequence[int]  # those along which a block can be cut
    _keys: tuple[Key, ...]  # the selections that led here
    _name_when_opened: str

    @classmethod
    def of(cls, in_blocks: Callable[[Chunks], Any], chunks: Chunks, series_axes: Sequence[int]) -> "Opened":
        return cls._wrapped(in_blocks(chunks), (in_blocks, chunks, series_axes, ()))

    @classmethod
    def _wrapped(cls, array: Any, state: tuple[Any, ...]) -> "Opened":
        opened: Opened = cls(array.dask, array.name, array.chunks, meta=array)
        opened._in_blocks, opened._whole_chunks, opened._series_axes, opened._keys = state
        opened._name_when_opened = array.name
        return opened

    def _narrowed_chunks(self, keys: Sequence[Key]) -> Chunks:
        chunks = list(self._whole_chunks)
        for axis in self._series_axes:
            wanted, place = np.arange(sum(chunks[axis])), axis
            for key in keys:
                if not np.ndim(wanted := wanted[key[place]]):
                    break
                place -= sum(not isinstance(part, slice) and not np.ndim(part) for part in key[:place])
            chunks[axis] = _cut_around(chunks[axis], np.atleast_1d(wanted))
        return tuple(chunks)

    def __getitem__(self, key: Any) -> Any:
        # An assignment to some of its pixels gives it another name, and then it is no longer what the files hold.
        if self.name != self._name_when_opened or (full := _full_key(key, self.ndim)) is None:
            return super().__getitem__(key)
        keys = (*self._keys, full)
        if (chunks := self._narrowed_chunks(keys)) == self._whole_chunks:
            selected = super().__getitem__(key)
        else:
            selected = self._in_blocks(chunks)
            for each in keys:
                selected = selected[each]
        return self._wrapped(selected, (self._in_blocks, self._whole_chunks, self._series_axes, keys))

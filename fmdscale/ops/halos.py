"""Blocks that overlap along capture or z, for kernels that need the frames around those they write."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import get_mark, on_demand_array, set_mark
from fmdscale.io.lazy import absent, fill_value
from fmdscale.kernels.types import Array
from fmdscale.lineage import Labelled, Loader, Reader, lineage_of
from fmdscale.ops.blocks import Operand
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, is_image

Held = Mapping[str, Sequence[Array]]  # along each dimension, the rising indices that each block holds


def _runs(indices: Array) -> list[slice]:
    parts = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [slice(int(part[0]), int(part[-1]) + 1) for part in parts]


@dataclass(frozen=True)
class _PaddedLoader:
    """Reads one block with its halo from storage, and pads it where the stack ends."""

    loaders: Sequence[Loader]
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def __call__(self) -> Array:
        if not self.loaders:
            return absent(self.shape, self.dtype)
        runs = [load() for load in self.loaders]
        frames = runs[0] if len(runs) == 1 else np.concatenate(runs, axis=1)
        if missing := (math.prod(self.shape) - frames.size) // frames[:, 0].size:
            frames = np.pad(frames, [(0, 0), (0, missing), (0, 0), (0, 0)], constant_values=fill_value(self.dtype))
        return frames.reshape(self.shape)


@dataclass(frozen=True)
class _HaloLoaders:
    """Makes the `_PaddedLoader` for any position in the dask array."""

    reader: Reader
    dims: tuple[str, ...]
    runs: Mapping[str, Mapping[int, list[slice]]]  # for each dimension, by where a block starts along it

    def __call__(self, slices: tuple[slice, ...]) -> Callable[[], Array]:
        region = dict(zip(self.dims, slices, strict=True))
        stack = [part.start for dim, part in region.items() if dim not in (*SERIES_DIMS, *FRAME_DIMS)]
        (planes,), captures = (
            self.runs[dim][region[dim].start] if dim in self.runs else [region.get(dim, slice(0, 1))]
            for dim in SERIES_DIMS
        )
        length = self.reader.captures(stack)
        loaders = [self.reader.loader(stack, {"z": planes, "capture": run}) for run in captures if run.start < length]
        return _PaddedLoader(loaders, tuple(part.stop - part.start for part in slices), self.reader.dtype)


def _read_by_range(images: xr.Variable, reader: Reader, stacks: Sequence[str], held: Held) -> xr.Variable:
    dims = (*stacks, *(dim for dim in (*SERIES_DIMS, *FRAME_DIMS) if dim in images.dims))
    chunks: dict[str, tuple[int, ...]] = {dim: (1,) * images.sizes[dim] for dim in dims}
    chunks |= {dim: images.chunksizes[dim] for dim in SERIES_DIMS if dim in dims}
    chunks |= {dim: (images.sizes[dim],) for dim in FRAME_DIMS} | {dim: tuple(map(len, held[dim])) for dim in held}
    runs = {dim: dict(zip(accumulate(chunks[dim], initial=0), map(_runs, held[dim]), strict=False)) for dim in held}
    name = f"read-{tokenize(images.data.name, dims, runs)}"
    array = on_demand_array(name, tuple(chunks.values()), reader.dtype, _HaloLoaders(reader, dims, runs))
    return xr.Variable(dims, array)


def mark_frame_by_frame(result: Labelled, function: Callable[[xr.Variable], xr.Variable], images: xr.Variable) -> None:
    """Say that ``result`` is a function of each frame of stored images, so that its halos can be read by range too."""
    if images.chunks is not None and lineage_of(images).reader:
        set_mark(result.data, "frame_by_frame", (function, images))


def mark_input(result: Labelled, images: Labelled, as_read: Labelled) -> None:
    """Say that the tasks of ``result`` read ``images`` in a way of their own, which `input_of` then shares."""
    if result.chunks is not None and images.chunks is not None:
        set_mark(result.data, "input", (images.data.name, images.dims, as_read))


def input_of(result: Labelled, images: xr.DataArray) -> Labelled:
    """The images, as the tasks of ``result`` have read them if those are its input."""
    marked = result.chunks is not None and images.chunks is not None and get_mark(result.data, "input")
    return marked[2] if marked and marked[:2] == (images.data.name, images.dims) else images


def overlapping(array: Labelled, held: Held) -> xr.Variable:
    """The array in blocks that hold these indices, which may overlap.

    Where images come straight from storage, each block reads its own range, so that one task goes from reading to
    writing. Otherwise neighbouring blocks share the input's.
    """
    variable = array.variable if isinstance(array, xr.DataArray) else array
    held = {dim: parts for dim, parts in held.items() if dim in variable.dims}
    if variable.chunks is not None and (derived := get_mark(variable.data, "frame_by_frame")):
        function: Callable[[xr.Variable], xr.Variable] = derived[0]
        if derived[1].dims == variable.dims:
            return function(overlapping(derived[1], held))
    if variable.chunks is not None and is_image(variable.dims) and (lineage := lineage_of(variable)).reader:
        return _read_by_range(variable, lineage.reader, list(map(str, lineage.ids.dims)), held)
    for dim, parts in held.items():
        if len(parts) > 1 or len(parts[0]) != variable.sizes[dim]:
            variable = variable.isel({dim: np.concatenate(parts)})
        if len(parts) > 1 or variable.chunks is not None:
            variable = variable.chunk({dim: tuple(map(len, parts))})
    return variable


def _view(block: Array, block_id: tuple[int, ...], inside: Mapping[int, Sequence[slice]]) -> Array:
    return block[tuple(inside[axis][at] if axis in inside else slice(None) for axis, at in enumerate(block_id))]


def without_overlap(array: Labelled, held: Held, wanted: Held) -> Labelled:
    """Of each block that `overlapping` made, a view of the run of indices that is wanted."""
    if array.chunks is None:
        return array
    inside = {
        array.dims.index(dim): [
            slice(int(own[0] - part[0]), int(own[-1] + 1 - part[0]))
            for part, own in zip(held[dim], wanted[dim], strict=True)
        ]
        for dim in held
    }
    chunks = [tuple(map(len, wanted[str(dim)])) if dim in held else array.chunksizes[dim] for dim in array.dims]
    return xr.Variable(array.dims, array.data.map_blocks(_view, inside=inside, chunks=chunks, meta=array.data))


def indices_of(dim: str, parts: Sequence[Array]) -> Operand:
    """An operand that tells each block which indices it has along a dimension."""
    indices = xr.Variable(dim, np.concatenate(parts))
    return Operand(indices.chunk({dim: tuple(map(len, parts))}) if len(parts) > 1 else indices, [dim])

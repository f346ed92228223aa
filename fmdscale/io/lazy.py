"""A source's images as a dask array whose tasks are made on demand, so that opening costs nothing per block."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import on_demand_array
from fmdscale.grids import fill_value as fill_value
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, Reader, attach, hex_digest
from fmdscale.lineage import Loader as Loader
from fmdscale.lineage import Region as Region


def absent(shape: tuple[int, ...], dtype: Any) -> Array:
    """A block of fill values for frames that were never captured. It takes no memory, and operations skip it."""
    return np.broadcast_to(np.array(fill_value(dtype), dtype), shape)


def is_absent(block: Array) -> bool:
    """Whether `absent` made this block of floats. It looks at no more than one pixel."""
    return block.size > 0 and not any(block.strides) and block.dtype.kind == "f" and bool(np.isnan(block.flat[0]))


def masked_dtype(dtype: Any) -> np.dtype[Any]:
    """The smallest float type that holds every value of this type."""
    return np.promote_types(dtype, np.float32)


def _padded(load: Loader, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Load a block, and pad it with fill values where the stack ends before the block does."""
    frames = load()
    if frames.size == math.prod(shape):
        return np.asarray(frames, dtype).reshape(shape)
    block = np.full(shape, fill_value(dtype), dtype)
    block[..., : frames.shape[-3], :, :] = frames
    return block


def _block_loader(reader: Reader, dims: tuple[str, ...], stack_dims: Any, slices: tuple[slice, ...]) -> Loader:
    region = dict(zip(dims, slices, strict=True))
    shape = tuple(part.stop - part.start for part in slices)
    stack = reader.opened_position([region[dim].start for dim in stack_dims])
    span = region.get("capture", slice(0, 1))
    if (stop := min(span.stop, int(reader.lengths[stack]))) <= span.start:
        return partial(absent, shape, reader.dtype)
    if "capture" in region:
        region["capture"] = slice(span.start, stop)
    return partial(_padded, reader.describe(stack, region), shape, reader.dtype)


def lazy_images(
    sizes: Mapping[str, int],
    block: Mapping[str, int],
    dtype: Any,
    lineage: Lineage,
    describe: Callable[[tuple[int, ...], Region], Loader],
) -> xr.Variable:
    """A source's images. ``describe(stack, region)`` gives a loader for any range of the frames that a stack has."""
    assert lineage.captures is not None
    positions = {str(dim): np.arange(size) for dim, size in lineage.ids.sizes.items()}
    planes, frame = sizes.get("z", 1), (sizes["y"], sizes["x"])
    reader = Reader(describe, lineage.ids.data, lineage.captures.data, planes, frame, np.dtype(dtype), positions)
    return read_lazily(sizes, block, replace(lineage, source=reader))


def cut_around(sizes: tuple[int, ...], wanted: Any) -> tuple[int, ...]:
    """Split blocks at the ends of each run of wanted positions, if that at least halves what must be read."""
    edges, positions = np.cumsum([0, *sizes]), np.unique(wanted)
    touched = np.diff(edges)[np.unique(np.searchsorted(edges, positions, "right") - 1)].sum()
    if 2 * len(positions) > touched:
        return sizes
    return tuple(np.diff(np.union1d(edges, np.setxor1d(positions, positions + 1))).tolist())


def read_lazily(sizes: Mapping[str, int], block: Mapping[str, Any], lineage: Lineage) -> xr.Variable:
    """The images that a lineage's reader gives, in blocks of this shape, or of these sizes along a dimension."""
    dims, reader = tuple(sizes), lineage.reader
    assert reader is not None
    chunks = da.core.normalize_chunks(tuple(block[dim] for dim in dims), tuple(sizes.values()))
    # The ids are in the name, or a cluster would serve stale blocks of a store that was rewritten.
    name = f"read-{hex_digest([tokenize(lineage.ids.data), sizes, block, reader.dtype.str, lineage.origin])}"
    loader_of = partial(_block_loader, reader, dims, lineage.ids.dims)
    images = xr.Variable(dims, on_demand_array(name, chunks, reader.dtype, loader_of, reads_parts=True))
    attach(images, lineage)
    return images

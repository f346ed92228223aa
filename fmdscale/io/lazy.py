"""Dask arrays whose blocks are made on demand, with a graph that costs nothing to build."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import on_demand_array
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, Reader, attach, hex_digest
from fmdscale.lineage import Loader as Loader
from fmdscale.lineage import Region as Region


def absent(shape: tuple[int, ...], dtype: Any) -> Array:
    """Frames that were never captured. They take no memory, and operations pass over them."""
    return np.broadcast_to(np.array(fill_value(dtype), dtype), shape)


def is_absent(block: Array) -> bool:
    return block.size > 0 and not any(block.strides) and block.dtype.kind == "f" and bool(np.isnan(block.flat[0]))


def fill_value(dtype: Any) -> Any:
    return {"f": np.nan, "O": "", "U": "", "T": "", "M": "NaT", "m": "NaT"}.get(np.dtype(dtype).kind, 0)


def masked_dtype(dtype: Any) -> np.dtype[Any]:
    """The smallest float that holds every value."""
    return np.promote_types(dtype, np.float32)


class _Block:
    """One block's instructions. A class, since dask would look inside a tuple for tasks."""

    def __init__(self, loader: Loader | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.loader, self.shape, self.dtype = loader, shape, dtype

    def __call__(self) -> Array:
        if self.loader is None:
            return absent(self.shape, self.dtype)
        frames = self.loader()
        if frames.size == np.prod(self.shape):
            return np.asarray(frames, self.dtype).reshape(self.shape)
        block = np.full(self.shape, fill_value(self.dtype), self.dtype)
        block[..., : frames.shape[-3], :, :] = frames
        return block


class _Blocks:
    """Gives the loader of the block at any slices."""

    def __init__(self, dtype: np.dtype[Any], lineage: Lineage, dims: tuple[str, ...], describe: Any) -> None:
        self.dtype, self.dims, self.describe = dtype, dims, describe
        assert lineage.captures is not None
        self.stack_dims, self.captures = lineage.captures.dims, lineage.captures.values

    def __call__(self, slices: tuple[slice, ...]) -> _Block:
        region = dict(zip(self.dims, slices, strict=True))
        shape = tuple(part.stop - part.start for part in region.values())
        stack = tuple(region[str(dim)].start for dim in self.stack_dims)
        span = region.get("capture", slice(0, 1))
        stop = min(span.stop, int(self.captures[stack]))
        if stop <= span.start:
            return _Block(None, shape, self.dtype)
        if "capture" in region:
            region["capture"] = slice(span.start, stop)
        return _Block(self.describe(stack, region), shape, self.dtype)


def lazy_images(
    sizes: Mapping[str, int],
    block: Mapping[str, int],
    dtype: Any,
    lineage: Lineage,
    describe: Callable[[tuple[int, ...], Region], Loader],
) -> xr.Variable:
    """``describe(stack, region)`` gives a loader for any range of the frames that a stack has."""
    dims, dtype = tuple(sizes), np.dtype(dtype)
    chunks = da.core.normalize_chunks(tuple(block[dim] for dim in dims), tuple(sizes.values()))
    # The ids are in the name, or a cluster would serve stale blocks of a store that was rewritten.
    name = f"read-{hex_digest([tokenize(lineage.ids.values), sizes, block, dtype.str, lineage.origin])}"
    images = xr.Variable(dims, on_demand_array(name, chunks, dtype, _Blocks(dtype, lineage, dims, describe)))
    assert lineage.captures is not None
    positions = {str(dim): np.arange(size) for dim, size in lineage.captures.sizes.items()}
    reader = Reader(describe, lineage.captures.data, sizes.get("z", 1), (sizes["y"], sizes["x"]), dtype, positions)
    attach(images, replace(lineage, reader=reader))
    return images

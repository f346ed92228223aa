"""Mapping a kernel over the frames or stacks of an array, at once or as a dask graph. Every operation uses this."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import on_demand_array
from fmdscale.cluster.placement import mark_for_gpu, on_gpu_worker
from fmdscale.cluster.schedulers import own_cores
from fmdscale.grids import is_sparse
from fmdscale.io.lazy import absent, is_absent
from fmdscale.kernels.threads import parallel_map
from fmdscale.kernels.types import Array
from fmdscale.lineage import Labelled
from fmdscale.schema import block_shape, is_image

_VALUES_PER_THREAD = 2**16


class Operand(NamedTuple):
    """One input of a kernel: an array, and those of its dimensions that the kernel takes whole."""

    array: Labelled
    core: Sequence[str] = ()  # the dimensions that the kernel sees; it is mapped over the others


@dataclass(frozen=True)
class _BlockFunction:
    """The task for one block: it calls the kernel on each frame or stack in the block, on the thread pool."""

    kernel: Callable[..., Any]
    expansions: tuple[tuple[Any, ...], ...]  # the indices that give each operand every mapped dimension
    mapped: int
    shape: Callable[..., tuple[int, ...]] | tuple[int, ...]
    dtype: np.dtype[Any]
    batch: Callable[[], int] | None
    in_place: bool
    gpu: bool

    def __call__(self, *blocks: Any) -> Array:
        arrays = [_unwrap(block)[index] for block, index in zip(blocks, self.expansions, strict=True)]
        grid = np.broadcast_shapes(*(array.shape[: self.mapped] for array in arrays))
        shape = grid + (self.shape(*arrays) if callable(self.shape) else self.shape)
        if is_absent(arrays[0]) and self.dtype.kind == "f":
            return absent(shape, self.dtype)
        return on_gpu_worker(self.run, shape, *arrays) if self.gpu else self.run(shape, *arrays)

    def run(self, shape: tuple[int, ...], *arrays: Array) -> Array:
        grid, out = shape[: self.mapped], np.empty(shape, self.dtype)
        inputs = [
            np.broadcast_to(array, grid + array.shape[self.mapped :]) if array.shape[: self.mapped] != grid else array
            for array in arrays
        ]
        places = list(np.ndindex(grid))

        def run_some(some: Sequence[tuple[int, ...]]) -> None:
            if self.batch:
                self.kernel(
                    *([array[place] for place in some] for array in inputs),
                    out=[out[place] for place in some],
                )
                return
            for place in some:
                if self.in_place:
                    self.kernel(*(array[place] for array in inputs), out=out[place])
                else:
                    out[place] = self.kernel(*(array[place] for array in inputs))

        values = max(math.prod(arrays[0].shape[self.mapped :]), 1)
        step = self.batch() if self.batch else max(_VALUES_PER_THREAD // values, 1)
        parallel_map(run_some, [places[start : start + step] for start in range(0, len(places), step)], own_cores())
        return out


def _unwrap(block: Any) -> Array:
    """Dask wraps a block in one list for each dimension that the result lacks."""
    while isinstance(block, list):
        (block,) = block
    return np.asarray(block)


def _part_of_table(table: Any, slices: tuple[slice, ...]) -> Callable[[], Array]:
    return partial(np.asarray, np.asarray(table[slices]))


def _lazy_inputs(
    variables: Sequence[xr.Variable], cores: Sequence[Sequence[str]], along: Sequence[str]
) -> list[xr.Variable]:
    """Chunk the operands so that they line up: whole along their core dimensions, and like the first along the rest."""
    lead = variables[0]
    if is_image(lead.dims) and (lead.chunks is None or any(len(lead.chunksizes[dim]) > 1 for dim in "yx")):
        chunks: dict[Any, Any] = block_shape(lead.sizes)
    else:
        chunks = dict(lead.chunksizes)
    chunked = []
    for variable, core in zip(variables, cores, strict=True):
        wanted = {dim: -1 if dim in core and dim not in along else chunks.get(dim, -1) for dim in variable.dims}
        wanted |= {dim: variable.chunksizes.get(dim, -1) for dim in along if dim in variable.dims}
        sizes = da.core.normalize_chunks(tuple(wanted.values()), variable.shape)
        if is_sparse(variable):  # `chunk` would make a task for every cell of the grid
            name, loader_of = f"table-{tokenize(variable.data, sizes)}", partial(_part_of_table, variable.data)
            variable = xr.Variable(variable.dims, on_demand_array(name, sizes, variable.dtype, loader_of))
        chunked.append(variable if variable.chunks == sizes else variable.chunk(wanted))
    return chunked


def map_frames(
    name: str,
    kernel: Callable[..., Any],
    operands: Sequence[Operand],
    out: Mapping[str, Any],
    dtype: Any,
    *,
    key: Any = None,
    along: Sequence[str] = (),
    shape: Callable[..., tuple[int, ...]] | None = None,
    batch: Callable[[], int] | None = None,
    in_place: bool = False,
    gpu: bool = False,
) -> xr.Variable:
    """Call ``kernel`` on the operands' core dimensions, and loop over the first operand's other dimensions.

    It is like `xarray.apply_ufunc` with ``vectorize=True``. The result is lazy if any operand is.

    Args:
        name, key: Together with the operands, they must identify the result.
        out: The sizes of the dimensions that the kernel returns.
        along: Core dimensions that are seen one block at a time. ``out`` then gives their new chunks.
        shape: With ``along``, the shape that the kernel returns for these operand blocks.
        batch: Call the kernel on lists, and with a list ``out`` to write to. Each task asks it how long they may be.
        in_place: Give the kernel ``out`` to write to, which spares a copy of a large block.
    """
    cores = [tuple(operand.core) for operand in operands]
    variables = [array.variable if isinstance(array, xr.DataArray) else array for array, _ in operands]
    mapped = [str(dim) for dim in variables[0].dims if dim not in cores[0]]
    orders = [
        (*(dim for dim in mapped if dim in variable.dims), *core)
        for variable, core in zip(variables, cores, strict=True)
    ]
    variables = [
        variable if variable.dims == order else variable.transpose(*order)
        for variable, order in zip(variables, orders, strict=True)
    ]
    expansions = tuple((*(slice(None) if dim in order else None for dim in mapped), ...) for order in orders)
    out_shape = shape or tuple(out.values())
    function = _BlockFunction(kernel, expansions, len(mapped), out_shape, np.dtype(dtype), batch, in_place, gpu)
    dims = (*mapped, *out)
    if all(variable.chunks is None for variable in variables):
        result = function(*(variable.values for variable in variables))
        return xr.Variable(dims, result.copy() if is_absent(result) else result)

    variables = _lazy_inputs(variables, cores, along)
    arguments: list[Any] = []
    for i, variable in enumerate(variables):
        # Core dimensions are private to their operand, so that their sizes may differ.
        arguments += [
            variable.data,
            tuple(dim if dim in mapped or dim in along else f"{dim}/{i}" for dim in variable.dims),
        ]
    array = da.blockwise(
        function,
        dims,
        *arguments,
        name=f"{name}-{tokenize(key, dims, [variable.data.name for variable in variables])}",
        new_axes={dim: size for dim, size in out.items() if dim not in along},
        adjust_chunks={dim: out[dim] for dim in along},
        align_arrays=False,
        meta=np.empty((0,) * len(dims), dtype),
    )
    if gpu:
        mark_for_gpu(array)
    return xr.Variable(dims, array)


def blocks_along(array: Labelled, dim: str) -> tuple[int, ...]:
    return tuple(array.chunks[array.dims.index(dim)]) if array.chunks is not None else (array.sizes[dim],)

"""Computing small results for every stack of an archive: in bounded batches, and without the absent stacks."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, product
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.io.archive.manifest import StackNames
from fmdscale.io.lazy import fill_value
from fmdscale.kernels.types import Array
from fmdscale.progress import Progress
from fmdscale.schema import SERIES_DIMS


def _gather(*blocks: Array) -> tuple[Array, ...]:
    return blocks


def collect(
    results: xr.Dataset,
    wanted: xr.DataArray,
    what: str,
    each: Callable[[tuple[int, ...], dict[str, Array]], None] | None = None,
) -> tuple[xr.Dataset, dict[str, str]]:
    """The results, NaN where a stack is not ``wanted`` or failed, and the cause of each failure by stack.

    Args:
        wanted: True for the stacks to compute; its dimensions are those that tell them apart.
        each: Told of each stack as it finishes, with the variables as far as they are filled.
    """
    dims = tuple(map(str, wanted.dims))
    lazy = {
        str(name): array.variable.chunk(dict.fromkeys(set(dims) & set(array.dims), 1))
        for name, array in results.data_vars.items()
    }
    values = {name: np.full(array.shape, fill_value(array.dtype), array.dtype) for name, array in lazy.items()}
    edges = {name: [np.cumsum([0, *sizes]).tolist() for sizes in array.chunks or ()] for name, array in lazy.items()}
    name_of, failed = StackNames(wanted, dims), {}
    progress = Progress(what, int(wanted.sum()))
    arrived: dict[tuple[int, ...], list[Any]] = defaultdict(list)

    def calls(stack: tuple[int, ...]) -> list[Call]:
        """One for each of its blocks of frames, so that a long movie spreads over the workers."""
        place, cells = dict(zip(dims, stack, strict=True)), defaultdict(list)
        for name, array in lazy.items():
            along = (
                [place[dim]] if dim in place else range(len(cuts) - 1)
                for dim, cuts in zip(array.dims, edges[name], strict=True)
            )
            for index in product(*along):
                at = dict(zip(array.dims, index, strict=True))
                cells[tuple(at.get(dim, 0) for dim in SERIES_DIMS)].append((name, index))
        return [
            Call(_gather, [(lazy[name].data.name, *index) for name, index in parts], (stack, parts, len(cells)))
            for parts in cells.values()
        ]

    def done(call: Call, result: Any) -> None:
        stack, parts, count = call.tag
        arrived[stack].append(result if isinstance(result, Failure) else list(zip(parts, result, strict=True)))
        if len(arrived[stack]) < count:
            return
        progress.advance()
        cells = arrived.pop(stack)
        if failure := next((cell for cell in cells if isinstance(cell, Failure)), None):
            failed[name_of(stack)] = str(failure)
            return
        for (name, index), block in chain.from_iterable(cells):
            region: Any = (*(slice(cuts[i], cuts[i + 1]) for cuts, i in zip(edges[name], index, strict=True)), ...)
            values[name][region] = block
        if each:
            each(stack, values)

    run_calls(
        [array.data for array in lazy.values()],
        map(calls, map(tuple, np.argwhere(wanted.values).tolist())),
        done,
    )
    return results.copy(data=values), failed

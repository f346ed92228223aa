"""Identity from the computation: which stacks an array holds, and what made them.

A lineage rides on the dask layer that one of our operations made. Any other operation makes a new
layer and so drops it, where coordinates or attrs would outlive their meaning.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import get_mark, set_mark
from fmdscale.schema import stack_dims

Step = dict[str, Any]
Labelled = xr.DataArray | xr.Variable
Region = dict[str, slice]
Loader = Callable[[], np.ndarray[Any, Any]]  # small and picklable; gives frames as (z, capture, y, x)


def _load_as(load: Loader, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    return np.asarray(load(), dtype).reshape(shape)


@dataclass(frozen=True)
class Reader:
    """Reads any range of an opened stack's frames straight from its shards or files.

    It is large, so keep it on the client or in a graph's layer, and send a task only its loaders.

    Example:
        >>> load = lineage_of(raw).reader.loader((0, 0, 3), {"capture": slice(48, 144)})
        >>> frames = load()  # (z, capture, y, x), fewer where the stack ends before capture 144
    """

    describe: Callable[[tuple[int, ...], Region], Loader]
    lengths: Any  # the captures of each stack, as opened
    planes: int
    frame: tuple[int, int]
    dtype: np.dtype[Any]
    positions: dict[str, Any]  # for each stack dimension as opened, the position or positions that are selected

    def opened_position(self, stack: Sequence[int]) -> tuple[int, ...]:
        """Where a stack of the present selection lay when the source was opened."""
        remaining = iter(stack)
        return tuple(int(at[next(remaining)] if np.ndim(at) else at) for at in self.positions.values())

    def captures(self, stack: Sequence[int]) -> int:
        """The stack's true length: 0 if it is absent."""
        return int(self.lengths[self.opened_position(stack)])

    def loader(self, stack: Sequence[int], region: Mapping[str, slice]) -> Loader:
        """A function that reads these captures and planes of one stack, cut off at the stack's ends.

        Args:
            stack: Its position along ``lineage.ids.dims``.
            region: A slice with step 1 for ``capture``, ``z``, both or neither. A negative start counts as 0.
        """
        spans = {}
        for dim, size in (("z", self.planes), ("capture", self.captures(stack))):
            span = region.get(dim, slice(None))
            start = min(max(span.start or 0, 0), size)
            spans[dim] = slice(start, size if span.stop is None else min(max(span.stop, start), size))
        shape = (*(span.stop - span.start for span in spans.values()), *self.frame)
        if 0 in shape:
            return partial(np.empty, shape, self.dtype)
        return partial(_load_as, self.describe(self.opened_position(stack), spans), shape, self.dtype)

    def isel(self, positions: Mapping[str, Any]) -> "Reader":
        picked = {dim: at[positions[dim]] if dim in positions else at for dim, at in self.positions.items()}
        return replace(self, positions=picked)


@dataclass(frozen=True)
class Lineage:
    ids: xr.Variable  # uint64, one per stack
    captures: xr.Variable | None  # how many each stack has, 0 if it is absent; None if unknown
    origin: str  # the archive, files or foreign array that the steps start from
    steps: tuple[Step, ...] = ()
    group: str = "main"
    reader: Reader | None = None  # only for whole stacks as they were opened

    @property
    def is_tracked(self) -> bool:
        """Whether only fmdscale's operations lead here from a source, so each stack's id and length are known."""
        return self.captures is not None

    def then(self, step: Step, dims: Sequence[str], others: Sequence["Lineage"] = ()) -> "Lineage":
        """The lineage of a result that has these stack dimensions."""
        ids = mix(self.ids, digest(step))
        for other in others:
            ids = mix(ids, other.ids)
        pooled = [dim for dim in ids.dims if dim not in dims]
        captures = self.captures
        if pooled:
            # Absent stacks count for nothing, so a pool keeps its id when the grid grows around it.
            ids = mix((ids if captures is None else ids * (captures > 0)).sum(pooled), 0)
            captures = None if captures is None else captures.max(pooled)
        if others:
            inputs = [{"origin": other.origin, "steps": other.steps} for other in others]
            step = step | {"with": list({digest(entry): entry for entry in inputs}.values())}
        return replace(self, ids=ids, captures=captures, steps=(*self.steps, step), reader=None)


def digest(value: Any) -> int:
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def hex_digest(value: Any) -> str:
    return f"{digest(value):016x}"


def mix(ids: Any, salt: Any) -> Any:
    """Combine uint64 arrays into ones that depend on every bit of both (SplitMix64's finaliser)."""
    with np.errstate(over="ignore"):
        mixed = ids * np.uint64(0x9E3779B97F4A7C15) + (np.uint64(salt) if isinstance(salt, int) else salt)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return mixed ^ (mixed >> np.uint64(31))


def attach(array: Labelled, lineage: Lineage) -> None:
    if array.chunks is not None:
        set_mark(array.data, "lineage", (array.dims, lineage))


def lineage_of(array: Labelled) -> Lineage:
    """Ours if one of our operations made the array; else one that rests on its dask token."""
    if array.chunks is not None:
        dims, lineage = get_mark(array.data, "lineage") or (None, None)
        if dims == array.dims and isinstance(lineage, Lineage):
            return lineage
    token = tokenize(array.data, array.dims)
    dims = stack_dims(array.dims)
    shape = [array.sizes[dim] for dim in dims]
    positions = xr.Variable(dims, np.arange(np.prod(shape, dtype=int), dtype=np.uint64).reshape(shape))
    return Lineage(mix(positions, digest(token)), None, f"array:{token}")


def take(array: xr.DataArray, positions: Mapping[str, Any]) -> xr.DataArray:
    """``isel`` that keeps the lineage."""
    positions = {dim: at for dim, at in positions.items() if dim in array.dims}
    taken = array.isel(positions)
    if array.chunks is None or taken.data.name == array.data.name:
        return taken
    lineage = lineage_of(array)
    ids = lineage.ids.isel(positions, missing_dims="ignore")
    captures = None if lineage.captures is None else lineage.captures.isel(positions, missing_dims="ignore")
    lineage = replace(lineage, ids=ids, captures=captures, reader=lineage.reader and lineage.reader.isel(positions))
    inside = {
        dim: np.arange(array.sizes[dim])[at] for dim, at in positions.items() if dim not in stack_dims(array.dims)
    }
    if inside:
        step = {"operation": "select", **{dim: at.tolist() for dim, at in inside.items()}}
        lineage = lineage.then(step, stack_dims(taken.dims))
        if captures is not None and "capture" in inside:
            picked = xr.Variable("capture", np.atleast_1d(inside["capture"]))
            ends = (captures > picked) * xr.Variable("capture", np.arange(1, picked.size + 1))
            lineage = replace(lineage, captures=ends.max("capture"))
    attach(taken, lineage)
    return taken

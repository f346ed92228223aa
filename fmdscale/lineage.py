"""Lineage: the record of which stacks a lazy array holds, and of the operations that made them.

It gives each stack an id, by which a later run knows a result that it can keep. It is recorded on the dask layer that
one of our operations made, and passes through selections of whole stacks, transposing and rechunking. Any other
operation drops it. Coordinates or attrs could not serve, since they survive operations that change the pixels.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import get_mark, rearrangement, set_mark
from fmdscale.grids import Array, cells_of, on_grid, project, rows_of, unique_cells
from fmdscale.schema import stack_dims

Step = dict[str, Any]
Labelled = xr.DataArray | xr.Variable
Region = dict[str, slice]
Loader = Callable[[], Array]  # small and picklable; gives frames as (z, capture, y, x)


def _load_as(load: Loader, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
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
    ids: Any  # of each stack, as opened
    lengths: Any  # its captures
    planes: int
    frame: tuple[int, int]
    dtype: np.dtype[Any]
    positions: dict[str, Any]  # for each stack dimension as opened, the position or positions that are selected

    def opened_position(self, stack: Sequence[int]) -> tuple[int, ...]:
        """Where a stack of the present selection lay when the source was opened."""
        remaining = iter(stack)
        return tuple(int(at[next(remaining)] if at.ndim else at) for at in self.positions.values())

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

    def identities(self, stacks: Array) -> Array:
        """Each of these stacks' id, length and revision, as ``(stack, 3)``. An archive gives its permanent ids."""
        columns, zeros = iter(stacks.T), np.zeros(len(stacks), int)
        at = tuple(own[next(columns)] if np.ndim(own) else own + zeros for own in self.positions.values())
        ids, lengths = (np.asarray(table[at], np.uint64).reshape(-1) for table in (self.ids, self.lengths))
        revisions = np.zeros_like(ids)
        if permanent_ids := getattr(self.describe, "permanent_ids", None):
            ids, revisions = permanent_ids(np.array(at, int).reshape(len(at), len(stacks)).T)
        return np.stack([ids, lengths, revisions], axis=1)

    def includes(self, stack: Sequence[int], earlier_id: int, earlier_length: int) -> bool:
        """Whether the stack still has every frame that it had with that id: it is the same, or has gained files."""
        position = self.opened_position(stack)
        if earlier_id == int(self.ids[position]):
            return True
        id_when_shorter = getattr(self.describe, "id_when_shorter", None)
        if id_when_shorter is None or not 0 < earlier_length < self.captures(stack):
            return False
        return earlier_id in (own := id_when_shorter(position, earlier_length), masked_ids(np.uint64(own)))

    def first_files(self) -> list[tuple[Any, str]]:
        """The sample and the first file of every field of view of the source, also those outside the selection."""
        return list(getattr(self.describe, "first_files", list)())

    def isel(self, positions: Mapping[str, Any]) -> "Reader":
        picked = {dim: at[positions[dim]] if dim in positions else at for dim, at in self.positions.items()}
        return replace(self, positions=picked)


@dataclass(frozen=True)
class Lineage:
    """The id and length of each of an array's stacks, and the steps that lead to it from a source.

    Equal ids mean equal pixels, as long as the ``foreign`` arrays stay the same.
    """

    ids: xr.Variable  # uint64, one per stack
    captures: xr.Variable | None  # how many each stack has, 0 if it is absent; None if unknown
    origin: str  # the archive, files or foreign array that the steps start from
    steps: tuple[Step, ...] = ()
    group: str = "main"
    source: Reader | None = None  # of the opened stacks, as long as each stack here comes from one of them
    foreign: tuple[Any, ...] = ()  # the dask arrays among its inputs that are known only by their token

    @property
    def is_tracked(self) -> bool:
        """Whether only fmdscale's operations lead here from a source, so each stack's id and length are known."""
        return self.captures is not None

    @property
    def reader(self) -> Reader | None:
        """The source's reader if the array is whole stacks as they were opened, and else None."""
        return None if self.steps else self.source

    @cached_property
    def cells(self) -> Array:
        """The position along ``ids.dims`` of each stack that may hold frames."""
        if self.captures is None:
            return np.argwhere(np.ones(self.ids.shape, bool))
        return cells_of(self.captures, self.ids.dims)

    def ids_at(self, dims: Sequence[Any], cells: Array) -> Array:
        """One id for each cell. Where a cell covers several stacks, it is the sum of their ids."""
        ids = rows_of(self.ids, dims, cells)
        return np.asarray(ids.sum(axis=tuple(range(1, ids.ndim))), np.uint64)

    def then(self, step: Step, dims: Sequence[str], others: Sequence["Lineage"] = ()) -> "Lineage":
        """The lineage of an operation's result, which has these stack dimensions and these further inputs."""
        own, cells, captures, source = self.ids.dims, self.cells, self.captures, self.source
        ids = mix(self.ids_at(own, cells), digest(step))
        for other in others:
            ids = mix(ids, other.ids_at(own, cells))
        sizes = {dim: size for dim, size in self.ids.sizes.items() if dim in dims}
        if len(sizes) < len(own):
            # Absent stacks count for nothing, so a pool keeps its id when the grid grows around it.
            (cells, pools), source = unique_cells(project(cells, own, list(sizes))), None
            np.add.at(sums := np.zeros(len(cells), np.uint64), pools, ids)
            ids = mix(sums, 0)
            if captures is not None:
                np.maximum.at(longest := np.zeros(len(cells), np.int64), pools, rows_of(captures, own, self.cells))
                captures = on_grid(sizes, list(sizes), cells, longest)
        if others:
            inputs = [{"origin": other.origin, "steps": other.steps} for other in others]
            step = step | {"with": list({digest(entry): entry for entry in inputs}.values())}
        foreign = {array.name: array for lineage in (self, *others) for array in lineage.foreign}
        table = on_grid(sizes, list(sizes), cells, ids)
        return Lineage(table, captures, self.origin, (*self.steps, step), self.group, source, (*foreign.values(),))

    def isel(self, positions: Mapping[str, Any]) -> "Lineage":
        """The lineage of a selection of whole stacks."""
        return replace(
            self,
            ids=self.ids.isel(positions, missing_dims="ignore"),
            captures=None if self.captures is None else self.captures.isel(positions, missing_dims="ignore"),
            source=self.source and self.source.isel(positions),
        )


def digest(value: Any) -> int:
    """A 64-bit hash of any value that JSON can hold. It is the same on every machine."""
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def hex_digest(value: Any) -> str:
    """`digest` as 16 hexadecimal digits."""
    return f"{digest(value):016x}"


def mix(ids: Any, salt: Any) -> Any:
    """Combine uint64 arrays into ones that depend on every bit of both (SplitMix64's finaliser)."""
    with np.errstate(over="ignore"):
        mixed = ids * np.uint64(0x9E3779B97F4A7C15) + (np.uint64(salt) if isinstance(salt, int) else salt)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return mixed ^ (mixed >> np.uint64(31))


def masked_ids(ids: Any) -> Any:
    """The ids of integer stacks after masking has converted them to floats."""
    return mix(ids, 1)


def attach(array: Labelled, lineage: Lineage) -> None:
    """Record the lineage on a lazy array, where `lineage_of` finds it."""
    if array.chunks is not None:
        set_mark(array.data, "lineage", (array.dims, lineage, array.data.chunks))


def _inherited(array: Labelled) -> Lineage | None:
    """The lineage of an array that is a selection, transposition or rechunking of one that has a lineage."""

    def chunks_unless_cropped(mark: Any) -> Any:
        sizes = {dim: sum(own) for dim, own in zip(mark[0], mark[2], strict=True) if dim not in stack_dims(mark[0])}
        return mark[2] if sizes.items() <= dict(array.sizes).items() else None

    if (found := rearrangement(array.data, "lineage", chunks_unless_cropped)) is None:
        return None
    (dims, lineage, chunks), order, picks = found
    inside = [axis for axis, dim in enumerate(dims) if dim not in stack_dims(dims)]
    is_whole = all(np.array_equal(picks[axis], np.arange(sum(chunks[axis]))) for axis in inside)
    if not is_whole or tuple(dims[axis] for axis in order) != array.dims:
        return None
    selected: Lineage = lineage.isel({dim: picks[axis] for axis, dim in enumerate(dims) if axis not in inside})
    attach(array, selected)
    return selected


def lineage_of(array: Labelled) -> Lineage:
    """An array's lineage: the recorded one if our operations made it, and else one from its dask token."""
    if array.chunks is not None:
        dims, lineage, _ = get_mark(array.data, "lineage") or (array.dims, _inherited(array), None)
        if dims == array.dims and isinstance(lineage, Lineage):
            return lineage
    token = tokenize(array.data, array.dims)
    dims = stack_dims(array.dims)
    shape = [array.sizes[dim] for dim in dims]
    positions = np.arange(np.prod(shape, dtype=int), dtype=np.uint64).reshape(shape)
    foreign = () if array.chunks is None else (array.data,)
    return Lineage(xr.Variable(dims, mix(positions, digest(token))), None, f"array:{token}", foreign=foreign)


def take(array: xr.DataArray, positions: Mapping[str, Any]) -> xr.DataArray:
    """``isel`` that keeps the lineage also when it picks captures or planes."""
    positions = {dim: at for dim, at in positions.items() if dim in array.dims}
    taken = array.isel(positions)
    if array.chunks is None or taken.data.name == array.data.name:
        return taken
    lineage = lineage_of(array).isel(positions)
    captures = lineage.captures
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

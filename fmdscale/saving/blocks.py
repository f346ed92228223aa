"""A result cut into stacks, and stacks into blocks: what the engine computes, and what every sink stores."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError
from fmdscale.grids import Array, blank, cells_of, common_part, on_grid, rows_of
from fmdscale.kernels.averaging import is_present, stack_length
from fmdscale.kernels.rounding import count_clipped, refuse_all_zero, round_frame
from fmdscale.kernels.threads import parallel_map
from fmdscale.lineage import Lineage, lineage_of, mix
from fmdscale.saving.guards import crc32, foreign_fingerprint
from fmdscale.schema import FOV_DIMS, FRAME_DIMS, SERIES_DIMS, block_shape, stack_dims, stack_namer, stored_order

# A block's small results, fit for JSON. A sink keeps them with the pixels, so a resumed job need not compute them.
#   captures: how many it holds, without the NaN frames that pad a short stack
#   clipped: for each of those, the pixels that rounding clipped
#   tables: by name, the dims, dtype and values of its part of each lazy table, such as the noise model
Metadata = dict[str, Any]
Computed = tuple[Array, Metadata]  # frames as (z, capture, y, x)


def checksum(frames: Array, start: Sequence[int] = (0, 0)) -> int:
    """A checksum of a block's pixels and of their place in the stack. All-NaN frames are left out of it."""
    places = [place for place in np.ndindex(frames.shape[:2]) if is_present(frames[place])]
    native = frames.dtype.newbyteorder("=")
    sums = [crc32(np.asarray(frames[place], native)) for place in places]
    numbers = [(z + start[0]) << 32 | (capture + start[1]) for z, capture in places]
    return int(mix(np.array(sums, np.uint64), np.array(numbers, np.uint64)).sum())


def encode_table(dims: Sequence[Any], values: Array) -> dict[str, Any]:
    """A table's values with their dimensions and type, in the form that a block's metadata keeps."""
    in_json = values.view(np.int64) if values.dtype.kind in "mM" else values
    return {"dims": list(dims), "dtype": values.dtype.str, "values": in_json}


def _rounded(frames: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The frames in an integer type, and how many pixels of each were outside its range."""
    rounded, clipped = np.empty(frames.shape, dtype), np.zeros(frames.shape[:2], np.int64)

    def round_one(place: tuple[int, ...]) -> None:
        rounded[place], clipped[place] = round_frame(frames[place], dtype), count_clipped(frames[place], dtype)

    parallel_map(round_one, list(np.ndindex(clipped.shape)), own_cores())
    refuse_all_zero(frames, rounded)
    return rounded, clipped


def _extract_tables(parts: Mapping[str, tuple[Sequence[str], Any]], *chunks: Any) -> Computed:
    pairs = zip(parts.items(), chunks, strict=True)
    tables = {name: encode_table(dims, np.asarray(chunk)[index]) for (name, (dims, index)), chunk in pairs}
    return np.empty(0), {"captures": 0, "clipped": [], "tables": tables}


def _extract(
    index: Any,
    declared: tuple[str, int, int],
    may_be_padded: bool,
    rounding: tuple[np.dtype[Any], str, Sequence[str]] | None,
    parts: Mapping[str, tuple[Sequence[str], Any]],
    chunk: Any,
    *tables: Any,
) -> Computed:
    """Take one block and its metadata out of the dask chunks that hold it. Drop its padding, and round if asked."""
    frames, metadata = np.asarray(chunk[index]), _extract_tables(parts, *tables)[1]
    if (frames.dtype.name, *frames.shape[2:]) != declared:
        raise InputError(
            f"Its frames are {frames.dtype} {frames.shape[2:]}, but the array declares {declared[0]} {declared[1:]}. "
            "Correct the function that made them."
        )
    if may_be_padded:
        frames = frames[:, : stack_length(np.array([any(map(is_present, z)) for z in frames.swapaxes(0, 1)]))]
    metadata["captures"] = frames.shape[1]
    if rounding:
        dtype, name, dims = rounding
        frames, clipped = _rounded(frames, dtype)
        metadata["clipped"] = clipped.sum(axis=0).tolist()
        lacking = tuple(axis for axis, dim in enumerate(SERIES_DIMS) if dim not in dims)
        metadata["tables"][name] = encode_table(dims, np.asarray(clipped.sum(axis=lacking)))
    return frames, metadata


def _edges(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


class Stacks:
    """The stacks of one image variable, a row for each, and the lazy tables that are computed with their blocks.

    Args:
        labelled: The images; or for tables alone, an array over the stacks, with their labels.
        cells: The position of each stack that is wanted, if there are no images.
        dtype: Round the images to this type.
    """

    def __init__(
        self,
        labelled: xr.DataArray,
        group: str = "main",
        dtype: np.dtype[Any] | None = None,
        cells: Array | None = None,
    ) -> None:
        self.labelled, self.name, self.group, self.has_images = labelled, str(labelled.name), group, cells is None
        self.dims = stack_dims(labelled.dims) if cells is None else tuple(map(str, labelled.dims))
        self.sizes = {str(dim): size for dim, size in labelled.sizes.items()}
        self.dtype, self.is_rounded = np.dtype(labelled.dtype.name) if dtype is None else dtype, dtype is not None
        self.name_of = stack_namer(labelled, self.dims)
        self.cells = self._present_cells() if cells is None else cells
        self.block = block_shape(self.sizes) if cells is None else {}
        self.tables: dict[str, xr.Variable] = {}
        self.results: dict[str, tuple[list[str], Array]] = {}  # each table's dimensions inside a stack, and its rows
        self._fingerprints: dict[str, int] = {}
        self.failed = np.zeros(len(self.cells), bool)
        self.found = np.zeros(len(self.cells), np.int64)  # each stack's length, as far as its finished blocks show it
        self.frames = np.zeros(len(self.cells), np.int64)  # the number of frames in those blocks
        self.first_frames = np.zeros(len(self.cells), np.uint64)  # a checksum of each, if the sink asks for it
        if self.is_rounded:
            self._add_result(f"{self.name}_clipped", [dim for dim in SERIES_DIMS if dim in self.sizes], np.int64)

    @cached_property
    def lineage(self) -> Lineage:
        return lineage_of(self.labelled)

    def _present_cells(self) -> Array:
        grid, captures = {dim: self.sizes[dim] for dim in self.dims}, self.lineage.captures
        if captures is None:
            return np.argwhere(np.ones(tuple(grid.values()), bool))
        return cells_of(captures if set(captures.dims) == set(grid) else captures.set_dims(grid), self.dims)

    @cached_property
    def captures(self) -> Array:
        """The length of each stack, or of the array where that is unknown."""
        whole = self.sizes.get("capture", 1)
        if not self.has_images or self.lineage.captures is None:
            return np.full(len(self.cells), whole)
        return np.asarray(rows_of(self.lineage.captures, self.dims, self.cells).clip(max=whole))

    def ids_of(self, lineage: Lineage) -> Array:
        """Each row's id in a lineage, combined with the present fingerprints of the lineage's foreign inputs."""
        ids = lineage.ids_at(self.dims, self.cells)
        for array in lineage.foreign:
            if array.name not in self._fingerprints:
                self._fingerprints[array.name] = foreign_fingerprint(array)
            ids = mix(ids, self._fingerprints[array.name])
        return ids

    @cached_property
    def ids(self) -> Array:
        return self.ids_of(self.lineage)

    @cached_property
    def source_cells(self) -> Array:
        """Each row's position in the form that the lineage's ``source`` takes."""
        return self.cells[:, [self.dims.index(str(dim)) for dim in self.lineage.ids.dims]]

    @cached_property
    def sources(self) -> Array:
        """The id, length and revision of the opened stack that each row was made from, or zeros."""
        if self.lineage.source is None:
            return np.zeros((len(self.cells), 3), np.uint64)
        return self.lineage.source.identities(self.source_cells)

    def supersedes(self, row: int, source_id: int, source_captures: int, source_revision: int = 0) -> bool:
        """Whether this stack can replace, without loss, one that the same job made from that source stack.

        It can if the source still has all the frames that it had then. A stack of an archive changes only when the user
        replaces it, so any later revision counts too; an earlier one, as in a backup, does not.
        """
        source, lineage = self.lineage.source, self.lineage
        if source is None:
            return False
        if lineage.steps and not lineage.origin.startswith("files:"):
            if hasattr(source.describe, "permanent_ids"):
                own, _, revision = self.sources[row].tolist()
                return bool(
                    own == source_id and (revision == source_revision or revision >> 32 > source_revision >> 32)
                )
            if len(source.positions) == len(self.dims):  # a simulation, which can be drawn again
                return True
        return source.includes(self.source_cells[row], source_id, source_captures)

    def _add_result(self, name: str, inside: list[str], dtype: Any) -> None:
        self.results[name] = inside, blank((len(self.cells), *(self.sizes[dim] for dim in inside)), dtype)

    def carry(self, name: str, table: xr.Variable) -> None:
        """Compute a table in the tasks of the blocks that it describes."""
        self.tables[name], self.sizes = table, {str(dim): size for dim, size in table.sizes.items()} | self.sizes
        self._add_result(name, [str(dim) for dim in table.dims if dim not in self.dims], table.dtype)

    def can_carry(self, table: xr.Variable) -> bool:
        """Whether the blocks' tasks can compute this table.

        One that the user made may have values where there is no block, or may need the whole archive for each value.
        """
        lineage = lineage_of(table)
        is_full = self.captures.sum() == math.prod(self.sizes.get(dim, 1) for dim in (*self.dims, "capture"))
        is_cheap = bool(lineage.steps) or set(self.dims) <= set(table.dims)
        return (is_full or lineage.is_tracked) and is_cheap and set(table.dims).isdisjoint(FRAME_DIMS)

    def use_blocks(self, block: dict[str, int]) -> None:
        """Use blocks of this shape, to match those that the target holds already."""
        self.block = block
        for name in ("edges", "chunk_edges", "arrays"):
            vars(self).pop(name, None)

    @cached_property
    def edges(self) -> dict[str, list[int]]:
        """Along planes and captures, where blocks begin and where the last ends."""
        edges = {}
        for dim in SERIES_DIMS:
            size = self.sizes.get(dim, 1)
            chunked = [_edges(table.chunksizes[dim]) for table in self.tables.values() if dim in table.chunksizes]
            regular = [*range(0, size, self.block.get(dim, size)), size]
            edges[dim] = regular if self.has_images else max(chunked, key=len, default=regular)
        return edges

    @cached_property
    def chunk_edges(self) -> dict[str, list[int]]:
        """The edges of the dask chunks. A chunk of several whole blocks is kept, so that one task writes them all."""
        own = {dim: _edges(sizes) for dim, sizes in self.labelled.variable.chunksizes.items()}
        return {dim: own[dim] if set(own.get(dim, [-1])) <= set(at) else at for dim, at in self.edges.items()}

    @cached_property
    def arrays(self) -> list[xr.Variable]:
        """The images and then the tables, in those chunks."""
        chunks = dict.fromkeys(self.dims, 1) | {d: tuple(np.diff(at).tolist()) for d, at in self.chunk_edges.items()}
        images = [self.labelled.variable.transpose(*stored_order(self.labelled.dims))] if self.has_images else []
        return [
            array.chunk({dim: chunks.get(str(dim), -1) for dim in array.dims})
            for array in (*images, *self.tables.values())
        ]

    def blocks(self, row: int) -> Iterator["Block"]:
        length = int(self.captures[row])
        for start, stop in itertools.pairwise(self.edges["capture"]):
            for planes in itertools.pairwise(self.edges["z"]) if start < length else ():
                yield Block(self, row, range(*planes), range(start, min(stop, length)))

    def fov(self, row: int) -> tuple[Any, ...]:
        """A key that is equal for the stacks of one field of view, in any variable."""
        return self.group, *(at for dim, at in zip(self.dims, self.cells[row].tolist(), strict=True) if dim in FOV_DIMS)

    def record(self, block: "Block", metadata: Metadata) -> None:
        """Note the length and the tables of a block that is finished."""
        if held := metadata["captures"]:
            self.found[block.row] = max(self.found[block.row], block.captures.start + held)
            self.frames[block.row] += held * len(block.planes)
        starts = dict(zip(SERIES_DIMS, block.starts, strict=True))
        self.first_frames[block.row] |= np.uint64(metadata.get("first_frame", 0))
        for name, (dims, rows) in self.results.items():
            if table := metadata["tables"].get(name):
                target = rows[block.row, *(slice(starts.get(dim), None) for dim in dims), ...]
                values = np.asarray(table["values"], rows.dtype)
                # The block may have been shorter or longer when it was written, before other stacks came or went.
                common: Any = (*common_part(values, target), ...)
                if values.size:
                    target[common] = values[common]

    def table(self, name: str, rows: Array) -> xr.Variable:
        """A carried table on the dataset's grid, as far as these rows have filled it."""
        inside, values = self.results[name]
        given = self.tables.get(name)
        dims = (*self.dims, *inside) if given is None else given.dims
        rows = rows[np.argsort(self.captures[rows], kind="stable")]  # of those that share a value, the longest has all
        table = on_grid({dim: self.sizes[str(dim)] for dim in dims}, self.dims, self.cells[rows], values[rows])
        table.attrs = {} if given is None else given.attrs
        return table


class Block(NamedTuple):
    """Some planes and captures of one stack: the unit that is written whole, and kept by a later run."""

    stacks: Stacks
    row: int
    planes: range
    captures: range

    @property
    def name(self) -> str:
        return self.stacks.name_of(self.stacks.cells[self.row])

    @property
    def starts(self) -> tuple[int, int]:
        return self.planes.start, self.captures.start

    @property
    def pixels(self) -> int:
        return len(self.planes) * len(self.captures) * self.stacks.sizes["y"] * self.stacks.sizes["x"]

    def chunk(self) -> dict[str, int]:
        """The index of its dask chunk along each dimension where that may not be 0."""
        stacks = self.stacks
        edges = zip(stacks.chunk_edges.items(), self.starts, strict=True)
        inside = {dim: bisect.bisect(at, start) - 1 for (dim, at), start in edges}
        return dict(zip(stacks.dims, stacks.cells[self.row].tolist(), strict=True)) | inside

    def extraction(self) -> tuple[Callable[..., Computed], list[Any]]:
        """A function that gives the block's frames and metadata, and the dask keys of its arguments."""
        stacks, chunk, spans = self.stacks, self.chunk(), {}
        for (dim, at), start in zip(stacks.edges.items(), self.starts, strict=True):
            offset = stacks.chunk_edges[dim][chunk[dim]]
            spans[dim] = slice(start - offset, at[bisect.bisect(at, start)] - offset)
        keys = [(array.data.name, *(chunk.get(str(dim), 0) for dim in array.dims)) for array in stacks.arrays]
        picks: dict[Any, Any] = dict.fromkeys(stacks.dims, 0) | spans
        parts = {
            name: (stacks.results[name][0], (*(picks.get(dim, slice(None)) for dim in table.dims), ...))
            for name, table in stacks.tables.items()
        }
        if not stacks.has_images:
            return partial(_extract_tables, parts), keys
        spans["capture"] = slice(spans["capture"].start, spans["capture"].start + len(self.captures))
        dims = [dim for dim in SERIES_DIMS if dim in stacks.labelled.dims]
        index = (*[0] * len(stacks.dims), *(span if dim in dims else np.newaxis for dim, span in spans.items()))
        declared = stacks.labelled.dtype.name, stacks.sizes["y"], stacks.sizes["x"]
        may_be_padded = not stacks.lineage.is_tracked and stacks.labelled.dtype.kind == "f"
        rounding = (stacks.dtype, f"{stacks.name}_clipped", dims) if stacks.is_rounded else None
        return partial(_extract, index, declared, may_be_padded, rounding, parts), keys


def stacks_of(dataset: xr.Dataset, names: Sequence[str], group: str, dtype: np.dtype[Any] | None) -> list[Stacks]:
    """The `Stacks` of these image variables. Each lazy table is computed with the first that can carry it."""
    variables = [Stacks(dataset[name], group, dtype) for name in names]
    placing = {*SERIES_DIMS, *(dim for stacks in variables for dim in stacks.dims)}
    for name, table in dataset.variables.items():
        if table.chunks is not None and not set(FRAME_DIMS) <= set(table.dims):
            fitting = (stacks for stacks in variables if placing & set(table.dims) <= set(stacks.labelled.dims))
            if (owner := next(fitting, None)) and owner.can_carry(table):
                owner.carry(str(name), table)
    return variables

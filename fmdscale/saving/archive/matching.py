"""Recognising what a store holds already: fields of view by their source, and stacks by their pixels.

A FOV's number can change whenever a file comes or goes, and two folders can hold files of one name, size and time.
So neither labels nor ids alone may decide what is kept or replaced.
"""

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.datasets import free_numbers, source_paths
from fmdscale.errors import FmdscaleError, ShardError
from fmdscale.grids import Array, cells_of, grown, rows_of
from fmdscale.io.archive.manifest import Group, StoredImages
from fmdscale.io.archive.reader import stack_loader
from fmdscale.io.storage.location import Location
from fmdscale.kernels.threads import parallel_map
from fmdscale.lineage import Loader, digest
from fmdscale.saving.blocks import Computed, Stacks, checksum
from fmdscale.saving.engine import JobRun, Write
from fmdscale.schema import FOV_DIMS, describe_stack

# What a store records of each stack, beside its id and length. 0 stands for unknown.
PROVENANCE = (
    "root",  # a hash of the folder or archive that it was read from
    "source_id",  # of the opened stack that it was made from
    "source_captures",
    "source_revision",
    "first_frame",  # its checksum, by which a copy under another name is found
    "alias",  # the id that the same pixels had when they were last seen
    "permanent_id",  # given when its place was first filled, and kept when it is replaced
    "replacements",  # how often that has happened
)
_READING_THREADS = 16

Cell = tuple[int, ...]
Pair = tuple[Stacks, int, Cell]  # a row, and the place of a stored stack
Labels = tuple[Any, Any, int]


def provenance_of(group: Group, images: StoredImages, places: Array) -> dict[str, Array]:
    """The `PROVENANCE` columns of the stacks at these places.

    Version 0.1.0 recorded none, but the folder of a store's first ingest can be told from its origin.
    """
    zeros = xr.Variable((), np.uint64(0))
    columns = {name: rows_of(images.provenance.get(name, zeros), images.dims, places) for name in PROVENANCE}
    source, origin = group.tables.variables.get("source"), images.lineage.origin
    if not columns["root"].all() and source is not None and set(source.dims) <= set(images.dims):
        source, top = grown(source, images.sizes), origin.rpartition("/")[2]
        is_own = [str(text).partition("/")[0].partition("#")[0] == top for text in rows_of(source, images.dims, places)]
        columns["root"] = np.where((columns["root"] == 0) & is_own, np.uint64(digest(origin)), columns["root"])
    return columns


def _is_stored(load: Loader | None, start: tuple[int, int], blocks: Sequence[Computed]) -> bool:
    try:
        return checksum(blocks[0][0], start) == (checksum(load(), start) if load else 0)
    except ShardError:
        return False


class Comparer:
    """Finds out whether stacks have the very pixels of stored ones, by reading both. It remembers its answers."""

    def __init__(self, run: JobRun, root: Location, old: Group) -> None:
        self.run, self.root, self.old = run, root, old
        self.answers: dict[Pair, bool] = {}

    def _writes(self, pair: Pair) -> Iterator[Write]:
        stacks, row, place = pair
        images = self.old.images[stacks.name]
        length = int(images.captures[place])
        for block in stacks.blocks(row):
            planes, captures = block.planes, block.captures
            spans = [slice(planes.start, planes.stop), slice(captures.start, min(captures.stop, length))]
            is_held = captures.start < length
            load = stack_loader(self.root, images, place, spans, images.dtype, block.name) if is_held else None
            yield Write([block], partial(_is_stored, load, block.starts), pair)

    def compare(self, pairs: Iterable[Pair]) -> None:
        batches = []
        for pair in (pair for pair in pairs if pair not in self.answers):
            stacks, row, place = pair
            self.answers[pair], stored = False, int(self.old.images[stacks.name].captures[place])
            if stacks.captures[row] == stored or (stacks.captures[row] > stored and not stacks.lineage.is_tracked):
                batches.append(list(self._writes(pair)))
        self.answers |= {pair: all(results) for pair, results in self.run.compare(batches).items()}


def has_sources(tables: xr.Dataset) -> bool:
    """Whether the dataset's FOVs have numbers, and each names its source file."""
    source = tables.variables.get("source")
    if source is None or source.chunks is not None or set(source.dims) != set(FOV_DIMS):
        return False
    return all(dim in tables.indexes for dim in FOV_DIMS) and tables["fov"].dtype.kind in "iu"


def fov_table(tables: xr.Dataset) -> dict[Cell, tuple[Labels, str, str]]:
    """The labels, the source and the file names of each FOV, by its position."""
    cells = cells_of(tables["source"].variable, FOV_DIMS)
    labels = zip(*(tables[dim].values[at].tolist() for dim, at in zip(FOV_DIMS, cells.T, strict=True)), strict=True)
    texts = [tables.variables.get(name, xr.Variable((), "")) for name in ("source", "files")]
    columns = zip(labels, *(rows_of(text, FOV_DIMS, cells).tolist() for text in texts), strict=True)
    return dict(zip(map(tuple, cells.tolist()), columns, strict=True))


def stack_subjects(labelled: xr.DataArray | xr.Dataset, dims: Sequence[str], cells: Array) -> list[str]:
    """What each of these stacks is a picture of: its labels, with its source's path for the FOV number if known."""
    subjects = []
    for cell, path in zip(cells.tolist(), source_paths(labelled, dims, cells), strict=True):
        labels = {
            dim: labelled.indexes[dim][at] if dim in labelled.indexes else at
            for dim, at in zip(dims, cell, strict=True)
        }
        subjects.append(describe_stack(labels | {"fov": path} if path else labels))
    return subjects


def _names(files: Any) -> tuple[str, ...]:
    return tuple(map(posixpath.basename, str(files).split("\n")))


def _first_frame(member: tuple[Stacks, int]) -> int | None:
    stacks, row = member
    with contextlib.suppress(FmdscaleError):  # the run will name the fault
        if reader := stacks.lineage.reader:
            return checksum(reader.loader(stacks.source_cells[row], {"z": slice(1), "capture": slice(1)})())
    return None


def _stored_place(member: tuple[Stacks, int], fov: Cell, old: Group) -> Cell | None:
    """The place of this stack's channel in a stored FOV, or None if that lacks the channel."""
    stacks, row = member
    if (images := old.images.get(stacks.name)) is None:
        return None
    place = list(fov)
    for dim, at in zip(stacks.dims[len(fov) :], stacks.cells[row, len(fov) :].tolist(), strict=True):
        if dim in old.tables.indexes:
            at = int(old.tables.indexes[dim].get_indexer([stacks.labelled[dim].values[at]])[0])
        if not 0 <= at < images.sizes[dim]:
            return None
        place.append(at)
    return tuple(place) if images.captures[tuple(place)] else None


def _match_copies(
    fovs: dict[Cell, tuple[Labels, str, str]],
    stored: dict[Cell, tuple[Labels, str, str]],
    namesakes: dict[Cell, list[Cell]],
    variables: Sequence[Stacks],
    comparer: Comparer,
) -> dict[Cell, Cell]:
    """For an ingest or a plain copy, the stored FOV that each given one is.

    A FOV of the same name from the same folder is the same one. A FOV from another folder is the same only if its
    pixels are.
    """
    old, root = comparer.old, digest(variables[0].lineage.origin)
    roots, aliases, by_first = dict[Cell, int](), dict[int, Cell](), defaultdict[int, list[Cell]](list)
    made_from = defaultdict[Cell, set[int]](set)
    for images in old.images.values():
        columns = provenance_of(old, images, places := images.lineage.cells)
        rows = (columns[name].tolist() for name in ("root", "alias", "first_frame", "source_id"))
        for fov, own, alias, first, source_id in zip(map(tuple, places[:, :3].tolist()), *rows, strict=True):
            roots.setdefault(fov, own)
            made_from[fov].add(source_id)
            if own == root:
                aliases[alias] = fov
            elif fov in stored:
                by_first[first].append(fov)
    members = defaultdict[Cell, list[tuple[Stacks, int]]](list)
    for stacks in variables:
        for row, cell in enumerate(stacks.cells[:, :3].tolist()):
            members[tuple(cell)].append((stacks, row))

    matches, doubts = {}, []
    other_names = {_names(stored[fov][2]) for own in by_first.values() for fov in own}
    for cell in fovs.keys() & members.keys():
        known = [fov for fov in namesakes[cell] if roots.get(fov, 0) in (root, 0)]
        if not variables[0].lineage.origin.startswith("files:"):  # an archive can hold several FOVs of one name
            source_ids = {0, *(int(stacks.sources[row, 0]) for stacks, row in members[cell])}
            known = [fov for fov in known if made_from[fov] & source_ids] or [
                fov for fov in known if stored[fov][0] == fovs[cell][0]
            ]
        known += [aliases[own] for stacks, row in members[cell] if (own := int(stacks.ids[row])) in aliases]
        if known:
            matches[cell] = known[0]
        elif namesakes[cell] or (fovs[cell][2] and _names(fovs[cell][2]) in other_names):
            doubts.append(cell)

    candidates: dict[tuple[Cell, Cell], list[Pair]] = {}
    firsts = parallel_map(_first_frame, [members[cell][0] for cell in doubts], _READING_THREADS) if doubts else []
    unrecorded = set(by_first[0])
    for cell, first in zip(doubts, firsts, strict=True):
        alike = by_first[first] if first else []
        own = [fov for fov in namesakes[cell] if first is None or fov in unrecorded or fov in alike]
        for fov in (*own, *(fov for fov in alike if _names(stored[fov][2]) == _names(fovs[cell][2]))):
            pairs = [(*member, place) for member in members[cell] if (place := _stored_place(member, fov, old))]
            candidates[cell, fov] = pairs
    comparer.compare(pair for pairs in candidates.values() for pair in pairs)
    for (cell, fov), pairs in candidates.items():
        if pairs and all(comparer.answers[pair] for pair in pairs):
            matches.setdefault(cell, fov)
    return matches


def match_fovs(
    dataset: xr.Dataset, variables: Sequence[Stacks], comparer: Comparer, is_copy: bool
) -> tuple[dict[Cell, Labels], set[Cell]]:
    """Find the dataset's FOVs in the store. A stored FOV keeps its labels, and a new one gets a free number.

    Returns the store's labels for each FOV whose labels change, and the FOVs that are copies of stored ones from a
    folder of another name.
    """
    old = comparer.old
    is_known = all(stacks.lineage.is_tracked and stacks.dims[:3] == FOV_DIMS for stacks in variables)
    if not (variables and is_known and has_sources(dataset) and has_sources(old.tables)):
        return {}, set()
    fovs, stored, by_source = fov_table(dataset), fov_table(old.tables), defaultdict[Any, list[Cell]](list)
    for cell, (labels, source, _) in stored.items():
        by_source[*labels[:2], source].append(cell)
    namesakes = {cell: by_source[*labels[:2], source] for cell, (labels, source, _) in fovs.items()}
    if variables[0].lineage.origin.startswith("files:"):
        own = {cell: found[0] for cell, found in namesakes.items() if found}
    else:  # an archive's numbers never change, and tell its namesakes apart
        namesakes = {
            cell: sorted(found, key=lambda fov: stored[fov][0] != fovs[cell][0]) for cell, found in namesakes.items()
        }
        own = {cell: found[0] for cell, found in namesakes.items() if found and stored[found[0]][0] == fovs[cell][0]}
    matches = _match_copies(fovs, stored, namesakes, variables, comparer) if is_copy else own
    new = [cell for cell in fovs if cell not in matches]
    numbers = free_numbers([fovs[cell][0] for cell in new], (labels for labels, *_ in stored.values()))
    moved = {cell: (*fovs[cell][0][:2], number) for cell, number in zip(new, numbers, strict=True)}
    moved |= {cell: stored[fov][0] for cell, fov in matches.items()}
    duplicates = {cell for cell, fov in matches.items() if fov not in namesakes[cell]}
    return {cell: labels for cell, labels in moved.items() if labels != fovs[cell][0]}, duplicates

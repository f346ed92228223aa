"""Planning one group of a store: where each of a dataset's stacks goes, among those that are stored already."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fmdscale import __version__
from fmdscale.datasets import source_paths
from fmdscale.grids import Array, grown, is_among, on_grid, rows_of
from fmdscale.io.archive.manifest import StoredImages
from fmdscale.lineage import Lineage, digest, lineage_of, mix
from fmdscale.saving.archive.matching import PROVENANCE, Comparer, match_fovs, provenance_of
from fmdscale.saving.archive.storable import storable_attrs
from fmdscale.saving.blocks import Stacks
from fmdscale.saving.refusals import needs_overwrite
from fmdscale.schema import FOV_DIMS, block_shape, stack_dims, stored_order


def _check_fit(stacks: Stacks, old: StoredImages) -> None:
    images = stacks.labelled
    same_frames = all(old.sizes.get(dim) == images.sizes.get(dim) for dim in ("z", "y", "x"))
    if not same_frames or (tuple(old.sizes), old.dtype.name) != (stored_order(images.dims), stacks.dtype.name):
        raise needs_overwrite(
            f"The store's {stacks.name} is {old.dtype} {old.sizes}, not {stacks.dtype} {dict(images.sizes)}."
        )


def _on_store_grid(old: StoredImages, sizes: dict[Hashable, int]) -> StoredImages:
    assert old.lineage.captures is not None
    lineage = replace(old.lineage, ids=grown(old.lineage.ids, sizes), captures=grown(old.lineage.captures, sizes))
    provenance = {name: grown(table, sizes) for name, table in old.provenance.items()}
    return replace(old, sizes={dim: sizes[dim] for dim in old.sizes}, lineage=lineage, provenance=provenance)


def _without_stacks(stacks: Stacks, path: str, sizes: dict[Hashable, int]) -> StoredImages:
    own, given = {dim: sizes[dim] for dim in stored_order(stacks.labelled.dims)}, stacks.lineage
    grid, nowhere = {dim: own[dim] for dim in stacks.dims}, stacks.cells[:0]
    ids, captures = (on_grid(grid, stacks.dims, nowhere, np.zeros(0, dtype)) for dtype in (np.uint64, np.int64))
    steps = (*given.steps, *([{"operation": "round", "dtype": stacks.dtype.name}] if stacks.is_rounded else []))
    attrs = storable_attrs(stacks.labelled.attrs) | ({"fmdscale_version": __version__} if steps else {})
    lineage = Lineage(ids, captures, given.origin, steps, stacks.group)
    return StoredImages(path, own, block_shape(own), stacks.dtype, lineage, attrs)


class Placement:
    """The plan for each stack of one image variable: it is new, is stored already, replaces one, or is left out.

    Args:
        before: The variable as it is stored, on the new grid.
        places: Each row's position there.
    """

    def __init__(self, stacks: Stacks, before: StoredImages, places: Array, is_duplicate: Array) -> None:
        self.stacks, self.before, self.places, self.is_duplicate = stacks, before, places, is_duplicate
        assert before.lineage.captures is not None
        self.stored_ids = rows_of(before.lineage.ids, stacks.dims, places)
        self.stored_captures = rows_of(before.lineage.captures, stacks.dims, places)
        self.is_same, self.replaces = np.zeros((2, len(places)), bool)
        self.table_ids = {name: stacks.ids_of(lineage_of(table)) for name, table in stacks.tables.items()}
        self.deletes = False  # whether it replaces a stack only because the user has asked for that
        self.planned = before  # with every stack that this run covers

    def decide(self, comparer: Comparer, is_copy: bool, may_replace: bool) -> None:
        """Compare each stack with the one in its place. That is replaced only without loss, or with ``may_replace``."""
        stacks = self.stacks
        if self.stored_captures.any():
            known = provenance_of(comparer.old, self.before, self.places)
            is_own = np.isin(known["root"], np.array([0, digest(stacks.lineage.origin)], np.uint64)) | (not is_copy)
            is_known = (self.stored_ids == stacks.ids) | (known["alias"] == stacks.ids)
            self.is_same = (self.stored_captures > 0) & is_own & is_known
            doubts = []
            for row in np.flatnonzero((self.stored_captures > 0) & ~self.is_same & ~stacks.failed).tolist():
                pair = stacks, row, tuple(self.places[row].tolist())
                made_from = (int(known[name][row]) for name in ("source_id", "source_captures", "source_revision"))
                is_lossless = is_own[row] and stacks.supersedes(row, *made_from)
                is_free = may_replace or is_lossless
                self.replaces[row] = is_free and not comparer.answers.get(pair) and not self.is_duplicate[row]
                self.deletes |= bool(self.replaces[row] and not is_lossless)
                doubts += [] if self.replaces[row] else [pair]
            comparer.compare(doubts)
            for pair in doubts:
                self.is_same[row := pair[1]] = comparer.answers[pair]
                if not self.is_same[row] and not stacks.failed[row]:
                    comparer.run.leave(stacks.name_of(stacks.cells[row]), self._difference(row))
        self.planned = self._with_rows(self.rows, stacks.captures)

    def _difference(self, row: int) -> str:
        stacks = self.stacks
        (path,) = source_paths(stacks.labelled, stacks.dims, stacks.cells[[row]])
        return f"its source{path and ' '}{path} no longer gives the pixels that are stored."

    @property
    def rows(self) -> Array:
        """The rows that this run writes or keeps, without those that have failed."""
        return np.flatnonzero(((self.stored_captures == 0) | self.is_same | self.replaces) & ~self.stacks.failed)

    def left_out(self, rows: Array) -> Array:
        """The places of the stored stacks other than those of these rows."""
        stored = self.before.lineage.cells
        return stored[~is_among(stored, self.places[rows])]

    def _with_rows(self, rows: Array, captures: Array) -> StoredImages:
        stacks, before = self.stacks, self.before

        def laid_over(old: xr.Variable | None, column: Array) -> xr.Variable:
            return on_grid(
                {dim: before.sizes[dim] for dim in stacks.dims}, stacks.dims, self.places[rows], column[rows], old
            )

        ids = laid_over(before.lineage.ids, np.where(self.is_same, self.stored_ids, stacks.ids))
        captures = np.where(self.is_same, self.stored_captures, captures).astype(np.int64)
        roots = np.full(len(self.places), digest(stacks.lineage.origin), np.uint64)
        columns = (
            roots,
            *stacks.sources.T,
            stacks.first_frames,
            stacks.ids * (self.is_same & (self.stored_ids != stacks.ids)),
            np.where(
                self.stored_captures > 0,
                before.permanent_ids(self.places),
                reduce(mix, self.places.T.astype(np.uint64), mix(stacks.ids, roots)),
            ),
            before.replacements(self.places) + self.replaces,
        )
        provenance = {
            name: laid_over(before.provenance.get(name), column)
            for name, column in zip(PROVENANCE, columns, strict=True)
        }
        lineage = replace(before.lineage, ids=ids, captures=laid_over(before.lineage.captures, captures))
        return replace(before, lineage=lineage, provenance=provenance)

    def finish(self) -> StoredImages:
        """The variable as the new manifest lists it. A stack that has failed keeps its stored version.

        After an operation of the user's, each stack's length is known only now, from its pixels.
        """
        return self._with_rows(self.rows, self.stacks.captures if self.stacks.lineage.is_tracked else self.stacks.found)


class Layout:
    """The grid of labels of one group after this run, and a `Placement` for each image variable.

    New labels are appended. Stored ones keep their positions, since those are in their shards' paths.
    """

    def __init__(
        self, dataset: xr.Dataset, variables: Sequence[Stacks], prefix: str, comparer: Comparer, is_copy: bool
    ) -> None:
        self.dataset, self.old = dataset, (old := comparer.old)
        leading = [stacks.name for stacks in variables] or list(map(str, dataset.data_vars))
        self.stack_dims = stack_dims(dict.fromkeys(dim for name in leading for dim in dataset[name].dims))
        self.sizes: dict[Hashable, int] = dict(old.tables.sizes)
        for images in old.images.values():
            self.sizes.update(images.sizes.items())
        for dim in self.stack_dims:
            if dim in self.sizes and (dim in dataset.indexes) != (dim in old.tables.indexes):
                raise needs_overwrite(f"Only one of the store and the result has labels along {dim}.")
        for stacks in (stacks for stacks in variables if stacks.name in old.images):
            _check_fit(stacks, old.images[stacks.name])
            stacks.use_blocks(old.images[stacks.name].block)

        moved, duplicates = match_fovs(dataset, variables, comparer, is_copy)
        self.labels: dict[str, xr.Variable] = {}
        self.positions: dict[Hashable, Array] = {dim: np.arange(size) for dim, size in dataset.sizes.items()}
        self.sizes |= {dim: max(self.sizes.get(dim, 0), size) for dim, size in dataset.sizes.items()}
        indexes = {dim: self._add_labels(dim, variables, moved) for dim in self.stack_dims if dim in dataset.indexes}
        self.images = {name: _on_store_grid(images, self.sizes) for name, images in old.images.items()}
        self.placements = []
        for stacks in variables:
            if stacks.name not in self.images:
                self.images[stacks.name] = _without_stacks(stacks, prefix + stacks.name, self.sizes)
                stacks.use_blocks(self.images[stacks.name].block)
            places, is_duplicate = self.places_of(stacks.dims, stacks.cells), np.zeros(len(stacks.cells), bool)
            for row, cell in enumerate(map(tuple, stacks.cells[:, :3].tolist())) if moved or duplicates else ():
                is_duplicate[row] = cell in duplicates
                for axis, label in enumerate(moved.get(cell, ())):
                    places[row, axis] = indexes[FOV_DIMS[axis]].get_loc(label)
            self.placements.append(Placement(stacks, self.images[stacks.name], places, is_duplicate))

    def _add_labels(self, dim: str, variables: Sequence[Stacks], moved: dict[Any, Any]) -> pd.Index:
        """Append the dataset's labels along a dimension, leaving out those whose FOVs are all renumbered."""
        given = added = self.dataset.indexes[dim]
        if moved and dim in FOV_DIMS:
            axis = FOV_DIMS.index(dim)
            cells = {tuple(cell) for stacks in variables for cell in stacks.cells[:, :3].tolist()}
            unused = {cell[axis] for cell in cells & moved.keys()} - {cell[axis] for cell in cells - moved.keys()}
            added = given.delete(sorted(unused)).append(pd.Index([labels[axis] for labels in moved.values()]))
        stored = self.old.tables.indexes.get(dim)
        merged = (added if stored is None else stored.append(added)).unique()
        self.labels[dim] = xr.Variable(dim, np.asarray(merged), self.dataset[dim].attrs)
        self.positions[dim], self.sizes[dim] = merged.get_indexer(given), len(merged)
        return merged

    def places_of(self, dims: Sequence[Hashable], cells: Array) -> Array:
        """The store's positions for the labels of these cells: -1 where it lacks the label."""
        places = cells.copy()
        for axis, dim in enumerate(dims):
            places[:, axis] = self.positions[dim][cells[:, axis]]
        return places

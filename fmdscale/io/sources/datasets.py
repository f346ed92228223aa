"""Turning a source's catalogue into lazy xarray Datasets, one for each frame format."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.grids import on_grid
from fmdscale.io.archive.reader import as_opened
from fmdscale.io.lazy import Loader, Region, lazy_images
from fmdscale.io.sources.catalogue import TEST_SET, Catalogue, KnownFovs, View
from fmdscale.io.sources.numbering import is_test_scene, number_fovs
from fmdscale.io.sources.recorded import recorded_coords
from fmdscale.io.sources.stack import Stack
from fmdscale.io.storage.location import Location
from fmdscale.lineage import Lineage, digest, hex_digest
from fmdscale.schema import FOV_DIMS, SERIES_DIMS, block_shape

_UNITS = {"pixel_size": "um", "pixel_aspect": "1", "z_step": "um", "frame_interval": "s"}
_FACT_TYPES = {"source": object, "files": object, "captures": np.int64} | dict.fromkeys(_UNITS, float)
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.]+")
_LONGEST_CHANNEL_LIST = 40

Cell = tuple[int, ...]


def _group_name(view: View) -> str:
    """A name that is safe as a folder's, and that no other format has."""
    series, channels = view.first.series, list(filter(None, view.channels))
    if len("-".join(channels)) > _LONGEST_CHANNEL_LIST or not all(map(_PLAIN_NAME.fullmatch, channels)):
        channels = [f"{len(channels)}channels", hex_digest(channels)[:8]]
    planes = [f"z{view.first.planes}"] if view.first.planes > 1 else []
    return "-".join(["{}x{}".format(*series.frame), series.image.dtype.name, *channels, *planes])


def _layout(view: View) -> tuple[Any, ...]:
    return view.first.series.frame, view.first.planes, view.channels


def _misfit(stack: Stack, other: Stack) -> InputError:
    return InputError(
        f"{stack.file} is {stack.series.format}, but goes with {other.file.path}, which is {other.series.format}. "
        "Move it out."
    )


def _check_group(views: Sequence[View]) -> None:
    """Raise unless the views agree in frame size, planes and channels, and those of one variable in pixel type."""
    firsts: dict[str, Stack] = {}
    for view in views:
        if _layout(view) != _layout(views[0]):
            raise _misfit(view.first, views[0].first)
        alike = firsts.setdefault(view.variable, view.first)
        if view.first.series.image.dtype != alike.series.image.dtype:
            raise _misfit(view.first, alike)


def _groups(views: Sequence[View]) -> dict[str, list[View]]:
    """Sort views into groups by frame format. A ground truth goes with its captures, whatever its pixel type."""
    homes: dict[tuple[str, str, str], str] = {}
    groups = defaultdict(list)
    for view in sorted(views, key=lambda view: view.variable != "raw"):
        groups[homes.setdefault(view.key, TEST_SET if is_test_scene(*view.key) else _group_name(view))].append(view)
    for members in groups.values():
        _check_group(members)
    return dict(sorted(groups.items(), key=lambda item: item[0] == TEST_SET))


class _StackFinder:
    """Gives the lazy array a loader for any region of a stack, and the id that tells whether the stack has changed."""

    def __init__(self, stacks: dict[Cell, Stack], views: dict[Cell, View], catalogue: Catalogue) -> None:
        self.unreadable, self.all_views = catalogue.unreadable, catalogue.views
        self.stacks, self.names = stacks, {cell: [v.source, v.variable, v.level] for cell, v in views.items()}

    def id_when_shorter(self, stack: Cell, captures: int | None) -> int:
        """The id that the stack had when it consisted of the files of its first captures."""
        return digest([*self.names[stack], self.stacks[stack].identity(captures)])

    def first_files(self) -> list[tuple[str, str]]:
        """The sample and the first file of each field of view, in every group of the source."""
        views = {view.key: view for view in self.all_views if view.variable == "raw"}.values()
        return [(view.sample, _facts(view)["files"].partition("\n")[0]) for view in views]

    @property
    def reads_from(self) -> list[Location]:
        headers = {id(part.header): part.header for stack in self.stacks.values() for part in stack.parts()}
        return list({file.location for header in headers.values() for file in (header.file, *header.members)})

    def __call__(self, stack: Cell, region: Region) -> Loader:
        return self.stacks[stack].loader(*(region.get(dim, slice(0, 1)) for dim in SERIES_DIMS))


def _variable(
    catalogue: Catalogue, group: str, placed: list[tuple[Cell, View]], labels: dict[str, list[Any]], masked: bool
) -> xr.Variable:
    example = placed[0][1]
    dims = [dim for dim in labels if dim != "level" or example.level]
    sizes = {dim: len(labels[dim]) for dim in dims}
    stacks, views = {}, {}
    for cell, view in placed:
        level = [labels["level"].index(view.level)] if view.level else []
        for channel, stack in view.stacks.items():
            at = (*cell, *level, *([labels["channel"].index(channel)] if channel else []))
            stacks[at], views[at] = stack, view
    finder = _StackFinder(stacks, views, catalogue)
    lengths = np.array([stack.captures for stack in stacks.values()], np.int64)
    columns = np.array([finder.id_when_shorter(cell, None) for cell in stacks], np.uint64), lengths
    ids, captures = (on_grid(sizes, dims, np.array(list(stacks)), column) for column in columns)
    series, planes = example.first.series, example.first.planes
    sizes |= {"z": planes} if planes > 1 else {}
    sizes |= {"capture": int(lengths.max())} if example.variable == "raw" else {}
    sizes |= dict(zip("yx", series.frame, strict=True))
    stored = Lineage(ids, captures, f"files:{catalogue.root}", (), group)
    lineage, dtype = as_opened(stored, series.image.dtype, masked)
    variable = lazy_images(sizes, block_shape(sizes), dtype, lineage, finder)
    variable.encoding["stored_dtype"] = series.image.dtype
    recipes = (part.series.image.recipe for stack in stacks.values() for part in stack.parts())
    if (recipe := series.image.recipe) and all(other == recipe for other in recipes):
        variable.attrs["recipe"] = list(recipe)
    return variable


def _facts(view: View) -> dict[str, Any]:
    scale = view.first.series.image.scale
    columns = [column for stack in view.stacks.values() for column in enumerate(zip(*stack.rows, strict=True))]
    parts = [part for _, column in sorted(columns, key=lambda column: column[0]) for part in column]
    parts = [part for part in parts if not part.header.is_gap]
    return {
        "source": view.source,
        "files": "\n".join(dict.fromkeys(file.path.rstrip("/") for part in parts for file in part.files)),
        "captures": max(stack.captures for stack in view.stacks.values()),
        "pixel_size": scale.x,
        "pixel_aspect": 1.0 if math.isnan(scale.y / scale.x) else scale.y / scale.x,
        "z_step": scale.z if view.first.planes > 1 else math.nan,
        "frame_interval": scale.t,
    }


def _dataset(catalogue: Catalogue, group: str, views: list[View], fovs: KnownFovs, masked: bool) -> xr.Dataset:
    keys = [(view.modality, view.sample, fovs[view.key]) for view in views]
    labels: dict[str, list[Any]] = {dim: sorted({key[i] for key in keys}) for i, dim in enumerate(FOV_DIMS)}
    positions = [{label: i for i, label in enumerate(labels[dim])} for dim in FOV_DIMS]
    grid = {dim: len(labels[dim]) for dim in FOV_DIMS}
    if levels := sorted({view.level for view in views if view.level}):
        labels["level"] = levels
    if any(views[0].channels):
        labels["channel"] = list(views[0].channels)
    facts: dict[Cell, dict[str, Any]] = {}
    placed, described = defaultdict(list), {}
    # A field of view is described by its least averaged captures.
    for key, view in sorted(zip(keys, views, strict=True), key=lambda pair: (pair[1].variable, pair[1].level or 0)):
        cell = tuple(position[label] for position, label in zip(positions, key, strict=True))
        placed[view.variable].append((cell, view))
        if cell not in facts:
            facts[cell], described[cell] = _facts(view), view
    coords: dict[str, Any] = {
        dim: np.array(values, object if isinstance(values[0], str) else int) for dim, values in labels.items()
    }
    for name, dtype in _FACT_TYPES.items():
        column = np.array([own[name] for own in facts.values()], dtype)
        coords[name] = on_grid(grid, FOV_DIMS, np.array(list(facts)), column)
        coords[name].attrs = {"units": _UNITS[name]} if name in _UNITS else {}
    variables = {name: _variable(catalogue, group, placed[name], labels, masked) for name in placed}
    if list(variables) == ["raw"] and not levels:
        coords |= recorded_coords(
            described, {cell: own["files"] for cell, own in facts.items()}, variables["raw"].sizes
        )
    return xr.Dataset(variables, coords)


def open_catalogue(catalogue: Catalogue, masked: bool, known: KnownFovs | None = None) -> dict[str, xr.Dataset]:
    fovs = number_fovs(catalogue.views, known or {})
    return {name: _dataset(catalogue, name, views, fovs, masked) for name, views in _groups(catalogue.views).items()}

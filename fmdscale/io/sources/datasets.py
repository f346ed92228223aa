"""A catalogue as lazy datasets, one for each frame format."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError
from fmdscale.io.archive import as_opened
from fmdscale.io.lazy import Loader, Region, lazy_images
from fmdscale.io.location import Location
from fmdscale.io.sources.catalogue import Catalogue, KnownFovs, View
from fmdscale.io.sources.series import Series
from fmdscale.kernels.threads import spread
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, digest
from fmdscale.schema import FOV_DIMS, block_shape

_UNITS = {"pixel_size": "um", "pixel_aspect": "1", "z_step": "um", "frame_interval": "s"}


def _format_of(series: Series) -> str:
    planes = [f"z{series.planes}"] if series.planes > 1 else []
    words = ["{}x{}".format(*series.frame), series.dtype.name, *series.channels, *planes]
    return re.sub(r"[^\w.-]", "_", "-".join(words))[:120]


def _group_of(view: View) -> str:
    first, *rest = view.parts
    for part in rest:
        if _format_of(part.series) != _format_of(first.series):
            raise InputError(
                f"{part.file} is {_format_of(part.series)} but {first.file.name} in the same stack is "
                f"{_format_of(first.series)}. Move it out, or set --pattern."
            )
    return view.group or _format_of(first.series)


def _number_fovs(views: Sequence[View], known: KnownFovs) -> dict[tuple[str, str, str], int]:
    """The number in a view's name where that is unique in its sample, else the next free one."""
    fovs = dict(known)
    cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    taken: dict[tuple[str, str], set[int]] = defaultdict(set)
    for key, fov in known.items():
        taken[key[:2]].add(fov)
    for view in views:
        if (view.modality, view.sample, view.source) not in known:
            cells[view.modality, view.sample][view.source] = view.name
    for cell, names in cells.items():
        found = [re.findall(r"[0-9]+", name) for name in names.values()]
        numbers = [int(digits[0]) for digits in found if len(digits) == 1 and len(digits[0]) < 10]
        if len(set(numbers) - taken[cell]) < len(names):
            first = max(taken[cell], default=0) + 1
            numbers = list(range(first, first + len(names)))
        fovs |= {(*cell, source): fov for source, fov in zip(names, numbers, strict=True)}
    return fovs


def _read_parts(reads: Sequence[Callable[[], Array]]) -> Array:
    parts = spread(lambda read: read(), reads, own_cores())
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


class _PartFinder:
    def __init__(self, views: dict[tuple[int, ...], tuple[View, int]]) -> None:
        self.views = views

    @property
    def reads_from(self) -> list[Location]:
        return [part.file for view, _ in self.views.values() for part in view.parts]

    def __call__(self, stack: tuple[int, ...], region: Region) -> Loader:
        view, channel = self.views[stack]
        planes, wanted = (region.get(dim, slice(0, 1)) for dim in ("z", "capture"))
        reads, start = [], 0
        for part in view.parts:
            first, last = max(wanted.start - start, 0), min(wanted.stop - start, part.series.captures)
            if first < last:
                reads.append(partial(part.series.read, channel, planes, slice(first, last)))
            start += part.series.captures
        return partial(_read_parts, reads)


def _variable(
    root: Location,
    group: str,
    placed: list[tuple[tuple[int, ...], View]],
    labels: dict[str, list[Any]],
    masked: bool,
) -> xr.Variable:
    view = placed[0][1]
    series = view.parts[0].series
    dims = [*FOV_DIMS, *(["level"] if view.level else []), *(["channel"] if series.channels else [])]
    sizes = {dim: len(labels[dim]) for dim in dims}
    ids, captures = np.zeros(tuple(sizes.values()), np.uint64), np.zeros(tuple(sizes.values()), np.int64)
    views = {}
    for place, view in placed:
        place += (labels["level"].index(view.level),) if view.level else ()
        files = [(part.file.name, part.version, part.series.planes, part.series.captures) for part in view.parts]
        for channel in range(len(series.channels) or 1):
            stack = (*place, channel) if series.channels else place
            views[stack] = view, channel
            ids[stack] = digest([view.source, view.variable, view.level, channel, files])
            captures[stack] = sum(part.series.captures for part in view.parts)
    sizes |= {"z": series.planes} if series.planes > 1 else {}
    sizes |= {"capture": int(captures.max())} if view.variable == "raw" else {}
    sizes |= dict(zip("yx", series.frame, strict=True))
    stored = Lineage(xr.Variable(dims, ids), xr.Variable(dims, captures), f"files:{root}", (), group)
    lineage, dtype = as_opened(stored, series.dtype.newbyteorder("="), masked)
    variable = lazy_images(sizes, block_shape(sizes), dtype, lineage, _PartFinder(views))
    variable.encoding["stored_dtype"] = series.dtype
    return variable


def _dataset(root: Location, group: str, views: list[View], fovs: KnownFovs, masked: bool) -> xr.Dataset:
    keys = [(view.modality, view.sample, fovs[view.modality, view.sample, view.source]) for view in views]
    labels: dict[str, list[Any]] = {
        dim: sorted(set(column)) for dim, column in zip(FOV_DIMS, zip(*keys, strict=True), strict=True)
    }
    positions = [{label: i for i, label in enumerate(labels[dim])} for dim in FOV_DIMS]
    grid = [len(labels[dim]) for dim in FOV_DIMS]
    if levels := sorted({view.level for view in views if view.level}):
        labels["level"] = levels
    if channels := views[0].parts[0].series.channels:
        labels["channel"] = list(channels)
    facts = {name: np.full(grid, np.nan) for name in _UNITS} | {
        "source": np.full(grid, "", object),
        "files": np.full(grid, "", object),
        "captures": np.zeros(grid, int),
    }
    placed = defaultdict(list)
    for key, view in zip(keys, views, strict=True):
        place = tuple(position[label] for position, label in zip(positions, key, strict=True))
        placed[view.variable].append((place, view))
        if view.variable == "raw" or not facts["source"][place]:
            facts["source"][place], facts["captures"][place] = (
                view.source,
                sum(part.series.captures for part in view.parts),
            )
            facts["files"][place] = "\n".join(
                part.file.name if part.file == root else part.file.relative_to(root) for part in view.parts
            )
            for name in _UNITS:
                facts[name][place] = getattr(view.parts[0].series, name)
    coords: dict[str, Any] = {
        dim: np.array(values, object if isinstance(values[0], str) else int) for dim, values in labels.items()
    }
    coords |= {
        name: (FOV_DIMS, values, {"units": _UNITS[name]} if name in _UNITS else {}) for name, values in facts.items()
    }
    return xr.Dataset({name: _variable(root, group, placed[name], labels, masked) for name in sorted(placed)}, coords)


def open_catalogue(catalogue: Catalogue, masked: bool, known: KnownFovs | None = None) -> dict[str, xr.Dataset]:
    fovs = _number_fovs(catalogue.views, known or {})
    groups = defaultdict(list)
    for view in catalogue.views:
        groups[_group_of(view)].append(view)
    names = sorted(groups, key=lambda name: name == "test_mix")
    return {name: _dataset(catalogue.root, name, groups[name], fovs, masked) for name in names}

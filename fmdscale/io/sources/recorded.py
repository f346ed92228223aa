"""Turning the acquisition metadata of a dataset's files into its coordinates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.grids import Array, blank, on_grid
from fmdscale.io.sources.acquisition import seconds_between
from fmdscale.io.sources.catalogue import View
from fmdscale.io.sources.series import Series
from fmdscale.io.sources.stack import Stack
from fmdscale.schema import FOV_DIMS

Cell = tuple[int, ...]

# Each coordinate's field of `Acquisition`.
_OF_A_FOV = {name: name for name in ("stage_x", "stage_y", "date", "objective", "magnification", "numerical_aperture")}
_OF_A_CHANNEL = {"exposure": "exposure", "channel_colour": "colour", "excitation": "excitation", "emission": "emission"}
_UNITS = dict.fromkeys(("stage_x", "stage_y", "stage_z"), "um") | dict.fromkeys(("exposure", "time_stamp"), "s")
_UNITS |= dict.fromkeys(("excitation", "emission"), "nm")


def _first_series(stack: Stack) -> Series:
    return next(part.series for part in stack.parts() if not part.header.is_gap)


def _first(stack: Stack, field: str) -> Any:
    """The value for the stack's first frame that exists, or None."""
    return _first_series(stack).first_recorded(field, stack.channel)


def _is_known(series: Series, field: str) -> bool:
    value = getattr(series.image.acquisition, field)
    return isinstance(value, np.ndarray) or value == value


def _records_anything(stack: Stack) -> bool:
    """Whether a stack has any metadata. Only its first file is looked at, since it may have thousands."""
    return any(
        isinstance(value, np.ndarray) or value == value != "" for value in _first_series(stack).image.acquisition
    )


def _by_frame(stack: Stack, field: str, start: str | None = None) -> Array | None:
    """A field as ``(plane, capture)``. Times are counted from the date ``start``, whichever file has the frame."""
    if not any(_is_known(part.series, field) for part in stack.parts()):
        return None
    rows = []
    for row in stack.rows:
        blocks = []
        for series in (part.series for part in row):
            shape = series.planes, series.captures
            values = series.recorded(field, stack.channel, *(slice(0, size) for size in shape)).reshape(shape)
            if start is not None and (own := series.image.acquisition.date) != start:
                values = values + seconds_between(start, own)
            blocks.append(values)
        rows.append(np.concatenate(blocks, axis=1))
    return np.concatenate(rows)


def _depths(stack: Stack) -> Array | None:
    depths = _by_frame(stack, "stage_z")
    if depths is not None and not isinstance(stack.series.image.acquisition.stage_z, np.ndarray):
        depths[1 : stack.series.planes] = np.nan  # one value for a file is that of its first plane
    return None if depths is None else depths[:, :1]


def _file_numbers(stack: Stack, files: Mapping[str, int]) -> Array | None:
    if any(len(part.files) > 1 or part.series.captures > 1 or len(part.header.series) > 1 for part in stack.parts()):
        return None
    numbers = [
        [0 if part.header.is_gap else files[part.files[0].path.rstrip("/")] for part in row] for row in stack.rows
    ]
    return np.repeat(np.array(numbers, np.int32), stack.series.planes, axis=0)


def _single_name(view: View) -> str | None:
    names = view.first.series.image.channels
    return names[0] if len(names) == 1 and list(view.stacks) == [""] and names[0] else None


def _table(sizes: Mapping[str, int], dims: Sequence[str], values: Mapping[Cell, Any], inner: Sequence[str] = ()) -> Any:
    """A coordinate from its value in each cell, or None if all are unknown.

    With ``inner`` dimensions, each value is an array of ``(plane, capture)``.
    """
    if not (known := {cell: value for cell, value in values.items() if value is not None}):
        return None
    own = [dim for dim in inner if dim in sizes]
    if inner:
        shape = [sizes[dim] if dim in own else 1 for dim in ("z", "capture")]
        rows = blank((len(known), *shape), next(iter(known.values())).dtype)
        for row, value in zip(rows, known.values(), strict=True):
            row[: len(value), : value.shape[1]] = value
        if rows.dtype.kind == "f" and np.isnan(rows).all():
            return None
        rows = rows.reshape(len(known), *(sizes[dim] for dim in own))
    else:
        rows = np.array(list(known.values()), object if isinstance(next(iter(known.values())), str) else float)
    return on_grid({dim: sizes[dim] for dim in (*dims, *own)}, dims, np.array(list(known)), rows)


def recorded_coords(views: Mapping[Cell, View], files: Mapping[Cell, str], sizes: Mapping[Any, int]) -> dict[str, Any]:
    """The coordinates of the acquisition metadata. One that no file records is left out.

    Args:
        views, files: Each field of view and its files, one on each line, by its position on the grid of labels.
        sizes: Of the dataset's images.
    """
    dims = (*FOV_DIMS, "channel") if "channel" in sizes else FOV_DIMS
    stacks = {
        (*cell, *([view.channels.index(channel)] if channel else [])): stack
        for cell, view in views.items()
        for channel, stack in view.stacks.items()
    }
    tables: dict[str, xr.Variable | None] = {
        "well": _table(sizes, FOV_DIMS, {cell: view.first.series.image.well or None for cell, view in views.items()}),
        "channel_name": _table(sizes, FOV_DIMS, {cell: _single_name(view) for cell, view in views.items()}),
    }
    if any(_records_anything(stack) for stack in stacks.values()):
        for name, field in _OF_A_FOV.items():
            tables[name] = _table(sizes, FOV_DIMS, {cell: _first(view.first, field) for cell, view in views.items()})
        for name, field in _OF_A_CHANNEL.items():
            tables[name] = _table(sizes, dims, {cell: _first(stack, field) for cell, stack in stacks.items()})
        starts = {cell: _first(view.first, "date") or "" for cell, view in views.items()}
        times = {cell: _by_frame(stack, "time", starts[cell[:3]]) for cell, stack in stacks.items()}
        tables["time_stamp"] = _table(sizes, dims, times, ("z", "capture"))
        tables["stage_z"] = _table(sizes, FOV_DIMS, {cell: _depths(view.first) for cell, view in views.items()}, ["z"])
    # The order of `files` shows which file holds a capture, but not which holds a channel or a plane.
    cut = {cell for cell, view in views.items() if len(view.stacks) > 1 or len(view.first.rows) > 1}
    cut = {cell for cell in cut if "\n" in files[cell]}
    lines = {cell: {path: i for i, path in enumerate(files[cell].split("\n"), 1)} for cell in cut}
    numbers = {cell: _file_numbers(stack, lines[cell[:3]]) for cell, stack in stacks.items() if cell[:3] in cut}
    tables["file_number"] = _table(sizes, dims, numbers, ("z", "capture"))
    coords = {name: table for name, table in tables.items() if table is not None}
    for name in coords.keys() & _UNITS.keys():
        coords[name].attrs = {"units": _UNITS[name]}
    return coords

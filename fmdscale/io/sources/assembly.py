"""Fields of view from files whose names, or a vendor's index, say which channel, plane and capture each holds."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.acquisition import Acquisition, seconds_between, typical_step
from fmdscale.io.sources.catalogue import View
from fmdscale.io.sources.gaps import GAP, HAS_GAPS, Grid, Slot, grids_of
from fmdscale.io.sources.headers import Header, read_header
from fmdscale.io.sources.image import Image, Scale, deferred, widened
from fmdscale.io.sources.naming import claimed_twice, natural_order
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.series import Series
from fmdscale.io.sources.stack import Part, Stack, stacks_of
from fmdscale.kernels.types import Array

_MOST_STAMPS = 64  # files of a stack whose time stamps give its frame interval


class Fov(NamedTuple):
    """The labels of one field of view."""

    modality: str
    sample: str
    name: str  # in which a number may give `fov`
    source: str
    well: str = ""


class Placed(NamedTuple):
    """One series of a file, with the field of view, channel, plane and capture that it belongs to."""

    part: Part
    fov: Fov
    channel: str = ""
    plane: int = 0
    capture: int = 0


def source_of(path: str, part: Part) -> str:
    """The name that identifies a field of view: its path, and its number if the file holds several."""
    image, series = part.series.image, part.header.series
    if image.well and image.name:
        return f"{path}#{image.well}/{image.name}"
    return f"{path}#{part.number + 1}" if len(series) > 1 else path


def with_image(part: Part, change: Callable[[Image], Image]) -> Part:
    """The part with ``change`` applied to the description of its image."""
    series, image = list(part.header.series), change(part.series.image)
    axes = part.series.axes if image.axes == part.series.image.axes else image.axes
    series[part.number] = Series(image, axes, part.series.position)
    return Part(part.header._replace(series=series), part.number)


def _recorded(parts: Sequence[Part], name: str) -> list[object]:
    """A field of `Acquisition` for each of the first files. The second header is read now if it was skipped."""
    values = [part.series.first_recorded(name) for part in parts[:_MOST_STAMPS]]
    header = parts[1].header
    if header.copied_from and values[1] is None:
        values[1] = read_header(header.file, header.axes).series[0].first_recorded(name)
    return list(values)


def with_spacing(rows: Sequence[Sequence[Part]]) -> list[list[Part]]:
    """A stack's files, with the z step and frame interval worked out from their stage positions and dates."""
    first, z, t = rows[0][0].series, math.nan, math.nan
    if len(rows) > 1 and first.first_recorded("stage_z") is not None:
        z = typical_step(_recorded([row[0] for row in rows], "stage_z"))
    if len(rows[0]) > 1 and first.captures == 1 and (start := first.first_recorded("date")):
        t = typical_step([seconds_between(start, str(date)) for date in _recorded(rows[0], "date")])
    spaced = [list(row) for row in rows]
    if not (math.isnan(z) and math.isnan(t)):
        scale = first.image.scale.filled_from(Scale(z=z, t=t))
        spaced[0][0] = with_image(rows[0][0], partial(replace, scale=scale))
    return spaced


def _blank_frames(frame: tuple[int, int], indices: Array) -> Array:
    return np.full((len(indices), *frame), np.nan, np.float32)


def _gap_like(part: Part) -> Part:
    """A part of NaN frames that takes the place of a missing file."""
    if part.series.captures > 1:
        raise InputError(
            f"The stack of {part.header.file} lacks a file of several captures, which would shift the frames after "
            "it. Restore the file, or number the rest anew."
        )
    prepare = deferred(_blank_frames, part.series.frame)
    blank = with_image(part, lambda image: replace(image, prepare=prepare, acquisition=Acquisition()))
    return Part(blank.header._replace(copied_from=None, is_gap=True), part.number)


def _check_lengths(tables: Sequence[Array], parts: Sequence[Part]) -> None:
    """Files that hold several captures must hold as many in each channel and plane, unless they end their stack."""
    lengths: dict[int, int] = {}
    for table in tables:
        for (_, column), index in np.ndenumerate(table):
            part = parts[index]
            if index != GAP and lengths.setdefault(column, part.series.captures) != part.series.captures:
                if len(table) == 1 and all(column >= other.shape[1] - 1 for other in tables):
                    continue
                raise InputError(
                    f"{part.header.file} has {part.series.captures} captures, but the files of its other channels "
                    f"or planes have {lengths[column]}. Restore it, or open the channels apart."
                )


def _view(grid: Grid, parts: Sequence[Part]) -> View:
    fov: Fov = grid.field
    stacks: dict[str, Stack] = {}
    _check_lengths(list(grid.tables.values()), parts)
    for label in sorted(grid.tables, key=natural_order):
        table = grid.tables[label]
        gap = _gap_like(parts[table[table != GAP][0]]) if GAP in table else None
        rows = with_spacing([[gap if gap and i == GAP else parts[i] for i in row] for row in table.tolist()])
        if fov.well:
            rows[0][0] = with_image(rows[0][0], partial(replace, well=fov.well))
        for own, stack in stacks_of(*rows).items():
            stacks["-".join(filter(None, (label, own)))] = stack
    source = f"{fov.source}#{next(iter(stacks))}" if grid.part else fov.source
    return View(fov.modality, fov.sample, fov.name, source, stacks, goes_with=fov.source if grid.part else "")


def _share_channels(views: Sequence[View]) -> None:
    """Give alike fields of view one list of channels, so that one that lacks a channel stays in their group."""

    def kind(view: View) -> tuple[object, ...]:
        return view.first.series.format, view.first.planes, "" in view.stacks

    labels = defaultdict[object, set[str]](set)
    for view in views:
        labels[kind(view)].update(view.stacks)
    for view in views:
        view.channels = tuple(sorted(labels[kind(view)], key=natural_order))


def _slots(files: Sequence[Placed]) -> list[Slot]:
    seen: dict[tuple[object, ...], Header] = {}
    slots = []
    for part, fov, channel, plane, capture in files:
        if (other := seen.setdefault((fov, channel, plane, capture), part.header)) is not part.header:
            raise claimed_twice(other.file, part.header.file.path)
        series = part.series
        slots.append(Slot(fov, channel, plane, capture, (series.frame, series.planes, series.stored_dtype)))
    return slots


def assemble(files: Sequence[Placed], remarks: Remarks) -> list[View]:
    """Join files into stacks. See `gaps` for what becomes of those that are missing."""
    if not files:
        return []
    grids, notes = grids_of(_slots(files))
    parts = [file.part for file in files]
    gapped = [table[table != GAP][0] for grid in grids for table in grid.tables.values() if GAP in table]
    for index, note in [*notes, *((index, f"starts a stack that {HAS_GAPS}") for index in gapped)]:
        remarks.note(parts[index].header.file.path, note)
    if gapped or any(part.series.image.widened_from for part in parts):
        parts = [with_image(part, widened) for part in parts]
    views = [_view(grid, parts) for grid in grids]
    if any(file.channel for file in files):
        _share_channels(views)
    return views

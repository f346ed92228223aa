"""Arranging a file's list of frames into arrays of time, depth and channel, also when some frames are missing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fmdscale.io.lazy import Loader
from fmdscale.io.sources.gaps import GAP, HAS_GAPS, STOPPED, Grid, Slot, grids_of
from fmdscale.io.sources.image import Contents, Image, Prepare, widened
from fmdscale.io.sources.series import MOST_FRAMES
from fmdscale.kernels.types import Array


def _fill_gaps(load: Loader | None, is_taken: Array, frame: tuple[int, int], dtype: np.dtype[Any]) -> Array:
    frames = np.full((len(is_taken), *frame), np.nan, dtype)
    if load:
        frames[is_taken] = load()
    return frames


def _prepare(prepare: Prepare, table: Array, frame: tuple[int, int], dtype: np.dtype[Any], indices: Array) -> Loader:
    numbers = np.broadcast_to(table[*indices.T[: table.ndim]], len(indices))
    rows, is_taken = np.column_stack([numbers, indices[:, table.ndim :]]), numbers != GAP
    if is_taken.all():
        return prepare(rows)
    return partial(_fill_gaps, prepare(rows[is_taken]) if is_taken.any() else None, is_taken, frame, dtype)


def _looked_up(values: Array, table: Array) -> Array:
    if len(values) == 1:
        return values.reshape((*[1] * table.ndim, *values.shape[1:]) or (1,))
    unknown = np.full((1, *values.shape[1:]), "" if values.dtype == object else np.nan, values.dtype)
    return np.asarray(np.concatenate([values, unknown])[table])  # `GAP` picks the last


def _image_of(frames: Image, axes: str, table: Array, **facts: Any) -> Image:
    """An image that looks its frames up in ``table``, which holds their numbers in the list and has these ``axes``."""
    return replace(
        frames,
        prepare=partial(_prepare, frames.prepare, table, frames.frame, frames.dtype),
        axes=axes + frames.axes[1:],
        shape=(*table.shape, *frames.shape[1:]),
        acquisition=frames.acquisition.with_arrays(partial(_looked_up, table=table)),
        **facts,
    )


def _whole_table(indices: Array) -> Array | None:
    """A table of the frames' numbers at their indices, or None unless they fill an array with no gap or repeat."""
    if not indices.size:
        return np.zeros((), int)
    places = indices - indices.min(axis=0)
    shape = (places.max(axis=0) + 1).tolist()
    if math.prod(shape) != len(indices):
        return None
    table = np.full(math.prod(shape), GAP)
    table[np.ravel_multi_index(tuple(places.T), shape)] = np.arange(len(indices))
    return None if GAP in table else table.reshape(shape)


def _columns(axes: str, indices: Array, letters: str) -> Array:
    return indices[:, [i for i, axis in enumerate(axes) if axis in letters]]


def _counted(columns: Array) -> list[int]:
    """Indices along several axes, flattened into one index. The last axis runs fastest."""
    padded = np.column_stack([np.zeros(len(columns), int), columns - columns.min(axis=0)])
    return list(np.ravel_multi_index(tuple(padded.T), padded.max(axis=0) + 1).tolist())


def _channel_labels(channels: Sequence[tuple[int, ...]], names: Sequence[str]) -> dict[tuple[int, ...], str]:
    """The name or number along the first channel axis, with the numbers along any other that varies."""
    varying = [i for i, column in enumerate(zip(*channels, strict=True)) if len(set(column)) > 1]
    if not (all(names) and len(set(names)) == len(names)):
        names = [f"{i} {name}".strip() for i, name in enumerate(names)]
    named = {(0, index): name for index, name in enumerate(names)}
    return {channel: "-".join(named.get((i, channel[i]), str(channel[i])) for i in varying) for channel in channels}


def _equally_long(grid: Grid, notes: list[str]) -> Array:
    """Stack the channels' tables as (capture, plane, channel). Shorter channels are padded with `GAP`."""
    tables = [grid.tables[channel] for channel in sorted(grid.tables)]
    lengths = [table.shape[1] for table in tables]
    length = max(lengths)
    if length == min(lengths) + 1 and length > 2:
        notes.append(STOPPED)
        length -= 1
    padded = [np.pad(table, ((0, 0), (0, length)), constant_values=GAP)[:, :length] for table in tables]
    return np.stack(padded).T


def _uneven(frames: Image, axes: str, indices: Array) -> Contents:
    """One image for each position and kind of channel, from frames that do not fill one array."""
    fields, channels = (list(map(tuple, _columns(axes, indices, letter).tolist())) for letter in "PC")
    planes, captures = (_counted(_columns(axes, indices, letters)) for letters in ("Z", "TQ"))
    grids, remarks = grids_of(list(map(Slot, fields, channels, planes, captures)))
    notes, labels = [note for _, note in remarks], _channel_labels(sorted(set(channels)), frames.channels)
    grids.sort(key=lambda grid: grid.field)
    tables = [_equally_long(grid, notes) for grid in grids]
    if any(GAP in table for table in tables):
        notes.append(HAS_GAPS)
        frames = widened(frames)
    images = []
    for grid, table in zip(grids, tables, strict=True):
        if "C" in axes:
            names = tuple(labels[channel] for channel in sorted(grid.tables))
            is_partial = len(names) < len(labels)
            images.append(_image_of(frames, "TZC", table, channels=names, lacks_channels=is_partial, part=grid.part))
        else:
            images.append(_image_of(frames, "TZ", table[..., 0]))
    return Contents(images, notes)


def arranged(frames: Image, axes: str, indices: Any, planned: int = 0) -> Contents:
    """Put each frame in its place.

    Args:
        frames: An image whose first axis lists the frames that exist. Its channel names go with the first C of `axes`.
        axes: The axes that the list runs through.
        indices: For each frame, its index along each of those axes.
        planned: How many frames the file's header claims.
    """
    if planned > max(MOST_FRAMES, count := frames.shape[0]):
        raise ValueError(f"it is truncated or damaged, with {count} of the {planned} frames that its header claims")
    places = np.asarray(indices, np.int64).reshape(count, len(axes))
    if (table := _whole_table(places)) is None:
        contents = _uneven(frames, axes, places)
    else:
        along_c = places[:, axes.index("C")] if "C" in axes else np.array([0, len(frames.channels)])
        contents = Contents(
            [_image_of(frames, axes, table, channels=frames.channels[along_c.min() : along_c.max() + 1])]
        )
    if planned and planned != len(places):
        contents.notes.insert(0, f"has {len(places):,} frames, where its header claims {planned:,}. They are read.")
    return contents


def in_written_order(count: int, shape: Sequence[int]) -> Array:
    """The indices of an array's first ``count`` frames. Its outermost axis longer than 1 grows if they do not fit."""
    sizes = list(shape)
    slowest = next((i for i, size in enumerate(sizes) if size > 1), 0)
    sizes[slowest] = count
    return np.stack(np.unravel_index(np.arange(count), sizes), axis=-1)

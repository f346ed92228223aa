"""Questions about a dataset that need no pixels: its main images, its stacks' lengths and sources, and summaries."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.grids import cells_of, is_sparse, rows_of, unique_cells
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.messages import plural, readable_bytes
from fmdscale.schema import STACK_DIM, image_names, stack_dims, stack_namer


def main_images(dataset: xr.Dataset) -> xr.DataArray:
    """The variable that commands work on: ``raw``, or a result's only one."""
    names = image_names(dataset)
    if not names:
        raise InputError("The source holds no images, only tables.")
    return dataset["raw" if "raw" in names else names[0]]


def captures_of(images: xr.DataArray) -> xr.DataArray:
    """How many captures each stack has; 0 where it is absent."""
    lineage = lineage_of(images)
    counts = lineage.captures
    if counts is None:
        counts = xr.Variable(lineage.ids.dims, np.full(lineage.ids.shape, images.sizes.get("capture", 1)))
    return xr.DataArray(counts, {dim: images[dim].variable for dim in counts.dims if dim in images.indexes})


def stack_list(captures: xr.DataArray) -> tuple[Array, Array]:
    """The position of each stack that has captures, and how many it has."""
    cells = cells_of(captures.variable, captures.dims)
    return cells, rows_of(captures.variable, captures.dims, cells)


def without_sparse_grid(tables: xr.Dataset) -> xr.Dataset:
    """Make tables dense. If their grid is sparse, one dimension of the stacks' names replaces its dimensions."""
    if not (sparse := [table for table in tables.data_vars.values() if is_sparse(table)]):
        return tables
    dims = max((stack_dims(table.dims) for table in sparse), key=len)
    held = [cells_of(table.variable, dims) for table in tables.data_vars.values() if set(dims) <= set(table.dims)]
    cells, name_of = unique_cells(np.concatenate(held))[0], stack_namer(tables, dims)
    listed = {
        name: ((STACK_DIM, *(dim for dim in table.dims if dim not in dims)), rows_of(table, dims, cells))
        for name, table in tables.variables.items()
        if set(table.dims) & set(dims)
    }
    result = tables.drop_dims(dims).assign(listed).set_coords([name for name in listed if name in tables.coords])
    return result.assign_coords({STACK_DIM: np.array(list(map(name_of, cells)), object)})


def free_numbers(wanted: Sequence[tuple[Any, Any, int]], taken: Iterable[tuple[Any, Any, int]]) -> list[int]:
    """Number new FOVs, given as (modality, sample, number). Each keeps its number if that is free."""
    taken, last = set(taken), dict[tuple[Any, Any], int]()
    for modality, sample, number in (*taken, *wanted):
        last[modality, sample] = max(last.get((modality, sample), 0), number)
    numbers = []
    for fov in wanted:
        last[fov[:2]] += fov in taken
        numbers.append(last[fov[:2]] if fov in taken else fov[2])
    return numbers


def sources_of(labelled: xr.DataArray | xr.Dataset, sizes: Mapping[Any, int]) -> Array:
    """On a grid of stacks, the file that each came from. It is empty where that is unknown, or not one file."""
    source = labelled.coords.variables.get("source")
    if source is None or not set(source.dims) <= set(sizes):
        source = xr.Variable((), "")
    return np.asarray(source.set_dims(dict(sizes)))


def source_paths(labelled: xr.DataArray | xr.Dataset, dims: Sequence[str], cells: Array) -> list[str]:
    """The source file of the stack at each cell, or an empty string. Unlike `sources_of`, it fills no grid."""
    source = labelled.coords.variables.get("source")
    if source is None or source.chunks is not None or not set(source.dims) <= set(dims):
        return [""] * len(cells)
    return list(map(str, rows_of(source, dims, cells)))


def stored_dtype(images: xr.DataArray) -> np.dtype[Any]:
    """The pixel type in the files or the archive, before masking turned it into floats."""
    dtype: np.dtype[Any] = np.dtype(images.encoding.get("stored_dtype", images.dtype))
    return dtype


def describe_groups(groups: Mapping[str, xr.Dataset]) -> Iterator[str]:
    """A line for each image variable, with its numbers of stacks and frames, its format and its size."""
    for group, dataset in groups.items():
        for name in image_names(dataset):
            images, dtype = dataset[name], stored_dtype(dataset[name])
            captures = stack_list(captures_of(images))[1]
            frames, (height, width) = (
                int(captures.sum()) * images.sizes.get("z", 1),
                (images.sizes[dim] for dim in "yx"),
            )
            counts = f"{plural(len(captures), 'stack')}, {plural(frames, 'frame')}"
            size = readable_bytes(frames * height * width * dtype.itemsize)
            yield f"{f'{group}/' if len(groups) > 1 else ''}{name}: {counts} of {height}x{width} {dtype}, {size}"


def describe_layout(groups: Mapping[str, xr.Dataset]) -> Iterator[str]:
    """Lines that give each group's dimensions, and the operations that made it."""
    for group, dataset in groups.items():
        images, prefix = main_images(dataset), f"{group}: " if len(groups) > 1 else ""
        yield f"{prefix}{images.name}({', '.join(f'{dim}: {size}' for dim, size in images.sizes.items())})"
        for step in images.attrs.get("recipe", ()):
            settings = ", ".join(f"{name}={value}" for name, value in step.items() if name not in ("operation", "with"))
            yield f"{prefix}made by {step['operation']}({settings})"


def contents_table(groups: Mapping[str, xr.Dataset]) -> pd.DataFrame:
    """The table of ``fmdscale info``: a row for each modality and sample of each group."""
    tables = []
    for group, dataset in groups.items():
        images = main_images(dataset)
        counts = captures_of(images)
        at, captures = stack_list(counts)
        columns: dict[str, Any] = {"modality": 0, "sample": 0, "fov": 0, "pixel_size": np.nan}
        for name in columns.keys() & {*images.coords, *counts.dims}:
            values = rows_of(images[name].variable, counts.dims, at)
            columns[name] = values.reshape(len(at), math.prod(values.shape[1:]))[:, 0]
        stacks = pd.DataFrame(columns | {"captures": captures})
        cells = stacks.groupby(["modality", "sample"], sort=False).agg(
            fovs=("fov", "nunique"),
            stacks=("fov", "size"),
            fewest_captures=("captures", "min"),
            most_captures=("captures", "max"),
            pixel_size=("pixel_size", "median"),
        )
        frame = {
            "planes": images.sizes.get("z", 1),
            "y": images.sizes["y"],
            "x": images.sizes["x"],
            "dtype": stored_dtype(images).name,
        }
        tables.append(cells.reset_index().assign(**frame, group=group))
    return pd.concat(tables, ignore_index=True)

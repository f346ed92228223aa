"""What datasets hold, in words and figures. Nothing here reads a pixel."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.messages import plural, readable_bytes
from fmdscale.schema import FOV_DIMS, image_names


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


def sources_of(labelled: xr.DataArray | xr.Dataset, sizes: Mapping[Any, int]) -> Array:
    """On a grid of stacks, the file that each came from. It is empty where that is unknown, or not one file."""
    source = labelled.coords.variables.get("source")
    if source is None or not set(source.dims) <= set(sizes):
        source = xr.Variable((), "")
    return np.asarray(source.set_dims(dict(sizes)))


def stored_dtype(images: xr.DataArray) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(images.encoding.get("stored_dtype", images.dtype))
    return dtype


def describe_groups(groups: Mapping[str, xr.Dataset]) -> Iterator[str]:
    for group, dataset in groups.items():
        for name in image_names(dataset):
            images, dtype = dataset[name], stored_dtype(dataset[name])
            captures = captures_of(images).values
            frames, (height, width) = (
                int(captures.sum()) * images.sizes.get("z", 1),
                (images.sizes[dim] for dim in "yx"),
            )
            counts = f"{plural(int(np.count_nonzero(captures)), 'stack')}, {plural(frames, 'frame')}"
            size = readable_bytes(frames * height * width * dtype.itemsize)
            yield f"{f'{group}/' if len(groups) > 1 else ''}{name}: {counts} of {height}x{width} {dtype}, {size}"


def describe_layout(groups: Mapping[str, xr.Dataset]) -> Iterator[str]:
    for group, dataset in groups.items():
        images, prefix = main_images(dataset), f"{group}: " if len(groups) > 1 else ""
        yield f"{prefix}{images.name}({', '.join(f'{dim}: {size}' for dim, size in images.sizes.items())})"
        for step in images.attrs.get("recipe", ()):
            settings = ", ".join(f"{name}={value}" for name, value in step.items() if name not in ("operation", "with"))
            yield f"{prefix}made by {step['operation']}({settings})"


def contents_table(groups: Mapping[str, xr.Dataset]) -> pd.DataFrame:
    """A row for each modality and sample of each group."""
    tables = []
    for group, dataset in groups.items():
        images = main_images(dataset)
        counts = captures_of(images).expand_dims([dim for dim in FOV_DIMS if dim not in images.dims])
        sizes = images.coords.get("pixel_size", xr.DataArray(np.nan)).reset_coords(drop=True)
        stacks = (
            xr.Dataset({"captures": counts, "pixel_size": sizes}).to_dataframe().reset_index().query("captures > 0")
        )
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

"""An archive or a result as lazy napari layers, one for each channel."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.grids import cells_of, rows_of
from fmdscale.io.opening import is_store, open_groups
from fmdscale.io.storage.location import Location
from fmdscale.io.writers.colours import display_colours
from fmdscale.io.writers.image_info import Channel
from fmdscale.lineage import lineage_of
from fmdscale.schema import FRAME_DIMS, image_names

Layer = tuple[Any, dict[str, Any], str]

DIMS_KEY = "fmdscale_dims"  # in a layer's metadata
_SHOWN_PERCENTILES = (0.1, 99.9)


def _first_known(images: xr.DataArray, name: str, default: Any) -> Any:
    """A coordinate's value for the first stack that has one. A layer has one scale and one colour for all."""
    if name not in images.coords:
        return default
    table = images[name].variable
    table = table if table.ndim else table.set_dims("stack")
    known = cells_of(table, table.dims)
    return rows_of(table, table.dims, known[:1]).tolist()[0] if len(known) else default


def _contrast_limits(frame: xr.DataArray) -> list[float]:
    values = frame.values[np.isfinite(frame.values)]
    low, high = np.percentile(values, _SHOWN_PERCENTILES).tolist() if values.size else (0, 1)
    return [low, high if high > low else low + 1]


def _layer(images: xr.DataArray, name: str, colour: str) -> Layer:
    lineage = lineage_of(images)
    first = dict(zip(lineage.ids.dims, lineage.cells[0].tolist(), strict=True))
    frame = images.isel(first | {"capture": 0, "z": images.sizes.get("z", 1) // 2}, missing_dims="ignore").compute()
    pixel = _first_known(images, "pixel_size", math.nan)
    steps = {
        "x": pixel,
        "y": pixel * _first_known(images, "pixel_aspect", 1),
        "z": _first_known(images, "z_step", pixel),
    }
    images = images.squeeze([dim for dim, size in images.sizes.items() if size == 1 and dim not in FRAME_DIMS])
    images = images.transpose(..., "capture", "z", *FRAME_DIMS, missing_dims="ignore")
    dims = list(map(str, images.dims))
    options = {
        "name": name,
        "scale": [steps.get(dim, 1) if math.isfinite(pixel) else 1 for dim in dims],
        "units": ["um" if dim in steps and math.isfinite(pixel) else "pixel" for dim in dims],
        "axis_labels": dims,
        "colormap": f"#{colour}",
        "blending": "additive",
        "contrast_limits": _contrast_limits(frame),
        "rgb": False,
        "metadata": {DIMS_KEY: dims},
    }
    return images.data, options, "image"


def _layers_of(images: xr.DataArray, title: str) -> Iterator[Layer]:
    labels = images["channel"].values.tolist() if "channel" in images.dims else [""]
    parts = [images.isel(channel=i, missing_dims="ignore") for i in range(len(labels))]
    channels = [
        Channel(str(label), _first_known(part, "channel_colour", ""), emission=_first_known(part, "emission", None))
        for label, part in zip(labels, parts, strict=True)
    ]
    for part, channel, colour in zip(parts, channels, display_colours(channels), strict=True):
        if len(lineage_of(part).cells):
            yield _layer(part, f"{title} {channel.name}".strip(), colour)


def read_layers(path: str) -> list[Layer]:
    """Open a store as lazy layers, with sliders for FOVs, captures and planes. One frame sets each one's contrast."""
    groups = open_groups(path)
    return [
        layer
        for group, dataset in groups.items()
        for name in image_names(dataset)
        for layer in _layers_of(dataset[name], f"{name} {group}" if len(groups) > 1 else name)
    ]


def get_reader(path: str | list[str]) -> Callable[[str], list[Layer]] | None:
    """napari's hook for each Zarr store: `read_layers` for ours, and None to leave any other to its own plugin."""
    return read_layers if isinstance(path, str) and is_store(Location.of(path)) else None

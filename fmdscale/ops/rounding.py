"""Images as integers."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.kernels.rounding import count_clipped, round_frame
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import finish
from fmdscale.schema import FRAME_DIMS, block_shape, image_names

_TYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32")
_COUNT_SUFFIX = "_clipped"


def integer_type(dtype: Any) -> np.dtype[Any]:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in _TYPES:
        raise InputError(f"Cannot round to {name}. Choose from: {', '.join(_TYPES)}; or leave it out to keep the type.")
    native: np.dtype[Any] = np.dtype(name)
    return native


def _round_if_captured(frame: Array, captured: bool, dtype: np.dtype[Any]) -> Array | int:
    return round_frame(frame, dtype) if captured else 0


def _captured(images: xr.DataArray) -> xr.Variable:
    """False for the frames that only pad a ragged archive, and which no store holds."""
    captures = lineage_of(images).captures
    if captures is None:
        return xr.Variable((), True)
    return captures > (xr.Variable("capture", np.arange(images.sizes["capture"])) if "capture" in images.dims else 0)


def with_integers(dataset: xr.Dataset, dtype: np.dtype[Any]) -> xr.Dataset:
    """Lazily, each image variable rounded, and beside it ``NAME_clipped``: each frame's pixels out of range."""
    variables = {}
    for name in image_names(dataset):
        images = dataset[name]
        images = images.chunk(block_shape(images.sizes)) if images.chunks is None else images
        frames, frame = Operand(images, FRAME_DIMS), {dim: images.sizes[dim] for dim in FRAME_DIMS}
        operands = [frames, Operand(_captured(images))]
        values = map_frames("round", partial(_round_if_captured, dtype=dtype), operands, frame, dtype, key=dtype)
        variables[name] = finish(values, images, name, {"operation": "round", "dtype": dtype.name}).variable
        variables[name].attrs = images.attrs
        counts = map_frames("count_clipped", partial(count_clipped, dtype=dtype), [frames], {}, np.int64, key=dtype)
        variables[name + _COUNT_SUFFIX] = counts
    return dataset.assign(variables)


def total_clipped(tables: xr.Dataset) -> int:
    return sum(int(table.sum()) for name, table in tables.data_vars.items() if str(name).endswith(_COUNT_SUFFIX))

"""The names of the dimensions and coordinates, and how a stack is divided into blocks.

A frame is one image. A capture is one time point. A stack is all the captures and planes of one field of view (FOV) in
one channel. A block is the part of a stack that one task computes, and a shard is the file that stores it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from fmdscale.errors import InputError

FOV_DIMS = ("modality", "sample", "fov")
FRAME_DIMS = ("y", "x")
SERIES_DIMS = ("z", "capture")  # along which the frames of one stack lie
FOV_FACTS = ("source", "files", "captures", "pixel_size", "pixel_aspect", "z_step", "frame_interval")  # coordinates
# Further coordinates, each of which a dataset has only if its files record it.
RECORDED = (
    *("well", "date", "stage_x", "stage_y", "stage_z", "objective", "magnification", "numerical_aperture"),
    *("channel_name", "channel_colour", "excitation", "emission", "exposure", "time_stamp", "file_number"),
)
STACK_DIM = "stack_name"  # takes the place of all stack dimensions in a list of stacks
SPECTRUM_DIMS = ("frequency_y", "frequency_x")

HELD_OUT_FOV = 19  # the field of view that the FMD paper tests on, and never trains on

MAX_FRAME_PIXELS = 2**28
_BLOCK_PIXELS = 2**24  # 64 MiB as float32
_BLOCK_FRAMES = 4096


def stack_dims(dims: Iterable[Hashable]) -> tuple[str, ...]:
    """The dimensions that tell stacks apart: modality, sample and FOV first, then others such as channel."""
    others = [str(dim) for dim in dims if dim not in (*SERIES_DIMS, *FRAME_DIMS, *SPECTRUM_DIMS, "axis")]
    return (*(dim for dim in FOV_DIMS if dim in others), *(dim for dim in others if dim not in FOV_DIMS))


def stored_order(dims: Iterable[Hashable]) -> tuple[str, ...]:
    """The dimensions in the order that an archive stores them."""
    dims = tuple(dims)
    return (*stack_dims(dims), *(dim for dim in (*SERIES_DIMS, *FRAME_DIMS) if dim in dims))


def is_image(dims: Iterable[Hashable]) -> bool:
    return set(FRAME_DIMS) <= set(dims)


def image_names(dataset: Any) -> list[str]:
    return [str(name) for name, variable in dataset.data_vars.items() if is_image(variable.dims)]


def block_shape(sizes: Mapping[Any, int]) -> dict[str, int]:
    """The size of a block along each dimension. It holds whole frames of one stack, which is cut into equal parts."""
    shape = dict.fromkeys(stack_dims(sizes), 1) | {dim: sizes[dim] for dim in FRAME_DIMS}
    room = min(max(_BLOCK_PIXELS // max(sizes["y"] * sizes["x"], 1), 1), _BLOCK_FRAMES)
    for dim in reversed(SERIES_DIMS):
        if dim in sizes:
            shape[dim] = math.ceil(sizes[dim] / math.ceil(sizes[dim] / room))
            room //= shape[dim]
    return {str(dim): shape[dim] for dim in sizes}


def check_frame_size(height: int, width: int, what: object) -> None:
    if not 0 < height * width <= MAX_FRAME_PIXELS:
        raise InputError(
            f"{what}: frames are {height}x{width}, and must hold from 1 to 2^28 pixels. Crop or tile them."
        )


def describe_stack(labels: Mapping[Any, Any]) -> str:
    return ", ".join(f"{dim}={label}" for dim, label in labels.items()) or "the stack"


def _stack_name(labels: Mapping[Any, Any], stack: Sequence[int]) -> str:
    pairs = zip(labels.items(), stack, strict=True)
    if list(labels) == [STACK_DIM] and labels[STACK_DIM] is not None:
        return str(labels[STACK_DIM][stack[0]])
    return describe_stack({dim: at if own is None else own[at] for (dim, own), at in pairs})


def stack_namer(labelled: Any, dims: Iterable[Hashable]) -> Callable[[Sequence[int]], str]:
    """A function from a stack's position along ``dims`` in a DataArray or Dataset to its labels in words."""
    return partial(_stack_name, {dim: labelled[dim].values if dim in labelled.indexes else None for dim in dims})

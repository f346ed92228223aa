"""Drift between captures."""

from typing import Any

import numpy as np
import xarray as xr

from fmdscale.kernels.registration import Template, find_shift, make_template, move_back
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import Images, finish, labelled, require_captures, same_kind
from fmdscale.ops.rereading import read_again
from fmdscale.ops.sampling import sample_stacks
from fmdscale.schema import FRAME_DIMS


def _template(sample: Array) -> Template:
    return make_template(sample[0])


def _about_mean(shifts: Array) -> Array:
    known = shifts[~np.isnan(shifts[:, 0])]
    return shifts - known.mean(axis=0) if len(known) else shifts


def _shifts(images: xr.DataArray) -> xr.Variable:
    sample = sample_stacks(images, ["capture"], images.sizes, whole_frames=True)
    template = map_frames("template", _template, [sample], {}, object)
    frames = read_again(images.variable, ["capture"])
    shifts = map_frames("shift", find_shift, [Operand(frames, FRAME_DIMS), Operand(template)], {"axis": 2}, float)
    out = {"capture": images.sizes["capture"], "axis": 2}
    return map_frames("drift", _about_mean, [Operand(shifts, list(out))], out, float)


def drift(images: Images, *, axes: str | None = None) -> Images:
    """How far each capture's scene lies from the stack's mean position, in pixels, along ``axis`` y and x.

    Frames under 32 pixels a side, or with too little of the scene to place them, give NaN.
    Of a larger frame than 1024x1024, the middle counts.
    """
    array = labelled(images, axes=axes)
    require_captures(array, 2, "Drift")
    result = finish(_shifts(array), array, "drift", {"operation": "drift"})
    return same_kind(result.assign_coords(axis=list(FRAME_DIMS)), images, axes)


def aligned(images: xr.DataArray) -> Any:
    """The captures moved by whole pixels to their mean position."""
    operands = [Operand(images, FRAME_DIMS), Operand(_shifts(images), ["axis"])]
    moved = map_frames("align", move_back, operands, {dim: images.sizes[dim] for dim in FRAME_DIMS}, np.float32)
    return finish(moved, images, "aligned", {"operation": "align"})

"""Measuring the drift between captures, and undoing it."""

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
    """Measure how far the scene in each capture lies from its mean position in the stack.

    ``images`` and ``axes`` are as for `denoise`, with at least two captures. Of a frame over 1024x1024 pixels, only the
    middle is used.

    Returns:
        Each frame's shift in pixels, with a last dimension ``axis`` for y and x. It is NaN for frames under 32 pixels a
        side, and for those with too little structure to locate.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> scene = fs.simulate("puncta", shape=(64, 64)).reference.values[0, 0, 0]
        >>> fs.drift(np.stack([scene, np.roll(scene, (2, -4), axis=(0, 1))])).round().tolist()
        [[-1.0, 2.0], [1.0, -2.0]]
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

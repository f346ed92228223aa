"""Reading a fixed, bounded part of each stack, through tasks of its own where that saves memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.kernels.estimators.subset import sampled_captures, sampled_planes, sampled_rows
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand, blocks_along, map_frames
from fmdscale.ops.rereading import read_again
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS


def series_labels(images: xr.DataArray, dim: str) -> xr.Variable:
    """What tells frames apart along z or capture: their labels if those are numbers, else their positions."""
    if dim in images.coords and images[dim].dtype.kind in "iuf":
        return xr.Variable(images[dim].dims, images[dim].values.astype(float))
    return xr.Variable(dim, np.arange(images.sizes[dim], dtype=float)) if dim in images.dims else xr.Variable((), 0.0)


def _take(block: Array, axes: tuple[slice | None, ...], picks: Sequence[Array]) -> Array:
    return np.asarray(block[axes][np.ix_(*picks)])


def sample_stacks(
    images: xr.DataArray, pooled: Sequence[str], sizes: Mapping[Any, int], whole_frames: bool = False
) -> Operand:
    """The sample as ``(plane, capture, y, x)``, of which only pooled dimensions are longer than 1.

    Args:
        sizes: Of the stacks that are being measured. ``images`` may be their reference, with fewer dimensions.
    """
    picks = {"z": sampled_planes(sizes.get("z", 1)), "capture": sampled_captures(sizes.get("capture", 1))}
    picks = {dim: at for dim, at in picks.items() if dim in pooled and dim in images.dims}
    picks["y"] = np.arange(sizes["y"]) if whole_frames else sampled_rows(sizes["y"], sizes["x"])
    split = [dim for dim in pooled if dim in images.dims and len(blocks_along(images, dim)) > 1]
    frames = read_again(images.variable, split)
    if early := {dim: picks[dim] for dim in split if dim in picks}:
        frames = frames.isel(early)
        if len(picks["y"]) < sizes["y"]:  # large frames are cut down before they are gathered
            rows, early["y"] = {"y": len(picks["y"]), "x": sizes["x"]}, picks["y"]
            frames = map_frames(
                "rows",
                partial(_take, axes=(), picks=[picks["y"]]),
                [Operand(frames, FRAME_DIMS)],
                rows,
                frames.dtype,
            )
        picks |= {dim: np.arange(len(at)) for dim, at in early.items()}
    axes = tuple(slice(None) if dim in picks else None for dim in SERIES_DIMS)
    chosen = [picks.get(dim, np.zeros(1, int)) for dim in (*SERIES_DIMS, "y")]
    out = dict(zip(("sampled_z", "sampled_capture", "sampled_y", "x"), (*map(len, chosen), sizes["x"]), strict=True))
    core = [dim for dim in (*SERIES_DIMS, *FRAME_DIMS) if dim in picks or dim == "x"]
    return Operand(
        map_frames(
            "sample",
            partial(_take, axes=axes, picks=chosen),
            [Operand(frames, core)],
            out,
            frames.dtype,
            key=out,
        ),
        list(out),
    )

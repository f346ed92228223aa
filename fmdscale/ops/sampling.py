"""Reading stacks in order to measure them, through tasks of their own where that saves memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.estimators.series import Run, crop_run, measure_noise, measure_series
from fmdscale.kernels.estimators.skimming import as_skimmed
from fmdscale.kernels.estimators.subset import RUN, sampled_captures, sampled_planes, sampled_rows, sampled_runs
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand, blocks_along, map_frames
from fmdscale.ops.halos import overlapping
from fmdscale.ops.rereading import read_again
from fmdscale.ops.summaries import summaries_of
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, block_shape

_MOST_BLOCKS = 16


def series_labels(images: xr.DataArray, dim: str) -> xr.Variable:
    """What tells frames apart along z or capture: their labels if those are numbers, else their positions."""
    if dim in images.coords and images[dim].dtype.kind in "iuf":
        labels = images[dim].values.astype(float)
        if len(np.unique(labels[np.isfinite(labels)])) == labels.size:
            return xr.Variable(images[dim].dims, labels)
    return xr.Variable(dim, np.arange(images.sizes[dim], dtype=float)) if dim in images.dims else xr.Variable((), 0.0)


def bounded_part(images: xr.DataArray) -> xr.DataArray:
    """The stacks or, if they have many blocks, only some runs of captures, evenly spread."""
    if "capture" not in images.dims or len(blocks_along(images, "capture")) <= _MOST_BLOCKS:
        return images
    starts = np.linspace(0, images.sizes["capture"] - RUN, _MOST_BLOCKS // 2).astype(int) // RUN * RUN
    return images.isel(capture=np.add.outer(np.unique(starts), np.arange(RUN)).ravel())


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


def _measure_whole(stack: Array, axes: tuple[slice | None, ...], estimator: str, labels: Sequence[Array]) -> Evidence:
    return measure_noise(stack[axes], estimator, labels)


def _crop(frames: Array, places: Array, along: str, plane: Array) -> Array:
    start, run = int(places[0]), np.empty(1, object)
    run[0] = Run(along, int(plane), range(start, start + len(frames)), partial(_given, crop_run(frames, start)))
    return run


def _given(value: Any) -> Any:
    return value


def _runs_along(frames: xr.Variable, along: str, pooled: Sequence[str]) -> Operand:
    """Each sampled run, cropped in a task of its own."""
    runs = sampled_runs(frames.sizes[along], frames.sizes["y"], frames.sizes["x"])
    places, plane = np.concatenate(runs), xr.Variable((), 0)
    held = {along: list(map(np.asarray, runs))}
    if along == "z" and "capture" in pooled:
        held["capture"] = [np.arange(1)]
    elif along == "capture" and "z" in pooled:
        plane = xr.Variable("z", sampled_planes(frames.sizes["z"]))
        held["z"] = list(plane.values[:, None])
    operands = [
        Operand(overlapping(frames, held), (along, *FRAME_DIMS)),
        Operand(xr.Variable(along, places).chunk({along: tuple(map(len, runs))}), [along]),
        Operand(xr.Variable((), along)),
        Operand(plane),
    ]
    out = {along: (1,) * len(runs)}
    cropped = map_frames("crop_run", _crop, operands, out, object, along=[along], shape=_one_run)
    return Operand(cropped, [dim for dim in pooled if dim in cropped.dims])


def _one_run(*_: Array) -> tuple[int, ...]:
    return (1,)


def _measure_parts(
    summaries: Array, *runs: Array, axes: tuple[slice | None, ...], estimator: str, labels: Sequence[Array], pixels: int
) -> Evidence:
    return measure_series(
        as_skimmed(summaries[axes], pixels), [run for some in runs for run in some.flat], estimator, labels
    )


def measure_stacks(images: xr.DataArray, pooled: Sequence[str], estimator: str) -> xr.Variable:
    """Each stack's `Evidence`, by an estimator that needs no reference.

    A stack of several blocks is never held whole: each frame leaves a summary, and each sampled run
    a crop. The result is that of measuring it in one piece.
    """
    series = [dim for dim in SERIES_DIMS if dim in pooled and dim in images.dims]
    labels = [series_labels(images, dim).values if dim in series else np.zeros(1) for dim in SERIES_DIMS]
    axes = tuple(slice(None) if dim in series else None for dim in SERIES_DIMS)
    options: dict[str, Any] = {"axes": axes, "estimator": estimator, "labels": labels}
    key = estimator, labels
    frames = images.variable
    if frames.chunks is not None and any(len(blocks_along(frames, dim)) > 1 for dim in FRAME_DIMS):
        frames = frames.chunk(block_shape(frames.sizes))
    if not (split := [dim for dim in series if len(blocks_along(frames, dim)) > 1]):
        whole = [Operand(frames, [*series, *FRAME_DIMS])]
        return map_frames("measure_noise", partial(_measure_whole, **options), whole, {}, object, key=key)
    parts, pixels = [summaries_of(frames, series, split)], frames.sizes["y"] * frames.sizes["x"]
    frames = read_again(frames, split)
    for dim in series:
        if frames.sizes[dim] > 1:
            frames = read_again(frames, split)  # a block that two passes shared would wait in memory for the second
            parts.append(_runs_along(frames, dim, series))
    return map_frames("measure_noise", partial(_measure_parts, **options, pixels=pixels), parts, {}, object, key=key)

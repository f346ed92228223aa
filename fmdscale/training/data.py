"""Which parts of an archive a network learns from, and which it is validated on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale.cluster.dask_internals import compute_block, graph_of
from fmdscale.datasets import main_images, stored_dtype
from fmdscale.errors import InputError
from fmdscale.kernels.estimators.blind import distinct_frames
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.nets.sampler import Scene
from fmdscale.ops.camera import is_corrected
from fmdscale.ops.halos import overlapping
from fmdscale.ops.images import require_captures
from fmdscale.ops.neighbours import is_along_time
from fmdscale.progress import note
from fmdscale.schema import FRAME_DIMS, HELD_OUT_FOV, SERIES_DIMS, block_shape, stack_dims, stored_order
from fmdscale.training.stillness import LONGEST_STILL, SurveyedStack, only_still, survey_stacks

_MOST_VALIDATION_BLOCKS = 12
_SHORTEST_RUN = 4
_LONGEST_MOVIE, _MOVIE_PIXELS = 256, 2**27  # of one run of a movie


class _Run(NamedTuple):
    """Consecutive frames of one stack, along time or depth."""

    fov: Any
    block: Scene
    shape: tuple[int, int]


class Split(NamedTuple):
    """The blocks to train on and those to validate on, with what the run needs to know about them."""

    training: list[Scene]
    validation: list[Scene]
    smallest_side: int
    peak: float | None
    ids: list[int]
    in_context: bool


def _load(graph: Any, key: Any, length: int, still_dtype: np.dtype[Any] | None, rows: slice = slice(None)) -> Array:
    """Of a still scene, only the captures that are distinct and whole."""
    block = compute_block(graph, key)
    frames = block.reshape(-1, *block.shape[-2:])[:length, rows]
    if still_dtype is None:
        return np.asarray(frames)
    whole = [frame for frame in distinct_frames(frames) if np.isfinite(frame).all()]
    return np.array(whole, still_dtype).reshape(len(whole), *frames.shape[1:])


def _runs(images: xr.DataArray, stacks: Sequence[SurveyedStack], along: str, in_context: bool) -> Iterator[_Run]:
    if not stacks:
        return
    frame, size = (images.sizes["y"], images.sizes["x"]), images.sizes[along]
    longest = min(_MOVIE_PIXELS // math.prod(frame), _LONGEST_MOVIE) if in_context else block_shape(images.sizes)[along]
    count = math.ceil(size / max(longest, _SHORTEST_RUN))
    held = {
        dim: np.array_split(np.arange(images.sizes[dim]), count if dim == along else images.sizes[dim])
        for dim in SERIES_DIMS
        if dim in images.dims
    }
    whole = dict.fromkeys(stack_dims(images.dims), 1) | dict.fromkeys(FRAME_DIMS, -1)
    array = overlapping(images, held).transpose(*stored_order(images.dims)).chunk(whole).data
    graph, compact = graph_of([array]), images.dtype if is_corrected(images) else stored_dtype(images)
    dtype = None if in_context else compact
    for stack, parts in product(stacks, product(*map(enumerate, held.values()))):
        indices = {"z": np.zeros(1), "capture": np.zeros(1)} | {
            dim: part for dim, (_, part) in zip(held, parts, strict=True)
        }
        length = len(indices["z"]) * int(np.sum(indices["capture"] < stack.captures))
        noise = stack.model_at(*(int(np.median(indices[dim])) for dim in SERIES_DIMS))
        if length > 1 and noise.is_noisy:
            key = array.name, *stack.position, *(number for number, _ in parts), 0, 0
            yield _Run(
                stack.fov, Scene(partial(_load, graph, key, length, dtype), noise, length * math.prod(frame)), frame
            )


def _still_runs(images: xr.DataArray, stacks: Sequence[SurveyedStack]) -> Iterator[_Run]:
    return _runs(images, list(only_still(stacks)), "capture", in_context=False)


def _movie_runs(images: xr.DataArray, stacks: Sequence[SurveyedStack]) -> Iterator[_Run]:
    """Along the axis that `denoise` takes neighbours from."""
    for along in (dim for dim in SERIES_DIMS if dim in images.dims):
        own = [
            stack for stack in stacks if is_along_time(images.sizes.get("z", 1), stack.captures) == (along == "capture")
        ]
        yield from _runs(images, own, along, in_context=True)


def _all_runs(sources: Sequence[xr.DataArray], in_context: bool | None) -> tuple[list[_Run], bool]:
    """With ``in_context`` None, the stacks decide: frames are taken alone if at least half of them hold still."""
    if in_context is False:
        require_captures(max(sources, key=lambda images: images.sizes.get("capture", 1)), 2, "Training")
    surveys = [
        (images, list(survey_stacks(images)))
        for images in sources
        if any(images.sizes.get(dim, 1) > 1 for dim in SERIES_DIMS)
    ]
    if in_context is None:
        unstill = [bool(stack.unstill) or stack.captures > LONGEST_STILL for _, stacks in surveys for stack in stacks]
        in_context = 2 * sum(unstill) > len(unstill)
        note(
            "Training on frames with their neighbours."
            if in_context
            else "Training on frames alone, as the scenes hold still. The weights will act on lone frames, and with "
            "--neighbours 0. For frames with neighbours, train with --branch context."
        )
    runs = [run for survey in surveys for run in (_movie_runs if in_context else _still_runs)(*survey)]
    if not runs:
        needed = "a noisy movie or z-stack" if in_context else "a still scene with two or more distinct captures"
        raise InputError(f"There is nothing to train on: that needs {needed}.")
    return runs, in_context


def _rows(block: Scene, rows: slice) -> Scene:
    return block._replace(load=partial(block.load, rows=rows))  # type: ignore[call-arg]


def split_data(groups: Mapping[str, xr.Dataset], held_out: int | None, in_context: bool | None = False) -> Split:
    """One FOV is held out: by default 19, or else the last. A lone FOV gives up its last quarter of rows."""
    sources = [main_images(dataset) for name, dataset in groups.items() if name != "test_mix"]
    if len(sources) < len(groups):
        note("Left out test_mix, which is for scoring only.")
    if not sources:
        raise InputError("There is nothing to train on: test_mix is for scoring only.")
    runs, in_context = _all_runs(sources, in_context)
    fovs = sorted({run.fov for run in runs})
    if held_out is not None and (held_out not in fovs or len(fovs) == 1):
        raise InputError(f"FOV {held_out} cannot be held out: the usable FOVs are {', '.join(map(str, fovs[:30]))}.")
    side = min(min(run.shape) for run in runs)
    if len(fovs) > 1:
        held_out = (HELD_OUT_FOV if HELD_OUT_FOV in fovs else fovs[-1]) if held_out is None else held_out
        note(f"FOV {held_out} is held out for validation.")
        training, validation = ([run.block for run in runs if (run.fov == held_out) == held] for held in (False, True))
    else:
        note("There is one FOV, so its last quarter of rows is held out for validation.")
        edges = [run.shape[0] - max(run.shape[0] // 4, 32) for run in runs]
        training = [_rows(run.block, slice(edge)) for run, edge in zip(runs, edges, strict=True)]
        validation = [_rows(run.block, slice(edge, None)) for run, edge in zip(runs, edges, strict=True)]
        side = min(side, *edges)
    peak = 255.0 if all(stored_dtype(images) == np.uint8 for images in sources) else None
    ids = [int(lineage_of(images).ids.values.sum()) for images in sources]
    return Split(training, validation[:: -(-len(validation) // _MOST_VALIDATION_BLOCKS)], side, peak, ids, in_context)

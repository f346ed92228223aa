"""Mapping a denoiser over movies and volumes: which axis it looks along, how far, and in what blocks."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.grids import cells_of
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.series import denoise_series
from fmdscale.kernels.neighbours.groups import LEVELS, MOST_NEIGHBOURS
from fmdscale.kernels.types import Array, Floats
from fmdscale.lineage import Labelled, lineage_of
from fmdscale.ops.averaging import stack_lengths
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.halos import indices_of, overlapping, without_overlap
from fmdscale.ops.model_guard import ModelGuard
from fmdscale.ops.noise_input import NoiseInput, model_of
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, block_shape

_FEWEST_TIME_POINTS = 4  # with fewer, a stack of volumes is taken along z
# The pixels that a frame and its neighbours may take up. Far planes help less than far captures.
_WINDOW_PIXELS = {"capture": 2**28, "z": 2**26}
_TASK_PIXELS = 2**27  # that one task writes at most, unless a shard has more


def checked_limit(neighbours: Any) -> int | None:
    if neighbours is not None and (not isinstance(neighbours, int | np.integer) or neighbours < 0):
        raise InputError(f"neighbours is {neighbours!r}, but must be a whole number of frames, 0 or more.")
    return None if neighbours is None else min(int(neighbours), MOST_NEIGHBOURS)


def _reach(dim: str, sizes: Mapping[Any, int], limit: int | None) -> int:
    """The neighbours on each side. By default, as many as fit in memory, which is all for frames of usual size."""
    if limit is not None:
        return limit
    pixels = sizes["y"] * sizes["x"] * (min(sizes.get("z", 1), 3) if dim == "capture" else 1)
    reaches = (2**level - 1 for level in range(LEVELS, 0, -1))
    return next((reach for reach in reaches if (2 * reach + 1) * pixels <= _WINDOW_PIXELS[dim]), 1)


def is_along_time(planes: int, captures: int) -> bool:
    """Whether a stack's neighbours are mainly captures rather than planes."""
    return captures >= min(planes, _FEWEST_TIME_POINTS)


def _along_time(images: xr.DataArray) -> xr.Variable:
    """`is_along_time` for each stack, or for all at once if they agree."""
    planes, captures = (images.sizes.get(dim, 1) for dim in SERIES_DIMS)
    if planes == 1 or not is_along_time(planes, captures):
        return xr.Variable((), planes == 1)
    if images.chunks is not None and not lineage_of(images).is_tracked:
        return xr.Variable((), True)  # its stacks' lengths would take a pass over all pixels
    lengths = stack_lengths(images)
    lengths = lengths.max("z") if "z" in lengths.dims else lengths
    is_short = (lengths > 0) & (lengths < min(planes, _FEWEST_TIME_POINTS))
    return ~is_short if len(cells_of(is_short, is_short.dims)) else xr.Variable((), True)


def _spans(images: xr.DataArray, halos: Mapping[str, int]) -> dict[str, list[Array]]:
    """What each task writes: whole shards, and enough of them that the halo is a small part of what it reads."""
    if images.chunks is None:
        return {dim: [np.arange(images.sizes[dim])] for dim in halos}
    shard, spans = block_shape(images.sizes), {}
    room = _TASK_PIXELS // math.prod(shard.values())
    for dim in sorted(halos, key=halos.__getitem__, reverse=True):
        shards = max(min(math.ceil(4 * halos[dim] / shard[dim]), room), 1)
        room //= shards
        spans[dim] = np.split(
            np.arange(images.sizes[dim]), range(shards * shard[dim], images.sizes[dim], shards * shard[dim])
        )
    return spans


def _wanted(*indices: Array) -> list[range]:
    """Where the planes and captures that a block writes lie in it.

    Args:
        indices: The planes that it holds and those that it writes, and the same for captures.
    """
    held_planes, planes, held_captures, captures = map(np.atleast_1d, indices)
    pairs = (held_planes, planes), (held_captures, captures)
    return [range(own[0] - held[0], own[-1] + 1 - held[0]) for held, own in pairs]


def _denoise_block(
    frames: Array,
    *more: Array,
    denoiser: Denoiser,
    guard: ModelGuard,
    reach: Mapping[str, int],
    expansions: Sequence[tuple[Any, ...]],
    out: Floats,
) -> None:
    """Denoise one block of a stack.

    Args:
        more: The four arguments of `_wanted`, whether neighbours are mainly captures, and the noise model.
        expansions: The indices that give the frames, and each part of the model, both a z and a capture axis.
    """
    wanted, along_time = _wanted(*more[:4]), more[4]
    frames, *noise = (np.asarray(array)[index] for array, index in zip((frames, *more[5:]), expansions, strict=True))
    arrays = [frames, out[expansions[0]], *(np.broadcast_to(part, frames.shape[:2] + part.shape[2:]) for part in noise)]
    frames, out, *noise = arrays if along_time else [array.swapaxes(0, 1) for array in arrays]
    lines, inside = wanted if along_time else reversed(wanted)
    models = [list(map(model_of, *line)) for line in zip(*noise, strict=True)]
    for line in lines:
        guard.inspect(list(frames[line, inside.start : inside.stop]), models[line][inside.start : inside.stop])
    denoise_series(frames, models, (lines, inside), reach["capture" if along_time else "z"], denoiser, out)


def _block_shape(frames: Array, *more: Array, axes: Sequence[int]) -> tuple[int, ...]:
    return *(more[2 * axis + 1].shape[-1] for axis in axes), *frames.shape[-2:]


def denoise_with_neighbours(
    images: xr.DataArray, model: NoiseInput, denoiser: Denoiser, guard: ModelGuard, limit: int | None, key: Any
) -> tuple[xr.Variable, Labelled]:
    """Each frame takes up to ``limit`` neighbours on each side along one axis, and one along the other.

    Returns:
        The result, and the images as its tasks read them. Work on both reads nothing more if it takes the second.
    """
    if images.chunks is None and any(array.chunks is not None for array in model.arrays):
        images = images.chunk(block_shape(images.sizes))
    series, along_time = [dim for dim in SERIES_DIMS if dim in images.dims], _along_time(images)
    reach = {dim: _reach(dim, images.sizes, limit) for dim in SERIES_DIMS}
    is_main = {"capture": along_time.values.any(), "z": not along_time.values.all()}
    halos = {dim: reach[dim] if is_main[dim] else 1 for dim in series}
    wanted = _spans(images, halos)
    held = {
        dim: [np.arange(max(own[0] - halo, 0), min(own[-1] + halo + 1, images.sizes[dim])) for own in wanted[dim]]
        for dim, halo in halos.items()
    }
    inputs = [Operand(images, FRAME_DIMS), *model.operands]
    frames, *noise = (
        Operand(overlapping(array, held), [*(dim for dim in series if dim in array.dims), *core])
        for array, core in inputs
    )
    indices = [
        indices_of(dim, parts[dim]) if dim in series else Operand(xr.Variable((), 0))
        for dim in SERIES_DIMS
        for parts in (held, wanted)
    ]
    expansions = [(*(slice(None) if dim in array.dims else None for dim in SERIES_DIMS), ...) for array, _ in inputs]
    sizes = {dim: tuple(map(len, wanted[dim])) for dim in series} | {dim: images.sizes[dim] for dim in FRAME_DIMS}
    shape = partial(_block_shape, axes=[SERIES_DIMS.index(dim) for dim in series])
    result = map_frames(
        "denoise",
        partial(_denoise_block, denoiser=denoiser, guard=guard, reach=reach, expansions=expansions),
        [frames, *indices, Operand(along_time), *noise],
        sizes,
        np.float32,
        key=key,
        along=series,
        shape=shape,
        in_place=True,
        gpu=denoiser.needs_gpu,
    )
    return result, without_overlap(frames.array, held, wanted)

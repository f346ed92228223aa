"""Which parts of an archive a network learns from, and which it is validated on."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale.cluster.dask_internals import compute_block, graph_of
from fmdscale.datasets import captures_of, main_images, stored_dtype
from fmdscale.errors import InputError
from fmdscale.kernels.estimators.blind import distinct_frames
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.nets.sampler import Block
from fmdscale.ops.camera import is_corrected
from fmdscale.ops.images import require_captures
from fmdscale.ops.noise_input import model_of
from fmdscale.progress import note
from fmdscale.schema import block_shape, stored_order
from fmdscale.training.stillness import still_stacks

_USUAL_HELD_OUT = 19
_MOST_VALIDATION_BLOCKS = 12
_FEWEST_CAPTURES_IN_A_BLOCK = 4


class _Piece(NamedTuple):
    """One plane of one block of a stack."""

    fov: Any
    block: Block
    shape: tuple[int, int]


class Split(NamedTuple):
    training: list[Block]
    validation: list[Block]
    smallest_side: int
    peak: float | None
    ids: list[int]


def _load(graph: Any, key: Any, plane: int, captures: int, dtype: np.dtype[Any], rows: slice = slice(None)) -> Array:
    block = compute_block(graph, key)
    frames = distinct_frames(block.reshape(-1, *block.shape[-3:])[plane, :captures, rows])
    whole = [frame for frame in frames if np.isfinite(frame).all()]
    return np.array(whole, dtype).reshape(len(whole), *block[..., rows, :].shape[-2:])


def _pieces(images: xr.DataArray) -> Iterator[_Piece]:
    counts, (still, noise) = captures_of(images), still_stacks(images)
    columns = [noise[name].values for name in ("a", "b", "offset", "spectrum")]
    shape = block_shape(images.sizes)
    shape["capture"] = max(shape["capture"], min(_FEWEST_CAPTURES_IN_A_BLOCK, images.sizes["capture"]))
    array = images.variable.transpose(*stored_order(images.dims)).chunk(shape).data
    dtype = images.dtype if is_corrected(images) else stored_dtype(images)
    graph, frame = graph_of([array]), (images.sizes["y"], images.sizes["x"])
    fovs = (
        counts["fov"].broadcast_like(counts).transpose(*counts.dims).values
        if "fov" in counts.coords
        else np.zeros(counts.shape)
    )
    for stack in map(tuple, np.argwhere(still.values).tolist()):
        model = model_of(*(column[stack] for column in columns))
        for z, first in product(range(images.sizes.get("z", 1)), range(0, counts.values[stack] - 1, shape["capture"])):
            inside = ([z // shape["z"]] if "z" in shape else []) + [first // shape["capture"]]
            captures = min(shape["capture"], counts.values[stack] - first)
            key = array.name, *stack, *inside, 0, 0
            load = partial(_load, graph, key, z % shape.get("z", 1), captures, dtype)
            yield _Piece(fovs[stack].item(), Block(load, model, int(captures) * frame[0] * frame[1]), frame)


def _rows(block: Block, rows: slice) -> Block:
    return block._replace(load=partial(block.load, rows=rows))  # type: ignore[call-arg]


def split_data(groups: Mapping[str, xr.Dataset], held_out: int | None) -> Split:
    """One FOV is held out: by default 19, or else the last. A lone FOV gives up its last quarter of rows."""
    sources = [main_images(dataset) for name, dataset in groups.items() if name != "test_mix"]
    if len(sources) < len(groups):
        note("Left out test_mix, which is for scoring only.")
    if not sources:
        raise InputError("There is nothing to train on: test_mix is for scoring only.")
    require_captures(max(sources, key=lambda images: images.sizes.get("capture", 1)), 2, "Training")
    sources = [images for images in sources if images.sizes.get("capture", 1) > 1]
    pieces = [piece for images in sources for piece in _pieces(images)]
    if not pieces:
        raise InputError("There is nothing to train on: that needs a still scene with two or more distinct captures.")
    fovs = sorted({piece.fov for piece in pieces})
    if held_out is not None and (held_out not in fovs or len(fovs) == 1):
        raise InputError(f"FOV {held_out} cannot be held out: the usable FOVs are {', '.join(map(str, fovs[:30]))}.")
    side = min(min(piece.shape) for piece in pieces)
    if len(fovs) > 1:
        held_out = (_USUAL_HELD_OUT if _USUAL_HELD_OUT in fovs else fovs[-1]) if held_out is None else held_out
        note(f"FOV {held_out} is held out for validation.")
        training, validation = (
            [piece.block for piece in pieces if (piece.fov == held_out) == held] for held in (False, True)
        )
    else:
        note("There is one FOV, so its last quarter of rows is held out for validation.")
        edges = [piece.shape[0] - max(piece.shape[0] // 4, 32) for piece in pieces]
        training = [_rows(piece.block, slice(edge)) for piece, edge in zip(pieces, edges, strict=True)]
        validation = [_rows(piece.block, slice(edge, None)) for piece, edge in zip(pieces, edges, strict=True)]
        side = min(side, *edges)
    peak = 255.0 if all(stored_dtype(images) == np.uint8 for images in sources) else None
    ids = [int(lineage_of(images).ids.values.sum()) for images in sources]
    return Split(training, validation[:: -(-len(validation) // _MOST_VALIDATION_BLOCKS)], side, peak, ids)

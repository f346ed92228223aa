"""The summary of each frame of a long stack, in which calibration looks for changes of gain or offset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import on_demand_array
from fmdscale.kernels.estimators.changes import POINTS, summarise
from fmdscale.kernels.estimators.skimming import glimpsed, skim, skimmed_spans
from fmdscale.kernels.types import Array
from fmdscale.lineage import Loader, Reader, lineage_of
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.rereading import read_again
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS

_SUMMARY = {"point": POINTS, "figure": 3}


def _summarise(loaders: Sequence[Loader], count: int) -> Array:
    """Of the frames that these read. NaN stands for those past the stack's end."""
    found = [summarise(frames.reshape(-1, *frames.shape[2:])) for load in loaders if (frames := load()).size]
    return np.concatenate([*found, np.full((count - sum(map(len, found)), *_SUMMARY.values()), np.nan)])


def _skim(glimpses: Sequence[Loader], whole: Loader, length: int, shape: tuple[int, ...]) -> Array:
    return skim(_summarise(glimpses, len(glimpses)), partial(_summarise, [whole], length)).reshape(shape)


@dataclass(frozen=True)
class _Spans:
    """Gives the function that skims the span at any slices."""

    reader: Reader
    dims: tuple[str, ...]
    along: str
    count: int

    def __call__(self, slices: tuple[slice, ...]) -> Callable[[], Array]:
        region = dict(zip(self.dims, slices, strict=False))
        stack = [part.start for dim, part in region.items() if dim not in SERIES_DIMS]
        span = range(self.count)[region[self.along]]
        glimpses = [
            self.reader.loader(stack, region | {self.along: slice(at, at + 1)}) for at in glimpsed(span, self.count)
        ]
        shape = tuple(part.stop - part.start for part in slices)
        return partial(_skim, glimpses, self.reader.loader(stack, region), len(span), shape)


def summaries_of(frames: xr.Variable, series: Sequence[str], split: Sequence[str]) -> Operand:
    """Stored stacks are skimmed. Any other is summarised in full, through reads of its own.

    Args:
        series: The dimensions that are pooled.
        split: Those of them that have several blocks.
    """
    lineage, sizes = lineage_of(frames), frames.sizes
    planes, captures = (sizes[dim] if dim in series else 1 for dim in SERIES_DIMS)
    along, spans = skimmed_spans(planes, captures, sizes["y"] * sizes["x"])
    if lineage.reader is None or len(spans) == 1:
        summaries = map_frames(
            "summarise", summarise, [Operand(read_again(frames, split), FRAME_DIMS)], _SUMMARY, float
        )
        return Operand(summaries, [*series, *_SUMMARY])
    dims = (*map(str, lineage.ids.dims), *(dim for dim in SERIES_DIMS if dim in sizes))
    chunks = [tuple(map(len, spans)) if dim == along else (1,) * sizes[dim] for dim in dims]
    array = on_demand_array(
        f"skim-{tokenize(frames.data.name, dims, along)}",
        (*chunks, *((size,) for size in _SUMMARY.values())),
        np.dtype(float),
        _Spans(lineage.reader, dims, along, sizes[along]),
    )
    return Operand(xr.Variable((*dims, *_SUMMARY), array), [*series, *_SUMMARY])

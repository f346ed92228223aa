"""Looking for changes of gain or offset in a long stack without reading all of it.

The stack is cut into spans. Every seventh frame of a span is summarised first. If those were all taken at one setting,
each stands for the frames after it. Only otherwise is every frame of the span needed.
"""

from collections.abc import Callable

import numpy as np

from fmdscale.kernels.estimators.changes import group_frames
from fmdscale.kernels.types import Array

STRIDE = 7  # a prime, so that it does not keep step with a light that is on in every second or tenth frame

_SPAN_PIXELS = 2**24
_FEWEST_STRIDES = 4
_COPY_WEIGHT = 1 / 32  # a copy of a summary is no new evidence


def skimmed_spans(planes: int, captures: int, pixels: int) -> tuple[str, list[range]]:
    """The dimension along which a stack is skimmed, and its spans. ``pixels`` are those of a frame."""
    length = STRIDE * max(_SPAN_PIXELS // (STRIDE * pixels), _FEWEST_STRIDES)
    along, count = ("z", planes) if planes > length else ("capture", captures)
    return along, [range(start, min(start + length, count)) for start in range(0, count, length)]


def glimpsed(span: range, count: int) -> range:
    """The frames that are summarised first, up to the next span's first. None of them in the last span of ``count``."""
    return range(span.start, span.stop + 1, STRIDE) if span.stop < count else range(0)


def skim(glimpses: Array, summarise_all: Callable[[], Array]) -> Array:
    """The summaries of a span's frames, given those of its `glimpsed` ones."""
    if len(glimpses) and not group_frames(np.nan_to_num(glimpses)).any():
        summaries = np.repeat(glimpses[:-1], STRIDE, axis=0)
        summaries[np.arange(len(summaries)) % STRIDE > 0, :, 2] *= _COPY_WEIGHT
        return summaries
    return summarise_all()


def as_skimmed(summaries: Array, pixels: int) -> Array:
    """What `skim` would leave of every frame's summary, so that a noise model does not depend on where a stack lies.

    Args:
        summaries: ``(plane, capture, point, 3)``.
    """
    along, spans = skimmed_spans(len(summaries), summaries.shape[1], pixels)
    skimmed = summaries.copy()
    for line in skimmed.swapaxes(0, 1) if along == "z" else skimmed:
        for span in spans[:-1]:
            line[span] = skim(line[glimpsed(span, len(line))], line[span].copy)
    return skimmed

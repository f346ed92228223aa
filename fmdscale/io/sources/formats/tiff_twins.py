"""Reading a one-frame TIFF without parsing it, which would cost ten times what a small frame's pixels do.

A twin has the same bytes as another file, except for its pixels and its texts, so it has the same layout.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tifffile import DATATYPE

from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.tiff_file import open_tiff
from fmdscale.kernels.types import Array


class _Layout(NamedTuple):
    """The bytes that a file's twins must share with it, and where their pixels then lie."""

    places: Array  # of the bytes that twins share
    shared: bytes
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    offset: int


@lru_cache(maxsize=64)
def _layout_of(file: SourceFile) -> _Layout | None:
    with open_tiff(file) as tiff:
        page = tiff.pages.first
        # With ImageJ's calibration, the values are not the stored ones.
        if len(tiff.pages) > 1 or not page.is_final or len(page.shape) != 2 or "\ncf=" in page.description:
            return None
        dtype, offset = page.dtype.newbyteorder(tiff.byteorder), page.dataoffsets[0]
        is_shared = np.ones(file.size, bool)
        texts = [(tag.valueoffset, tag.count) for tag in page.tags if tag.dtype == DATATYPE.ASCII]
        for start, length in [(offset, page.nbytes), *texts]:
            is_shared[start : start + length] = False
    places = np.flatnonzero(is_shared)
    return _Layout(places, np.frombuffer(file.read(), np.uint8)[places].tobytes(), page.shape, dtype, offset)


def read_twin(file: SourceFile, model: SourceFile) -> Array | None:
    """The frame, if the file is the model's twin. The model's header must have been read and found sound."""
    if file.size != model.size or (layout := _layout_of(model)) is None:
        return None
    content = np.frombuffer(file.read(), np.uint8)
    if len(content) != model.size or content[layout.places].tobytes() != layout.shared:
        return None
    return np.ndarray(layout.shape, layout.dtype, content, layout.offset)

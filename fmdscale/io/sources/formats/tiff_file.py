"""Opening a TIFF file, and checking its structure.

tifffile fills what a damaged file lacks with zeros and only logs it, so the checks here look at the file itself.
"""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import tifffile

from fmdscale.io.sources.file import SourceFile

# Bits per sample, description, strip and tile tables, sample format, and LSM's header.
_VITAL_TAGS = {258, 270, 273, 279, 324, 325, 339, 34412}
_MOST_TAGS = 4096  # more is a damaged count

_innermost: ContextVar[tuple[SourceFile, Any] | None] = ContextVar("innermost", default=None)
_quiet = ContextVar("quiet", default=False)
logging.getLogger("tifffile").addFilter(lambda record: not _quiet.get())


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def open_tiff(file: SourceFile, **flags: Any) -> Iterator[Any]:
    """Open a TIFF with tifffile, without its log lines. Nested calls for the same file share one parse."""
    if (innermost := _innermost.get()) and innermost[0] == file:
        yield innermost[1]
        return
    # For ScanImage, tifffile would guess the pages from the file's size.
    with _setting(_quiet, True), file.open() as handle, tifffile.TiffFile(handle, is_scanimage=False, **flags) as tiff:
        if not tiff.pages:
            raise ValueError("it is truncated before its first page")
        with _setting(_innermost, (file, tiff)):
            yield tiff


def _directory_at(tiff: Any, offset: int) -> tuple[bytes, int]:
    """A page's table of tags, and the offset of the next."""
    handle, layout = tiff.filehandle, tiff.tiff
    handle.seek(offset)
    (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    entries = handle.read(min(count, _MOST_TAGS) * layout.tagsize)
    return entries, struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))[0]


def check_whole(tiff: Any) -> None:
    """Raise unless the chain of pages ends properly, and the first page has all the tags that its pixels need."""
    first, seen = tiff.pages.first, set()
    offset = first.offset
    with suppress(struct.error):
        while offset not in seen and 0 < offset < tiff.filehandle.size:
            following = _directory_at(tiff, offset)[1]
            seen.add(offset)
            offset = following
    if offset or len(seen) != len(tiff.pages):
        raise ValueError(f"it is truncated or damaged after page {len(seen)}")
    entries = struct.iter_unpack(f"{tiff.byteorder}H{tiff.tiff.tagsize - 2}x", _directory_at(tiff, first.offset)[0])
    if sum(code in _VITAL_TAGS for (code,) in entries) > sum(tag.code in _VITAL_TAGS for tag in first.tags):
        raise ValueError("it is truncated or damaged in its metadata")

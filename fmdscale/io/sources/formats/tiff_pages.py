"""The pages of TIFF files: where their pixels lie, that all of them are there, and reading a few."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fmdscale.errors import InputError
from fmdscale.io.lazy import Loader
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.tiff_file import open_tiff
from fmdscale.io.sources.image import COLOURS, Image
from fmdscale.kernels.types import Array
from fmdscale.schema import check_frame_size

_JPEG = {COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
_MAY_BE_LOSSY = ("JP", "WEBP", "LERC")  # in the names of JPEG 2000, XR, XL and the like
_INTENSITIES = {PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE}
_ALPHA = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}


class Page(NamedTuple):
    """Where one TIFF page's pixels lie, and their layout. Unlike tifffile's pages it can be pickled."""

    file: SourceFile
    keyframe: int  # the offset of a page that is encoded alike
    shaped: tuple[int, ...]  # separate samples, depth, height, width, interleaved samples
    dtype: np.dtype[Any]
    offsets: tuple[int, ...]
    counts: tuple[int, ...]

    def __str__(self) -> str:
        samples = self.shaped[0] * self.shaped[4]
        return f"{self.shaped[2]}x{self.shaped[3]}{f'x{samples}' if samples > 1 else ''} {self.dtype}"


def _check_encoding(file: SourceFile, page: Any) -> None:
    check_frame_size(page.imagelength, page.imagewidth, file)
    if page.compression in _JPEG:
        raise InputError(
            f"{file} is JPEG-compressed, which is lossy, so its noise is not the detector's. "
            "Export it again without compression, or with LZW."
        )
    if page.photometric not in _INTENSITIES:
        model = getattr(page.photometric, "name", page.photometric)
        raise InputError(f"{file} holds {model} colours, which are not intensities. Export it as grey or RGB.")
    if page.dtype is None or page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise ValueError("its pixel type or compression is unknown")


def notes_on(page: Any) -> list[str]:
    """What a user should know before measuring in such pages."""
    notes = []
    if page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample > 1:
        notes.append("is marked to show 0 as white. Its values are read as stored, not inverted.")
    codec = COMPRESSION(page.compression).name
    if any(word in codec for word in _MAY_BE_LOSSY):
        notes.append(f"is compressed with {codec}. If that was lossy, its noise is not the detector's.")
    return notes


class PageTable:
    """Checks the pages of one open file, and turns them into `Page` records that outlive it."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.keyframes: dict[tuple[int, bool], Any] = {}

    def _keyframe(self, page: Any) -> Any:
        if (key := (page.keyframe.hash, page.keyframe.is_contiguous)) not in self.keyframes:
            _check_encoding(self.file, page.keyframe)
            self.keyframes[key] = page.keyframe
        return self.keyframes[key]

    def _record(self, keyframe: Any, offsets: tuple[int, ...], counts: tuple[int, ...]) -> Page:
        if not all(offsets) or not all(counts):
            raise ValueError("a part of its pixels was never written")
        if max(map(sum, zip(offsets, counts, strict=True))) > self.file.size:
            raise ValueError("it is truncated")
        dtype = np.dtype("u1" if keyframe.dtype == bool else keyframe.dtype.name)
        return Page(self.file, keyframe.offset, keyframe.shaped, dtype, offsets, counts)

    def page(self, page: Any) -> Page:
        keyframe, offsets, counts = self._keyframe(page), page.dataoffsets, page.databytecounts
        is_plain = keyframe.compression == COMPRESSION.NONE
        if is_plain and sum(counts) < keyframe.size * np.min(keyframe.bitspersample) // 8:
            raise ValueError("its header claims more pixels than it holds")
        if keyframe.is_contiguous:
            return self._record(keyframe, offsets[:1], (keyframe.nbytes,))
        if len(offsets) != len(counts) or len(offsets) < math.prod(keyframe.chunked):
            raise ValueError("its header claims more pixels than it holds")
        return self._record(keyframe, offsets, counts)

    def run(self, first: Any, offsets: Sequence[int]) -> list[Page]:
        """Uncompressed frames like the first page, which need no pages of their own."""
        keyframe = self._keyframe(first)
        if not keyframe.is_contiguous:
            raise ValueError("its index needs uncompressed pages")
        self._record(keyframe, (offsets[-1],), (keyframe.nbytes,))  # before a header's absurd count is believed
        return [self._record(keyframe, (offset,), (keyframe.nbytes,)) for offset in offsets]


def all_pages(file: SourceFile, tiff: Any) -> list[Page]:
    table = PageTable(file)
    return [table.page(page) for page in tiff.pages]


def _read_frames(wanted: list[tuple[Page, list[int]]]) -> Array:
    frames = np.empty((len(wanted), *wanted[0][0].shaped[2:4]), wanted[0][0].dtype)
    for file, run in itertools.groupby(enumerate(wanted), lambda entry: entry[1][0].file):
        with open_tiff(file, is_lsm=False) as tiff:  # or it would walk all pages of an LSM
            keyframes = {tiff.pages.first.offset: tiff.pages.first}
            decoded = None
            for i, (page, (separate, depth, _, _, interleaved)) in run:
                if page.keyframe not in keyframes:
                    tiff.filehandle.seek(page.keyframe)
                    keyframes[page.keyframe] = tifffile.TiffPage(tiff, 0)
                if page != decoded:
                    frame = tifffile.TiffFrame(
                        tiff, 0, keyframe=keyframes[page.keyframe], dataoffsets=page.offsets, databytecounts=page.counts
                    )
                    pixels, decoded = frame.asarray(squeeze=False, maxworkers=1), page
                frames[i] = pixels[separate, depth, :, :, interleaved]
    return frames


def _prepare(pages: Sequence[Page], shape: tuple[int, ...], indices: Array) -> Loader:
    first_pixels = np.ravel_multi_index(tuple(indices.T), shape)
    places = np.transpose(np.unravel_index(first_pixels, (len(pages), *pages[0].shaped))).tolist()
    return partial(_read_frames, [(pages[number], inside) for number, *inside in places])


def colours_of(page: Any) -> tuple[str | None, ...]:
    """Names of a page's samples, with None for alpha.

    Libraries save any array with four frames or channels as red, green, blue and alpha. So alpha is believed only as
    viewers write it: with 8 bits, interleaved, and without tifffile's record of an array's shape.
    """
    base = COLOURS if page.photometric == PHOTOMETRIC.RGB else ("",) * (page.samplesperpixel - len(page.extrasamples))
    is_picture = page.dtype == np.uint8 and page.shaped[0] == 1 and not page.is_shaped
    extra = tuple(None if kind in _ALPHA and is_picture else "" for kind in page.extrasamples)
    return (*(base if "" not in extra else ("",) * len(base)), *extra)


def image_of(pages: Sequence[Page], axes: str, shape: tuple[int, ...], **facts: Any) -> Image:
    """An image of this shape that consists of the pages, one after the other."""
    first = pages[0]
    for number, page in enumerate(pages, 1):
        if (page.shaped, page.dtype) != (first.shaped, first.dtype):
            raise InputError(f"{page.file}: frame {number} is {page} but the stack is {first}. Save them apart.")
    if "Y" not in axes and "X" in axes and first.shaped[2] == 1:  # lines, whose axis tifffile has squeezed out
        x = axes.index("X")
        axes, shape = f"{axes[:x]}Y{axes[x:]}", (*shape[:x], 1, *shape[x:])
    y, x = axes.find("Y"), axes.find("X")
    if min(y, x) < 0 or (shape[y], shape[x], math.prod(shape[y + 1 :]) // shape[x]) != first.shaped[2:] or y > x:
        raise InputError(f"{first.file} has the axes {axes}, whose Y and X are not its pages. Save it as frames of YX.")
    if math.prod(shape) != len(pages) * math.prod(first.shaped):
        raise ValueError(f"it holds {len(pages)} pages, but its metadata claim {'x'.join(map(str, shape))} pixels")
    return Image(partial(_prepare, pages, shape), axes, shape, first.dtype, **facts)


def stack_of(pages: Sequence[Page], axes: str, shape: tuple[int, ...], **facts: Any) -> Image:
    """Like `image_of`, with ``axes`` and ``shape`` given without those of a single page."""
    inside = [(axis, size) for axis, size in zip("SZYXS", pages[0].shaped, strict=True) if size > 1 or axis in "YX"]
    letters, sizes = zip(*inside, strict=True)
    return image_of(pages, axes + "".join(letters), (*shape, *sizes), **facts)

"""TIFF files: telling their dialects apart, and reading plain, ImageJ, LSM and other files that tifffile knows."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.acquisition import Acquisition
from fmdscale.io.sources.arranging import arranged, in_written_order
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats import ndtiff, ome_tiff, scanimage
from fmdscale.io.sources.formats.own_record import recipe_in, record_in_tiff
from fmdscale.io.sources.formats.tiff_file import check_whole, open_tiff
from fmdscale.io.sources.formats.tiff_metadata import acquisition_of, channel_names, scale_of
from fmdscale.io.sources.formats.tiff_pages import Page, PageTable, colours_of, image_of, notes_on, stack_of
from fmdscale.io.sources.image import LINE_SCANS, XZ_FRAMES, Choices, Contents, with_changed_frames
from fmdscale.kernels.types import Array

_DIALECTS = ("shaped", "lsm", "mmstack", "imagej", "fluoview", "stk", "sis")
# tifffile's letters. Any other axis, such as wavelength or lifetime, tells signals apart as channels do.
_AXES = {"I": "Q", "R": "P", "M": "P"} | {axis: axis for axis in "TQZPSYX"}
_SIGN_BIT = 2**15
_SAVED_AS_COLOURS = (
    "holds an array whose axis of {} was saved as colours, and is read as channels. "
    "If it is time or depth, say so with --axes."
)


def _check_palette(file: SourceFile, tiff: Any) -> None:
    """Refuse a shuffled grey palette, whose indices are no intensities. Any other palette is only for display."""
    palette = tiff.pages.first.colormap
    if palette is not None and not tiff.is_imagej and (palette == palette[0]).all():
        steps = np.diff(np.trim_zeros(palette[0].astype(int), "b"))
        if (steps > 0).any() and (steps < 0).any():
            raise InputError(f"{file} holds indices into a shuffled palette, not intensities. Save it as greyscale.")


def _is_level_of(level: Sequence[Page], full: Sequence[Page]) -> bool:
    small, large = np.array(level[0].shaped[2:4]), np.array(full[0].shaped[2:4])
    return len(level) == len(full) and any((abs(large / factor - small) < 1).all() for factor in (2, 3, 4))


def _plain(file: SourceFile, tiff: Any, **facts: Any) -> Contents:
    """Read a TIFF without metadata: each run of pages of one size and type is a stack."""
    table = PageTable(file)
    pages = [table.page(page) for page in tiff.pages if not (page.is_reduced or page.is_mask) or len(tiff.pages) == 1]
    runs = [list(run) for _, run in itertools.groupby(pages, str)]
    if len({str(run[0]) for run in runs}) < len(runs):
        runs = [pages]  # an odd frame amid a stack, which `stack_of` names
    stacks = [run for i, run in enumerate(runs) if i == 0 or not _is_level_of(run, runs[i - 1])]
    left_out = len(tiff.pages) - sum(map(len, stacks))
    keyframes = {page.offset: page for page in table.keyframes.values()}
    facts["acquisition"] = acquisition_of(tiff, "Q") if len(stacks) == 1 else Acquisition()
    return Contents(
        [stack_of(run, "Q", (len(run),), colours=colours_of(keyframes[run[0].keyframe]), **facts) for run in stacks],
        [f"has {left_out} thumbnails or pyramid levels, which are left out."] if left_out else [],
    )


def _pages_of(file: SourceFile, tiff: Any, series: Any) -> list[Page | None]:
    keyframe, tables = series.keyframe, {tiff.filename: PageTable(file)}
    if (start := series.dataoffset) is not None and series.size > keyframe.size:
        return [*tables[tiff.filename].run(keyframe, range(start, start + series.nbytes, keyframe.nbytes))]
    pages: list[Page | None] = []
    for page in series.pages:
        if page is not None and (name := page.parent.filename) not in tables:
            tables[name] = PageTable(file.beside(name))
        pages.append(None if page is None else tables[page.parent.filename].page(page))
    return pages


def _letters(axes: str) -> str:
    return "".join(_AXES.get(axis, "C") for axis in axes)


def _described_series(file: SourceFile, tiff: Any, series: Any, **facts: Any) -> Contents:
    listed, keyframe, axes = _pages_of(file, tiff, series), series.keyframe, _letters(series.axes)
    pages = [page for page in listed if page]
    files = tuple(dict.fromkeys(page.file for page in pages))
    facts |= {"colours": colours_of(keyframe), "files": files if files != (file,) else ()}
    if len(pages) < len(listed):
        if series.kind != "mmstack":  # whose index lists the frames that were taken
            raise ValueError("some of its frames are missing")
        outer = series.shape[: -keyframe.ndim]
        indices = np.transpose(np.unravel_index([i for i, page in enumerate(listed) if page], outer))
        return arranged(stack_of(pages, "Q", (len(pages),), **facts), axes[: len(outer)], indices, len(listed))
    notes = []
    if "Y" not in axes and axes.endswith(("ZX", "TX")) and keyframe.imagelength > 1:
        scale, is_section = facts["scale"], axes.endswith("ZX")
        facts["scale"] = scale._replace(y=scale.z) if is_section else scale._replace(y=math.nan, t=math.nan)
        axes, notes = f"{axes[:-2]}YX", [XZ_FRAMES if is_section else LINE_SCANS]
    image = image_of(pages, axes, series.shape, **facts)
    return Contents([replace(image, acquisition=acquisition_of(tiff, image.axes))], notes)


def _claimed_layout(tiff: Any) -> tuple[str, list[int]] | None:
    """The axes that ImageJ's or tifffile's description gives to all the pages of a file."""
    first = tiff.pages.first
    if tiff.is_imagej and not (tiff.is_mmstack or tiff.is_shaped):
        imagej = tiff.imagej_metadata
        shape = [int(imagej.get(key, 1)) for key in ("frames", "slices", "channels")]
        shape[2] = 1 if first.samplesperpixel > 1 and first.shaped[0] == shape[2] else shape[2]
        return ("TZC", shape) if math.prod(shape) > 1 else ("Q", [int(imagej.get("images", 1))])
    if tiff.is_shaped and not (len(tiff.pages) > 1 and tiff.pages.get(len(tiff.pages) - 1).is_shaped):
        described = json.loads(text) if (text := first.shaped_description).startswith("{") else {}
        shape = list(described.get("shape", ()))
        if tuple(shape[-first.ndim :]) == first.shape and not described.get("truncated"):
            outer = shape[: -first.ndim] or [1]
            return _letters(described.get("axes", "")[: len(shape) - first.ndim].ljust(len(outer), "Q")), outer
    return None


def _recounted(file: SourceFile, tiff: Any, **facts: Any) -> Contents | None:
    """All the pages of a file whose header has a stale count, as after a stop, an append or a cut. Else None."""
    if (layout := _claimed_layout(tiff)) is None or (claimed := math.prod(layout[1])) == len(tiff.pages):
        return None
    first = tiff.pages.first
    if len(tiff.pages) == 1 and first.is_contiguous and first.dataoffsets[0] + first.nbytes < file.size:
        return None  # frames may follow without pages of their own, as in ImageJ's files of over 4 GB
    if tiff.is_shaped and any(tiff.pages.get(i).is_shaped for i in range(claimed, min(claimed + 1, len(tiff.pages)))):
        return None  # another array follows
    table = PageTable(file)
    pages = [table.page(page) for page in tiff.pages if not page.keyframe.is_reduced]
    if len(pages) == claimed or not pages:
        return None
    frames = stack_of(pages, "Q", (len(pages),), colours=colours_of(first), **facts)
    return arranged(frames, layout[0], in_written_order(len(pages), layout[1]), claimed)


def _described(file: SourceFile, tiff: Any, **facts: Any) -> Contents:
    if contents := _recounted(file, tiff, **facts):
        return contents
    found = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
    claimed = {math.prod(metadata["shape"]) for metadata in tiff.shaped_metadata or ()}
    if found[0].kind not in _DIALECTS or (claimed and any(series.size not in claimed for series in found)):
        raise ValueError("it is truncated, or its metadata do not describe its pages")
    if len(found) > 1 and all(series.size == series.keyframe.size and not series.name for series in found):
        return _plain(file, tiff, **facts)  # a movie that was written frame by frame
    contents = Contents([])
    for series in found:
        contents.add(_described_series(file, tiff, series, **facts))
    if len(found) < len(tiff.series) and not tiff.is_lsm:
        contents.notes.append(f"has {len(tiff.series) - len(found)} thumbnails, which are left out.")
    return contents


def _as_signed(frames: Array) -> Array:
    return np.asarray(frames ^ np.uint16(_SIGN_BIT)).view(np.int16)


def _calibrated(contents: Contents, imagej: dict[str, Any]) -> Contents:
    """Restore signed pixels. ImageJ has none, so it adds 32768 and notes a calibration that takes it off again."""
    if "cf" not in imagej or (calibration := [imagej.get(key) for key in ("cf", "c0", "c1")]) == [0, 0, 1]:
        return contents
    if calibration == [0, -_SIGN_BIT, 1] and all(image.dtype == np.uint16 for image in contents.images):
        images = [with_changed_frames(image, _as_signed, dtype=np.dtype(np.int16)) for image in contents.images]
        return Contents(images, contents.notes)
    contents.notes.append("has a calibration of its intensities, which is not applied. Its values are read as stored.")
    return contents


def _lay_out(file: SourceFile, tiff: Any) -> Contents:
    if ndtiff.is_member(tiff):
        return ndtiff.read_set(file, tiff)
    if tiff.pages.first.is_scanimage and not tiff.is_imagej:
        return scanimage.read(file, tiff)
    lay_out = _described if any(getattr(tiff, f"is_{kind}") for kind in _DIALECTS) else _plain
    contents = lay_out(file, tiff, scale=scale_of(tiff), channels=channel_names(tiff))
    return _calibrated(contents, tiff.imagej_metadata or {})


def read(file: SourceFile, choices: Choices) -> Contents:
    with open_tiff(file) as tiff:
        check_whole(tiff)
        _check_palette(file, tiff)
        description = tiff.pages.first.description
        contents = ome_tiff.read_set(file, description) if ome_tiff.is_ome(description) else _lay_out(file, tiff)
        contents.notes += notes_on(tiff.pages.first)
        if (samples := tiff.pages.first.shaped[0]) > 1 and tiff.is_shaped and '"axes"' not in description:
            contents.notes += [_SAVED_AS_COLOURS.format(samples)] * (not choices.axes)
        if recipe := recipe_in(record_in_tiff(tiff)):
            contents.images = [replace(image, recipe=recipe) for image in contents.images]
        return contents

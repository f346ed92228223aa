"""TIFF files: which dialect one is written in, and those that tifffile lays out."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats import ndtiff, ome_tiff, scanimage
from fmdscale.io.sources.formats.tiff_file import check_whole, open_tiff
from fmdscale.io.sources.formats.tiff_metadata import channel_names, scale_of
from fmdscale.io.sources.formats.tiff_pages import Page, PageTable, all_pages, colours_of, image_of, notes_on, stack_of
from fmdscale.io.sources.image import Contents, Image

_DIALECTS = ("shaped", "lsm", "mmstack", "imagej", "fluoview", "stk", "sis")
# tifffile's letters. Any other axis, such as wavelength or lifetime, tells signals apart as channels do.
_AXES = {"I": "Q", "R": "P", "M": "P"} | {axis: axis for axis in "TQZPSYX"}


def _check_palette(file: SourceFile, tiff: Any) -> None:
    """A palette is taken for a way to show intensities. Shuffled greys are the intensities themselves."""
    palette = tiff.pages.first.colormap
    if palette is not None and not tiff.is_imagej and (palette == palette[0]).all():
        steps = np.diff(np.trim_zeros(palette[0].astype(int), "b"))
        if (steps > 0).any() and (steps < 0).any():
            raise InputError(f"{file} holds indices into a shuffled palette, not intensities. Save it as greyscale.")


def _is_level_of(level: Sequence[Page], full: Sequence[Page]) -> bool:
    small, large = np.array(level[0].shaped[2:4]), np.array(full[0].shaped[2:4])
    return len(level) == len(full) and any((abs(large / factor - small) < 1).all() for factor in (2, 3, 4))


def _plain(file: SourceFile, tiff: Any) -> Contents:
    """Without metadata, each run of like pages is a stack."""
    table = PageTable(file)
    pages = [table.page(page) for page in tiff.pages if not (page.is_reduced or page.is_mask) or len(tiff.pages) == 1]
    runs = [list(run) for _, run in itertools.groupby(pages, str)]
    if len({str(run[0]) for run in runs}) < len(runs):
        runs = [pages]  # an odd frame amid a stack, which `stack_of` names
    stacks = [run for i, run in enumerate(runs) if i == 0 or not _is_level_of(run, runs[i - 1])]
    left_out = len(tiff.pages) - sum(map(len, stacks))
    keyframes = {page.offset: page for page in table.keyframes.values()}
    return Contents(
        [stack_of(run, "Q", (len(run),), colours=colours_of(keyframes[run[0].keyframe])) for run in stacks],
        [f"has {left_out} thumbnails or pyramid levels, which are left out."] if left_out else [],
    )


def _pages_of(file: SourceFile, tiff: Any, series: Any) -> list[Page]:
    keyframe, tables = series.keyframe, {tiff.filename: PageTable(file)}
    if (start := series.dataoffset) is not None and series.size > keyframe.size:
        return tables[tiff.filename].run(keyframe, range(start, start + series.nbytes, keyframe.nbytes))
    pages = []
    for page in series.pages:
        if page is None:
            raise ValueError("some of its frames are missing")
        if (name := page.parent.filename) not in tables:
            tables[name] = PageTable(file.beside(name))
        pages.append(tables[name].page(page))
    return pages


def _described_image(file: SourceFile, tiff: Any, series: Any) -> Image:
    pages, keyframe = _pages_of(file, tiff, series), series.keyframe
    is_whole_file = len(tiff.series) == len(series.levels) == 1 and series.kind in ("imagej", "shaped")
    if is_whole_file and len(tiff.pages) not in (1, len(pages)):
        raise ValueError(f"it holds {len(tiff.pages)} pages, but its metadata claim {len(pages)}")
    # tifffile saves a bare array of four frames as red, green, blue and alpha. None may be dropped.
    is_bare_array = series.kind == "shaped" and keyframe.shaped[0] > 3
    files = tuple(dict.fromkeys(page.file for page in pages))
    return image_of(
        pages,
        "".join(_AXES.get(axis, "C") for axis in series.axes),
        series.shape,
        colours=() if is_bare_array else colours_of(keyframe),
        files=files if files != (file,) else (),
    )


def _described(file: SourceFile, tiff: Any) -> Contents:
    found = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
    claimed = {math.prod(metadata["shape"]) for metadata in tiff.shaped_metadata or ()}
    if found[0].kind not in _DIALECTS or (claimed and any(series.size not in claimed for series in found)):
        raise ValueError("it is truncated, or its metadata do not describe its pages")
    if len(found) > 1 and all(series.size == series.keyframe.size and not series.name for series in found):
        return _plain(file, tiff)  # a movie that was written frame by frame
    return Contents([_described_image(file, tiff, series) for series in found])


def _lay_out(file: SourceFile, tiff: Any) -> Contents:
    if ndtiff.is_member(tiff):
        return ndtiff.read_set(file, tiff)
    if tiff.pages.first.is_scanimage and not tiff.is_imagej:
        return scanimage.lay_out(all_pages(file, tiff), tiff.pages.first)
    contents = _described(file, tiff) if any(getattr(tiff, f"is_{kind}") for kind in _DIALECTS) else _plain(file, tiff)
    facts: dict[str, Any] = {"scale": scale_of(tiff), "channels": channel_names(tiff)}
    return replace(contents, images=[replace(image, **facts) for image in contents.images])


def read(file: SourceFile) -> Contents:
    with open_tiff(file) as tiff:
        check_whole(tiff)
        _check_palette(file, tiff)
        description = tiff.pages.first.description
        contents = ome_tiff.read_set(file, description) if ome_tiff.is_ome(description) else _lay_out(file, tiff)
        contents.notes += notes_on(tiff.pages.first)
        return contents

"""Micro-Manager's NDTiff: TIFF files whose frames are labelled in ``NDTiff.index``."""

import itertools
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import tifffile

from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.tiff_file import check_whole, open_tiff
from fmdscale.io.sources.formats.tiff_pages import Page, PageTable, colours_of, stack_of
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import Contents, Scale

_AXES = {"time": "T", "z": "Z", "position": "P", "row": "P", "column": "P"}  # any other is a channel


def is_member(tiff: Any) -> bool:
    """Also without its index, when its pages must not pass for a plain stack."""
    return bool(tiff.is_micromanager and (tiff.micromanager_metadata or {}).get("MajorVersion", 0) >= 2)


def _entries(index: SourceFile) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:  # tifffile reads an index only from a path
        copy = Path(folder, index.name)
        copy.write_bytes(index.read())
        return list(tifffile.read_ndtiff_index(copy))


def _labelled_pages(file: SourceFile, entries: list[Any]) -> list[tuple[dict[str, Any], Page]]:
    by_file = defaultdict(list)
    for labels, name, offset, *_ in entries:
        by_file[name].append((labels, offset))
    if file.name not in by_file:
        raise ValueError("NDTiff.index does not list it")
    pages: list[tuple[dict[str, Any], Page]] = []
    for name, frames in by_file.items():
        labels, offsets = zip(*frames, strict=True)
        with open_tiff(member := file.beside(name)) as tiff:
            check_whole(tiff)
            if len(tiff.pages) != len(frames):
                raise ValueError(f"it holds {len(tiff.pages)} frames, but NDTiff.index lists {len(frames)}")
            pages += zip(labels, PageTable(member).run(tiff.pages.first, offsets), strict=True)
    return pages


def read_set(file: SourceFile, tiff: Any) -> Contents:
    index = file.beside("NDTiff.index")
    labelled = _labelled_pages(file, _entries(index))
    names = sorted(labelled[0][0], key=lambda name: ("PTZC".index(_AXES.get(name, "C")), name != "channel", name))
    pages = {tuple(labels[name] for name in names): page for labels, page in labelled}
    ticks = [list(dict.fromkeys(column)) for column in zip(*pages, strict=True)]
    ticks = [along if isinstance(along[0], str) else sorted(along) for along in ticks]
    if (expected := math.prod(map(len, ticks))) != len(labelled) or len(pages) != len(labelled):
        raise ValueError(f"its acquisition has {len(pages)} of {expected} frames")
    ordered = [pages[key] for key in itertools.product(*ticks)]
    summary = tiff.micromanager_metadata.get("Summary", {})
    pixel = micrometres(summary.get("PixelSize_um"))
    image = stack_of(
        ordered,
        "".join(_AXES.get(name, "C") for name in names),
        tuple(map(len, ticks)),
        scale=Scale(pixel, pixel, micrometres(summary.get("z-step_um")), seconds(summary.get("Interval_ms"), "ms")),
        channels=tuple(map(str, ticks[names.index("channel")])) if "channel" in names else (),
        colours=colours_of(tiff.pages.first),
        files=tuple(dict.fromkeys(page.file for page in ordered)),
    )
    return Contents([image], side_files=(index,))

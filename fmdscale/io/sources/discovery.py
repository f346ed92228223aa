"""Finding the images of a source, and which of them make one field of view."""

from collections.abc import Hashable

from fmdscale.errors import InputError
from fmdscale.io.sources.catalogue import Catalogue, View
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.fmd import FmdLayout
from fmdscale.io.sources.folders import views_by_folder
from fmdscale.io.sources.formats import METAMORPH, READABLE, suffix_of
from fmdscale.io.sources.headers import read_headers
from fmdscale.io.sources.image import Choices
from fmdscale.io.sources.listing import list_files
from fmdscale.io.sources.metamorph import MetaMorph
from fmdscale.io.sources.naming import is_thumbnail, run_of
from fmdscale.io.sources.pattern import Pattern
from fmdscale.io.sources.plates import Plates
from fmdscale.io.sources.remarks import STILL_WRITTEN, Remarks
from fmdscale.io.sources.series import checked_axes
from fmdscale.io.storage.location import Location


def _views_by_pattern(
    root: Location, top: str, files: list[SourceFile], pattern: Pattern, choices: Choices, remarks: Remarks
) -> list[View]:
    kept = []
    for file in files:
        if not pattern.match(file.path) or suffix_of(file.path) == METAMORPH:
            remarks.leave_out(file.path, "no match for the pattern")
        elif is_thumbnail(file.name) and "thumb" not in pattern.text.lower():
            remarks.leave_out(file.path, "thumbnails")
        else:
            kept.append(file)
    if files and not kept:
        raise InputError(f"No file in {root} matches --pattern {pattern.text}. One is named {files[0].path}.")
    return pattern.views(top, read_headers(kept, choices, pattern.run_of, remarks), remarks)


def _views_by_layout(
    root: Location, top: str, files: list[SourceFile], choices: Choices, remarks: Remarks
) -> list[View]:
    """Label the files of FMD, MetaMorph and plate folders by those layouts, and all others by their folders."""
    fmd, metamorph, plates = FmdLayout(f"{root}/" if top else ""), MetaMorph(), Plates()
    files = metamorph.without_extras(fmd.without_averages(files, remarks), remarks, only=not top)
    files = plates.without_extras(files, remarks) if top or len(files) > 1 else files

    def stack_of(path: str) -> Hashable:
        return metamorph.run_of(path) or plates.run_of(path) or run_of(path)

    views, headers = fmd.views(read_headers(files, choices, stack_of, remarks), remarks)
    for layout in (metamorph, plates):
        found, headers = layout.views(top, headers, remarks)
        views += found
    return views + views_by_folder(top, headers, remarks)


def discover(
    root: Location, pattern: str | None = None, axes: str | None = None, dataset: str | None = None
) -> Catalogue:
    """Catalogue the fields of view below a root, from listings and headers only. See `open_archive` for the options."""
    remarks, choices, labelling = Remarks(), Choices(checked_axes(axes), dataset), Pattern(pattern) if pattern else None
    files, is_folder = list_files(root, remarks)
    top = f"{root.name}/" if is_folder else ""
    if labelling:
        views = _views_by_pattern(root, top, files, labelling, choices, remarks)
    else:
        views = _views_by_layout(root, top, files, choices, remarks)
    if not views:
        raise InputError(" ".join([f"{root} holds no images that fmdscale reads ({READABLE}).", *remarks.lines()[:3]]))
    return Catalogue(root, views, remarks.lines(), remarks.left_out_as(STILL_WRITTEN))

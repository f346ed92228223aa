"""Finding the images of a source, and which of them make one field of view."""

from fmdscale.errors import InputError
from fmdscale.io.sources.catalogue import Catalogue, View
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.fmd import FmdLayout
from fmdscale.io.sources.folders import views_by_folder
from fmdscale.io.sources.formats import READABLE
from fmdscale.io.sources.headers import read_headers
from fmdscale.io.sources.listing import list_files
from fmdscale.io.sources.naming import template_of
from fmdscale.io.sources.pattern import Pattern
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.series import checked_axes
from fmdscale.io.storage.location import Location


def _matching(root: Location, files: list[SourceFile], pattern: Pattern, remarks: Remarks) -> list[SourceFile]:
    kept = []
    for file in files:
        if pattern.match(file.path):
            kept.append(file)
        else:
            remarks.leave_out(file.path, "no match for the pattern")
    if files and not kept:
        raise InputError(f"No file in {root} matches --pattern {pattern.text}. One is named {files[0].path}.")
    return kept


def discover(root: Location, pattern: str | None = None, axes: str | None = None) -> Catalogue:
    """Reads listings and headers only."""
    remarks, axes, labelling = Remarks(), checked_axes(axes), Pattern(pattern) if pattern else None
    files, is_folder = list_files(root, remarks)
    top = f"{root.name}/" if is_folder else ""
    views: list[View]
    if labelling:
        headers = read_headers(_matching(root, files, labelling, remarks), axes, labelling.run_of, remarks)
        views = labelling.views(top, headers, remarks)
    else:
        fmd = FmdLayout(f"{root}/" if is_folder else "")
        headers = read_headers(fmd.without_averages(files, remarks), axes, template_of, remarks)
        views, others = fmd.views(headers, remarks)
        views += views_by_folder(top, others, remarks)
    if not views:
        raise InputError(" ".join([f"{root} holds no images that fmdscale reads ({READABLE}).", *remarks.lines()[:3]]))
    return Catalogue(root, views, remarks.lines())

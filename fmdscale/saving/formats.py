"""Which format a target's name asks for."""

import os
import re
from typing import Literal, NamedTuple

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Location, Source

_FOLDER_FORMATS = ("tif", "ome.tif", "fmd")


class Format(NamedTuple):
    layout: Literal["archive", "ome.zarr", "file", "mirror", "fmd"]
    flavour: str | None = None  # of a mirrored folder's files; None follows the source


def format_by_suffix(target: Location) -> Format | None:
    name = target.name.lower()
    if name.endswith(".zarr"):
        return Format("ome.zarr" if name.endswith(".ome.zarr") else "archive")
    return Format("file") if name.endswith((".tif", ".tiff")) else None


def format_of(target: Source, folder_format: str | None) -> Format:
    location = Location.of(target)
    if found := format_by_suffix(location):
        if folder_format is not None:
            raise InputError(f"The suffix of {location} gives its format. `format` (--format) is for a folder.")
        return found
    if folder_format not in (None, *_FOLDER_FORMATS):
        raise InputError(f"Unknown folder format {folder_format!r}. Choose from: {', '.join(_FOLDER_FORMATS)}.")
    is_folder = folder_format or str(target).endswith(("/", os.sep)) or os.path.isdir(location.url)
    if not is_folder and (suffix := re.search(r"\.[A-Za-z]\w{0,3}$", location.name)):
        raise InputError(
            f"{location}: fmdscale does not write {suffix[0]}. "
            "End the name in .tif, .ome.tif, .ome.zarr or .zarr, or in / for a folder."
        )
    return Format("fmd") if folder_format == "fmd" else Format("mirror", folder_format)

"""One reader for each format. A reader looks at headers only, and is imported when a file needs it."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile, reading
from fmdscale.io.sources.image import Contents

STORE = "/"  # stands for the suffix of a Zarr store, which is known by its contents
_READERS = {
    **dict.fromkeys((".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk"), "tiff"),
    ".ome": "ome_tiff",
    ".png": "png",
    ".nd2": "nikon",
    ".czi": "zeiss",
    ".lif": "leica",
    STORE: "ome_zarr",
}
_LOSSY = "JPEG is lossy, so its noise is not the detector's. Export the images again as TIFF"
_PACKED = "fmdscale looks inside plain .tar files only. Unpack it"
_FOREIGN = "fmdscale does not read this format. Export it as OME-TIFF"
_REFUSALS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _LOSSY),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".bz2", ".xz", ".7z"), _PACKED),
    **dict.fromkeys((".avi", ".bmp", ".dv", ".gif", ".h5", ".ims", ".oib", ".oir", ".mp4", ".vsi", ".zvi"), _FOREIGN),
}
READABLE = "TIFF, PNG, LSM, ND2, CZI, LIF, OME-Zarr or tar"


def suffix_of(path: str) -> str:
    return STORE if path.endswith(STORE) else "." + path.rpartition(".")[2].lower()


def is_readable(path: str) -> bool:
    return suffix_of(path) in _READERS


def refusal(path: str) -> str | None:
    """Why a file that may well hold images is not read."""
    return _REFUSALS.get(suffix_of(path))


@cache
def _reader(suffix: str) -> Callable[[SourceFile], Contents]:
    read: Callable[[SourceFile], Contents] = import_module(f"{__name__}.{_READERS[suffix]}").read
    return read


def read_contents(file: SourceFile) -> Contents:
    try:
        read = _reader(suffix_of(file.path))
    except ImportError as error:
        raise InputError(f"{file} needs the package {error.name}: pip install 'fmdscale[formats]'") from None
    with reading(file):
        if file.size == 0 and suffix_of(file.path) != STORE:
            raise ValueError("it is empty")
        return read(file)


def is_tiff(path: str) -> bool:
    return _READERS[suffix_of(path)] == "tiff"

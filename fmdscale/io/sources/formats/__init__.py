"""One reader for each format. A reader looks at headers only, and is imported when a file needs it."""

from importlib import import_module

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile, reading
from fmdscale.io.sources.formats import plugins
from fmdscale.io.sources.image import Choices, Contents

STORE = "/"  # stands for the suffix of a Zarr store, which is known by its contents
METAMORPH = ".nd"  # describes the TIFF files beside it
_READERS = {
    **dict.fromkeys((".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk"), "tiff"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5", ".nwb"), "hdf5"),
    **dict.fromkeys((".dv", ".r3d", ".mrc", ".mrcs"), "mrc"),
    ".ome": "ome_tiff",
    ".png": "png",
    ".nd2": "nikon",
    ".czi": "zeiss",
    ".lif": "leica",
    STORE: "ome_zarr",
}
_EXTRAS = {"hdf5": "hdf5", "nikon": "nd2", "leica": "lif"}
_LOSSY = "JPEG is lossy, so its noise is not the detector's. Export the images again as TIFF"
_PACKED = "fmdscale looks inside plain .tar files only. Unpack it"
_FOREIGN = "fmdscale does not read this format. Install a bioio plugin that does, or export it as OME-TIFF"
_VIDEO = "video is lossy, so its noise is not the detector's. Export the images again as TIFF"
_REFUSALS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _LOSSY),
    **dict.fromkeys((".mp4", ".mov", ".mpg", ".mpeg", ".wmv"), _VIDEO),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".bz2", ".xz", ".7z"), _PACKED),
}
_FOREIGN_SUFFIXES = (".avi", ".bmp", ".gif", ".ims", ".oib", ".oif", ".oir", ".sld", ".sldy", ".vsi", ".zvi")
READABLE = "TIFF, PNG, LSM, ND2, CZI, LIF, DeltaVision, MRC, MetaMorph, HDF5, NWB, OME-Zarr or tar"


def suffix_of(path: str) -> str:
    return STORE if path.endswith(STORE) else "." + path.rpartition(".")[2].lower()


def is_readable(path: str) -> bool:
    suffix = suffix_of(path)
    return suffix in _READERS or suffix == METAMORPH or (suffix not in _REFUSALS and plugins.reads(suffix))


def refusal(path: str) -> str | None:
    """Why a file that may well hold images is not read."""
    return _FOREIGN if suffix_of(path) in _FOREIGN_SUFFIXES else _REFUSALS.get(suffix_of(path))


def read_contents(file: SourceFile, choices: Choices) -> Contents:
    name = _READERS.get(suffix_of(file.path), "plugins")
    try:
        reader = import_module(f"{__name__}.{name}")
    except ImportError as error:
        extra = _EXTRAS.get(name, "formats")
        raise InputError(f"{file} needs the package {error.name}: pip install 'fmdscale[{extra}]'") from None
    with reading(file):
        if file.size == 0 and suffix_of(file.path) != STORE:
            raise ValueError("it is empty")
        # These two formats hold arrays with unnamed axes, so they need to know what the user has said.
        contents: Contents = reader.read(file, choices) if name in ("hdf5", "tiff") else reader.read(file)
        return contents


def is_tiff(path: str) -> bool:
    return _READERS.get(suffix_of(path)) == "tiff"

"""A camera's maps in files: our own TIFF of three pages, or a maker's TIFF for each map."""

import hashlib
import io
import json
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tifffile
import xarray as xr

from fmdscale.errors import InputError, StoreError
from fmdscale.io.opening import open_archive
from fmdscale.io.sources.file import reading
from fmdscale.io.storage.location import Location, Source, redact
from fmdscale.io.storage.zarr_stores import store_of
from fmdscale.kernels.camera.maps import MAPS, CameraMaps
from fmdscale.kernels.types import Array, as_floats
from fmdscale.schema import FRAME_DIMS

Camera = xr.Dataset | Source | Mapping[str, Any]

_FORMAT = "fmdscale camera 1"
_TIFF = (".tif", ".tiff")
_HEADER_BYTES = 2048  # in which a camera file has its description
_WORDS = {"offset": "offset", "variance": "var(iance)?", "gain": "gain"}
_HOW_TO_GIVE = (
    "Give the file that `fmdscale camera DARKS` writes, or a folder with offset.tif, variance.tif and gain.tif."
)


def _checksum(pages: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(pages, "<f4").data).hexdigest()


def _is_camera_file(file: Location) -> bool:
    return file.is_file() and _FORMAT.encode() in file.read(0, _HEADER_BYTES)


def _read_own_file(file: Location) -> dict[str, Any]:
    if not _is_camera_file(file):
        problem = "is no camera file that this version of fmdscale reads" if file.exists() else "does not exist"
        raise InputError(f"{file} {problem}. {_HOW_TO_GIVE}")
    with reading(file), tifffile.TiffFile(io.BytesIO(file.read())) as tiff:
        pages, description = tiff.asarray(), tiff.pages.first.description
    if _checksum(pages) not in description:
        raise InputError(f"{file} is damaged: its maps do not match their checksum. Restore it, or calibrate again.")
    return dict(zip(MAPS, pages, strict=True))


def _read_map_file(file: Source, name: str) -> Array:
    """A maker's map, read as any other image is: checked for damage, and with Fiji's signed pixels."""
    images = open_archive(file, masked=False)["raw"]
    if images.size != images.sizes["y"] * images.sizes["x"]:
        raise InputError(f"The camera's {name}, {Location.of(file)}, holds several frames, but a map is one image.")
    return images.compute(scheduler="synchronous").values


def _read_with_xarray(place: Location) -> xr.Dataset:
    try:
        if place.name.lower().endswith(".nc"):
            return xr.load_dataset(io.BytesIO(place.read()))
        return xr.open_zarr(store_of(place), consolidated=False, chunks=None).load()  # type: ignore[no-any-return]
    except (OSError, ValueError) as error:
        raise InputError(f"{place} cannot be read as a Dataset: {redact(error)}") from None


def _load(place: Location) -> Mapping[Any, Any]:
    if place.name.lower().endswith((".nc", ".zarr")):
        return _read_with_xarray(place)
    return _read_own_file(place) if place.is_file() or not place.entries() else _find_in_folder(place)


def _warn_of_unused(unused: Iterable[Any], used: Iterable[Any]) -> None:
    """A variance or a gain under another name would otherwise be missed without a word."""
    if (names := sorted(map(str, unused))) and (lacking := [name for name in MAPS if name not in used]):
        logging.getLogger("fmdscale").warning(
            f"The camera has no map named {' or '.join(lacking)}, and these are not used: {', '.join(names[:8])}. "
            "Rename any that is such a map. A map of read noise must be squared to give the variance."
        )


def _find_in_folder(folder: Location) -> dict[str, Any]:
    names = sorted(name for name in folder.entries() if name.lower().endswith(_TIFF) and not name.startswith("."))
    found = {}
    for kind, word in _WORDS.items():
        whole_word = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{word}(s|map)?)(?![a-z])"  # also as in cameraOffset
        matches = [name for name in names if re.search(whole_word, name)]
        if len(matches) > 1:
            raise InputError(
                f"{folder} has several {kind} maps: {', '.join(matches)}. Name each file, as in "
                "--camera offset=A.tif,variance=B.tif, or with a dict in Python."
            )
        if matches:
            found[kind] = folder / matches[0]
    if "offset" not in found:
        raise InputError(f"{folder} has no TIFF file with 'offset' in its name. {_HOW_TO_GIVE}")
    _warn_of_unused(set(names) - {file.name for file in found.values()}, found)
    return found


def _as_map(value: Any, name: str) -> Array:
    if isinstance(value, xr.DataArray):
        value = value.transpose(..., *FRAME_DIMS) if set(FRAME_DIMS) <= set(value.dims) else value
    elif not hasattr(value, "shape") and not isinstance(value, int | float | list):
        value = _read_map_file(value, name)
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim == 1 or array.size != np.prod(array.shape[-2:]):
        raise InputError(f"The camera's {name} is {array.dtype} of shape {array.shape}, but a map is numbers (y, x).")
    return array.reshape(array.shape[-2:])


def _check_values(maps: CameraMaps) -> None:
    for name in MAPS:
        if np.isfinite(getattr(maps, name)).mean() < 0.5:
            raise InputError(f"The camera's {name} map is mostly NaN. Leave a map out if it is not known.")
    for wrong, what in ((maps.gain <= 0, "gain is 0 or less"), (maps.variance < 0, "variance is negative")):
        if wrong.any():
            y, x = np.argwhere(wrong)[0]
            raise InputError(
                f"The camera's {what} in {wrong.sum():,} of its pixels, such as y={y}, x={x}. "
                "Set dead pixels to NaN in that map, or calibrate again with `fmdscale camera`."
            )


def read_maps(camera: Camera) -> CameraMaps:
    """The maps in any of their forms, checked. A missing variance or gain is the same in all pixels."""
    if hasattr(camera, "shape"):
        raise InputError("camera is one array. Name its maps, as in camera={'offset': ..., 'variance': ...}.")
    source = camera if isinstance(camera, Mapping) else _load(Location.of(camera))
    given = dict(source)
    unknown = set() if isinstance(source, xr.Dataset) else given.keys() - set(MAPS)
    if "offset" not in given or unknown:
        raise InputError(
            f"The camera has the maps {', '.join(map(str, given)) or '(none)'}. "
            "It needs offset, and may have variance and gain, all in counts."
        )
    _warn_of_unused(given.keys() - set(MAPS), given)
    arrays = {
        name: _as_map(value, name) for name, value in ({"variance": 0, "gain": 1} | given).items() if name in MAPS
    }
    if len(shapes := {array.shape for array in arrays.values() if array.ndim}) != 1:
        sizes = ", ".join(f"{name} {'x'.join(map(str, array.shape)) or 'one number'}" for name, array in arrays.items())
        raise InputError(f"The camera's maps must be images of one size, but are: {sizes}.")
    (shape,) = shapes
    _check_values(maps := CameraMaps(*(as_floats(np.broadcast_to(arrays[name], shape)) for name in MAPS)))
    return maps


def as_dataset(maps: CameraMaps) -> xr.Dataset:
    return xr.Dataset({name: (FRAME_DIMS, getattr(maps, name)) for name in MAPS})


def open_camera(source: Camera) -> xr.Dataset:
    """Read an sCMOS camera's calibration maps, and check that they can be used.

    Args:
        source: A file from `save_camera` or ``fmdscale camera``; a Dataset that xarray saved as ``.zarr`` or ``.nc``;
            a folder of TIFFs with ``offset``, ``variance`` and ``gain`` in their names; or a dict from those words to
            files, arrays or numbers. Only the offset is required.

    Returns:
        A Dataset over ``(y, x)``, for ``camera=``: the ``offset`` in counts, the read noise's ``variance`` in counts
        squared, and the ``gain``, of which only the ratios between pixels matter.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> camera = fs.open_camera({"offset": np.full((4, 6), 100), "variance": 9})
        >>> camera.variance.shape, float(camera.gain[0, 0])
        ((4, 6), 1.0)
    """
    return as_dataset(read_maps(source))


def check_camera_target(file: Location) -> None:
    if not file.name.lower().endswith(_TIFF):
        raise InputError(f"A camera file's name ends in .tif, unlike {file}.")
    file.require_writable()
    if file.exists() and not _is_camera_file(file):
        raise StoreError(f"{file} exists and is no camera file, so it is not overwritten. Choose another name.")


def save_camera(camera: Camera, target: Source, *, overwrite: bool = False) -> None:
    """Write a camera's maps as one TIFF file with three float32 pages: offset, variance and gain.

    Args:
        camera: A Dataset from `calibrate_camera`, or anything that `open_camera` takes.
        target: A path or URL that ends in ``.tif``.
        overwrite: Replace a camera file that holds other maps. No other kind of file is ever replaced.

    Example:
        >>> import fmdscale as fs
        >>> camera = fs.simulate_camera((32, 32))
        >>> fs.save_camera(camera, "camera.tif")
        >>> fs.open_camera("camera.tif").equals(camera)
        True
    """
    check_camera_target(file := Location.of(target))
    maps = read_maps(camera)
    pages = np.stack([getattr(maps, name) for name in MAPS])
    checksum = _checksum(pages)
    if not overwrite and file.exists() and checksum.encode() not in file.read(0, _HEADER_BYTES):
        raise StoreError(f"{file} holds other maps. Choose another name, or give --overwrite, which deletes them.")
    description = json.dumps({"format": _FORMAT, "pages": MAPS, "sha256": checksum})
    tifffile.imwrite(content := io.BytesIO(), pages, photometric="minisblack", description=description, metadata=None)
    file.write([content.getvalue()], durable=True)

"""ImageJ hyperstacks and OME-TIFF. Both are laid out first, and then filled frame by frame in any order."""

import io
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Location
from fmdscale.io.writers.colours import display_colours, known_colour
from fmdscale.io.writers.image_info import RECORD_PREFIX, ImageInfo, Record, without_blanks
from fmdscale.io.writers.ome_xml import Described, legible, ome_xml
from fmdscale.kernels.types import Array

_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_OME_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")
_CLASSIC_LIMIT = 2**32 - 2**25
_BYTES_PER_PAGE = 512  # its tags and its label
_MOST_PIXELS_IN_MEMORY = 2**18


class Hyperstack(NamedTuple):
    """One image to write to a TIFF, with an iterable of its frames."""

    image: ImageInfo
    captures: int
    frames: Iterable[tuple[tuple[int, int, int], Array]]  # every one, with its capture, plane and channel

    @property
    def shape(self) -> tuple[int, ...]:
        return self.captures, self.image.planes, len(self.image.channels), *self.image.frame


def _fitting_types(dtype: np.dtype[Any], ome: bool) -> list[str]:
    is_too_wide = dtype.kind in "iu" and dtype.itemsize == 8  # numpy calls their cast to float64 safe
    return [name for name in (_OME_TYPES if ome else _IMAGEJ_TYPES) if np.can_cast(dtype, name) and not is_too_wide]


def fits_imagej(dtype: np.dtype[Any]) -> bool:
    return bool(_fitting_types(dtype, ome=False))


def tiff_type(image: ImageInfo, ome: bool) -> np.dtype[Any]:
    """The narrowest of the format's types that holds every value."""
    if names := _fitting_types(image.dtype, ome):
        return np.dtype(names[0]).newbyteorder("<")
    others = ".ome.tif or .zarr" if _fitting_types(image.dtype, ome=True) else ".zarr"
    raise InputError(
        f"{image.name}: {'OME-TIFF' if ome else 'ImageJ'} has no {image.dtype} pixels. "
        f"Write {others}, or round (--dtype)."
    )


def _lookup_tables(image: ImageInfo) -> list[Array] | None:
    """Without any known colour, ImageJ chooses its own."""
    if len(image.details) < 2 or not any(map(known_colour, image.details)):
        return None
    colours = (list(bytes.fromhex(colour)) for colour in display_colours(list(image.details)))
    return [np.outer(colour, np.linspace(0, 1, 256)).round().astype(np.uint8) for colour in colours]


def _imagej_metadata(stack: Hyperstack, record: str) -> dict[str, Any]:
    image = stack.image
    labels = [legible(channel.name) for channel in image.details] * (stack.captures * image.planes)
    # The unit of x also serves z. Without a resolution, it would make each pixel one micrometre wide.
    units = {"unit": "um"} if image.pixel_width else {"unit": "pixel", "zunit": "um"} if image.z_step else {}
    return without_blanks(
        {
            **units,
            "spacing": image.z_step,
            "finterval": image.frame_interval,
            "mode": "composite" if len(image.channels) > 1 else None,
            "Labels": labels if any(labels) else None,
            "LUTs": _lookup_tables(image),
            "Info": record,
        }
    )


def _ome_description(stacks: Sequence[Hyperstack], types: Sequence[np.dtype[Any]], record: str) -> bytes:
    starts = itertools.accumulate((math.prod(stack.shape[:3]) for stack in stacks), initial=0)
    described = [
        Described(str(i), stack.image, stack.captures, dtype, start, "" if i else record)
        for i, (stack, dtype, start) in enumerate(zip(stacks, types, starts, strict=False))
    ]
    return ome_xml(described)


def _resolution(image: ImageInfo, ome: bool) -> dict[str, Any]:
    if not (image.pixel_width and image.pixel_height):
        return {}
    scale, unit = (1e4, "CENTIMETER") if ome else (1, "NONE")
    return {"resolution": (scale / image.pixel_width, scale / image.pixel_height), "resolutionunit": unit}


def _lay_out(file: IO[bytes], stacks: Sequence[Hyperstack], record: Record, ome: bool) -> list[int]:
    """Write all but the pixels, and give the offset of each stack's."""
    text = RECORD_PREFIX + json.dumps(record, allow_nan=False)
    types = [tiff_type(stack.image, ome) for stack in stacks]
    description = _ome_description(stacks, types, text) if ome else b""
    size = max(2 * len(text), len(description)) + sum(
        math.prod(stack.shape[:3]) * (math.prod(stack.image.frame) * dtype.itemsize + _BYTES_PER_PAGE)
        for stack, dtype in zip(stacks, types, strict=True)
    )
    large = size > _CLASSIC_LIMIT
    offsets: list[int] = []
    with tifffile.TiffWriter(file, byteorder="<", bigtiff=large and ome, imagej=not ome, ome=False) as writer:
        for stack, dtype in zip(stacks, types, strict=True):
            place = writer.write(
                shape=stack.shape if ome else (*stack.shape, 1),  # or a width of one is taken for samples
                dtype=dtype,
                photometric="minisblack",
                metadata=None if ome else {"axes": "TZCYXS", **_imagej_metadata(stack, text)},
                description=description if ome and not offsets else None,
                truncate=large and not ome,  # as ImageJ does over 4 GB: one page describes all
                returnoffset=True,
                **_resolution(stack.image, ome),
            )
            assert place is not None
            offsets.append(place[0])
    return offsets


def _write(file: IO[bytes], stacks: Sequence[Hyperstack], record: Record, ome: bool) -> None:
    for stack, offset in zip(stacks, _lay_out(file, stacks, record, ome), strict=True):
        dtype = tiff_type(stack.image, ome)
        for place, frame in stack.frames:
            file.seek(offset + int(np.ravel_multi_index(place, stack.shape[:3])) * frame.size * dtype.itemsize)
            file.write(np.ascontiguousarray(frame, dtype).data)


def write_tiff(path: Path, stacks: Sequence[Hyperstack], record: Record, ome: bool) -> int:
    """Write the file and return its size. A small one is built in memory, since each seek on a disk costs the GIL."""
    if sum(math.prod(stack.shape) for stack in stacks) <= _MOST_PIXELS_IN_MEMORY:
        _write(content := io.BytesIO(), stacks, record, ome)
        return path.write_bytes(content.getbuffer())
    with path.open("wb") as file:
        _write(file, stacks, record, ome)
        return file.seek(0, io.SEEK_END)


def read_record(location: Location) -> Record | None:
    """The record of how a TIFF was made, or None unless it is a whole file that fmdscale wrote."""
    with location.open() as handle:
        try:
            with tifffile.TiffFile(handle) as tiff:
                if tiff.ome_metadata:
                    root = ElementTree.fromstring(tiff.ome_metadata)
                    text = root.findtext("{*}Image/{*}Description", "")
                    last = tiff.pages[
                        sum(int(data.attrib["PlaneCount"]) for data in root.iterfind(".//{*}TiffData")) - 1
                    ]
                    if last.dataoffsets[-1] + last.databytecounts[-1] > tiff.filehandle.size:
                        return None
                else:
                    imagej, first = tiff.imagej_metadata or {}, tiff.pages.first
                    text = imagej["Info"]
                    if first.dataoffsets[0] + first.nbytes * imagej["images"] > tiff.filehandle.size:
                        return None
            return dict(json.loads(text.removeprefix(RECORD_PREFIX))) if text.startswith(RECORD_PREFIX) else None
        except Exception:  # another program's file may fail in any way
            return None

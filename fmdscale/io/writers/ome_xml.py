"""OME-XML, which describes the images of an OME-TIFF and of an OME-Zarr collection."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from fmdscale.io.writers.image_info import Channel, ImageInfo, without_blanks

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_TYPES = {
    "float16": "float",
    "float32": "float",
    "float64": "double",
    "bool": "uint8",
    "int64": "double",
    "uint64": "double",
}
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Described(NamedTuple):
    """One image as OME-XML describes it: its ID, metadata, length and pixel type, and its place in a TIFF."""

    id: str
    image: ImageInfo
    captures: int
    dtype: np.dtype[Any]
    first_page: int | None = None  # in a TIFF, whose pages run through channels, then planes, then captures
    description: str = ""


def legible(text: str) -> str:
    """Without the characters that XML cannot hold."""
    return _NOT_IN_XML.sub("\ufffd", text)


def _add(parent: Element, tag: str, **attributes: Any) -> Element:
    known = {name: value for name, value in without_blanks(attributes).items() if value == value}
    return SubElement(parent, tag, {name: legible(str(value)) for name, value in known.items()})


def _packed(channel: Channel) -> int | None:
    """Red, green, blue and alpha in one signed integer."""
    return int.from_bytes(bytes.fromhex(f"{channel.colour[1:]}FF"), signed=True) if channel.colour else None


def _planes(image: ImageInfo, captures: int) -> Iterator[dict[str, Any]]:
    stage = image.setup.stage_x, image.setup.stage_y
    for capture, plane, number in np.ndindex(captures, image.planes, len(image.channels)):
        channel = image.details[number]
        facts: dict[str, Any] = {"DeltaT": channel.time_at(plane, capture), "ExposureTime": channel.exposure}
        for axis, value in zip("XYZ", (*stage, image.setup.depth_at(plane)), strict=True):
            facts |= {} if value is None else {f"Position{axis}": value, f"Position{axis}Unit": "µm"}
        if any(value is not None for value in facts.values()):
            yield {"TheT": capture, "TheZ": plane, "TheC": number, **facts}


def _add_image(root: Element, one: Described, objective: int | None) -> None:
    image = one.image
    element = _add(root, "Image", ID=f"Image:{one.id}", Name=image.name)
    for tag, text in without_blanks({"AcquisitionDate": image.setup.date, "Description": one.description}).items():
        SubElement(element, tag).text = legible(text)
    if objective is not None:
        _add(element, "InstrumentRef", ID="Instrument:0")
        _add(element, "ObjectiveSettings", ID=f"Objective:{objective}")
    sizes = dict(zip("TZCYX", (one.captures, image.planes, len(image.channels), *image.frame), strict=True))
    # The schema's default units are ours: micrometres, seconds, and nanometres for light.
    pixels = _add(
        element,
        "Pixels",
        ID=f"Pixels:{one.id}",
        DimensionOrder="XYZCT" if one.first_page is None else "XYCZT",
        Type=_TYPES.get(one.dtype.name, one.dtype.name),
        **{f"Size{axis}": size for axis, size in sizes.items()},
        PhysicalSizeX=image.pixel_width,
        PhysicalSizeY=image.pixel_height,
        PhysicalSizeZ=image.z_step,
        TimeIncrement=image.frame_interval,
    )
    for number, channel in enumerate(image.details):
        light = {"ExcitationWavelength": channel.excitation, "EmissionWavelength": channel.emission}
        _add(
            pixels,
            "Channel",
            ID=f"Channel:{one.id}:{number}",
            SamplesPerPixel=1,
            Name=channel.name,
            Color=_packed(channel),
            **light,
        )
    if one.first_page is None:
        _add(pixels, "MetadataOnly")
    else:
        _add(pixels, "TiffData", IFD=one.first_page, PlaneCount=sizes["T"] * sizes["Z"] * sizes["C"])
    if image.has_frame_facts:
        for attributes in _planes(image, one.captures):
            _add(pixels, "Plane", **attributes)


def ome_xml(images: Sequence[Described]) -> bytes:
    """The OME-XML of these images, in ASCII, as a TIFF's description must be."""
    root = Element("OME", xmlns=_SCHEMA, Creator="fmdscale")
    lenses = [
        (setup.objective, setup.magnification, setup.numerical_aperture)
        for setup in (one.image.setup for one in images)
    ]
    numbers = {lens: number for number, lens in enumerate(dict.fromkeys(filter(any, lenses)))}
    if numbers:
        instrument = _add(root, "Instrument", ID="Instrument:0")
        for (model, magnification, aperture), number in numbers.items():
            _add(
                instrument,
                "Objective",
                ID=f"Objective:{number}",
                Model=model,
                NominalMagnification=magnification,
                LensNA=aperture,
            )
    for one, lens in zip(images, lenses, strict=True):
        _add_image(root, one, numbers.get(lens))
    return b'<?xml version="1.0" encoding="UTF-8"?>' + bytes(tostring(root))

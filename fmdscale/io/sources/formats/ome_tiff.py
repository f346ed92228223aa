"""OME-TIFF: XML that deals the pages of one or more files into images.

tifffile follows a set only on a local disk, from its master file, and fills in zeros for what is missing.
"""

import math
import re
from string import ascii_uppercase
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile, reading
from fmdscale.io.sources.formats.tiff_file import check_whole, open_tiff
from fmdscale.io.sources.formats.tiff_pages import Page, all_pages, colours_of, stack_of
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import Contents, Image, Scale

_ROOT = re.compile(r"<(?:\w+:)?OME\b")
_OWN_UUID = re.compile(_ROOT.pattern + r"[^>]*?\sUUID=[\"']([^\"']+)")


class _Member(NamedTuple):
    pages: list[Page]
    colours: tuple[str | None, ...]


class _Members:
    """The files that the XML refers to, each read once."""

    def __init__(self, master: SourceFile, root: Element) -> None:
        self.master, self.uuid = master, root.get("UUID")
        references = (data.find("{*}UUID") for data in root.iterfind(".//{*}TiffData"))
        names = {None if reference is None else reference.get("FileName", reference.text) for reference in references}
        # A file on its own may have been renamed since its name went into its XML.
        self.is_alone = len(names) <= 1 and not _is_companion(master)
        self.read: dict[str | None, _Member] = {}

    def holding(self, data: Element) -> _Member:
        reference = data.find("{*}UUID")
        if reference is None or self.is_alone or (reference.text == self.uuid and not _is_companion(self.master)):
            name, uuid = None, None
        elif name := reference.get("FileName"):
            uuid = reference.text
        else:
            raise ValueError("its OME-XML refers to another file without naming it")
        if name not in self.read:
            file = self.master.beside(name) if name else self.master
            with open_tiff(file) as tiff:
                check_whole(tiff)
                found = _OWN_UUID.search(tiff.pages.first.description)
                if uuid and found and found[1] != uuid.strip():
                    raise InputError(f"{file} is of another acquisition than {self.master.name}. Restore the set.")
                self.read[name] = _Member(all_pages(file, tiff), colours_of(tiff.pages.first))
        return self.read[name]


def is_ome(description: str) -> bool:
    """Also if the XML is cut short, when its pages must not pass for a plain stack."""
    return description.lstrip().startswith("<") and bool(_ROOT.search(description))


def _is_companion(file: SourceFile) -> bool:
    return file.name.lower().endswith(".ome")


def _frame_interval(pixels: Element) -> float:
    if float(pixels.get("TimeIncrement", 0)):
        return seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    planes = [plane for plane in pixels.iterfind("{*}Plane[@DeltaT]") if plane.get("TheZ") == plane.get("TheC") == "0"]
    times = sorted(float(plane.attrib["DeltaT"]) for plane in planes)
    return seconds(np.median(np.diff(times)), planes[0].get("DeltaTUnit", "s")) if len(times) > 1 else math.nan


def _scale(pixels: Element) -> Scale:
    x, y, z = (micrometres(pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "XYZ")
    return Scale(x, y, z, _frame_interval(pixels))


def _wells(root: Element) -> dict[str, str]:
    """The well of each image that has one, by the image's ID."""
    return {
        image.attrib["ID"]: f"{_row_name(int(well.attrib['Row']))}{int(well.attrib['Column']) + 1}"
        for well in root.iterfind("{*}Plate/{*}Well")
        for image in well.iterfind("{*}WellSample/{*}ImageRef")
    }


def _row_name(row: int) -> str:
    return (_row_name(row // 26 - 1) if row >= 26 else "") + ascii_uppercase[row % 26]


def _image(pixels: Element, members: _Members, well: str) -> tuple[Image, list[Page]]:
    blocks = pixels.findall("{*}TiffData")
    first = members.holding(blocks[0])
    separate, _, height, width, interleaved = first.pages[int(blocks[0].get("IFD", 0))].shaped
    if (height, width) != (int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"])):
        raise ValueError(f"its pages are {height}x{width}, which is not the size in its OME-XML")
    axes = pixels.attrib["DimensionOrder"][:1:-1]
    shape = tuple(int(pixels.attrib[f"Size{axis}"]) // (separate * interleaved if axis == "C" else 1) for axis in axes)
    found: dict[int, Page] = {}
    for data in blocks:
        pages, start = members.holding(data).pages, int(data.get("IFD", 0))
        count = int(data.get("PlaneCount", data.get("NumPlanes", 1 if "IFD" in data.attrib else 0))) or len(pages)
        at = np.ravel_multi_index([int(data.get(f"First{axis}", 0)) for axis in axes], shape)
        found.update(enumerate(pages[start : start + count], int(at)))
    expected = math.prod(shape)
    if (present := sum(index < expected for index in found)) < expected:
        raise ValueError(f"it has {present} of the {expected} frames that its OME-XML claims")
    ordered = [found[index] for index in range(expected)]
    names = tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel"))
    files = tuple(dict.fromkeys(page.file for page in ordered))
    image = stack_of(
        ordered,
        axes,
        shape,
        scale=_scale(pixels),
        channels=names,
        colours=first.colours,
        well=well,
        files=files if files != (members.master,) or not members.is_alone else (),
    )
    return image, ordered


def _metadata_in(file: SourceFile) -> str | bytes:
    if _is_companion(file):
        return file.read()
    with open_tiff(file) as tiff:
        check_whole(tiff)
        return str(tiff.pages.first.description)


def read_set(file: SourceFile, xml: str | bytes) -> Contents:
    """The whole set, from any of its files."""
    master, root = file, fromstring(xml)
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        master = file.beside(pointer.attrib["MetadataFile"])
        with reading(master):
            root = fromstring(_metadata_in(master))
    members, wells = _Members(master, root), _wells(root)
    contents, used = Contents([]), set()
    for element in root.iterfind("{*}Image"):
        pixels = element.find("{*}Pixels")
        if pixels is None or pixels.find("{*}TiffData") is None:
            contents.notes.append(f"describes {element.get('ID')} without TIFF pages. It is left out.")
            continue
        image, pages = _image(pixels, members, wells.get(element.get("ID", ""), ""))
        contents.images.append(image)
        used.update(pages)
    if file != master and file.path not in {page.file.path for page in used}:
        raise ValueError(f"the OME-XML in {master.name} does not list it")
    if unused := sum(len(member.pages) for member in members.read.values()) - len(used):
        contents.notes.append(f"has {unused} pages that its OME-XML does not list, which are left out.")
    if root.find(".//{*}Modulo") is not None:
        contents.notes.append("folds further axes, such as lifetime or angle, into Z, C or T. They stay folded.")
    contents.side_files = () if members.is_alone else (master,)
    return contents


def read(file: SourceFile) -> Contents:
    """From a companion file."""
    return read_set(file, file.read())

"""OME-TIFF, whose XML assigns the pages of one or more files to images.

tifffile follows a set only on a local disk, from its master file, and fills in zeros for what is missing.
"""

import math
import re
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.arranging import arranged, in_written_order
from fmdscale.io.sources.file import SourceFile, reading
from fmdscale.io.sources.formats.micromanager import colours_by_name, start_of, summary_of
from fmdscale.io.sources.formats.ome_xml import acquisition_in, scale_in
from fmdscale.io.sources.formats.tiff_file import check_whole, open_tiff
from fmdscale.io.sources.formats.tiff_pages import Page, all_pages, colours_of, stack_of
from fmdscale.io.sources.image import Contents
from fmdscale.io.sources.naming import row_name

_ROOT = re.compile(r"<(?:\w+:)?OME\b")
_OWN_UUID = re.compile(_ROOT.pattern + r"[^>]*?\sUUID=[\"']([^\"']+)")


class _Member(NamedTuple):
    """The pages of one file of a set, and the names of their colour samples."""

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
        # Micro-Manager keeps these two outside the XML.
        self.date, self.display_colours = "", dict[str, str]()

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
                if len(self.read) == 1 and (summary := summary_of(tiff)):
                    self.date, self.display_colours = start_of(summary), colours_by_name(file, summary)
        return self.read[name]


def is_ome(description: str) -> bool:
    """Whether a TIFF's description is OME-XML, even cut short. A damaged file must not pass for a plain stack."""
    return description.lstrip().startswith("<") and bool(_ROOT.search(description))


def _is_companion(file: SourceFile) -> bool:
    return file.name.lower().endswith(".ome")


def _wells(root: Element) -> dict[str, str]:
    """The well of each image that has one, by the image's ID."""
    return {
        image.attrib["ID"]: f"{row_name(int(well.attrib['Row']) + 1)}{int(well.attrib['Column']) + 1}"
        for well in root.iterfind("{*}Plate/{*}Well")
        for image in well.iterfind("{*}WellSample/{*}ImageRef")
    }


def _page_runs(pixels: Element) -> list[Element]:
    """The elements that list an image's pages. Bio-Formats marks an image that has none with a count of 0."""
    return [data for data in pixels.iterfind("{*}TiffData") if data.get("PlaneCount") != "0"]


def _pages_by_place(pixels: Element, members: _Members, axes: str, shape: tuple[int, ...]) -> dict[int, Page]:
    """The pages that exist, by their places in the flattened image."""
    found: dict[int, Page] = {}
    for data in _page_runs(pixels):
        pages, start = members.holding(data).pages, int(data.get("IFD", 0))
        count = int(data.get("PlaneCount", data.get("NumPlanes", 1 if "IFD" in data.attrib else 0))) or len(pages)
        at = np.ravel_multi_index([int(data.get(f"First{axis}", 0)) for axis in axes], shape)
        found.update(enumerate(pages[start : start + count], int(at)))
    return {place: found[place] for place in sorted(found) if place < math.prod(shape)}


def _goes_on(listed: list[Page], held: list[Page]) -> bool:
    """Whether a file holds the listed pages and then more of their kind, as when its XML was written too early."""
    return len(held) > len(listed) and held[: len(listed)] == listed and len(set(map(str, held))) == 1


def _images(
    root: Element, element: Element, pixels: Element, members: _Members, well: str
) -> tuple[Contents, list[Page]]:
    block = _page_runs(pixels)[0]
    first = members.holding(block)
    if int(block.get("IFD", 0)) >= len(first.pages):
        return Contents([], [f"has no frames of {element.get('ID')}, as when an acquisition is stopped."]), []
    separate, _, height, width, interleaved = first.pages[int(block.get("IFD", 0))].shaped
    if (height, width) != (int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"])):
        raise ValueError(f"its pages are {height}x{width}, which is not the size in its OME-XML")
    axes = pixels.attrib["DimensionOrder"][:1:-1]
    shape = tuple(int(pixels.attrib[f"Size{axis}"]) // (separate * interleaved if axis == "C" else 1) for axis in axes)
    found = _pages_by_place(pixels, members, axes, shape)
    pages, indices = list(found.values()), np.transpose(np.unravel_index(list(found), shape))
    is_alone = members.is_alone and len(root.findall("{*}Image")) == 1
    if is_alone and _goes_on(pages, first.pages) and len(pages) == math.prod(shape):
        pages, indices = first.pages, in_written_order(len(first.pages), shape)
    files = tuple(dict.fromkeys(page.file for page in pages))
    frames = stack_of(
        pages,
        "Q",
        (len(pages),),
        scale=scale_in(pixels),
        channels=tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel")),
        colours=first.colours,
        well=well,
        files=files if files != (members.master,) or not members.is_alone else (),
        acquisition=acquisition_in(root, element, axes, indices, members.date, members.display_colours),
    )
    return arranged(frames, axes, indices, math.prod(shape)), pages


def _metadata_in(file: SourceFile) -> str | bytes:
    if _is_companion(file):
        return file.read()
    with open_tiff(file) as tiff:
        check_whole(tiff)
        return str(tiff.pages.first.description)


def read_set(file: SourceFile, xml: str | bytes) -> Contents:
    """Read a whole multi-file set, starting from any of its files and that file's XML."""
    master, root = file, fromstring(xml)
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        master = file.beside(pointer.attrib["MetadataFile"])
        with reading(master):
            root = fromstring(_metadata_in(master))
    members, wells = _Members(master, root), _wells(root)
    contents, used = Contents([]), set()
    for element in root.iterfind("{*}Image"):
        pixels = element.find("{*}Pixels")
        if pixels is None or not _page_runs(pixels):
            contents.notes.append(f"describes {element.get('ID')} without TIFF pages. It is left out.")
            continue
        images, pages = _images(root, element, pixels, members, wells.get(element.get("ID", ""), ""))
        contents.add(images)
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
    """Read the set that a companion file describes."""
    return read_set(file, file.read())

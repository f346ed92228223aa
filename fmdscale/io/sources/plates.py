"""The folders of plate readers: ImageXpress, CellVoyager, and Operetta or Opera Phenix.

Their files' names give the well, the site, the channel, the plane and the time point. Indexes add the metadata.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fmdscale.io.sources.assembly import Fov, Placed, assemble, with_image
from fmdscale.io.sources.catalogue import View
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.folders import labels_of
from fmdscale.io.sources.headers import Header
from fmdscale.io.sources.naming import well_name
from fmdscale.io.sources.plate_indexes import Index, Record, cellvoyager_index, operetta_index
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.stack import Part

_FOLDER, _TIFF, _WELL = r"(?P<folder>(?:[^/]*/)*?)", r"\.(?i:tiff?)", r"(?P<well>[A-Z]{1,2}[0-9]{2})"
_IMAGEXPRESS = re.compile(
    rf"{_FOLDER}(?:(?i:TimePoint)_?(?P<capture>[0-9]+)/)?(?:ZStep_(?P<plane>[0-9]+)/)?(?P<prefix>[^/]+)_{_WELL}"
    r"(?:_s(?P<site>[0-9]+?))?(?:_w(?P<channel>[0-9]+?))?(?P<thumbnail>_(?i:thumb))?"
    rf"(?P<guid>[0-9A-Fa-f]{{8}}(?:-[0-9A-Fa-f]{{4}}){{3}}-[0-9A-Fa-f]{{12}})?{_TIFF}"
)
_CELLVOYAGER = re.compile(
    rf"{_FOLDER}(?P<prefix>[^/]+)_{_WELL}_T(?P<capture>[0-9]+)F(?P<site>[0-9]+)(?P<action>L[0-9]+A[0-9]+)"
    rf"Z(?P<plane>[0-9]+)C(?P<channel>[0-9]+){_TIFF}"
)
_OPERETTA = re.compile(
    rf"{_FOLDER}(?:(?i:Images)/)?(?:r[0-9]+c[0-9]+/)?r(?P<row>[0-9]+)c(?P<column>[0-9]+)f(?P<site>[0-9]+)"
    rf"p(?P<plane>[0-9]+)(?:rc[0-9]+)?-ch(?P<channel>[0-9]+)(?:sk|t)(?P<capture>[0-9]+)(?P<action>fk[0-9]+fl[0-9]+)?{_TIFF}"
)
_CORRECTION_IMAGE = re.compile(r"(DC|SC|BP|GP|CMOS)[_0-9]")  # CellVoyager's dark frames and flat fields
_USUAL_ROW = re.compile(r"([A-P]|A[A-F])[0-9]")  # T01 or Z01 is more likely a time or a plane

ReadIndex = Callable[[SourceFile], Index]


class _Name(NamedTuple):
    """The place on a plate that a file's path gives, and the function that reads its instrument's index."""

    folder: str
    prefix: str
    well: str
    site: int
    channel: str
    plane: int  # 0 for a projection, or where there is no stack
    capture: int
    action: str  # the step of the protocol, which matters only if two take the same channel
    read_index: ReadIndex | None

    @property
    def stack(self) -> tuple[object, ...]:
        return self[:5]


def _name_from(found: re.Match[str], read_index: ReadIndex | None) -> _Name:
    parts = defaultdict(str, {key: value for key, value in found.groupdict().items() if value})
    well = parts["well"] or well_name(int(parts["row"]), int(parts["column"]))
    site, plane, capture = int(parts["site"] or 1), int(parts["plane"] or 0), int(parts["capture"] or 0)
    channel = parts["channel"] and str(int(parts["channel"]))
    return _Name(parts["folder"], parts["prefix"], well, site, channel, plane, capture, parts["action"], read_index)


def _is_imagexpress(run: Sequence[tuple[SourceFile, re.Match[str]]]) -> bool:
    """Whether ImageXpress wrote these files of one prefix. ``run_B02.tif`` could be anyone's, so it takes more."""
    for _, found in run:
        has_parts = any(found.group("site", "channel", "plane", "capture", "thumbnail"))
        if found["guid"] or (has_parts and _USUAL_ROW.match(found["well"])):
            return True
    file, found = run[0]
    return bool(file.beside_if_present(f"{found['prefix']}.HTD"))


class Plates:
    """Recognises the files that plate readers write, and joins them into wells and sites."""

    def __init__(self) -> None:
        self._names: dict[str, _Name] = {}

    def _recognise(self, files: Sequence[SourceFile]) -> set[str]:
        """Note the places of the plates' images, and return the paths of their thumbnails."""
        runs = defaultdict[tuple[str, str], list[tuple[SourceFile, re.Match[str]]]](list)
        for file in files:
            if found := _CELLVOYAGER.fullmatch(file.path):
                self._names[file.path] = _name_from(found, cellvoyager_index)
            elif found := _OPERETTA.fullmatch(file.path):
                self._names[file.path] = _name_from(found, operetta_index)
            elif found := _IMAGEXPRESS.fullmatch(file.path):
                runs[found["folder"], found["prefix"]].append((file, found))
        matches = [found for run in runs.values() if _is_imagexpress(run) for _, found in run]
        self._names |= {found.string: _name_from(found, None) for found in matches if not found["thumbnail"]}
        return {found.string for found in matches if found["thumbnail"]}

    def without_extras(self, files: Sequence[SourceFile], remarks: Remarks) -> list[SourceFile]:
        """Find the plates' images, and leave out what the instruments save beside them."""
        thumbnails = self._recognise(files)
        stacks = {name.stack for name in self._names.values() if name.plane}
        folders = {name.folder for name in self._names.values() if name.read_index is cellvoyager_index}
        kept = []
        for file in files:
            reason, name = "thumbnails" * (file.path in thumbnails), self._names.get(file.path)
            if name and not name.read_index and not name.plane and name.stack in stacks:
                reason = "projections of the z-stacks beside them"
            elif not name and file.path.removesuffix(file.name) in folders and _CORRECTION_IMAGE.match(file.name):
                reason = "the instrument's correction images"
            if reason:
                remarks.leave_out(file.path, reason)
            else:
                kept.append(file)
        return kept

    def run_of(self, path: str) -> tuple[object, ...] | None:
        return name.stack if (name := self._names.get(path)) else None

    def views(self, top: str, headers: Sequence[Header], remarks: Remarks) -> tuple[list[View], list[Header]]:
        """The sites of all plates, and the files that belong to none."""
        plates, others = defaultdict(list), []
        for header in headers:
            if header.is_frame and (name := self._names.get(header.file.path)):
                plates[name.folder, name.prefix].append((header, name))
            else:
                others.append(header)
        folders = [folder for folder, _ in plates]
        placed = [list(_placed(top, plate, folders.count(folder) > 1)) for (folder, _), plate in plates.items()]
        return [view for plate in placed for view in assemble(plate, remarks)], others


def _channel_labels(plate: Sequence[tuple[Header, _Name]], index: Index) -> dict[str, str]:
    """Labels for the channels' numbers: their names if each has a different one, and else the numbers."""
    names = {name.channel: "" for _, name in plate}
    for header, name in plate:
        own = index.get(header.file.name, Record()).channel or next(iter(header.series[0].image.channels), "")
        names[name.channel] = names[name.channel] or own
    if all(names) and all(names.values()) and len(set(names.values())) == len(names):
        return names
    return {number: number for number in names}


def _described(part: Part, record: Record) -> Part:
    scale = record.scale.filled_from(part.series.image.scale)
    return with_image(part, partial(replace, scale=scale, acquisition=record.acquisition))


def _placed(top: str, plate: Sequence[tuple[Header, _Name]], shares_folder: bool) -> Iterator[Placed]:
    header, first = plate[0]
    index = first.read_index(header.file) if first.read_index else {}
    channels = _channel_labels(plate, index)
    needs_action = len({name[:7] for _, name in plate}) < len({name for _, name in plate})
    folders = [*(top + first.folder).split("/")[:-1], *[first.prefix] * shares_folder]
    for header, name in plate:
        source = f"{top}{name.folder}{name.prefix}{'_' * bool(name.prefix)}{name.well}_s{name.site}"
        fov = Fov(*labels_of([*folders, name.well, str(name.site)]), source, name.well)
        part = _described(Part(header), index[header.file.name]) if header.file.name in index else Part(header)
        channel = f"{channels[name.channel]}-{name.action}" if needs_action else channels[name.channel]
        yield Placed(part, fov, channel, name.plane, name.capture)

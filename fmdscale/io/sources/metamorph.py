"""MetaMorph's acquisitions: a ``.nd`` file, and beside it a TIFF or STK for each wavelength, position and time."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fmdscale.io.sources.assembly import Fov, Placed, assemble, with_image
from fmdscale.io.sources.catalogue import View
from fmdscale.io.sources.file import SourceFile, reading
from fmdscale.io.sources.folders import labels_of
from fmdscale.io.sources.formats import METAMORPH, suffix_of
from fmdscale.io.sources.formats.units import micrometres
from fmdscale.io.sources.headers import Header
from fmdscale.io.sources.image import Image, Scale
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.stack import Part

_MEMBER = re.compile(
    r"(?:_w(?P<wave>[0-9])(?P<name>.*?))??(?:_s(?P<stage>[0-9]+))?(?P<thumbnail>_thumb)?(?:_t(?P<time>[0-9]+))?"
    r"(?P<late_thumbnail>_thumb)?\.(?:tiff?|stk)",
    re.IGNORECASE,
)


class _Member(NamedTuple):
    """What an image's name says: its ``.nd`` file, wavelength, stage position and time point."""

    description: str  # the path of its .nd file
    wave: str
    stage: int
    time: int


def _settings(file: SourceFile) -> dict[str, str]:
    with reading(file):
        rows = csv.reader(file.read().decode("cp1252", "replace").splitlines(), skipinitialspace=True)
        settings = {row[0]: row[1].strip() for row in rows if len(row) > 1}
        if "NDInfoFile" not in settings:
            raise ValueError("it is not MetaMorph's description of an acquisition")
    return settings


def _with_pages_as(letter: str, step: float, image: Image) -> Image:
    """Name the axis of a file's pages. The files themselves do not say what it is, or say it wrongly."""
    axes = "".join(
        letter if size > 1 and axis not in "YXS" else axis for axis, size in zip(image.axes, image.shape, strict=True)
    )
    return replace(image, axes=axes, scale=Scale(z=step).filled_from(image.scale))


class MetaMorph:
    """Recognises the files that ``.nd`` files describe, and joins them into fields of view."""

    def __init__(self) -> None:
        self._settings: dict[str, dict[str, str]] = {}
        self._members: dict[str, _Member] = {}

    def _find(self, path: str, descriptions: dict[str, str]) -> tuple[str, re.Match[str]] | None:
        """The ``.nd`` file that an image belongs to, and the match of the rest of its name. The longest name wins."""
        ends = [found.start() for found in re.finditer(r"_[wst][0-9]|_thumb|\.[^.]*$", path)]
        for end in reversed(ends):
            if path[:end] in descriptions and (found := _MEMBER.fullmatch(path, end)):
                return descriptions[path[:end]], found
        return None

    def without_extras(self, files: Sequence[SourceFile], remarks: Remarks, only: bool) -> list[SourceFile]:
        """The image files, without thumbnails. With ``only``, just those that a description names."""
        self._settings = {file.path: _settings(file) for file in files if suffix_of(file.path) == METAMORPH}
        if not self._settings:
            return list(files)
        descriptions, kept = {path[: -len(METAMORPH)]: path for path in self._settings}, []
        for file in files:
            if not (claim := self._find(file.path, descriptions)):
                kept += [file] * (not only and file.path not in self._settings)
            elif (found := claim[1])["thumbnail"] or found["late_thumbnail"]:
                remarks.leave_out(file.path, "thumbnails")
            else:
                stage, time = int(found["stage"] or 1), int(found["time"] or 1)
                self._members[file.path] = _Member(claim[0], found["wave"] or "", stage, time)
                kept.append(file)
        for path in self._settings.keys() - {member.description for member in self._members.values()}:
            remarks.leave_out(path, "the images that it describes are not beside it")
        return kept

    def run_of(self, path: str) -> tuple[object, ...] | None:
        return member[:3] if (member := self._members.get(path)) else None

    def _placed(self, top: str, header: Header, member: _Member) -> Placed:
        settings, part = self._settings[member.description], Part(header)
        if math.prod(part.series.sizes("TQZCP")) > 1:
            has_planes = settings.get("DoZSeries") == settings.get(f"WaveDoZ{member.wave}", "TRUE") == "TRUE"
            step = micrometres(settings.get("ZStepSize"))
            part = with_image(part, partial(_with_pages_as, "Z" if has_planes else "T", step))
        names = [name for key, name in settings.items() if re.fullmatch("WaveName[0-9]+", key)]
        channel = settings.get(f"WaveName{member.wave}", member.wave) if len(set(names)) == len(names) else member.wave
        path = top + member.description
        labels = labels_of([*path[: -len(METAMORPH)].split("/"), str(member.stage)])
        fov = Fov(*labels, f"{path}#{member.stage}")
        return Placed(part, fov, channel, 0, member.time)

    def views(self, top: str, headers: Sequence[Header], remarks: Remarks) -> tuple[list[View], list[Header]]:
        """The positions of all acquisitions, and the files that belong to none."""
        acquisitions, others = defaultdict(list), []
        for header in headers:
            if len(header.series) == 1 and (member := self._members.get(header.file.path)):
                acquisitions[member.description].append(self._placed(top, header, member))
            else:
                others.append(header)
        for path, files in acquisitions.items():
            settings = self._settings[path]
            planned = settings.get("NTimePoints", "") if settings.get("DoTimelapse") == "TRUE" else ""
            if planned.isdecimal() and (last := max(file.capture for file in files)) < int(planned):
                remarks.note(path, f"has {last:,} time points, where it claims {int(planned):,}. They are read.")
        return [view for files in acquisitions.values() for view in assemble(files, remarks)], others

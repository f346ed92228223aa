"""Labels from a pattern such as ``{sample}_s{fov}_w{channel}_t{capture}.tif``."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

from fmdscale.errors import InputError
from fmdscale.io.sources.assembly import Fov, Placed, assemble, source_of
from fmdscale.io.sources.catalogue import View
from fmdscale.io.sources.folders import labels_of
from fmdscale.io.sources.headers import Header
from fmdscale.io.sources.naming import well_name
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.stack import Part

_FIELDS = {
    **dict.fromkeys(("modality", "sample", "fov", "channel"), "[^/]+?"),
    **dict.fromkeys(("z", "capture", "column"), "[0-9]+"),
    "well": "[A-Za-z]{1,2}[-_ ]*[0-9]{1,3}",
    "row": "[A-Za-z]{1,2}?|[0-9]+",
}
_NAMING_A_FOV = ("modality", "sample", "fov", "well", "row", "column")
_TOKEN = re.compile(r"\{(\w*)(?::[^{}]*)?\}|(\*)|(\.\w+$)|(.)", re.DOTALL)


def _well_in(labels: dict[str, str]) -> str:
    if "well" in labels:
        return re.sub("[-_ ]", "", labels["well"]).upper()
    if "row" not in labels:
        return ""
    if not (row := labels["row"]).isdecimal():
        return f"{row.upper()}{int(labels['column']):02}"
    if not int(row):
        raise InputError("{row} counts from 1, for row A, but a file has row 0. Use {sample} in --pattern instead.")
    return well_name(int(row), int(labels["column"]))


@lru_cache(maxsize=1024)  # a field of view may have thousands of files
def _fov_of(pattern: str, folders: str, file: str, known: tuple[tuple[str, str], ...]) -> Fov:
    labels, names = dict(known), folders.split("/")[:-1] or [file]
    if (well := _well_in(labels)) or "sample" in labels:
        names += [well or labels["sample"], labels.get("fov", "")]
    elif "fov" in labels:
        names.append(labels["fov"])
    modality, sample, name = labels_of(names)
    path = re.sub(r"\{(\w*)[^{}]*\}", lambda field: labels.get(field[1], "*"), pattern)
    return Fov(labels.get("modality", modality), sample, name, folders + path, well)


class Pattern:
    """A ``--pattern``. It matches the end of a path, and the folders before that give the labels that it lacks."""

    def __init__(self, text: str) -> None:
        self.text = unicodedata.normalize("NFC", text).removeprefix("./")
        self.fields: list[str] = []
        self._expression = re.compile(rf"(?P<folders>(?:.*/)?){_TOKEN.sub(self._translate, self.text)}/?")
        fields = set(self.fields)
        if len(fields & {"row", "column"}) == 1 or len(fields & {"sample", "well", "row"}) > 1:
            raise InputError(
                "--pattern takes one of {sample}, {well}, and {row} with {column}: the well is the sample. "
                "Give a plate's name as {modality}."
            )

    def _translate(self, token: re.Match[str]) -> str:
        field, star, suffix, letter = token.groups()
        if suffix or letter:
            return f"(?i:{re.escape(suffix)})" if suffix else re.escape(letter)
        if star or not field:
            return "[^/]*?"
        if field not in _FIELDS:
            raise InputError(f"--pattern has no field {{{field}}}. Choose from: {', '.join(_FIELDS)}.")
        if field in self.fields:
            return f"(?P={field})"
        self.fields.append(field)
        return f"(?P<{field}>{_FIELDS[field]})"

    def match(self, path: str) -> dict[str, str] | None:
        # macOS spells accents as two characters, and keyboards as one.
        found = self._expression.fullmatch(unicodedata.normalize("NFC", path))
        return found.groupdict() if found else None

    def run_of(self, path: str) -> tuple[str, ...]:
        return tuple(value for field, value in (self.match(path) or {}).items() if field not in ("z", "capture"))

    def _fov(self, top: str, labels: dict[str, str], part: Part) -> Fov:
        folders = top + labels["folders"]
        known = tuple((field, labels[field]) for field in _NAMING_A_FOV if field in labels)
        fov = _fov_of(self.text, folders, "" if folders else part.header.file.name, known)
        return fov if (source := source_of(fov.source, part)) == fov.source else fov._replace(source=source)

    def _placed(self, top: str, header: Header) -> Iterator[Placed]:
        if (labels := self.match(header.file.path)) is None:
            raise InputError(f"{header.file} starts a set of files but does not match --pattern. Leave that out.")
        for number, series in enumerate(header.series):
            if "z" in labels and series.planes > 1:
                raise InputError(f"{header.file} has planes of its own. Take {{z}} out of --pattern, or set --axes.")
            part, plane, capture = Part(header, number), int(labels.get("z", 0)), int(labels.get("capture", 0))
            yield Placed(part, self._fov(top, labels, part), labels.get("channel", ""), plane, capture)

    def views(self, top: str, headers: Sequence[Header], remarks: Remarks) -> list[View]:
        return assemble([placed for header in headers for placed in self._placed(top, header)], remarks)

"""Labels from a pattern such as ``{sample}_s{fov}_w{channel}_t{capture}.tif``."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fmdscale.errors import InputError
from fmdscale.io.sources.catalogue import View
from fmdscale.io.sources.folders import labels_of, source_of
from fmdscale.io.sources.headers import Header
from fmdscale.io.sources.naming import claimed_twice, first_gap, natural_order
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.stack import Part, Stack, stacks_of

_FIELDS = dict.fromkeys(("modality", "sample", "fov", "channel"), "[^/]+?") | dict.fromkeys(("z", "capture"), "[0-9]+")
_TOKEN = re.compile(r"\{(\w*)(?::[^{}]*)?\}|(\*)|(\.\w+$)|(.)", re.DOTALL)

Grid = dict[tuple[int, int], Part]  # by the numbers of plane and capture


class _Fov(NamedTuple):
    modality: str
    sample: str
    name: str
    source: str


class Pattern:
    """It matches the end of a path. Folders before that give the labels that it lacks."""

    def __init__(self, text: str) -> None:
        self.text = unicodedata.normalize("NFC", text).removeprefix("./")
        self.fields: list[str] = []
        self._expression = re.compile(rf"(?P<folders>(?:.*/)?){_TOKEN.sub(self._translate, self.text)}/?")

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

    def _fov(self, top: str, labels: dict[str, str], part: Part) -> _Fov:
        folders = top + labels["folders"]
        names = folders.split("/")[:-1] or [part.header.file.name]
        if "sample" in labels:
            names += [labels["sample"], labels.get("fov", "")]
        elif "fov" in labels:
            names.append(labels["fov"])
        modality, sample, name = labels_of(names)
        known: dict[str, str] = {field: labels[field] for field in ("modality", "sample", "fov") if field in labels}
        path = re.sub(r"\{(\w*)[^{}]*\}", lambda field: known.get(field[1], "*"), self.text)
        return _Fov(labels.get("modality", modality), sample, name, source_of(folders + path, part))

    def views(self, top: str, headers: Sequence[Header], remarks: Remarks) -> list[View]:
        grids: dict[_Fov, dict[str, Grid]] = defaultdict(lambda: defaultdict(dict))
        for header in headers:
            if (labels := self.match(header.file.path)) is None:
                raise InputError(f"{header.file} starts a set of files but does not match --pattern. Leave that out.")
            for number in range(len(header.series)):
                part, at = Part(header, number), (int(labels.get("z", 0)), int(labels.get("capture", 0)))
                grid = grids[self._fov(top, labels, part)][labels.get("channel", "")]
                if at in grid:
                    raise claimed_twice(grid[at].header.file, header.file.path)
                if "z" in labels and part.series.planes > 1:
                    raise InputError(
                        f"{header.file} has planes of its own. Take {{z}} out of --pattern, or set --axes."
                    )
                grid[at] = part
        _check_aligned([grid for channels in grids.values() for grid in channels.values()], remarks)
        views = [View(*fov, _stacks(channels)) for fov, channels in grids.items()]
        if "channel" in self.fields:
            _share_channels(views)
        return views


def _missing(grid: Grid, what: str) -> InputError:
    return InputError(
        f"The stack of {next(iter(grid.values())).header.file} lacks {what}, which would shift the frames after it. "
        "Restore the file, or number the rest anew."
    )


def _check_aligned(grids: Sequence[Grid], remarks: Remarks) -> None:
    """A stack may end early. It may not skip a capture, or start later than others that are numbered like it."""
    captures = [sorted({capture for _, capture in grid}) for grid in grids]
    uses = Counter(number for numbers in captures for number in numbers)
    shared = [any(uses[number] > 1 for number in numbers) for numbers in captures]
    common = sorted({number for numbers, alike in zip(captures, shared, strict=True) if alike for number in numbers})
    for grid, numbers, alike in zip(grids, captures, shared, strict=True):
        if alike and numbers != common[: len(numbers)]:
            raise _missing(grid, f"capture {min(set(common) - set(numbers))}")
        for name, along in (("capture", numbers), ("plane", sorted({plane for plane, _ in grid}))):
            if (gap := first_gap(along)) is None:
                continue
            if gap - 1 in along:
                raise _missing(grid, f"{name} {gap}")
            path = next(iter(grid.values())).header.file.path
            remarks.note(path, f"starts a stack whose {name} numbers are unevenly spaced. They are taken in order.")


def _stacks(channels: dict[str, Grid]) -> dict[str, Stack]:
    stacks: dict[str, Stack] = {}
    planes = sorted({plane for grid in channels.values() for plane, _ in grid})
    lengths: dict[int, int] = {}
    for label in sorted(channels, key=natural_order):
        grid = channels[label]
        captures = sorted({capture for _, capture in grid})
        if absent := next(((z, t) for t in captures for z in planes if (z, t) not in grid), None):
            raise _missing(grid, "plane {} of capture {}".format(*absent))
        for (_, capture), part in grid.items():
            if lengths.setdefault(capture, part.series.captures) != part.series.captures:
                raise InputError(
                    f"{part.header.file} has {part.series.captures} captures, but the files of its other channels "
                    f"or planes have {lengths[capture]}. Restore it, or open the channels apart."
                )
        for own, stack in stacks_of(*([grid[z, t] for t in captures] for z in planes)).items():
            stacks["-".join(filter(None, (label, own)))] = stack
    first, *rest = stacks.values()
    expected = first.series.frame, first.series.image.dtype, first.planes
    for stack in rest:
        if (stack.series.frame, stack.series.image.dtype, stack.planes) != expected:
            raise InputError(
                f"{stack.file} is {stack.series.format} but another channel is "
                f"{first.series.format}. Open them apart, with the channel written out in --pattern."
            )
    return stacks


def _share_channels(views: Sequence[View]) -> None:
    """A field of view that lacks a channel stays with the others, and has NaN there."""
    labels = defaultdict[str, set[str]](set)
    for view in views:
        labels[view.first.series.format].update(view.stacks)
    for view in views:
        view.channels = tuple(sorted(labels[view.first.series.format], key=natural_order))

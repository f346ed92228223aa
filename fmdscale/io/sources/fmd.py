"""The FMD data set's folders: ``Confocal_BPAE_B/raw/1/x.png`` and ``test_mix/avg2/Confocal_BPAE_B_1.png``."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fmdscale.errors import InputError
from fmdscale.io.sources.catalogue import TEST_SET, View
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.folders import in_capture_order
from fmdscale.io.sources.headers import Header
from fmdscale.io.sources.naming import claimed_twice, template_of
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.stack import Part, stacks_of
from fmdscale.schema import HELD_OUT_FOV

_MODALITIES = "Confocal|TwoPhoton|WideField"
_KIND = r"(?P<kind>raw|gt|avg[1-9][0-9]*)"
_STACK_FOLDER = re.compile(rf"(?:^|/)(?P<modality>[^/_]+)_(?P<sample>[^/]+)/{_KIND}/(?P<fov>[0-9]+)$")
_TEST_FILE = re.compile(rf"/{_KIND}/(?P<modality>{_MODALITIES})_(?P<sample>[^/]+)_(?P<capture>[0-9]+)\.\w+$")


class _Place(NamedTuple):
    """What an FMD path says: the modality, the sample, the kind of image (raw, gt or avgN) and the FOV."""

    modality: str
    sample: str
    kind: str
    fov: str | None  # None in the test set


class FmdLayout:
    """Recognises the FMD data set's files by their paths.

    ``above`` is the path of the source itself, so that ``raw`` or one of its folders can be opened alone.
    """

    def __init__(self, above: str) -> None:
        self.above = above
        self._folders: dict[str, _Place | None] = {}

    def _place(self, path: str) -> _Place | None:
        folder = path.rpartition("/")[0]
        if folder not in self._folders:
            found = _STACK_FOLDER.search((self.above + folder).rstrip("/"))
            # Whoever opens only a folder of averages or ground truths wants those as images.
            if found and (found["kind"] == "raw" or found.start("kind") >= len(self.above)):
                self._folders[folder] = _Place(*found.group("modality", "sample", "kind", "fov"))
            else:
                self._folders[folder] = None
        if self._folders[folder] is None and (found := _TEST_FILE.search(f"/{self.above}{path}")):
            return _Place(found["modality"], found["sample"], found["kind"], None)
        return self._folders[folder]

    def without_averages(self, files: Sequence[SourceFile], remarks: Remarks) -> list[SourceFile]:
        """Leave out the averages, except in the test set, which lacks the captures that they were made from."""
        kept = []
        for file in files:
            if (place := self._place(file.path)) and place.fov and place.kind.startswith("avg"):
                remarks.leave_out(file.path, "`average` recomputes the avg* folders")
            else:
                kept.append(file)
        return kept

    def views(self, headers: Sequence[Header], remarks: Remarks) -> tuple[list[View], list[Header]]:
        """The fields of view in this layout, and the headers of all other files."""
        runs, others = defaultdict[_Place, list[Header]](list), []
        for header in headers:
            if header.is_frame and (place := self._place(header.file.path)):
                runs[place].append(header)
            else:
                others.append(header)
        return [_view(place, run, remarks) for place, run in runs.items()], others


def _parts(place: _Place, run: list[Header], remarks: Remarks) -> list[Part]:
    first = run[0].file
    for header in run:
        if header.file.path.rpartition("/")[0] != first.path.rpartition("/")[0]:
            raise claimed_twice(first, header.file)
    if place.kind == "gt":
        for header in run[1:]:
            remarks.leave_out(header.file.path, "one ground truth is read for each field of view")
        return [Part(run[0])]
    template = template_of(first.path)
    if stray := next((header.file for header in run if template_of(header.file.path) != template), None):
        raise InputError(f"{stray} is not named like {first.name} in the same stack. Move it out, or set --pattern.")
    return in_capture_order(run, remarks)


def _view(place: _Place, run: list[Header], remarks: Remarks) -> View:
    modality, sample, kind, fov = place
    stacks, variable = stacks_of(_parts(place, run, remarks)), "reference" if kind == "gt" else "raw"
    if fov:
        return View(modality, sample, fov, f"{modality}_{sample}/{fov}", stacks, variable)
    level = None if kind == "gt" else 1 if kind == "raw" else int(kind.removeprefix("avg"))
    return View(modality, sample, str(HELD_OUT_FOV), f"{TEST_SET}/{modality}_{sample}", stacks, variable, level)

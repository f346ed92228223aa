"""The ledger: a folder's list of the files that its job has written, so that any others are left alone."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any

from fmdscale.errors import StoreError
from fmdscale.io.sources.file import READING_THREADS
from fmdscale.io.storage.location import FileInfo, Location
from fmdscale.kernels.threads import parallel_map
from fmdscale.saving.files.names import folded
from fmdscale.saving.files.plan import Site
from fmdscale.saving.files.receipts import Receipt

LEDGER = "ledger.json"
_DEEPEST_OUTPUT = 3  # the folder of a plate's image lies in those of its row and its well
_SUBJECT = re.compile(r"group=.*?, modality=(.*?), sample=(.*?), fov=(.*?)(?:, channel=.*)?")


@dataclass
class Entry:
    """The ledger's record of one output: which FOV it shows, its paths, and what it was made from."""

    subject: str
    paths: list[str]
    fov: list[Any] = field(default_factory=list)  # its modality, sample, source and number, if it has all those
    sources: list[list[int]] = field(default_factory=list)  # each source stack's id, length and revision
    unfinished: bool = False  # until a run that covers it has committed


def _fov_in_names(subject: str, paths: Sequence[str]) -> list[Any]:
    """An entry's ``fov`` from its subject and path, for ledgers of version 0.1.0, which lack that field."""
    labels, number = _SUBJECT.fullmatch(subject), re.search(r"_fov(\d+)$", paths[0] if paths else "")
    return [*labels.groups(), int(number[1])] if labels and number else []


@dataclass
class Ledger:
    """The job that a folder belongs to, and the outputs that it has written there."""

    job: str
    indexes: list[str]  # paths that describe the whole
    entries: dict[str, Entry]  # by each output's id

    def encode(self) -> dict[str, Any]:
        outputs = {own: {"stamp": own, **asdict(entry)} for own, entry in self.entries.items()}
        return {"job": self.job, "indexes": self.indexes, "outputs": outputs}

    @classmethod
    def decode(cls, content: Mapping[str, Any]) -> "Ledger":
        """The inverse of `encode`. It also reads version 0.1.0, which listed the outputs by their subjects."""
        outputs = {key: dict(entry) for key, entry in content["outputs"].items()}
        entries = {
            entry.pop("stamp"): Entry(**{"subject": key, "fov": _fov_in_names(key, entry["paths"])} | entry)
            for key, entry in outputs.items()
        }
        return cls(content["job"], list(content["indexes"]), entries)

    def write(self, work: Location, exclusive: bool = False) -> None:
        (work / LEDGER).write([json.dumps(self.encode()).encode()], exclusive, durable=True)


def read_ledger(work: Location) -> Ledger | None:
    """The ledger in a work folder, or None if there is none."""
    try:
        content = (work / LEDGER).read_if_present()
        return None if content is None else Ledger.decode(json.loads(content))
    except (ValueError, KeyError, TypeError):
        raise StoreError(f"{work / LEDGER} is corrupt. Restore it, or choose another target.") from None


def require_inside(paths: Iterable[str], listed_in: Location) -> None:
    """Raise if one of these relative paths leads out of the target."""
    for path in map(PurePosixPath, paths):
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise StoreError(f"{listed_in} names {path}, outside its folder. Choose another target.")


class Listing:
    """The files of a target or its staging folder, listed once and indexed by output."""

    def __init__(self, site: Site, files: Mapping[str, FileInfo]) -> None:
        self.site, self.files, self.work = site, files, site.work.relative_to(site.root)
        self._below, self._work_files = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for path in files:
            folder, name = posixpath.split(path)
            if folder == self.work:
                self._work_files[name.partition("-")[0]].append(name)
            elif not path.startswith(f"{self.work}/"):
                for key in {path, path.partition("/")[0], "/".join(path.split("/")[:_DEEPEST_OUTPUT])}:
                    self._below[folded(key)].append(path)

    def at(self, paths: Iterable[str]) -> list[str]:
        """The files at these paths, or below those that are an output's folder. Case does not count."""
        return [file for path in paths for file in self._below.get(folded(path), ())]

    def work_files(self, output_id: str) -> list[str]:
        return [f"{self.work}/{name}" for name in self._work_files.get(output_id, ())]

    def receipts(self, ids: Sequence[str]) -> dict[str, dict[str, Receipt]]:
        """Read the receipts of these outputs, and give them by output id and then by name."""
        names = [(own, name) for own in ids for name in self._work_files.get(own, ()) if name.endswith(".json")]
        read = parallel_map(lambda pair: Receipt.read(self.site, pair[1], self.files), names, READING_THREADS)
        receipts: dict[str, dict[str, Receipt]] = {own: {} for own in ids}
        for (own, name), receipt in zip(names, read, strict=True):
            receipts[own] |= {name: receipt} if receipt else {}
        return receipts

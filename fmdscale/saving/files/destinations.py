"""Taking a file or a folder for an export without losing anything that is there."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

from fmdscale.errors import InputError, StoreError
from fmdscale.io.sources.file import READING_THREADS
from fmdscale.io.sources.listing import EXPORT_WORK, UNFINISHED
from fmdscale.io.storage.location import Location
from fmdscale.io.writers.tiff import read_record
from fmdscale.kernels.threads import parallel_map
from fmdscale.saving.files.names import clashing
from fmdscale.saving.files.pieces import Note
from fmdscale.saving.files.plan import Output
from fmdscale.saving.files.runner import Run

_LEDGER = "ledger.json"
_WARNING = b"fmdscale has not finished this folder, so files are missing. Run the same command again: it resumes.\n"


def _taken(target: Location, holds: str) -> StoreError:
    return StoreError(f"{target} {holds}. Choose another target, or overwrite it (--overwrite).")


def _not_ours(target: Location) -> StoreError:
    return StoreError(
        f"{target} exists and is no export of fmdscale's, so it is never overwritten. Choose another target."
    )


class File:
    """One TIFF, which says itself what made it. Its blocks are staged in a hidden folder beside it."""

    def __init__(self, target: Location, overwrite: bool) -> None:
        self.target, self.overwrite = target, overwrite
        self.work = target.parent / f".{target.name[:100]}{EXPORT_WORK}"

    def inspect(self, outputs: Sequence[Output]) -> Run:
        """What is left to do. Writes nothing."""
        (output,) = outputs
        run = Run(outputs, self.target.parent, self.work)
        if self.target.exists() and not self.target.is_file():
            raise _not_ours(self.target)
        if self.target.exists() and not self.overwrite:
            record = read_record(self.target)
            if record is None or record.get("stamp") != output.stamp:
                raise _taken(self.target, "holds the result of another job" if record else "exists")
            run.keep(output.bundles[0], list(map(Note.decode, record["blocks"])))
        if run.pending and output.bundles[0].staged:
            run.keep_finished(output.steps)
        return run

    def begin(self, run: Run) -> None:
        if self.work.is_local and not run.packed:
            self.work.attempt(lambda: os.makedirs(self.work.url, exist_ok=True))

    def abandon(self) -> None:
        """Staged blocks stay, for the next run."""
        with contextlib.suppress(OSError):
            os.rmdir(self.work.url)

    def end(self, run: Run, dropped: Sequence[Output]) -> None:
        self.work.remove()


class Folder:
    """Many files. A ledger lists those that the job writes, so any that a user adds are left alone."""

    indexes: Sequence[str] = ()  # paths that describe the whole, and so are written last

    def __init__(self, root: Location, job: str, overwrite: bool) -> None:
        self.root, self.job, self.overwrite = root, job, overwrite
        self.work = root / EXPORT_WORK
        self.listed: dict[str, dict[str, Any]] = {}  # each subject's stamp and paths
        self.outdated: list[dict[str, Any]] = []
        self.former: dict[str, Any] | None = None
        self.was_unfinished = False

    def _read_ledger(self) -> dict[str, Any] | None:
        try:
            content = None if self.root.is_file() else (self.work / _LEDGER).read_if_present()
            return None if content is None else dict(json.loads(content))
        except ValueError:
            raise StoreError(f"{self.work / _LEDGER} is corrupt. Choose another target.") from None

    def existing(self, paths: Sequence[str]) -> list[str]:
        found = parallel_map(lambda path: (self.root / path).exists(), paths, READING_THREADS)
        return [path for path, exists in zip(paths, found, strict=True) if exists]

    def listed_paths(self) -> list[str]:
        return [path for entry in self.listed.values() for path in entry["paths"]]

    def _merge_ledger(self, former: dict[str, Any], outputs: Sequence[Output]) -> None:
        """Other subjects stay, as after a run on another selection. One whose source has changed is outdated."""
        if former["job"] != self.job and not self.overwrite:
            raise _taken(self.root, "holds the result of another job")
        stamps = {output.subject: output.stamp for output in outputs}
        for subject, entry in former["outputs"].items():
            if self.overwrite or stamps.get(subject, entry["stamp"]) != entry["stamp"]:
                self.outdated.append(entry)
            else:
                self.listed[subject] = entry
        others = set(self.listed_paths())
        freed = {*former["indexes"], *(path for entry in self.outdated for path in entry["paths"])}
        new = [path for output in outputs if output.subject not in self.listed for path in output.paths]
        if taken := [path for path in new if path in others]:
            raise _taken(self.root, f"holds another stack as {taken[0]}")
        if taken := self.existing([path for path in new if path not in freed]):
            raise _not_ours(self.root / taken[0])

    def inspect(self, outputs: Sequence[Output]) -> Run:
        """What is left to do. Writes nothing."""
        for output, clash in zip(outputs, clashing([output.paths for output in outputs]), strict=True):
            if clash:
                raise InputError(f"{output.subject} would share its files with another. Write one group at a time.")
        self.former, run = self._read_ledger(), Run(outputs, self.root, self.work)
        if self.former is not None:
            self._merge_ledger(self.former, outputs)
        elif self.root.is_file() or set(self.root.entries()) - {EXPORT_WORK}:
            raise _not_ours(self.root)
        self.listed |= {output.subject: {"stamp": output.stamp, "paths": output.paths} for output in outputs}
        if self.former is not None and not self.overwrite:
            run.keep_finished(run.receipts)
        return run

    def _remove(self, paths: Iterable[str]) -> None:
        for path in map(PurePosixPath, paths):
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise StoreError(f"{self.work / _LEDGER} names {path}, outside its folder. Choose another target.")
            (self.root / str(path)).remove()
            with contextlib.suppress(OSError):  # at the first folder that holds anything else
                for folder in path.parents[:-1] if self.root.is_local else ():
                    os.rmdir((self.root / str(folder)).url)

    def _sweep(self, is_spent: Callable[[str], bool]) -> None:
        for name in filter(is_spent, self.work.entries()):
            (self.work / name).remove()

    def _write_ledger(self) -> None:
        ledger = {"job": self.job, "indexes": self.indexes, "outputs": self.listed}
        (self.work / _LEDGER).write([json.dumps(ledger).encode()], exclusive=self.former is None)

    def begin(self, run: Run) -> None:
        """What is outdated goes before the ledger forgets it."""
        rival = StoreError(f"Another run has just begun on {self.root}. Run this one again, or choose another target.")
        if self._read_ledger() != self.former:
            raise rival
        if self.former is None:
            try:
                self._write_ledger()
            except FileExistsError:
                raise rival from None
        self.was_unfinished = (self.root / UNFINISHED).exists()
        (self.root / UNFINISHED).write([_WARNING])
        if self.former is not None:
            stamps = {entry["stamp"] for entry in self.outdated}
            self._sweep(lambda name: name.partition("-")[0] in stamps)
            self._remove([*self.former["indexes"], *(path for entry in self.outdated for path in entry["paths"])])
            self._write_ledger()

    def abandon(self) -> None:
        """All stays, for the next run."""

    def end(self, run: Run, dropped: Sequence[Output]) -> None:
        self._remove(path for output in dropped for path in output.paths)
        stamps = {output.stamp for output in run.outputs}
        self._sweep(lambda name: name.partition("-")[0] in stamps and not name.endswith(".json"))
        # An earlier run on another selection may have stopped inside a stack.
        others = (entry["paths"] for entry in self.listed.values() if entry["stamp"] not in stamps)
        if not (self.was_unfinished and any(0 < len(self.existing(paths)) < len(paths) for paths in others)):
            (self.root / UNFINISHED).remove()

"""The base of the sinks that write many files into one folder.

An output with new paths is written in place. One that takes the place of stored files waits in a staging folder. When
all are whole, a list of the moves is put beside them, and from then on any run can finish those.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fmdscale.datasets import free_numbers
from fmdscale.errors import InputError, StoreError
from fmdscale.io.sources.listing import EXPORT_WORK, UNFINISHED, is_system_file
from fmdscale.io.storage.location import is_temporary, temporary_name
from fmdscale.lineage import hex_digest
from fmdscale.messages import first_and_more
from fmdscale.saving.engine import JobRun, unreplaced
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.ledger import LEDGER, Entry, Ledger, Listing, read_ledger, require_inside
from fmdscale.saving.files.names import clashing, folded
from fmdscale.saving.files.plan import Output, Site, Step
from fmdscale.saving.files.receipts import Receipt
from fmdscale.saving.files.sink import FilesSink, checksums
from fmdscale.saving.guards import require_whole_source
from fmdscale.saving.refusals import another_job, not_ours, taken_over

_STAGING, _MOVES = "next", "moves.json"
_WARNING = b"fmdscale has not finished this folder, so files are missing. Run the same command again: it resumes.\n"

Receipts = Mapping[str, Receipt]


def _fov_of(field: Field) -> list[Any]:
    """The modality, sample, source and number of a FOV whose number can change as files come and go, or else []."""
    labels, source, lineage = field.labels, field.facts.get("source"), field.stacks.lineage
    is_numbered = source and isinstance(labels.get("fov"), int) and lineage.origin.startswith("files:")
    return [labels.get("modality"), labels.get("sample"), source, labels["fov"]] if is_numbered else []


def _numbered(fields: Sequence[Field], entries: Sequence[Entry]) -> list[Field]:
    """Renumber the FOVs: each keeps the number that it has in the folder, and a new one gets a free number."""
    numbers = {tuple(entry.fov[:3]): entry.fov[3] for entry in entries if entry.fov}
    own = [tuple(_fov_of(field)) for field in fields]
    new = list(dict.fromkeys(fov for fov in own if fov and fov[:3] not in numbers))
    free = free_numbers([(*fov[:2], fov[3]) for fov in new], [(*key[:2], number) for key, number in numbers.items()])
    numbers |= {fov[:3]: number for fov, number in zip(new, free, strict=True)}
    return [field.numbered(numbers[fov[:3]]) if fov else field for field, fov in zip(fields, own, strict=True)]


def _entry_of(output: Output) -> Entry:
    field = output.field
    return Entry(field.subject, output.paths, _fov_of(field), field.stacks.sources[field.rows].tolist(), True)


def _supersedes(output: Output, entry: Entry) -> bool:
    field = output.field
    if entry.subject != field.subject or len(entry.sources) != len(field.rows):
        return False
    return all(field.stacks.supersedes(row, *source) for row, source in zip(field.rows, entry.sources, strict=True))


def _in_any_group(subject: str) -> str:
    """A subject without its group, which changes with the size or pixel type of the source's frames."""
    return subject.partition(", ")[2] or subject


def _files_in(receipts: Receipts, *states: str) -> list[str]:
    return [path for receipt in receipts.values() for path, state in receipt.states.items() if state in states]


class Folder(FilesSink):
    """The base of the sinks that write a folder. It resumes, stages replacements and protects the user's files.

    A subclass gives `outputs_of`, and `index_documents` if its format describes the whole folder.
    """

    kind: tuple[str, str | None]  # the format, and the kind of its files

    def outputs_of(self, fields: Sequence[Field]) -> list[Output]:
        raise NotImplementedError

    def job_for(self, former: Ledger | None) -> str:
        jobs = sorted({field.image.record["job"] for field in self.fields})
        return hex_digest([jobs, self.kind, str(self.dtype)])

    def other_job_error(self, former: Ledger) -> StoreError:
        """The refusal of a folder whose job id is not this run's."""
        return another_job(self.target)

    def index_paths(self) -> list[str]:
        return []

    def index_documents(self, entries: Sequence[Entry], listing: Listing) -> dict[str, bytes]:
        return {}

    def is_readable(self, entry: Entry) -> bool:
        """Whether any program can open what is there of an output."""
        return bool(self.listing.at(entry.paths))

    @property
    def site(self) -> Site:
        return Site(self.target, self.target / EXPORT_WORK)

    @property
    def staging(self) -> Site:
        return Site(root := self.site.work / _STAGING, root / EXPORT_WORK)

    def recover(self) -> None:
        """Make the moves that a commit has listed. It can be repeated, wherever it was cut short."""
        root, work = self.site
        if root.is_file() or not (content := (work / _MOVES).read_if_present()):
            return
        try:
            moves, staged = json.loads(content), self.staging.root.files()
        except ValueError:
            raise StoreError(f"{work / _MOVES} is corrupt. Restore it, or choose another target.") from None
        require_inside([*moves["remove"], *moves["move"]], work / _MOVES)
        (root / UNFINISHED).write([_WARNING], durable=True)
        if moves["remove"]:
            root.remove_all(moves["remove"])
            # A repeat must not remove again, since new files may have taken those names.
            (work / _MOVES).write([json.dumps(moves | {"remove": []}).encode()], durable=True)
        for path in (path for path in moves["move"] if path in staged):
            (self.staging.root / path).move_to(root / path)
        root.flush(moves["move"])
        Ledger.decode(moves["ledger"]).write(work)
        (work / _MOVES).remove()

    def _list(self) -> tuple[Listing, Listing]:
        files, prefix = self.target.files(), f"{EXPORT_WORK}/{_STAGING}/"
        staged = {path.removeprefix(prefix): info for path, info in files.items() if path.startswith(prefix)}
        return Listing(self.site, files), Listing(self.staging, staged)

    def plan(self, run: JobRun) -> None:
        root, work = self.site
        self.former = former = None if root.is_file() else read_ledger(work)
        if former is None and (
            root.is_file() or any(name != EXPORT_WORK and not is_system_file(name) for name in root.entries())
        ):
            hint = (
                f"holds files, but not the hidden list ({EXPORT_WORK}/{LEDGER}) that would show them to be fmdscale's"
            )
            raise not_ours(root, "is a file, not a folder" if root.is_file() else hint)
        self.job, stored = self.job_for(former), former.entries if former else {}
        if former and former.job != self.job and not self.overwrite:
            raise self.other_job_error(former)
        outputs = self.outputs_of(self.fields if self.overwrite else _numbered(self.fields, [*stored.values()]))
        for output, clash in zip(outputs, clashing([output.paths for output in outputs]), strict=True):
            if clash:
                raise InputError(
                    f"{output.field.subject} would share its files with another. Write one group at a time."
                )

        self.listing, staged_files = self._list()
        owners = {folded(path): own for own, entry in stored.items() for path in entry.paths}
        ours = {*owners, *map(folded, former.indexes if former else ())}
        if foreign := self.listing.at(path for output in outputs for path in output.paths if folded(path) not in ours):
            raise not_ours(root / foreign[0])
        self.sites, self.done, self.outdated = {}, {}, set(stored) if self.overwrite else set[str]()
        rivals = {output: {owners[key] for key in map(folded, output.paths) if key in owners} for output in outputs}
        receipts = self.listing.receipts([*{own for found in rivals.values() for own in found}])
        doubts, self.unverified, self.deletes = [], {}, False
        for output in outputs:
            if not self._place(run, output, rivals[output], receipts):
                doubts.append(output)
        for output, found in checksums(run, doubts).items():
            blocks = [block for own in rivals[output] for r in receipts[own].values() for block in r.metadata]
            if all(block.get("checksum", -1) in found for block in blocks):
                self._stage(output, rivals[output])
            elif not output.failed:
                files = self.listing.at(path for own in rivals[output] for path in stored[own].paths)
                held = first_and_more(files)
                is_known = all("checksum" in block for block in blocks)
                verb = "no longer gives" if is_known else "may no longer give"
                reason = f"its source {verb} the pixels that are in {held}."
                if others := {_in_any_group(stored[own].subject) for own in rivals[output]} - {
                    _in_any_group(output.field.subject)
                }:
                    reason = f"it would take the place of another stack, in {held}: {min(others)}."
                run.leave(output.field.image.name, reason)
        if self.deletes or (self.overwrite and self.outdated):
            require_whole_source(self.datasets.values(), root)
        staged = [output for output, site in self.sites.items() if site == self.staging]
        for output, found_receipts in zip(staged, staged_files.receipts([o.id for o in staged]).values(), strict=True):
            self.take_receipts(output, found_receipts)

    def _stage(self, output: Output, rivals: set[str]) -> None:
        self.sites[output] = self.staging
        self.outdated |= rivals

    def _place(self, run: JobRun, output: Output, rivals: set[str], receipts: Mapping[str, Receipts]) -> bool:
        """Decide where an output is written, if at all. Returns False if its pixels must be compared first.

        Args:
            rivals: The stored outputs that have any of its paths.
        """
        stored = self.former.entries if self.former else {}
        is_stored = output.id in rivals and self.former is not None and self.former.job == self.job
        # Two stacks of an archive share an id if their files had one name, size and time.
        is_stored = is_stored and stored[output.id].sources in ([], _entry_of(output).sources)
        if self.overwrite and self.former and not (is_stored and stored[output.id].unfinished):
            self._stage(output, rivals)
            return True
        if is_stored:
            self.outdated.discard(output.id)
            self.take_receipts(output, receipts[output.id])
            changed = [] if self.overwrite else self._in_the_way(output, stored[output.id], receipts[output.id])
            if stored[output.id].unfinished and not (self.overwrite or self.replace):
                self.unverified[output] = frozenset(self._unaccounted(stored[output.id], receipts[output.id]))
        else:
            at_stake = [own for own in rivals if not stored[own].unfinished or self.is_readable(stored[own])]
            changed = [path for own in at_stake for path in self._not_as_written(stored[own], receipts[own])]
        if changed and not self.replace:
            run.leave(output.field.image.name, f"{changed[0]} is not as fmdscale wrote it: edited, copied or damaged.")
        elif changed or (not is_stored and self.listing.at(path for own in rivals for path in stored[own].paths)):
            for task in output.receipt_names:
                self.done.pop(task, None)
            is_lossless = not changed and all(
                _supersedes(output, stored[own]) or not self.is_readable(stored[own]) for own in rivals
            )
            if not (self.replace or is_lossless):
                return False
            self.deletes |= not is_lossless
            self._stage(output, rivals)
        else:
            self.sites[output] = self.site
        return True

    def _unaccounted(self, entry: Entry, receipts: Receipts) -> list[str]:
        known = {path for receipt in receipts.values() for path in receipt.states}
        return [path for path in self.listing.at(entry.paths) if path not in known and not is_temporary(path)]

    def _not_as_written(self, entry: Entry, receipts: Receipts) -> list[str]:
        return [*_files_in(receipts, "edited", "touched"), *self._unaccounted(entry, receipts)]

    def _in_the_way(self, output: Output, entry: Entry, receipts: Receipts) -> list[str]:
        """The files of a stored output that were edited, or that may have been and that this run would write again."""
        redone = {name: receipt for name, receipt in receipts.items() if self.replace or not receipt.is_intact}
        is_unrecorded = any(s not in self.done and output.receipt_names[s] not in receipts for s in output.steps)
        unknown = self._unaccounted(entry, receipts) if is_unrecorded and entry.sources and not entry.unfinished else []
        return [*_files_in(receipts, "edited"), *_files_in(redone, "touched"), *unknown]

    def claim(self) -> bool:
        """List the outputs that are written in place before any of their files appears."""
        root, work = self.site
        if read_ledger(work) != self.former:
            return False
        ledger = self.former or Ledger(self.job, self.index_paths(), {})
        new = {o.id: _entry_of(o) for o, site in self.sites.items() if site == self.site and o.id not in ledger.entries}
        if new:
            paths = {folded(path) for entry in new.values() for path in entry.paths}
            others = {own: e for own, e in ledger.entries.items() if paths.isdisjoint(map(folded, e.paths))}
            try:
                replace(ledger, entries=others | new).write(work, exclusive=self.former is None)
            except FileExistsError:
                return False
        pending = {site for output, site in self.sites.items() if any(s not in self.done for s in output.steps)}
        if self.site in pending:
            (root / UNFINISHED).write([_WARNING], durable=True)
        if self.staging in pending:
            self.staging.work.make_folder()
        return True

    def unreplaced(self) -> set[str]:
        deleted = [self.former.entries[own] for own in self.outdated] if self.overwrite and self.former else []
        return unreplaced(
            (_in_any_group(entry.subject) for entry in deleted if self.is_readable(entry)),
            [(_in_any_group(output.field.subject), output.failed) for output in self.sites],
        )

    def _swap(self, run: JobRun, ledger: Ledger, staged: Sequence[Output]) -> Ledger:
        """Let the staged outputs take the place of the outdated ones."""
        work = self.site.work
        listing, staged_files = self._list()
        failed = [output for output, site in self.sites.items() if site == self.staging and output.failed]
        spared = set() if self.overwrite else {folded(path) for output in failed for path in output.paths}
        gone = {
            own: entry
            for own, entry in ledger.entries.items()
            if own in self.outdated and spared.isdisjoint(map(folded, entry.paths))
        }
        move = [path for o in staged for path in (*staged_files.at(o.paths), *staged_files.work_files(o.id))]
        old = [path for own, entry in gone.items() for path in (*listing.at(entry.paths), *listing.work_files(own))]
        entries = {own: entry for own, entry in ledger.entries.items() if own not in gone}
        after = Ledger(self.job, self.index_paths(), entries | {output.id: _entry_of(output) for output in staged})
        remove = [*listing.at(ledger.indexes), *sorted({*old} - {*move})]
        # A bucket that refuses deletes must keep its old state.
        (probe := work / temporary_name("probe")).write([b""])
        probe.remove()
        self.staging.root.flush(move)
        moves = {"remove": remove, "move": move, "ledger": after.encode()}
        (work / _MOVES).write([json.dumps(moves).encode()], durable=True)
        self.recover()
        return after

    def _holds_only_copy(self, run: JobRun, output: Output, listing: Listing) -> bool:
        """Whether a failed output has files that may be someone's edits, or that this run could not make again."""
        receipts, made = listing.receipts([output.id])[output.id], set[str]()
        for task, name in output.receipt_names.items():
            steps = [task] if isinstance(task, Step) else task.steps
            if name in receipts and all(step in run.metadata for step in steps):
                made.update(receipts[name].states)
        others = [path for path in listing.at(output.paths) if path not in made and not is_temporary(path)]
        return bool(others or self.unverified.get(output))

    def commit(self, run: JobRun) -> None:
        root, work = self.site
        ledger = read_ledger(work)  # another run may have added its own selection
        if ledger is None or ledger.job not in (self.job, self.former and self.former.job):
            raise taken_over(root, is_gone=ledger is None)
        if self.overwrite or run.outcome.failed:
            self.require_frames(run)
        staged = [output for output, site in self.sites.items() if site == self.staging and not output.failed]
        if staged or (self.overwrite and self.outdated):
            ledger = self._swap(run, ledger, staged)
        listing, covered = self._list()[0], {output.id: output for output in self.sites}
        failed = {own for own, output in covered.items() if output.failed}
        spared = {own for own in failed if self._holds_only_copy(run, covered[own], listing)}
        dropped = {own for own in failed - spared if own in ledger.entries and ledger.entries[own].unfinished}
        entries = {
            own: replace(entry, unfinished=entry.unfinished and (own not in covered or own in spared))
            for own, entry in ledger.entries.items()
            if own not in dropped
        }
        litter = [path for path in listing.files if self._is_litter(path, entries)]
        litter += listing.at(path for own in dropped for path in ledger.entries[own].paths)
        root.remove_all(litter)
        listing = Listing(self.site, {path: listing.files[path] for path in listing.files.keys() - {*litter}})
        is_incomplete = any(
            (entry.unfinished and 0 < len([path for path in entry.paths if listing.at([path])]) < len(entry.paths))
            or (own in covered and covered[own].failed and self.sites[covered[own]] == self.site)
            for own, entry in entries.items()
        )
        if run.outcome.written or UNFINISHED in listing.files or entries != ledger.entries:
            root.flush([*listing.files])
        if UNFINISHED in listing.files or not all(listing.at([path]) for path in self.index_paths()):
            for path, content in self.index_documents([*entries.values()], listing).items():
                (root / path).write([content], durable=True)
        if UNFINISHED in listing.files and not is_incomplete:
            (root / UNFINISHED).remove()
        # Writing the ledger also flushes the removal of that mark.
        if entries != ledger.entries or UNFINISHED in listing.files:
            indexes = list(dict.fromkeys([*ledger.indexes, *self.index_paths()]))  # a plate may have gained wells
            replace(ledger, indexes=indexes, entries=entries).write(work)
        self.require_frames(run)
        self.gather_tables(run)

    @staticmethod
    def _is_litter(path: str, entries: Mapping[str, Entry]) -> bool:
        """Whether a file can go: a temporary one of a killed run, or a work file of a finished or removed output."""
        folder, _, name = path.partition("/")
        if folder != EXPORT_WORK or name == LEDGER:
            return is_temporary(path)
        entry = entries.get(name.partition("-")[0])
        return entry is None or not (entry.unfinished or name.endswith(".json"))

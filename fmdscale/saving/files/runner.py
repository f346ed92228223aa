"""Running the steps of an export that no earlier run has finished."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.errors import AccessDenied, ClusterError, StorageError, StoreError
from fmdscale.io.sources.file import READING_THREADS
from fmdscale.io.storage.location import Location
from fmdscale.kernels.threads import parallel_map
from fmdscale.progress import Progress
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.pieces import Note, Part
from fmdscale.saving.files.plan import Bundle, Output, Step, Writer
from fmdscale.saving.files.receipts import Receipt
from fmdscale.saving.outcome import Outcome

_MOST_STORE_FAULTS = 4


def _require_shared(work: Location) -> None:
    if work.is_local and not os.path.isdir(work.url):
        raise ClusterError(f"A worker cannot see {work.parent}. Write to a shared disk or a bucket.")


def _run_step(
    gatherers: Sequence[tuple[Callable[..., Part], int]], write: Writer, receipt: Receipt, *blocks: Any
) -> list[Note]:
    _require_shared(receipt.location.parent)
    arguments = iter(blocks)
    parts = [gather(*islice(arguments, count)) for gather, count in gatherers]
    notes = [part.note for part in parts]
    receipt.write(write(parts), notes)
    return notes


def _run_finish(finish: Writer, parts: Sequence[Part], receipt: Receipt, spent: Sequence[Receipt]) -> None:
    _require_shared(receipt.location.parent)
    sizes = finish(parts)
    if spent:
        receipt.write(sizes, [part.note for part in parts])
    for staging in spent:
        staging.remove_with_files()


class Run:
    """The outputs' way from what ``work`` holds receipts for, to their end."""

    def __init__(self, outputs: Sequence[Output], base: Location, work: Location) -> None:
        self.outputs, self.work, self.outcome = outputs, work, Outcome()
        self.notes: dict[Step, list[Note]] = {}
        self.packed: set[Bundle] = set()
        self.failed: set[Field] = set()
        self.store_faults_in_a_row = 0
        self.receipts: dict[Step | Bundle, Receipt] = {}
        for output in outputs:
            tasks: list[Step | Bundle] = [*output.steps, *output.bundles]
            self.receipts |= {task: Receipt(work / f"{output.stamp}-{i}.json", base) for i, task in enumerate(tasks)}

    @property
    def pending(self) -> list[Step]:
        return [step for output in self.outputs for step in output.steps if step not in self.notes]

    def keep(self, task: Step | Bundle, notes: Sequence[Note]) -> None:
        """Take what an earlier run did as done, unless it left pieces out."""
        steps = task.steps if isinstance(task, Bundle) else [task]
        if len(notes) == sum(len(step.pieces) for step in steps):
            remaining = iter(notes)
            self.notes |= {step: list(islice(remaining, len(step.pieces))) for step in steps}
            self.packed |= {task} if isinstance(task, Bundle) else set()

    def keep_finished(self, candidates: Iterable[Step | Bundle]) -> None:
        present = set(self.work.entries())
        tasks = [task for task in candidates if self.receipts[task].location.name in present]
        found = parallel_map(Receipt.read, [self.receipts[task] for task in tasks], READING_THREADS)
        for task, notes in zip(tasks, found, strict=True):
            self.keep(task, notes or ())

    def _succeeded(self, steps: Sequence[Step], result: Any) -> bool:
        if not isinstance(result, Failure):
            self.store_faults_in_a_row = 0
            return True
        if isinstance(result.error, ClusterError):
            raise result.error
        for field in dict.fromkeys(step.field for step in steps):
            pieces = [piece for step in steps if step.field is field for piece in step.pieces]
            self.outcome.failed.setdefault(field.name_of(pieces), str(result))
            self.failed.add(field)
        # A full disk or a dead server is no bad stack: every other would fail too.
        self.store_faults_in_a_row += type(result.error) in (StoreError, StorageError, AccessDenied)
        if self.store_faults_in_a_row >= _MOST_STORE_FAULTS:
            raise StoreError(f"{result}. The target is unfinished: run the job again when that is mended.")
        return False

    def _call(self, step: Step) -> Call:
        gatherings = [step.field.gathering(piece) for piece in step.pieces]
        gatherers = [(gather, len(keys)) for gather, keys in gatherings]
        function = partial(_run_step, gatherers, step.write, self.receipts[step])
        return Call(function, [key for _, keys in gatherings for key in keys], step)

    def run_steps(self) -> None:
        pending = self.pending
        progress = Progress("Writing blocks", sum(len(step.pieces) for step in pending))

        def done(call: Call, notes: Any) -> None:
            if self._succeeded([call.tag], notes):
                self.notes[call.tag] = notes
                self.outcome.written += len(notes)
            progress.advance(len(call.tag.pieces))

        if pending:
            variables = dict.fromkeys(step.field.variable for step in pending)
            calls = ([self._call(step) for step in output.steps if step not in self.notes] for output in self.outputs)
            run_calls([array for variable in variables for array in variable.arrays], calls, done)

    def _parts(self, steps: Sequence[Step]) -> list[Part]:
        return [Part(*pair) for step in steps for pair in zip(step.pieces, self.notes[step], strict=True)]

    def finish(self, skip_failed: bool) -> None:
        calls = []
        for bundle in (bundle for output in self.outputs for bundle in output.bundles if bundle not in self.packed):
            steps = [step for step in bundle.steps if step.field not in self.failed]
            if bundle.finish and steps and (skip_failed or steps == bundle.steps):
                spent = [self.receipts[step] for step in steps if bundle.staged]
                function = partial(_run_finish, bundle.finish, self._parts(steps), self.receipts[bundle], spent)
                calls.append([Call(function, tag=steps)])
        progress = Progress("Finishing files", len(calls))

        def done(call: Call, result: Any) -> None:
            self._succeeded(call.tag, result)
            progress.advance()

        if calls:
            run_calls([], calls, done)

    def failed_outputs(self) -> list[Output]:
        return [output for output in self.outputs if any(step.field in self.failed for step in output.steps)]

    def conclude(self) -> Outcome:
        """With the small results of every piece that is in the target."""
        self.outcome.kept = sum(map(len, self.notes.values())) - self.outcome.written
        for step in (step for step in self.notes if step.field not in self.failed):
            for piece, note in zip(step.pieces, self.notes[step], strict=True):
                step.field.take_in(piece, note)
                self.outcome.clipped += sum(note.clipped)
        return self.outcome

    @property
    def holds_frames(self) -> bool:
        return any(
            note.captures for step, notes in self.notes.items() if step.field not in self.failed for note in notes
        )

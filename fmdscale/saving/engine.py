"""The one engine behind every target: it plans, claims, resumes, runs and commits.

It computes blocks, and knows nothing of files. A `Sink` says which blocks its target needs and how to store them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.errors import ClusterError, InputError, ShardError, StoreError
from fmdscale.io.storage.location import Location
from fmdscale.messages import plural, readable_bytes
from fmdscale.progress import Progress
from fmdscale.saving.blocks import Block, Computed, Metadata, Stacks
from fmdscale.saving.refusals import stacks_left_unchanged, unfinished

_MOST_FAULTS_IN_A_ROW = 8


@dataclass
class Outcome:
    """What a job did."""

    written: int = 0  # blocks
    kept: int = 0  # blocks that an earlier run had finished
    clipped: int = 0  # pixels clipped by integer output
    failed: dict[str, str] = field(default_factory=dict)  # the cause, by stack
    tables: dict[str, xr.Dataset] = field(default_factory=dict, repr=False)  # each group's small variables


class Write(NamedTuple):
    """Blocks that are stored together. ``store`` gets them on a worker, and returns something small."""

    blocks: Sequence[Block]
    store: Callable[[Sequence[Computed]], Any]
    tag: Any = None  # stays on the client

    @property
    def task(self) -> frozenset[tuple[str, int]]:
        """Equal for the writes that start in one dask chunk of one stack, in any variable. Those share a task."""
        return frozenset(self.blocks[0].chunk().items())


Batches = Iterable[Sequence[Write]]  # the writes of one field of view come together, so what they share runs once


class Sink(Protocol):
    """The writer of one kind of target. The engine calls these methods in the order in which they stand here."""

    target: Location
    variables: list[Stacks]

    def recover(self) -> None:
        """Finish a commit that an earlier run began."""

    def plan(self, run: "JobRun") -> None:
        """Decide where each stack goes and what it may replace, or refuse the target. Changes nothing."""

    def claim(self) -> bool:
        """Take the target for this run. Returns False if another run has changed it since `plan`."""

    def resume(self, run: "JobRun") -> None:
        """Hand each block that an earlier run has finished to `JobRun.keep`. Changes nothing."""

    def count_pending(self) -> int:
        """How many blocks are left to write."""

    def writes(self) -> Batches:
        """The blocks that are left to write. Writing them must not change any finished data in the target."""

    def assemble(self, run: "JobRun") -> None:
        """Join the blocks of the stacks that are whole, if the format needs that."""

    def unreplaced(self) -> set[str]:
        """The names of the stored results that `commit` would delete though this run has no new version of them."""

    def commit(self, run: "JobRun") -> None:
        """Let the new data take the place of the old, flush it, and mark the target as finished."""


def unreplaced(stored: Iterable[str], new: Sequence[tuple[str, bool]]) -> set[str]:
    """The stored names that lack a new version. ``new`` has each new stack's name, and whether it has failed."""
    return set(stored) - ({name for name, _ in new} - {name for name, has_failed in new if has_failed})


class _TargetError(StoreError):
    """A write has failed, as on a full disk. It stops the run, since every other write would fail too."""


def _run_writes(writes: Sequence[tuple[Any, Sequence[tuple[Any, slice]]]], *chunks: Any) -> list[Any]:
    results = []
    for store, extractions in writes:
        blocks = [extract(*chunks[arguments]) for extract, arguments in extractions]
        try:
            results.append(([metadata for _, metadata in blocks], store(blocks)))
        except (StoreError, ClusterError) as error:
            raise _TargetError(error) from None
    return results


def _calls(writes: Sequence[Write]) -> list[Call]:
    """Join the writes into tasks, so that what the variables of one block share is computed once."""
    tasks: dict[Any, list[Write]] = {}
    for write in writes:
        tasks.setdefault(write.task, []).append(write)
    calls = []
    for own in tasks.values():
        keys: list[Any] = []
        plans: list[tuple[Any, list[Any]]] = []
        for write in own:
            plans.append((write.store, extractions := []))
            for extract, needed in (block.extraction() for block in write.blocks):
                extractions.append((extract, slice(len(keys), len(keys) + len(needed))))
                keys += needed
        calls.append(Call(partial(_run_writes, plans), keys, own))
    return calls


class JobRun:
    """One attempt at a job: it computes blocks, and records which were written, kept or have failed."""

    def __init__(self, variables: Sequence[Stacks], skip_failed: bool = False, is_dry: bool = False) -> None:
        self.variables, self.skip_failed, self.is_dry = variables, skip_failed, is_dry
        self.outcome = Outcome()
        for stacks in variables:
            stacks.failed[:] = False
        self.at_stake: dict[str, str] = {}  # by stack, why it is left as the target has it
        self.metadata: dict[Any, list[Metadata]] = {}  # of the finished writes that have a tag, by that
        self._unreachable: set[str] = set()  # the stacks that storage has failed to give since the last success

    def _record(self, blocks: Sequence[Block], metadata: Sequence[Metadata], tag: Any) -> None:
        for block, own in zip(blocks, metadata, strict=True):
            block.stacks.record(block, own)
        if tag is not None:
            self.metadata[tag] = list(metadata)

    def keep(self, blocks: Sequence[Block], metadata: Sequence[Metadata], tag: Any = None) -> None:
        """Count blocks that an earlier run has finished."""
        self._record(blocks, metadata, tag)
        self.outcome.kept += len(blocks)

    def leave(self, name: str, reason: str) -> None:
        """Note that a stack is not written, since it would replace stored data that cannot be made again."""
        self.at_stake[name] = reason

    def fail(self, blocks: Sequence[Block], failure: Failure) -> None:
        """Mark these blocks' stacks as failed. Raises if the fault would fail every other stack too."""
        for block in blocks:
            block.stacks.failed[block.row] = True
            self.outcome.failed.setdefault(block.name, str(failure))
        error = failure.error
        if isinstance(error, _TargetError) and isinstance(error.args[0], ClusterError):
            raise error.args[0]
        if isinstance(error, StoreError) and not isinstance(error, ShardError):
            self._unreachable.add(blocks[0].name)
        if isinstance(error, _TargetError) or len(self._unreachable) >= _MOST_FAULTS_IN_A_ROW:
            raise StoreError(f"{str(failure).rstrip('.')}.\nThis run is unfinished. The same command resumes it.")

    def compute(self, batches: Batches, done: Callable[[Write, list[Metadata] | None, Any], None]) -> None:
        """Run the writes, and call ``done`` with each one's metadata and result, or with None if it failed."""

        def finished(call: Call, results: Any) -> None:
            if isinstance(results, Failure):
                self.fail([block for write in call.tag for block in write.blocks], results)
                results = [(None, None)] * len(call.tag)
            else:
                self._unreachable.clear()
            for write, (metadata, result) in zip(call.tag, results, strict=True):
                done(write, metadata, result)

        arrays = [array.data for stacks in self.variables for array in stacks.arrays]
        run_calls(arrays, map(_calls, batches), finished)

    def compare(self, batches: Sequence[Sequence[Write]]) -> dict[Any, list[Any]]:
        """Compute blocks only to compare them with what the target holds. A dry run computes none.

        Returns:
            By each write's tag, the results of those that have it: None for one that was not computed.
        """
        writes = [write for batch in batches for write in batch]
        found: dict[int, Any] = {}
        if writes and not self.is_dry:
            progress = Progress("Comparing with what is stored", len(writes))

            def done(write: Write, _: Any, result: Any) -> None:
                found[id(write)] = result
                progress.advance()

            self.compute(batches, done)
        results: dict[Any, list[Any]] = {}
        for write in writes:
            results.setdefault(write.tag, []).append(found.get(id(write)))
        return results

    def write(self, batches: Batches, count: int) -> None:
        progress = Progress("Writing blocks", count)

        def done(write: Write, metadata: list[Metadata] | None, _: Any) -> None:
            if metadata is not None:
                self._record(write.blocks, metadata, write.tag)
                self.outcome.written += len(metadata)
            progress.advance(len(write.blocks))

        if count:
            self.compute(batches, done)


def _fail_gaps(run: JobRun) -> None:
    """Fail the integer stacks that have NaN frames before their end. Block by block, those look like padding."""
    for stacks in (stacks for stacks in run.variables if stacks.dtype.kind != "f"):
        for row in np.flatnonzero((stacks.frames < stacks.found * stacks.sizes.get("z", 1)) & ~stacks.failed):
            cause = f"It holds NaN, which {stacks.dtype} cannot. Write floats, or choose a value with `.fillna`."
            run.fail([next(stacks.blocks(int(row)))], Failure(InputError(cause)))


def _require_success(sink: Sink, run: JobRun) -> None:
    """Raise if stacks have failed, unless the user skips those, others are left, and no earlier result goes."""
    if run.outcome.failed:
        unreplaced = sink.unreplaced()
        can_skip = not unreplaced and not all(stacks.failed.all() for stacks in run.variables)
        if not (run.skip_failed and can_skip):
            raise unfinished(sink.target, run.outcome.failed, can_skip, unreplaced)


def run_job(sink: Sink, skip_failed: bool = False) -> Outcome:
    """Write what the sink's target lacks, and commit it."""
    sink.recover()
    sink.plan(run := JobRun(sink.variables, skip_failed))
    while not sink.claim():
        sink.plan(run := JobRun(sink.variables, skip_failed))
    sink.resume(run)
    run.write(sink.writes(), sink.count_pending())
    _fail_gaps(run)
    sink.assemble(run)
    _require_success(sink, run)
    sink.commit(run)
    outcome = run.outcome
    for stacks in (stacks for stacks in sink.variables if stacks.is_rounded):
        outcome.clipped += int(stacks.results[f"{stacks.name}_clipped"][1][~stacks.failed].sum())
    if run.at_stake:
        raise stacks_left_unchanged(sink.target, run.at_stake)
    return outcome


def describe_job(sink: Sink) -> Iterator[str]:
    """Lines that say what `run_job` would do. Raises what that would raise before any work, and writes nothing."""
    sink.plan(run := JobRun(sink.variables, is_dry=True))
    sink.resume(run)
    stacks, tasks, size = set[tuple[Stacks, int]](), 0, 0
    for batch in sink.writes():
        blocks = [block for write in batch for block in write.blocks]
        stacks.update((block.stacks, block.row) for block in blocks)
        tasks += len({write.task for write in batch})
        size += sum(block.pixels * block.stacks.dtype.itemsize for block in blocks)
    work = f"{plural(len(stacks), 'stack')} in {plural(tasks, 'task')}"
    yield f"To do: {work}, {readable_bytes(size)} before compression."
    yield f"Finished already: {plural(run.outcome.kept, 'block')}."
    yield from (f"Changed at the source: {name}. It stays as it is if its pixels differ." for name in run.at_stake)

"""One run's way from what a store holds now to its next manifest."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.errors import AccessDenied, ShardError, StorageError, StoreError
from fmdscale.io.archive.manifest import DAMAGE_LIST, MANIFEST, Manifest, decode_manifest, encode_manifest
from fmdscale.io.archive.shard import Note, Shard
from fmdscale.io.archive.view import ROOT_DOCUMENT, write_view
from fmdscale.io.storage.location import Location, is_temporary
from fmdscale.kernels.types import Array
from fmdscale.progress import Progress
from fmdscale.saving.archive.claims import Turn
from fmdscale.saving.archive.layout import lay_out
from fmdscale.saving.archive.shard_plan import Block
from fmdscale.saving.archive.store_tables import as_note
from fmdscale.saving.outcome import Outcome
from fmdscale.schema import SERIES_DIMS

_SHARDS_PER_PROBE = 32
_MOST_FAULTS_IN_A_ROW = 8


class _TargetError(StoreError):
    """A full disk or a dead server is no bad stack: every other would fail too."""


def _probe(shards: Sequence[tuple[Shard, bool]]) -> list[Note | None]:
    def note_if_whole(shard: Shard, is_suspect: bool) -> Note | None:
        try:
            return shard.check() if is_suspect else shard.read_note()
        except ShardError:
            return None

    return [note_if_whole(*entry) for entry in shards]


def _write(
    shard: Shard, turn: Turn, frames_of: Any, note_id: int, names: list[str], block: Array, *tables: Any
) -> Note:
    listed = {name: as_note(table) for name, table in zip(names, tables, strict=True)}
    parts, note = shard.encode(block[frames_of], {"id": note_id, "tables": listed})
    try:
        turn.check()
        shard.location.write(parts)
    except StoreError as error:
        raise _TargetError(str(error)) from None
    return note


class StoreRun:
    """Building one reads and writes nothing. ``seen`` is the store's manifest, if it has one."""

    def __init__(self, datasets: Mapping[str, xr.Dataset], root: Location, seen: bytes | None, keep_changed: bool):
        self.root, self.seen = root, seen
        self.old = {} if seen is None else decode_manifest(seen, root).groups
        self.layouts = lay_out(datasets, self.old, keep_changed)
        self.tables = {plan: layout.tables for layout in self.layouts for plan in layout.plans}
        self.outcome = Outcome(changed=[stack for plan in self.tables for stack in plan.changed_stacks()])
        self.suspects: set[str] = set()

    def turn(self, origin: str) -> Turn:
        token = hashlib.blake2b(origin.encode(), digest_size=16)
        for layout in self.layouts:
            token.update(repr([labels.values.tolist() for labels in layout.grid.labels.values()]).encode())
            for images in layout.images.values():
                token.update(images.path.encode() + images.ids.tobytes())
        return Turn(self.root, token.hexdigest().encode())

    def _pending(self) -> Iterator[list[Block]]:
        return (stack for plan in self.tables for stack in plan.pending())

    def _progress(self, what: str) -> Progress:
        return Progress(what, sum(int(plan.todo.sum()) for plan in self.tables))

    def _record(self, block: Block, note: Note) -> None:
        self.tables[block.plan].record(block, note)
        block.plan.mark_written(block, note["captures"])

    def skip_finished(self) -> None:
        """Reads the end of each shard, and the whole of those that `verify` has listed."""
        self.suspects = set(((self.root / DAMAGE_LIST).read_if_present() or b"").decode(errors="replace").splitlines())
        progress = self._progress("Looking for finished blocks")

        def probes() -> Iterator[list[Call]]:
            blocks = (block for stack in self._pending() for block in stack)
            while some := list(islice(blocks, _SHARDS_PER_PROBE)):
                shards = {shard.location.relative_to(self.root): shard for shard in (b.shard(self.root) for b in some)}
                yield [Call(partial(_probe, [(shards[name], name in self.suspects) for name in shards]), tag=some)]
                self.suspects -= set(shards)

        def done(call: Call, notes: Any) -> None:
            if isinstance(notes, Failure):
                raise notes.error
            for block, note in zip(call.tag, notes, strict=True):
                if note is not None and note["id"] == self.tables[block.plan].note_id(block):
                    self._record(block, note)
                    self.outcome.kept += 1
            progress.advance(len(notes))

        run_calls([], probes(), done)

    def _write_call(self, block: Block, turn: Turn) -> Call:
        plan, tables = block.plan, self.tables[block.plan]
        carried, spans = tables.carried[plan], (slice(None), slice(block.captures))
        inside = (
            span if dim in plan.stored.sizes else np.newaxis for dim, span in zip(SERIES_DIMS, spans, strict=True)
        )
        frames_of = (*(0 for _ in plan.dims), *inside)
        write = partial(_write, block.shard(self.root), turn, frames_of, tables.note_id(block), list(carried))
        keys = [block.key(table.data, table.dims) for table in carried.values()]
        return Call(write, [block.key(plan.blocks, plan.stored.sizes), *keys], block)

    def write_pending(self, turn: Turn) -> None:
        progress = self._progress("Writing blocks")
        unreachable: set[str] = set()  # the stacks that storage has failed to give since the last success

        def done(call: Call, result: Any) -> None:
            block: Block = call.tag
            if isinstance(result, Failure):
                block.plan.failed[block.place] = True
                self.outcome.failed.setdefault(block.name, str(result))
                if type(result.error) in (StoreError, StorageError, AccessDenied):
                    unreachable.add(block.name)
                if isinstance(result.error, _TargetError) or len(unreachable) >= _MOST_FAULTS_IN_A_ROW:
                    raise StoreError(
                        f"{str(result).rstrip('.')}.\nThis run is unfinished. The same command resumes it."
                    )
            else:
                self._record(block, result)
                self.outcome.written += 1
                unreachable.clear()
            progress.advance()

        carried = [table.data for plan, tables in self.tables.items() for table in tables.carried[plan].values()]
        calls = ([self._write_call(block, turn) for block in stack] for stack in self._pending())
        run_calls([*(plan.blocks for plan in self.tables), *carried], calls, done)

    def _sweep(self, manifest: Manifest) -> None:
        """Remove the shards that plain xarray would show though the manifest lacks them, and what kills have left."""
        files = self.root.files()
        for name in (*manifest.strays(files), *filter(is_temporary, files)):
            (self.root / name).remove()

    def commit(self, origin: str, turn: Turn, keep_old: bool) -> None:
        groups = {layout.name: layout.finish(keep_old) for layout in self.layouts}
        self.outcome.tables = {name: group.tables for name, group in groups.items()}
        manifest = Manifest(origin, self.old | groups)
        content = encode_manifest(manifest)
        turn.check()
        if is_new := content != (self.root / MANIFEST).read_if_present():
            (self.root / ROOT_DOCUMENT).remove()
            (self.root / MANIFEST).write([content])
        self._sweep(manifest)
        if is_new or not (self.root / ROOT_DOCUMENT).exists():
            write_view(self.root, manifest)
        if self.suspects:  # those of stacks that this run does not cover
            (self.root / DAMAGE_LIST).write(["\n".join(sorted(self.suspects)).encode()])
        else:
            (self.root / DAMAGE_LIST).remove()

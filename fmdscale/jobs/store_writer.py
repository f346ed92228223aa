"""Writing datasets to a store: the one writer behind `save` and `ingest`."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.errors import ShardError, StoreError
from fmdscale.io.location import Location
from fmdscale.io.manifest import DAMAGE_LIST, MANIFEST, Manifest, encode_manifest, read_manifest
from fmdscale.io.shard import Note, Shard
from fmdscale.io.zarr_view import ROOT_DOCUMENT, write_view
from fmdscale.jobs.layout import Layout
from fmdscale.jobs.outcome import Outcome
from fmdscale.jobs.progress import Progress, list_briefly
from fmdscale.jobs.shard_plan import Block, plan_stacks
from fmdscale.jobs.targets import check_store, claim_store, is_copy, job_of, refuse_own_source

_SHARDS_PER_PROBE = 32


def _probe(shards: Sequence[tuple[Shard, bool]]) -> list[Note | None]:
    def note_if_whole(shard: Shard, suspect: bool) -> Note | None:
        try:
            return shard.check() if suspect else shard.read_note()
        except ShardError:
            return None

    return [note_if_whole(*entry) for entry in shards]


class StoreJob:
    """A job's way from what the store holds now to its next manifest."""

    def __init__(self, datasets: Mapping[str, xr.Dataset], root: Location, fresh: bool, keep_changed: bool) -> None:
        self.root, self.outcome = root, Outcome()
        self.seen = None if fresh else (root / MANIFEST).read_if_present()
        old = read_manifest(root) if self.seen else None
        self.groups = dict(old.groups) if old else {}
        self.layouts = []
        for name, dataset in datasets.items():
            is_root = next(iter(self.groups), name) == name
            self.layouts.append(Layout(dataset, name, "" if is_root else f"{name}/", self.groups.get(name)))
            self.groups[name] = self.layouts[-1].group
        self.pending = [stack for layout in self.layouts for stack in plan_stacks(layout, keep_changed)]
        self.found: dict[tuple[int, tuple[int, ...]], tuple[Block, int]] = {}
        self.failures: list[Block] = []
        for placed in (placed for layout in self.layouts for placed in layout.images if keep_changed):
            self.outcome.changed += [placed.name_of(tuple(stack)) for stack in np.argwhere(placed.changed)]

    def _record(self, block: Block, note: Note) -> None:
        block.record(note)
        if block.placed.lineage.captures is None:  # only now is it known which frames are absent
            key, end = (
                (id(block.placed), block.stored),
                note["captures"] and block.starts["capture"] + note["captures"],
            )
            self.found[key] = block, max(self.found.get(key, (block, 0))[1], end)

    def skip_finished(self) -> None:
        suspects = set(json.loads((self.root / DAMAGE_LIST).read_if_present() or "[]"))
        blocks = [block for stack in self.pending for block in stack]
        progress, finished = Progress("Looking for finished shards", len(blocks)), set()

        def probe(some: list[Block]) -> list[Call]:
            shards = [block.shard(self.root) for block in some]
            return [
                Call(
                    partial(_probe, [(s, s.location.relative_to(self.root) in suspects) for s in shards]),
                    tag=some,
                )
            ]

        def done(call: Call, notes: Any) -> None:
            if isinstance(notes, Failure):
                raise notes.error
            for block, note in zip(call.tag, notes, strict=True):
                if note is not None:
                    self._record(block, note)
                    finished.add(id(block))
            progress.advance(len(notes))

        run_calls(
            [],
            (probe(blocks[at : at + _SHARDS_PER_PROBE]) for at in range(0, len(blocks), _SHARDS_PER_PROBE)),
            done,
        )
        self.outcome.kept = len(finished)
        self.pending = [[block for block in stack if id(block) not in finished] for stack in self.pending]

    def write_pending(self) -> None:
        progress, in_a_row = Progress("Writing shards", sum(map(len, self.pending))), 0

        def done(call: Call, result: Any) -> None:
            nonlocal in_a_row
            if isinstance(result, Failure):
                self.outcome.failed.setdefault(call.tag.name, str(result))
                self.failures.append(call.tag)
                # A full disk or a dead server is no bad stack: every other would fail too.
                in_a_row += type(result.error) is StoreError
                if in_a_row >= 4:
                    raise StoreError(f"{result}. The store is unfinished: run the job again when that is mended.")
            else:
                self._record(call.tag, result)
                self.outcome.written, in_a_row = self.outcome.written + 1, 0
            progress.advance()

        images = [placed for layout in self.layouts for placed in layout.images]
        arrays = [placed.blocks for placed in images] + [
            table.data for placed in images for table in placed.lazy_tables.values()
        ]
        run_calls(arrays, ([block.write_call(self.root) for block in stack] for stack in self.pending), done)

    def _sweep(self, manifest: Manifest) -> None:
        """Remove shards that the manifest does not name. Plain xarray would show them."""
        paths = "|".join(
            re.escape(images.path) for group in manifest.groups.values() for images in group.images.values()
        )
        is_shard = re.compile(rf"({paths})/c(/\d+)+").fullmatch
        for name in set(filter(is_shard, self.root.files())) - {
            shard.location.relative_to(self.root) for shard in manifest.shards(self.root)
        }:
            (self.root / name).remove()

    def commit(self, origin: str, fresh: bool) -> None:
        for block, captures in (*self.found.values(), *((block, 0) for block in self.failures)):
            block.counts[block.stored] = captures
        for layout in self.layouts:
            layout.fill_remaining_tables()
            self.outcome.tables[layout.name] = layout.group.tables
        manifest = Manifest(origin, self.groups)
        content, present = encode_manifest(manifest), (self.root / MANIFEST).read_if_present()
        if present not in (self.seen, content):
            raise StoreError(f"Another run changed {self.root} meanwhile. Run this job again to add its stacks.")
        if present != content:
            (self.root / ROOT_DOCUMENT).remove()
            (self.root / MANIFEST).write([content])
        if present != content or not (self.root / ROOT_DOCUMENT).exists():
            if self.found or self.failures or not fresh:
                self._sweep(manifest)
            write_view(self.root, manifest)
        (self.root / DAMAGE_LIST).remove()


def plan_store(
    datasets: Mapping[str, xr.Dataset], root: Location, overwrite: bool = False, replace: bool = False
) -> StoreJob:
    """What `write_store` would do. Writes nothing."""
    job_id = job_of(datasets.values())
    refuse_own_source(datasets.values(), root)
    fresh = check_store(root, job_id, overwrite) is None or overwrite
    job = StoreJob(datasets, root, fresh, is_copy(job_id) and not replace)
    if not fresh:
        job.skip_finished()
    return job


def write_store(
    datasets: Mapping[str, xr.Dataset],
    root: Location,
    overwrite: bool = False,
    replace: bool = False,
    skip_failed: bool = False,
) -> Outcome:
    """Write what the store lacks, and then its manifest."""
    job_id = job_of(datasets.values())
    refuse_own_source(datasets.values(), root)
    origin, fresh = claim_store(root, job_id, overwrite)
    job = StoreJob(datasets, root, fresh, is_copy(job_id) and not replace)
    if not fresh:
        job.skip_finished()
    job.write_pending()
    outcome = job.outcome
    if outcome.failed and not skip_failed:
        causes = [cause if cause.startswith(stack) else f"{stack}: {cause}" for stack, cause in outcome.failed.items()]
        raise StoreError(
            f"{list_briefly(causes)}\n{root} is unfinished. Mend that and run again, or finish without (--skip-failed)."
        )
    job.commit(origin, fresh)
    if outcome.changed:
        raise StoreError(
            f"{list_briefly([f'{stack}: its source differs in size or time from the one stored.' for stack in outcome.changed])}\n"
            f"{root} keeps the old data, and has the new stacks. To take the changes in, ingest with --replace."
        )
    return outcome

"""The sink for fmdscale's own stores, behind `ingest` and behind `save` to a ``.zarr``.

A shard for an empty place is written there. One that takes a stored shard's place waits in a staging folder. When all
are whole, the new manifest is put beside them, and from then on any run can finish moving them in.
"""

import hashlib
import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.errors import ShardError, StoreError
from fmdscale.io.archive.manifest import (
    DAMAGE_LIST,
    FENCING_TOKEN,
    MANIFEST,
    OWN_FOLDER,
    ROOT_DOCUMENT,
    STAGING,
    Group,
    Manifest,
    decode_manifest,
    encode_manifest,
)
from fmdscale.io.archive.shard import EDITED, Shard
from fmdscale.io.archive.view import write_view
from fmdscale.io.storage.location import Location, is_temporary
from fmdscale.messages import plural
from fmdscale.progress import Progress, note
from fmdscale.saving.archive.claims import check_token, claim_empty, find_claim, new_claim, read_claim
from fmdscale.saving.archive.layout import Layout, Placement
from fmdscale.saving.archive.matching import Comparer, stack_subjects
from fmdscale.saving.archive.storable import check_storable
from fmdscale.saving.archive.tables import check_tables, finish_group
from fmdscale.saving.blocks import Block, Computed, Metadata, checksum, stacks_of
from fmdscale.saving.engine import JobRun, Write, unreplaced
from fmdscale.saving.guards import COPY, job_of, require_whole_source
from fmdscale.schema import image_names

_SHARDS_PER_PROBE = 32
_CHUNK = re.compile(r"(.+)/c(/\d+)+")


def _probe(shards: Sequence[tuple[Shard, bool]], may_replace: bool) -> list[Metadata | None]:
    """The metadata of each shard that is whole, and None for the others. A suspect shard is read in full."""

    def metadata_if_whole(shard: Shard, is_suspect: bool) -> Metadata | None:
        try:
            return shard.check() if is_suspect else shard.read_metadata()
        except ShardError as error:
            if error.problem == EDITED and not may_replace:
                raise StoreError(
                    f"{shard.stack}: shard {shard.location} was {EDITED}, and `xarray.open_zarr` reads it. "
                    "To keep the edit, choose another target. --replace writes such shards again, which deletes it."
                ) from None
            return None

    return [metadata_if_whole(*entry) for entry in shards]


def _write_shard(
    shard: Shard, root: Location, token: bytes, table_ids: dict[str, int], is_first: bool, blocks: Sequence[Computed]
) -> None:
    ((frames, metadata),) = blocks
    metadata |= {"table_ids": table_ids} | ({"first_frame": checksum(frames[:1, :1])} if is_first else {})
    parts = shard.encode(frames, metadata)
    check_token(root, token)
    shard.location.write(parts)


def _publish(root: Location, manifest: Manifest, content: bytes, files: Sequence[str]) -> None:
    """Write the manifest and the plain Zarr view. Remove unlisted shards, and the temporary files of killed runs."""
    if is_new := content != (root / MANIFEST).read_if_present():
        root.remove_all({ROOT_DOCUMENT} & {*files})
        (root / MANIFEST).write([content], durable=True)
    root.remove_all([*manifest.strays(files), *filter(is_temporary, files)])
    if is_new or ROOT_DOCUMENT not in files:
        write_view(root, manifest, files)


def _move_in(root: Location, content: bytes) -> None:
    """Put the staged shards in their places. It can be repeated, wherever it was cut short."""
    staging, manifest = root / STAGING, decode_manifest(content, root)
    keys, claim = manifest.shard_keys(), read_claim(staging)
    if claim:  # of a job that overwrites
        root.remove_all([MANIFEST, DAMAGE_LIST])
        root.remove_all([name for name in root.files() if name not in keys and not name.startswith(f"{OWN_FOLDER}/")])
        claim.write(root)
    for key in sorted(keys.intersection(staging.files())):
        (staging / key).move_to(root / key)
    root.flush(files := list(root.files()))
    _publish(root, manifest, content, files)
    (staging / MANIFEST).remove()
    staging.remove()


class ArchiveSink:
    """Writes datasets to a store, each as one of its groups."""

    def __init__(
        self,
        datasets: Mapping[str, xr.Dataset],
        target: Location,
        dtype: np.dtype[Any] | None,
        overwrite: bool,
        replace: bool,
    ) -> None:
        check_storable(datasets)
        self.datasets, self.target, self.overwrite, self.replace = datasets, target, overwrite, replace
        self.job = job_of(datasets.values(), dtype)
        self.variables = [
            stacks
            for name, dataset in datasets.items()
            for stacks in stacks_of(dataset, image_names(dataset), name, dtype)
        ]
        self.recovered_token: bytes | None = None

    def recover(self) -> None:
        if not self.target.is_file() and (content := (self.target / STAGING / MANIFEST).read_if_present()):
            _move_in(self.target, content)
            self.recovered_token = (self.target / FENCING_TOKEN).read_if_present()

    def plan(self, run: JobRun) -> None:
        root = self.target
        self.found = claim = find_claim(root, self.job, self.overwrite)
        self.seen = (root / MANIFEST).read_if_present() if claim else None
        is_begun = claim is not None and claim.job == self.job and claim.unfinished and self.seen is None
        # Whether the commit deletes all that the store holds now.
        self.clears = self.overwrite and claim is not None and not is_begun
        self.old = {} if self.seen is None or self.clears else decode_manifest(self.seen, root).groups
        self.layouts, first = {}, next(iter(self.old or self.datasets))
        for name, dataset in self.datasets.items():
            comparer = Comparer(run, root, self.old.get(name, Group()))
            own = [stacks for stacks in self.variables if stacks.group == name]
            layout = Layout(dataset, own, "" if name == first else f"{name}/", comparer, self.job == COPY)
            for placement in layout.placements:
                placement.decide(comparer, self.job == COPY, self.replace)
            check_tables(layout)
            self.layouts[name] = layout
        self.placements = {own.stacks: own for layout in self.layouts.values() for own in layout.placements}
        self.finished: set[tuple[Any, ...]] = set()
        self.token, self.suspects = self._layout_hash(), set[str]()
        if self.clears and self.token == self.recovered_token:  # it was this very overwrite that was cut short
            self.overwrite = False
            self.plan(run)
        elif claim and self.seen is None and not (claim.unfinished or self.clears):
            self._refuse_unknown_shards()
        elif self.clears or any(own.deletes for own in self.placements.values()):
            require_whole_source(self.datasets.values(), root)

    def _layout_hash(self) -> bytes:
        token = hashlib.blake2b(self.job.encode(), digest_size=16)
        for layout in self.layouts.values():
            token.update(repr([labels.values.tolist() for labels in layout.labels.values()]).encode())
            for images in (own.planned for own in layout.placements):
                cells = images.lineage.cells
                token.update(
                    images.path.encode() + cells.tobytes() + images.lineage.ids_at(images.dims, cells).tobytes()
                )
        return token.hexdigest().encode()

    def _refuse_unknown_shards(self) -> None:
        """For a store that has lost its manifest: raise if it has shards that this run would not write itself."""
        root = self.target
        chunks = {name: found[1] for name in root.files() if (found := _CHUNK.fullmatch(name)) and name[0] != "."}
        documents = {path: (root / path / ROOT_DOCUMENT).read_if_present() for path in set(chunks.values())}
        unknown = {name for name, path in chunks.items() if b"sharding" in (documents[path] or b"sharding")}
        self._look_at_shards(lambda block, _: unknown.discard(self._shard(block).location.relative_to(root)))
        if unknown:
            raise StoreError(
                f"{root} lacks its manifest, {MANIFEST}, and holds {plural(len(unknown), 'shard')} that this source "
                f"does not account for, such as {min(unknown)}. Restore that file, or choose another target. "
                "--overwrite deletes those shards."
            )

    def claim(self) -> bool:
        self.claimed = self.found or claim_empty(self.target, self.job)
        (self.target / FENCING_TOKEN).write([self.token])
        self.recover()
        return self.clears or self.seen == (self.target / MANIFEST).read_if_present()

    def _is_staged(self, placement: Placement, row: int) -> bool:
        return self.clears or bool(placement.replaces[row])

    def _shard(self, block: Block) -> Shard:
        own = self.placements[block.stacks]
        root = self.target / STAGING if self._is_staged(own, block.row) else self.target
        return own.planned.shard(root, tuple(own.places[block.row].tolist()), block.starts, block.name)

    def _pending(self) -> Iterator[list[Block]]:
        """The unfinished blocks of each FOV in turn. They are made on demand, since there may be millions."""
        for layout in self.layouts.values():
            rows = [[(own.stacks, row) for row in own.rows.tolist()] for own in layout.placements]
            for _, fov in groupby(heapq.merge(*rows, key=_fov_of), _fov_of):
                blocks = (block for stacks, row in fov for block in stacks.blocks(row))
                if pending := [block for block in blocks if (*block[:2], *block.starts) not in self.finished]:
                    yield pending

    def _table_ids(self, block: Block) -> dict[str, int]:
        return {name: int(ids[block.row]) for name, ids in self.placements[block.stacks].table_ids.items()}

    def _look_at_shards(self, found: Any) -> None:
        """Call ``found(block, metadata)`` for each whole shard. Only its end is read, unless `verify` listed it."""
        progress = Progress("Looking for finished blocks", sum(map(len, self._pending())))

        def probes() -> Iterator[list[Call]]:
            blocks = (block for fov in self._pending() for block in fov)
            while some := list(islice(blocks, _SHARDS_PER_PROBE)):
                shards = list(map(self._shard, some))
                names = [shard.location.relative_to(self.target) for shard in shards]
                entries = [(shard, name in self.suspects) for shard, name in zip(shards, names, strict=True)]
                yield [Call(partial(_probe, entries, self.replace or self.overwrite), tag=some)]

        def done(call: Call, results: Any) -> None:
            if isinstance(results, Failure):
                raise results.error
            for block, metadata in zip(call.tag, results, strict=True):
                if metadata is not None:
                    found(block, metadata)
            progress.advance(len(results))

        run_calls([], probes(), done)

    def resume(self, run: JobRun) -> None:
        def keep(block: Block, metadata: Metadata) -> None:
            if self._table_ids(block).items() <= metadata.get("table_ids", {}).items():
                run.keep([block], [metadata])
                self.finished.add((*block[:2], *block.starts))

        if self.found or self.seen:
            listed = (self.target / DAMAGE_LIST).read_if_present() or b""
            self.suspects = set(listed.decode(errors="replace").splitlines())
            self._look_at_shards(keep)

    def writes(self) -> Iterator[list[Write]]:
        def store(block: Block) -> Any:
            is_first = self.job == COPY and block.starts == (0, 0)
            return partial(_write_shard, self._shard(block), self.target, self.token, self._table_ids(block), is_first)

        return ([Write([block], store(block)) for block in fov] for fov in self._pending())

    def count_pending(self) -> int:
        return sum(map(len, self._pending()))

    def assemble(self, run: JobRun) -> None:
        """Shards need no joining."""

    def unreplaced(self) -> set[str]:
        if not self.clears or (self.seen is None and self.found and self.found.unfinished):
            return set()
        try:
            groups = decode_manifest(self.seen or b"", self.target).groups.values()
        except StoreError:
            return {"shards that no manifest lists"}
        stored, new = list[str](), list[tuple[str, bool]]()
        for tables, images in ((group.tables, images) for group in groups for images in group.images.values()):
            stored += stack_subjects(tables, images.dims, images.lineage.cells)
        for stacks in self.variables:
            new += zip(stack_subjects(stacks.labelled, stacks.dims, stacks.cells), stacks.failed.tolist(), strict=True)
        return unreplaced(stored, new)

    def _keys(self, only_staged: bool) -> set[str]:
        return {
            own.planned.key(own.places[row].tolist(), block.starts)
            for own in self.placements.values()
            for row in own.rows.tolist()
            if not only_staged or self._is_staged(own, row)
            for block in own.stacks.blocks(row)
        }

    def commit(self, run: JobRun) -> None:
        root, staging = self.target, self.target / STAGING
        groups = {name: finish_group(layout) for name, layout in self.layouts.items()}
        run.outcome.tables = {name: group.tables for name, group in groups.items()}
        claim = new_claim(self.job) if self.clears else self.claimed._replace(unfinished=False)
        manifest = Manifest(claim.origin, self.old | groups)
        content, staged = encode_manifest(manifest), self._keys(only_staged=True)
        check_token(root, self.token)
        files = list(root.files())
        waiting = {name.removeprefix(f"{STAGING}/") for name in files if name.startswith(f"{STAGING}/")}
        root.remove_all(f"{STAGING}/{name}" for name in waiting - staged)  # of stacks that failed, or of other runs
        if run.outcome.written or content != self.seen:
            root.flush(files)
        if staged or self.clears:
            root.remove_all([ROOT_DOCUMENT])  # first, since a bucket that refuses deletes must keep its old state
            if self.clears:
                claim.write(staging)
            (staging / MANIFEST).write([content], durable=True)
            _move_in(root, content)
        else:
            _publish(root, manifest, content, files)
        if self.claimed.unfinished:
            claim.write(root)
        if self.suspects and not self.clears:
            if left := sorted(self.suspects - self._keys(only_staged=False) - {*manifest.strays(files)}):
                (root / DAMAGE_LIST).write(["\n".join(left).encode()])
            else:
                (root / DAMAGE_LIST).remove()
        if duplicates := sum(int(own.is_duplicate.sum()) for own in self.placements.values()):
            note(f"{root} holds {plural(duplicates, 'stack')} already, from a folder of another name.")


def _fov_of(member: tuple[Any, int]) -> tuple[Any, ...]:
    return tuple(member[0].fov(member[1]))

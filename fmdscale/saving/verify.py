"""Reading every shard of a store, to find the damaged ones."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.errors import FmdscaleError, InputError, ShardError
from fmdscale.io.archive.manifest import DAMAGE_LIST
from fmdscale.io.archive.shard import Shard
from fmdscale.io.opening import finished_manifest, is_store
from fmdscale.io.storage.location import Location, Source
from fmdscale.progress import Progress


class Damage(NamedTuple):
    stack: str
    shard: str
    problem: str


def _problem(shard: Shard) -> str | None:
    try:
        shard.check()
    except ShardError as error:
        return error.problem
    return None


def verify(store: Source) -> list[Damage]:
    """The shards that are missing, truncated, corrupt or stray. Every checksum is tested.

    The list is left in the store if it can be written, so that running the store's job again mends just these.
    """
    root = Location.of(store)
    if not is_store(root):
        raise InputError(f"{root} {'is not an fmdscale store' if root.exists() else 'does not exist'}.")
    manifest = finished_manifest(root)
    progress = Progress("Verifying shards", sum(1 for images in manifest.images for _ in images.blocks()))
    damage = [Damage("no stack", name, "stray") for name in manifest.strays(root.files() if root.can_list else ())]

    def done(call: Call, problem: Any) -> None:
        if isinstance(problem, Failure):
            raise problem.error
        if problem:
            damage.append(Damage(call.tag.stack, call.tag.location.relative_to(root), problem))
        progress.advance()

    run_calls([], ([Call(partial(_problem, shard), tag=shard)] for shard in manifest.shards(root)), done)
    if damage:
        with contextlib.suppress(FmdscaleError):
            (root / DAMAGE_LIST).write(["\n".join(entry.shard for entry in damage).encode()])
    return sorted(damage)

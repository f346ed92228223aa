"""Reading every shard of a store, to find the damaged ones."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.errors import FmdscaleError, InputError, ShardError
from fmdscale.io.archive.manifest import DAMAGE_LIST, refuse_stripped_store
from fmdscale.io.archive.shard import Shard
from fmdscale.io.opening import finished_manifest, is_store
from fmdscale.io.storage.location import Location, Source
from fmdscale.progress import Progress


class Damage(NamedTuple):
    """A shard that `verify` has found fault with: its stack's labels, its path in the store, and the problem."""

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
    """Read a whole archive and test every checksum, to find the shards that are missing, truncated, corrupt or stray.

    A shard is one of the files that hold the pixels. The list of damaged ones is left in the archive if that is
    writable, so that running the archive's job again rewrites just those.

    Args:
        store: The path or URL of a ``.zarr`` archive.

    Returns:
        The ``stack``, the ``shard`` and the ``problem`` for each damaged shard. The list is empty if all is well.

    Example:
        >>> from pathlib import Path
        >>> import fmdscale as fs
        >>> done = fs.save(fs.simulate("nuclei", shape=(32, 32)).raw, "archive.zarr")
        >>> fs.verify("archive.zarr")
        []
        >>> Path("archive.zarr/raw/c/0/0/0/0/0/0").unlink()
        >>> [damage.problem for damage in fs.verify("archive.zarr")]
        ['missing']
    """
    root = Location.of(store)
    if not is_store(root):
        refuse_stripped_store(root)
        problem = "is not an fmdscale store, and only those .zarr folders have shards to verify"
        raise InputError(f"{root} {problem if root.exists() else 'does not exist'}.")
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

"""Who may write to a store: one job holds the claim, and of its runs the latest holds the fencing token."""

import contextlib
import json
import uuid
from typing import NamedTuple

from fmdscale.errors import StoreError
from fmdscale.io.archive.manifest import CLAIM, FENCING_TOKEN, OWN_FOLDER, refuse_stripped_store
from fmdscale.io.sources.listing import is_system_file
from fmdscale.io.storage.location import Location
from fmdscale.saving.refusals import another_job, not_ours, taken_over


class Claim(NamedTuple):
    """The small file that says which job a store belongs to."""

    job: str
    origin: str  # stays the same as the store grows
    unfinished: bool = False  # until its first manifest is written, which tells such a store from one that lost it

    def write(self, root: Location, exclusive: bool = False) -> None:
        fields = {name: value for name, value in self._asdict().items() if value}
        (root / CLAIM).write([json.dumps(fields).encode()], exclusive, durable=True)


def check_token(root: Location, token: bytes) -> None:
    """Check the fencing token, a hash of the store's layout, before a write.

    A later run with another layout replaces it, so this run stops instead of writing shards in the wrong places.
    It is no lock, so a killed run blocks nothing.
    """
    if (found := (root / FENCING_TOKEN).read_if_present()) != token:
        raise taken_over(root, is_gone=found is None)


def read_claim(target: Location) -> Claim | None:
    """A store's claim, or None if it has none."""
    if (text := (target / CLAIM).read_if_present()) is None:
        return None
    try:
        return Claim(**json.loads(text))
    except (ValueError, TypeError):
        raise StoreError(f"{target}: {CLAIM} is corrupt. Restore it, or choose another target.") from None


def _holds_foreign_objects(target: Location) -> bool:
    """Whether a bucket's prefix has files but no claim. Some servers go on listing folders that are empty."""
    files = [name for name in target.files() if name == CLAIM or not name.startswith(f"{OWN_FOLDER}/")]
    return bool(files) and CLAIM not in files


def find_claim(target: Location, job: str, overwrite: bool) -> Claim | None:
    """The target's claim, or None if it is empty. Raises if this job may not write there. Writes nothing."""
    is_file = target.is_file()
    # Listed first: a run that starts meanwhile makes its claim before anything else.
    is_taken = is_file or any(name != OWN_FOLDER and not is_system_file(name) for name in target.entries())
    claim = None if is_file else read_claim(target)
    if claim is None and is_taken and (is_file or target.is_local or _holds_foreign_objects(target)):
        refuse_stripped_store(target)
        raise not_ours(target, "exists and is not an fmdscale store")
    if claim and claim.job != job and not overwrite:
        raise another_job(target)
    return claim


def new_claim(job: str, unfinished: bool = False) -> Claim:
    """A claim with a new random origin, which is how results made from the store will know it."""
    return Claim(job, uuid.uuid4().hex, unfinished)


def claim_empty(target: Location, job: str) -> Claim:
    """Claim an empty target. If jobs race for it, one wins; other runs of that job join it, and the rest raise."""
    with contextlib.suppress(FileExistsError):
        (claim := new_claim(job, unfinished=True)).write(target, exclusive=True)
        return claim
    return find_claim(target, job, overwrite=False) or claim_empty(target, job)

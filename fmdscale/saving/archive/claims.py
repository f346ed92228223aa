"""Who may write to a store: one job holds the claim, and of its runs the latest has the turn."""

import contextlib
import json
import uuid
from typing import NamedTuple

from fmdscale.errors import StoreError
from fmdscale.io.archive.manifest import CLAIM, MANIFEST, OWN_FOLDER, TURN
from fmdscale.io.archive.view import ROOT_DOCUMENT
from fmdscale.io.storage.location import Location


class Claim(NamedTuple):
    job: str
    origin: str  # stays the same as the store grows


class Turn(NamedTuple):
    """Runs that lay a store out alike share a turn. Any other would put its stacks in their places.

    It is no lock, so a killed run blocks nothing: a later run takes the turn, and the earlier one stops.
    """

    root: Location
    token: bytes

    def take(self) -> None:
        (self.root / TURN).write([self.token])

    def check(self) -> None:
        if (self.root / TURN).read_if_present() != self.token:
            raise StoreError(f"Another run has taken over {self.root}. Let that one end first.")


def _read_claim(target: Location) -> Claim | None:
    if (text := (target / CLAIM).read_if_present()) is None:
        return None
    try:
        return Claim(**json.loads(text))
    except (ValueError, TypeError):
        raise StoreError(f"{target}: {CLAIM} is corrupt. Restore it, or choose another target.") from None


def _holds_foreign_objects(target: Location) -> bool:
    """Some S3 servers go on listing folders after their last object is removed."""
    files = target.files()
    return bool(files) and CLAIM not in files


def find_claim(target: Location, job: str, overwrite: bool) -> Claim | None:
    """The claim that is there, if the job may go on. Writes nothing."""
    target.require_writable()
    is_file = target.is_file()
    # Listed first: a run that starts meanwhile makes its claim before anything else.
    is_taken = is_file or bool(set(target.entries()) - {OWN_FOLDER})
    claim = None if is_file else _read_claim(target)
    if claim is None and is_taken and (is_file or target.is_local or _holds_foreign_objects(target)):
        raise StoreError(
            f"{target} exists and is not an fmdscale store, so it is never overwritten. Choose another target."
        )
    if claim and claim.job != job and not overwrite:
        raise StoreError(
            f"{target} holds the result of another job: its source, settings or fmdscale version differ. "
            "Choose another target, or overwrite it (--overwrite)."
        )
    return claim


def _write_claim(target: Location, job: str, exclusive: bool) -> Claim:
    claim = Claim(job, uuid.uuid4().hex)
    (target / CLAIM).write([json.dumps(claim._asdict()).encode()], exclusive)
    return claim


def claim_empty(target: Location, job: str) -> Claim:
    """Of jobs that race for it, one wins. Another run of that job joins it."""
    with contextlib.suppress(FileExistsError):
        return _write_claim(target, job, exclusive=True)
    return find_claim(target, job, overwrite=False) or claim_empty(target, job)


def claim_cleared(target: Location, job: str) -> Claim:
    """The old claim stays to the end, so a store that is half removed is unfinished and still ours."""
    for name in (TURN, ROOT_DOCUMENT, MANIFEST, *set(target.entries()) - {OWN_FOLDER}):
        (target / name).remove()
    return _write_claim(target, job, exclusive=False)

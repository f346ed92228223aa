"""Writing datasets to a store: the one writer behind `save` and `ingest`."""

from collections.abc import Mapping

import xarray as xr

from fmdscale.errors import StoreError
from fmdscale.io.archive.manifest import MANIFEST
from fmdscale.io.storage.location import Location
from fmdscale.lineage import lineage_of
from fmdscale.messages import failure_lines, list_briefly
from fmdscale.saving.archive.claims import Claim, claim_cleared, claim_empty, find_claim
from fmdscale.saving.archive.store_run import StoreRun
from fmdscale.saving.outcome import Outcome
from fmdscale.saving.storable import check_storable
from fmdscale.saving.targets import COPY, job_of, refuse_own_source
from fmdscale.schema import image_names

Datasets = Mapping[str, xr.Dataset]


def _inspect(datasets: Datasets, root: Location, overwrite: bool) -> tuple[str, Claim | None, bool]:
    """The job, the claim on the store, and whether the job goes on from what is there. Raises what is refused."""
    refuse_own_source(datasets.values(), root)
    check_storable(datasets)
    job = job_of(datasets.values())
    claim = find_claim(root, job, overwrite)
    if claim is None or not overwrite:
        return job, claim, claim is not None
    # A killed `overwrite` resumes too. Not after foreign operations: an edited function keeps its dask token.
    is_ours = all(lineage_of(ds[name]).captures is not None for ds in datasets.values() for name in image_names(ds))
    return job, claim, claim.job == job and is_ours and not (root / MANIFEST).exists()


def _plan(datasets: Datasets, root: Location, resumes: bool, keep_changed: bool) -> StoreRun:
    return StoreRun(datasets, root, (root / MANIFEST).read_if_present() if resumes else None, keep_changed)


def plan_store(datasets: Datasets, root: Location, overwrite: bool = False, replace: bool = False) -> StoreRun:
    """What `write_store` would do. Writes nothing."""
    job, _, resumes = _inspect(datasets, root, overwrite)
    run = _plan(datasets, root, resumes, job == COPY and not replace)
    if resumes:
        run.skip_finished()
    return run


def write_store(
    datasets: Datasets, root: Location, overwrite: bool = False, replace: bool = False, skip_failed: bool = False
) -> Outcome:
    """Write what the store lacks, and then its manifest."""
    job, claim, resumes = _inspect(datasets, root, overwrite)
    keep_changed = job == COPY and not replace
    run = _plan(datasets, root, resumes, keep_changed)
    if claim is None or not resumes:
        claim = claim_cleared(root, job) if claim else claim_empty(root, job)
    (turn := run.turn(claim.origin)).take()
    while run.seen != (root / MANIFEST).read_if_present():  # another run ended while this one was planned
        run, resumes = _plan(datasets, root, True, keep_changed), True
        (turn := run.turn(claim.origin)).take()
    if resumes:
        run.skip_finished()
    run.write_pending(turn)
    if run.outcome.failed and not skip_failed:
        causes = failure_lines(run.outcome.failed)
        raise StoreError(
            f"{list_briefly(causes)}\n{root} is unfinished. Mend that and run again, or finish without (--skip-failed)."
        )
    run.commit(claim.origin, turn, keep_old=job == COPY)
    if changed := [f"{stack}: its source differs from the one stored." for stack in run.outcome.changed]:
        raise StoreError(
            f"{list_briefly(changed)}\n"
            f"{root} keeps the old data, and has the new stacks. To take the changes in, ingest with --replace."
        )
    return run.outcome

from fmdscale.cli.options import Files, Running, Writing
from fmdscale.cli.writing import report_outcome
from fmdscale.errors import StoreError


def ingest(
    source: str,
    archive: str,
    /,
    *,
    replace: bool = False,
    files: Files = Files(),
    writing: Writing = Writing(),
    running: Running = Running(),
) -> None:
    """Copy image files into an archive, bit for bit. Run again, it adds what is new.

    Args:
        source: A folder or one file; a path or a URL.
        archive: Ends in .zarr.
        replace: Take in the stacks whose files have changed.
    """
    from fmdscale.io.location import Location
    from fmdscale.jobs.estimate import describe_work
    from fmdscale.jobs.ingest import find_stacks
    from fmdscale.jobs.store_writer import write_store

    with running.session():
        target = Location.of(archive)
        groups = find_stacks(source, target, files.pattern, files.axes, writing.overwrite)
        if writing.dry_run:
            print(*describe_work(groups, target, writing.overwrite, replace), sep="\n")
            return
        outcome = write_store(groups, target, writing.overwrite, replace, writing.skip_failed)
    report_outcome(outcome, archive)
    if outcome.failed:
        raise StoreError(f"The archive lacks the stacks that failed: {len(outcome.failed)}.")

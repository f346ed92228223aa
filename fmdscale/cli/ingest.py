from fmdscale.cli.options import Files, Running, Writing
from fmdscale.cli.writing import fail_if_incomplete, report_outcome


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
    from fmdscale.io.storage.location import Location
    from fmdscale.saving.archive.store_writer import write_store
    from fmdscale.saving.dry_run import describe_work
    from fmdscale.saving.ingest import find_stacks

    with running.session():
        target = Location.of(archive)
        groups = find_stacks(source, target, files.pattern, files.axes, writing.overwrite)
        if writing.dry_run:
            print(*describe_work(groups, target, writing.overwrite, replace), sep="\n")
            return
        outcome = write_store(groups, target, writing.overwrite, replace, writing.skip_failed)
    report_outcome(outcome, archive)
    fail_if_incomplete(outcome)

"""The ``ingest`` command: copying image files into an archive."""

from dataclasses import asdict

from fmdscale.cli.options import Files, Running, Saving, Writing
from fmdscale.cli.writing import fail_if_incomplete, write_result


def ingest(
    source: str,
    archive: str,
    /,
    *,
    files: Files = Files(),
    writing: Writing = Writing(),
    running: Running = Running(),
) -> None:
    """Copy image files into an archive, bit for bit. Run again, it adds what is new.

    Args:
        source: A folder or one file; a path or a URL.
        archive: Ends in .zarr.
    """
    from fmdscale.io.storage.location import Location
    from fmdscale.saving.ingest import find_stacks

    with running.session():
        groups = find_stacks(source, Location.of(archive), files.pattern, files.axes, files.dataset, writing.overwrite)
        fail_if_incomplete(write_result(groups, archive, Saving(**asdict(writing))))

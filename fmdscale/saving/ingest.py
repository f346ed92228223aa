"""Copying image files into an archive."""

import xarray as xr

from fmdscale.datasets import describe_groups
from fmdscale.errors import InputError
from fmdscale.io.archive.manifest import read_manifest
from fmdscale.io.opening import is_store, open_groups
from fmdscale.io.sources.catalogue import KnownFovs
from fmdscale.io.sources.datasets import open_catalogue
from fmdscale.io.sources.discovery import discover
from fmdscale.io.storage.location import Location, Source
from fmdscale.progress import note
from fmdscale.saving.archive.matching import fov_table, has_sources
from fmdscale.saving.engine import Outcome
from fmdscale.saving.save import format_by_suffix, save


def _known_fovs(archive: Location) -> KnownFovs:
    manifest = read_manifest(archive) if is_store(archive) else None
    known: dict[tuple[str, str, str], int] = {}
    for group in manifest.groups.values() if manifest else ():
        if has_sources(group.tables):
            known |= {(*labels[:2], source): labels[2] for labels, source, _ in fov_table(group.tables).values()}
    return known


def find_stacks(
    source: Source, archive: Location, pattern: str | None, axes: str | None, dataset: str | None, overwrite: bool
) -> dict[str, xr.Dataset]:
    """Open a source for ingesting. FOVs that the archive has keep their numbers, and new ones get the next."""
    root = Location.of(source)
    if format_by_suffix(archive) != "archive":
        raise InputError(f"An archive's name ends in .zarr (and not .ome.zarr), unlike {archive}.")
    if is_store(root):
        groups, skipped = open_groups(source, masked=False, pattern=pattern, axes=axes, dataset=dataset), []
    else:
        catalogue = discover(root, pattern, axes, dataset)
        known = {} if overwrite else _known_fovs(archive)
        groups, skipped = open_catalogue(catalogue, masked=False, known=known), catalogue.skipped
    for line in (*describe_groups(groups), *skipped):
        note(line)
    return groups


def ingest(
    source: Source,
    archive: Source,
    *,
    pattern: str | None = None,
    axes: str | None = None,
    dataset: str | None = None,
    replace: bool = False,
    overwrite: bool = False,
    skip_failed: bool = False,
) -> Outcome:
    """Copy image files into an archive, bit for bit. Run again, it adds the files that are new.

    Args:
        source: A folder or one file, as a path or URL.
        archive: A path or URL that ends in ``.zarr``.
        pattern, axes, dataset: As for `open_archive`.
        replace: Store again the stacks whose files have changed. Without it the stored stacks stay, and an error
            names them.
        overwrite, skip_failed: As for `save`.

    Returns:
        What was written, as from `save`.

    Example:
        >>> import fmdscale as fs
        >>> done = fs.save(fs.simulate("nuclei", shape=(32, 32)).raw, "day1/cells.tif")
        >>> fs.ingest("day1", "archive.zarr").written
        1
        >>> fs.ingest("day1", "archive.zarr").written  # nothing is new
        0
    """
    groups = find_stacks(source, Location.of(archive), pattern, axes, dataset, overwrite)
    return save(groups, archive, overwrite=overwrite, replace=replace, skip_failed=skip_failed)

"""Opening an archive, or image files as if they were one."""

import logging
from collections.abc import Mapping

import xarray as xr

from fmdscale.errors import InputError, StoreError
from fmdscale.io.archive.manifest import CLAIM, MANIFEST, Manifest, is_being_made, read_manifest
from fmdscale.io.archive.reader import open_store
from fmdscale.io.arrays import with_our_names
from fmdscale.io.sources.datasets import open_catalogue
from fmdscale.io.sources.discovery import discover
from fmdscale.io.storage.location import Location, Source
from fmdscale.kernels.types import Array

Data = Source | Array | xr.DataArray | xr.Dataset | Mapping[str, xr.Dataset]


def is_store(location: Location) -> bool:
    """Whether a job of ours has claimed this place, finished or not."""
    return not location.is_file() and (location / CLAIM).is_visible()


def finished_manifest(root: Location) -> Manifest:
    """A store's manifest, or an error that says why it has none."""
    if (manifest := read_manifest(root)) is not None:
        return manifest
    if is_being_made(root):
        raise StoreError(f"{root} is unfinished. Run the job that writes it again: it resumes.")
    raise StoreError(
        f"{root} lacks its manifest, {MANIFEST}. Restore that file. Failing that, run the job that wrote the store "
        "again, which keeps every shard or stops; or copy the pixels out with xarray.open_zarr."
    )


def open_groups(
    source: Source,
    *,
    masked: bool = True,
    pattern: str | None = None,
    axes: str | None = None,
    dataset: str | None = None,
) -> dict[str, xr.Dataset]:
    """Every dataset of a source by its name: one for each frame format. See `open_archive`."""
    root = Location.of(source)
    if not is_store(root):
        catalogue = discover(root, pattern, axes, dataset)
        for line in catalogue.skipped:
            logging.getLogger("fmdscale").warning(line)
        return open_catalogue(catalogue, masked)
    if pattern or axes or dataset:
        raise InputError(f"{root} is an archive, whose axes are fixed: `pattern`, `axes` and `dataset` are for files.")
    return open_store(root, finished_manifest(root), masked)


def groups_of(source: Data, axes: str | None = None) -> Mapping[str, xr.Dataset]:
    """A source's datasets, whether it is a path, an array of any library, or open already."""
    if isinstance(source, xr.Dataset):
        return {"main": with_our_names(source, axes)}
    if hasattr(source, "shape"):
        return {"main": with_our_names(source, axes).to_dataset(name="raw")}
    return dict(source) if isinstance(source, Mapping) else open_groups(source, axes=axes)  # type: ignore[arg-type]


def choose_group(groups: dict[str, xr.Dataset], group: str | None, source: Source) -> xr.Dataset:
    if group is None and len(groups) == 1:
        return next(iter(groups.values()))
    if group is None or group not in groups:
        problem = "has several frame formats" if group is None else f"has no group {group!r}"
        raise InputError(f"{Location.of(source)} {problem}. Choose a group from: {', '.join(groups)}.")
    return groups[group]


def open_archive(
    source: Source,
    *,
    group: str | None = None,
    masked: bool = True,
    pattern: str | None = None,
    axes: str | None = None,
    dataset: str | None = None,
) -> xr.Dataset:
    """A lazy Dataset with ``raw(modality, sample, fov, capture, y, x)``, from an archive or image files.

    Args:
        source: An archive, a folder or one file; a path or a URL.
        group: Which dataset, where the source has several frame formats.
        masked: Give floats with NaN where nothing was captured. If false, give the stored values.
        pattern: For a folder, where the labels are in the files' paths: ``"{sample}_s{fov}_t{capture}.tif"``.
        axes: The files' true axes, such as ``"TYX"`` for a movie that was saved as Z.
        dataset: In an HDF5 or NWB file that holds several arrays of images, the path of the one to read.
    """
    groups = open_groups(source, masked=masked, pattern=pattern, axes=axes, dataset=dataset)
    return choose_group(groups, group, source)

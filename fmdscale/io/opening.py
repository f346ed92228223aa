"""Opening an archive, or image files as if they were one."""

import logging
from collections.abc import Mapping

import xarray as xr

from fmdscale.errors import InputError, StoreError
from fmdscale.io.archive.manifest import CLAIM, MANIFEST, Manifest, is_being_made, read_manifest, refuse_stripped_store
from fmdscale.io.archive.reader import open_store
from fmdscale.io.arrays import with_our_names
from fmdscale.io.sources.datasets import open_catalogue
from fmdscale.io.sources.discovery import discover
from fmdscale.io.storage.location import Location, Source
from fmdscale.kernels.types import Array

Data = Source | Array | xr.DataArray | xr.Dataset | Mapping[str, xr.Dataset]


def is_store(location: Location) -> bool:
    """Whether this is an archive or a result of fmdscale, finished or not."""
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
    """Open a source whose images differ in frame size, pixel type or axes, and so do not fit one array.

    The arguments are those of `open_archive`.

    Returns:
        A lazy Dataset for each frame format, by the name that ``group=`` and ``--group`` take.

    Example:
        >>> import fmdscale as fs
        >>> for side in (16, 32):
        ...     done = fs.save(fs.simulate("nuclei", shape=(side, side)).raw, f"day1/cells_{side}px.tif")
        >>> sorted(dataset.sizes["x"] for dataset in fs.open_groups("day1").values())
        [16, 32]
    """
    root = Location.of(source)
    if not is_store(root):
        refuse_stripped_store(root)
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
    """Open an archive, a folder of image files or one file as a lazy Dataset. No pixels are read until they are needed.

    Args:
        source: A path or a URL.
        group: Which dataset to open, if the source has several frame formats. `open_groups` lists them.
        masked: Give floats, with NaN where nothing was captured. If false, give the stored values in their own type.
        pattern: For a folder, where the labels are in the files' paths: ``"{sample}_s{fov}_t{capture}.tif"``.
        axes: The files' true axes, such as ``"TYX"`` for a movie that was saved as Z.
        dataset: In an HDF5 or NWB file that holds several arrays of images, the path of the one to read.

    Returns:
        A Dataset with ``raw(modality, sample, fov, capture, y, x)`` in the detector's counts, or with ``denoised`` if
        the archive is a result. ``fov`` is the field of view and ``capture`` the time point. Files with channels or
        planes add ``channel`` and ``z``. Coordinates give the ``pixel_size`` and ``z_step`` in micrometres, and the
        ``frame_interval`` in seconds.

    Example:
        >>> import fmdscale as fs
        >>> done = fs.save(fs.simulate("calcium", captures=5, shape=(32, 48)).raw, "movie.tif")
        >>> dict(fs.open_archive("movie.tif").raw.sizes)
        {'modality': 1, 'sample': 1, 'fov': 1, 'capture': 5, 'y': 32, 'x': 48}
    """
    groups = open_groups(source, masked=masked, pattern=pattern, axes=axes, dataset=dataset)
    return choose_group(groups, group, source)

"""Writing a result."""

from collections.abc import Mapping

import xarray as xr

from fmdscale.errors import InputError
from fmdscale.io.location import Location, Source
from fmdscale.jobs.store_writer import Outcome, write_store
from fmdscale.jobs.tiff_writer import write_tiff
from fmdscale.lineage import lineage_of
from fmdscale.ops.images import labelled

Result = xr.DataArray | xr.Dataset


def as_groups(result: Result | Mapping[str, Result]) -> dict[str, xr.Dataset]:
    if isinstance(result, Mapping) and not isinstance(result, xr.Dataset):
        return {name: next(iter(as_groups(part).values())) for name, part in result.items()}
    if not isinstance(result, xr.Dataset):
        array = result if isinstance(result, xr.DataArray) else labelled(result)
        result = array.to_dataset(name=array.name or "image")
    if not result.data_vars:
        raise InputError("The Dataset to save has no variables.")
    first = result[next(iter(result.data_vars))]
    return {"main" if first.chunks is None else lineage_of(first).group: result}


def save(
    result: Result | Mapping[str, Result],
    target: Source,
    *,
    overwrite: bool = False,
    skip_failed: bool = False,
) -> Outcome:
    """Compute a result and write it, on the current dask scheduler. The same call again resumes.

    Args:
        result: A DataArray, a Dataset, or several by group name.
        target: A path or URL. Its suffix gives the format: ``.zarr`` or ``.tif``.
        overwrite: Replace what another job of ours left there. Never the source, nor a folder that is not ours.
        skip_failed: Finish the store without the stacks that fail, rather than leave it unfinished.
    """
    groups, location = as_groups(result), Location.of(target)
    name = location.name.lower()
    if name.endswith(".zarr"):
        return write_store(groups, location, overwrite, skip_failed=skip_failed)
    if name.endswith((".tif", ".tiff")):
        return write_tiff(groups, location, overwrite)
    raise InputError(f"{location} has no suffix that says its format. End it in .zarr or .tif.")

"""Writing a result."""

from collections.abc import Iterator, Mapping
from typing import Any

import xarray as xr

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Location, Source
from fmdscale.lineage import lineage_of
from fmdscale.ops.images import labelled
from fmdscale.ops.rounding import integer_type, total_clipped, with_integers
from fmdscale.saving.files.export import Export
from fmdscale.saving.formats import format_of
from fmdscale.saving.outcome import Outcome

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


def _rounded(groups: dict[str, xr.Dataset], dtype: Any) -> dict[str, xr.Dataset]:
    return groups if dtype is None else {name: with_integers(dataset, dtype) for name, dataset in groups.items()}


def describe_saving(
    result: Result | Mapping[str, Result],
    target: Source,
    *,
    dtype: Any = None,
    format: str | None = None,
    overwrite: bool = False,
) -> Iterator[str]:
    """What `save` would do, or the error that it would raise before any work. Writes nothing."""
    from fmdscale.saving.dry_run import describe_memory, describe_work

    groups, location, kind = as_groups(result), Location.of(target), format_of(target, format)
    dtype = None if dtype is None else integer_type(dtype)
    if kind.layout == "archive":
        yield from describe_work(_rounded(groups, dtype), location, overwrite)
        return
    yield from Export(groups, location, kind, dtype, overwrite).describe()
    yield describe_memory(groups)


def save(
    result: Result | Mapping[str, Result],
    target: Source,
    *,
    dtype: Any = None,
    format: str | None = None,
    overwrite: bool = False,
    skip_failed: bool = False,
) -> Outcome:
    """Compute a result and write it, on the current dask scheduler. The same call again resumes.

    Args:
        result: A DataArray, a Dataset, or several by group name.
        target: A path or URL. Its suffix gives the format: ``.zarr``, ``.ome.zarr``, ``.tif`` or ``.ome.tif``.
            Without one it is a folder of TIFF files, laid out as the source's files are.
        dtype: Round to this integer type. The outcome's ``clipped`` counts the pixels outside its range,
            and NaN is an error.
        format: What a folder holds: ``"tif"``, ``"ome.tif"``, or ``"fmd"`` for the FMD data set's layout.
        overwrite: Replace what another job left there. Never the source, nor a folder that is not ours.
        skip_failed: Finish the target without the stacks that fail, rather than leave it unfinished.
    """
    groups, location, kind = as_groups(result), Location.of(target), format_of(target, format)
    dtype = None if dtype is None else integer_type(dtype)
    if kind.layout != "archive":
        return Export(groups, location, kind, dtype, overwrite).write(skip_failed)
    from fmdscale.saving.archive.store_writer import write_store  # it imports zarr, which a TIFF need not wait for

    outcome = write_store(_rounded(groups, dtype), location, overwrite, skip_failed=skip_failed)
    outcome.clipped = 0 if dtype is None else sum(map(total_clipped, outcome.tables.values()))
    return outcome

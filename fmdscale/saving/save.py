"""`save`: choosing the sink for a target, and running the engine on it."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import xarray as xr

from fmdscale.errors import InputError
from fmdscale.io.arrays import with_our_names
from fmdscale.io.storage.location import Location, Source
from fmdscale.lineage import lineage_of
from fmdscale.messages import readable_bytes
from fmdscale.ops.rounding import integer_type
from fmdscale.saving.engine import Outcome, Sink, describe_job, run_job
from fmdscale.saving.guards import refuse_own_source
from fmdscale.schema import FOV_FACTS

Format = Literal["archive", "ome.zarr", "file", "mirror", "fmd"]
Result = xr.DataArray | xr.Dataset

_FOLDER_FORMATS = ("tif", "ome.tif", "fmd")
_OME_ZARR_FORMATS = ("0.4", "0.5", "plate", "plate-0.4")
_PROCESS_BYTES = 400e6  # Python, the libraries and the compiled kernels
_TILE_BYTES_PER_PIXEL = 48
_LARGEST_TILE = 2300**2


def format_by_suffix(target: Location) -> Format | None:
    """The format that a target's suffix stands for, or None if it has no such suffix."""
    name = target.name.lower()
    if name.endswith(".zarr"):
        return "ome.zarr" if name.endswith(".ome.zarr") else "archive"
    return "file" if name.endswith((".tif", ".tiff")) else None


def format_of(target: Source, folder_format: str | None) -> Format:
    """The format that a target's name asks for."""
    location = Location.of(target)
    if found := format_by_suffix(location):
        if folder_format is not None and not (found == "ome.zarr" and folder_format in _OME_ZARR_FORMATS):
            raise InputError(
                f"The suffix of {location} gives its format. `format` (--format) is for a folder, "
                f"or for the version and layout of an .ome.zarr: {', '.join(_OME_ZARR_FORMATS)}."
            )
        return found
    if folder_format not in (None, *_FOLDER_FORMATS):
        raise InputError(f"Unknown folder format {folder_format!r}. Choose from: {', '.join(_FOLDER_FORMATS)}.")
    is_folder = folder_format or str(target).endswith(("/", os.sep)) or os.path.isdir(location.url)
    if not is_folder and (suffix := re.search(r"\.[A-Za-z]\w{0,3}$", location.name)):
        raise InputError(
            f"{location}: fmdscale does not write {suffix[0]}. "
            "End the name in .tif, .ome.tif, .ome.zarr or .zarr, or in / for a folder."
        )
    return "fmd" if folder_format == "fmd" else "mirror"


def as_groups(result: Any, axes: str | None = None) -> dict[str, xr.Dataset]:
    """Any result that `save` takes, as Datasets by their group names."""
    if isinstance(result, Mapping) and not isinstance(result, xr.Dataset):
        return {name: next(iter(as_groups(part, axes).values())) for name, part in result.items()}
    result = with_our_names(result, axes)
    if not isinstance(result, xr.Dataset):
        result = result.to_dataset(name=result.name or "image")
    if not result.data_vars:
        raise InputError("The Dataset to save has no variables.")
    first = result[next(iter(result.data_vars))]
    return {"main" if first.chunks is None else lineage_of(first).group: result}


def _with_facts_loaded(dataset: xr.Dataset) -> xr.Dataset:
    """Compute the coordinates that describe each FOV, which ``.chunk`` makes lazy and planning needs."""
    facts = [name for name in FOV_FACTS if name in dataset.coords and dataset[name].chunks is not None]
    return dataset.assign_coords({name: dataset[name].variable.compute() for name in facts}) if facts else dataset


def sink_for(
    result: Result | Mapping[str, Result],
    target: Source,
    dtype: Any = None,
    format: str | None = None,
    overwrite: bool = False,
    replace: bool = False,
) -> Sink:
    """The sink that writes a result to a target. Only that one is imported, so that a small job starts fast."""
    groups = {name: _with_facts_loaded(dataset) for name, dataset in as_groups(result).items()}
    location, kind = Location.of(target), format_of(target, format)
    location.require_writable()
    refuse_own_source(groups.values(), location)
    sink: Any
    if kind == "archive":
        from fmdscale.saving.archive.sink import ArchiveSink as sink
    elif kind == "file":
        from fmdscale.saving.files.single_file import SingleFile as sink
    elif kind == "ome.zarr":
        from fmdscale.saving.files.ome_zarr_images import OmeZarr

        sink = partial(OmeZarr, format)
    elif kind == "fmd":
        from fmdscale.saving.files.fmd_layout import FmdFolder as sink
    else:
        from fmdscale.saving.files.mirror import Mirror

        sink = partial(Mirror, format)
    made: Sink = sink(groups, location, None if dtype is None else integer_type(dtype), overwrite, replace)
    return made


def describe_saving(sink: Sink) -> Iterator[str]:
    """The lines of a dry run: the work that is left, and the memory that each worker needs."""
    yield from describe_job(sink)
    needs = [0]
    for stacks in sink.variables:  # a chunk as read, its result and its encoding, and a denoiser's work on one tile
        chunk, frame = stacks.arrays[0].data.chunksize, stacks.sizes["y"] * stacks.sizes["x"]
        tile = _TILE_BYTES_PER_PIXEL * min(frame, _LARGEST_TILE)
        needs.append(3 * max(stacks.labelled.dtype.itemsize, 4) * math.prod(chunk) + tile)
    process, thread = map(readable_bytes, (_PROCESS_BYTES, max(needs)))
    yield f"Memory for each worker: {process}, and {thread} for each of its threads."


def save(
    result: Any,
    target: Source,
    *,
    dtype: Any = None,
    format: str | None = None,
    overwrite: bool = False,
    replace: bool = False,
    skip_failed: bool = False,
    axes: str | None = None,
) -> Outcome:
    """Compute a result and write it, on the current dask scheduler. The same call again resumes.

    Args:
        result: An array, a DataArray, a Dataset, or several by group name.
        target: A path or URL. Its suffix gives the format: ``.zarr``, ``.ome.zarr``, ``.tif`` or ``.ome.tif``.
            Without one it is a folder of TIFF files, laid out as the source's files are.
        dtype: Round to this integer type. The outcome's ``clipped`` counts the pixels outside its range,
            and NaN is an error.
        format: What a folder holds: ``"tif"``, ``"ome.tif"``, or ``"fmd"`` for the FMD data set's layout.
            For ``.ome.zarr``, its version: ``"0.5"`` by default, or ``"0.4"`` for older readers. ``"plate"`` or
            ``"plate-0.4"`` gives each field of view a well of a plate, which more programs open than a collection.
        overwrite: Delete what the target holds, once the new result is whole. Never the source, nor a folder that
            is not ours.
        replace: Write the stacks whose source has changed, in place of their stored results. Without it those
            results stay, and are named in an error.
        skip_failed: Finish the target without the stacks that fail, rather than leave it unfinished.
        axes: A letter for each axis of an array that does not name them, such as ``"TCZYX"``.

    Returns:
        An `Outcome`. It counts the blocks of frames ``written`` now and ``kept`` from an earlier run, and the pixels
        ``clipped``. Its ``failed`` gives the cause for each stack that was skipped.

    Example:
        >>> import fmdscale as fs
        >>> means = fs.average(fs.simulate("nuclei", fovs=2, shape=(32, 32)).raw, 4)
        >>> fs.save(means, "means.zarr")
        Outcome(written=2, kept=0, clipped=0, failed={})
        >>> fs.save(means, "means.zarr")  # both are there already
        Outcome(written=0, kept=2, clipped=0, failed={})
    """
    return run_job(
        sink_for(as_groups(result, axes) if axes else result, target, dtype, format, overwrite, replace), skip_failed
    )

"""Checks before a result is written: which job it is, which files it reads, and whether those have changed."""

import contextlib
import io
import pickle
import secrets
import types
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import imagecodecs
import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.cluster.dask_internals import layers_of
from fmdscale.errors import StoreError
from fmdscale.io.storage.location import Location, is_zarr_store
from fmdscale.lineage import digest, hex_digest, lineage_of
from fmdscale.messages import first_and_more
from fmdscale.schema import image_names

COPY = "copy"

# Packages whose functions compute from their arguments alone, but for the readers below.
_PURE = {"builtins", "operator", "_operator", "functools", "_functools", "collections", "copyreg", "types", "enum"}
_PURE |= {"numpy", "scipy", "pandas", "dask", "xarray", "toolz", "cytoolz", "cloudpickle"}
_ZARR = ("zarr.", "numcodecs.", "xarray.backends.zarr.")
_READERS: tuple[str, ...] = (
    "xarray.backends.",
    "fmdscale.io.backend.",
    "scipy.io.",
    "pandas.io.",
    "dask.array.image.",
    "dask.bytes.",
    "dask.dataframe.",
)
_READERS += (
    "numpy.load",
    "numpy.fromfile",
    "numpy.genfromtxt",
    "numpy.memmap",
    "numpy.lib.npyio.",
    "numpy.lib.format.",
)


class _GraphWalker(cloudpickle.Pickler):  # type: ignore[misc]
    """Visits every object of a graph, as pickling does, but does not look inside those for which ``visit`` is true."""

    def __init__(self, visit: Any) -> None:
        super().__init__(io.BytesIO())
        self.visit = visit

    def persistent_id(self, thing: Any) -> int | None:
        return 0 if self.visit(thing) else None


def _lazy_parts(dataset: xr.Dataset) -> Iterator[Any]:
    yield from layers_of(dataset)
    # Without dask, xarray still reads a store only when its values are asked for.
    yield from (variable for variable in dataset.variables.values() if variable.chunks is None)


def _inputs_of(datasets: Iterable[xr.Dataset]) -> Iterable[Any]:
    """Our readers, the Zarr stores and the mapped files that the datasets' graphs hold."""
    inputs: dict[int, Any] = {}

    def visit(thing: Any) -> bool:
        is_reader = hasattr(type(thing), "reads_from") and not isinstance(thing, type)
        if is_reader or is_zarr_store(thing) or (isinstance(thing, np.memmap) and thing.filename):
            inputs[id(thing)] = thing
            return True
        return isinstance(thing, np.ndarray)

    walker = _GraphWalker(visit)
    for part in (part for dataset in datasets for part in _lazy_parts(dataset)):
        with contextlib.suppress(TypeError, pickle.PicklingError):  # a graph for threads need not be picklable
            walker.dump(part)
    return inputs.values()


def require_whole_source(datasets: Iterable[xr.Dataset], target: Location) -> None:
    """Raise if a source file was left out as unreadable. Call this before a run deletes stored data.

    That data may be all that is left of the file.
    """
    if files := sorted({file for thing in _inputs_of(datasets) for file in getattr(thing, "unreadable", ())}):
        raise StoreError(
            f"{first_and_more(files)} is not whole, and this run would delete data in {target} that may have come "
            "from it. Nothing has changed. Run again when the file is whole, or choose another target. "
            "To go on without the file, and lose what is stored of it, move it out of the source."
        )


def refuse_own_source(datasets: Iterable[xr.Dataset], target: Location) -> None:
    """Raise if the target overlaps any place that the datasets read, under any spelling."""
    sources: set[Location] = set()
    for thing in _inputs_of(datasets):
        if is_zarr_store(thing):
            sources.add(Location.of(thing).place)
        else:
            sources.update([Location.of(str(thing.filename))] if isinstance(thing, np.memmap) else thing.reads_from)
    if source := target.first_overlap(sources):
        raise StoreError(f"{target} overlaps the source {source}. Inputs are never written to: choose another target.")


def crc32(values: np.ndarray[Any, Any]) -> int:
    """The CRC-32 of an array's bytes, ten times as fast as with zlib."""
    content: Any = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return int(imagecodecs.deflate_crc32(content))


def _full_name(thing: Any) -> str:
    """The module and name of a function or a class, or else of the object's class."""
    if isinstance(thing, types.FunctionType):  # `functools.wraps` lends a function another's module
        is_numpy = (module := thing.__globals__.get("__name__", "")).startswith("numpy.")
        return f"{thing.__module__ if is_numpy else module}.{thing.__name__}"
    named = thing if isinstance(thing, type | types.BuiltinFunctionType) else type(thing)
    return f"{named.__module__ or 'builtins'}.{named.__name__}"


def _store_fingerprint(place: Location) -> int:
    files = ({place.name: place.stat()} if place.is_file() else place.files()) if place.can_list else {}
    if not files or not all(info.fingerprint for info in files.values()):
        raise LookupError(place)
    return digest(sorted((name, info.fingerprint) for name, info in files.items()))


def foreign_fingerprint(array: Any) -> int:
    """A number that changes when the values of a dask array may have, though its token has not.

    It covers the arrays in its graph and the files of the Zarr stores that it reads. If the graph has any other
    source, or any function of the user's, nothing shows that the values are the same, and the number is random.
    """
    checksums, stores, reads_zarr = set[int](), set[Location](), set[bool]()

    def visit(thing: Any) -> bool:
        if isinstance(thing, str | int | tuple | slice | None):
            return False
        name = _full_name(thing)
        if is_zarr_store(thing):
            stores.add(Location.of(thing).place)
        elif name.startswith(_ZARR):
            reads_zarr.add(True)
            return False
        elif name.startswith(_READERS) or name.partition(".")[0] not in {*_PURE, "fmdscale"}:
            raise LookupError(name)
        elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            checksums.add(crc32(thing))
        else:
            return name.startswith("fmdscale.")  # what our operations depend on is in the token
        return True

    try:
        _GraphWalker(visit).dump(layers_of(array))
        if stores or not reads_zarr:
            return digest([sorted(checksums), sorted(map(_store_fingerprint, stores))])
    except (LookupError, TypeError, ValueError, pickle.PicklingError):
        pass
    return secrets.randbits(64)


def job_of(datasets: Iterable[xr.Dataset], dtype: np.dtype[Any] | None = None) -> str:
    """The id of a job. It is equal for the same steps from the same source, and for all plain copies.

    Tables beside the images do not count, so the command, which adds its checks, is the same job as `denoise` alone.
    """
    made = set()
    for dataset in datasets:
        names = sorted(image_names(dataset) or map(str, dataset.data_vars))
        for name in names:
            lineage = lineage_of(dataset[name])
            if lineage.steps or not lineage.is_tracked or dtype is not None:
                made.add(digest([name, lineage.origin, lineage.steps, names, str(dtype), __version__]))
    return hex_digest(sorted(made)) if made else COPY

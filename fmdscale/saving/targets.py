"""What decides whether a result may go to a target: which job it is, and what it reads."""

import contextlib
import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.cluster.dask_internals import layers_of
from fmdscale.errors import StoreError
from fmdscale.io.storage.location import Location, is_zarr_store
from fmdscale.lineage import digest, hex_digest, lineage_of
from fmdscale.schema import image_names

COPY = "copy"


class _SourceFinder(cloudpickle.Pickler):  # type: ignore[misc]
    """Walks a graph as pickling does, and notes each place that it reads from."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.sources: set[Location] = set()

    def persistent_id(self, thing: Any) -> int | None:
        if is_zarr_store(thing):
            self.sources.add(Location.of(thing).place)
        elif hasattr(type(thing), "reads_from") and not isinstance(thing, type):
            self.sources.update(thing.reads_from)
        elif not isinstance(thing, np.ndarray):
            return None
        return 0


def _lazy_parts(dataset: xr.Dataset) -> Iterator[Any]:
    yield from layers_of(dataset)
    # Without dask, xarray still reads a store only when its values are asked for.
    yield from (variable for variable in dataset.variables.values() if variable.chunks is None)


def refuse_own_source(datasets: Iterable[xr.Dataset], target: Location) -> None:
    """Also after other xarray operations, and for stores opened with plain xarray."""
    finder = _SourceFinder()
    for part in (part for dataset in datasets for part in _lazy_parts(dataset)):
        with contextlib.suppress(TypeError, pickle.PicklingError):  # a graph for threads need not be picklable
            finder.dump(part)
    for source in finder.sources:
        if target.contains(source) or source.contains(target):
            raise StoreError(
                f"{target} is, holds or lies in the source {source}. "
                "Inputs are never written to: choose another target."
            )


def job_of(datasets: Iterable[xr.Dataset]) -> str:
    """Equal for results that may share a store: the same steps from the same origin, or plain copies."""
    made = set()
    for dataset in datasets:
        names = sorted(map(str, dataset.data_vars))
        for name in image_names(dataset) or names:
            lineage = lineage_of(dataset[name])
            if lineage.steps or lineage.captures is None:
                made.add(digest([name, lineage.origin, lineage.steps, names, __version__]))
    return hex_digest(sorted(made)) if made else COPY

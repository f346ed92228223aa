"""Taking a target for a job without losing anything that is there."""

import contextlib
import io
import json
import os
import sys
import time
import uuid
from collections.abc import Iterable
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr

from fmdscale.errors import StoreError
from fmdscale.io.location import Location
from fmdscale.io.manifest import CLAIM, MANIFEST, OWN_FOLDER
from fmdscale.lineage import digest, lineage_of
from fmdscale.schema import is_image

_COPY = "copy"


class _SourceFinder(cloudpickle.Pickler):  # type: ignore[misc]
    """Walks a graph as pickling does, and notes each place that it reads from."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.sources: set[Location] = set()

    def persistent_id(self, thing: Any) -> int | None:
        if "zarr" in sys.modules and isinstance(thing, sys.modules["zarr"].abc.store.Store):
            self.sources.add(Location.of(str(getattr(thing, "root", None) or _url_of(thing))))
        elif hasattr(type(thing), "reads_from") and not isinstance(thing, type):
            self.sources.update(thing.reads_from)
        elif not isinstance(thing, np.ndarray):
            return None
        return 0


def _url_of(store: Any) -> str:
    protocol = getattr(getattr(store, "fs", None), "protocol", "memory")
    return f"{protocol if isinstance(protocol, str) else protocol[0]}://{getattr(store, 'path', '')}"


def refuse_own_source(datasets: Iterable[xr.Dataset], target: Location) -> None:
    """Also after other xarray operations, and for stores opened with plain xarray."""
    finder = _SourceFinder()
    layers = {
        name: layer for dataset in datasets for name, layer in getattr(dataset.__dask_graph__(), "layers", {}).items()
    }
    for layer in layers.values():
        with contextlib.suppress(TypeError):  # a graph for threads need not be picklable
            finder.dump(layer)
    for source in finder.sources:
        if target.contains(source) or source.contains(target):
            raise StoreError(
                f"{target} is, holds or lies in the source {source}. Inputs are never written to: choose another target."
            )


def job_of(datasets: Iterable[xr.Dataset]) -> str:
    """Equal for results that may share a store: the same steps from the same origin, or plain copies."""
    made = set()
    for dataset in datasets:
        pictures = [name for name, variable in dataset.data_vars.items() if is_image(variable.dims)]
        for name in pictures or dataset.data_vars:
            lineage = lineage_of(dataset[name])
            if lineage.steps or lineage.captures is None:
                made.add(digest([name, lineage.origin, lineage.steps, sorted(map(str, dataset.data_vars))]))
    return f"{digest(sorted(made)):016x}" if made else _COPY


def is_copy(job: str) -> bool:
    return job == _COPY


def _entries(target: Location) -> list[str]:
    if target.is_local:
        return os.listdir(target.url) if os.path.isdir(target.url) else []
    try:
        return [
            path.rstrip("/").rpartition("/")[2]
            for path in target.attempt(lambda: target.fs.ls(target.url, detail=False))
        ]
    except FileNotFoundError:
        return []


def read_claim(target: Location) -> dict[str, str] | None:
    for _ in range(10):
        # A local claim is made empty and then filled: give its maker a moment.
        if (text := (target / CLAIM).read_if_present()) != b"":
            return None if text is None else dict(json.loads(text))
        time.sleep(0.1)
    (target / CLAIM).remove()
    return None


def _clear(target: Location) -> None:
    """The manifest goes first and the claim last, so a store that is half removed is unfinished and still ours."""
    for name in (
        "zarr.json",
        MANIFEST,
        *(name for name in _entries(target) if name != OWN_FOLDER),
        OWN_FOLDER,
    ):
        (target / name).remove()


def check_store(target: Location, job: str, overwrite: bool) -> dict[str, str] | None:
    """The claim that is there, if the job may go on. Writes nothing."""
    claim = None if target.is_file() else read_claim(target)
    if claim is None and (target.is_file() or set(_entries(target)) - {OWN_FOLDER}):
        if claim := None if target.is_file() else read_claim(target):  # another run has just begun
            return check_store(target, job, overwrite)
        raise StoreError(
            f"{target} exists and is not an fmdscale store, so it is never overwritten. Choose another target."
        )
    if claim and claim["job"] != job and not overwrite:
        raise StoreError(
            f"{target} holds the result of another job. Choose another target, or overwrite it (--overwrite)."
        )
    return claim


def claim_store(target: Location, job: str, overwrite: bool) -> tuple[str, bool]:
    """Take the store for this job. Gives the id that it keeps as it grows, and whether it is new."""
    origin = uuid.uuid4().hex
    if check_store(target, job, overwrite) and overwrite:
        _clear(target)
    if read_claim(target) is None:
        with contextlib.suppress(FileExistsError):  # lost a race, perhaps to the same job
            (target / CLAIM).write([json.dumps({"job": job, "origin": origin}).encode()], exclusive=True)
    claim = check_store(target, job, overwrite=False)
    assert claim is not None
    return claim["origin"], claim["origin"] == origin

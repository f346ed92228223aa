"""Identity from the computation: which stacks an array holds, and what made them.

A lineage rides on the dask layer that one of our operations made. Any other operation makes a new
layer and so drops it, where coordinates or attrs would outlive their meaning.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.dask_internals import get_mark, set_mark
from fmdscale.schema import stack_dims

Step = dict[str, Any]
Labelled = xr.DataArray | xr.Variable


@dataclass(frozen=True)
class Lineage:
    ids: xr.Variable  # uint64, one per stack
    captures: xr.Variable | None  # how many each stack has, 0 if it is absent; None if unknown
    origin: str  # the archive, files or foreign array that the steps start from
    steps: tuple[Step, ...] = ()
    group: str = "main"

    def then(self, step: Step, dims: Sequence[str], others: Sequence["Lineage"] = ()) -> "Lineage":
        """The lineage of a result that has these stack dimensions."""
        ids = mix(self.ids, digest(step))
        for other in others:
            ids = mix(ids, other.ids)
        pooled = [dim for dim in ids.dims if dim not in dims]
        captures = self.captures
        if pooled:
            # Absent stacks count for nothing, so a pool keeps its id when the grid grows around it.
            ids = mix((ids if captures is None else ids * (captures > 0)).sum(pooled), 0)
            captures = None if captures is None else captures.max(pooled)
        if others:
            inputs = [{"origin": other.origin, "steps": other.steps} for other in others]
            step = step | {"with": list({digest(entry): entry for entry in inputs}.values())}
        return replace(self, ids=ids, captures=captures, steps=(*self.steps, step))


def digest(value: Any) -> int:
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def hex_digest(value: Any) -> str:
    return f"{digest(value):016x}"


def mix(ids: Any, salt: Any) -> Any:
    """Combine uint64 arrays into ones that depend on every bit of both (SplitMix64's finaliser)."""
    with np.errstate(over="ignore"):
        mixed = ids * np.uint64(0x9E3779B97F4A7C15) + (np.uint64(salt) if isinstance(salt, int) else salt)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return mixed ^ (mixed >> np.uint64(31))


def attach(array: Labelled, lineage: Lineage) -> None:
    if array.chunks is not None:
        set_mark(array.data, "lineage", (array.dims, lineage))


def lineage_of(array: Labelled) -> Lineage:
    """Ours if one of our operations made the array; else one that rests on its dask token."""
    if array.chunks is not None:
        dims, lineage = get_mark(array.data, "lineage") or (None, None)
        if dims == array.dims and isinstance(lineage, Lineage):
            return lineage
    token = tokenize(array.data, array.dims)
    dims = stack_dims(array.dims)
    shape = [array.sizes[dim] for dim in dims]
    positions = xr.Variable(dims, np.arange(np.prod(shape, dtype=int), dtype=np.uint64).reshape(shape))
    return Lineage(mix(positions, digest(token)), None, f"array:{token}")


def take(array: xr.DataArray, positions: Mapping[str, Any]) -> xr.DataArray:
    """``isel`` that keeps the lineage."""
    positions = {dim: at for dim, at in positions.items() if dim in array.dims}
    taken = array.isel(positions)
    if array.chunks is None or taken.data.name == array.data.name:
        return taken
    lineage = lineage_of(array)
    ids = lineage.ids.isel(positions, missing_dims="ignore")
    captures = None if lineage.captures is None else lineage.captures.isel(positions, missing_dims="ignore")
    lineage = replace(lineage, ids=ids, captures=captures)
    inside = {
        dim: np.arange(array.sizes[dim])[at] for dim, at in positions.items() if dim not in stack_dims(array.dims)
    }
    if inside:
        step = {"operation": "select", **{dim: at.tolist() for dim, at in inside.items()}}
        lineage = lineage.then(step, stack_dims(taken.dims))
        if captures is not None and "capture" in inside:
            picked = xr.Variable("capture", np.atleast_1d(inside["capture"]))
            ends = (captures > picked) * xr.Variable("capture", np.arange(1, picked.size + 1))
            lineage = replace(lineage, captures=ends.max("capture"))
    attach(taken, lineage)
    return taken

"""Taking a part of a source by its labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.lineage import take
from fmdscale.schema import FRAME_DIMS


def parse_selection(text: str) -> dict[str, list[str]]:
    """``sample=MICE,fov=3,4`` as labels by dimension."""
    selection: dict[str, list[str]] = {}
    labels: list[str] | None = None
    for item in text.split(","):
        dim, equals, label = (part.strip() for part in item.partition("="))
        if equals:
            labels = selection.setdefault(dim, [])
        elif labels is None:
            raise InputError(f"Cannot read the selection {text!r}. Write it like sample=MICE,fov=3.")
        labels.append(label if equals else dim)
    return selection


def _labels(dataset: xr.Dataset, dim: str) -> list[str]:
    return [str(label) for label in dataset[dim].values] if dim in dataset.dims else []


def _respaced(dataset: xr.Dataset, positions: Mapping[str, Any]) -> xr.Dataset:
    """Every other capture or plane lies twice as far from the next; uneven ones have no spacing."""
    for dim, spacing in (("capture", "frame_interval"), ("z", "z_step")):
        if spacing in dataset.coords and len(strides := np.unique(np.diff(positions.get(dim, [])))):
            factor = strides[0] if len(strides) == 1 else np.nan
            dataset = dataset.assign_coords(
                {spacing: dataset[spacing].variable.copy(data=factor * dataset[spacing].data)}
            )
    return dataset


def select(groups: Mapping[str, xr.Dataset], selection: Mapping[str, Sequence[Any]]) -> dict[str, xr.Dataset]:
    """The stacks keep their ids, so a later run on the whole source does not compute them again."""
    wanted = {dim: [str(label) for label in labels] for dim, labels in selection.items()}
    for dim, labels in wanted.items():
        known = list(dict.fromkeys(label for dataset in groups.values() for label in _labels(dataset, dim)))
        if not known or dim in FRAME_DIMS:
            dims = dict.fromkeys(
                str(dim) for dataset in groups.values() for dim in dataset.dims if dim not in FRAME_DIMS
            )
            raise InputError(f"Cannot select by {dim!r}. The source has: {', '.join(dims)}.")
        if missing := [label for label in labels if label not in known]:
            raise InputError(
                f"The source has no {dim}={missing[0]}. It has: {', '.join(known[:30])}{', ...' * (len(known) > 30)}."
            )
    selected = {}
    for name, dataset in groups.items():
        positions = {dim: np.flatnonzero(np.isin(_labels(dataset, dim), labels)) for dim, labels in wanted.items()}
        if all(map(len, positions.values())):
            parts = {key: take(array, positions).variable for key, array in dataset.data_vars.items()}
            selected[name] = _respaced(dataset.isel(positions).assign(parts), positions)
    if not selected:
        raise InputError("No stack has all the labels of that selection.")
    return selected

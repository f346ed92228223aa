"""Taking a part of a source by its labels."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.io.lazy import cut_around, read_lazily
from fmdscale.lineage import lineage_of, take
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, block_shape, stored_order

_MOST_LISTED = 30
_UNNAMED = "<images>"

Selectable = TypeVar("Selectable", xr.DataArray, xr.Dataset, dict[str, xr.Dataset])


def _labels(dataset: xr.Dataset, dim: str) -> list[str]:
    return [str(label) for label in dataset[dim].values] if dim in dataset.dims else []


def parse_selection(text: str, groups: Mapping[str, xr.Dataset] | None = None) -> dict[str, list[str]]:
    """``sample=MICE,fov=3,4`` as labels by dimension. A comma within one of the source's labels does not split it."""
    selection: dict[str, list[str]] = {}
    items, dim, known = text.split(","), "", set[str]()

    def longest_label() -> int:
        return max((n for n in range(1, len(items) + 1) if ",".join(items[:n]).strip() in known), default=0)

    while items:
        name, equals, rest = items[0].partition("=")
        if equals and not longest_label():
            dim, items[0] = name.strip(), rest
            known = {label for dataset in (groups or {}).values() for label in _labels(dataset, dim)}
        elif not dim:
            raise InputError(f"Cannot read the selection {text!r}. Write it like sample=MICE,fov=3.")
        count = longest_label() or 1
        selection.setdefault(dim, []).append(",".join(items[:count]).strip())
        del items[:count]
    return selection


def _resolve(groups: Mapping[str, xr.Dataset], dim: str, asked: Sequence[Any]) -> list[str]:
    """The labels that were asked for. ``3-7`` stands for those from 3 to 7, unless it is a label itself."""
    known = dict.fromkeys(label for dataset in groups.values() for label in _labels(dataset, dim))
    if not known or dim in FRAME_DIMS:
        dims = dict.fromkeys(str(dim) for dataset in groups.values() for dim in dataset.dims if dim not in FRAME_DIMS)
        raise InputError(f"Cannot select by {dim!r}. The source has: {', '.join(dims)}.")
    labels = []
    for label in map(str, asked):
        ends = re.fullmatch(r"(\d+)-(\d+)", label)
        if label in known:
            labels.append(label)
        elif ends and ends[1] in known and ends[2] in known and int(ends[1]) <= int(ends[2]):
            labels += [other for other in known if other.isdecimal() and int(ends[1]) <= int(other) <= int(ends[2])]
        else:
            listed = list(known)
            if len(listed) > _MOST_LISTED:
                listed[_MOST_LISTED - 1 : -1] = ["..."]
            raise InputError(f"The source has no {dim}={label}. It has: {', '.join(listed)}.")
    return labels


def _with_true_coordinates(dataset: xr.Dataset, positions: Mapping[str, Any]) -> xr.Dataset:
    """Update ``captures``, ``frame_interval`` and ``z_step`` after a selection. Uneven steps make a spacing NaN."""
    changed = {}
    if "capture" in positions and "captures" in dataset.coords:
        changed["captures"] = np.searchsorted(positions["capture"], dataset["captures"].values)
    for dim, spacing in (("capture", "frame_interval"), ("z", "z_step")):
        if spacing in dataset.coords and len(strides := np.unique(np.diff(positions.get(dim, [])))):
            changed[spacing] = dataset[spacing].data * (strides[0] if len(strides) == 1 else np.nan)
    return dataset.assign_coords({name: dataset[name].variable.copy(data=data) for name, data in changed.items()})


def _taken(array: xr.DataArray, positions: Mapping[str, Any]) -> xr.Variable:
    """The array at these positions.

    Stored stacks are opened again with only the selected ones, since slicing would make dask list a task for every
    combination of labels, including those that were never captured.
    """
    lineage = None if array.chunks is None else lineage_of(array)
    if lineage is None or lineage.reader is None or array.dims != stored_order(array.dims):
        return take(array, positions).variable
    if not set(positions) & set(array.dims) <= set(lineage.ids.dims):
        # Blocks that end where the selection does, so that few other frames are read.
        cuts = {str(dim): own for dim, own in zip(array.dims, array.data.chunks, strict=True)}
        cuts |= {dim: cut_around(cuts[dim], positions[dim]) for dim in SERIES_DIMS if dim in positions and dim in cuts}
        opened = read_lazily({dim: sum(own) for dim, own in cuts.items()}, cuts, lineage)
        return take(array.copy(deep=False, data=opened.data), positions).variable
    sizes = {str(dim): len(positions[str(dim)]) if dim in positions else size for dim, size in array.sizes.items()}
    block = block_shape(sizes) | {
        dim: array.data.chunksize[array.dims.index(dim)] for dim in SERIES_DIMS if dim in sizes
    }
    taken = read_lazily(sizes, block, lineage.isel(positions))
    taken.attrs, taken.encoding = array.attrs, array.encoding
    return taken


def select_groups(groups: Mapping[str, xr.Dataset], selection: Mapping[str, Sequence[Any]]) -> dict[str, xr.Dataset]:
    """`select` for each dataset that has all the labels."""
    wanted = {dim: _resolve(groups, dim, labels) for dim, labels in selection.items()}
    selected = {}
    for name, dataset in groups.items():
        positions = {dim: np.flatnonzero(np.isin(_labels(dataset, dim), labels)) for dim, labels in wanted.items()}
        if all(map(len, positions.values())):
            coords = dataset.coords.to_dataset().isel(positions, missing_dims="ignore")
            parts = {key: _taken(array, positions) for key, array in dataset.data_vars.items()}
            selected[name] = _with_true_coordinates(coords.assign(parts).assign_attrs(dataset.attrs), positions)
    if not selected:
        raise InputError("No stack has all the labels of that selection.")
    return selected


def select(data: Selectable, /, **labels: Any) -> Selectable:
    """Take a part of a source by its labels, as ``--select`` does.

    Every dimension is kept, and a later run on the whole source reuses the stacks that were saved from the part. Unlike
    ``.sel``, it also corrects ``captures``, ``frame_interval`` and ``z_step`` when it takes some frames of each stack.

    Args:
        data: A DataArray, a Dataset, or the dict from `open_groups`. The result is of the same kind.
        labels: For each dimension a label, a list of labels, or a range that includes both ends, such as ``"0-9"``.

    Example:
        >>> import fmdscale as fs
        >>> raw = fs.simulate(["nuclei", "puncta"], fovs=3, captures=50, shape=(32, 32)).raw
        >>> dict(fs.select(raw, sample="nuclei", fov=[1, 3], capture="0-9").sizes)
        {'modality': 1, 'sample': 1, 'fov': 2, 'capture': 10, 'y': 32, 'x': 32}
    """
    selection = {dim: list(own) if np.ndim(own) else [own] for dim, own in labels.items()}
    if isinstance(data, xr.DataArray):
        return select_groups({"": data.to_dataset(name=_UNNAMED)}, selection)[""][_UNNAMED].rename(data.name)
    return select_groups({"": data}, selection)[""] if isinstance(data, xr.Dataset) else select_groups(data, selection)

"""A noise model as a JSON file, to calibrate a detector once and use it on other data."""

import json
from collections.abc import Iterable

import numpy as np
import xarray as xr

from fmdscale.datasets import captures_of
from fmdscale.errors import InputError
from fmdscale.io.storage.location import Location, Source
from fmdscale.kernels.transforms import BLOCK
from fmdscale.saving.guards import refuse_own_source
from fmdscale.schema import SPECTRUM_DIMS, describe_stack

_FORMAT = "fmdscale noise model 1"
_ONE_FOR_ALL = "To get one model for all stacks, calibrate with --select or --by."
_SHAPES = {"a": (), "b": (), "offset": (), "spectrum": (BLOCK, BLOCK)}


def write_calibration(models: Iterable[xr.Dataset], target: Source) -> None:
    """Write a JSON file with each noise model that could be estimated, and the labels that it holds for."""
    entries = []
    for noise in models:
        dims = [str(dim) for dim in noise["a"].dims]
        for place in np.argwhere(np.isfinite(noise["a"].values)):
            model = noise.isel(dict(zip(dims, place, strict=True)))
            labels = {dim: noise[dim].values.tolist()[at] for dim, at in zip(dims, place, strict=True)}
            entries.append({"labels": labels} | {name: model[name].values.tolist() for name in _SHAPES})
            if "pieces" in model and (pieces := model["pieces"].item()):
                entries[-1]["pieces"] = json.loads(pieces)
    if not entries:
        raise InputError("No stack's noise could be estimated, so there is no calibration to save.")
    Location.of(target).write([json.dumps({"format": _FORMAT, "models": entries}, indent=1).encode()])


def check_calibration_target(target: Source, sources: Iterable[xr.Dataset]) -> None:
    """Raise, before any work, if writing a calibration there would replace another kind of file or a source."""
    file = Location.of(target)
    if not file.name.lower().endswith(".json"):
        raise InputError(f"A calibration's name ends in .json, unlike {file}.")
    if file.exists() and not (file.is_file() and _FORMAT.encode() in file.read(0, 200)):
        raise InputError(f"{file} exists and is not a calibration file, so it is not overwritten.")
    refuse_own_source(sources, file)


def read_calibration(source: Source, images: xr.DataArray) -> xr.Dataset:
    """Read the noise models for these images. Labels are matched only along dimensions where the models differ."""
    file = Location.of(source)
    try:
        entries = json.loads(file.read())["models"]
        models = [
            {name: np.array(entry[name], float).reshape(shape) for name, shape in _SHAPES.items()}
            | {"pieces": json.dumps(entry["pieces"]) if "pieces" in entry else ""}
            for entry in entries
        ]
        dims = [dim for dim in entries[0]["labels"] if len({entry["labels"].get(dim) for entry in entries}) > 1]
    except FileNotFoundError:
        raise InputError(f"{file} does not exist.") from None
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(
            f"{file} is not a calibration file ({error!r}). Make one with `fmdscale noise SOURCE -o FILE`."
        ) from None
    if not all(np.isfinite(model[name]).all() for model in models for name in _SHAPES):
        raise InputError(
            f"{file} has null in place of a number, so it gives no noise model. "
            "Make one from lit frames with `fmdscale noise SOURCE -o FILE`, or leave --noise out."
        )
    by_labels = {
        tuple(entry["labels"].get(dim) for dim in dims): model for entry, model in zip(entries, models, strict=True)
    }
    if len(by_labels) < len(entries) or set(dims) - set(images.dims):
        raise InputError(f"{file} holds several models that the images' labels do not tell apart. {_ONE_FOR_ALL}")
    present = captures_of(images) > 0
    present = (
        present.any([dim for dim in present.dims if dim not in dims])
        .broadcast_like(xr.Dataset(coords={dim: images[dim].values for dim in dims}))
        .transpose(*dims)
    )
    values = {name: np.full((*present.shape, *shape), np.nan) for name, shape in _SHAPES.items()}
    values["pieces"] = np.full(present.shape, "", object)
    for place in map(tuple, np.argwhere(present.values)):
        labels = {dim: present[dim].values.tolist()[at] for dim, at in zip(dims, place, strict=True)}
        if (model := by_labels.get(tuple(labels.values()))) is None:
            raise InputError(f"{file} has no model for {describe_stack(labels)}. {_ONE_FOR_ALL}")
        for name in values:
            values[name][place] = model[name]
    variables = {name: ((*dims, *SPECTRUM_DIMS)[: array.ndim], array) for name, array in values.items()}
    return xr.Dataset(variables, {dim: present[dim].variable for dim in dims})

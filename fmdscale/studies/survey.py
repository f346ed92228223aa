"""Measuring each stack's noise, brightness, clipping, drift and bleaching, as a table."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fmdscale.datasets import captures_of, main_images, sources_of, without_sparse_grid
from fmdscale.grids import is_sparse
from fmdscale.io.arrays import with_our_names
from fmdscale.kernels.estimators.paired import PAIRED_ESTIMATORS
from fmdscale.kernels.noise.model import neighbour_correlation
from fmdscale.ops.averaging import ground_truth
from fmdscale.ops.exposure import brightness, clipping
from fmdscale.ops.images import labelled
from fmdscale.ops.motion import drift
from fmdscale.ops.noise import estimate_noise
from fmdscale.saving.collect import collect
from fmdscale.schema import SPECTRUM_DIMS, STACK_DIM, stack_dims

COLUMNS = [
    "estimator",
    "a",
    "b",
    "offset",
    "correlation",
    "photons",
    "clipping",
    "drift",
    "motion",
    "bleaching",
    "note",
]


class Survey(NamedTuple):
    """The result of `survey`: its table, and the measurements that the table summarises."""

    table: pd.DataFrame
    noise: xr.Dataset
    frames: xr.Dataset  # each frame's brightness, clipping and drift
    failed: dict[str, str]


def _bleaching(means: xr.DataArray, offset: xr.DataArray) -> xr.DataArray:
    """The share of the signal lost from the first capture to the last, on a straight line through all."""
    time = xr.DataArray(np.arange(means.sizes["capture"]), dims="capture").where(means.notnull())
    centred = time - time.mean("capture")
    loss = -(centred * means).sum("capture") / (centred**2).sum("capture", min_count=2) * time.max("capture")
    return loss / (means.mean("capture") + loss / 2 - offset)


def _columns(noise: xr.Dataset, frames: xr.Dataset) -> xr.Dataset:
    def over_pooled(values: xr.DataArray, how: str) -> Any:
        return getattr(values, how)([dim for dim in values.dims if dim not in noise["a"].dims])

    columns = noise.drop_vars("spectrum")
    columns["correlation"] = xr.apply_ufunc(neighbour_correlation, noise["spectrum"], input_core_dims=[SPECTRUM_DIMS])
    columns["photons"] = (over_pooled(frames["brightness"], "mean") - noise["offset"]) / noise["a"].where(
        noise["a"] > 0
    )
    columns["clipping"] = over_pooled(frames["clipping"], "mean")
    unknown = xr.full_like(noise["a"], np.nan)
    columns["drift"] = over_pooled(abs(frames["drift"]), "max") if "drift" in frames else unknown
    columns["bleaching"] = (
        over_pooled(_bleaching(frames["brightness"], noise["offset"]), "mean") if "drift" in frames else unknown
    )
    return columns.reset_coords(drop=True)


def noise_of(dataset: xr.Dataset, estimator: str, **options: Any) -> xr.Dataset:
    """`estimate_noise` on a dataset. An estimator that needs a reference gets the dataset's, or the captures' mean."""
    images = main_images(dataset)
    if estimator in PAIRED_ESTIMATORS:
        options["reference"] = dataset["reference"] if "reference" in dataset else ground_truth(images)
    return estimate_noise(images, estimator, **options)


def survey(images: Any, noise: xr.Dataset | None = None, *, axes: str | None = None) -> Survey:
    """Measure each stack's noise, brightness, clipping, drift and bleaching. This is the table of ``fmdscale noise``.

    Args:
        images, axes: As for `denoise`.
        noise: A model from `estimate_noise`, to use instead of estimating one. The table has a row for each model.

    Returns:
        A `Survey`. Beside the noise model and the ``source`` file, its ``table`` has the ``correlation`` of adjacent
        pixels' noise, the mean ``photons`` in a pixel, the share of pixels lost to ``clipping``, the largest ``drift``
        in pixels, and the share of the signal lost to ``bleaching`` between the first capture and the last.

    Example:
        >>> import fmdscale as fs
        >>> raw = fs.simulate("nuclei", captures=8, shape=(64, 64), gain=3, bleaching=0.05).raw
        >>> stack = fs.survey(raw).table.iloc[0]
        >>> round(stack["a"]), round(float(stack["bleaching"]), 1)
        (3, 0.3)
    """
    images = labelled(images, axes=axes)
    noise = estimate_noise(images) if noise is None else with_our_names(noise)
    frames = xr.Dataset({"brightness": brightness(images), "clipping": clipping(images)})
    if images.sizes.get("capture", 1) > 1:
        frames["drift"] = drift(images)
    results, failed = collect(xr.merge([noise, frames], compat="override"), captures_of(images) > 0, "Measuring stacks")
    noise, frames = results[list(noise.data_vars)], results[list(frames.data_vars)]
    dims, sources = noise["a"].dims, images.coords.get("source")
    if is_sparse(noise["a"]) and set(stack_dims(images.dims)) == set(dims):
        results = without_sparse_grid(results.assign_coords({} if sources is None else {"source": sources.variable}))
    models = results[list(noise.data_vars)]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # absent stacks are all NaN
        columns = _columns(models, results[list(frames.data_vars)])
    table = (
        columns.to_dataframe(models["a"].dims).reset_index()
        if columns.dims
        else pd.DataFrame([{name: columns[name].item() for name in COLUMNS}])
    )
    is_listed = STACK_DIM in results.dims
    table = table.assign(**{str(dim): results[dim].values for dim in dims if is_listed})
    table["source"] = sources_of(results if is_listed else images, models["a"].sizes).ravel()
    shown = [*dims, *(["source"] if any(table["source"]) else []), *COLUMNS]
    captured = table["clipping"].notna() | table["note"].astype(bool)
    return Survey(table.loc[captured, shown].reset_index(drop=True), noise, frames, failed)

"""Writing one field of view as a TIFF."""

from collections.abc import Mapping

import numpy as np
import tifffile
import xarray as xr

from fmdscale.errors import InputError, StoreError
from fmdscale.io.location import Location
from fmdscale.jobs.store_writer import Outcome
from fmdscale.jobs.targets import refuse_own_source
from fmdscale.schema import is_image


def write_tiff(groups: Mapping[str, xr.Dataset], target: Location, overwrite: bool) -> Outcome:
    refuse_own_source(groups.values(), target)
    if target.exists() and not overwrite:
        raise StoreError(f"{target} exists. Choose another target, or overwrite it (--overwrite).")
    images = [
        array.squeeze() for dataset in groups.values() for array in dataset.data_vars.values() if is_image(array.dims)
    ]
    axes = {"capture": "T", "z": "Z", "channel": "C", "y": "Y", "x": "X"}
    if len(images) > 1 or set(images[0].dims) - set(axes):
        raise InputError(f"{target} can hold one field of view. Select one, or write a .zarr.")
    array = images[0].transpose(*axes, missing_dims="ignore")
    temporary = target.temporary()
    tifffile.imwrite(
        temporary,
        np.asarray(array),
        imagej=True,
        metadata={"axes": "".join(axes[str(dim)] for dim in array.dims)},
    )
    temporary.replace(target.url)
    return Outcome(written=1)

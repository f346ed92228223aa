"""``xarray.open_dataset(source, engine="fmdscale")``.

xarray imports this module whenever it looks for a backend, so it imports the rest of the package only when it is used.
"""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing


class _Frames(BackendArray):
    """Reads the parts of an opened variable that xarray asks for."""

    def __init__(self, variable: xr.Variable) -> None:
        self.variable, self.shape, self.dtype = variable, variable.shape, variable.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Any:
        # With `chunks=` this runs inside a task, which must not wait for the scheduler that runs it.
        return np.asarray(self.variable[key].compute(scheduler="synchronous"))


def _on_request(variable: xr.Variable) -> xr.Variable:
    if variable.chunks is None:
        return variable
    encoding = variable.encoding | {"preferred_chunks": dict(variable.chunksizes)}
    return xr.Variable(variable.dims, indexing.LazilyIndexedArray(_Frames(variable)), variable.attrs, encoding)


class Backend(BackendEntrypoint):
    """The xarray backend ``engine="fmdscale"``. It takes the options of `fmdscale.open_archive`."""

    description = "Open fmdscale's archives and results, and microscopy files, with checksums checked"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        masked: bool = True,
        mask_and_scale: bool = True,  # xarray's name for the same
        pattern: str | None = None,
        axes: str | None = None,
        dataset: str | None = None,
    ) -> xr.Dataset:
        from fmdscale.io.opening import open_archive

        masked = masked and mask_and_scale
        opened = open_archive(filename_or_obj, group=group, masked=masked, pattern=pattern, axes=axes, dataset=dataset)
        opened = opened.drop_vars(drop_variables or (), errors="ignore")
        return opened.assign({name: _on_request(array.variable) for name, array in opened.data_vars.items()})

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        """True for an archive or a result on a disk, which plain zarr would open without masks or checks."""
        is_path = isinstance(filename_or_obj, str | os.PathLike)
        return is_path and os.path.isfile(os.path.join(filename_or_obj, ".fmdscale", "job.json"))

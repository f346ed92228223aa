"""Reading an array a second time, through tasks of its own.

A pass over many blocks that shared its reads with a later pass would keep them all in memory.
"""

from collections.abc import Iterable

import xarray as xr

from fmdscale.cluster.dask_internals import cloned


def read_again(variable: xr.Variable, across: Iterable[str]) -> xr.Variable:
    """The variable with reads of its own, for a pass across these dimensions. Within one block, the read is shared."""
    if all(len(variable.chunksizes.get(dim, ())) < 2 for dim in across):
        return variable
    return xr.Variable(variable.dims, cloned(variable.data))

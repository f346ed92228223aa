"""Reading a lazy array again for a second pass over it, in place of keeping it in memory.

If two passes, such as calibration and denoising, shared their read tasks, dask would hold every block of a stack until
the second pass had used it.
"""

from collections.abc import Iterable

import xarray as xr

from fmdscale.cluster.dask_internals import cloned
from fmdscale.errors import InputError
from fmdscale.grids import is_sparse
from fmdscale.lineage import lineage_of

_MOST_SPARSE_BLOCKS = 2**22


def read_again(variable: xr.Variable, across: Iterable[str]) -> xr.Variable:
    """A copy of the variable with its own read tasks, for a pass along ``across``. One block is not read twice."""
    if all(len(variable.chunksizes.get(dim, ())) < 2 for dim in across):
        return variable
    lineage, blocks = lineage_of(variable), variable.data.npartitions
    if blocks > _MOST_SPARSE_BLOCKS and is_sparse(lineage.ids):  # dask would list a task for every cell
        raise InputError(
            f"These {len(lineage.cells):,} long stacks lie on a nearly empty grid of labels with room for {blocks:,} "
            "blocks, and the limit for measuring or averaging them is 2^22. Take a part at a time, as with "
            "--select sample=NAME,modality=NAME: the runs add up in one target."
        )
    return xr.Variable(variable.dims, cloned(variable.data))

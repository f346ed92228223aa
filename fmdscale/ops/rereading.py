"""Reading an array a second time, through tasks of its own.

A pass over many blocks that shared its reads with a later pass would keep them all in memory.
"""

from collections.abc import Iterable
from typing import Any

import dask.array as da
import xarray as xr
from dask.base import clone_key
from dask.blockwise import Blockwise
from dask.graph_manipulation import clone
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import GraphNode

_SEED = "fmdscale"
_MARKS = ("fmdscale_gpu", "fmdscale_pooled")


class _Renamable(MaterializedLayer):
    """Dask's own `clone` renames a `Task`'s key but not its dependencies, so slices and rechunks break."""

    def clone(self, keys: Any, seed: Any, bind_to: Any = None) -> Any:
        tasks = dict(super().clone(keys, seed)[0])
        for key, task in tasks.items():
            if isinstance(task, GraphNode):
                tasks[key] = task.substitute(
                    {old: clone_key(old, seed) for old in task.dependencies if old in keys}, key
                )
        return MaterializedLayer(tasks), False


def read_again(variable: xr.Variable, across: Iterable[str]) -> xr.Variable:
    """For a pass across these dimensions. Where that stays in one block, it may as well share the read."""
    if all(len(variable.chunksizes.get(dim, ())) < 2 for dim in across):
        return variable
    array = variable.data
    layers = {
        name: layer if isinstance(layer, Blockwise) else _Renamable(layer) for name, layer in array.dask.layers.items()
    }
    renamable = da.Array(HighLevelGraph(layers, array.dask.dependencies), array.name, array.chunks, meta=array)
    again = clone(renamable, seed=_SEED)
    for name, layer in array.dask.layers.items():
        if (copy := again.dask.layers.get(clone_key(name, _SEED))) is not None:
            vars(copy).update({mark: True for mark in _MARKS if hasattr(layer, mark)})
    return xr.Variable(variable.dims, again)

"""Every use of dask's private or unstable interfaces: graph layers, task keys, callbacks and worker state.

When a release of dask breaks the package, this is the file to mend.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, get_args

import dask.core
import dask.threaded
import numpy as np
from dask.base import clone_key, get_scheduler
from dask.blockwise import Blockwise, blockwise
from dask.delayed import Delayed
from dask.graph_manipulation import clone
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, GraphNode
from dask.tokenize import normalize_token

Graph = HighLevelGraph
Mark = Literal["lineage", "gpu", "pooled", "constant", "frame_by_frame", "input"]

_CLONE_SEED = "fmdscale"
_REARRANGING = ("getitem-", "transpose-", "rechunk-merge-")  # how the names of those operations' layers begin


# Layers and their marks


def graph_of(arrays: Sequence[Any]) -> Graph:
    """The one graph that holds the tasks of all these dask arrays."""
    return HighLevelGraph.merge(*(array.dask for array in arrays)) if arrays else HighLevelGraph({}, {})


def layers_of(collection: Any) -> list[Any]:
    """The layers of a dask array or an xarray object, or none if it is not lazy."""
    return list(getattr(collection.__dask_graph__(), "layers", {}).values())


def layer_name(key: Any) -> Any:
    """The name of the array that a block's key belongs to, or None for any other key."""
    return key[0] if isinstance(key, tuple) and key else None


def set_mark(array: Any, mark: Mark, value: Any = True) -> None:
    """Record a fact on the layer that makes a dask array. Arrays derived from it have layers of their own.

    Dask's annotations cannot serve, since optimising a graph drops them.
    """
    setattr(array.dask.layers[array.name], f"fmdscale_{mark}", value)


def get_mark(array: Any, mark: Mark) -> Any:
    """What `set_mark` recorded for this very array, or None."""
    return getattr(array.dask.layers.get(array.name), f"fmdscale_{mark}", None)


def marked_layers(graph: Graph, mark: Mark) -> set[str]:
    """The names of the arrays in a graph that carry the mark."""
    return {name for name, layer in graph.layers.items() if hasattr(layer, f"fmdscale_{mark}")}


# Making arrays


LoaderOf = Callable[[tuple[slice, ...]], Callable[[], Any]]


class _LazyChunk:
    """A dask chunk that is read only when it is indexed.

    Dask merges the slices that follow such a read into its index, so one frame of a block costs only that frame.
    """

    def __init__(self, load: Callable[[], Any], loader_of: LoaderOf | None, slices: tuple[slice, ...]) -> None:
        self.load, self.loader_of, self.slices = load, loader_of, slices

    def __reduce__(self) -> tuple[Any, ...]:
        """``loader_of`` knows every block, and is too large to send. So on another machine the whole block is read."""
        return _LazyChunk, (self.load, None, self.slices)

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        if all(isinstance(part, slice) and part == slice(None) for part in key):
            return self.load()
        is_plain = len(key) == len(self.slices) and all(isinstance(part, slice | Integral) for part in key)
        if self.loader_of is None or not is_plain:
            return np.array(self.load()[key])  # a view would hold the whole block
        slices, rest = list(self.slices), list(key)
        for axis, whole in enumerate(self.slices[:-2]):  # frames are read whole
            picked = range(whole.start, whole.stop)[key[axis]]
            if isinstance(picked, int):
                slices[axis], rest[axis] = slice(picked, picked + 1), 0
            elif picked:
                slices[axis], rest[axis] = slice(min(picked), max(picked) + 1), slice(None, None, picked.step)
        frames = self.loader_of(tuple(slices))()
        return part if 2 * (part := frames[tuple(rest)]).size > frames.size else np.array(part)


class _ChunkLoaders(ArraySliceDep):
    """Makes the `_LazyChunk` at any index when dask asks for that task."""

    def __init__(self, name: str, chunks: Any, loader_of: LoaderOf, reads_parts: bool) -> None:
        super().__init__(chunks)
        self.name, self.loader_of, self.reads_parts = name, loader_of, reads_parts

    def __getitem__(self, index: tuple[int, ...]) -> _LazyChunk:
        slices = super().__getitem__(index)
        return _LazyChunk(self.loader_of(slices), self.loader_of if self.reads_parts else None, slices)


# Dask's own rule for an ArraySliceDep outranks `__dask_tokenize__` and sees only the chunks. Under it, two arrays of
# one shape that are fused into one task would both be read from the first.
normalize_token.register(_ChunkLoaders, lambda loaders: loaders.name)


def on_demand_array(
    name: str, chunks: Any, dtype: np.dtype[Any], loader_of: LoaderOf, reads_parts: bool = False
) -> Any:
    """A dask array whose graph costs nothing to build, however many blocks it has.

    Args:
        name: It must identify the array's content.
        loader_of: Given a block's slices, returns the function that reads it. It is called only for needed blocks.
        reads_parts: Whether ``loader_of`` also takes any part of a block that has whole frames.
    """
    import dask.array as da

    axes = tuple(range(len(chunks)))
    blocks, whole = _ChunkLoaders(name, chunks, loader_of, reads_parts), ()  # dask would parse a longer index per block
    layer = blockwise(da.core.getter, name, axes, blocks, axes, whole, None, numblocks={})
    return da.Array(HighLevelGraph.from_collections(name, layer), name, chunks, meta=np.empty((0,) * len(axes), dtype))


def constant_array(values: np.ndarray[Any, Any], name: str) -> Any:
    """A dask array of one block that lies in the graph. All tasks share it, also those of `cloned` arrays."""
    import dask.array as da

    graph = HighLevelGraph.from_collections(name, {(name, *[0] * values.ndim): values})
    array = da.Array(graph, name, [(size,) for size in values.shape], meta=values)
    set_mark(array, "constant")
    return array


class _Renamable(MaterializedLayer):
    """A layer that `clone` can copy. Dask's own renames a `Task`'s key but not its dependencies."""

    def clone(self, keys: Any, seed: Any, bind_to: Any = None) -> Any:
        tasks = dict(super().clone(keys, seed)[0])
        for key, task in tasks.items():
            if isinstance(task, GraphNode):
                tasks[key] = task.substitute(
                    {old: clone_key(old, seed) for old in task.dependencies if old in keys}, key
                )
        return MaterializedLayer(tasks), False


def cloned(array: Any) -> Any:
    """A dask array with the same values and marks that shares no task with this one, but for constants."""
    import dask.array as da

    old = array.dask.layers
    kept = marked_layers(array.dask, "constant")
    layers = {
        name: layer if isinstance(layer, Blockwise) or name in kept else _Renamable(layer)
        for name, layer in old.items()
    }
    renamable = da.Array(HighLevelGraph(layers, array.dask.dependencies), array.name, array.chunks, meta=array)
    constants = [Delayed(key, renamable.dask, layer=name) for name in kept for key in old[name]]
    again = clone(renamable, omit=constants, seed=_CLONE_SEED)
    attributes = [f"fmdscale_{mark}" for mark in get_args(Mark)]
    for name, layer in old.items():
        if (copy := again.dask.layers.get(clone_key(name, _CLONE_SEED))) is not None:
            vars(copy).update({key: getattr(layer, key) for key in attributes if hasattr(layer, key)})
    return again


# Taking tasks out of a graph, and running them


def dependencies(tasks: Iterable[Any], keys: Container[Any]) -> set[Any]:
    """Those of the keys whose results these tasks take."""
    return set(dask.core.keys_in_tasks(keys, list(tasks)))  # type: ignore[arg-type]


def constant_of(task: Any) -> np.ndarray[Any, Any] | None:
    """The array that a task holds as a literal, or None if the task computes something."""
    value = task.value if isinstance(task, DataNode) else task
    return value if isinstance(value, np.ndarray) else None


class TaskSource:
    """Takes the tasks of a few blocks out of a very large graph, in a time that follows the tasks taken.

    Dask's own ``cull`` walks whole layers, each time.
    """

    def __init__(self, graph: Graph) -> None:
        self.on_demand: dict[str, Blockwise] = {}
        self.listed: dict[Any, Any] = {}
        for layer in graph.layers.values():
            if isinstance(layer, Blockwise):
                self.on_demand[layer.output] = layer
            else:
                self.listed.update(layer.items())

    def __contains__(self, key: Any) -> bool:
        return layer_name(key) in self.on_demand or key in self.listed

    def _make(self, keys: Iterable[Any]) -> dict[Any, Any]:
        tasks, by_layer = {}, defaultdict(set)
        for key in keys:
            if layer_name(key) in self.on_demand:
                by_layer[key[0]].add(key)
            else:
                tasks[key] = self.listed[key]
        for name, some in by_layer.items():
            tasks.update(self.on_demand[name].cull(some, ())[0].items())
        return tasks

    def take(self, keys: Iterable[Any], is_given: Callable[[Any], bool]) -> tuple[dict[Any, Any], set[Any]]:
        """The tasks that these keys need, and the keys among their inputs for which ``is_given`` is true."""
        tasks: dict[Any, Any] = {}
        given: set[Any] = set()
        frontier = set(keys)
        while frontier:
            given.update(filter(is_given, frontier))
            made = self._make(frontier - given)
            tasks |= made
            frontier = {key for key in dependencies(made.values(), self) if key not in tasks}
        return tasks, given


def compute_block(graph: Graph, key: Any) -> Any:
    """One block of an array in the graph, computed on this thread."""
    return Delayed(key, graph, layer=layer_name(key)).compute(scheduler="sync")


def run_tasks(tasks: Mapping[Any, Any], key: Any, inputs: dict[Any, Any]) -> Any:
    """The result of one key, computed on this thread from the tasks and the results that are at hand."""
    return dask.core.get(tasks, [key], inputs)[0]


def run_on_local_scheduler(tasks: Mapping[Any, Any], keys: list[Any], finished: Callable[[Any, Any], None]) -> None:
    """Compute the keys on this process's threads, and call ``finished(key, result)`` as each task ends."""

    def after_task(key: Any, result: Any, *state: Any) -> None:
        finished(key, result)

    (get_scheduler() or dask.threaded.get)(tasks, keys, callbacks=[(None, None, None, after_task, None)])


# Recognising selections


class _Positions:
    """Stands in for a block. It can be indexed, transposed and joined, and records where its values would come from."""

    def __init__(self, order: Sequence[int], picks: Sequence[Any]) -> None:
        self.order, self.picks = list(order), list(picks)  # the source's axes that are left, and the positions on each
        self.shape, self.ndim = tuple(len(picks[axis]) for axis in order), len(order)

    def __getitem__(self, key: Any) -> "_Positions":
        key, picks = key if isinstance(key, tuple) else (key,), list(self.picks)
        indices = [part for part in key if not isinstance(part, slice)]
        if any(part is None or part is ... for part in key) or (len(indices) > 1 and any(map(np.ndim, indices))):
            raise TypeError("not a selection along separate axes")
        for axis, part in zip(self.order, key, strict=False):
            picks[axis] = picks[axis][part]
        return _Positions([axis for axis in self.order if np.ndim(picks[axis])], picks)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        first, rest = arguments[0], [*arguments[1:], *options.values()]
        if function is np.transpose:
            return _Positions([self.order[axis] for axis in rest[0]], self.picks)
        if function is np.take:
            return self[(*[slice(None)] * rest[1], np.asarray(rest[0]))]
        if function is not np.concatenate:
            return NotImplemented
        picks, axis = list(first[0].picks), self.order[rest[0] if rest else 0]
        picks[axis] = np.concatenate([part.picks[axis] for part in first])
        return _Positions(self.order, picks)


def rearrangement(array: Any, mark: Mark, chunks_of: Callable[[Any], Any]) -> tuple[Any, list[int], list[Any]] | None:
    """How an array derives from one that carries the mark, if only indexing, transposing and rechunking lie between.

    The tasks of one line of blocks along each axis are run on stand-ins, so nothing is read and no task is parsed.

    Args:
        chunks_of: Gives that array's chunks from the mark's value, or None to go no further.

    Returns:
        The mark's value, that array's axes in this one's order, and for each of its axes the positions that are taken.
    """
    name, between, attribute = array.name, {}, f"fmdscale_{mark}"
    while not hasattr(layer := array.dask.layers.get(name), attribute):
        if not name.startswith(_REARRANGING) or len(array.dask.dependencies.get(name, ())) != 1 or not array.size:
            return None
        between[name], (name,) = layer, array.dask.dependencies[name]
    if (chunks := chunks_of(value := getattr(layer, attribute))) is None:
        return None
    edges = [np.cumsum([0, *sizes]) for sizes in chunks]
    source = TaskSource(HighLevelGraph(between, {key: set() for key in between}))
    source.on_demand[name] = layer  # so that its keys count as dependencies

    def block(index: Sequence[int]) -> _Positions:
        tasks, given = source.take([key := (array.name, *index)], lambda key: layer_name(key) == name)
        picks = {key: [np.arange(at[i], at[i + 1]) for at, i in zip(edges, key[1:], strict=True)] for key in given}
        positions: _Positions = run_tasks(tasks, key, {key: _Positions(range(len(edges)), picks[key]) for key in given})
        return positions

    try:
        first = block(corner := [0] * array.ndim)
        picks = list(first.picks)
        for along, (axis, count) in enumerate(zip(first.order, array.numblocks, strict=True)):
            line = (block([*corner[:along], i, *corner[along + 1 :]]) for i in range(1, count))
            picks[axis] = np.concatenate([picks[axis], *(other.picks[axis] for other in line)])
    except Exception:  # a task did something else with its block
        return None
    return value, first.order, picks


# Workers


def worker_threads(worker: Any) -> int:
    """The number of threads that the worker was started with."""
    return int(worker.state.nthreads)


def worker_resources(worker: Any) -> Mapping[str, float]:
    """The resources that the worker was started with."""
    return dict(worker.state.total_resources)

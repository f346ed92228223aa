"""Taking the tasks of a few blocks out of a very large graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from dask.blockwise import Blockwise
from dask.core import keys_in_tasks
from dask.highlevelgraph import HighLevelGraph


def layer_name(key: Any) -> Any:
    return key[0] if isinstance(key, tuple) and key else None


class TaskSource:
    """Its cost follows the tasks taken. Dask's own ``cull`` walks whole layers, each time."""

    def __init__(self, graph: HighLevelGraph) -> None:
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
        """The tasks that these keys need, and the given keys at which that search stopped."""
        tasks: dict[Any, Any] = {}
        given: set[Any] = set()
        frontier = set(keys)
        while frontier:
            given.update(filter(is_given, frontier))
            made = self._make(frontier - given)
            tasks |= made
            needed = keys_in_tasks(self, list(made.values()))  # type: ignore[arg-type]
            frontier = {key for key in needed if key not in tasks}
        return tasks, given

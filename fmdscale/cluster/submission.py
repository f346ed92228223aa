"""Running a function on each of very many dask chunks, in batches of bounded size."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask.task_spec import Task, TaskRef

from fmdscale.cluster.cluster_runner import ClusterRunner
from fmdscale.cluster.dask_internals import (
    Graph,
    TaskSource,
    graph_of,
    layer_name,
    marked_layers,
    run_on_local_scheduler,
    set_mark,
)
from fmdscale.cluster.schedulers import check_versions, current_client, is_future
from fmdscale.cluster.units import Failure, TaskBatch, cut_units, run_unit

_SMALLEST_BATCH = 256


class Call(NamedTuple):
    """``function(*blocks)``, where the blocks are given by their dask keys. Its result must be small."""

    function: Callable[..., Any]
    keys: Sequence[Any] = ()
    tag: Any = None  # stays on the client, and comes back with the result


Done = Callable[[Call, Any], None]


def mark_pooled(array: Any) -> None:
    """Say that this small array depends on many stacks: each of its blocks is computed once, not in every batch."""
    set_mark(array, "pooled")


def _itself(value: Any) -> Any:
    if isinstance(value, Failure):
        raise value.error
    return value


def _run_on_threads(batch: TaskBatch) -> None:
    def finished(key: Any, result: Any) -> None:
        if key in batch.outputs:
            batch.outputs[key](result)

    graph = {unit.key: Task(unit.key, run_unit, unit, *map(TaskRef, unit.inputs)) for unit in batch.units}
    run_on_local_scheduler(graph, list(batch.outputs), finished)


class _Submission:
    """One call of `run_calls`: it takes each batch's tasks out of the graph, and runs them.

    A pooled array, such as a noise model that many stacks share, is computed once and handed to every batch.
    """

    def __init__(self, graph: Graph, client: Any) -> None:
        self.graph, self.source, self.client = graph, TaskSource(graph), client
        self.pooled = marked_layers(graph, "pooled")
        self.pooled_values: dict[Any, Any] = {}

    def _batch_size(self) -> int:
        return max(_SMALLEST_BATCH, 2 * sum(self.client.nthreads().values()) if self.client else 0)

    def _compute_pooled(self, keys: Iterable[Any]) -> None:
        if own := {key for key in keys if key not in self.pooled_values}:
            calls = ([Call(_itself, [key], key)] for key in own)
            self.run(calls, lambda call, value: self.pooled_values.update({call.tag: value}), own)

    def _plan(self, calls: Sequence[Call], done: Done, own: Collection[Any]) -> TaskBatch:
        def is_persisted(key: Any) -> bool:
            return self.client is not None and is_future(self.source.listed.get(key))

        def is_given(key: Any) -> bool:
            return (layer_name(key) in self.pooled and key not in own) or is_persisted(key)

        tasks, given = self.source.take((key for call in calls for key in call.keys), is_given)
        persisted = {key: self.source.listed[key] for key in given if is_persisted(key)}
        self._compute_pooled(pooled := given - set(persisted))
        tasks |= {key: Task(key, partial(_itself, self.pooled_values[key])) for key in pooled}
        outputs = {("fmdscale-call", i): call for i, call in enumerate(calls)}
        tasks |= {key: Task(key, call.function, *map(TaskRef, call.keys)) for key, call in outputs.items()}
        takers: dict[Any, Any] = {key: partial(done, call) for key, call in outputs.items()}
        return TaskBatch(cut_units(tasks, list(outputs), persisted), takers, persisted)

    def _batches(self, groups: Iterable[Sequence[Call]]) -> Iterator[list[Call]]:
        calls: list[Call] = []
        size = self._batch_size()
        for group in groups:
            calls += group
            if len(calls) >= size:
                yield calls
                calls, size = [], self._batch_size()  # the cluster may have grown
        if calls:
            yield calls

    def run(self, groups: Iterable[Sequence[Call]], done: Done, own: Collection[Any] = ()) -> None:
        """Run the calls. ``own`` has the keys of the pooled chunks that these very calls compute."""
        batches = (self._plan(calls, done, own) for calls in self._batches(groups))
        if self.client is None:
            for batch in batches:
                _run_on_threads(batch)
        else:
            ClusterRunner(self.client, self.graph).run(batches)


def run_calls(arrays: Sequence[Any], groups: Iterable[Sequence[Call]], done: Done) -> None:
    """Run the calls on blocks of these dask arrays, and hand each result or `Failure` to ``done``.

    A group stays in one batch, so what its calls share, such as a stack's calibration, runs once.
    """
    if (client := current_client()) is not None:
        check_versions(client)
    _Submission(graph_of(arrays), client).run(groups, done)

"""Running a call on each of very many blocks, a bounded batch at a time."""

import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from fmdscale.cluster.placement import gpu_layers, gpu_resources
from fmdscale.cluster.schedulers import check_versions, current_client
from fmdscale.cluster.units import Failure, Unit, cut_units, run_unit

_SMALLEST_BATCH = 256


class Call(NamedTuple):
    """``function(*blocks)``, where the blocks are given by their dask keys. Its result must be small."""

    function: Callable[..., Any]
    keys: Sequence[Any] = ()
    tag: Any = None  # stays on the client, and comes back with the result


def mark_pooled(array: Any) -> None:
    """Say that this small array depends on many stacks: it is computed first, not again in every batch."""
    array.dask.layers[array.name].fmdscale_pooled = True


def _with_pooled_computed(graph: HighLevelGraph) -> HighLevelGraph:
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    for name, layer in graph.layers.items():
        if getattr(layer, "fmdscale_pooled", False):
            keys = list(layer.get_output_keys())
            values = (get_scheduler() or dask.threaded.get)(dict(graph.cull(set(keys))), keys)
            layers[name] = MaterializedLayer(
                {key: DataNode(key, value) for key, value in zip(keys, values, strict=True)}
            )
            dependencies[name] = set()
    return HighLevelGraph(layers, dependencies)


def _batches(groups: Iterable[Sequence[Call]], size: int) -> Iterator[list[Call]]:
    batch: list[Call] = []
    for group in groups:
        batch += group
        if len(batch) >= size:
            yield batch
            batch = []
    if batch:
        yield batch


def _plan(graph: HighLevelGraph, calls: Sequence[Call]) -> tuple[list[Unit], dict[Any, Call]]:
    keys = {key for call in calls for key in call.keys}
    tasks: dict[Any, Any] = {}
    for layer in graph.cull(keys).layers.values() if keys else ():
        tasks.update(layer.items())
    run = uuid.uuid4().hex
    outputs = {(f"fmdscale-{run}", i): call for i, call in enumerate(calls)}
    tasks |= {key: Task(key, call.function, *map(TaskRef, call.keys)) for key, call in outputs.items()}
    return cut_units(tasks, list(outputs)), outputs


def _run_locally(units: list[Unit], outputs: dict[Any, Call], done: Callable[[Call, Any], None]) -> None:
    def finished(key: Any, result: Any, *state: Any) -> None:
        if key in outputs:
            done(outputs[key], result)

    graph = {unit.key: Task(unit.key, run_unit, unit, *map(TaskRef, unit.inputs)) for unit in units}
    (get_scheduler() or dask.threaded.get)(graph, list(outputs), callbacks=[(None, None, None, finished, None)])


def _run_pickled(unit: bytes, *inputs: Any) -> Any:
    return run_unit(pickle.loads(unit), *inputs)


def _submit(
    client: Any, units: list[Unit], outputs: dict[Any, Call], on_gpu: set[str], order: Iterator[int]
) -> dict[Any, Call]:
    import cloudpickle

    futures: dict[Any, Any] = {}
    run = uuid.uuid4().hex
    for i, unit in enumerate(units):
        needs_gpu = any(key[0] in on_gpu for key in unit.tasks)
        futures[unit.key] = client.submit(
            _run_pickled,
            cloudpickle.dumps(unit),  # opaque, or dask would take the keys inside for dependencies
            *(futures[key] for key in unit.inputs),
            key=(f"fmdscale{'' if unit.key in outputs else '-shared'}-{run}", i),
            resources=gpu_resources() if needs_gpu else None,
            priority=-next(order),
        )
    return {futures[key]: call for key, call in outputs.items()}


def _collect(futures: dict[Any, Call], done: Callable[[Call, Any], None]) -> None:
    from distributed import as_completed

    for future, result in as_completed(futures, with_results=True, raise_errors=False):
        if future.status != "finished":  # its worker died again and again, or the scheduler went away
            result = Failure(result[1] if isinstance(result, tuple) else RuntimeError("the task was cancelled"))
        done(futures.pop(future), result)


def run_calls(arrays: Sequence[Any], groups: Iterable[Sequence[Call]], done: Callable[[Call, Any], None]) -> None:
    """Run the calls on blocks of these dask arrays, and hand each result or `Failure` to ``done``.

    A group stays in one batch, so what its calls share, such as a stack's calibration, runs once.
    """
    graph = HighLevelGraph.merge(*(array.dask for array in arrays)) if arrays else HighLevelGraph({}, {})
    client = current_client()
    if client is not None:
        check_versions(client)
    on_gpu = gpu_layers(graph, client)
    threads = 0 if client is None else sum(client.nthreads().values())
    in_flight: deque[dict[Any, Call]] = deque()
    order = iter(range(2**62))
    for i, batch in enumerate(_batches(groups, max(_SMALLEST_BATCH, 2 * threads))):
        graph = graph if i else _with_pooled_computed(graph)
        if client is None:
            _run_locally(*_plan(graph, batch), done)
            continue
        in_flight.append(_submit(client, *_plan(graph, batch), on_gpu, order))
        if len(in_flight) == 2:
            _collect(in_flight.popleft(), done)
    while in_flight:
        _collect(in_flight.popleft(), done)

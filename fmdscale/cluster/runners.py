"""Running batches of units: on this process's threads, or on a cluster."""

import itertools
import pickle
import uuid
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import cloudpickle
from dask.task_spec import Task, TaskRef

from fmdscale import __version__
from fmdscale.cluster.dask_internals import layer_name, run_on_local_scheduler
from fmdscale.cluster.placement import gpu_resources
from fmdscale.cluster.schedulers import check_versions, current_worker, polls, require_scheduler, wrong_versions
from fmdscale.cluster.units import Failure, Unit, run_unit
from fmdscale.errors import ClusterError

_POLL_SECONDS = 0.01


class TaskBatch(NamedTuple):
    units: list[Unit]
    outputs: dict[Any, Callable[[Any], None]]  # who takes each result, by key
    persisted: dict[Any, Any]  # the futures of inputs that the cluster holds already


def _run_here(batch: TaskBatch) -> None:
    def finished(key: Any, result: Any) -> None:
        if key in batch.outputs:
            batch.outputs[key](result)

    graph = {unit.key: Task(unit.key, run_unit, unit, *map(TaskRef, unit.inputs)) for unit in batch.units}
    run_on_local_scheduler(graph, list(batch.outputs), finished)


def run_locally(batches: Iterable[TaskBatch]) -> None:
    for batch in batches:
        _run_here(batch)


def _run_pickled(version: str, unit: bytes, *inputs: Any) -> Any:
    if version != __version__:  # a worker that joined after the check
        raise wrong_versions(version, {current_worker().address: __version__})
    result = run_unit(pickle.loads(unit), *inputs)
    return result.portable() if isinstance(result, Failure) else result


class ClusterRunner:
    """Submits the next batch once no more than one batch of results is outstanding."""

    def __init__(self, client: Any, on_gpu: Collection[str], constant_layers: Collection[str] = ()) -> None:
        from distributed import as_completed

        self.client, self.on_gpu, self.constant_layers = client, on_gpu, constant_layers
        self.finished = as_completed(loop=client.loop, with_results=True, raise_errors=False)
        self.takers: dict[Any, Callable[[Any], None]] = {}
        self.constants: dict[Any, Any] = {}  # their futures outlive a batch, so each worker fetches them once
        self.name, self.order = uuid.uuid4().hex, itertools.count()

    def _suggested_workers(self, batch: TaskBatch) -> dict[Any, str]:
        """A few tasks that wait for one calibration would all go where that ran, and be stolen only seconds later."""
        waiting = [unit.key for unit in batch.units if unit.key in batch.outputs and unit.inputs]
        if len(waiting) < 2 or batch.persisted or self.on_gpu:
            return {}
        threads = self.client.nthreads()
        slots = [address for _, address in sorted((i, address) for address in threads for i in range(threads[address]))]
        is_few = len(waiting) <= 2 * len(slots)  # dask deals out more than that by itself
        return dict(zip(waiting, itertools.cycle(slots))) if is_few else {}

    def _submit(self, batch: TaskBatch) -> None:
        futures, suggested = dict(batch.persisted), self._suggested_workers(batch)
        for unit in batch.units:
            if unit.key in self.constants:
                futures[unit.key] = self.constants[unit.key]
                continue
            position = next(self.order)
            futures[unit.key] = self.client.submit(
                _run_pickled,
                __version__,
                cloudpickle.dumps(unit),  # opaque, or dask would take the keys inside for dependencies
                *(futures[key] for key in unit.inputs),
                key=(f"fmdscale{'' if unit.key in batch.outputs else '-shared'}-{self.name}", position),
                resources=gpu_resources() if any(layer_name(key) in self.on_gpu for key in unit.tasks) else None,
                priority=-position,
                workers=suggested.get(unit.key),
                allow_other_workers=unit.key in suggested,
            )
            if layer_name(unit.key) in self.constant_layers:
                self.constants[unit.key] = futures[unit.key]
        self.takers |= {futures[key]: taker for key, taker in batch.outputs.items()}
        self.finished.update([futures[key] for key in batch.outputs])

    def _failure(self, future: Any, result: Any) -> Failure:
        """Only a task that kills its workers is its stack's own fault."""
        from distributed import KilledWorker

        require_scheduler(self.client)
        if future.status != "error":
            raise ClusterError("The cluster dropped the job's tasks. The same command resumes.")
        if isinstance(result[1], KilledWorker):
            return Failure(
                ClusterError("it killed each worker that ran it. Give them the memory that --dry-run shows.")
            )
        check_versions(self.client)
        raise result[1] if isinstance(result[1], ClusterError) else ClusterError(f"A worker failed: {result[1]!r}")

    def _collect(self, until: int) -> None:
        while len(self.takers) > until:
            for _ in polls(self.client, _POLL_SECONDS):
                if self.finished.has_ready():
                    break
            for future, result in self.finished.next_batch(block=False):
                self.takers.pop(future)(result if future.status == "finished" else self._failure(future, result))

    def run(self, batches: Iterable[TaskBatch]) -> None:
        try:
            for batch in batches:
                self._submit(batch)
                self._collect(until=len(batch.outputs))
            self._collect(until=0)
        finally:
            self.constants.clear()
            for future in self.takers:  # a traceback would keep them, and so the job, running
                future.release()

"""Running batches of tasks on a dask cluster, without submitting more than the scheduler can hold."""

import itertools
import pickle
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from fmdscale import __version__
from fmdscale.cluster.dask_internals import Graph, layer_name, marked_layers
from fmdscale.cluster.placement import gpu_resources, require_gpu_worker
from fmdscale.cluster.schedulers import check_versions, current_worker, polls, require_scheduler, wrong_versions
from fmdscale.cluster.units import Failure, TaskBatch, run_unit
from fmdscale.errors import ClusterError

_POLL_SECONDS = 0.01


def _run_pickled(version: str, unit: bytes, *inputs: Any) -> Any:
    if version != __version__:  # a worker that joined after the check
        raise wrong_versions(version, {current_worker().address: __version__})
    result = run_unit(pickle.loads(unit), *inputs)
    return result.portable() if isinstance(result, Failure) else result


class ClusterRunner:
    """Submits batches to a cluster and collects their results. At most two batches are outstanding at a time."""

    def __init__(self, client: Any, graph: Graph) -> None:
        from distributed import as_completed

        self.client = client
        self.on_gpu, self.constant_layers = marked_layers(graph, "gpu"), marked_layers(graph, "constant")
        if self.on_gpu:
            require_gpu_worker(client)
        self.finished = as_completed(loop=client.loop, with_results=True, raise_errors=False)
        self.takers: dict[Any, Callable[[Any], None]] = {}
        self.constants: dict[Any, Any] = {}  # their futures outlive a batch, so each worker fetches them once
        self.name, self.order = uuid.uuid4().hex, itertools.count()

    def _suggested_workers(self, batch: TaskBatch) -> dict[Any, str]:
        """Deal a small batch's tasks out over the workers.

        Dask would send all that wait for one calibration to the worker that ran it, and move them only seconds later.
        """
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
        """A `Failure` for a task that killed its workers. Any other error is the cluster's, and is raised."""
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

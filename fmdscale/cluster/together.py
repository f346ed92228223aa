"""Running tasks that need each other, such as the ranks of a training run, each on a worker of its own."""

import pickle
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import cloudpickle

from fmdscale.cluster.placement import GPU, require_gpu_worker
from fmdscale.cluster.schedulers import check_versions, polls, require_scheduler
from fmdscale.errors import ClusterError, FmdscaleError

SubmitOptions = dict[str, Any]  # arguments for ``Client.submit``

_POLL_SECONDS = 0.25
_CAUSE_SECONDS = 3  # a task sees its partner's connection break a moment before the scheduler knows why


def choose_workers(client: Any, count: int, on_gpu: bool) -> list[SubmitOptions]:
    """Where each of ``count`` tasks is to be submitted. A lone one goes to any worker that is free."""
    check_versions(client)
    if on_gpu:
        require_gpu_worker(client)
    resources = {"resources": {GPU: 1}} if on_gpu else {}
    if count == 1:
        return [resources]
    workers = client.scheduler_info(n_workers=-1)["workers"]
    fit = sorted(address for address, worker in workers.items() if worker["resources"].get(GPU) or not on_gpu)
    if len(fit) < count:
        raise ClusterError(f"{count} workers were asked for, but the cluster has {len(fit)}{' with a GPU' * on_gpu}.")
    return [resources | {"workers": [address]} for address in fit[:count]]


def _require_workers(client: Any, addresses: Collection[str]) -> None:
    """Raise if one of these workers has gone, since a task that is pinned to it would wait for ever."""
    if lost := sorted({*addresses} - {*client.nthreads()}):
        raise ClusterError(
            f"The worker {lost[0]} has died or been cut off, and the run needs all {len(addresses)}. "
            "Start another: the same command resumes."
        )


def _raise_cause(client: Any, futures: Sequence[Any], addresses: Collection[str]) -> None:
    """Raise the error that came first. Once one task has failed, the others fail because they miss it."""
    from distributed import KilledWorker

    deadline = time.monotonic() + _CAUSE_SECONDS
    while True:
        require_scheduler(client)
        errors = [future.exception() for future in futures if future.status == "error"]
        if expected := [error for error in errors if isinstance(error, FmdscaleError)]:
            raise expected[0]
        _require_workers(client, addresses)
        if any(isinstance(error, KilledWorker) for error in errors):
            raise ClusterError("The run killed each worker that took it. Give the workers more memory.")
        if not errors:
            raise ClusterError("The cluster dropped the run's tasks. The same command resumes.")
        if all(future.done() for future in futures) or time.monotonic() > deadline:
            raise errors[0]
        time.sleep(_POLL_SECONDS)


def _run_pickled(task: bytes, number: int) -> None:
    pickle.loads(task)(number)


def run_together(
    client: Any, name: str, task: Callable[[int], None], places: Sequence[SubmitOptions], meanwhile: Callable[[], None]
) -> None:
    """Run ``task(0)``, ``task(1)`` ... at these places, and call ``meanwhile`` a few times a second.

    Raises `ClusterError` if the scheduler or a chosen worker goes away.
    """
    addresses = [address for place in places for address in place.get("workers", ())]
    opaque = cloudpickle.dumps(task)  # or the scheduler would unpickle it, and need torch too
    futures = [client.submit(_run_pickled, opaque, i, key=f"{name}-{i}", **place) for i, place in enumerate(places)]
    try:
        for _ in polls(client, _POLL_SECONDS):
            statuses = {future.status for future in futures}
            meanwhile()
            if statuses == {"finished"}:
                return
            if statuses & {"error", "cancelled"}:
                _raise_cause(client, futures, addresses)
            _require_workers(client, addresses)
    except OSError:
        require_scheduler(client)  # it went away in the middle of a request
        raise
    finally:
        for future in futures:  # a traceback would keep them, and so the run, going
            future.release()

"""Putting work on workers that have the ``GPU`` resource, and only there.

Dask drops resource annotations when it optimises a graph, so they are not used. `run_calls` gives
the resource at submission. Under a plain ``.compute()``, a task that lands elsewhere forwards itself.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from fmdscale.cluster.dask_internals import set_mark, worker_resources
from fmdscale.cluster.schedulers import current_worker, worker_timeout
from fmdscale.errors import ClusterError

Result = TypeVar("Result")

GPU = "GPU"


def gpu_resources() -> dict[str, float]:
    """What one task asks of a GPU: a quarter, so that other tasks read and write while one uses the device."""
    return {GPU: 0.25}


def has_gpu_worker(client: Any) -> bool:
    """Whether any worker of the cluster has the GPU resource."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return any(worker["resources"].get(GPU) for worker in workers)


def may_use_gpu() -> bool:
    """Whether this process may use its machine's GPUs. A worker may only if it has the GPU resource."""
    worker = current_worker()
    return worker is None or bool(worker_resources(worker).get(GPU))


def require_gpu_worker(client: Any) -> None:
    """Wait a little for a worker with a GPU, and raise if none comes. Its tasks would otherwise wait for ever."""
    deadline = time.monotonic() + worker_timeout()
    while not has_gpu_worker(client):
        if time.monotonic() > deadline:
            raise ClusterError(
                f"No worker has the {GPU} resource. Start one with `dask worker --resources {GPU}=1`, use "
                "device='cpu', or raise DASK_FMDSCALE__WORKER_TIMEOUT (seconds) for a cluster that is still growing."
            )
        time.sleep(0.2)


def mark_for_gpu(array: Any) -> None:
    """Have `run_calls` send this dask array's tasks to GPU workers."""
    set_mark(array, "gpu")


def on_gpu_worker(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call the function here, or on a GPU worker if this is a worker without one."""
    if may_use_gpu():
        return function(*arguments)
    from distributed import worker_client

    with worker_client(separate_thread=False) as client:
        require_gpu_worker(client)
        result: Result = client.submit(function, *arguments, resources=gpu_resources(), pure=False).result()
        return result

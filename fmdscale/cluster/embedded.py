"""A cluster on this machine, with one worker for each GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fmdscale.cluster.placement import GPU
from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import ClusterError
from fmdscale.runtime.gpus import visible_gpus


@contextmanager
def gpu_cluster(gpus: Sequence[str | int] | None = None) -> Iterator[Any]:
    """Start a cluster on loopback with a worker for each GPU, and give its client. The workers share the cores.

    Inside the block, `save` and `train` run on those workers, which share the CPU cores evenly. The cluster listens on
    loopback only.

    Args:
        gpus: The GPUs to use, as values of ``CUDA_VISIBLE_DEVICES``. By default, every GPU that this process sees.

    Yields:
        The cluster's `distributed.Client`.

    Example:
        >>> import fmdscale as fs
        >>> with fs.gpu_cluster(gpus=[0]) as client:  # call fs.save(fs.denoise(...), ...) in here
        ...     print(len(client.nthreads()), "worker")
        1 worker
    """
    from distributed import Client, Nanny, Scheduler, SpecCluster

    if not (names := visible_gpus() if gpus is None else gpus):
        raise ClusterError("PyTorch finds no GPU here.")
    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = loopback | {"nthreads": max(own_cores() // len(names), 1), "resources": {GPU: 1}, "memory_limit": 0}
    workers = {
        f"gpu-{gpu}": {"cls": Nanny, "options": options | {"env": {"CUDA_VISIBLE_DEVICES": str(gpu)}}} for gpu in names
    }
    with (
        SpecCluster(workers, {"cls": Scheduler, "options": loopback | {"port": 0}}, silence_logs=40) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(len(workers))
        yield client

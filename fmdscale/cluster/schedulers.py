"""Finding and joining the scheduler. ``distributed`` is imported only where there is a cluster."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dask
from dask.base import get_scheduler
from dask.system import CPU_COUNT

from fmdscale import __version__
from fmdscale.cluster.dask_internals import worker_threads
from fmdscale.errors import ClusterError

_CONNECT_SECONDS = 15
_log = logging.getLogger("fmdscale")


def current_client() -> Any:
    """The client that a plain ``.compute()`` would use, or None."""
    if "distributed" not in sys.modules:
        return None
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, sys.modules["distributed"].Client) else None


def current_worker() -> Any:
    """The worker that runs this task, or None."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].get_worker()
    except ValueError:
        return None


def is_future(thing: Any) -> bool:
    """Whether it is a future of ``distributed``, as in the graph of a persisted array."""
    return "distributed" in sys.modules and isinstance(thing, sys.modules["distributed"].Future)


def own_cores() -> int:
    """The cores that this process may use: a worker's threads, or dask's ``num_workers``."""
    worker = current_worker()
    return worker_threads(worker) if worker else int(dask.config.get("num_workers", None) or CPU_COUNT)


def worker_timeout() -> float:
    """Seconds to wait for an adaptive cluster to start a worker."""
    return float(dask.config.get("fmdscale.worker-timeout", 10))


def require_scheduler(client: Any) -> None:
    """Raise if the client has lost its scheduler."""
    if client.status != "running" or client.scheduler is None:
        raise ClusterError("The scheduler went away. Start it again: the same command resumes.")


def polls(client: Any, seconds: float) -> Iterator[None]:
    """Yield at this interval, for as long as the scheduler is there.

    An adaptive or queued cluster may start its workers much later, so having none gets a warning and is no error.
    """
    since, has_warned = time.monotonic(), False
    while True:
        yield
        time.sleep(seconds)
        require_scheduler(client)
        if not has_warned and time.monotonic() - since > worker_timeout():
            since, has_warned = time.monotonic(), not client.nthreads()
            if has_warned:
                _log.warning("The cluster has no workers. Waiting for one: `dask worker %s`.", client.scheduler.address)


def wrong_versions(needed: str, found: Mapping[str, str | None]) -> ClusterError:
    """The error that names the machines whose fmdscale is not the needed version."""
    machines = [f"{name} has {version or 'none'}" for name, version in found.items()]
    listed = "; ".join(machines[:5]) + (f"; and {len(machines) - 5} more differ" if len(machines) > 5 else "")
    return ClusterError(f"The cluster needs fmdscale {needed}, but {listed}. Install it there.")


def check_versions(client: Any) -> None:
    """Raise if the scheduler or a worker lacks fmdscale, or has another version of it."""
    if client.status != "running":  # as after ``Client(address)`` failed, when any request would wait for ever
        raise ClusterError(
            "Dask's default client is not connected to a scheduler. Make a new Client, or run on this machine with "
            "`dask.config.set(scheduler='threads')`."
        )

    def installed_version() -> str | None:
        # Nested, so that it is pickled whole and runs where fmdscale is missing.
        try:
            return str(__import__("fmdscale").__version__)
        except ImportError:
            return None

    workers = client.run(installed_version, on_error="ignore")  # one that has just died does no harm
    versions = {"the scheduler": client.run_on_scheduler(installed_version), **workers}
    if wrong := {name: version for name, version in versions.items() if version != __version__}:
        raise wrong_versions(__version__, wrong)


@contextmanager
def join(scheduler: str) -> Iterator[Any]:
    """Connect to a scheduler by its address (``tcp://head:8786``) or its file, and make dask compute there."""
    from distributed import Client

    is_address = "://" in scheduler or scheduler.rpartition(":")[2].isdigit()
    try:
        if not is_address:
            os.stat(scheduler)  # distributed would wait for the file for ever
        # A default client becomes the default before it connects, and stays so if it fails to.
        where = {"address" if is_address else "scheduler_file": scheduler}
        client = Client(timeout=_CONNECT_SECONDS, set_as_default=False, **where)
    except (OSError, ValueError) as error:
        raise ClusterError(f"Cannot reach the scheduler {scheduler}: {error}. Check that it is running.") from error
    with client, client.as_current(), dask.config.set(scheduler=client.get):
        yield client

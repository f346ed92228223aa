"""Joining the ranks of a run into one process group."""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

_PATIENCE = timedelta(minutes=10)


@contextmanager
def process_group(
    rank: int, ranks: int, host: str, device: torch.device, announce: Callable[[str], None], find: Callable[[], str]
) -> Iterator[None]:
    """The first rank listens on ``host`` alone and announces its address, and the others find it."""
    if ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    listener = None
    if rank == 0:
        listener = socket.create_server((host, 0))
        announce(f"{host}:{listener.getsockname()[1]}")
    first, _, port = find().rpartition(":")
    store = distributed.TCPStore(
        first, int(port), ranks, rank == 0, _PATIENCE, master_listen_fd=listener.detach() if listener else None
    )
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE, world_size=ranks, rank=rank, store=store
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()

"""Joining the ranks of a run into one process group."""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
from torch import distributed

_PATIENCE = timedelta(minutes=10)


def choose_interface(host: str) -> None:
    """Have the ranks talk over the network interface that has this address, unless the user has named one.

    Gloo would bind to whatever the machine's name resolves to, which on many nodes is a loopback address. NCCL finds
    the fastest network by itself, but never takes loopback.
    """
    address = ipaddress.ip_address(socket.gethostbyname(host))
    wanted, libraries = ("127.0.0.1", ("GLOO", "NCCL")) if address.is_loopback else (str(address), ("GLOO",))
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in addresses):
            for library in libraries:
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)


@contextmanager
def process_group(
    rank: int, ranks: int, host: str, device: torch.device, announce: Callable[[str], None], find: Callable[[], str]
) -> Iterator[None]:
    """The first rank listens on ``host`` alone and announces its address, and the others find it."""
    choose_interface(host)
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

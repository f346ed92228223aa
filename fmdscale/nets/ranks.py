"""Connecting the workers of a distributed training run, which torch calls ranks, into one process group."""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed

_PATIENCE = timedelta(minutes=10)  # with a rank that is alive, but busy
_SILENT_SECONDS = 30  # as long as dask waits for a host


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


def _open_sockets() -> set[tuple[int, Any]]:
    """The descriptor and the far end of each of this process's TCP connections."""
    return {(entry.fd, entry.raddr) for entry in psutil.Process().net_connections("tcp") if entry.raddr}


@contextmanager
def watching_new_connections() -> Iterator[None]:
    """Have Linux break the TCP connections that are opened inside, should their far host fall silent.

    Gloo does not ask for that. A rank whose partner was cut off would then hold its worker for the whole `_PATIENCE`.
    """
    if sys.platform != "linux":
        yield
        return
    before = _open_sockets()
    yield
    for descriptor, _ in _open_sockets() - before:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:  # it may have been closed since
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENT_SECONDS // 3)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SILENT_SECONDS // 6)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_SECONDS * 1000)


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
    backend = "nccl" if device.type == "cuda" else "gloo"
    with watching_new_connections():
        distributed.init_process_group(backend, timeout=_PATIENCE, world_size=ranks, rank=rank, store=store)
    try:
        yield
    finally:
        distributed.destroy_process_group()

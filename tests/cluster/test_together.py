"""Tasks that need each other end with an error that names the cause, and never wait for a dead worker."""

import socket
import sys
import time
from types import SimpleNamespace

import pytest
from distributed import Client

import fmdscale as fs
from fmdscale.cluster.together import choose_workers, run_together
from tests.services import HOST


@pytest.fixture
def client():
    """Two workers in this process."""
    loopback = {"host": HOST, "dashboard_address": f"{HOST}:0", "scheduler_kwargs": {"dashboard": False}}
    with Client(n_workers=2, threads_per_worker=1, processes=False, protocol="tcp://", **loopback) as client:
        yield client


def test_the_first_error_is_raised_and_not_those_that_it_causes(client):
    def task(rank):
        if rank == 0:
            raise RuntimeError("Connection closed by peer")
        time.sleep(0.3)
        raise fs.InputError("The loss turned NaN.")

    with pytest.raises(fs.InputError, match="NaN"):
        run_together(client, "errors", task, choose_workers(client, 2, False), lambda: None)


def test_a_run_ends_when_all_its_workers_are_gone(client):
    places = choose_workers(client, 2, False)
    client.retire_workers(list(client.nthreads()), close_workers=True)
    with pytest.raises(fs.ClusterError, match="the run needs all 2"):
        run_together(client, "deaths", print, places, lambda: None)


def test_the_scheduler_needs_none_of_the_libraries_that_a_task_does(client, tmp_path):
    class Task:
        def __reduce__(self):  # each unpickling leaves a folder, and gives a callable
            return eval, (f"__import__('tempfile').mkdtemp(dir={str(tmp_path)!r}) and int",)

    run_together(client, "opaque", Task(), choose_workers(client, 2, False), lambda: None)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("host", "given", "expected"),
    [
        ("10.1.0.7", {}, {"GLOO_SOCKET_IFNAME": "ib0"}),
        ("10.1.0.7", {"GLOO_SOCKET_IFNAME": "eth0"}, {"GLOO_SOCKET_IFNAME": "eth0"}),
        ("127.0.1.1", {}, {"GLOO_SOCKET_IFNAME": "lo0", "NCCL_SOCKET_IFNAME": "lo0"}),
    ],
)
def test_ranks_talk_over_the_interface_that_dask_uses(monkeypatch, host, given, expected):
    pytest.importorskip("torch")
    from fmdscale.nets import ranks

    addresses = {"lo0": "127.0.0.1", "eth0": "10.0.0.7", "ib0": "10.1.0.7"}
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=at)] for name, at in addresses.items()}
    monkeypatch.setattr(ranks.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(ranks, "os", SimpleNamespace(environ=dict(given)))
    ranks.choose_interface(host)
    assert ranks.os.environ == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
def test_only_the_connections_of_the_ranks_are_broken_after_silence():
    pytest.importorskip("torch")
    from fmdscale.nets.ranks import watching_new_connections

    with socket.create_server((HOST, 0)) as server, socket.create_connection(server.getsockname()) as older:
        with watching_new_connections():
            newer = socket.create_connection(server.getsockname())
        with newer:
            assert [end.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) for end in (older, newer)] == [0, 30000]

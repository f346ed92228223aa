"""Tasks that need each other end with an error that names the cause, and never wait for a dead worker."""

import os
import signal
import socket
import sys
import time
from types import SimpleNamespace

import pytest

import fmdscale as fs
from fmdscale.cluster import schedulers
from fmdscale.cluster.together import choose_workers, run_together
from tests.services import Cluster, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    for _ in range(2 - sum(worker.poll() is None for worker in cluster.processes[1:])):
        cluster.add_worker()
    with schedulers.join(cluster.address) as client:
        wait_until(lambda: len(client.nthreads()) == 2, "two workers")
        yield client


def test_the_first_error_is_raised_and_not_those_that_it_causes(client):
    def task(rank):
        if rank == 0:
            raise RuntimeError("Connection closed by peer")
        time.sleep(0.5)
        raise fs.InputError("The loss turned NaN.")

    with pytest.raises(fs.InputError, match="NaN"):
        run_together(client, "errors", task, choose_workers(client, 2, False), lambda: None)


def test_training_ends_with_an_error_when_a_worker_dies(cluster, client, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    (_, (address, victim)), killed = sorted(client.run(os.getpid).items()), []

    def kill_once(share):
        if not killed:
            killed.append(os.kill(victim, signal.SIGKILL))

    monkeypatch.setattr("fmdscale.training.train.progress_bar", lambda: kill_once)
    archive = fs.simulate("nuclei", fovs=2, captures=4, shape=(32, 32))
    with pytest.raises(fs.ClusterError, match=f"The worker {address} has died or been cut off"):
        fs.train(archive, tmp_path, "n2n", steps=10**6, batch=2, crop=32, workers=2, device="cpu")
    assert (tmp_path / "state.pt").exists()
    wait_until(lambda: not any(client.processing().values()), "the other rank to end")


def test_a_run_ends_when_all_its_workers_die(cluster, client):
    def die(rank):
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(fs.ClusterError, match="the run needs all 2"):
        run_together(client, "deaths", die, choose_workers(client, 2, False), lambda: None)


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

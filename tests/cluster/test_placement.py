"""A cluster of one plain worker and one with the GPU resource, each its own process."""

import os
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, Nanny, Scheduler, SpecCluster

import fmdscale as fs

torch = pytest.importorskip("torch")

ARCHIVE = fs.simulate("nuclei", fovs=6, captures=4, shape=(64, 64))
DNCNN = Path(__file__).parents[1] / "fixtures/format-1/dncnn.safetensors"
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def cluster():
    resources = {"plain": {}, "gpu": {"GPU": 1}}
    workers = {
        name: {"cls": Nanny, "options": LOOPBACK | {"nthreads": 1, "resources": own}} for name, own in resources.items()
    }
    with SpecCluster(workers, {"cls": Scheduler, "options": LOOPBACK | {"port": 0}}, silence_logs=40) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def workers_that_ran_a_network(client):
    def take_loaded(dask_worker):
        from fmdscale.nets import inference

        devices = [device.type for _, device in inference._runners]
        inference._runners.clear()
        return dask_worker.name, devices

    return {name: devices for name, devices in client.run(take_loaded).values() if devices}


@pytest.mark.parametrize("through", ["save", "compute"])
def test_every_forward_pass_runs_on_the_gpu_worker(client, through, tmp_path):
    clean = fs.denoise(ARCHIVE.raw, "dncnn", weights=DNCNN)
    if through == "save":
        fs.save(clean, tmp_path / "clean.zarr")
        clean = fs.open_archive(tmp_path / "clean.zarr").denoised
    values = clean.values
    assert workers_that_ran_a_network(client) == {"gpu": ["cuda" if torch.cuda.is_available() else "cpu"]}
    np.testing.assert_allclose(
        values[0, 0, 3], fs.denoise(ARCHIVE.raw.values[0, 0, 3], "dncnn", weights=DNCNN, device="cpu"), atol=0.5
    )


def test_a_gpu_worker_whose_torch_finds_no_gpu_does_not_fall_back_on_the_cpu(client):
    with pytest.raises(fs.ClusterError, match="no such GPU"):
        fs.denoise(ARCHIVE.raw[:, :, :1], "fmdnet", device=f"cuda:{torch.cuda.device_count()}").compute()


def test_a_cluster_without_a_gpu_worker_says_so(tmp_path):
    with (
        dask.config.set({"fmdscale.worker-timeout": 0.1}),
        Client(n_workers=1, processes=False, protocol="tcp://", dashboard_address="127.0.0.1:0", host="127.0.0.1"),
    ):
        clean = fs.denoise(ARCHIVE.raw[:, :, :1], "fmdnet", device="cuda")
        for run in (clean.compute, lambda: fs.save(clean, tmp_path / "a.zarr")):
            with pytest.raises(fs.ClusterError, match="No worker has the GPU resource"):
                run()


def test_two_ranks_match_one_rank_with_the_doubled_batch(client, tmp_path):
    options = {"steps": 4, "batch": 4, "crop": 32, "learning_rate": 1e-4}
    one, two = (fs.train(ARCHIVE, tmp_path / str(n), "n2n", workers=n, device="cpu", **options) for n in (1, 2))
    other = fs.train(ARCHIVE, tmp_path / "half", "n2n", device="cpu", **options | {"batch": 2})
    np.testing.assert_allclose(two.psnr, one.psnr, atol=0.02)
    states = [
        torch.load(tmp_path / name / "state.pt")["model"]["network.dec_conv1b.weight"] for name in ("1", "2", "half")
    ]
    assert (states[1] - states[0]).norm() < 0.1 * (states[2] - states[0]).norm() and len(other) == 5


def test_training_is_a_task_on_the_gpu_worker(client, tmp_path):
    fs.train(ARCHIVE, tmp_path, steps=2, batch=2, crop=32)
    ran = client.run(
        lambda dask_worker: (
            dask_worker.name,
            any("fmdscale-train" in str(entry) for entry in list(dask_worker.state.log)[-8:]),
        )
    )
    assert dict(ran.values())["gpu"]
    with pytest.raises(fs.ClusterError, match="2 workers were asked for, but the cluster has 1 with a GPU"):
        fs.train(ARCHIVE, tmp_path, steps=2, workers=2)


def test_training_ends_with_an_error_when_a_worker_dies(client, tmp_path, monkeypatch):
    ((survivor, _), (address, victim)), killed = sorted(client.run(os.getpid).items()), []

    def kill_once(share):
        if not killed:
            killed.append(psutil.Process(victim).kill())

    monkeypatch.setattr("fmdscale.training.train.progress_bar", lambda: kill_once)
    with pytest.raises(fs.ClusterError, match=f"The worker {address} has died or been cut off"):
        fs.train(ARCHIVE, tmp_path, "n2n", steps=10**6, batch=2, crop=32, workers=2, device="cpu")
    assert (tmp_path / "state.pt").exists()
    assert client.submit(int, workers=[survivor]).result(120) == 0  # its rank has ended


def test_the_embedded_cluster_has_a_worker_for_each_gpu():
    gpus = [str(gpu) for gpu in range(torch.cuda.device_count())] or ["0", "3"]
    with fs.gpu_cluster(gpus) as client:
        seen = client.run(
            lambda dask_worker: (__import__("os").environ["CUDA_VISIBLE_DEVICES"], dask_worker.state.total_resources)
        )
    assert dict(seen.values()) == {gpu: {"GPU": 1} for gpu in gpus}
    assert all(address.startswith("tcp://127.0.0.1:") for address in seen)

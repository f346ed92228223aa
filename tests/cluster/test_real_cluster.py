"""A scheduler and workers in processes of their own."""

import contextlib
import logging
import os
import runpy
import signal
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client, default_client, get_worker

import fmdscale as fs
from fmdscale.cluster import cluster_runner, schedulers, submission
from fmdscale.cluster.submission import Call, run_calls
from tests.services import HOST, Cluster, free_ports, wait_until
from tests.store.samples import NOISE, contents, flip_bit, plain, shards, write_ragged

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    environment = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1"}
    with Cluster(tmp_path_factory.mktemp("cluster"), environment) as cluster:
        cluster.workers = []
        yield cluster


@pytest.fixture
def observer(cluster):
    """A client of the cluster, at full strength, that dask does not compute on."""
    cluster.workers = [worker for worker in cluster.workers if worker.poll() is None]
    cluster.workers += [cluster.add_worker() for _ in range(2 - len(cluster.workers))]
    with Client(cluster.address, set_as_default=False, timeout=120) as client:
        wait_until(lambda: len(client.nthreads()) == 2, "two workers")
        yield client


@pytest.fixture
def client(cluster, observer):
    with Client(cluster.address, timeout=120) as client:
        yield client


@pytest.fixture
def archive(tmp_path):
    write_ragged(tmp_path / "files")
    with dask.config.set(scheduler="threads"):
        fs.ingest(tmp_path / "files", tmp_path / "archive.zarr")
    return tmp_path / "archive.zarr"


def on_threads(result):
    return result.compute(scheduler="threads")


def test_commands_give_the_same_bits_by_address_by_file_and_on_threads(cluster, observer, archive, cli, tmp_path):
    assert cli("ingest", tmp_path / "files", tmp_path / "again.zarr", "--scheduler", cluster.file).error is None
    assert contents(tmp_path / "again.zarr" / "raw") == contents(archive / "raw")
    places = {"threads": ("--cores", 1), "address": ("--scheduler", cluster.address)}
    for name, flags in places.items():
        assert "wrote 3 blocks" in cli("denoise", archive, tmp_path / f"{name}.zarr", "--by", "sample", *flags).err
    xr.testing.assert_identical(*(plain(tmp_path / f"{name}.zarr") for name in places))
    assert cli("verify", tmp_path / "address.zarr", "--scheduler", cluster.file).error is None
    assert "kept 3" in cli("denoise", archive, tmp_path / "threads.zarr", "--by", "sample", *places["address"]).err


@pytest.mark.parametrize("method", ["fmdnet", "bm4d"])
def test_a_movie_in_shards_on_a_cluster_gives_the_bits_of_the_whole_in_memory(client, method, tmp_path, monkeypatch):
    movie = on_threads(fs.simulate("calcium", captures=40, shape=(48, 64), jitter=1.5).raw)
    monkeypatch.setattr("fmdscale.schema._BLOCK_FRAMES", 7)
    fs.save(movie, tmp_path / "raw.zarr")
    fs.save(fs.denoise(fs.open_archive(tmp_path / "raw.zarr").raw, method, neighbours=3), tmp_path / "clean.zarr")
    whole = fs.denoise(movie, method, neighbours=3)
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "clean.zarr").denoised, whole)


def test_pixels_pass_through_neither_client_nor_scheduler(client, tmp_path, monkeypatch):
    from distributed.comm import tcp

    sizes, to_frames, from_frames = [], tcp.to_frames, tcp.from_frames

    async def sent(*arguments, **options):
        sizes.extend(memoryview(frame).nbytes for frame in (await to_frames(*arguments, **options)))
        return await to_frames(*arguments, **options)

    async def received(frames, *arguments, **options):
        sizes.extend(memoryview(frame).nbytes for frame in frames)
        return await from_frames(frames, *arguments, **options)

    monkeypatch.setattr(tcp, "to_frames", sent)
    monkeypatch.setattr(tcp, "from_frames", received)
    fs.save(fs.simulate("nuclei", fovs=2, captures=8, shape=(256, 256), dtype="float32"), tmp_path / "a.zarr")
    fs.save(fs.average(fs.open_archive(tmp_path / "a.zarr").raw, 2), tmp_path / "b.zarr")
    assert 0 < sum(sizes) < 256 * 256 * 4  # less than one of 32 frames


def test_a_damaged_stack_is_named_from_a_worker(client, archive, tmp_path):
    flip_bit(shards(archive)[0], 60)
    outcome = fs.save(fs.denoise(fs.open_archive(archive).raw, noise=NOISE), tmp_path / "b.zarr", skip_failed=True)
    assert outcome.written == 2
    assert "sample=B, fov=1: shard" in outcome.failed["modality=Confocal, sample=B, fov=1"]


def test_two_blocks_that_wait_for_one_small_result_go_to_two_workers(client):
    blocks, ran_on = da.ones(2, chunks=1) * da.ones(1), []
    calls = [Call(lambda block: get_worker().address, [key]) for key in blocks.__dask_keys__()]
    run_calls([blocks], [calls], lambda call, address: ran_on.append(address))
    assert sorted(ran_on) == sorted(client.nthreads())


def test_a_persisted_array_can_be_saved(client, archive, tmp_path):
    raw = fs.open_archive(archive).raw
    fs.save(fs.average(raw.persist(), 2), tmp_path / "b.zarr")
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "b.zarr").average, on_threads(fs.average(raw, 2)))


def test_a_rewritten_store_is_not_served_from_the_clusters_memory(client, tmp_path):
    held = []
    for value in (1.0, 2.0):
        fs.save(xr.DataArray(np.full((2, 2), value), dims=("y", "x"), name="raw"), tmp_path / "a.zarr", overwrite=True)
        held.append(fs.open_archive(tmp_path / "a.zarr").raw.persist())
        assert (held[-1] == value).all()


def test_the_scheduler_holds_two_batches_at_most_and_nothing_afterwards(client, monkeypatch):
    def tasks():
        return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    monkeypatch.setattr(submission, "_SMALLEST_BATCH", 5)
    drawn, ahead = [], []
    calls = ([Call(int, tag=drawn.append(i))] for i in range(40))
    run_calls([], calls, lambda call, result: ahead.append(len(drawn) - len(ahead)))
    assert len(ahead) == 40 and max(ahead) <= 10
    wait_until(lambda: tasks() == 0, "the tasks to be forgotten")


@contextlib.contextmanager
def worker_with(client, version):
    """One worker has that version, or no fmdscale, for a while."""

    def install(version):
        import fmdscale

        sys.modules["real fmdscale"] = fmdscale
        sys.modules["fmdscale"] = version and type(sys)("fmdscale")
        if version:
            sys.modules["fmdscale"].__version__ = version

    address = min(client.nthreads())
    client.run(install, version, workers=[address])
    try:
        yield address
    finally:
        client.run(
            exec, "import sys; sys.modules['fmdscale'] = sys.modules.pop('real fmdscale')", {}, workers=[address]
        )


@pytest.mark.parametrize("version", ["0.0.1", None])
def test_a_worker_with_another_version_or_none_is_named_before_work_starts(client, archive, tmp_path, version):
    with worker_with(client, version) as address, pytest.raises(fs.ClusterError) as error:
        fs.save(fs.open_archive(archive), tmp_path / "b.zarr")
    assert f"but {address} has {version or 'none'}. Install" in str(error.value)
    assert not shards(tmp_path / "b.zarr")


def test_a_worker_that_joins_later_with_another_version_computes_nothing(client, monkeypatch):
    monkeypatch.setattr(cluster_runner, "__version__", "99")
    with pytest.raises(fs.ClusterError, match=f"needs fmdscale 99, but tcp://{HOST}"):
        run_calls([], [[Call(int)]], lambda call, result: pytest.fail("computed"))


@pytest.mark.parametrize("scheduler", ["missing.json", "nonsense://127.0.0.1:1", "refusing"])
def test_a_scheduler_that_cannot_be_reached_is_named_and_leaves_no_client(archive, cli, monkeypatch, scheduler):
    monkeypatch.setattr(schedulers, "_CONNECT_SECONDS", 0.2)
    scheduler = scheduler.replace("refusing", f"tcp://{HOST}:{free_ports(1)[0]}")
    with pytest.raises(fs.ClusterError) as failure, schedulers.join(scheduler):  # its traceback holds the client
        pass
    with pytest.raises(ValueError, match="No clients found"):
        default_client()
    assert dask.config.get("scheduler", None) is None
    assert cli("verify", archive, "--scheduler", scheduler).error.startswith(f"fmdscale: {str(failure.value)[:27]}")
    assert f"Cannot reach the scheduler {scheduler}" in str(failure.value)


def test_a_users_own_client_that_never_connected_is_named(tmp_path):
    try:
        with pytest.raises(ValueError, match="nonsense") as failure:
            Client("nonsense://127.0.0.1:1")
        with pytest.raises(fs.ClusterError, match="default client is not connected"):
            fs.save(np.ones((2, 2)), tmp_path / "a.zarr")
    finally:
        default_client().close()
        del failure


def test_the_recipe_for_an_existing_scheduler_runs(cluster, observer, archive, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", cluster.address, str(archive), str(tmp_path / "b.zarr")])
    runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "existing_scheduler.py"), run_name="__main__")
    raw = fs.open_archive(archive).raw
    expected = fs.denoise(raw, noise=fs.estimate_noise(raw, dim=["fov", "capture"]))
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "b.zarr").denoised, expected)


def deadly_blocks(marker, once):
    """Four stacks, of which the third kills its worker."""

    def read(block):
        if block.flat[0] == 2 and not (once and marker.exists()):
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    values = np.arange(4.0)[:, None, None] * np.ones((2, 2))
    blocks = da.from_array(values, (1, 2, 2)).map_blocks(read, meta=values[:0])
    return xr.DataArray(blocks, dims=("fov", "y", "x"), name="raw"), values


def test_a_killed_worker_changes_nothing(cluster, client, tmp_path):
    images, values = deadly_blocks(tmp_path / "killed", once=True)
    fs.save(images, tmp_path / "a.zarr")
    (killed,) = (worker for worker in cluster.workers if str(worker.pid) == (tmp_path / "killed").read_text())
    assert killed.wait() == -signal.SIGKILL
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr", chunks=None).raw, values)


class OnWarning(logging.Handler):
    def __init__(self, action):
        super().__init__()
        self.emit = lambda record: action()


def test_a_cluster_without_workers_says_so_and_waits_and_a_lost_scheduler_ends_the_run(tmp_path, caplog, monkeypatch):
    def kill_scheduler():
        empty.scheduler.kill()
        empty.scheduler.wait()

    images = xr.DataArray(np.ones((2, 2)), dims=("y", "x"), name="raw")
    monkeypatch.setattr(schedulers, "_CONNECT_SECONDS", 2)
    with Cluster(tmp_path) as empty, schedulers.join(empty.address), dask.config.set({"fmdscale.worker-timeout": 0}):
        monkeypatch.setattr(logging.getLogger("fmdscale"), "handlers", [OnWarning(empty.add_worker)])
        assert fs.save(images, tmp_path / "a.zarr").written == 1
        assert caplog.text.count(f"no workers. Waiting for one: `dask worker {empty.address}`") == 1

        empty.processes[-1].kill()
        monkeypatch.setattr(logging.getLogger("fmdscale"), "handlers", [OnWarning(kill_scheduler)])
        with pytest.raises(fs.ClusterError, match="same command resumes"):
            fs.save(images, tmp_path / "b.zarr", skip_failed=True)
    with pytest.raises(fs.StoreError, match="unfinished"):
        fs.open_archive(tmp_path / "b.zarr")


def test_a_stack_that_kills_every_worker_fails_by_name(cluster, client, tmp_path):
    images, _ = deadly_blocks(tmp_path / "killed", once=False)
    with pytest.raises(fs.StoreError, match="fov=2: it killed each worker"):
        fs.save(images.assign_coords(fov=range(4)).sel(fov=[2]), tmp_path / "a.zarr")
    wait_until(lambda: all(worker.poll() is not None for worker in cluster.workers), "the workers to end")

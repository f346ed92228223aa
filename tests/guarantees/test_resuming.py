"""Kill it at any time: the same command finishes only what is missing, and gives what one clean run gives."""

import contextlib
import errno
import math
import os
import sys

import numpy as np
import pytest
import xarray as xr
from distributed import LocalCluster

import fmdscale as fs
from tests.guarantees.recordings import LONG_AGO, flip_bit, frames, record
from tests.guarantees.targets import KINDS
from tests.services import HOST, refuse_conditional_writes, refuse_deletes

SEVERAL_FOVS = [kind for kind in KINDS if kind != "tiff"]
GROWING = [kind for kind in KINDS if KINDS[kind].grows]


def visible(files):
    return [name for name in files if "/." not in f"/{name}"]


def litter(files):
    return [name for name in files if name.endswith((".partial", ".block", "UNFINISHED.txt"))]


@pytest.fixture
def kills(target, request):
    """Kills a job before some of its changes to the storage in turn, and with ``--thorough`` before each one."""

    def kill(job):
        with target.place.restored(), target.place.killed_after(math.inf) as whole:
            job()
        count = whole.changes if request.config.getoption("thorough") else 2 if "://" in target.url else 3
        for changes in np.unique((np.arange(count) + 0.5) / count * whole.changes // 1):
            with target.place.restored():
                with target.place.killed_after(changes) as lifetime:
                    job()
                assert lifetime.was_killed
                yield

    return kill


@pytest.mark.s3
def test_the_command_and_python_are_one_job_which_a_second_run_keeps(target, source, movies, cli):
    assert cli(*target.command(source)).error is None
    assert target.stacks() == sorted(movies.values()) and not target.says_unfinished()
    before, outcome = target.pixel_files(), target.run(source)
    assert outcome.written == 0 < outcome.kept
    assert target.pixel_files() == before and not litter(target.place.files())


def test_a_dry_run_writes_nothing(target, source, movies, cli):
    assert "To do:" in cli(*target.command(source), "--dry-run").out
    assert not target.place.files()


@pytest.mark.s3("archive", "mirror")
def test_a_killed_run_never_looks_finished_and_the_next_finishes_it(target, source, movies, kills):
    with target.place.restored():
        target.run(source)
        clean = visible(target.place.files())
    for _ in kills(lambda: target.run(source)):
        assert target.says_unfinished() or target.stacks() == sorted(movies.values())
        target.run(source)
        assert target.stacks() == sorted(movies.values()) and not target.says_unfinished()
        assert visible(files := target.place.files()) == clean and not litter(files)


@pytest.mark.kinds(*GROWING)
def test_a_target_that_is_killed_while_it_grows_still_shows_its_old_stacks(target, source, movies, kills):
    target.run(source)
    for name in movies:
        (source / name).unlink()
    added = record(source / "added.tif", (6, 7, 8))
    for _ in kills(lambda: target.run(source)):
        assert set(target.stacks()) >= set(movies.values())
        target.run(source)
        assert target.stacks() == sorted([*movies.values(), added])


@pytest.mark.parametrize("way", ["overwrite", "replace"])
def test_a_killed_overwrite_takes_old_stacks_only_once_the_new_are_whole(target, source, movies, kills, way):
    target.run(source)
    new = {name: record(source / name, [10 + i for i in old], LONG_AGO + 9) for name, old in movies.items()}
    for _ in kills(lambda: target.run(source, **{way: True})):
        left = target.stacks()
        outcome = target.run(source, **{way: True})
        assert all(movies[name] in left or new[name] in left for name in movies) or outcome.written == 0
        assert target.stacks() == sorted(new.values()) and not litter(target.place.files())


def test_a_stack_that_fails_is_named_and_the_next_run_does_only_that(target, source, movies, cli):
    flip_bit(source / "ctrl.tif")
    assert "ctrl.tif" in cli(*target.command(source)).error
    assert target.says_unfinished()
    flip_bit(source / "ctrl.tif")
    outcome = target.run(source)
    assert outcome.kept >= len(movies) and (outcome.written == 1 or target.kind == "fmd")  # whose averages need it too
    assert target.stacks() == sorted(movies.values()) and not litter(target.place.files())


@pytest.mark.kinds(*SEVERAL_FOVS)
def test_a_stack_that_fails_can_be_skipped_and_added_later(target, source, movies, cli):
    flip_bit(source / "ctrl.tif")
    assert "lacks the stacks that failed: 1" in cli(*target.command(source), "--skip-failed").error
    assert target.stacks() == [movies["drug.tif"]] and not target.says_unfinished()
    flip_bit(source / "ctrl.tif")
    assert not target.run(source).failed
    assert target.stacks() == sorted(movies.values())


@pytest.mark.s3("ome-tiff", "ome-zarr")
def test_a_failed_overwrite_keeps_the_old_result_and_its_own_finished_blocks(target, source, movies):
    target.run(source)
    new = [record(source / name, [10 + i for i in old], LONG_AGO + 9) for name, old in movies.items()]
    flip_bit(source / "ctrl.tif")
    with pytest.raises(fs.StoreError, match=r"ctrl\.tif"):
        target.run(source, overwrite=True)
    assert movies["ctrl.tif"] in target.stacks()
    flip_bit(source / "ctrl.tif")
    outcome = target.run(source, overwrite=True)
    assert outcome.kept >= len(movies) and (outcome.written == 1 or target.kind == "fmd")
    assert target.stacks() == sorted(new)


@pytest.mark.places("disk")
def test_a_full_disk_stops_the_run_even_with_skip_failed_and_the_next_resumes(target, source, movies, cli, monkeypatch):
    def rename_until_full(old, new, rename=os.replace):
        if any(name.endswith((".block", "0000.png", "/c/0/0/0", "/0/0/0/0/0")) for name in target.place.files()):
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", rename_until_full)
        assert "No space left on device" in cli(*target.command(source), "--skip-failed").error
    assert target.says_unfinished() and not [name for name in target.place.files() if name.endswith(".partial")]
    target.run(source)
    assert target.stacks() == sorted(movies.values())


@pytest.fixture(scope="module")
def cluster():
    loopback = {"host": HOST, "dashboard_address": f"{HOST}:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, protocol="tcp://", **loopback) as cluster:
        yield cluster


@pytest.mark.places("disk")
def test_a_cluster_writes_what_threads_do(target, source, movies, cluster, cli):
    assert cli(*target.command(source), "--scheduler", cluster.scheduler_address).error is None
    assert target.stacks() == sorted(movies.values()) and target.run(source).written == 0


@pytest.mark.places("disk")
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_what_a_finished_run_wrote_survives_a_power_cut(target, source, movies):
    for step, options in ((0, {}), (10, {"overwrite": True})):
        stacks = [record(source / name, [step + i for i in old], LONG_AGO + step) for name, old in movies.items()]
        with target.place.power_cut():
            target.run(source, **options)
            finished = target.place.files()
        survived = target.place.files()
        assert [name for name in visible(finished | survived) if survived.get(name) != finished.get(name)] == []
        assert target.stacks() == sorted(stacks) and not target.says_unfinished()


@pytest.mark.places("s3")
@pytest.mark.s3("archive", "tiff", "mirror")
def test_a_server_without_conditional_writes_takes_every_target(target, source, movies):
    with target.place.answering(refuse_conditional_writes):
        target.run(source)
    assert target.stacks() == sorted(movies.values())


@pytest.mark.places("s3")
@pytest.mark.s3("archive", "tiff", "mirror")
def test_refused_deletes_never_mix_old_data_with_new(target, source, movies, tmp_path):
    target.run(source)
    new = record(tmp_path / "other/wash.tif", (8, 9))
    with target.place.answering(refuse_deletes), contextlib.suppress(fs.StoreError):
        target.run(tmp_path / "other", overwrite=True)
        assert target.stacks() == [new]
    assert target.stacks() in ([new], sorted(movies.values())) or target.says_unfinished()
    target.run(tmp_path / "other", overwrite=True)
    assert target.stacks() == [new]


@pytest.mark.kinds("archive", "result")
def test_plain_xarray_reads_a_store_that_has_grown_and_been_overwritten(target, source, movies):
    target.run(source)
    for options in ({}, {"overwrite": True}):
        movies["wash.tif"] = record(source / "wash.tif", (8 + len(options), 6), LONG_AGO + len(options))
        target.run(source, **options)
        (images,) = xr.open_zarr(target.place.local_copy() / target.name).data_vars.values()
        for fov, numbers in enumerate(movies.values()):
            np.testing.assert_array_equal(images[0, 0, fov, : len(numbers)], frames(numbers))

"""A run may fail or die at any time. The same command then gives what one clean run gives."""

import signal
import subprocess
import sys

import dask
import numpy as np
import pytest
import xarray as xr

import fmdscale as fs
from fmdscale.saving.archive.sink import ArchiveSink
from tests.store.samples import Camera, assert_holds, flip_bit, plain, shards, versions

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


def assert_unfinished(store):
    with pytest.raises(fs.StoreError, match="unfinished"):
        fs.open_archive(store)
    with pytest.raises((FileNotFoundError, ValueError)):
        xr.open_zarr(store)


def test_one_bad_stack_lets_the_rest_finish_and_the_store_says_it_is_unfinished(lab, cli):
    flip_bit(bad := shards(lab.archive)[1], 60)
    error = cli("denoise", lab.archive, lab.result).error
    assert "sample=B, fov=2" in error and "fov=1" not in error
    assert_unfinished(lab.result)
    flip_bit(bad, 60)
    assert "wrote 1 block, and kept 2" in cli("denoise", lab.archive, lab.result).err


def test_skip_failed_finishes_without_the_bad_stack_and_still_fails(lab, cli, two_frame_shards):
    flip_bit(bad := lab.files / "Confocal_B" / "raw" / "1" / "frame0004.png", 100)
    ran = cli("ingest", lab.files, lab.result, "--skip-failed")
    assert ran.error and "frame0004.png" in ran.err
    assert_holds(plain(lab.result).raw, {key: pixels for key, pixels in lab.stacks.items() if key != ("B", 1)})
    assert plain(lab.result).captures.values.tolist() == [[[0, 3], [0, 4]]]
    flip_bit(bad, 100)
    assert cli("ingest", lab.files, lab.result).error is None
    assert_holds(plain(lab.result).raw, lab.stacks)


def test_a_bad_stack_fails_its_own_pool_only(lab):
    shards(lab.archive)[0].unlink()
    raw = fs.open_archive(lab.archive).raw
    clean = fs.denoise(raw, noise=fs.estimate_noise(raw, dim=["fov", "capture"]))
    outcome = fs.save(clean, lab.result, skip_failed=True)
    assert outcome.written == 1
    assert ["fov=1: shard" in cause for cause in outcome.failed.values()] == [True, True]


def test_a_source_that_has_gone_away_stops_the_run_even_with_skip_failed(tmp_path):
    tried = []

    def unplugged(sample, fov):
        tried.append(fov)
        raise fs.StoreError("the server does not answer")

    with dask.config.set(num_workers=1), pytest.raises(fs.StoreError, match="does not answer"):
        fs.save(Camera(unplugged).images({("B", fov): 1 for fov in range(50)}), tmp_path / "a.zarr", skip_failed=True)
    assert len(tried) < 20
    assert_unfinished(tmp_path / "a.zarr")


KILLED_IN_THIRD_SHARD = """
import os, signal, sys
from fmdscale.cli import main

def replace(old, new, replace=os.replace, left=[1, 1]):
    if "/c/" in str(new) and not (left and left.pop()):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(old, new)

os.replace = replace
main(sys.argv[1:])
"""


@posix_only
def test_after_sigkill_the_same_command_finishes_only_what_is_missing(lab, cli):
    command = ["ingest", lab.files, lab.result, "--cores", "1"]
    assert subprocess.run([sys.executable, "-c", KILLED_IN_THIRD_SHARD, *command]).returncode == -signal.SIGKILL
    assert_unfinished(lab.result)
    finished = versions(shards(lab.result))
    assert list(lab.result.rglob("*.partial"))
    assert "wrote 1 block, and kept 2" in cli(*command).err
    assert versions(finished) == finished
    assert not list(lab.result.rglob("*.partial"))
    assert_holds(plain(lab.result).raw, lab.stacks)


def test_a_run_that_another_overtakes_while_planning_keeps_both_their_stacks(tmp_path, monkeypatch):
    store, claim = tmp_path / "a.zarr", ArchiveSink.claim

    def overtaken(sink):
        monkeypatch.undo()
        fs.save(Camera().images({("C", 1): 3}), store)
        return claim(sink)

    monkeypatch.setattr(ArchiveSink, "claim", overtaken)
    fs.save(Camera().images({("B", 1): 3}), store)
    np.testing.assert_array_equal(plain(store).raw.squeeze(), [Camera.pixels(sample, 1, 3) for sample in "CB"])

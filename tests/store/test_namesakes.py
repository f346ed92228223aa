"""A run never takes one stack for another of the same name, nor someone's edit for damage."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile
import zarr

import fmdscale as fs


def record(path, value):
    """Every file has one size and one time, as after unpacking a ZIP."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, np.full((2, 4, 6), value, "uint16"), imagej=True, metadata={"axes": "TYX"})
    os.utime(path, (1e9, 1e9))
    return path.parent


def values_in(target):
    raw = fs.open_archive(target).to_dataarray().values
    return np.unique(raw[np.isfinite(raw)]).tolist()


def binned(archive, **labels):
    return fs.average(fs.select(fs.open_archive(archive).raw, **labels), 2, "bin")


@pytest.fixture
def two_mice(tmp_path):
    for mouse in (1, 2):
        fs.ingest(record(tmp_path / f"mouse{mouse}/raw/cells.tif", mouse), tmp_path / "raw.zarr")
    return tmp_path / "raw.zarr"


@pytest.mark.parametrize("target", ["out.ome.zarr", "out.tif"])
def test_a_namesake_neither_replaces_a_result_nor_passes_for_it(tmp_path, two_mice, target):
    fs.save(binned(two_mice, fov=[1]), tmp_path / target)
    with pytest.raises(fs.StoreError, match="nother target"):
        fs.save(binned(two_mice, fov=[2]), tmp_path / target)
    assert values_in(tmp_path / target) == [1]
    fs.save(binned(two_mice, fov=[2]), tmp_path / target, replace=True)
    assert values_in(tmp_path / target) == [2]


def test_namesakes_get_files_of_their_own_in_a_mirror_even_in_separate_runs(tmp_path, two_mice):
    for fov in (1, 2):
        fs.save(binned(two_mice, fov=[fov]), tmp_path / "out")
    assert values_in(tmp_path / "out") == [1, 2]


def test_copies_of_namesakes_add_up(tmp_path, two_mice):
    for fovs, written in (([2], 1), ([1], 1), ([1, 2], 0)):
        assert fs.save(fs.open_archive(two_mice).sel(fov=fovs), tmp_path / "copy.zarr").written == written
    assert fs.open_archive(tmp_path / "copy.zarr").raw.mean(["capture", "y", "x"]).values.ravel().tolist() == [1, 2]


@pytest.mark.parametrize("target", ["out", "out.ome.zarr", "out.zarr"])
def test_a_result_follows_its_own_stack_but_not_that_of_an_archives_copy(tmp_path, target):
    ours, theirs, target = tmp_path / "ours.zarr", tmp_path / "theirs.zarr", tmp_path / target
    fs.ingest(record(tmp_path / "first/a.tif", 9), ours)
    shutil.copytree(ours, theirs)
    fs.ingest(record(tmp_path / "mouse1/raw/cells.tif", 1), ours)
    fs.ingest(record(tmp_path / "mouse2/raw/cells.tif", 2), theirs)
    fs.save(binned(ours), target)
    for value in (3, 4):
        os.utime(record(tmp_path / "mouse1/raw/cells.tif", value) / "cells.tif", (value, value))
        fs.ingest(tmp_path / "mouse1/raw", ours, replace=True)
    assert fs.save(binned(ours), target).written == 1
    with pytest.raises(fs.StoreError, match="--replace"):
        fs.save(binned(theirs), target)
    assert values_in(target) == [4, 9]


@pytest.mark.parametrize("target", ["out", "out.ome.zarr", "out.zarr"])
def test_a_backup_of_an_archive_does_not_replace_newer_results(tmp_path, target):
    archive, backup, target = tmp_path / "raw.zarr", tmp_path / "backup.zarr", tmp_path / target

    def record_again(value, store):
        os.utime(record(tmp_path / "in/a.tif", value) / "a.tif", (value, value))
        fs.ingest(tmp_path / "in", store, replace=True)

    record_again(1, archive)
    shutil.copytree(archive, backup)
    record_again(2, archive)
    fs.save(binned(archive), target)
    for value in (1, 3):  # as it was, and after a change of its own
        record_again(value, backup)
        with pytest.raises(fs.StoreError, match="--replace"):
            fs.save(binned(backup), target)
        assert values_in(target) == [2]
    fs.save(binned(backup), target, replace=True)
    assert values_in(target) == [3]


def test_a_collection_of_the_first_release_keeps_its_numbers(tmp_path):
    source, target = tmp_path / "in", tmp_path / "out.ome.zarr"
    for value, name in enumerate("ab", 1):
        record(source / f"{name}.tif", value)
    fs.save(fs.open_archive(source), target)
    ledger = json.loads((path := target / ".fmdscale-export/ledger.json").read_text())
    outputs = {own["subject"]: {"stamp": own["stamp"], "paths": own["paths"]} for own in ledger["outputs"].values()}
    path.write_text(json.dumps(ledger | {"outputs": outputs}))
    (source / "a.tif").unlink()
    record(source / "c.tif", 3)
    assert fs.save(fs.open_archive(source), target, replace=True).written == 1
    assert values_in(target) == [1, 2, 3]


def test_a_shard_that_someone_has_edited_stays_until_it_is_replaced(tmp_path):
    source, archive = record(tmp_path / "in/a.tif", 1), tmp_path / "raw.zarr"
    fs.ingest(source, archive)
    zarr.open_array(archive / "raw")[0, 0, 0, 0] = 7
    with pytest.raises(fs.StoreError, match=r"edited by another program.*--replace"):
        fs.ingest(source, archive)
    assert zarr.open_array(archive / "raw")[0, 0, 0, :, 0, 0].tolist() == [7, 1]
    fs.ingest(source, archive, replace=True)
    assert values_in(archive) == [1]

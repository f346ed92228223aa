"""A refusal names its true cause, and advises only what would work."""

import shutil

import numpy as np
import pytest
import tifffile

import fmdscale as fs
from tests.guarantees.recordings import LONG_AGO, flip_bit, record

pytestmark = pytest.mark.places("disk")


@pytest.mark.kinds("ome-tiff", "ome-zarr")
def test_a_target_that_cannot_grow_is_not_called_another_job(target, source):
    record(source / "ctrl.tif", (1, 2))
    target.run(source)
    record(source / "drug.tif", (3, 4))
    with pytest.raises(fs.StoreError, match="cannot grow"):
        target.run(source)


@pytest.mark.kinds("ome-tiff")
def test_a_tiff_tells_a_touched_a_damaged_a_changed_and_a_removed_source_apart(target, source, movies, cli):
    target.run(source)
    record(source / "ctrl.tif", movies["ctrl.tif"], LONG_AGO + 9)
    assert "It stays as it is if its pixels differ" in cli(*target.command(source), "--dry-run").out
    flip_bit(source / "ctrl.tif")
    with pytest.raises(fs.StoreError, match=r"ctrl\.tif cannot be read"):
        target.run(source)
    record(source / "ctrl.tif", (6, 7, 8), LONG_AGO + 9)
    with pytest.raises(fs.StoreError, match=r"source has changed.*--replace"):
        target.run(source)
    (source / "ctrl.tif").unlink()
    with pytest.raises(fs.StoreError, match=r"holds exp/ctrl\.tif, which this run does not have"):
        target.run(source)


@pytest.mark.kinds("mirror", "ome-zarr")
def test_a_file_recorded_anew_in_another_size_is_not_called_another_stack(target, source):
    record(source / "ctrl.tif", (1, 2))
    target.run(source)
    tifffile.imwrite(source / "ctrl.tif", np.ones((2, 9, 9), "uint16"), photometric="minisblack")
    with pytest.raises(fs.StoreError, match="no longer gives the pixels"):
        target.run(source)


def test_skipping_is_neither_advised_nor_done_when_nothing_would_be_left(target, source):
    record(source / "ctrl.tif", (1, 2))
    flip_bit(source / "ctrl.tif")
    for skip_failed in (False, True):
        with pytest.raises(fs.StoreError, match=r"ctrl\.tif") as refusal:
            target.run(source, skip_failed=skip_failed)
        assert "--skip-failed" not in str(refusal.value) and target.says_unfinished()


@pytest.mark.kinds("archive", "mirror")
def test_a_copy_without_its_hidden_folder_is_told_so(target, source, movies, cli):
    target.run(source)
    shutil.rmtree(next((target.place.folder / target.name).glob(".fmdscale*")))
    readers = [("info", target.url), ("verify", target.url)] if target.kind == "archive" else []
    for command in (target.command(source), *readers):
        assert "hidden" in cli(*command).error


@pytest.mark.kinds("archive", "ome-tiff", "mirror")
def test_a_file_in_place_of_the_targets_folder_is_named(target, source, movies):
    target.place.folder.rmdir()
    target.place.folder.write_text("mine")
    with pytest.raises(fs.StoreError, match=r"since \S+place is a file"):
        target.run(source)


@pytest.mark.kinds("result", "mirror")
def test_a_target_that_is_deleted_during_the_run_is_not_said_to_be_taken_over(target, source):
    def delete_target(block):
        shutil.rmtree(target.url, ignore_errors=True)
        return block

    record(source / "ctrl.tif", (1, 2))
    raw = fs.open_archive(source).raw
    with pytest.raises(fs.StoreError, match="was moved or deleted"):
        target.save(raw.copy(data=raw.data.map_blocks(delete_target, meta=raw.data._meta)))

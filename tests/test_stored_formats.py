"""What earlier versions wrote must open in every later one. Never regenerate these fixtures: add new ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr

import fmdscale as fs
from fmdscale.io.archive.shard import Shard
from fmdscale.saving.calibration_file import read_calibration

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"
EXPECTED = np.load(FORMAT_1 / "expected.npz")


@pytest.mark.parametrize(("store", "name"), [("archive.zarr", "raw"), ("result.zarr", "denoised")])
def test_stores_open_whole(store, name):
    assert fs.verify(FORMAT_1 / store) == []
    ours, plain = fs.open_archive(FORMAT_1 / store), xr.open_zarr(FORMAT_1 / store)
    np.testing.assert_array_equal(ours[name], EXPECTED[name])
    np.testing.assert_array_equal(plain[name].where(plain.capture < plain.captures), EXPECTED[name])
    assert ours.fov.values.tolist() == [1, 2] and ours.pixel_size.values.ravel().tolist() == [0.25, 0.25]


def test_a_result_keeps_its_noise_model_and_recipe():
    result = fs.open_archive(FORMAT_1 / "result.zarr").denoised
    np.testing.assert_array_equal(result.a, EXPECTED["a"])
    assert result.attrs["recipe"][-1]["method"] == "bm3d"


def test_a_calibration_opens():
    noise = read_calibration(FORMAT_1 / "camera.json", fs.open_archive(FORMAT_1 / "archive.zarr").raw)
    np.testing.assert_array_equal(noise.a, EXPECTED["a"].ravel())


def test_weights_give_the_same_pixels():
    pytest.importorskip("torch")
    frame = EXPECTED["raw"][0, 0, 0, 0]
    clean = fs.denoise(frame, "dncnn", weights=FORMAT_1 / "dncnn.safetensors", device="cpu")
    assert np.std(clean - EXPECTED["dncnn"]) < 0.05 * np.std(frame - EXPECTED["dncnn"])


def test_an_archive_grows_without_its_old_stacks_being_read(tmp_path, monkeypatch):
    archive = shutil.copytree(FORMAT_1 / "archive.zarr", tmp_path / "archive.zarr")
    old = fs.open_archive(archive, masked=False)
    added = old.raw.values[0, 0, 0, ::-1]
    tifffile.imwrite(tmp_path / "later.tif", added, imagej=True, metadata={"axes": "TYX"})
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "read_into", None)
        assert fs.ingest(tmp_path / "later.tif", archive).written == 1
    grown = fs.open_archive(archive).raw
    np.testing.assert_array_equal(grown.sel(modality=old.modality, sample=old["sample"]), EXPECTED["raw"])
    np.testing.assert_array_equal(grown.sel(modality="unknown", sample="later", fov=1), added)


def test_an_archive_with_a_sparse_grid_opens_whole(tmp_path):
    """It has 26 stacks, from ``day{i}/mouse{i}/cell{i}.tif``, on a 26 x 26 x 26 grid of labels."""
    shutil.unpack_archive(FORMAT_1.parent / "format-2/sparse.zarr.zip", archive := tmp_path / "sparse.zarr")
    assert fs.verify(archive) == []
    ours, plain = fs.open_archive(archive), xr.open_zarr(archive)
    assert plain.attrs["fmdscale"]["format"] == 2
    assert ours.captures.shape == (26, 26, 26) and np.count_nonzero(ours.captures.values) == 26
    for number in (1, 14, 26):
        labels = {"modality": f"day{number}", "sample": f"mouse{number}", "fov": number}
        for opened in (ours, plain):
            np.testing.assert_array_equal(opened.raw.sel(labels), 100 * number + np.arange(60).reshape(2, 5, 6))


def test_a_camera_file_opens():
    camera, steps = fs.open_camera(FORMAT_1.parent / "camera-1.tif"), np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(camera.offset, 100 + steps)
    np.testing.assert_array_equal(camera.variance, 4 + steps / 2)
    np.testing.assert_array_equal(camera.gain, np.where(steps == 5, np.nan, 2 + steps / 64))

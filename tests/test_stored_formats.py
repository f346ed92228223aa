"""What earlier versions wrote must open in every later one. Never regenerate these fixtures: add new ones."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import fmdscale as fs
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

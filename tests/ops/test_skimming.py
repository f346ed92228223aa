"""Calibration of long stacks, which reads only a part of them unless their gain or offset changes."""

import json

import numpy as np
import pytest
import xarray as xr

import fmdscale as fs
from fmdscale import schema
from fmdscale.io.archive import chunks
from fmdscale.kernels.estimators import skimming

SCENE = np.linspace(1, 60, 64) * np.ones((64, 1))


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(skimming, "_SPAN_PIXELS", 56 * SCENE.size)
    monkeypatch.setattr(schema, "_BLOCK_FRAMES", 64)


@pytest.fixture
def decoded(monkeypatch):
    """Has an entry for each frame that is read from an archive."""
    frames, decode = [], chunks.decode
    monkeypatch.setattr(chunks, "decode", lambda *arguments: frames.append(1) or decode(*arguments))
    return frames


def stored(gains, dim, path):
    photons = np.random.default_rng(0).poisson(SCENE, (len(gains), *SCENE.shape))
    stack = xr.DataArray((100 + gains[:, None, None] * photons).astype(np.uint16), dims=(dim, "y", "x"), name="raw")
    fs.save(stack, path)
    return stack, fs.open_archive(path).raw


@pytest.mark.parametrize("dim", ["capture", "z"])
@pytest.mark.parametrize("change", [56, 101, 167, 190])
def test_a_change_of_gain_is_found_to_the_frame_as_it_is_in_memory(dim, change, tmp_path):
    stack, lazy = stored(np.where(np.arange(200) < change, 2, 6), dim, tmp_path / "raw.zarr")
    model = fs.estimate_noise(lazy).compute()
    assert [piece["start"] for piece in json.loads(model.pieces.item())["pieces"]] == [0, change]
    xr.testing.assert_equal(model.reset_coords(drop=True), fs.estimate_noise(stack))


def test_the_command_reads_a_long_movie_less_than_twice(cli, decoded, tmp_path, monkeypatch):
    monkeypatch.setattr("fmdscale.ops.neighbours.denoise_series", lambda *arguments: arguments[-1].fill(1))
    stored(np.full(1000, 2), "capture", tmp_path / "raw.zarr")
    decoded.clear()
    assert cli("denoise", tmp_path / "raw.zarr", tmp_path / "clean.zarr").error is None
    assert 1000 < len(decoded) < 2000

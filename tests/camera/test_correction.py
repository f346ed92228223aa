"""What ``camera=`` does to frames, to results and to the graph."""

import dask
import numpy as np
import pytest
import tifffile
import xarray as xr
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale import schema
from fmdscale.cluster import cluster_runner, submission
from fmdscale.cluster.dask_internals import marked_layers
from fmdscale.cluster.units import Unit
from fmdscale.lineage import lineage_of
from tests.camera.conftest import SHAPE, cells, even, record


def error(counts, photons):
    return 10 * np.log10(np.mean((counts - 100 - 2 * photons) ** 2))


def test_offset_and_gain_follow_the_formula_and_sound_pixels_are_not_mixed():
    rng = np.random.default_rng(0)
    offset, gain = rng.normal(100, 2, SHAPE), rng.normal(2, 0.05, SHAPE)
    frames = offset + gain * rng.poisson(50, (3, *SHAPE))
    result = fs.correct_camera(frames, {"offset": offset, "gain": gain, "variance": 9})
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, (frames - offset) / gain * gain.mean() + offset.mean(), rtol=1e-6)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 99))
def test_an_offset_map_alone_is_subtracted_from_frames_of_any_size(height, width, seed):
    rng = np.random.default_rng(seed)
    offset, light = rng.uniform(95, 105, (height, width)), rng.uniform(0, 50, (height, width))
    result = fs.correct_camera(offset + light, {"offset": offset})
    np.testing.assert_allclose(result - light, np.full(light.shape, offset.mean()), atol=1 if light.size < 20 else 1e-3)


def test_a_noisy_line_is_not_taken_for_a_sign_of_transposed_maps(ideal):
    maps, photons = ideal.copy(deep=True), even(3, 4)
    maps.variance[:, 20], photons[:, 20] = 40, 2000
    assert np.isfinite(fs.correct_camera(record(maps, photons), maps)).all()


def test_a_gain_map_that_is_only_noise_is_not_printed_on_the_frames(ideal):
    raw, maps = record(ideal, (photons := even(2000, 2))), ideal.copy(deep=True)
    maps["gain"] *= np.random.default_rng(1).normal(1, 0.025, SHAPE).astype(np.float32)
    assert error(fs.correct_camera(raw, maps), photons) < error(raw, photons) + 0.1
    assert error(fs.correct_camera(record(maps, photons), maps), photons) < error(raw, photons) + 0.1


@pytest.mark.parametrize("method", ["bm3d", "bm4d", "fmdnet", "nlm"])
def test_a_camera_with_defects_scores_like_an_ideal_one(camera, ideal, method):
    photons, maps = cells(), fs.calibrate_camera(record(camera, even(0, 200), 1), record(camera, even(3000, 20), 2))
    best = error(fs.denoise(record(ideal, photons), method), photons)
    assert error(fs.denoise(record(camera, photons), method, camera=maps), photons) < best + 0.3
    assert error(fs.denoise(record(camera, photons), method), photons) > best + 5


def test_estimates_averages_and_checks_see_the_corrected_frames(camera, ideal):
    raw = record(camera, (photons := cells(16, 60)))
    noise = fs.estimate_noise(raw, camera=camera)
    assert float(noise.a) == pytest.approx(float(fs.estimate_noise(record(ideal, photons)).a), rel=0.02)
    assert error(fs.average(raw, 16, "bin", camera=camera)[0], photons[0]) < error(raw.mean(0), photons[0]) - 10
    np.testing.assert_allclose(fs.ground_truth(raw, camera=camera), fs.correct_camera(raw, camera).mean(0), rtol=1e-5)
    result = fs.denoise(raw, "bm3d", noise=noise, camera=camera)
    assert 0.6 < fs.check_denoised(raw, result, noise, camera=camera).residual_ratio.median() < 1.1


def test_dead_pixels_lines_and_patches_are_filled_and_a_spot_keeps_its_light(ideal):
    y, x = np.indices(SHAPE)
    photons = 50 + 5000 * np.exp(-((y - 20) ** 2 + (x - 20) ** 2) / (2 * 1.3**2))
    raw, maps = record(ideal, photons[None])[0], ideal.copy(deep=True)
    dead = (x == 50) | ((y == 20) & (x == 20)) | ((abs(y - 40) < 3) & (abs(x - 10) < 3)) | (x + y == 0)
    raw[dead], maps.gain.values[dead] = 100, np.nan
    np.testing.assert_allclose(fs.correct_camera(raw, maps)[dead], 100 + 2 * photons[dead], rtol=0.2)
    assert fs.correct_camera(raw, maps)[20, 20] == pytest.approx(10200, rel=0.08)


def test_light_in_one_noisy_pixel_is_not_taken_for_its_noise(ideal):
    maps, photons = ideal.copy(deep=True), even(3, 1)
    maps.variance[30, 30], photons[0, 30, 30] = 400, 2000
    assert fs.correct_camera(record(maps, photons), maps)[0, 30, 30] == pytest.approx(4100, rel=0.06)


def test_what_is_no_measurement_stays(camera):
    raw = record(camera, cells(3)).astype(np.float32)
    raw[0], raw[1, :8], raw[1, 20:30], raw[2, 40:50] = 0, np.nan, 0, 4095
    result, sound = fs.correct_camera(raw, camera), ((camera.variance < 60) & (camera.gain > 1)).values
    assert not result[0].any() and np.array_equal(np.isnan(result), np.isnan(raw))
    assert not result[1, 21:29].any() and (result[2, 41:49][sound[41:49]] == 4095).all()


def test_a_region_gives_its_origin():
    camera = fs.simulate_camera(SHAPE, hot=0.01)  # a wrong origin shows only where the region has several hot pixels
    raw = record(camera, even(2, 2))[:, 8:48, 20:]
    cropped = camera.isel(y=slice(8, 48), x=slice(20, None))
    np.testing.assert_array_equal(fs.correct_camera(raw, camera, origin=(8, 20)), fs.correct_camera(raw, cropped))
    for origin, message in ((None, "origin=\\(Y, X\\)"), ((8, 21), "overhang"), ((-1, 0), "from 0"), ((7, 20), "lack")):
        with pytest.raises(fs.InputError, match=message):
            fs.denoise(raw, camera=camera, origin=origin)
    with pytest.raises(fs.InputError, match="Give the camera too"):
        fs.denoise(raw, origin=(8, 20))


def test_maps_that_do_not_fit_the_frames_are_refused(camera):
    raw = record(camera, cells(2))
    wrong = {
        "are transposed: ": camera.rename(y="x", x="y"),
        "upside down": camera.isel(y=slice(None, None, -1)),
        "Record darks of the whole sensor": camera.isel(y=slice(32)),
        "gain is 0 or less in 4,096": camera.assign(gain=camera.gain * 0),
        "variance is negative": camera.assign(variance=-camera.variance),
        "under the camera's offset": camera.assign(offset=camera.offset + 100),
        "needs offset": camera[["gain"]],
        "one size": {"offset": camera.offset, "gain": camera.gain[1:]},
        "one array": camera.offset,
    }
    for message, maps in wrong.items():
        with pytest.raises(fs.InputError, match=message):
            fs.denoise(raw, camera=maps)
    with pytest.raises(fs.InputError, match="so the maps are transposed"):
        fs.denoise(raw[:, :, :32], camera=camera.isel(y=slice(32)))
    np.testing.assert_array_equal(fs.correct_camera(raw, camera.transpose()), fs.correct_camera(raw, camera))


@pytest.mark.parametrize("method", ["bm3d", "bm4d"])
def test_shards_change_no_bit_and_nothing_is_computed_early(camera, method, monkeypatch):
    def raw():
        return fs.simulate("organelles", captures=14, shape=SHAPE, camera=camera).raw

    options = {"camera": camera, "neighbours": 2}
    expected = fs.denoise(raw().compute(), method, **options)
    monkeypatch.setattr(schema, "_BLOCK_FRAMES", 3)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        lazy = fs.denoise(raw(), method, **options)
    np.testing.assert_array_equal(lazy, expected)
    assert len(marked_layers(lazy.data.dask, "constant")) == 1
    np.testing.assert_array_equal(fs.denoise(raw().chunk(y=20) + 0, method, **options), expected)


def test_the_maps_count_by_their_values_in_a_results_identity(camera, tmp_path):
    raw, other = fs.simulate("nuclei", captures=2, shape=SHAPE, camera=camera).raw, camera.copy(deep=True)
    other.offset[3, 3] += 1
    fs.save_camera(camera, tmp_path / "camera.tif")
    ids = [lineage_of(fs.denoise(raw, "bm3d", camera=maps)).ids for maps in (camera, tmp_path / "camera.tif", other)]
    assert ids[0].equals(ids[1]) and not ids[0].equals(ids[2])
    fs.save(fs.denoise(raw, "bm3d", camera=camera), tmp_path / "out.zarr")
    step, _ = fs.open_archive(tmp_path / "out.zarr").denoised.attrs["recipe"]
    assert step["operation"] == "correct_camera" and len(step["sha256"]) == 64
    with pytest.raises(fs.StoreError):
        fs.save(fs.denoise(raw, "bm3d", camera=other), tmp_path / "out.zarr")


def test_on_a_cluster_the_maps_are_sent_once_and_a_movie_is_read_by_range(camera, tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "_BLOCK_FRAMES", 4)
    monkeypatch.setattr(submission, "_SMALLEST_BATCH", 2)
    fs.save(fs.simulate("organelles", fovs=2, captures=16, shape=SHAPE, camera=camera).raw, tmp_path / "raw.zarr")
    fs.save(fs.simulate("flat", photons=0, captures=40, shape=SHAPE, camera=camera).raw, tmp_path / "darks.zarr")
    result = fs.denoise(
        fs.open_archive(tmp_path / "raw.zarr").raw, "bm4d", noise=(2, -191), neighbours=1, camera=camera
    )
    sent, dumps = [], cluster_runner.cloudpickle.dumps
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **loopback) as cluster, Client(cluster):
        maps = fs.calibrate_camera(tmp_path / "darks.zarr")
        monkeypatch.setattr(
            cluster_runner.cloudpickle, "dumps", lambda unit, **kw: sent.append(unit) or dumps(unit, **kw)
        )
        fs.save(result, tmp_path / "out.zarr")
    units = [unit for unit in sent if isinstance(unit, Unit)]
    names = [{key[0].partition("-")[0] for key in unit.tasks} for unit in units]
    assert sum("camera" in own for own in names) == 1
    assert all({"read", "correct_camera"} <= own for own in names if "denoise" in own) and len(names) > 4
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "out.zarr").denoised, result)
    xr.testing.assert_identical(maps, fs.calibrate_camera(tmp_path / "darks.zarr"))


def test_the_noisiest_pixels_of_a_real_camera_stop_flickering(data):
    folder = data / "cameras/storm"
    raw, variance = tifffile.imread(folder / "molecules.tif"), tifffile.imread(folder / "variance.tif")
    noisiest = variance >= np.sort(variance, axis=None)[-200]
    flicker = fs.denoise(raw, "bm3d", camera=folder).std(axis=0)
    assert np.median(flicker[noisiest]) < 1.5 * np.median(flicker[~noisiest])
    with pytest.raises(fs.InputError, match="are transposed"):
        fs.correct_camera(raw.transpose(0, 2, 1), folder)

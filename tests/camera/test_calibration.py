"""Maps from dark frames, flat fields and ordinary images, against the maps that made those frames."""

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fmdscale as fs
from fmdscale import schema
from fmdscale.kernels.camera.moments import Moments
from fmdscale.kernels.camera.shrinkage import shrink
from tests.camera.conftest import SHAPE, cells, even, record


def rms(values):
    return np.sqrt(np.mean(np.square(np.asarray(values))))


@given(st.integers(0, 99), st.lists(st.integers(1, 19), max_size=3, unique=True))
def test_moments_are_numpys_however_the_frames_are_grouped(seed, cuts):
    frames = np.random.default_rng(seed).integers(90, 110, (20, 5, 6)).astype(np.float32)
    frames[3, 1, 1] = np.nan
    clean = frames.copy()
    frames[[2, 11], 4, 4], clean[[2, 11], 4, 4] = 5000, np.nan
    total = Moments((5, 6))
    for position, run in enumerate(np.split(frames, sorted(cuts))):
        (part := Moments((5, 6))).add(position, run)
        total.merge(part)
    expected = np.isfinite(clean).sum(0), np.nanmean(clean, 0), np.nanvar(clean, 0, ddof=1)
    np.testing.assert_allclose(total.statistics(30.0), expected, rtol=1e-5)


def test_shrinking_flattens_noise_keeps_outliers_and_is_a_wiener_filter_between():
    rng = np.random.default_rng(0)
    noise, signal = rng.normal(0, 3, (2, 20000))
    assert rms(shrink(noise, 9.0)) < 0.2
    assert shrink(np.append(noise, 60), 9.0)[-1] > 57
    assert rms(shrink(signal + noise, 9.0) - signal) == pytest.approx(3 / np.sqrt(2), rel=0.02)


def test_darks_and_flats_give_the_true_maps_despite_cosmic_rays_and_an_uneven_lamp(camera):
    darks = record(camera, even(0, 200))
    rng = np.random.default_rng(1)
    darks[rng.random(darks.shape) < 5e-4] += 3000
    lamp = 1 - 0.3 * np.sum((np.indices(SHAPE) / 64 - 0.4) ** 2, axis=0)
    found = fs.calibrate_camera(darks, [record(camera, even(level, 15) * lamp, level) for level in (500, 4000)])
    sound = (camera.variance < 20) & (camera.gain > 1)
    assert rms((found.offset - camera.offset).values[sound]) < 3 / np.sqrt(200)
    assert abs(found.variance / camera.variance - 1).max() < 0.5
    assert float(found.gain.median()) == pytest.approx(2, rel=0.03)
    assert rms((found.gain / found.gain.median() - camera.gain / 2).values[sound]) < 0.005  # the pixels differ by 0.011
    np.testing.assert_array_equal(found.hot, camera.offset > 120)
    np.testing.assert_array_equal(found.dead, camera.gain < 1)
    np.testing.assert_array_equal(found.hot | found.noisy, camera.variance > 60)


def test_a_sound_camera_gets_flat_maps_from_few_frames(ideal):
    found = fs.calibrate_camera(record(ideal, even(0, 50)), record(ideal, even(100, 6)))
    assert found.offset.std() < 0.05 and found.variance.std() < 0.2 and found.gain.std() < 0.004
    assert float(found.variance.mean()) == pytest.approx(9 + 1 / 12, rel=0.02)
    assert not (found.hot | found.noisy | found.dead).any()


def test_a_stuck_pixel_is_dead_and_one_that_jumps_is_noisy(ideal):
    darks = record(ideal, even(0, 200))
    darks[:, 5, 6] = 65535
    darks[::10, 7, 8] += 60
    found = fs.calibrate_camera(darks)
    assert np.argwhere(found.dead.values).tolist() == [[5, 6]] and np.argwhere(found.noisy.values).tolist() == [[7, 8]]


def test_the_layout_of_the_darks_changes_nothing(camera, tmp_path, monkeypatch):
    darks = record(camera, even(0, 40))
    expected = fs.calibrate_camera(darks)
    monkeypatch.setattr(schema, "_BLOCK_FRAMES", 3)
    fs.save(xr.DataArray(darks, dims=("capture", "y", "x"), name="raw"), tmp_path / "darks.zarr")
    with dask.config.set(num_workers=3):
        xr.testing.assert_identical(fs.calibrate_camera(tmp_path / "darks.zarr"), expected)
    xr.testing.assert_identical(fs.calibrate_camera(list(darks)), expected)
    xr.testing.assert_identical(fs.calibrate_camera(darks.transpose(1, 2, 0), axes="YXZ"), expected)
    xr.testing.assert_identical(fs.calibrate_camera(dask.array.from_array(darks, (7, 20, 64))), expected)


@pytest.mark.parametrize(
    ("darks", "flats", "message"),
    [
        (even(0, 5), None, "5 dark frames cannot"),
        (cells(30), None, "are lit: they show a scene"),
        (even(0, 30) + 40 * (np.indices(SHAPE) % 32 < 5).all(axis=0), None, "are lit: they show spots"),
        (even(60, 200), None, "are lit: their noise"),
        (even(3000, 30), None, "are lit: their noise"),
        (even(200, 100) * (np.arange(100) < 2)[:, None, None], None, "are lit: their brightness changes"),
        (even(1, 30) * np.arange(30)[:, None, None], None, "are lit: their brightness changes"),
        (even(0, 20), even(0, 4), "counts brighter than the dark"),
        (even(0, 20), even(500, 1), "at least 2 flat frames"),
        (even(0, 20), cells(4, 2000), "show structure"),
    ],
)
def test_frames_that_cannot_calibrate_are_refused(camera, darks, flats, message):
    with pytest.raises(fs.InputError, match=f"{message}.*Record"):
        fs.calibrate_camera(record(camera, darks), None if flats is None else record(camera, flats))


def test_flats_that_are_saturated_copied_or_of_another_size_are_refused(camera):
    darks, flats = record(camera, even(0, 20)), record(camera, even(2000, 4))
    for wrong, message in ((flats.clip(0, 4095), "saturated"), (flats[[0] * 4], "gain of -"), (flats[:, 1:], "63x64")):
        with pytest.raises(fs.InputError, match=message):
            fs.calibrate_camera(darks, wrong)
    with pytest.raises(fs.InputError, match="copies of one"):
        fs.calibrate_camera(darks[[0] * 20])


def test_darks_that_are_clipped_or_of_two_cameras_are_refused_and_an_emccds_are_not(camera):
    darks = record(camera, even(0, 30))
    with pytest.raises(fs.InputError, match="Raise the camera's offset"):
        fs.calibrate_camera((darks - np.median(darks)).clip(0))
    with pytest.raises(fs.InputError, match="several channels"):
        fs.calibrate_camera(np.stack([darks, darks[:, ::-1]]), axes="CTYX")
    emccd = np.random.default_rng(0).normal(2000, 50, darks.shape).round()
    assert np.median(fs.calibrate_camera(emccd).variance) == pytest.approx(2500, rel=0.03)


def test_bright_beads_and_a_bright_patch_in_every_field_are_no_defects():
    rng, shape = np.random.default_rng(0), (128, 192)
    fixed = np.zeros(shape)
    fixed[rng.integers(0, 60, 15), rng.integers(0, 192, 15)], fixed[80:120, 60:110] = 3000, 300
    scenes = ndimage.gaussian_filter(rng.standard_normal((30, *shape)), (0, 4, 4))
    light = 1 + 150 * (scenes / scenes.std()).clip(0, 2) + ndimage.gaussian_filter(fixed, 0.8)
    frames = 400 + rng.normal(4, 0.06, shape) * rng.poisson(light) + rng.normal(0, 3, light.shape)
    frames[:, 70, ::20] += 500
    found = fs.calibrate_camera(images=frames)
    assert np.argwhere((found.hot | found.noisy).values).tolist() == [[70, x] for x in range(0, 192, 20)]


def test_many_fields_show_the_defects_and_the_columns_but_not_what_the_fields_share():
    camera = fs.simulate_camera((96, 96), hot=0.004, noisy=0.004, dead=0)
    fields = fs.simulate(fovs=6, captures=1, shape=(96, 96), photons=20, background=0.1, gain=1, offset=0).reference
    y, x = np.indices((96, 96))
    beads = sum(peak * np.exp(-((y - 20) ** 2 + (x - at) ** 2) / 1.0) for at, peak in ((20, 500), (40, 40)))
    wall = 30 * np.exp(-((x - 70) ** 2) / 2.0)
    found = fs.calibrate_camera(images=record(camera, fields.values.reshape(30, 96, 96) + beads + wall))
    hot, clear = (camera.offset > 120).values, (beads < 0.1) & (wall < 0.1)
    assert found.hot.values[hot & clear].mean() > 0.95
    assert not (found.hot | found.noisy).values[camera.variance < 60].any()
    assert (found.hot | found.noisy).values[camera.variance > 500].mean() > 0.9
    assert np.median((found.offset / (camera.offset - 100)).values[hot]) == pytest.approx(1, abs=0.05)
    ours, true = (np.median(maps.offset, axis=0) for maps in (found, camera))
    assert np.corrcoef(ours[:58], true[:58])[0, 1] > 0.8 and abs(ours[62:79]).max() < 2


def test_a_moving_scene_shows_the_defects_and_a_still_one_is_refused(camera):
    def movie(**motion):
        return fs.simulate("filaments", captures=32, shape=SHAPE, background=0.1, camera=camera, **motion).raw

    found = fs.calibrate_camera(images=movie(drift=1.5))
    assert found.hot.values[camera.offset > 120].mean() > 0.9 and not found.hot.values[camera.variance < 60].any()
    with pytest.raises(fs.InputError, match="one still scene"):
        fs.calibrate_camera(images=movie())
    with pytest.raises(fs.InputError, match="4 usable frames"):
        fs.calibrate_camera(images=movie(drift=1.5).isel(capture=slice(4)))

"""Calibration on data that could fool it: crowded scenes, dim movies, changing settings and empty fields."""

import json

import numpy as np
import pytest
import tifffile
import xarray as xr
from scipy import ndimage

import fmdscale as fs
from benchmarks.harm_cases import (
    DETECTORS,
    NEED_DATA,
    SCENES,
    Detector,
    active,
    cells,
    draw_spots,
    drifting,
    make_case,
    record,
)
from fmdscale.kernels.estimators.ranks import ascending, quantile
from fmdscale.kernels.estimators.subset import by_signal, sampled_runs
from fmdscale.ops.noise_input import model_of, noise_input
from fmdscale.saving.calibration_file import read_calibration, write_calibration

SCENE = cells(np.random.default_rng(0), 64)


def camera(photons, gain=2, offset=100, seed=0):
    rng = np.random.default_rng(seed)
    return np.rint(gain * rng.poisson(photons) + offset + rng.normal(0, 3, photons.shape)).astype(np.uint16)


def filmed(*parts):
    """A movie from parts of (captures, mean photons, gain, offset), and each frame's true mean and variance."""
    frames, truth = [], []
    for seed, (count, light, gain, offset) in enumerate(parts):
        frames.append(camera(np.repeat([SCENE * light / SCENE.mean()], count, axis=0), gain, offset, seed))
        truth += [(gain * light + offset, gain**2 * light + 9)] * count
    return xr.DataArray(np.concatenate(frames), dims=("capture", "y", "x")), np.array(truth)


def variances(noise, movie, levels):
    """What the model of each frame gives at that frame's level."""
    operands = [operand.array for operand in noise_input(noise, movie).operands]
    frames = ([part.isel(capture=t, missing_dims="ignore").values[()] for part in operands] for t in range(len(movie)))
    return np.array([m.a * level + m.b for m, level in zip((model_of(*f) for f in frames), levels, strict=True)])


def starts(noise):
    return [piece["start"] for piece in json.loads(noise.pieces.item())["pieces"]]


@pytest.mark.parametrize("scene", [scene for scene in SCENES if scene not in NEED_DATA])
def test_default_denoising_does_no_harm(scene):
    for case in (make_case(f"{scene}-{number}") for number in range(3)):
        assert case.gain(fs.denoise(case.counts, "bm3d")) > -0.5, case.name


def test_a_dense_blinking_crowd_over_still_cells_is_not_taken_for_correlated_noise():
    noise = fs.estimate_noise(make_case("blinking-29").counts)
    assert (noise.spectrum == 1).all() and noise.note == "the scene moves"


@pytest.mark.parametrize("captures", [1, 8])
@pytest.mark.parametrize(("density", "sigma"), [(0.04, 1.0), (0.02, 1.5), (0.2, 0.9)])
def test_crowded_spots_are_not_taken_for_noise(captures, density, sigma):
    emitters = np.random.default_rng(0).poisson(density, (captures, 128, 128)) * 2000.0
    photons = ndimage.gaussian_filter(emitters, sigma, axes=(1, 2)) + 10
    noise = fs.estimate_noise(camera(photons))
    ratio = float(noise.a * (2 * photons.mean() + 100) + noise.b) / (4 * photons.mean() + 9)
    assert (noise.spectrum == 1).all() and 0.5 < ratio < 1.25 and noise.estimator == "single"


def test_faint_spots_that_move_are_neither_noise_nor_a_still_scene():
    rng = np.random.default_rng(0)
    photons = 3 + 6 * np.stack([draw_spots(128, rng.uniform(0, 128, (30, 2)), 1, 1.3) for _ in range(24)])
    noise = fs.estimate_noise(camera(photons))
    assert noise.note == "the scene moves"
    assert float(noise.a * 106 + noise.b) == pytest.approx(21, rel=0.03) and noise.a < 2.5


@pytest.mark.parametrize("light", [0.2, 1, 3])
@pytest.mark.parametrize("scene", [active, drifting])
@pytest.mark.parametrize("detector", [Detector(30, 0.15, 100, 0.25), Detector(1, 0, 0)], ids=["PMT", "counting"])
def test_the_gain_of_a_dim_changing_movie_is_found(detector, scene, light):
    photons = scene(rng := np.random.default_rng(1), 96, 16)
    counts, _, true = record(rng, photons * light / photons.mean(), detector)
    noise, level = fs.estimate_noise(counts), counts.mean()
    assert float(noise.a) == pytest.approx(float(true.a), rel=0.12)
    assert float(noise.a * level + noise.b) == pytest.approx(float(true.a * level + true.b), rel=0.08)


def test_running_means_are_not_calibrated_on_differences_that_hide_their_noise():
    movie, truth = filmed((20, 50, 2, 100))
    noise = fs.estimate_noise(fs.average(movie, 4))
    assert float(noise.a * truth[0, 0] + noise.b) == pytest.approx(truth[0, 1] / 4, rel=0.1)


@pytest.mark.parametrize("starts", [(0, 16, 28, 17), (18, 41, 30, 19), (9, 32, 19, 1), (36, 6, 7, 16)])
def test_means_that_overlap_in_any_order_are_not_calibrated_on_their_differences(starts):
    captures = camera(np.tile(SCENE * 50 / SCENE.mean(), (57, 2, 2)))
    noise = fs.estimate_noise(np.stack([captures[start : start + 16].mean(axis=0) for start in starts]))
    assert float(noise.a * 200 + noise.b) == pytest.approx(209 / 16, rel=0.12)


CHANGES = {
    "gain": ([(60, 30, 1, 100), (41, 30, 8, 100)], [0, 60]),
    "offset": ([(61, 10, 2, 500), (40, 10, 2, 100)], [0, 61]),
    "and back": ([(33, 30, 4, 100), (20, 30, 2, 100), (30, 30, 4, 100)], [0, 33, 53]),
    "between the runs": ([(210, 30, 4, 100), (5, 30, 1, 100), (20, 30, 4, 100)], [0, 210, 215]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stack_is_calibrated_in_pieces_where_its_settings_change(change):
    parts, expected = CHANGES[change]
    movie, truth = filmed(*parts)
    noise = fs.estimate_noise(movie)
    assert starts(noise) == expected and "pieces" in noise.note.item()
    np.testing.assert_allclose(variances(noise, movie, truth[:, 0]), truth[:, 1], rtol=0.12)


@pytest.mark.parametrize("lit", [(50, 100), (210, 5)], ids=["late", "briefly"])
@pytest.mark.parametrize("blank", [False, True], ids=["dark", "blank"])
def test_frames_are_found_after_the_laser_comes_on(lit, blank):
    movie, truth = filmed((lit[0], 0, 2, 100), (lit[1], 40, 2, 100), (20, 0, 2, 100))
    is_lit = truth[:, 0] > 100
    movie[~is_lit] *= not blank
    found = variances(fs.estimate_noise(movie), movie, truth[:, 0])
    np.testing.assert_allclose(found[is_lit], truth[is_lit, 1], rtol=0.12)


def test_changing_light_alone_makes_no_pieces():
    movie, _ = filmed(*[(6, light, 2, 100) for light in (100, 60, 30, 200, 5, 20)])
    noise = fs.estimate_noise(movie)
    assert noise.pieces == "" and float(noise.a) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("along", ["capture", "z"])
def test_pieces_do_not_depend_on_chunks_or_padding(along):
    movie = filmed((14, 30, 1, 100), (9, 30, 8, 100))[0].astype(np.float32).rename(capture=along)
    expected = fs.estimate_noise(movie)
    assert starts(expected) == [0, 14]
    padded = movie.pad(capture=(0, 30)) if along == "capture" else movie.expand_dims("capture").pad(capture=(0, 2))
    for images in (movie.chunk({along: 5}), padded, padded.chunk(capture=2)):
        xr.testing.assert_identical(fs.estimate_noise(images).compute(), expected)
    np.testing.assert_array_equal(fs.denoise(movie.chunk({along: 5}), "nlm"), fs.denoise(movie, "nlm"))


def test_pieces_are_kept_in_results_and_calibration_files(tmp_path):
    movie = filmed((14, 30, 1, 100), (9, 30, 8, 100))[0].assign_coords(capture=range(23))
    noise, expected = fs.estimate_noise(movie), fs.denoise(movie, "nlm")
    fs.save(fs.denoise(movie.chunk(capture=6), "nlm"), tmp_path / "result.zarr")
    assert fs.open_archive(tmp_path / "result.zarr").pieces.values.item() == noise.pieces.item()
    write_calibration([noise], tmp_path / "noise.json")
    again = read_calibration(tmp_path / "noise.json", movie)
    np.testing.assert_array_equal(fs.denoise(movie, "nlm", noise=again), expected)
    np.testing.assert_array_equal(fs.denoise(movie[12:], "nlm", noise=again), expected[12:])
    with pytest.raises(fs.InputError, match="in pieces"):
        fs.denoise(movie.values[12:], "nlm", noise=again)


def test_a_little_signal_in_a_large_empty_mosaic_is_found():
    photons = np.zeros((2048, 1536))
    photons[1100:1228, 900:1028] = np.tile(SCENE, (2, 2)) * 60 / SCENE.mean()
    for surround in (camera(photons), camera(photons) * (photons > 0)):
        noise = fs.estimate_noise(surround)
        assert float(noise.a * 220 + noise.b) == pytest.approx(249, rel=0.1) and 1.5 < noise.a < 2.5


@pytest.mark.parametrize("seed", range(20))
def test_picks_by_signal_are_distinct_and_reach_the_bright_end(seed):
    rng = np.random.default_rng(seed)
    levels, count = rng.lognormal(0, rng.uniform(0, 3), rng.integers(20, 400)).round(), rng.integers(8, 20)
    picks = by_signal(levels, count)
    assert len(set(picks)) == count and levels[picks].max() >= np.quantile(levels, 0.8)


@pytest.mark.parametrize("seed", range(10))
def test_quick_quantiles_and_orders_are_numpys(seed):
    rng = np.random.default_rng(seed)
    values, share = rng.normal(0, 10, rng.integers(1, 300)).round(seed % 2).astype(np.float32), rng.random()
    assert quantile(values, share) == pytest.approx(np.quantile(values, share), abs=1e-4)
    np.testing.assert_array_equal(ascending(values), np.argsort(values, kind="stable"))


def test_runs_reach_the_end_of_any_stack_and_do_not_depend_on_its_length():
    longest = sampled_runs(10**6, 512, 512)
    assert len(longest) < 90
    for count in (1, 5, 50, 999, 123_456):
        runs = sampled_runs(count, 512, 512)
        assert runs[:-1] == longest[: len(runs) - 1] and runs[-1].stop > 0.85 * count


@pytest.mark.parametrize(("spots", "still"), [(300, 0), (600, 0), (2000, 0), (600, 60), ("speckle", 0)])
def test_undersampled_blinking_and_speckle_are_not_taken_for_noise(spots, still):
    rng, shape = np.random.default_rng(1), (8, 96, 96)
    if spots == "speckle":
        light = rng.exponential(300, shape)
    else:
        light = 20 + ndimage.gaussian_filter(500.0 * rng.poisson(spots / 96**2, shape), (0, 0.6, 0.6))
    light += still * (1 + np.outer(*2 * [np.sin(np.arange(96) / 5)]))
    counts, truth = camera(light), 2 * light + 100
    result = fs.denoise(counts, "bm3d", noise=fs.estimate_noise(counts))
    assert np.mean((result - truth) ** 2) < 1.1 * np.mean((counts - truth) ** 2)


@pytest.mark.parametrize("frames", [3, 8])
@pytest.mark.parametrize("follows_the_scene", [False, True])
@pytest.mark.parametrize(("density", "sigma"), [(0.02, 0.3), (0.02, 0.6), (0.2, 0.5), (0.2, 0.8)])
def test_fine_blinking_over_a_bright_sharp_scene_is_not_taken_for_noise(density, sigma, follows_the_scene, frames):
    rng = np.random.default_rng(2)
    still = rng.lognormal(0, 0.5, (64, 64))
    emitters = rng.poisson(density * still**follows_the_scene, (frames, 64, 64))
    light = 800 * still + ndimage.gaussian_filter(2000.0 * emitters, (0, sigma, sigma))
    counts, truth = camera(light), 2 * light + 100
    result = fs.denoise(counts, "bm3d")
    assert np.mean((result - truth) ** 2) < 1.1 * np.mean((counts - truth) ** 2)


def test_a_real_blinking_movie_with_uneven_offsets_keeps_its_gain(data):
    noise = fs.estimate_noise(tifffile.imread(data / "cameras/storm/molecules.tif"))
    assert float(noise.a) == pytest.approx(np.median(tifffile.imread(data / "cameras/storm/gain.tif")), rel=0.2)


def test_the_noise_between_sparse_blinking_spots_is_found():
    rng = np.random.default_rng(0)
    still = 100 * (2 + np.outer(*2 * [np.sin(np.arange(96) / 5)]))
    noise = fs.estimate_noise(
        camera(still + ndimage.gaussian_filter(600.0 * rng.poisson(0.03, (8, 96, 96)), (0, 0.5, 0.5)))
    )
    assert noise.note.item().startswith("fine spots blink") and 0.5 < (noise.a * 500 + noise.b) / 809 < 1.1


@pytest.mark.parametrize("detector", ["EMCCD", "demosaiced", "resampled", "slow PMT"])
@pytest.mark.parametrize("light", [0.05, 1, 30])
def test_skewed_or_correlated_noise_over_a_flickering_scene_is_not_taken_for_blinking(detector, light):
    rng = np.random.default_rng(3)
    photons = SCENE * light / SCENE.mean() * rng.uniform(0.9, 1.1, (8, 1, 1))
    counts, _, true = record(rng, photons, DETECTORS[detector](rng))
    found, true = (float(n.a * counts.mean() + n.b) for n in (fs.estimate_noise(counts), true))
    assert found == pytest.approx(true, rel=0.3 if light < 1 else 0.15)


@pytest.mark.parametrize("photons", [0.05, 0.3, 1])
def test_the_skewed_noise_of_a_dim_detector_is_not_taken_for_a_crowd(photons):
    counts = camera(np.full((4, 96, 96), photons), gain=40)
    noise = fs.estimate_noise(counts)
    assert float(noise.a * counts.mean() + noise.b) == pytest.approx(40**2 * photons + 9, rel=0.2)


@pytest.mark.parametrize("name", ["text-8", "blinking-21"])
def test_true_noise_on_a_fine_dim_scene_is_not_taken_for_a_crowd(name):
    case = make_case(name)
    found, true = (float(n.a * case.truth.mean() + n.b) for n in (fs.estimate_noise(case.counts), case.noise))
    assert found == pytest.approx(true, rel=0.3)


@pytest.mark.parametrize("side", [9, 11])
@pytest.mark.parametrize("seed", range(4))
def test_tiny_still_movies_are_calibrated_on_their_differences(side, seed):
    light = np.repeat(np.random.default_rng(seed).uniform(20, 400, (1, side, side)), 12, axis=0)
    counts = camera(light, seed=seed)
    noise = fs.estimate_noise(counts)
    assert float(noise.a * counts.mean() + noise.b) == pytest.approx(4 * light.mean() + 9, rel=0.25)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_volume_whose_planes_are_nearly_all_absent_is_calibrated(lazy):
    volume = xr.DataArray(np.full((4, 20, 64, 64), np.nan), dims=("capture", "z", "y", "x"))
    volume[:, :2] = camera(np.broadcast_to(SCENE * 20 / SCENE.mean(), (4, 2, 64, 64)))
    noise = fs.estimate_noise(volume.chunk(capture=2, z=5) if lazy else volume)
    assert float(noise.a * 140 + noise.b) == pytest.approx(89, rel=0.2)


@pytest.mark.parametrize("fill", [0, 6000, 65535])
def test_filled_lines_are_neither_measured_nor_changed(fill):
    rng, light = np.random.default_rng(0), np.repeat([SCENE * 20 / SCENE.mean()], 12, axis=0)
    counts, blank = camera(light), np.zeros(light.shape, bool)
    for frame in blank:
        frame[: rng.integers(7)] = frame[:, : rng.integers(7)] = frame[rng.random(64) < 0.02] = True
    filled, absent = np.where(blank, fill, counts).astype(np.uint16), np.where(blank, np.nan, counts)
    assert float(fs.estimate_noise(filled).a) == pytest.approx(2, rel=0.15)
    result = fs.denoise(filled, "bm3d", noise=(2, -191))
    np.testing.assert_allclose(result, np.where(blank, fill, fs.denoise(absent, "bm3d", noise=(2, -191))), rtol=1e-5)


def test_values_too_large_to_square_are_refused():
    with pytest.raises(fs.InputError, match=r"over 10\^12"):
        fs.estimate_noise(1e15 * np.random.default_rng(0).poisson(9, (4, 64, 64)))

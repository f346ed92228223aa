import numpy as np
import pytest
from scipy import ndimage

import fmdscale as fs
from fmdscale.kernels.held_out import HeldOut
from fmdscale.kernels.simulation.recording import Recording

METHODS = {
    "none": lambda movie: movie,
    "running mean": lambda movie: ndimage.uniform_filter1d(movie, 5, axis=0),
    "blur": lambda movie: ndimage.gaussian_filter(movie, (1.5, 1, 1)),
}


def record(sample, spread=(0, 0, 0), photons=3, seed=0, **motion):
    """A noisy movie and its truth. ``spread`` mixes each pixel with those beside it in t, y and x."""
    rng, truth = np.random.default_rng(seed), Recording(sample, (80, 80), seed, **motion).movie(64, photons)
    pair = np.stack([rng.poisson(truth) + rng.normal(0, 1, truth.shape), truth])
    for axis, side in enumerate(spread, 1):
        pair = ndimage.correlate1d(pair, [side, 1, side], axis)
    return 100 + 2 * pair


def measure(raw, method):
    held_out = HeldOut(raw)
    return held_out.error(method(raw), method(held_out.masked))


@pytest.mark.parametrize(
    ("sample", "settings", "correlated"),
    [
        ("calcium", {}, ""),
        ("calcium", {"jitter": 1.5, "photons": 0.5}, ""),
        ("blinking", {}, ""),
        ("organelles", {"photons": 50}, ""),
        ("diffusion", {"spread": (0, 0, 0.3)}, "x"),
        ("diffusion", {"spread": (0, 0.3, 0)}, "y"),
        ("calcium", {"spread": (0.3, 0, 0)}, "t"),
        ("filaments", {"spread": (0, 0.2, 0.2)}, "yx"),
    ],
)
def test_the_error_is_within_a_decibel_of_the_true_one(sample, settings, correlated):
    raw, truth = record(sample, **settings)
    assert HeldOut(raw).correlated == correlated
    for name, method in METHODS.items():
        error, true = measure(raw, method), np.mean((method(raw) - truth) ** 2)
        assert abs(10 * np.log10(error.value / true)) < 1, name
        assert abs(error.value - true) < 4 * error.uncertainty + 0.02 * true, name


@pytest.mark.parametrize("sample", ["calcium", "organelles"])
def test_it_holds_for_a_denoiser_that_adapts_to_the_noise(sample):
    raw, truth = record(sample, photons=8)

    def method(movie):
        return fs.denoise(movie, "bm3d", noise=(2, 4 - 200))

    assert abs(10 * np.log10(measure(raw, method).value / np.mean((method(raw) - truth) ** 2))) < 1


@pytest.mark.parametrize(("sample", "motion"), [("blinking", {}), ("calcium", {"jitter": 1.5})])
def test_a_fast_scene_under_noise_correlated_both_ways_gets_no_false_confidence(sample, motion):
    raw, truth = record(sample, (0, 0.2, 0.2), **motion)
    error = measure(raw, METHODS["blur"])
    assert abs(error.value - np.mean((METHODS["blur"](raw) - truth) ** 2)) < 2 * error.uncertainty


def test_blank_rows_and_nan_are_left_out():
    raw, truth = record("calcium")
    holed = raw.copy()
    holed[::3, :5], holed[10], holed[20, 30:50, 30:50] = 0, 0, np.nan
    known = holed == raw
    held_out, result = HeldOut(holed), METHODS["running mean"](raw)
    masked_result = METHODS["running mean"](np.where(known, held_out.masked, raw))
    assert held_out.noise.value == pytest.approx(np.mean((raw - truth)[known] ** 2), rel=0.01)
    assert held_out.error(result, masked_result).value == pytest.approx(np.mean((result - truth)[known] ** 2), rel=0.1)


def test_rows_that_are_dark_by_chance_are_measurements():
    raw = np.random.default_rng(0).poisson(0.02, (64, 48, 48))
    assert HeldOut(raw).noise.value == pytest.approx(raw.var(), rel=0.02)


@pytest.mark.parametrize(
    "raw", [np.ones((4, 32, 32)), np.full((4, 32, 32), np.nan), np.random.default_rng(0).random((40, 5, 32))]
)
def test_without_noise_or_room_there_is_no_figure(raw):
    assert np.isnan(measure(raw, METHODS["none"]).value)

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import fmdscale as fs
from fmdscale.kernels.gain import measure_gain

OFFSET = 4


def captures_and_truths(captures, bleaching=0.0, **settings):
    simulated = fs.simulate(
        "nuclei", captures=captures, bleaching=bleaching, offset=OFFSET, dtype="float32", **settings
    )
    left = (1 - bleaching) ** np.arange(captures)[:, None, None]
    return simulated["raw"].values[0, 0, 0], (simulated["reference"].values[0, 0, 0] - OFFSET) * left + OFFSET


def smoothed(raw, sigma=0.8):
    return gaussian_filter(raw, (0, sigma, sigma))


def true_worth(raw, denoised, truth):
    return np.nanmean((raw - truth) ** 2) / np.nanmean((denoised - truth) ** 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"captures": 2},
        {"captures": 3},
        {"captures": 16},
        {"captures": 4, "bleaching": 0.15},
        {"captures": 8, "correlation": 0.6},
        {"captures": 8, "photons": 1},
    ],
    ids=str,
)
def test_worth_is_what_the_true_scene_gives(settings):
    raw, truth = captures_and_truths(**settings)
    gain, expected = measure_gain(raw, smoothed(raw)), true_worth(raw, smoothed(raw), truth)
    assert gain.worth == pytest.approx(expected, rel=0.1)
    assert abs(gain.worth - expected) < 4 * gain.uncertainty
    assert gain.decibels == pytest.approx(10 * np.log10(expected), abs=0.45)


def test_a_mean_of_six_independent_captures_is_worth_six():
    raw, _ = captures_and_truths(4 + 4 * 6)
    assert measure_gain(raw[:4], raw[4:].reshape(4, 6, 256, 256).mean(axis=1)).worth == pytest.approx(6, rel=0.05)


def test_doing_nothing_is_worth_one_frame():
    raw, _ = captures_and_truths(4)
    assert measure_gain(raw, raw).worth == pytest.approx(1)


def test_the_uncertainty_is_the_scatter_between_repeats():
    truth, rng = np.full((3, 64, 64), 50.0) + np.arange(64), np.random.default_rng(0)
    gains = [measure_gain(raw, smoothed(raw)) for raw in (rng.poisson(truth).astype(float) for _ in range(60))]
    worths, uncertainties = np.array([gain[:2] for gain in gains]).T
    assert np.median(uncertainties) == pytest.approx(worths.std(), rel=0.35)


def test_repeated_blank_and_absent_captures_and_nan_pixels_are_left_out():
    raw, truth = captures_and_truths(4)
    raw[:, :40, :40] = np.nan
    padded = np.concatenate([raw[:1], raw, np.zeros_like(raw[:1]), np.full_like(raw[:1], np.nan)])
    assert measure_gain(padded, smoothed(padded)).worth == pytest.approx(true_worth(raw, smoothed(raw), truth), rel=0.1)


@pytest.mark.parametrize(("n", "mode"), [(2, "circular"), (4, "circular"), (4, "centered"), (8, "centered")])
def test_a_result_that_mixes_captures_gets_no_figure(n, mode):
    raw, _ = captures_and_truths(8, bleaching=0.02)
    gain = measure_gain(raw, fs.average(raw, n, mode))
    assert np.isnan(gain.worth)
    assert "mixes captures" in gain.withheld


@pytest.mark.parametrize("settings", [{}, {"correlation": 0.6}, {"bleaching": 0.03}], ids=str)
def test_a_method_that_mixes_captures_is_scored_by_running_it_again(settings):
    raw, truth = captures_and_truths(12, **settings)

    def method(frames):
        light = truth.mean(axis=(1, 2), keepdims=True) - OFFSET
        return gaussian_filter((frames - OFFSET) / light, (2, 0.5, 0.5)) * light + OFFSET

    assert "mixes captures" in measure_gain(raw, method(raw)).withheld
    found = measure_gain(raw, method(raw), lambda nudges: method(raw + nudges))
    assert found.worth == pytest.approx(true_worth(raw[4:8], method(raw)[4:8], truth[4:8]), rel=0.1)


def test_mixing_is_seen_where_smoothing_hides_it_at_the_finest_scale():
    raw, _ = captures_and_truths(12)
    assert "mixes captures" in measure_gain(raw, gaussian_filter(raw, (3, 3, 3))).withheld


def test_an_error_too_small_to_measure_gets_no_figure():
    raw, truth = captures_and_truths(2, bleaching=0.01, shape=(64, 64))
    assert "so small an error" in measure_gain(raw, truth + gaussian_filter(raw - truth, (0, 2, 2))).withheld


def test_copies_of_one_capture_get_no_figure():
    raw = captures_and_truths(1)[0].repeat(4, axis=0)
    assert "two distinct captures" in measure_gain(raw, smoothed(raw)).withheld


def test_faint_moving_spots_that_the_result_lacks_do_not_flatter_it():
    rng = np.random.default_rng(0)
    truth = 5 + gaussian_filter(35.0 * (rng.random((16, 192, 192)) < 0.002), (0, 1.3, 1.3))
    raw = rng.poisson(truth).astype(float)
    assert measure_gain(raw, smoothed(raw, 3)).withheld == "the scene changes"
    assert measure_gain(raw, smoothed(raw, 0.5)).worth == pytest.approx(
        true_worth(raw, smoothed(raw, 0.5), truth), rel=0.1
    )

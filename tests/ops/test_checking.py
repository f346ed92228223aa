import numpy as np
import pytest
import xarray as xr
from scipy import fft, ndimage

import fmdscale as fs
from fmdscale.kernels.denoise.residual import measure_residual
from fmdscale.studies.self_check import concerns, verdict

TRUE = (2, 9 - 200)


def record(photons, seed=0):
    """Counts, and their expected value."""
    rng = np.random.default_rng(seed)
    return 100 + 2.0 * rng.poisson(photons) + rng.normal(0, 3, photons.shape), 100 + 2 * photons


def crowd(frames=1, side=128):
    emitters = np.random.default_rng(1).random((frames, side, side)) < 0.05
    return 20 + ndimage.gaussian_filter(600.0 * emitters, (0, 1, 1))


def cells(frames=1, side=128):
    field = ndimage.gaussian_filter(np.random.default_rng(2).normal(size=(side, side)), 5).clip(0)
    return np.repeat(2 + 60 * field[None] / field.max(), frames, 0)


def gain(counts, result, truth):
    return 10 * np.log10(np.mean((counts - truth) ** 2) / np.mean((result - truth) ** 2))


def reasons(counts, result, noise=TRUE):
    return [concern.reason for concern in concerns(fs.check_denoised(counts, result, noise))]


def test_the_residuals_spectrum_is_that_of_plain_numpy():
    rng = np.random.default_rng(0)
    result = ndimage.gaussian_filter(rng.normal(0, 9, (24, 36)), 2)
    residual = ndimage.gaussian_filter(rng.normal(size=(24, 36)), (0.5, 1)) * np.linspace(1, 5, 36)
    power = fft.dctn(residual[:, :32].reshape(3, 8, 4, 8), axes=(1, 3), norm="ortho") ** 2
    bands = power.mean(axis=(0, 2)).T.reshape(4, 2, 4, 2).mean(axis=(1, 3)) / power.mean()
    found = measure_residual(result + residual, result)
    assert found.tiles == 6
    np.testing.assert_allclose(np.exp(found.features[48:64]), bands.ravel() + 1e-4, rtol=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (300, 30_000), (1, -500)])
def test_the_risk_does_not_depend_on_units_or_on_the_model(scale, shift):
    counts, _ = record(crowd())
    result = ndimage.gaussian_filter(counts, (0, 0.55, 0.55))
    plain = fs.check_denoised(counts, result, TRUE)
    moved = fs.check_denoised(scale * counts + shift, scale * result + shift, (0, 7))
    xr.testing.assert_allclose(plain[["harm_risk", "share_removed"]], moved[["harm_risk", "share_removed"]], atol=1e-3)


@pytest.mark.parametrize(("scene", "harmed"), [(crowd, True), (cells, False)])
def test_a_wrong_model_is_named_where_it_harms_and_only_there(scene, harmed):
    counts, truth = record(scene())
    wrong = tuple(10 * value for value in TRUE)
    result = fs.denoise(counts, "bm3d", noise=wrong)
    assert gain(counts, result, truth) < -1 if harmed else gain(counts, result, truth) > 1
    assert ["worse than raw" in reason for reason in reasons(counts, result, wrong)] == [True] * harmed
    assert reasons(counts, fs.denoise(counts, noise=TRUE)) == []


def test_a_mean_of_neighbouring_frames_is_named_only_at_a_cut():
    counts, truth = record(np.concatenate([cells(30), cells(30)[:, ::-1]]))
    result = ndimage.uniform_filter1d(counts, 5, axis=0)
    gains = np.array([gain(*frames) for frames in zip(counts, result, truth, strict=True)])
    risks = fs.check_denoised(counts, result, TRUE).harm_risk.values
    assert list(np.flatnonzero(gains < -1)) == [29, 30]
    assert risks[gains < -1].min() > 0.9 and risks[gains > 2].max() < 0.1
    assert "of 60 frames may be worse than raw" in reasons(counts, result)[0]
    assert reasons(counts[:25], result[:25]) == []


@pytest.mark.parametrize("border", [0, np.nan])
@pytest.mark.parametrize("step", [1, 0.37])
def test_a_registered_movie_raises_no_alarm(border, step):
    counts, _ = record(cells(8))
    counts = np.stack(
        [ndimage.shift(frame, (3 * step * t, -step * t), order=1, cval=border) for t, frame in enumerate(counts)]
    )
    assert reasons(counts, fs.denoise(counts), "auto") == []


def test_a_mosaic_that_is_mostly_empty_is_judged_by_its_images():
    mosaic = np.zeros((1, 400, 400))
    mosaic[:, 100:228, 50:178] = record(crowd())[0] - 100
    assert reasons(mosaic, fs.denoise(mosaic, noise=(2, 9)), (2, 9)) == []
    assert "worse than raw" in reasons(mosaic, fs.denoise(mosaic, "bm3d", noise=(30, 9)), (30, 9))[0]


def test_frames_that_are_unchanged_or_nearly_raw_are_named_but_blank_ones_are_not():
    counts, _ = record(cells(20, 64))
    counts[:5] = 100
    result = fs.denoise(counts, noise=TRUE)
    assert reasons(counts, result) == []
    assert "left as it was" in reasons(counts, counts, (2, -2000))[0]
    result[9] = counts[9]
    assert "1 of 20 frames left as they were" in reasons(counts, result)[0]
    result[8:14] = fs.denoise(counts[8:14], "bm3d", noise=(0, 0.3))
    assert "nearly raw" in reasons(counts, result)[0]


def test_the_verdict_does_not_claim_a_check_that_frames_are_too_small_for():
    large, small = (record(cells(2, side))[0] for side in (64, 24))
    checks = [fs.check_denoised(counts, fs.denoise(counts, noise=TRUE), TRUE) for counts in (large, small)]
    assert "no sign of a frame made worse" in verdict(checks[:1])
    assert verdict(checks) == "Every stack kept its mean. Too small to check for lost structure: 1 stack."

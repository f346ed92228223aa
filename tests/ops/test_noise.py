from importlib.util import find_spec

import numpy as np
import pytest
import tifffile
import xarray as xr
from scipy import fft, ndimage, special, stats

import fmdscale as fs
from fmdscale.kernels.noise.model import neighbour_correlation
from fmdscale.kernels.simulation.scenes import draw_scene

CAMERA = {"gain": 2, "read_noise": 3, "offset": 100, "dtype": "uint16"}
SCENES = ["filaments", "nuclei", "membranes", "mitochondria", "puncta"]


def stack(sample="membranes", **settings):
    return fs.simulate(sample, **CAMERA | settings).isel(modality=0, sample=0, fov=0).compute()


def worst_error(noise, data):
    """Of the variance, from the scene's dark to its bright."""
    levels = np.quantile(data.reference, [0.02, 0.5, 0.99])
    return abs((float(noise.a) * levels + float(noise.b)) / (float(data.a) * levels + float(data.b)) - 1).max()


@pytest.mark.parametrize("sample", SCENES)
@pytest.mark.parametrize("correlation", [0, 0.6])
def test_a_still_bleaching_stack_is_calibrated_from_its_differences(sample, correlation):
    data = stack(sample, photons=100, captures=10, bleaching=0.02, correlation=correlation)
    noise = fs.estimate_noise(data.raw)
    assert noise.estimator == "stack"
    assert worst_error(noise, data) < (0.05 if correlation else 0.03)
    np.testing.assert_allclose(noise.spectrum, data.spectrum, rtol=0.1, atol=0.01)
    assert neighbour_correlation(noise.spectrum.values) == pytest.approx(correlation, abs=0.02)


@pytest.mark.parametrize("sample", SCENES)
def test_a_moving_stack_is_calibrated_from_single_frames(sample):
    data = stack(sample, photons=300, captures=4, bleaching=0.02, drift=0.7)
    noise = fs.estimate_noise(data.raw)
    assert (noise.estimator, noise.note) == ("single", "the scene moves")
    assert worst_error(noise, data) < 0.1
    assert np.isnan(fs.estimate_noise(data.raw, "stack").a)


@pytest.mark.parametrize("sample", ["filaments", "mitochondria"])
def test_bright_motion_is_told_from_correlated_noise(sample):
    data = stack(sample, photons=1000, captures=8, bleaching=0.01, drift=0.7, correlation=0.6, seed=3)
    assert worst_error(fs.estimate_noise(data.raw), data) < 0.15


def test_unrelated_frames_are_not_taken_for_noise():
    data = fs.simulate("filaments", fovs=3, captures=1, photons=100, **CAMERA).compute()
    noise = fs.estimate_noise(data.raw.values.reshape(3, 256, 256))
    assert noise.estimator == "single" and worst_error(noise, data) < 0.1


def test_duplicate_blank_and_absent_captures_are_passed_over():
    data = stack(captures=4, photons=100)
    frames = data.raw.values[[0, 0, 1, 1, 1, 1, 2, 3]].astype(np.float32)
    frames[3], frames[7] = 0, np.nan
    noise = fs.estimate_noise(frames)
    assert noise.estimator == "stack" and worst_error(noise, data) < 0.05


@pytest.mark.parametrize("captures", [1, 4])
@pytest.mark.parametrize(("value", "share"), [(np.nan, 0.1), (3000, 0.001)], ids=["NaN pixels", "cosmic rays"])
def test_scattered_bad_pixels_do_not_sway_the_estimate(captures, value, share):
    data = stack(captures=captures, photons=60)
    frames = np.where(np.random.default_rng(0).random(data.raw.shape) < share, value, data.raw)
    assert worst_error(fs.estimate_noise(frames), data) < 0.12


def test_a_mask_has_no_noise_and_is_left_as_it_is():
    mask = 255.0 * (stack("nuclei").reference.values > 120)
    assert fs.estimate_noise(mask).note == "no noise to measure"
    np.testing.assert_array_equal(fs.denoise(mask), mask)


def test_one_frame_shows_correlation_only_where_there_is_some():
    white, blurred = (stack(captures=1, correlation=rho, photons=40) for rho in (0, 0.6))
    assert (fs.estimate_noise(white.raw).spectrum == 1).all()
    single, foi = (fs.estimate_noise(blurred.raw, method) for method in ("single", "foi"))
    assert neighbour_correlation(single.spectrum.values) == pytest.approx(0.6, abs=0.06)
    assert worst_error(single, blurred) < 0.2 and worst_error(foi, blurred) > 0.8


@pytest.mark.parametrize("sample", ["nuclei", "puncta"])
def test_one_demosaiced_frame_gives_the_noise_of_the_coarsest_scales(sample):
    photons = 30 + 100 * draw_scene(sample, (512, 512), rng := np.random.default_rng(0), blur=2)
    sites = np.tile([[1, 0], [0, 0]], (256, 256))
    frame, clean = (
        ndimage.convolve(sites * image, np.outer([1, 2, 1], [1, 2, 1]) / 4, mode="mirror")
        for image in (rng.poisson(photons).astype(float), photons)
    )
    noise = fs.estimate_noise(frame)
    scaled = (frame - clean) / np.sqrt(float(noise.a) * clean + float(noise.b))
    spectrum = np.mean(fft.dctn(scaled.reshape(64, 8, 64, 8), axes=(1, 3), norm="ortho") ** 2, axis=(0, 2))
    np.testing.assert_allclose(noise.spectrum[:2, :2], spectrum[:2, :2], rtol=0.2)


@pytest.mark.parametrize("method", ["foi", "single", "stack"])
@pytest.mark.parametrize(
    "settings",
    [
        {"photons": 60},
        {"photons": 0.7, "gain": 1, "read_noise": 0, "offset": 0, "dtype": "float32"},
        {"photons": 250, "offset": 10, "dtype": "uint8"},
    ],
    ids=["offset", "photon counting", "saturated"],
)
def test_gain_is_found(method, settings):
    data = stack("nuclei", captures=4, **settings)
    assert float(fs.estimate_noise(data.raw, method).a) == pytest.approx(float(data.a), rel=0.1)


@pytest.mark.parametrize("captures", [1, 6])
def test_a_blank_field_gets_a_constant_variance(captures):
    frames = 100 + 2 * np.random.default_rng(0).poisson(5, (captures, 128, 128))
    noise = fs.estimate_noise(frames)
    assert noise.a == 0 and "constant variance" in noise.note.item()
    assert float(noise.b) == pytest.approx(20, rel=0.06)


@pytest.mark.parametrize(
    ("frames", "reason"), [(np.ones((3, 32, 32)), "blank"), (np.arange(24.0).reshape(2, 3, 4), "under 8")]
)
def test_noise_that_cannot_be_estimated_is_nan_with_a_reason(frames, reason):
    noise = fs.estimate_noise(frames)
    assert np.isnan(noise.a) and noise.estimator == "none" and reason in noise.note.item()


def test_dim_says_what_is_pooled():
    raw = fs.simulate(["nuclei", "puncta"], fovs=2, captures=3, shape=(64, 64)).raw
    dims = [fs.estimate_noise(raw, dim=dim).a.dims for dim in (None, (), ["sample", "fov", "capture"])]
    assert dims == [("modality", "sample", "fov"), ("modality", "sample", "fov", "capture"), ("modality",)]
    assert fs.estimate_noise(raw, dim=["sample", "fov", "capture"]).a.values == pytest.approx([3], rel=0.05)
    assert fs.estimate_noise(raw, dim=()).a[0, 1, 1, 2].values == fs.estimate_noise(raw.values[0, 1, 1, 2]).a.values


def test_chunks_and_padding_do_not_change_a_calibration():
    raw = stack(captures=22, shape=(48, 48)).raw.astype(np.float32)
    planes = xr.concat([raw, raw[::-1], raw[:, ::-1]], "z")
    for images in (raw, planes):
        expected = fs.estimate_noise(images)
        xr.testing.assert_identical(
            fs.estimate_noise(images.chunk(dict.fromkeys(images.dims, 2) | {"y": 24, "x": -1})).compute(), expected
        )
        xr.testing.assert_identical(fs.estimate_noise(images.pad(capture=(0, 40))), expected)


@pytest.mark.parametrize("offset", [None, 100])
@pytest.mark.parametrize("own_mean", [False, True], ids=["true reference", "mean of the captures"])
@pytest.mark.parametrize("method", ["variance", "cumulant", "likelihood"])
def test_estimators_with_a_reference_hold_with_a_camera_offset(method, own_mean, offset):
    data = stack(captures=4, photons=15)
    reference = fs.ground_truth(data.raw).round() if own_mean else data.reference
    noise = fs.estimate_noise(data.raw, method, reference=reference, offset=offset)
    assert noise.estimator == method and worst_error(noise, data) < (0.07 if offset else 0.13)
    assert float(noise.offset) == pytest.approx(100, abs=0 if offset else 6)


def test_the_variance_estimator_is_least_squares():
    data = stack(captures=1, shape=(64, 64))
    noise, clean = (
        fs.estimate_noise(data.raw, "variance", reference=data.reference),
        data.reference.values.ravel().astype(float),
    )
    np.testing.assert_allclose(
        [noise.a, noise.b], np.polyfit(clean, (data.raw.values.ravel() - clean) ** 2, 1), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("a", "deviation", "photons"), [(1, 0.05, 3), (2, 3, 20), (0.1, 5, 400), (5, 1, 0.2), (0.01, 1, 5000)]
)
def test_the_log_likelihood_is_the_papers_sum(a, deviation, photons):
    rng = np.random.default_rng(0)
    clean = a * photons * rng.uniform(0.2, 1, (6, 6))
    noisy, k = a * rng.poisson(clean / a) + rng.normal(0, deviation, clean.shape), np.arange(7000)[:, None, None]
    expected = special.logsumexp(
        stats.poisson.logpmf(k, clean / a) + stats.norm.logpdf(noisy, a * k, deviation), axis=0
    ).mean()
    noise = xr.Dataset({"a": a, "b": deviation**2 - a * 100, "offset": 100})
    assert fs.log_likelihood(noisy + 100, clean + 100, noise) == pytest.approx(expected, abs=1e-5)


def test_the_likelihood_estimate_is_a_maximum():
    data = stack(captures=1, shape=(64, 64), read_noise=0.3, offset=0, dtype="float32")
    best = fs.estimate_noise(data.raw, "likelihood", reference=data.reference, offset=0)
    others = [(float(best.a) * a, float(best.b) * b) for a, b in ((1.002, 1), (0.998, 1), (1, 1.1), (1, 0.9))]
    scores = [fs.log_likelihood(data.raw, data.reference, noise).item() for noise in (best, *others)]
    assert scores[0] > max(scores[1:]) and float(best.a) == pytest.approx(2, rel=0.002)


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_network_estimates_noise_from_one_frame():
    data = stack("nuclei", captures=1, photons=40)
    noise = fs.estimate_noise(data.raw, "cnn")
    assert noise.estimator == "cnn" and worst_error(noise, data) < 0.2


def test_the_papers_conventions_convert_both_ways():
    noise = fs.from_convention(25, 0.1, "pogain")
    assert (float(noise.a), float(noise.b)) == pytest.approx((255 / 25, 25.5**2))
    assert fs.to_convention(noise, "fmd").to_dataarray().values == pytest.approx([0.04, 0.01])
    assert fs.to_convention(noise, "pogain").to_dataarray().values == pytest.approx([25, 0.1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "variance"}, "needs a reference"),
        ({"reference": np.ones((16, 16))}, "takes no reference"),
        ({"method": "cumulant", "reference": np.ones((16, 12))}, "12 along x"),
        ({"method": "stack"}, "at least 2 captures"),
        ({"dim": "fov"}, "Cannot pool over 'fov'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(fs.InputError, match=message):
        fs.estimate_noise(np.ones((16, 16)), **arguments)


@pytest.mark.parametrize("movie", [1, 2])
def test_real_motion_is_not_taken_for_noise(data, movie):
    noise = fs.estimate_noise(tifffile.imread(data / f"other-microscopes/lysosome-movie-{movie}.tif"))
    assert noise.estimator == "single" and 2.3 < noise.a < 3.0 and (noise.spectrum == 1).all()

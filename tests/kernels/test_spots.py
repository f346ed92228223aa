import numpy as np
import pytest
from scipy import ndimage

import fmdscale as fs
from fmdscale.kernels.denoise.spots import restore_spots
from fmdscale.kernels.noise.model import NoiseModel, filtered_variance
from fmdscale.kernels.simulation.detector import Detector

CAMERA = Detector(gain=2, read_noise=3, offset=100, correlation=0, dtype="float32")
COLOUR_CAMERA = Detector(gain=2, read_noise=3, offset=100, correlation=0.55, dtype="float32")


def restored(noisy, denoised, noise, threshold=2.0):
    result = denoised.astype(np.float32)
    restore_spots(noisy.astype(np.float32), result, noise, threshold)
    return result


def restored_with_numpy(noisy, denoised, a, b):
    """For white noise. The padding stands for the filters' running on past the frame's edge."""
    noisy, result = (np.pad(frame, 16, constant_values=np.nan) for frame in (noisy, denoised))
    for sigma, radius, reach in ((1.2, 2, 3), (2.4, 4, 6)):
        deviation = np.sqrt(np.maximum(a * result + b, 0.25 * (a * noisy + b)).clip(0.15 * a**2))
        taps = np.exp(-((np.arange(-radius, radius + 1) / sigma) ** 2))
        blur = np.outer(taps, taps) / taps.sum() ** 2
        smoothed = ndimage.convolve(np.nan_to_num((noisy - result) / deviation), blur)
        spread = np.sum(np.convolve(taps, taps) ** 2) / taps.sum() ** 4
        score = ndimage.convolve(smoothed, blur) / spread
        bright = 2 * score / (1 + np.sqrt(1 + abs(score) * 1.5 * spread * a / deviation))
        share = np.where(np.isfinite(result), np.clip(np.where(score > 0, bright, -score - 1) / 2 - 1, 0, 1) ** 2, 0)
        steps = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
        windows = np.interp(abs(steps) / sigma, (1.25, 2.9), (1, 0)).prod(axis=1)
        around = [np.roll(share, step, (0, 1)) * window for step, window in zip(steps, windows, strict=True)]
        result = result + np.max(around, axis=0) * smoothed * deviation
    return result[16:-16, 16:-16]


@pytest.mark.parametrize("shape", [(300, 29), (1, 70), (60, 3), (23, 64)])
def test_the_kernel_matches_numpy_across_bands_edges_and_holes(shape):
    rng = np.random.default_rng(0)
    background = rng.uniform(0, 4, shape)
    noisy = 2.0 * rng.poisson(background + ndimage.gaussian_filter(60.0 * (rng.random(shape) < 0.02), 1))
    denoised = np.where(rng.random(shape) < 0.03, np.nan, 2 * background + 3 * (np.arange(shape[1]) > 20))
    expected = restored_with_numpy(noisy, denoised, 2, 0.2)
    assert np.nanmax(abs(expected - denoised)) > 1
    np.testing.assert_allclose(restored(noisy, denoised, NoiseModel(2, 0.2, 0)), expected, atol=2e-3)


def test_the_variance_after_a_filter_follows_from_the_spectrum():
    noise = COLOUR_CAMERA.capture(np.zeros((512, 512)), np.random.default_rng(0)) - 100
    taps = np.array([1, 4, 6, 4, 1]) / 16
    measured = ndimage.convolve(noise, np.outer(taps, taps)).var() / noise.var()
    assert filtered_variance(COLOUR_CAMERA.noise.spectrum, taps) == pytest.approx(measured, rel=0.03)


def peaks(frame, threshold):
    response = ndimage.gaussian_filter(frame, 1.3)
    return (response == ndimage.maximum_filter(response, 5)) & (response > threshold)


@pytest.mark.parametrize(("detector", "photons"), [(CAMERA, 70), (COLOUR_CAMERA, 150)])
def test_spots_that_the_raw_frame_shows_are_found_in_the_result(detector, photons):
    centres = np.zeros((256, 256), bool)
    centres[16::32, 16::32] = True
    spots = ndimage.gaussian_filter(photons * 1.0 * centres, 1.3)
    noisy, near = detector.capture(4 + spots, np.random.default_rng(1)), ndimage.binary_dilation(centres, iterations=3)
    result = fs.denoise(noisy, noise=fs.simulate(gain=2, read_noise=3, offset=100, correlation=detector.correlation))

    def found(frame):
        """With the threshold that lets four false spots through."""
        heights = np.where(peaks(frame, 0), ndimage.gaussian_filter(frame, 1.3), 0)
        return np.sum(heights[near] > np.sort(heights[~near])[-5])

    assert found(result) >= found(noisy) - 3 >= 54
    assert (result - 108)[near].sum() > 0.6 * 2 * spots[near].sum()


def blank_field(kind, rng):
    """Noisy pixels, their expected value and their model."""
    if kind in ("camera", "colour camera"):
        detector = CAMERA if kind == "camera" else COLOUR_CAMERA
        return detector.capture(np.full((384, 384), 3.0), rng), 106, detector.noise
    photons = 1 if kind == "photomultiplier" else 0.1
    counts = 20 * rng.gamma(2 * rng.poisson(photons, (384, 384)) + 1e-9, 0.5) + rng.normal(0, 3, (384, 384))
    return counts, 20 * photons, NoiseModel(30, 9, 0)


BLANKS = "camera", "colour camera", "photomultiplier", "dim photomultiplier"


@pytest.mark.parametrize("kind", BLANKS)
def test_a_blank_field_gains_no_spots(kind):
    noisy, level, noise = blank_field(kind, np.random.default_rng(2))
    model = fs.simulate().assign(a=noise.a, b=noise.b, offset=noise.offset)
    result = fs.denoise(noisy, noise=model.assign(spectrum=model.spectrum.copy(data=noise.spectrum)))
    for deviations in (2, 3, 4, 5):
        threshold = level + deviations * ndimage.gaussian_filter(noisy, 1.3).std()
        assert peaks(result, threshold).sum() <= peaks(noisy, threshold).sum()


def test_photons_in_the_dark_are_no_spots_under_a_model_of_constant_variance():
    noisy = np.random.default_rng(4).poisson(0.2, (256, 256))
    assert np.mean((restored(noisy, np.full(noisy.shape, 0.2), NoiseModel(0, 0.2, 0)) - 0.2) ** 2) < 2e-3 * 0.2


@pytest.mark.parametrize("kind", BLANKS)
def test_a_perfect_result_gets_next_to_no_noise_back(kind):
    noisy, level, noise = blank_field(kind, np.random.default_rng(3))
    for threshold, most in ((2.0, 4e-3), (2.75, 4e-4)):
        result = restored(noisy, np.full(noisy.shape, level), noise, threshold)
        assert np.mean((result - level) ** 2) < most * noisy.var()

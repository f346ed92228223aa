import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, ndimage
from skimage import metrics

import fmdscale as fs
from fmdscale.kernels.simulation.scenes import draw_scene


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 30000]))
def test_scores_match_scikit_image(height, width, offset):
    rng = np.random.default_rng(height)
    reference = offset + rng.integers(0, 200, (height, width)).astype(float)
    frame = reference + rng.integers(1, 30, reference.shape)
    assert fs.psnr(frame, reference, data_range=255) == pytest.approx(
        metrics.peak_signal_noise_ratio(reference, frame, data_range=255)
    )
    padded = (np.pad(image, 5, mode="edge") for image in (frame, reference))
    expected = metrics.structural_similarity(
        *padded, data_range=255, gaussian_weights=True, use_sample_covariance=False
    )
    assert fs.ssim(frame, reference, data_range=255) == pytest.approx(expected, abs=1e-7)


def test_the_range_defaults_to_the_references_and_nan_is_left_out():
    reference = np.array([[10, 110, np.nan, 50]])
    assert fs.psnr(np.array([[11, 109, 0, np.nan]]), reference) == pytest.approx(40)


def test_a_reference_with_other_labels_is_refused():
    archive = fs.simulate("puncta", fovs=2, captures=2, shape=(16, 16))
    for reference, message in (
        (archive.reference.sel(fov=[2]), "lacks fov=1"),
        (archive.reference.sel(fov=2), "is of fov=2"),
    ):
        with pytest.raises(fs.InputError, match=message):
            fs.psnr(archive.raw, reference)
    np.testing.assert_array_equal(
        fs.psnr(archive.raw, archive.reference.sel(fov=[2, 1])), fs.psnr(archive.raw, archive.reference)
    )


def test_a_reference_on_another_grid_is_refused():
    frame = xr.DataArray(np.eye(4), {"y": np.arange(4) * 1e-7}, ("y", "x"))
    with pytest.raises(fs.InputError, match="other coordinates along y"):
        fs.psnr(frame, frame[::-1])


def test_the_raw_row_of_the_papers_table_is_matched_to_every_digit(data):
    test = fs.open_archive(data / "fmd/test_mix")
    psnr, ssim = (
        score(test.raw, test.reference, data_range=255).mean(["modality", "sample", "fov", "capture"]).values
        for score in (fs.psnr, fs.ssim)
    )
    assert psnr.round(2).tolist() == [27.22, 30.08, 32.86, 36.03, 39.70]
    assert ssim.round(4).tolist() == [0.5442, 0.6800, 0.7981, 0.8892, 0.9487]


def drifting(kind, shifts, photons, side=256):
    rng = np.random.default_rng(0)
    spectrum = fft.fft2(draw_scene(kind, (side + 64, side + 64), rng))
    scenes = [fft.ifft2(ndimage.fourier_shift(spectrum, shift)).real[32:-32, 32:-32] for shift in shifts]
    return rng.poisson(photons * np.maximum(scenes, 0) + 0.2).astype(np.float32)


@pytest.mark.parametrize("kind", ["filaments", "nuclei", "puncta"])
@pytest.mark.parametrize("largest", [0.4, 12])
def test_drift_is_found_to_a_twentieth_of_a_pixel(kind, largest):
    shifts = np.random.default_rng(1).uniform(-largest, largest, (12, 2))
    np.testing.assert_allclose(fs.drift(drifting(kind, shifts, 100)), shifts - shifts.mean(axis=0), atol=0.05)


def test_mere_noise_has_no_drift_and_is_not_moved():
    frames = np.random.default_rng(0).poisson(10, (6, 96, 96))
    assert np.isnan(fs.drift(frames)).all()
    np.testing.assert_array_equal(fs.ground_truth(frames, align=True), fs.ground_truth(frames))


def test_alignment_moves_whole_pixels():
    frames = drifting("membranes", [(-3, 2), (0, 0), (3, -2)], 100, 96)
    moved = [np.roll(frame, shift, (0, 1)) for frame, shift in zip(frames, [(3, -2), (0, 0), (-3, 2)], strict=True)]
    np.testing.assert_allclose(
        fs.ground_truth(frames, align=True)[3:-3, 3:-3], np.mean(moved, axis=0)[3:-3, 3:-3], rtol=1e-6
    )
    np.testing.assert_array_equal(fs.average(frames, 1, align=True)[0, 3:, :-2], frames[0, :-3, 2:])


def test_clipping_is_where_the_data_pile_up():
    rng = np.random.default_rng(0)
    frame = np.rint(rng.normal(2000, 900, (200, 200)))
    clipped = frame.clip(0, 4094)
    assert fs.clipping(clipped.astype(np.uint16)) == np.mean((clipped == 0) | (clipped == 4094))
    assert fs.clipping(frame) == fs.clipping(rng.poisson(0.2, (200, 200))) == 0

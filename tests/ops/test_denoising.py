from functools import partial

import dask
import numpy as np
import pytest
import tifffile
import xarray as xr
from scipy import ndimage
from skimage import data as photographs
from skimage.restoration import denoise_tv_chambolle

import fmdscale as fs

SMALL = fs.simulate(["nuclei", "puncta"], fovs=2, captures=4, shape=(64, 64))


def never(*arguments, **options):
    raise AssertionError("building a result must compute nothing")


def test_building_results_computes_nothing():
    with dask.config.set(scheduler=never):
        raw, noise = SMALL.raw, fs.estimate_noise(SMALL.raw, dim=["fov", "capture"])
        clean = fs.denoise(raw.isel(fov=[1]), noise=noise)
        results = [
            clean,
            fs.psnr(clean, fs.ground_truth(raw, align=True)),
            fs.ssim(fs.average(raw * 2, 2, "circular"), SMALL.reference),
            fs.inverse_anscombe(fs.anscombe(raw, noise), noise),
            fs.estimate_noise(raw, "likelihood", reference=SMALL.reference).a,
            fs.log_likelihood(raw, SMALL.reference, noise),
            fs.check_denoised(raw, fs.denoise(raw)).mean_shift,
            fs.drift(raw),
            fs.clipping(raw),
        ]
    assert all(result.chunks is not None and "sample" in result.coords for result in results)


def test_gaussian_bm3d_reaches_the_reference_implementations_quality():
    clean = photographs.camera().astype(float)
    noisy = clean + np.random.default_rng(0).normal(0, 25, clean.shape)
    scores = [
        fs.psnr(fs.denoise(noisy, "bm3d", noise=(0, 625), profile=p), clean, data_range=255)
        for p in ("default", "fast")
    ]
    assert scores[0] > 29.91 - 0.2 and scores[1] > 29.6


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "f2", "f8", "i8"])
def test_the_pixels_type_changes_nothing(dtype):
    frames = SMALL.raw.values[0, 0, 0]
    np.testing.assert_array_equal(fs.denoise(frames.astype(dtype)), fs.denoise(frames.astype("f4")))


@pytest.mark.parametrize(("scale", "shift"), [(1 / 255, 0), (1e-6, 0), (64, 0), (1, -50), (1, 30000)])
def test_units_change_nothing(scale, shift):
    frames = SMALL.raw.values[0, 0, 0].astype(float)
    difference = (fs.denoise(frames * scale + shift) - shift) / scale - fs.denoise(frames)
    assert np.sqrt(np.mean(difference**2)) < 0.06 * np.std(frames - SMALL.reference.values[0, 0, 0])


def test_a_result_can_be_denoised_again():
    once = fs.denoise(SMALL.raw)
    assert (fs.denoise(once).a < once.a / 2).all()


def test_the_input_is_not_written_to():
    frames = SMALL.raw.values[0, 0, 0].astype(np.float32)
    frames[0, 5, 5] = np.nan
    before = frames.copy()
    fs.denoise(frames)
    np.testing.assert_array_equal(frames, before)


def test_a_noise_model_is_matched_by_label_and_must_cover_the_images():
    noise = fs.estimate_noise(SMALL.raw).compute()
    expected = fs.denoise(SMALL.raw, noise=noise).sel(sample="puncta").compute()
    xr.testing.assert_equal(
        fs.denoise(SMALL.raw.sel(sample="puncta"), noise=noise.isel(fov=[1, 0])).compute(), expected
    )
    with pytest.raises(fs.InputError, match="lacks fov=2"):
        fs.denoise(SMALL.raw, noise=noise.sel(fov=[1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "bm5d"}, "Unknown method 'bm5d'.*bm3d"),
        ({"noise": "guess"}, "Unknown noise estimator"),
        ({"noise": (1,)}, "a pair"),
        ({"noise": (-1, 1)}, "negative variance"),
        ({"noise": (np.nan, 1)}, "finite"),
        ({"method": "bm3d", "profile": "slow"}, "default, fast"),
        ({"method": "fmdnet", "profile": "fast"}, "default, best.*bm3d"),
        ({"images": np.zeros((2, 2, 8, 8))}, "plain array"),
        ({"images": np.zeros((8, 8), complex)}, "real numbers"),
        ({"images": np.zeros((0, 8))}, "empty"),
        ({"images": np.zeros((40, 40, 3))}, "colour image"),
        ({"noise": SMALL.isel(frequency_x=[0])}, "8x8"),
        ({"images": SMALL}, "Dataset"),
        ({"images": np.broadcast_to(np.uint8(0), (20000, 20000))}, "2\\^28"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(fs.InputError, match=message):
        fs.denoise(**{"images": SMALL.raw} | arguments)


def test_a_users_function_sees_unit_noise_and_its_result_comes_back_in_counts():
    seen, data = [], SMALL.sel(sample="nuclei", fov=1).squeeze().compute()

    def total_variation(frame):
        seen.append(np.std(frame - fs.anscombe(data.reference.values, data)))
        return denoise_tv_chambolle(frame, weight=1)

    clean = fs.denoise(data.raw, total_variation, noise=data)
    assert seen == pytest.approx([1] * 4, abs=0.25)
    assert (fs.psnr(clean, data.reference) > fs.psnr(data.raw, data.reference) + 4).all()
    with pytest.raises(fs.InputError, match="returned shape"):
        fs.denoise(data.raw, lambda frame: frame[1:])


def test_a_users_function_resumes_only_with_a_version(tmp_path):
    blur = partial(ndimage.gaussian_filter, sigma=1)
    fs.save(fs.denoise(SMALL.raw, blur), tmp_path / "a.zarr")
    with pytest.raises(fs.StoreError, match="another job"):
        fs.save(fs.denoise(SMALL.raw, blur), tmp_path / "a.zarr")
    assert [fs.save(fs.denoise(SMALL.raw, blur, version="1"), tmp_path / "b.zarr").written for _ in "12"] == [4, 0]


@pytest.mark.parametrize("method", ["ksvd-global", "epll"])
def test_a_prior_learned_from_an_archive_denoises_it(method, tmp_path):
    fs.learn_prior(SMALL.raw, method, tmp_path / "prior.npz", patches=6000, rounds=2)
    frame, truth = SMALL.raw.values[0, 0, 0, 1], SMALL.reference.values[0, 0, 0]
    own = fs.denoise(frame, method, weights=tmp_path / "prior.npz")
    assert fs.psnr(own, truth) > fs.psnr(frame, truth) + 4
    assert not np.array_equal(own, fs.denoise(frame, method))
    with pytest.raises(fs.InputError, match="holds no tables"):
        fs.denoise(frame, "epll" if method != "epll" else "ksvd-global", weights=tmp_path / "prior.npz")


def test_the_checks_notice_a_wrong_model_and_a_shifted_mean():
    data = SMALL.sel(sample="nuclei", fov=1).squeeze().compute()
    checks = fs.check_denoised(data.raw, data.reference.broadcast_like(data.raw), data)
    np.testing.assert_allclose(checks.residual_ratio, 1, atol=0.15)
    brighter = fs.check_denoised(data.raw * 100.0, data.raw * 102.0, (0, 1))
    np.testing.assert_allclose(brighter.mean_shift, 0.02, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["emccd-convallaria", "lysosome-movie-1", "lysosome-movie-2", "scmos-tirf", "two-photon-calcium"]
)
def test_other_microscopes_keep_their_brightness(data, name):
    frames = tifffile.imread(data / "other-microscopes" / f"{name}.tif")
    noise = fs.estimate_noise(frames)
    clean = fs.denoise(frames, noise=noise)
    signal = frames.mean(axis=(-2, -1)) - float(noise.offset)
    np.testing.assert_allclose(clean.mean(axis=(-2, -1), dtype=float) - float(noise.offset), signal, rtol=0.005)
    assert 0.15 < fs.check_denoised(frames, clean, noise).residual_ratio.mean() < 1.2


def test_a_real_stack_gains_eight_decibels(data):
    stack = fs.open_archive(data / "fmd/Confocal_BPAE_B").sel(fov=2)
    assert fs.psnr(fs.denoise(stack.raw), stack.reference, data_range=255).mean() > 43.3

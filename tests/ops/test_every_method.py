"""What must hold for every denoiser."""

from importlib.util import find_spec

import dask
import numpy as np
import pytest
import xarray as xr

import fmdscale as fs
from fmdscale.kernels.denoise.pipeline import denoise_frame
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.ops.methods import METHODS, make_denoiser, options_of

NETWORKS = ("fmdnet", "dncnn", "n2n")
SCENE = (
    fs.simulate("membranes", shape=(96, 80), captures=3, photons=20, offset=100, dtype="uint16")
    .isel(modality=0, sample=0, fov=0)
    .compute()
)
FRAME, NOISE = SCENE.raw.values[0].astype(np.float32), SCENE[["a", "b", "offset"]]


@pytest.fixture(scope="module", params=[*METHODS, "bm3d-fast"])
def method(request, tmp_path_factory):
    name, options = ("bm3d", {"profile": "fast"}) if request.param == "bm3d-fast" else (request.param, {})
    if name in NETWORKS and not find_spec("torch"):
        pytest.skip("needs torch")
    if name in ("dncnn", "n2n"):
        run = tmp_path_factory.mktemp(name)
        fs.train(SCENE.raw, run, name, steps=3, batch=2, crop=32, device="cpu")
        options = {"weights": run / "last.safetensors"}
    return name, options


def denoise(images, method, **more):
    return fs.denoise(images, method[0], **method[1], **more)


def assert_same(one, other, method):
    # Networks run in reduced precision, where the library may sum in another order for another shape.
    np.testing.assert_allclose(one, other, rtol=0, atol=0.02 * FRAME.std() if method[0] in NETWORKS else 0)


def own_methods_only(method):
    if method[0] in ("dncnn", "n2n"):
        pytest.skip("these weights are barely trained")


def test_it_removes_noise_and_keeps_the_mean(method):
    own_methods_only(method)
    clean = denoise(SCENE.raw, method)
    assert clean.dtype == np.float32 and clean.name == "denoised"
    assert (fs.psnr(clean, SCENE.reference) > fs.psnr(SCENE.raw, SCENE.reference) + 3.5).all()
    np.testing.assert_allclose(clean.mean(["y", "x"]) - 100, SCENE.raw.mean(["y", "x"]) - 100, rtol=1e-4)


def test_the_spectrum_helps_with_correlated_noise(method):
    own_methods_only(method)
    data = (
        fs.simulate(
            "nuclei", shape=(96, 96), captures=1, photons=8, read_noise=6, offset=100, correlation=0.6, dtype="uint16"
        )
        .squeeze()
        .compute()
    )
    told, white = (fs.psnr(denoise(data.raw, method, noise=noise), data.reference) for noise in (data, "foi"))
    assert told > white + 3


def test_chunks_cores_and_the_order_of_dimensions_change_nothing(method):
    eager = denoise(SCENE.raw, method)
    np.testing.assert_array_equal(eager, denoise(SCENE.raw, method))
    with dask.config.set(num_workers=3):
        lazy = denoise(SCENE.raw.transpose("x", "capture", "y").chunk(capture=2, y=40, x=33), method)
        assert lazy.dims == ("x", "capture", "y")
        assert_same(lazy.transpose(*eager.dims), eager, method)


@pytest.mark.parametrize("axis", [0, 1])
def test_tiles_leave_no_seam(method, axis, monkeypatch):
    denoiser = make_denoiser(*method)
    long = (
        fs.simulate("filaments", shape=(2 * denoiser.reach + 171, 21), captures=1)
        .raw.values[0, 0, 0, 0]
        .astype(np.float32)
    )
    long[len(long) // 2 - 3 : len(long) // 2 + 9, 4:9] = np.nan
    frame, noise = long.T if axis else long, NoiseModel(3, -11, 4)
    whole = denoise_frame(frame, noise, denoiser)
    monkeypatch.setattr(type(denoiser), "largest_tile", len(long) // 2 + 1)
    assert_same(denoise_frame(frame, noise, denoiser), whole, method)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2), (9, 17), (33, 35)])
def test_any_size_works(method, shape):
    for noise in ("auto", NOISE):
        clean = denoise(FRAME[: shape[0], : shape[1]], method, noise=noise)
        assert clean.shape == shape and np.isfinite(clean).all()


@pytest.mark.parametrize("value", [0, 120.5, 65535, np.nan])
def test_blank_frames_stay_as_they_are(method, value):
    own_methods_only(method)
    blank = np.full((2, 24, 24), value, np.float32)
    np.testing.assert_array_equal(denoise(blank, method), blank)
    np.testing.assert_allclose(
        denoise(blank, method, noise=(2, 4)), blank, rtol=1e-3, atol=1 if method[0] == "fmdnet" else 0.3
    )


def test_holes_stay_where_they_are_and_do_not_spread(method):
    frame = FRAME.copy()
    frame[10, 10], frame[40:60, 30:55], frame[70, 5], frame[80, 70] = np.nan, np.nan, np.inf, -np.inf
    known = np.isfinite(frame)
    clean = denoise(frame, method)
    np.testing.assert_array_equal(clean[~known], frame[~known])
    assert np.std((clean - denoise(FRAME, method))[known]) < 0.2 * np.std(FRAME - SCENE.reference.values)


def test_the_zero_border_of_a_registered_frame_stays_zero_and_dims_nothing(method):
    own_methods_only(method)
    frame = FRAME.copy()
    frame[:, :10] = 0
    clean = denoise(frame, method, noise=NOISE)
    assert (clean[:, :10] == 0).all()
    assert clean[:, 10:16].mean() == pytest.approx(frame[:, 10:16].mean(), abs=0.5)


def test_a_very_bright_spot_does_no_harm(method):
    own_methods_only(method)
    frame = FRAME.copy()
    frame[50:53, 40:43] = 60000
    clean = denoise(frame, method, noise=NOISE)
    np.testing.assert_allclose(clean[50:53, 40:43], 60000, rtol=0.05)
    assert np.std((clean - SCENE.reference.values)[frame < 60000]) < np.std(FRAME - SCENE.reference.values)


def test_an_unknown_option_is_refused_with_the_known_ones(method):
    with pytest.raises(fs.InputError, match=f"no option 'sigma'.*{', '.join(options_of(method[0])) or 'none'}"):
        denoise(xr.DataArray(FRAME, dims=("y", "x")).chunk(), method, sigma=3)

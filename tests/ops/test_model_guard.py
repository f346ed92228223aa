import json
import re

import numpy as np
import pytest
import tifffile
import xarray as xr
from scipy import ndimage

import fmdscale as fs
from fmdscale.cli import main

Y, X = np.mgrid[:128, :128]
LIT = 30 * np.exp(-((Y - 40) ** 2 + (X - 50) ** 2) / 800)  # most of the frame is dark


def captures(photons, count=4, seed=0):
    rng, shape = np.random.default_rng(seed), (count, 128, 128)
    counts = 100 + 2 * rng.poisson(photons, shape) + rng.normal(0, 3, shape)
    return xr.DataArray(counts.round().astype("u2"), dims=("capture", "y", "x"))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("dark", "message"), [(captures(0), "Dark frames"), (captures(0) * 0, "has no a")])
def test_a_model_of_dark_frames_is_refused_for_lit_ones(dark, message, lazy):
    dark, lit = (images.chunk() if lazy else images for images in (dark, captures(LIT)))
    with pytest.raises(fs.InputError, match=f"{message}.*Calibrate on lit frames"):
        fs.denoise(lit, noise=fs.estimate_noise(dark)).compute()


def test_constant_variance_is_taken_where_it_fits_or_is_given_as_a_pair():
    spots = 6 + ndimage.gaussian_filter(3000.0 * ((Y % 32 == 9) & (X % 32 == 9)), 1)
    assert fs.denoise(captures(spots), noise=fs.estimate_noise(captures(6, seed=1)))[:, 20:30].std() < 2
    assert (fs.denoise(captures(LIT), noise=(0, 9)) != captures(LIT)).any()


def test_a_flash_does_not_refuse_a_movies_own_model():
    movie = captures(3, 24)
    movie[13] = captures(40, 1)[0]
    movie = movie.chunk()
    assert fs.denoise(movie, noise=fs.estimate_noise(movie)).compute()[0].std() < 2


@pytest.mark.parametrize(
    ("images", "noise", "said"),
    [
        (captures(LIT)[..., :6], "auto", "128x6 pixels.*could not be estimated.*last two axes"),
        (captures(LIT).chunk(capture=1), (0, 0), "is nil"),
        (captures(LIT), (2, -2000), "dark level above"),
    ],
)
def test_frames_that_stay_as_they_were_get_one_warning(images, noise, said, caplog):
    np.testing.assert_array_equal(fs.denoise(images, noise=noise), images)
    assert len(caplog.messages) == 1
    assert re.search(said, caplog.messages[0])


def test_blank_and_denoised_frames_get_no_warning(caplog):
    fs.denoise(np.zeros((2, 64, 64)))
    fs.denoise(captures(LIT))
    assert caplog.messages == []


def test_the_command_refuses_a_dark_calibration_and_one_with_null(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, photons in (("dark", 0), ("lit", LIT)):
        tifffile.imwrite(f"{name}.tif", captures(photons).values, imagej=True, metadata={"axes": "TYX"})
    main(["noise", "dark.tif", "-o", "dark.json"])
    calibration = json.loads((tmp_path / "dark.json").read_text())
    calibration["models"][0]["a"] = None
    (tmp_path / "null.json").write_text(json.dumps(calibration))
    for name in ("dark", "null"):
        with pytest.raises(SystemExit, match="lit frames"):
            main(["denoise", "lit.tif", f"{name}-clean.tif", "--noise", f"{name}.json"])
        assert not (tmp_path / f"{name}-clean.tif").exists()

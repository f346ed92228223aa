import io
import json
import os
import re
import subprocess
import sys

import numba
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
from skimage.io import imread

import fmdscale as fs
from fmdscale.cli.options import Reading, Running

MOVIE = {"axes": "TYX"}
CAMERA = {"shape": (96, 96), "captures": 6, "photons": 50, "gain": 2, "read_noise": 2, "offset": 100, "dtype": "uint16"}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A still and a drifting sample, of two FOVs each, and one blank stack."""
    still, drifting = (
        fs.simulate("membranes", fovs=2, bleaching=0.02, **CAMERA),
        fs.simulate("filaments", fovs=2, drift=1, **CAMERA),
    )
    blank = xr.full_like(still.raw.isel(fov=[0]), 100).assign_coords(sample=["=blank"])
    fs.save(
        xr.concat([still.raw, drifting.raw, blank], "sample", join="outer"),
        path := tmp_path_factory.mktemp("cli") / "a.zarr",
    )
    return path


def table(result):
    assert result.error is None
    return pd.DataFrame(json.loads(result.out))


def test_the_demo_denoises_scores_and_draws(cli, tmp_path):
    scores = table(cli("demo", tmp_path, "--json"))
    assert (scores.psnr_denoised > scores.psnr_raw + 6).all() and (scores.ssim_denoised > 0.9).all()
    assert {"calcium", "nuclei"} <= set(scores["sample"])
    assert imread(tmp_path / "before-after.png").std() > 10


def test_the_main_job_on_real_data(cli, data, tmp_path):
    source = data / "fmd/Confocal_BPAE_B"
    assert "avg* folders" in cli("ingest", source, tmp_path / "fmd.zarr").err
    assert "2 stacks, 100 frames of 512x512 uint8" in cli("info", tmp_path / "fmd.zarr").out
    plain = xr.open_zarr(tmp_path / "fmd.zarr").raw
    assert plain.dims == ("modality", "sample", "fov", "capture", "y", "x")
    np.testing.assert_array_equal(plain[0, 0, 1, 49], imread(source / "raw/2/HV110_P0500510049.png"))
    assert (
        "Every stack kept its mean"
        in cli("denoise", tmp_path / "fmd.zarr", tmp_path / "clean.zarr", "--select", "fov=2").err
    )
    assert cli("denoise", data / "other-microscopes/scmos-tirf.tif", tmp_path / "clean.tif").error is None
    assert tifffile.imread(tmp_path / "clean.tif").shape == (20, 256, 256)


def test_noise_reports_each_stack_and_goes_on_past_a_blank_one(cli, archive):
    rows = table(cli("noise", archive, "--json", "--offset", 100)).set_index(["sample", "fov"])
    assert len(rows) == 5
    still, drifting, blank = rows.loc["membranes", 1], rows.loc["filaments", 1], rows.loc["=blank", 1]
    assert (still.estimator, drifting.estimator, blank.estimator) == ("stack", "single", "none")
    assert still.a == pytest.approx(2, rel=0.06) and still.drift < 0.2 and abs(still.correlation) < 0.03
    assert still.bleaching == pytest.approx(1 - 0.98**5, abs=0.02)
    assert 2.5 / 2**0.5 - 0.1 < drifting.drift < 2.6 and "moves" in drifting.note
    assert np.isnan(blank.a) and "blank" in blank.note


def test_noise_pools_splits_and_keeps_labels_inert_in_csv(cli, archive):
    assert len(table(cli("noise", archive, "--by", "modality,sample", "--json"))) == 3
    assert len(table(cli("noise", archive, "--per-frame", "--select", "sample=membranes", "--json"))) == 12
    assert "'=blank" in set(pd.read_csv(io.StringIO(cli("noise", archive, "--csv").out))["sample"])


def test_stacks_are_named_with_their_files(cli, tmp_path):
    (tmp_path / "in").mkdir()
    cells = fs.simulate("nuclei", **CAMERA).raw.values[0, 0, 0]
    for name, frames in (("cells", cells), ("dark", 0 * cells)):
        tifffile.imwrite(tmp_path / f"in/{name}.tif", frames, imagej=True, metadata=MOVIE)
    rows = table(cli("noise", tmp_path / "in", "--json"))
    assert dict(zip(rows.source, rows.estimator, strict=True)) == {"in/cells.tif": "stack", "in/dark.tif": "none"}
    assert "source" not in table(cli("noise", tmp_path / "in", "--json", "--by", "sample"))
    assert re.search(r"in/dark.tif, .*fov=2: left as it was", cli("denoise", tmp_path / "in", tmp_path / "out").err)


def test_normalize_gives_the_papers_units(cli, tmp_path):
    fs.save(fs.simulate("nuclei", captures=2), tmp_path / "a.zarr")
    plain, scaled = (table(cli("noise", tmp_path / "a.zarr", "--json", *flag)) for flag in ([], ["--normalize"]))
    np.testing.assert_allclose(scaled[["a", "b", "offset"]], plain[["a", "b", "offset"]] / [255, 255**2, 255])


def test_a_saved_calibration_applies_to_other_data(cli, archive, tmp_path):
    camera, frame = tmp_path / "camera.json", fs.simulate("puncta", seed=5, **CAMERA).raw.values[0, 0, 0, 0]
    tifffile.imwrite(tmp_path / "other.tif", frame)
    cli("noise", archive, "--by", "modality", "-o", camera)
    assert cli("denoise", tmp_path / "other.tif", tmp_path / "clean.tif", "--noise", camera).error is None
    pooled = fs.estimate_noise(fs.open_archive(archive).raw, dim=["sample", "fov", "capture"]).squeeze().compute()
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "clean.tif"), fs.denoise(frame, noise=pooled))
    cli("noise", archive, "-o", camera)
    assert (
        "has no model for sample=other"
        in cli("denoise", tmp_path / "other.tif", tmp_path / "b.tif", "--noise", camera).error
    )
    (mine := tmp_path / "mine.json").write_text("{}")
    assert "is not a calibration" in cli("noise", archive, "-o", mine).error and mine.read_text() == "{}"


def test_denoise_stores_its_checks_and_names_the_stacks_worth_a_look(cli, archive, tmp_path):
    result = cli("denoise", archive, tmp_path / "clean.zarr")
    assert (
        result.error is None
        and "1 stack:" in result.err
        and "=blank, fov=1: left as it was: the frames are blank" in result.err
    )
    stored, raw = (
        fs.open_archive(path).sel(sample="membranes", fov=2).squeeze().compute()
        for path in (tmp_path / "clean.zarr", archive)
    )
    expected = ((stored.denoised - raw.raw) ** 2).mean(["y", "x"]) / (stored.a * raw.raw.mean(["y", "x"]) + stored.b)
    np.testing.assert_allclose(stored.residual_ratio, expected, rtol=1e-4)
    assert abs(stored.mean_shift).max() < 1e-4
    assert (
        "of the noise's variance was removed"
        in cli("denoise", archive, tmp_path / "wrong.zarr", "--noise", "0,0.5", "--method", "bm3d").err
    )


def test_average_mentions_drift_unless_it_aligns(cli, archive, tmp_path):
    result = cli("average", archive, tmp_path / "mean.zarr")
    assert result.err.count("drifts by") == result.err.count("sample=filaments") == 2
    np.testing.assert_allclose(
        fs.open_archive(tmp_path / "mean.zarr").ground_truth, fs.open_archive(archive).raw.mean("capture"), rtol=1e-6
    )
    assert "drifts" not in cli("average", archive, tmp_path / "aligned.zarr", "-n", 3, "--align").err


def test_benchmark_prints_the_papers_table_for_still_stacks_and_gains_for_moving_ones(
    cli, archive, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arguments = ("benchmark", archive, "--fov", 2, "--methods", "raw,bm3d", "--levels", 1, 2, "--by", "sample")
    result = cli(*arguments)
    still, moving = result.out.split("\n\n")
    assert "sample=filaments, fov=2: it moves" in result.err
    assert still.split()[:5] == ["method", "sample", "raw", "avg2", "s/frame"] and "filaments" not in still
    assert "bm3d filaments held-out" in moving and "light needed" in moving
    assert "filaments" not in cli(*arguments, "--against", "mean").out
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["denoise", "{archive}", "out.zarr", "--method", "magic"], "Unknown method 'magic'"),
        (
            ["denoise", "{archive}", "out.zarr", "--method", "nlm", "--profile", "fast"],
            "no option 'profile'. Its options: strength",
        ),
        (["denoise", "{archive}", "out.zarr", "--noise", "1,x"], "a pair"),
        (["denoise", "{archive}", "out.zarr", "--noise", "none.json"], "does not exist"),
        (["denoise", "{archive}", "out.zarr", "--select", "fov=7"], "no fov=7"),
        (["denoise", "{archive}", "out.zarr", "--select", "capture=2-6"], "no capture=2-6"),
        (["denoise", "{archive}", "{archive}", "--overwrite"], "source"),
        (["denoise", "nothing.tif", "out.tif"], "does not exist"),
        (["average", "{archive}", "out.zarr", "-n", "7"], "at least 7 captures"),
        (["denoise", "{archive}", "out.zarr", "--option", "noise=foi"], "the method's own options"),
        (["denoise", "{archive}", "out.zarr", "--offset", "nan"], "--offset is nan"),
        (["average", "{archive}", "out.zarr", "--mode", "bin"], "Give -n"),
        (["noise", "{archive}", "--by", "fov", "--per-frame"], "Give only one of them"),
        (["noise", "{archive}", "-o", "{archive}/camera.json"], "Inputs are never written to"),
        (["noise", "{archive}", "--by", "colour"], "Cannot pool by 'colour'"),
        (["benchmark", "{archive}", "--fov", "all1"], "--fov takes one whole number"),
        (["benchmark", "{archive}", "--levels", "0"], "1 or more"),
        (["benchmark", "{archive}", "--methods", "bm3d", "--weights", "n2n=w.pth"], "not among the methods"),
        (["benchmark", "{archive}"], "no fov=19.*--fov"),
        (["benchmark", "{archive}", "--fov", "1", "--weights", "w.pth"], "NAME=VALUE"),
    ],
)
def test_an_expected_error_is_short_and_writes_nothing(cli, archive, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = cli(*(argument.format(archive=archive) for argument in arguments)).error
    assert re.search(message, error) and len(error.splitlines()) <= 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["a.tif"], "TARGET"), (["a.tif", "-o", "b.tif"], "-o"), (["a.tif", "b.tif", "out/"], "give their folder")],
)
def test_a_wrong_command_line_shows_the_right_one(cli, arguments, cause):
    result = cli("denoise", *arguments)
    first, second = result.err.splitlines()
    assert result.error == "2" and cause in first and "fmdscale denoise SOURCE TARGET" in second


def test_an_interruption_says_how_to_go_on(cli, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Reading, "open", interrupt)
    result = cli("denoise", "a.tif", "b.tif")
    assert result.error == "130" and "the same command" in result.err


def test_a_table_whose_reader_has_left_ends_quietly(archive):
    closed, pipe = os.pipe()
    os.close(closed)
    result = subprocess.run([sys.executable, "-m", "fmdscale", "info", archive], stdout=pipe, stderr=subprocess.PIPE)
    os.close(pipe)
    assert (result.returncode, result.stderr) == (141, b"")


def test_compiling_is_mentioned_once_and_only_when_it_happens(capsys):
    kernels = [numba.njit(lambda: 1), numba.njit(lambda: 2)]
    for mentions in (1, 0):
        with Running().session():
            assert [kernel() for kernel in kernels] == [1, 2]
        assert capsys.readouterr().err.count("Compiling") == mentions


def test_selecting_captures_respaces_them(cli, tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.ones((6, 4, 4), "u2"), imagej=True, metadata={"axes": "TYX", "finterval": 0.5}
    )
    for name, captures in (("even", "0,2,4"), ("uneven", "0,1,4")):
        cli("export", tmp_path / "a.tif", tmp_path / f"{name}.zarr", "--select", f"capture={captures}")
    intervals = [fs.open_archive(tmp_path / f"{name}.zarr").frame_interval.item() for name in ("even", "uneven")]
    np.testing.assert_array_equal(intervals, [1, np.nan])


def test_selecting_captures_recounts_them(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for fov, captures in ((1, 6), (2, 3)):
        tifffile.imwrite(tmp_path / f"in/{fov}.tif", np.ones((captures, 5, 5), "u2"), imagej=True, metadata=MOVIE)
    cli("export", tmp_path / "in", tmp_path / "part.zarr", "--select", "capture=2-4", "--select", "fov=1,2")
    plain = xr.open_zarr(tmp_path / "part.zarr")
    assert plain.captures.values.ravel().tolist() == [3, 1]
    assert plain.raw.where(plain.capture < plain.captures).min() == 1


def test_a_label_that_looks_like_a_range_is_that_label():
    groups = {
        "main": xr.Dataset({"raw": (("sample", "y", "x"), np.ones((4, 1, 1)))}, {"sample": ["1", "1-3", "2", "3"]})
    }
    chosen = [fs.select(groups, sample=text)["main"]["sample"].values.tolist() for text in ("1-3", "1-2")]
    assert chosen == [["1-3"], ["1", "2"]]

import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage

import fmdscale as fs
from fmdscale.studies import movie_scores
from fmdscale.studies.benchmark import summarise

DIM = {"shape": (72, 72), "photons": 10, "offset": 100, "dtype": "uint16"}
MOVIE = fs.simulate("calcium", captures=48, **DIM)


def gain(raw, result, truth):
    return 10 * np.log10(np.mean((raw - truth) ** 2) / np.mean((result - truth) ** 2))


def test_a_movie_is_scored_against_its_reference_beside_raw_frames_and_the_best_average():
    raw, truth = (MOVIE[name].values[0, 0, 0] for name in ("raw", "reference"))
    scores = fs.benchmark(MOVIE, ["bm3d"]).set_index("method")
    assert scores.index.tolist() == ["raw", "average", "bm3d"] and (scores.against == "reference").all()
    averages = {n: gain(raw, fs.average(raw, n), truth) for n in (3, 5, 9, 17, 33)}
    assert scores.window["average"] == max(averages, key=averages.get)
    expected = np.array([0, max(averages.values()), gain(raw, fs.denoise(raw, "bm3d"), truth)])
    assert scores.gain.values == pytest.approx(expected, abs=0.02)
    assert scores.light.values == pytest.approx(10 ** (-expected / 10), rel=0.01)
    assert (scores.psnr - scores.psnr["raw"]).values == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("sample", "planes", "captures"), [("calcium", 1, 64), ("mitochondria", 40, 1)])
def test_held_out_pixels_give_the_true_scores_within_a_decibel(sample, planes, captures):
    data = fs.simulate(sample, planes=planes, captures=captures, **DIM | {"shape": (96, 96), "photons": 40}).compute()
    true, found = fs.benchmark(data), fs.benchmark(data.raw)
    assert set(true.against) == {"reference"} and set(found.against) == {"held-out"} and "fmdnet" in set(found.method)
    assert found.gain.values == pytest.approx(true.gain.values, abs=1)
    assert found.psnr.values == pytest.approx(true.psnr.values, abs=1)


def test_the_command_takes_a_single_file_with_or_without_a_reference(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("raw", "reference"):
        tifffile.imwrite(f"{name}.tif", MOVIE[name].values[0, 0, 0], imagej=True, metadata={"axes": "TYX"})
    text = cli("benchmark", "raw.tif", "--methods", "bm3d").out
    assert "average of" in text and "+/-" in text and "light needed" in text
    rows = json.loads(cli("benchmark", "raw.tif", "--methods", "bm3d", "--reference", "reference.tif", "--json").out)
    assert [row["gain"] for row in rows] == pytest.approx(fs.benchmark(MOVIE, ["bm3d"]).gain.tolist(), abs=1e-3)


def test_where_noise_cannot_be_told_from_the_scene_there_is_no_score():
    raw = fs.simulate("organelles", captures=16, correlation=0.4, **DIM | {"photons": 500}).raw
    scores = fs.benchmark(raw, ["bm3d"]).set_index("method")
    assert scores.loc[["average", "bm3d"], ["gain", "psnr", "light"]].isna().all(axis=None)
    assert summarise(scores.reset_index()).gain.isna().tolist() == [False, True, True]


def test_against_the_mean_each_frame_is_taken_alone():
    still = fs.simulate("nuclei", captures=6, **DIM)
    row = fs.benchmark(still, ["fmdnet"], levels=[1], against="mean", protocol="stack").iloc[0]
    alone = fs.denoise(still.raw, "fmdnet", neighbours=0)
    assert row.psnr == pytest.approx(float(fs.psnr(alone, fs.ground_truth(still.raw)).mean()), abs=0.01)


@pytest.mark.parametrize("captures", [1, 2])
def test_a_plain_array_of_one_or_two_frames_gets_a_lower_bound(captures):
    data = fs.simulate("membranes", captures=captures, **DIM | {"shape": (200, 200)})
    raw, truth = data.raw.values[0, 0, 0], data.reference.values[0, 0, 0]
    found = fs.benchmark(raw, ["bm3d"]).set_index("method").loc["bm3d"]
    assert np.isnan(found.gain) and 0 < gain(raw, fs.denoise(raw, "bm3d"), truth) - found.least_gain < 4


def test_a_short_movie_in_a_ragged_archive_scores_as_it_does_alone(tmp_path):
    for name, length in (("long", 20), ("short", 12)):
        frames = MOVIE.raw.values[0, 0, 0, :length]
        tifffile.imwrite(tmp_path / f"{name}.tif", frames, imagej=True, metadata={"axes": "TYX"})
    options = {"methods": ["raw"], "against": "held-out", "fov": None}
    together, alone = (
        fs.benchmark(path, **options).query("frames == 12") for path in (tmp_path, tmp_path / "short.tif")
    )
    assert len(alone) == 2 and together.psnr.tolist() == pytest.approx(alone.psnr.tolist())


def test_repeated_frames_change_no_score():
    raw = MOVIE.raw.values[0, 0, 0, :12]
    pd.testing.assert_frame_equal(fs.benchmark(raw.repeat(2, axis=0), ["raw"]), fs.benchmark(raw, ["raw"]))


def test_lost_frames_do_not_spoil_plain_averaging():
    raw = MOVIE.raw.values[0, 0, 0, :12]
    with_zeros, without = (fs.benchmark(movie, ["average"]) for movie in (np.insert(raw, [0, 5], 0, axis=0), raw))
    pd.testing.assert_frame_equal(with_zeros.drop(columns="seconds"), without.drop(columns="seconds"))


def test_a_checkpoint_keeps_movies_scores_for_the_same_settings_alone(tmp_path):
    short, path = MOVIE.isel(capture=slice(6)), tmp_path / "scores.jsonl"
    first = fs.benchmark(short, ["bm3d"], checkpoint=path)
    pd.testing.assert_frame_equal(fs.benchmark(short, ["bm3d"], checkpoint=path), first)
    other = fs.benchmark(short, ["bm3d"], checkpoint=path, options={"profile": "fast"})
    assert (other.gain == first.gain).tolist() == [True, True, False]


def test_the_excerpt_of_any_stack_is_small_and_inside_it():
    for z, capture, y, x in np.exp(np.random.default_rng(0).uniform(0, 9, (200, 4))).astype(int).tolist():
        sizes = {"z": z, "capture": capture, "y": y, "x": x}
        parts = movie_scores.excerpt(sizes)
        assert all(0 <= (part.start or 0) < part.stop <= sizes[dim] for dim, part in parts.items())
        assert np.prod([len(range(sizes[dim])[part]) for dim, part in parts.items()]) <= 2**23


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"against": "luck"}, "Unknown truth"),
        ({"methods": ["bm3d"], "noise": "guess"}, "Unknown noise estimator"),
        ({"against": "reference"}, "has no reference"),
        ({"against": "held-out", "reference": MOVIE.reference}, "is not used"),
        ({"reference": np.zeros((5, 72, 72))}, "5 along capture"),
    ],
)
def test_a_truth_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(fs.InputError, match=message):
        fs.benchmark(MOVIE.raw, **{"methods": ["raw"]} | arguments)


def test_a_result_that_lost_the_scene_gets_no_held_out_score():
    rng = np.random.default_rng(0)
    light = 20 + ndimage.gaussian_filter(500.0 * rng.poisson(0.06, (1, 8, 96, 96)), 0.6, axes=(2, 3))
    raw, too_high = rng.poisson(light), (0, float(light.var()))
    assert movie_scores.score_movie(raw, light, method="bm3d", noise=too_high).gain < -10
    for method in ("bm3d", "average"):
        score = movie_scores.score_movie(raw, method=method, noise=too_high)
        assert score.frames == 8 and np.isnan([score.gain, score.least_gain, score.psnr]).all()

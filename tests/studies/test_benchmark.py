import numpy as np
import pandas as pd
import pytest
from skimage.metrics import peak_signal_noise_ratio

import fmdscale as fs
from fmdscale.ops import methods
from fmdscale.studies import benchmark, still_scores

ARCHIVE = fs.simulate(["nuclei", "membranes"], fovs=2, captures=5, shape=(64, 64))


@pytest.mark.parametrize("protocol", ["single", "stack"])
def test_scores_are_those_of_circular_averages_against_the_mean(protocol):
    row = fs.benchmark(ARCHIVE, ["bm3d"], levels=[2], fov=2, protocol=protocol).query("sample == 'nuclei'").iloc[0]
    frames = ARCHIVE.raw.sel(sample="nuclei", fov=2).values[0].astype(float)
    stack = fs.estimate_noise(frames)
    noise = "auto" if protocol == "single" else stack.assign(a=stack.a / 2, b=stack.b / 2)
    clean = [
        fs.denoise(frame, "bm3d", noise=noise).clip(0, 255) for frame in (frames + np.roll(frames, -1, axis=0)) / 2
    ]
    assert row.psnr == pytest.approx(
        np.mean([peak_signal_noise_ratio(frames.mean(axis=0), c, data_range=255) for c in clean]), abs=1e-4
    )
    assert row.frames == 5 and row.seconds > 0


def test_an_interrupted_benchmark_resumes(tmp_path, monkeypatch):
    options = {"levels": [1], "fov": 1, "checkpoint": tmp_path / "scores.jsonl"}
    whole = fs.benchmark(ARCHIVE, ["bm3d"], **options)
    options["checkpoint"].write_text(options["checkpoint"].read_text()[:-9])
    scored, score = [], still_scores._score
    monkeypatch.setattr(still_scores, "_score", lambda *parts, **more: scored.append(1) or score(*parts, **more))
    pd.testing.assert_frame_equal(
        fs.benchmark(ARCHIVE, ["bm3d"], **options).drop(columns="seconds"), whole.drop(columns="seconds")
    )
    assert len(scored) == 5
    monkeypatch.setattr(still_scores, "__version__", "a later one")
    fs.benchmark(ARCHIVE, ["bm3d"], **options)
    assert len(scored) == 5 + 10


@pytest.mark.parametrize("content", [b"my notes", b"II*\0\xfe"])
def test_another_file_is_not_taken_for_a_checkpoint(tmp_path, content):
    (path := tmp_path / "mine").write_bytes(content)
    with pytest.raises(fs.InputError, match="not a benchmark's checkpoint"):
        fs.benchmark(ARCHIVE, ["raw"], levels=[1], fov=1, checkpoint=path)
    assert path.read_bytes() == content


def test_a_new_method_needs_only_its_line_in_the_table(monkeypatch):
    monkeypatch.setattr(methods, "METHODS", {"newcomer": methods.METHODS["nlm"]})
    assert fs.benchmark(ARCHIVE, levels=[1], fov=1)["method"].unique().tolist() == ["raw", "newcomer"]


def test_a_colour_image_scores_as_the_mean_of_its_channels():
    colour = ARCHIVE.raw.rename(sample="channel")
    expected = fs.psnr(colour, fs.ground_truth(colour), data_range=255).sel(fov=1).mean()
    assert benchmark.summarise(fs.benchmark(colour, ["raw"], levels=[1], fov=1)).psnr.item() == pytest.approx(
        float(expected)
    )


def test_bm3d_passes_the_papers_row_on_the_mixed_test_set(data):
    assert benchmark.summarise(fs.benchmark(data / "fmd/test_mix", ["bm3d"], levels=[1])).psnr.item() > 33.9

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from safetensors.numpy import load

import fmdscale as fs
from fmdscale.kernels.denoise.base import ContextDenoiser
from fmdscale.kernels.noise.model import NoiseModel

torch = pytest.importorskip("torch")

from fmdscale.nets import movie_training, sampler  # noqa: E402
from fmdscale.nets.settings import choose_settings  # noqa: E402
from fmdscale.nets.weights import decode_weights  # noqa: E402
from fmdscale.training.run_folder import RunFolder  # noqa: E402

ARCHIVE = fs.simulate("nuclei", fovs=3, captures=4, shape=(64, 64), photons=6)
BUNDLED = Path(fs.__file__).parent / "weights/fmdnet.safetensors"
TINY = {"batch": 2, "crop": 32, "device": "cpu"}


def weights_of(run):
    return torch.load(io.BytesIO((run / "state.pt").read_bytes()), "cpu")["model"]


def test_a_network_learns_from_noisy_captures_alone(cli, tmp_path):
    fs.save(ARCHIVE, tmp_path / "a.zarr")
    result = cli(
        "train", tmp_path / "a.zarr", tmp_path / "run", "--model", "n2n", "--steps", 80, "--batch", 4, "--crop", 32
    )
    assert result.error is None and "FOV 3 is held out" in result.err
    assert {"best.safetensors", "last.safetensors", "log.csv", "curve.png"} < {
        file.name for file in (tmp_path / "run").iterdir()
    }
    held = ARCHIVE.sel(fov=3).compute()
    clean = fs.denoise(held.raw, "n2n", weights=tmp_path / "run/best.safetensors")
    assert fs.psnr(clean, held.reference).mean() > fs.psnr(held.raw, held.reference).mean() + 3


def test_fine_tuning_starts_from_the_bundled_weights_and_keeps_to_its_time(tmp_path):
    log = fs.train(ARCHIVE, tmp_path, minutes=0.005, **TINY)
    assert log.seconds.iloc[-2] < 0.3 <= log.seconds.iloc[-1]
    held = ARCHIVE.sel(fov=3).compute()
    scores = [
        fs.psnr(fs.denoise(held.raw, "fmdnet", weights=w), held.reference).mean()
        for w in (None, tmp_path / "best.safetensors")
    ]
    assert scores[1] > scores[0] - 0.3


def test_a_run_that_is_cut_off_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "_POOL_BYTES", 1)  # as if the archive were larger than memory
    monkeypatch.setattr(sampler, "_PASSES_PER_POOL", 0)
    fs.train(ARCHIVE, tmp_path / "whole", "dncnn", steps=5, **TINY)
    write = RunFolder.write

    def dying(folder, name, content):
        if name == "state.pt" and len(folder.read_log()) == 4:
            raise KeyboardInterrupt
        write(folder, name, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "write", dying)
        fs.train(ARCHIVE, tmp_path / "cut", "dncnn", steps=5, **TINY)
    assert fs.train(ARCHIVE, tmp_path / "cut", "dncnn", steps=5, **TINY).step.tolist() == [0, 1, 2, 3, 4, 5]
    torch.testing.assert_close(weights_of(tmp_path / "cut"), weights_of(tmp_path / "whole"), rtol=0, atol=0)
    with pytest.raises(fs.StoreError, match="differs in steps"):
        fs.train(ARCHIVE, tmp_path / "cut", "dncnn", steps=6, **TINY)


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_pairs_share_no_capture_and_match_in_brightness(preset):
    # Each capture has its own pixel in every 8x8 cell, and they bleach.
    marks = np.eye(64)[:40].reshape(40, 8, 8) * np.linspace(1, 0.7, 40)[:, None, None]
    frames = np.float32(100 + 1000 * np.tile(marks, (1, 4, 4)))
    settings = choose_settings("n2n", preset, False, crop=32)
    source = sampler.Sampler(
        [sampler.Scene(lambda: frames, NoiseModel(16, -1600, 100), frames.size)], settings, torch.device("cpu")
    )
    noisy, target, noise = source.batch(0, range(100))
    levels = (noisy > 100.01).sum((1, 2, 3)) // 16
    assert set(levels.tolist()) == {1, 2, 4, 8, 16}
    assert not ((noisy > 100.01) & (target > 100.01)).any()
    torch.testing.assert_close(noisy.mean((1, 2, 3)), target.mean((1, 2, 3)), rtol=1e-5, atol=0)
    torch.testing.assert_close(noise.a.flatten(), 16 / levels)
    assert ((target > 100.01).sum((1, 2, 3)) // 16 == (levels if preset == "paper" else 40 - levels)).all()


def test_moving_stacks_are_left_out_with_a_line(cli, tmp_path):
    moving = fs.simulate("filaments", fovs=3, captures=4, shape=(64, 64), drift=2, photons=60)
    fs.save(xr.concat([ARCHIVE.raw, moving.raw], "sample"), tmp_path / "a.zarr")
    result = cli("train", tmp_path / "a.zarr", tmp_path / "run", "--steps", 1, "--batch", 1, "--crop", 32)
    assert result.error is None and result.err.count("it moves") == result.err.count("sample=filaments") == 3
    with pytest.raises(fs.InputError, match="nothing to train on"):
        fs.train(moving, tmp_path / "other", branch="frame", steps=1)


def changed_branches(run):
    tuned, bundled = (load(file.read_bytes()) for file in (run / "last.safetensors", BUNDLED))
    return {"context" if "context." in name else "frame" for name in tuned if (tuned[name] != bundled[name]).any()}


@pytest.mark.parametrize(
    ("data", "branch"),
    [
        (ARCHIVE, "frame"),
        (fs.simulate("calcium", captures=60, shape=(96, 96)), "context"),
        (fs.simulate("nuclei", captures=101, shape=(64, 32)), "context"),
        (fs.simulate("nuclei", captures=1, planes=12, shape=(64, 64)), "context"),
    ],
    ids=["still", "active", "long", "volume"],
)
def test_the_data_decides_which_branch_of_fmdnet_learns(data, branch, tmp_path):
    log = fs.train(data, tmp_path, steps=1, **TINY)
    assert changed_branches(tmp_path) == {branch} and np.isfinite(log.psnr).all()


@pytest.mark.parametrize("correlation", [0, 0.4])
def test_the_loss_on_a_movie_ranks_denoisers_as_the_truth_does(correlation):
    data = fs.simulate("organelles", captures=6, shape=(192, 192), photons=20, correlation=correlation, dtype="float32")
    data = data.squeeze().compute()
    noise = NoiseModel(*(data[name].values[()] for name in ("a", "b", "offset", "spectrum")))
    movie, unit = movie_training.AlignedMovie(data.raw.values, noise), ContextDenoiser.unit(noise)
    examples = [movie.example(i, np.s_[0:192, 0:192]) for i in range(6)]
    batch = movie_training.Example(*map(torch.stack, zip(*examples, strict=True)))
    truth = torch.tensor((data.reference.values[:, None] - noise.offset) / unit)
    objective = movie_training.MovieObjective(*decode_weights(BUNDLED.read_bytes(), ""), [], torch.device("cpu"))
    for size in (1, 3, 5):
        objective.restore = lambda frame, _, size=size: torch.nn.functional.avg_pool2d(
            frame, size, 1, size // 2, False, False
        )
        noisier = batch.frame + movie_training._PROBE * movie_training.simulated_noise(batch, 1)
        error = (objective.restore(noisier, None) - truth).square().mean() / (batch.frame - truth).square().mean()
        assert objective(batch, movie_training.simulated_noise(batch, 0)).item() == pytest.approx(
            error.item(), abs=0.07
        )


def test_training_that_goes_astray_on_a_movie_hands_back_the_starting_weights(tmp_path):
    log = fs.train(fs.simulate("diffusion", captures=24, shape=(96, 64)), tmp_path, steps=3, learning_rate=0.02, **TINY)
    assert log.psnr.iloc[-1] < log.psnr.iloc[0] - 1
    best, bundled = (load(file.read_bytes()) for file in (tmp_path / "best.safetensors", BUNDLED))
    assert all((best[name] == bundled[name]).all() for name in bundled)


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_good_weights(tmp_path):
    with pytest.raises(fs.FmdscaleError, match="turned NaN"):
        fs.train(ARCHIVE, tmp_path, "n2n", steps=8, learning_rate=1e30, **TINY)
    assert np.isfinite(fs.denoise(ARCHIVE.raw[0, 0, 0, 0].values, "n2n", weights=tmp_path / "best.safetensors")).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": ARCHIVE.isel(capture=[0])}, "at least 2 captures"),
        ({"source": {"test_mix": ARCHIVE}}, "scoring only"),
        ({"source": ARCHIVE.isel(y=slice(20))}, "at least 32 pixels"),
        ({"model": "unet"}, "Unknown model"),
        ({"minutes": -1}, "positive"),
        ({"held_out": 9}, "FOV 9 cannot be held out"),
        ({"workers": 2}, "needs a cluster"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path):
    with pytest.raises(fs.FmdscaleError, match=message):
        fs.train(**{"source": ARCHIVE, "run_dir": tmp_path, "model": "n2n"} | arguments)


def test_a_folder_with_other_files_is_not_used(tmp_path):
    (tmp_path / "log.csv").write_text("mine")
    with pytest.raises(fs.StoreError, match="not empty"):
        fs.train(ARCHIVE, tmp_path, steps=1, **TINY)


def test_without_torch_the_error_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; from fmdscale.cli import main; main(['train', 'a', 'b'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (
        result.returncode == 1
        and result.stderr.strip().endswith("pip install 'fmdscale[torch]'")
        and "Traceback" not in result.stderr
    )

import io
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import fmdscale as fs
from fmdscale.kernels.noise.model import NoiseModel

torch = pytest.importorskip("torch")

from fmdscale.nets import sampler  # noqa: E402
from fmdscale.nets.settings import choose_settings  # noqa: E402
from fmdscale.training.run_folder import RunFolder  # noqa: E402

ARCHIVE = fs.simulate("nuclei", fovs=3, captures=4, shape=(64, 64), photons=6)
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
        [sampler.Block(lambda: frames, NoiseModel(16, -1600, 100), frames.size)], settings, torch.device("cpu")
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
        fs.train(moving, tmp_path / "other", steps=1)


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

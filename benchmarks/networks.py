"""Our inference against a plain float32 eager loop, and how busy the sampler keeps the device.

    python -m benchmarks.networks [cpu|cuda]

On the CPU both sides get one core. Frames come from memory and go back to it on both sides.
"""

import sys
import tempfile

import dask
import numpy as np
import torch

import fmdscale as fs
from benchmarks.common import data, seconds, show
from fmdscale.io.storage.location import Location
from fmdscale.nets.settings import choose_settings
from fmdscale.nets.training import Trainer, TrainingData
from fmdscale.nets.weights import decode_weights
from fmdscale.training.data import split_data
from fmdscale.training.run_folder import RunFolder

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
on_gpu = device.type == "cuda"


def wait():
    if on_gpu:
        torch.cuda.synchronize()


@torch.no_grad()
def eager(model, frames):
    out = np.empty(frames.shape, np.float32)
    for i, frame in enumerate(frames):
        scaled = torch.from_numpy(frame).to(device)[None, None] / 255 - 0.5
        out[i] = ((model(scaled) + 0.5) * 255).cpu().numpy()
    wait()
    return out


def inference():
    frames = fs.simulate("filaments", shape=(512, 512), captures=2).raw.values[0, 0, 0].astype(np.float32)
    frames = np.tile(frames, (128 if on_gpu else 1, 1, 1))
    rows, plain = [], {}
    for method in ("dncnn", "n2n", "fmdnet"):
        options = {"noise": (3, -11)}
        if method != "fmdnet":
            options = {"weights": data("fmd-checkpoints", f"{method}.pth")}
            model = decode_weights(options["weights"].read_bytes(), method)[0].eval().to(device)
            plain[method] = seconds(lambda model=model: eager(model, frames), 3) / len(frames)
        ours = seconds(lambda m=method, o=options: fs.denoise(frames, m, device=device.type, **o)) / len(frames)
        against = "n2n" if method == "fmdnet" else method
        row = {"method": method, "ours, ms": 1e3 * ours, "against": f"eager {against}", "its ms": 1e3 * plain[against]}
        rows.append(row | {"ratio": plain[against] / ours})
    show(f"A 512x512 frame on {torch.cuda.get_device_name() if on_gpu else 'one core'}", rows)


def sampler():
    archive = fs.simulate("filaments", fovs=2, shape=(512, 512), captures=32)
    split, rows, steps = split_data({"main": archive}, None), [], 40 if on_gpu else 4
    cases = [("dncnn", "default"), ("n2n", "default"), ("fmdnet", "default")] + on_gpu * [
        ("dncnn", "paper"),
        ("n2n", "paper"),
    ]
    for model, preset in cases:
        settings = choose_settings(model, preset, on_gpu)
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(
                settings, TrainingData(split.training, [], 255, None), RunFolder(Location.of(folder)), device
            )

        def run(fixed, trainer=trainer, places=range(settings.batch)):
            for step in range(steps):
                trainer.train_on(fixed or trainer.sampler.batch(step, places), 0.0)
            wait()

        ready = trainer.sampler.batch(0, range(settings.batch))
        alone, fed = (seconds(lambda fixed=fixed: run(fixed)) / steps for fixed in (ready, None))
        rows.append(
            {
                "model": model,
                "preset": preset,
                "step, ms": 1e3 * alone,
                "with the sampler": 1e3 * fed,
                "busy": alone / fed,
            }
        )
    show("Training steps on a batch that is ready, and fed by the sampler", rows)


if not on_gpu:
    torch.set_num_threads(1)
    dask.config.set(num_workers=1)
inference()
sampler()

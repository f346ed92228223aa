"""Train fmdnet's bundled weights.

    python recipes/networks/train_fmdnet.py DATA fmdnet.safetensors --minutes 9

DATA holds `clean` (training scenes), and `fmd-pairs` and `fmd/Confocal_BPAE_B` (validation only).
"""

import argparse
from pathlib import Path

import numpy as np
import tifffile
import torch
from detectors import Microscopes, smooth_variance
from fitting import fit
from scenes import Dice, crowded_scenes, load_scenes
from skimage.io import imread

from fmdscale.kernels.estimators.blind import measure_noise
from fmdscale.kernels.estimators.fitting import fit_noise
from fmdscale.nets.fmdnet import FmdNet, NoiseBatch
from fmdscale.nets.weights import decode_weights, encode_weights, spec_of


def validation_pairs(data):
    for path in sorted(Path(data, "fmd-pairs/raw").iterdir()):
        yield path.stem, tifffile.imread(path), tifffile.imread(path.parents[1] / "gt" / path.name)
    stack = np.stack([imread(path) for path in sorted(Path(data, "fmd/Confocal_BPAE_B/raw/2").iterdir())])
    for n in (1, 4, 16):
        yield f"avg{n}", np.rint(stack[20 : 20 + n].mean(axis=0)), stack.mean(axis=0)


def validator(model, data, device):
    def tensor(values):
        return torch.tensor(np.array(values), dtype=torch.float32, device=device)[:, None]

    names, noisy, clean = zip(*validation_pairs(data), strict=True)
    models = [fit_noise([measure_noise(frame[None, None], "single")]).noise for frame in noisy]
    a, b, _, spectrum = map(tensor, zip(*models, strict=True))
    noise, noisy, clean = (
        NoiseBatch(a[..., None, None], b[..., None, None], spectrum[:, 0]),
        tensor(noisy),
        tensor(clean),
    )

    @torch.no_grad()
    def validate():
        errors = (model.restore(noisy, noise).clamp(0, 255) - clean).square().mean((1, 2, 3))
        return " ".join(
            f"{name} {10 * np.log10(255**2 / e):.2f}" for name, e in zip(names, errors.tolist(), strict=True)
        )

    return validate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--start", type=Path, help="weights to go on from")
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--side", type=int, default=160)
    parser.add_argument("--scenes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = decode_weights(options.start.read_bytes(), options.start)[0] if options.start else FmdNet()
    model.to(device, memory_format=torch.channels_last)
    scenes = torch.cat([load_scenes(options.data, options.scenes, 0.3), crowded_scenes(options.scenes)])
    microscopes = Microscopes(scenes.to(device), Dice(options.batch, device), options.side)

    def loss():
        noisy, clean, noise = microscopes.batch()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            errors = (model.restore(noisy, noise) - clean).square()
        # Both are PSNRs. The second weighs pixels by their noise, so that dark areas count too.
        plain = errors.mean((1, 2, 3)) / (noisy - clean).square().mean((1, 2, 3))
        weighted = (errors / smooth_variance(clean, noise)).mean((1, 2, 3))
        return (0.8 * (plain + 0.01).log() + 0.2 * (weighted + 0.01).log()).mean()

    def report(validate=validator(model, options.data, device)):  # noqa: B008
        options.output.write_bytes(encode_weights(model, spec_of("fmdnet", model), half=True))
        return validate()

    fit(model, loss, options.minutes, options.rate, report)


if __name__ == "__main__":
    main()

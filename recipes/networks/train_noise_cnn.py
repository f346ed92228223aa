"""Train the bundled weights of the `cnn` noise estimator.

    python recipes/networks/train_noise_cnn.py real.npz noise-cnn.safetensors --minutes 1

It learns from fmdnet's scenes and from scikit-image's sample photographs, never from BSDS.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from fitting import fit
from scenes import Dice, as_scene, mixed_scenes, photographs, warped_crops

from fmdscale.nets.noise_cnn import CROP, NoiseCnn
from fmdscale.nets.weights import encode_weights, spec_of


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", help="from prepare_real_data.py")
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    everyday = torch.from_numpy(np.stack([as_scene(image) for image in photographs()] * 16))[:, None]
    scenes = torch.cat([mixed_scenes(np.load(options.real)["scenes"], 100, 0.3), everyday]).to(device)
    model, dice = NoiseCnn().to(device, memory_format=torch.channels_last), Dice(options.batch, device)

    def loss():
        clean = warped_crops(scenes, dice, CROP) + dice.log_uniform(0.005, 0.3)
        a, deviation = dice.log_uniform(0.001, 1), dice.log_uniform(0.004, 0.2)
        noisy = a * torch.poisson(clean / a) + deviation * dice.normal(CROP, CROP)
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            levels, log_variances = model(noisy)
        true = (a.flatten(1) * levels.clamp(min=0) + deviation.flatten(1) ** 2).log()
        return torch.nn.functional.smooth_l1_loss(log_variances, true, beta=0.05)

    fit(list(model.parameters()), loss, options.minutes, 2e-3, lambda: "")
    options.output.write_bytes(encode_weights(model, spec_of("noise-cnn", model), half=True))


if __name__ == "__main__":
    main()

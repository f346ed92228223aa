"""Train one branch of fmdnet's bundled weights, and keep the other.

    python recipes/networks/train_fmdnet.py real.npz fmdnet.safetensors --branch context --start WEIGHTS --minutes 15

`prepare_real_data.py` makes `real.npz`.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from fitting import fit
from scenes import Dice, crowded_scenes, mixed_scenes
from tasks import FramesInContext, LoneFrames

from fmdscale.nets.fmdnet import FmdNet
from fmdscale.nets.weights import decode_weights, encode_weights, spec_of

BRANCHES = {"frame": LoneFrames, "context": FramesInContext}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real")
    parser.add_argument("output", type=Path)
    parser.add_argument("--branch", choices=BRANCHES, required=True)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--start", type=Path, help="weights to go on from")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--scenes", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    random.seed(options.seed)
    real = dict(np.load(options.real))
    scenes = torch.cat([mixed_scenes(real["scenes"], options.scenes, 0.3), crowded_scenes(options.scenes)])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = FmdNet(with_context=True)
    if options.start:
        start = decode_weights(options.start.read_bytes(), options.start)[0]
        model.load_state_dict(start.state_dict(), strict=False)
    model.to(device, memory_format=torch.channels_last)
    task = BRANCHES[options.branch](model, scenes.to(device), real, Dice(options.batch, device), options.side)

    def report():
        options.output.write_bytes(encode_weights(model, spec_of("fmdnet-context", model), half=True))
        return task.validate()

    print("at the start:", task.validate(), flush=True)
    fit(task.weights, task.loss, options.minutes, options.rate, report, task.before_step)


if __name__ == "__main__":
    main()

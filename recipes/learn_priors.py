"""Learn the bundled tables of `ksvd-global` and `epll`.

    python recipes/learn_priors.py DATA fmdscale/weights

The examples are fmdnet's clean scenes (drawn ones, and DATA/clean), stabilised at many light levels.
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent / "networks"))

from scenes import Dice, load_scenes, random_scenes

from fmdscale.kernels.methods.patches import sample_patches
from fmdscale.training.learn_prior import write_prior

data, folder = sys.argv[1:]
torch.manual_seed(0)
rng, scenes, dice = np.random.default_rng(0), load_scenes(data, 100, 0.3), Dice(50, "cpu")
patches = []
for _ in range(16):
    photons = dice.log_uniform(5, 3000) * random_scenes(scenes, dice, 128, soft=dice.chance(0.3))
    patches += [sample_patches(image, 500, rng) for image in 2 * np.sqrt(photons.numpy()[:, 0] + 3 / 8)]
patches = rng.permutation(np.concatenate(patches))
write_prior(patches[:200_000], "ksvd-global", Path(folder, "ksvd-global.npz"))
write_prior(patches, "epll", Path(folder, "epll.npz"))

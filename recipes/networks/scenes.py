"""Clean training scenes: drawn ones, bright real images and photographs, varied on the device."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import skimage
import torch
from scipy import ndimage
from textures import TEXTURES
from torch.nn import functional

from fmdscale.kernels.simulation.scenes import SCENES, draw_scene

SIDE = 512
PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel", "rocket")


def _drawn(seed):
    rng = np.random.default_rng([1, seed])
    return draw_scene(list(SCENES)[seed % len(SCENES)], (SIDE, SIDE), rng, rng.uniform(0.55, 1.1))


def as_scene(image):
    """Mirrored or cut to the common size, from 0 to about 1."""
    image = np.pad(image, [(0, max(SIDE - size, 0)) for size in image.shape], mode="symmetric")[:SIDE, :SIDE]
    low, high = np.quantile(image, [0.005, 0.9995])
    return np.maximum((image - low) / (high - low), 0).astype(np.float32)


def _textured(seed):
    rng = np.random.default_rng([2, seed])
    texture = TEXTURES[seed % len(TEXTURES)](rng, (SIDE // 2, SIDE // 2))
    return as_scene(ndimage.gaussian_filter(texture, rng.uniform(0.45, 1.0)))


def binned(image):
    height, width = (size // 2 for size in image.shape)
    return image[: 2 * height, : 2 * width].reshape(height, 2, width, 2).mean(axis=(1, 3))


def photographs():
    return [np.atleast_3d(getattr(skimage.data, name)()).mean(axis=-1) for name in PHOTOGRAPHS]


def _in_parallel(draw, count):
    with ProcessPoolExecutor() as pool:
        return list(pool.map(draw, range(count), chunksize=8))


def mixed_scenes(real, drawn, real_share):
    """Drawn scenes, and the real ones repeated until they have their share."""
    repeats = max(round(drawn * real_share / (1 - real_share) / len(real)), 1)
    return torch.from_numpy(np.stack(_in_parallel(_drawn, drawn) + list(real) * repeats))[:, None].float()


def crowded_scenes(count):
    """Textures, and a quarter as many photographs, as positives and negatives that are mostly dark."""
    darkened = [as_scene(sign * binned(image)) ** 2 for image in photographs() for sign in (1, -1)]
    scenes = _in_parallel(_textured, count) + darkened * round(count / 4 / len(darkened))
    return torch.from_numpy(np.stack(scenes))[:, None]


class Dice:
    """A random number for each image of a batch. Nothing here waits for the device."""

    def __init__(self, count, device):
        self.count, self.device = count, device

    def uniform(self, low=0.0, high=1.0):
        return low + (high - low) * torch.rand(self.count, 1, 1, 1, device=self.device)

    def log_uniform(self, low, high):
        return self.uniform(np.log(low), np.log(high)).exp()

    def normal(self, height=1, width=1):
        return torch.randn(self.count, 1, height, width, device=self.device)

    def chance(self, probability):
        return (self.uniform() < probability).float()

    def field(self, side, cells):
        """Smooth noise, with this many features across."""
        return functional.interpolate(self.normal(cells, cells), size=(side, side), mode="bicubic")


def filter_each(images, kernels):
    """The planes of each image, ``(n, plane, y, x)``, with that image's own kernel."""
    down, across = (size // 2 for size in kernels.shape[-2:])
    padded = functional.pad(images, (across, across, down, down), mode="reflect")
    return functional.conv2d(padded.transpose(0, 1), kernels, groups=len(images)).transpose(0, 1)


def gaussian(sigma, radius):
    taps = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, device=sigma.device) / sigma) ** 2)
    return taps / taps.sum(dim=-1, keepdim=True)


def blur(images, sigma, radius=8):
    taps = gaussian(sigma, radius)
    return filter_each(filter_each(images, taps), taps.transpose(-1, -2))


def warped_crops(scenes, dice, side):
    """Turned, mirrored, stretched and zoomed."""
    angle, zoom = dice.uniform(0, 2 * np.pi), dice.log_uniform(0.55, 1.6) * side / SIDE
    stretch, mirror = dice.log_uniform(0.85, 1.18), 1 - 2 * dice.chance(0.5)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    rows = [cos * stretch, -sin * stretch, dice.uniform(-0.7, 0.7), mirror * sin, mirror * cos, dice.uniform(-0.7, 0.7)]
    grid = functional.affine_grid(torch.cat(rows, dim=1).view(-1, 2, 3), (dice.count, 1, side, side), False)
    chosen = scenes[torch.randint(len(scenes), (dice.count,), device=scenes.device)]
    return functional.grid_sample(chosen, grid, "bicubic", "reflection", False).clamp(min=0)


def streaks(dice, side):
    """Noise drawn out along a slowly turning direction, like fibres too fine to tell apart."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, side, device=dice.device)] * 2, indexing="ij")
    angle = dice.uniform(0, np.pi)
    across = angle.cos() * x + angle.sin() * y + dice.uniform(0, 0.15) * dice.field(side, 3)
    along = (angle.cos() * y - angle.sin() * x) / dice.log_uniform(4, 25)
    grid = torch.stack([across, along], dim=-1)[:, 0] * dice.uniform(0.2, 0.6)
    return functional.grid_sample(dice.normal(side, side), grid, "bicubic", "reflection", False)


def random_scenes(scenes, dice, side, soft):
    """`soft` is 1 for the images that are blurred and hazy, as in wide-field microscopy."""
    x = warped_crops(scenes, dice, side) ** dice.log_uniform(0.75, 1.4)
    x = x + dice.chance(0.4) * dice.log_uniform(0.05, 0.8) * warped_crops(scenes, dice, side)
    # Real labelling is uneven down to the size of the point-spread function.
    grain = dice.uniform(0, 0.22) * dice.field(side, side * 2 // 3) + dice.uniform(0, 0.2) * dice.field(side, side // 3)
    grain = dice.chance(0.75) * (grain + dice.uniform(0, 0.15) * dice.field(side, side // 7))
    grain = grain + dice.chance(0.3) * dice.uniform(0.05, 0.4) * streaks(dice, side)
    x = x * torch.exp(grain + dice.uniform(0, 0.4) * dice.field(side, 6))
    sigma = torch.lerp(0.2 + dice.chance(0.4) * dice.uniform(0.15, 0.7), dice.log_uniform(0.6, 2.6), soft)
    x = blur(x, sigma)
    haze = functional.interpolate(
        blur(functional.avg_pool2d(x, 4), dice.uniform(0.8, 4)), scale_factor=4, mode="bicubic"
    )
    x = torch.lerp(x, haze.clamp(min=0), torch.lerp(dice.uniform(0, 0.25), dice.uniform(0, 0.7), soft))
    background = dice.log_uniform(0.001, 0.3) * torch.exp(dice.uniform(0, 0.3) * dice.field(side, 3))
    return (1 - dice.chance(0.03)) * x + background  # some fields are empty, so that nothing is invented in one

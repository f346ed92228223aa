"""fmdnet: a small U-Net on the stabilised image, told the noise's spectrum."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fmdscale.nets.layers import Conv

_WIDTHS = (32, 64, 96, 128)  # at a half, a quarter, an eighth and a sixteenth of the size
_BLOCKS = (1, 1, 2, 1)  # on the way down, and as many on the way up
_SOFT_LIMIT = 6.0  # noise deviations; larger contrasts are compressed, so that no input is out of range


class NoiseBatch(NamedTuple):
    """A noise model for each image. ``a`` is positive; ``a`` and ``b`` are ``(n, 1, 1, 1)``."""

    a: Tensor
    b: Tensor
    spectrum: Tensor


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Conv(width, width), Conv(width, width, bias=False)
        nn.init.zeros_(self.second.weight)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(self.first.rectified(x))
        return change.add_(x)


def _blocks(width: int, count: int) -> nn.Module:
    return nn.Sequential(*(_Residual(width) for _ in range(count)))


def _blurred(x: Tensor) -> Tensor:
    x = functional.pad(x, (1, 1, 1, 1), mode="replicate")
    x = x[..., :-1, :] + x[..., 1:, :]
    x = x[..., :-1, :] + x[..., 1:, :]
    x = x[..., :-1] + x[..., 1:]
    return (x[..., :-1] + x[..., 1:]) / 16


def _compressed(x: Tensor) -> Tensor:
    return x * torch.rsqrt(torch.sqrt(1 + (x / _SOFT_LIMIT) ** 2))


def _features(x: Tensor, has_level: Tensor) -> Tensor:
    """Differences at three scales, so that brightness costs no precision, and how few photons there are."""
    half = functional.avg_pool2d(x, 2)
    smooth = _blurred(half)
    wide = functional.interpolate(_blurred(functional.avg_pool2d(x, 8)), scale_factor=4, mode="bilinear")
    pixels = functional.pixel_unshuffle(x, 2)
    differences = torch.cat([pixels - half, half - smooth, smooth - wide], dim=1).clamp(-1e4, 1e4)
    darkness = has_level * 2 / torch.cat([smooth, wide], dim=1).clamp(min=1)
    return torch.cat([_compressed(differences), darkness], dim=1)


class FmdNet(nn.Module):
    halo, multiple = 208, 16

    def __init__(self) -> None:
        super().__init__()
        pairs = list(pairwise(_WIDTHS))
        self.entry, self.exit = Conv(8, _WIDTHS[0]), Conv(_WIDTHS[0], 4)
        self.conditioning = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, sum(_WIDTHS)))
        self.encoders = nn.ModuleList(map(_blocks, _WIDTHS, _BLOCKS))
        self.decoders = nn.ModuleList(map(_blocks, _WIDTHS, _BLOCKS))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2, bias=False) for fine, coarse in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, stride=2, bias=False) for fine, coarse in pairs)

    def forward(self, stabilised: Tensor, spectrum: Tensor, has_level: Tensor) -> Tensor:
        """``has_level`` is 1 where the values count from zero photons, and 0 for Gaussian noise."""
        x = self.entry(_features(stabilised, has_level).contiguous(memory_format=torch.channels_last))
        bands = functional.avg_pool2d(spectrum[:, None], 2).flatten(1).clamp(min=0.01).log()
        biases = self.conditioning(bands.to(self.entry.weight.dtype))[..., None, None].split(_WIDTHS, dim=1)
        skips = []
        for level, (encoder, bias) in enumerate(zip(self.encoders, biases, strict=True)):
            x = encoder((self.down[level - 1](x) if level else x).add_(bias))
            skips.append(x)
        for level in reversed(range(len(_WIDTHS))):
            x = self.decoders[level](self.up[level](x).add_(skips[level]) if level < len(self.up) else x)
        return stabilised + functional.pixel_shuffle(self.exit(x), 2).float()

    def restore(self, noisy: Tensor, noise: NoiseBatch) -> Tensor:
        """Image units in and out, with gradients. A loss there makes the result an unbiased intensity."""
        a, b = noise.a, noise.b
        stabilised = 2 / a * torch.sqrt((a * noisy + 0.375 * a**2 + b).clamp(min=0))
        denoised = self(stabilised, noise.spectrum, torch.ones_like(a))
        # As a change to the input, since with little Poisson noise both squares are huge.
        change: Tensor = a / 4 * (denoised - stabilised) * (denoised + stabilised)
        return torch.maximum(noisy, -b / a - 0.375 * a) + change

"""fmdnet's architecture: a small U-Net for a frame alone, and a branch for frames that have neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fmdscale.nets.context_net import ContextNet
from fmdscale.nets.layers import Conv
from fmdscale.nets.unet import WIDTHS, UNet, compressed, pyramid

_BLOCKS = (1, 1, 2, 1)  # on the way down, and as many on the way up


class NoiseBatch(NamedTuple):
    """A noise model for each image. ``a`` is positive; ``a`` and ``b`` are ``(n, 1, 1, 1)``."""

    a: Tensor
    b: Tensor
    spectrum: Tensor


def _features(x: Tensor, has_level: Tensor) -> Tensor:
    """The network's input: the image's differences at three scales, and a measure of how dark each place is."""
    differences, smooth, wide = pyramid(functional.pixel_unshuffle(x, 2))
    darkness = has_level * 2 / torch.cat([smooth, wide], dim=1).clamp(min=1)
    return torch.cat([compressed(differences), darkness], dim=1)


class FmdNet(UNet):
    """Denoises a stabilised frame alone. ``context`` is the branch for a frame and its neighbours, if it has one."""

    halo, multiple = 208, 16

    def __init__(self, with_context: bool = False) -> None:
        super().__init__(WIDTHS, _BLOCKS, _BLOCKS)
        self.entry, self.exit = Conv(8, WIDTHS[0]), Conv(WIDTHS[0], 4)
        self.context = ContextNet() if with_context else None

    def forward(self, stabilised: Tensor, spectrum: Tensor, has_level: Tensor) -> Tensor:
        """``has_level`` is 1 where the values count from zero photons, and 0 for Gaussian noise."""
        x = self.entry(_features(stabilised, has_level).contiguous(memory_format=torch.channels_last))
        return stabilised + functional.pixel_shuffle(self.exit(self.transform(x, spectrum)), 2).float()

    def branch(self, name: str) -> nn.Module:
        """``"frame"`` for a frame alone, or ``"context"``."""
        return self.context if name == "context" and self.context else self

    def restore(self, noisy: Tensor, noise: NoiseBatch) -> Tensor:
        """Denoise in image units, with gradients. A loss in these units trains the result to be unbiased."""
        a, b = noise.a, noise.b
        stabilised = 2 / a * torch.sqrt((a * noisy + 0.375 * a**2 + b).clamp(min=0))
        denoised = self(stabilised, noise.spectrum, torch.ones_like(a))
        # As a change to the input, since with little Poisson noise both squares are huge.
        change: Tensor = a / 4 * (denoised - stabilised) * (denoised + stabilised)
        return torch.maximum(noisy, -b / a - 0.375 * a) + change

"""fmdnet's architecture: a small U-Net for a frame alone, and a branch for frames that have neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fmdscale.nets.context_net import ContextNet
from fmdscale.nets.layers import Conv
from fmdscale.nets.unet import WIDTHS, UNet, compressed, pyramid, reliability

_BLOCKS = (1, 1, 2, 1)  # on the way down, and as many on the way up
_MOST_CONTRAST = 20  # in deviations of the noise; see `reliability`


class NoiseBatch(NamedTuple):
    """A noise model for each image. ``a`` is positive; ``a`` and ``b`` are ``(n, 1, 1, 1)``."""

    a: Tensor
    b: Tensor
    spectrum: Tensor


class FmdNet(UNet):
    """Denoises a stabilised frame alone. ``context`` is the branch for a frame and its neighbours, if it has one."""

    halo, multiple = 208, 16

    def __init__(self, with_context: bool = False) -> None:
        super().__init__(WIDTHS, _BLOCKS, _BLOCKS)
        self.entry, self.exit = Conv(8, WIDTHS[0]), Conv(WIDTHS[0], 4)
        self.context = ContextNet() if with_context else None

    def forward(self, stabilised: Tensor, spectrum: Tensor, has_level: Tensor) -> Tensor:
        """``has_level`` is 1 where the values count from zero photons, and 0 for Gaussian noise."""
        differences, smooth, wide = pyramid(functional.pixel_unshuffle(stabilised, 2))
        darkness = has_level * 2 / torch.cat([smooth, wide], dim=1).clamp(min=1)
        features = torch.cat([compressed(differences), darkness], dim=1).contiguous(memory_format=torch.channels_last)
        change = self.exit(self.transform(self.entry(features), spectrum)).float()
        return stabilised + functional.pixel_shuffle(change * reliability(differences, _MOST_CONTRAST), 2)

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

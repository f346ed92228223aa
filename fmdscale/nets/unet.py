"""The residual U-Net that every part of fmdnet is built on, and the features that they share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fmdscale.nets.layers import Conv

WIDTHS = (32, 64, 96, 128)  # channels at a half, a quarter, an eighth and a sixteenth of the size
_SOFT_LIMIT = 6.0  # noise deviations; larger contrasts are compressed, so that no input is out of range


def blurred(x: Tensor) -> Tensor:
    """A 3x3 binomial filter."""
    x = functional.pad(x, (1, 1, 1, 1), mode="replicate")
    x = x[..., :-1, :] + x[..., 1:, :]
    x = x[..., :-1, :] + x[..., 1:, :]
    x = x[..., :-1] + x[..., 1:]
    return (x[..., :-1] + x[..., 1:]) / 16


def _widely_blurred(x: Tensor) -> Tensor:
    """The same filter at a quarter of the size."""
    return functional.interpolate(blurred(functional.avg_pool2d(x, 4)), scale_factor=4, mode="bilinear")


def pyramid(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of an image with its 2x2 blocks as channels: differences at three scales, and the two smooth levels.

    A network that sees only differences loses no precision to brightness.
    """
    half = blocks.mean(1, keepdim=True)
    smooth, wide = blurred(half), _widely_blurred(half)
    return torch.cat([blocks - half, half - smooth, smooth - wide], dim=1), smooth, wide


def compressed(contrast: Tensor) -> Tensor:
    """Small contrasts stay as they are, and large ones grow as their square root."""
    x = contrast.clamp(-1e4, 1e4)
    return x / torch.sqrt(torch.sqrt(1 + x * x * _SOFT_LIMIT**-2))


def reliability(differences: Tensor, limit: Tensor | float) -> Tensor:
    """The share of a network's correction that is applied: half, where `pyramid`'s fine differences reach ``limit``.

    A network's error grows with the contrast, and beside a very bright edge it would be larger than the noise.
    """
    steepness = blurred(differences[:, :5].square().mean(1, keepdim=True)) / (limit * limit)
    return 1 / (1 + steepness * steepness)


class _Residual(nn.Module):
    """Two convolutions, whose result is added to their input."""

    def __init__(self, width: int, second_size: int) -> None:
        super().__init__()
        self.first, self.second = Conv(width, width), Conv(width, width, bias=False, size=second_size)
        nn.init.zeros_(self.second.weight)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(self.first.rectified(x))
        return change.add_(x)


def _enlarger(coarse: int, fine: int, light: bool) -> nn.Module:
    if light:
        return nn.Sequential(Conv(coarse, fine, bias=False, size=1), nn.Upsample(scale_factor=2, mode="bilinear"))
    return nn.ConvTranspose2d(coarse, fine, 2, stride=2, bias=False)


class UNet(nn.Module):
    """Maps features to features of the same size, and is told the noise's spectrum at every level.

    Args:
        widths: The channels of each level. Each level is half the size of the one before.
        encoders, decoders: The residual blocks of each level, on the way down and on the way up.
        light: Save time where it costs the most. The finest level's blocks and all decoders get a 1x1 second
            convolution. Levels are enlarged by interpolation, which ONNX Runtime does in its fast memory layout.
    """

    def __init__(
        self, widths: Sequence[int], encoders: Sequence[int], decoders: Sequence[int], light: bool = False
    ) -> None:
        super().__init__()

        def blocks(level: int, count: int, is_light: bool) -> nn.Module:
            return nn.Sequential(*(_Residual(widths[level], 1 if is_light else 3) for _ in range(count)))

        self.widths, pairs = list(widths), list(pairwise(widths))
        self.conditioning = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, sum(widths)))
        self.encoders = nn.ModuleList(blocks(level, n, light and level == 0) for level, n in enumerate(encoders))
        self.decoders = nn.ModuleList(blocks(level, n, light) for level, n in enumerate(decoders))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2, bias=False) for fine, coarse in pairs)
        self.up = nn.ModuleList(_enlarger(coarse, fine, light) for fine, coarse in pairs)

    def _biases(self, spectrum: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """What each level is told of the noise. As convolutions, they come in the memory layout of the features."""
        bands = functional.avg_pool2d(spectrum[:, None], 2).flatten(1).clamp(min=0.01).log()
        last: Any = self.conditioning[-1]
        hidden = self.conditioning[:-1](bands.to(dtype))[..., None, None]
        parts = zip(last.weight[..., None, None].split(self.widths), last.bias.split(self.widths), strict=True)
        return [functional.conv2d(hidden, weight, bias) for weight, bias in parts]

    def transform(self, x: Tensor, spectrum: Tensor) -> Tensor:
        skips = []
        for level, (encoder, bias) in enumerate(zip(self.encoders, self._biases(spectrum, x.dtype), strict=True)):
            x = encoder((self.down[level - 1](x) if level else x).add_(bias))
            skips.append(x)
        for level in reversed(range(len(self.widths))):
            x = self.decoders[level](self.up[level](x).add_(skips[level]) if level < len(self.up) else x)
        return x

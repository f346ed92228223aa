"""The branch of fmdnet that denoises a frame with the help of its neighbours in time or depth.

It works in two stages. A small gate network decides, region by region, how far each mean of neighbours shows the same
scene as the frame, and so makes two weighted averages. A U-Net then removes the noise that is left in the first, and
restores from the frame what the averaging has smeared. All values are intensities, so averaging biases none of them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fmdscale.kernels.neighbours.groups import GROUPS
from fmdscale.nets.layers import Conv
from fmdscale.nets.unet import WIDTHS, UNet, blurred, compressed, pyramid, reliability

_COMPARISONS = GROUPS + 4  # each group's difference, the frame's contrast at two scales, its darkness, and a count
_MOST_CONTRAST = 40  # in deviations of one frame's noise; see `reliability`
_CLUES = 2 * 4 + 4  # the 2x2 pixels of the frame and of the lenient average, and four coarser features


class _Gate(UNet):
    """How much each group of neighbours counts in a strict average and in a lenient one, from 0 to 1."""

    def __init__(self) -> None:
        super().__init__((32, 48), encoders=(1, 1), decoders=(1, 0), light=True)
        self.entry, self.exit = nn.Conv2d(_COMPARISONS + GROUPS, 32, 2, stride=2), Conv(32, 2 * GROUPS, size=1)
        assert self.exit.bias is not None
        nn.init.constant_(self.exit.bias[GROUPS:], 2.0)

    def forward(self, comparisons: Tensor, spectrum: Tensor) -> Tensor:
        logits = self.exit(self.transform(self.entry(comparisons.to(self.entry.weight.dtype)), spectrum))
        return functional.interpolate(logits.float().sigmoid(), scale_factor=2, mode="bilinear")


def _average(frame: Tensor, neighbours: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted average, in which the frame counts once, and the sum of its weights."""
    total = 1 + weights.sum(1, keepdim=True)
    return (frame + (neighbours * weights[:, :, None]).sum(1)) / total, total


def _inverse_deviation(level: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return 1 / torch.sqrt((a * level + b).clamp(min=0) + 0.375 * a * a + 1e-6 * b.abs())


def _features(*channels: Tensor) -> Tensor:
    return torch.cat(channels, dim=1).contiguous(memory_format=torch.channels_last)


class ContextNet(UNet):
    """Denoises a frame, given the means of its aligned neighbours."""

    def __init__(self) -> None:
        super().__init__(WIDTHS, encoders=(1, 1, 1, 1), decoders=(1, 1, 1, 0), light=True)
        self.gate = _Gate()
        self.entry, self.clues = Conv(8, WIDTHS[0]), Conv(_COMPARISONS + _CLUES, WIDTHS[0], bias=False, size=1)
        self.exit = Conv(WIDTHS[0], 4 + 2)  # a change to each of the 2x2 pixels, and two shares

    def forward(self, frame: Tensor, means: Tensor, counts: Tensor, a: Tensor, b: Tensor, spectrum: Tensor) -> Tensor:
        """The denoised frame, ``(n, 1, y, x)`` in the input's units.

        Args:
            means: Of each group of aligned neighbours, with each 2x2 block as channels: ``(n, group, 4, y/2, x/2)``.
            counts: How many frames are in each block of each mean: ``(n, group, y/2, x/2)``. A mean of none is ignored.
            a, b, spectrum: The noise model of one frame.
        """
        own = functional.pixel_unshuffle(frame, 2)
        own_half = own.mean(1, keepdim=True)
        own_smooth = blurred(own_half)
        scale = _inverse_deviation(own_smooth, a, b)
        differences = compressed((means.mean(2) - own_half) * (scale * counts.clamp(max=1)))
        contrast = compressed(torch.cat([own_half - own_smooth, own_smooth - blurred(own_smooth)], dim=1) * scale)
        all_counts = torch.sqrt(counts.sum(1, keepdim=True)) * 0.25
        comparisons = differences, contrast, a * scale, all_counts

        trust = self.gate(_features(*comparisons, torch.sqrt(counts) * 0.5), spectrum)
        strict, strict_count = _average(own, means, trust[:, :GROUPS] * counts)
        lenient, lenient_count = _average(own, means, trust[:, GROUPS:] * counts)

        differences, smooth, wide = pyramid(strict)
        strict_scale = _inverse_deviation(smooth, a, b) * strict_count.sqrt()
        darkness = a * _inverse_deviation(torch.cat([smooth, wide], dim=1), a, b) / strict_count.sqrt()
        towards_lenient = compressed((lenient - strict) * strict_scale)
        clues = _features(
            *comparisons,
            compressed((own - strict) * scale),
            towards_lenient,
            torch.cat([strict_count, lenient_count], dim=1).log() * 0.5,
            1 - 1 / strict_count,
            compressed((smooth - own_smooth) * scale),
        )
        x = self.entry(_features(compressed(differences * strict_scale), darkness)) + self.clues(clues)
        change, own_share, lenient_share = self.exit(self.transform(x, spectrum)).float().split([4, 1, 1], dim=1)
        change = (change + lenient_share * towards_lenient) / strict_scale
        change = change * reliability(differences, _MOST_CONTRAST / _inverse_deviation(strict, a, b))
        return functional.pixel_shuffle(strict + torch.sigmoid(own_share - 4) * (own - strict) + change, 2)

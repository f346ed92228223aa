"""PoGaIN's learned baseline: a small network that regresses the noise model from one noisy crop."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CROP = 128


class NoiseCnn(nn.Module):
    """Estimates the noise variance at a dark and a bright level of a crop, whatever the crop's scale and offset."""

    halo, multiple = 0, 1

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((2, 32, 1), (32, 32, 2), (32, 48, 1), (48, 48, 2), (48, 64, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride), nn.SiLU()]
        self.local = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 2))

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Two levels for each crop, and the log of the variance at each."""
        smooth = functional.avg_pool2d(crops, 5, 1)
        detail = (crops[..., 1:-1, 1:-1] - functional.avg_pool2d(crops, 3, 1))[..., 1:-1, 1:-1]
        centre = smooth.mean((2, 3), keepdim=True)
        below, above = (
            (sign * (smooth - centre)).relu().square().mean((2, 3), keepdim=True).mul(2).sqrt() for sign in (-1, 1)
        )
        levels = torch.cat([torch.maximum(centre - below, smooth.amin((2, 3), keepdim=True)), centre + above], dim=1)
        scale = detail.square().mean((2, 3), keepdim=True).sqrt() + 1e-20
        position = (smooth - levels[:, :1]) / (levels[:, 1:] - levels[:, :1] + 1e-20)
        features = self.local(torch.cat([torch.asinh(detail / scale), torch.asinh(position)], dim=1))
        return levels.flatten(1), self.head(features.mean((2, 3))).float() + 2 * scale.flatten(1).log()

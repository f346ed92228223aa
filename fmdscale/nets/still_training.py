"""Training on repeated captures of still scenes, where the mean of the other captures is the target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fmdscale.nets.devices import has_fast_bfloat16
from fmdscale.nets.fmdnet import FmdNet, NoiseBatch
from fmdscale.nets.sampler import Batch, LoadedScene, Scene, as_batch
from fmdscale.runtime.spec import Spec

_VALIDATION_SIDE = 512


def _validation_batches(blocks: Sequence[Scene], multiple: int, device: torch.device) -> list[Batch]:
    """Raw captures against the mean of all the others."""
    batches = []
    for block in blocks:
        stack = LoadedScene.read(block, device)
        count, *shape = stack.frames.shape
        sides = [min(size, _VALIDATION_SIDE) // multiple * multiple for size in shape]
        rows, columns = (slice((size - side) // 2, (size + side) // 2) for size, side in zip(shape, sides, strict=True))
        for capture in (
            np.unique(np.array([0.25, 0.75] if len(blocks) < 3 else [0.5]) * count // 1) if count > 1 else ()
        ):
            batches.append(as_batch([stack.pair(int(capture), 1, "others", 0, (rows, columns))]))
    return batches


class StillObjective(nn.Module):
    """A network with its training loss and its validation score, for still scenes.

    ``peak`` is the peak value of the PSNR; None takes each target's range.
    """

    def __init__(
        self, network: Any, spec: Spec, validation: Sequence[Scene], peak: float | None, device: torch.device
    ) -> None:
        super().__init__()
        self.network, self.spec, self.peak = network, spec, peak
        self.validation = _validation_batches(validation, spec.multiple, device)
        if isinstance(network, FmdNet) and network.context:
            network.context.requires_grad_(False)

    def restore(self, noisy: Tensor, noise: NoiseBatch) -> Tensor:
        with torch.autocast(noisy.device.type, torch.bfloat16, has_fast_bfloat16(noisy.device)):
            if isinstance(self.network, FmdNet):
                return self.network.restore(noisy, noise)
            scaled = ((noisy - self.spec.centre) / self.spec.scale).contiguous(memory_format=torch.channels_last)
            return self.network(scaled).float() * self.spec.scale + self.spec.centre  # type: ignore[no-any-return]

    def forward(self, noisy: Tensor, target: Tensor, noise: NoiseBatch) -> Tensor:
        """Mean squared error. fmdnet's is over each crop's noise, so that every detector counts alike."""
        errors = (self.restore(noisy, noise) - target).square().mean((1, 2, 3), keepdim=True)
        if not isinstance(self.network, FmdNet):
            return errors.mean() / self.spec.scale**2
        a, b, _ = noise
        return (errors / ((a * noisy.mean((1, 2, 3), keepdim=True) + b).clamp(min=0) + a * a)).mean()

    def validate(self) -> float:
        scores = []
        for noisy, target, noise in self.validation:
            error = (self.restore(noisy, noise) - target).square().mean()
            scores.append(10 * torch.log10((self.peak or target.max() - target.min()) ** 2 / error).item())
        return float(np.mean(scores))

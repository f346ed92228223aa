"""Training fmdnet's context branch on moving data, for which there is no ground truth.

Each frame is made into two whose noise is independent: the input gets a little simulated noise added, and the target
gets much of the same noise taken away (Pang et al. 2021, "Recorrupted-to-Recorrupted"). This is done with both signs of
that noise, which cancels most of the target's. The loss relies on the noise model, so validation uses held-out pixels.
"""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fmdscale.kernels.denoise.base import ContextDenoiser
from fmdscale.kernels.denoise.holes import LEAST_FINITE, fill_holes
from fmdscale.kernels.denoise.tiling import Window, middle
from fmdscale.kernels.held_out import HeldOut
from fmdscale.kernels.neighbours.clip import Clip, as_shots
from fmdscale.kernels.neighbours.groups import MOST_NEIGHBOURS, Neighbour, group_means
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, as_floats
from fmdscale.nets.devices import has_fast_bfloat16
from fmdscale.nets.sampler import Pools, Scene
from fmdscale.nets.settings import Settings
from fmdscale.runtime.spec import Spec

_PROBE = 0.3  # the added noise, over the frame's own: small, but well above the rounding of bfloat16
_VALIDATION_PIXELS = 2**21
_VALIDATION_SIDE = 128


class Example(NamedTuple):
    """A crop of a frame in the network's domain, with the rest of the network's inputs. A batch has the same fields."""

    frame: Tensor
    means: Tensor
    counts: Tensor
    a: Tensor
    b: Tensor
    spectrum: Tensor
    measured: Tensor  # 0 in the frame's holes, and else 1


class AlignedMovie:
    """A run of frames with their alignment, from which training examples are cut."""

    def __init__(self, frames: Array, noise: NoiseModel) -> None:
        self.clip, self.noise = (
            Clip(as_shots(list(frames), [noise] * len(frames)), frames.shape[1:], MOST_NEIGHBOURS),
            noise,
        )
        self.shape, self.usable = frames.shape[1:], [i for i, shot in enumerate(self.clip.shots) if shot]
        self._neighbours: dict[int, list[Neighbour]] = {}

    def example(self, frame: int, window: Window) -> Example:
        shot, unit = self.clip.shots[frame], ContextDenoiser.unit(self.noise)
        assert shot is not None
        if frame not in self._neighbours:
            self._neighbours[frame] = self.clip.neighbours(frame)
        crop = np.array(shot.pixels[window], np.float32)
        measured = ~np.isnan(crop)
        if not measured.all():
            fill_holes(shot.pixels, LEAST_FINITE, crop, window[0].start, window[1].start, self.noise.offset)
        means, counts = group_means(self._neighbours[frame], window, crop.shape, self.noise.offset, unit)
        a, b, _, spectrum = ContextDenoiser.noise_in_domain(self.noise)
        parts = (crop[None] - self.noise.offset) / unit, means, counts, [[[a]]], [[[b]]], spectrum, measured[None]
        return Example(*(torch.from_numpy(as_floats(np.asarray(part))) for part in parts))


def _as_batch(examples: Sequence[Example], device: torch.device) -> Example:
    return Example(*(torch.stack(parts).to(device, non_blocking=True) for parts in zip(*examples, strict=True)))


def _flipped(batch: Example, axes: list[int]) -> Example:
    means = functional.pixel_unshuffle(functional.pixel_shuffle(batch.means, 2).flip(axes), 2)
    frame, counts, measured = (part.flip(axes) for part in (batch.frame, batch.counts, batch.measured))
    return batch._replace(frame=frame, means=means, counts=counts, measured=measured)


def simulated_noise(batch: Example, seed: int) -> Tensor:
    """Gaussian noise with each pixel's variance, and with the model's spectrum."""
    height, width = batch.frame.shape[-2:]
    white = torch.randn(batch.frame.shape, generator=torch.Generator().manual_seed(seed)).to(batch.frame.device)
    rows, columns = (
        (2 * BLOCK * frequencies.abs()).clamp(max=BLOCK - 1).long()
        for frequencies in (torch.fft.fftfreq(height), torch.fft.rfftfreq(width))
    )
    gains = batch.spectrum[:, None, rows[:, None], columns].sqrt()
    coloured: Tensor = torch.fft.irfft2(torch.fft.rfft2(white) * gains, (height, width))
    level = functional.avg_pool2d(batch.frame, 3, 1, 1, count_include_pad=False)
    return coloured * (batch.a * level + batch.b).clamp(min=0).sqrt() * batch.measured


class MovieSampler:
    """Draws training batches from movies. Each crop depends only on the seed, its step and its place in the batch."""

    def __init__(self, blocks: Sequence[Scene], settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.pools = Pools(
            blocks, settings, lambda block: AlignedMovie(block.load(), block.noise), lambda movie: len(movie.usable)
        )

    def _sample(self, movies: Sequence[AlignedMovie], step: int, place: int) -> Example:
        dice, crop = random.Random(f"{self.settings.seed} {step} {place}"), self.settings.crop
        movie = dice.choice(movies)
        y, x = (dice.randint(0, size - crop) for size in movie.shape)
        return movie.example(dice.choice(movie.usable), (slice(y, y + crop), slice(x, x + crop)))

    def batch(self, step: int, places: range) -> tuple[Example, Tensor]:
        """The examples, and noise to add to them."""
        movies = self.pools.at(step)
        batch = _as_batch([self._sample(movies, step, place) for place in places], self.device)
        batch = _flipped(batch, [-axis for axis in (1, 2) if step & axis])
        noise = [
            simulated_noise(Example(*(part[i : i + 1] for part in batch)), hash((self.settings.seed, step, place)))
            for i, place in enumerate(places)
        ]
        return batch, torch.cat(noise)

    def close(self) -> None:
        self.pools.close()


class _Validation:
    """A central crop of a movie, on which the network is scored by hiding some of its pixels."""

    def __init__(self, block: Scene, pixels: int, multiple: int) -> None:
        frames = block.load()
        frames = frames[:, *middle(frames.shape[1:], _VALIDATION_SIDE)]
        height, width = (size // multiple * multiple for size in frames.shape[1:])
        self.frames, self.noise = frames[: pixels // (height * width), :height, :width], block.noise
        self.held_out = HeldOut(self.frames)
        self.movies = [AlignedMovie(part, block.noise) for part in (self.frames, self.held_out.masked)]

    def psnr(self, objective: "MovieObjective") -> float:
        results = np.full((2, *self.frames.shape), np.nan, np.float32)
        whole = tuple(slice(0, size) for size in self.frames.shape[1:])
        for movie, result in zip(self.movies, results, strict=True):
            for some in (movie.usable[start : start + 8] for start in range(0, len(movie.usable), 8)):
                batch = _as_batch([movie.example(frame, whole) for frame in some], objective.device)
                result[some] = objective.restore(batch.frame, batch)[:, 0].cpu().numpy()
        results = results * ContextDenoiser.unit(self.noise) + self.noise.offset
        error, doubt = (
            self.held_out.error(*np.nan_to_num(results, nan=self.noise.offset)).value,
            self.held_out.noise.uncertainty,
        )
        # An estimate near zero may be negative. This keeps it positive, and keeps estimates in their order.
        error = (error + math.hypot(error, min(doubt, 0.02 * self.held_out.noise.value))) / 2
        low, high = np.nanquantile(self.frames, [0.001, 0.999])
        return 10 * math.log10((high - low) ** 2 / error)


class MovieObjective(nn.Module):
    """fmdnet's context branch with its training loss and its validation score."""

    def __init__(self, network: Any, spec: Spec, validation: Sequence[Scene], device: torch.device) -> None:
        super().__init__()
        self.network, self.spec, self.device = network.requires_grad_(False), spec, device
        network.branch("context").requires_grad_(True)
        self.validation = [
            _Validation(block, _VALIDATION_PIXELS // len(validation), spec.multiple) for block in validation
        ]

    def restore(self, frame: Tensor, batch: Example) -> Tensor:
        with torch.autocast(frame.device.type, torch.bfloat16, has_fast_bfloat16(frame.device)):
            restored: Tensor = self.network.branch("context")(frame, *batch[1:-1])
        return restored

    def forward(self, batch: Example, noise: Tensor) -> Tensor:
        """The estimated squared error, over each crop's noise, so that every detector counts alike."""
        above, below = (self.restore(batch.frame + step * noise, batch) - batch.frame for step in (_PROBE, -_PROBE))
        risk = (above.square() + below.square()) / 2 * batch.measured + noise * (above - below) / _PROBE
        return (risk.mean((1, 2, 3)) / (noise.square().mean((1, 2, 3)) + 1e-6)).mean() - 1

    def validate(self) -> float:
        return float(np.mean([part.psnr(self) for part in self.validation]))

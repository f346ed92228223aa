"""Training batches from stacks of captures, made on the device.

A sample depends only on the seed, its step and its place in the batch. So a run resumes exactly,
and ranks that split a batch see what one rank would.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmdscale.kernels.noise_model import NoiseModel
from fmdscale.kernels.types import Array
from fmdscale.nets.fmdnet import NoiseBatch
from fmdscale.nets.settings import Settings

_POOL_BYTES = 2**30
_PASSES_PER_POOL = 4


class Block(NamedTuple):
    """Captures of one still scene, which are read when they are needed."""

    load: Callable[[], Array]  # (capture, y, x), finite and distinct
    noise: NoiseModel
    pixels: int


class Batch(NamedTuple):
    noisy: Tensor
    target: Tensor
    noise: NoiseBatch


@dataclass
class Stack:
    frames: Tensor
    total: Tensor
    signals: Array  # each capture's mean above the offset
    noise: NoiseModel

    @classmethod
    def read(cls, block: Block, device: torch.device) -> "Stack":
        frames = block.load()
        signals = frames.mean(axis=(1, 2), dtype=np.float64) - block.noise.offset
        on_device = torch.tensor(
            frames if frames.dtype == np.uint8 else frames.astype(np.float32, copy=False), device=device
        )
        return cls(on_device, on_device.sum(0, dtype=torch.float32), signals, block.noise)

    def _sum(self, first: int, count: int, window: tuple[slice, slice]) -> tuple[Tensor, float]:
        """Of ``count`` captures from ``first`` on, wrapping at the end: pixels and signal."""
        runs = slice(first, first + count), slice(0, max(first + count - len(self.frames), 0))
        pixels = [self.frames[(run, *window)].sum(0, dtype=torch.float32) for run in runs[: 1 + bool(runs[1].stop)]]
        return sum(pixels[1:], pixels[0]), sum(self.signals[run].sum() for run in runs)

    def pair(self, first: int, level: int, target: str, gap: int, window: tuple[slice, slice]) -> tuple[Tensor, Tensor]:
        """The mean of ``level`` captures, and its target.

        ``"all"`` is the mean of every capture. The other two share none with the input: ``"others"``
        is the mean of all the rest, and ``"like"`` of as many as the input has, ``gap`` after it.
        """
        pixels, signal = self._sum(first, level, window)
        if target == "like":
            (other, other_signal), count = self._sum((first + level + gap) % len(self.frames), level, window), level
        elif target == "others":
            other, other_signal, count = (
                self.total[window] - pixels,
                self.signals.sum() - signal,
                len(self.frames) - level,
            )
        else:
            other, other_signal, count = self.total[window], self.signals.sum(), len(self.frames)
        # Without this, a network would learn to undo bleaching.
        gain = float(np.clip(signal / level / (other_signal / count), 0.5, 2)) if other_signal > 0 else 1.0
        return pixels / level, other * (gain / count) + (1 - gain) * self.noise.offset


def noise_batch(models: Sequence[NoiseModel], levels: Sequence[int], device: torch.device) -> NoiseBatch:
    rows = []
    for noise, level in zip(models, levels, strict=True):
        a, b = noise.a / level, noise.b / level
        rows.append(
            [max(a, math.sqrt(max(b, 0)) / 500), b, *noise.spectrum.ravel()]
        )  # a trace of slope keeps the VST finite
    table = torch.tensor(np.array(rows, np.float32)).to(device, non_blocking=True)
    return NoiseBatch(table[:, 0, None, None, None], table[:, 1, None, None, None], table[:, 2:].view(-1, 8, 8))


class Sampler:
    """Draws from a pool of blocks. If they do not all fit, the next pool is read while this one is in use."""

    def __init__(self, blocks: Sequence[Block], settings: Settings, device: torch.device) -> None:
        self.blocks, self.settings, self.device = blocks, settings, device
        largest = max(block.pixels for block in blocks)
        self.pool_size = min(max(_POOL_BYTES // (4 * largest), 1), len(blocks))
        self.steps_per_pool = max(_PASSES_PER_POOL * self.pool_size * largest // (settings.batch * settings.crop**2), 1)
        self.reader = ThreadPoolExecutor(1)
        self.pools: dict[int, Future[list[Stack]]] = {}

    def _read_pool(self, number: int) -> list[Stack]:
        rng = np.random.default_rng([self.settings.seed, 0, number])
        chosen = rng.choice(len(self.blocks), self.pool_size, replace=False)
        stacks = [Stack.read(self.blocks[i], self.device) for i in chosen]
        return [stack for stack in stacks if len(stack.frames) > 1]

    def _pool(self, step: int) -> list[Stack]:
        whole = self.pool_size == len(self.blocks)
        wanted = [0] if whole else [step // self.steps_per_pool + ahead for ahead in (0, 1)]
        self.pools = {
            number: self.pools.get(number) or self.reader.submit(self._read_pool, number) for number in wanted
        }
        return self.pools[wanted[0]].result()

    def _sample(self, stacks: list[Stack], rng: np.random.Generator) -> tuple[Tensor, NoiseModel, int]:
        stack, settings = stacks[rng.integers(len(stacks))], self.settings
        count, height, width = stack.frames.shape
        level = int(rng.choice([level for level in settings.levels if 2 * level <= count] or [1]))
        y, x = (int(rng.integers(size - settings.crop + 1)) for size in (height, width))
        window = slice(y, y + settings.crop), slice(x, x + settings.crop)
        gap = int(rng.integers(count - 2 * level + 1))
        pair = torch.stack(stack.pair(int(rng.integers(count)), level, settings.target, gap, window))
        flips = [axis for axis in (1, 2) if rng.random() < 0.5]
        return pair.flip(flips) if flips else pair, stack.noise, level

    def batch(self, step: int, places: range) -> Batch:
        stacks = self._pool(step)
        samples = (
            self._sample(stacks, np.random.default_rng([self.settings.seed, 1, step, place])) for place in places
        )
        pairs, models, levels = zip(*samples, strict=True)
        both = torch.stack(pairs)
        return Batch(both[:, :1], both[:, 1:], noise_batch(models, levels, self.device))

    def close(self) -> None:
        self.reader.shutdown(cancel_futures=True)

"""Drawing training batches from repeated captures of still scenes, on the device that trains.

A sample depends only on the seed, its step and its place in the batch. So a run resumes exactly,
and ranks that split a batch see what one rank would.
"""

import math
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.types import Array, as_floats
from fmdscale.nets.fmdnet import NoiseBatch
from fmdscale.nets.settings import Settings

_POOL_BYTES = 2**30
_PASSES_PER_POOL = 4

Read = TypeVar("Read")


class Scene(NamedTuple):
    """Frames of one scene, which are read when they are needed."""

    load: Callable[[], Array]  # (frame, y, x); those of a still scene are finite and distinct
    noise: NoiseModel
    pixels: int


class Batch(NamedTuple):
    """Noisy crops, the targets that the network should predict from them, and each crop's noise model."""

    noisy: Tensor
    target: Tensor
    noise: NoiseBatch


class Pair(NamedTuple):
    """One training example, as two sums of captures.

    The input is ``own / level``, and the target is ``mix[0] * own + mix[1] * other + mix[2]``. That arithmetic is done
    for a whole batch at once, since a GPU takes longer to launch it than to do it for one crop.
    """

    own: Tensor
    other: Tensor
    level: int
    mix: tuple[float, float, float]
    noise: NoiseModel


@dataclass
class LoadedScene:
    """The captures of one still scene and their sum, on the device."""

    frames: Tensor
    total: Tensor
    signals: Array  # each capture's mean above the offset
    noise: NoiseModel

    @classmethod
    def read(cls, block: Scene, device: torch.device) -> "LoadedScene":
        frames = block.load()
        signals = frames.mean(axis=(1, 2), dtype=np.float64) - block.noise.offset
        # Torch's arithmetic would start a second team of threads in the reader, and then both teams wait badly.
        frames = frames if frames.dtype == np.uint8 else as_floats(frames)
        pixels, total = (torch.from_numpy(part).to(device) for part in (frames, frames.sum(0, dtype=np.float32)))
        return cls(pixels, total, signals, block.noise)

    def _sum(self, first: int, count: int, window: tuple[slice, slice]) -> tuple[Tensor, float]:
        """Of ``count`` captures from ``first`` on, wrapping at the end: pixels and signal."""
        runs = slice(first, first + count), slice(0, max(first + count - len(self.frames), 0))
        pixels = [self.frames[(run, *window)].sum(0, dtype=torch.float32) for run in runs[: 1 + bool(runs[1].stop)]]
        return sum(pixels[1:], pixels[0]), sum(self.signals[run].sum() for run in runs)

    def pair(self, first: int, level: int, target: str, gap: int, window: tuple[slice, slice]) -> Pair:
        """The mean of ``level`` captures, and its target.

        ``"all"`` is the mean of every capture. The other two share none with the input: ``"others"``
        is the mean of all the rest, and ``"like"`` of as many as the input has, ``gap`` after it.
        """
        own, signal = self._sum(first, level, window)
        less_own = int(target == "others")
        if target == "like":
            (other, other_signal), count = self._sum((first + level + gap) % len(self.frames), level, window), level
        else:
            other, other_signal = self.total[window], self.signals.sum() - less_own * signal
            count = len(self.frames) - less_own * level
        # Without this, a network would learn to undo bleaching.
        gain = min(max(signal / level / (other_signal / count), 0.5), 2) if other_signal > 0 else 1.0
        mix = -less_own * gain / count, gain / count, (1 - gain) * self.noise.offset
        return Pair(own, other, level, mix, self.noise)


def as_batch(pairs: Sequence[Pair], flips: tuple[int, ...] = ()) -> Batch:
    rows = []
    for _, _, level, mix, noise in pairs:
        a, b = noise.a / level, noise.b / level
        least_slope = math.sqrt(max(b, 0)) / 500  # keeps the VST finite
        rows.append(np.concatenate([[level, *mix, max(a, least_slope), b], noise.spectrum.ravel()]))
    sums = torch.stack([image for pair in pairs for image in (pair.own, pair.other)])
    own, other = (sums.flip(flips) if flips else sums).unflatten(0, (-1, 2, 1)).unbind(1)
    table = torch.from_numpy(np.array(rows, np.float32)).to(sums.device, non_blocking=True)
    levels, of_own, of_other, constant, slopes, floors = table[:, :6, None, None].split(1, dim=1)
    target = torch.addcmul(constant, of_other, other).addcmul_(of_own, own)
    return Batch(own / levels, target, NoiseBatch(slopes, floors, table[:, 6:].view(-1, 8, 8)))


class Pools(Generic[Read]):
    """Keeps a random pool of blocks in memory. If not all fit, the next pool is read while this one is in use.

    Args:
        read: Loads a block in the form that the sampler draws from.
        length: The number of usable frames in a loaded block. One with fewer than two is skipped.
    """

    def __init__(
        self, blocks: Sequence[Scene], settings: Settings, read: Callable[[Scene], Read], length: Callable[[Read], int]
    ) -> None:
        self.blocks, self.seed, self.read, self.length = blocks, settings.seed, read, length
        largest = max(block.pixels for block in blocks)
        self.size = min(max(_POOL_BYTES // (4 * largest), 1), len(blocks))
        self.steps_per_pool = max(_PASSES_PER_POOL * self.size * largest // (settings.batch * settings.crop**2), 1)
        self.reader = ThreadPoolExecutor(1)
        self.pools: dict[int, Future[list[Read]]] = {}

    def _read_pool(self, number: int) -> list[Read]:
        chosen = np.random.default_rng([self.seed, 0, number]).choice(len(self.blocks), self.size, replace=False)
        return [part for part in (self.read(self.blocks[i]) for i in chosen) if self.length(part) > 1]

    def at(self, step: int) -> list[Read]:
        wanted = [0] if self.size == len(self.blocks) else [step // self.steps_per_pool + ahead for ahead in (0, 1)]
        self.pools = {
            number: self.pools.get(number) or self.reader.submit(self._read_pool, number) for number in wanted
        }
        return self.pools[wanted[0]].result()

    def close(self) -> None:
        self.reader.shutdown(cancel_futures=True)


class Sampler:
    """Batches of crops of still scenes, each with a mean of other captures as its target."""

    def __init__(self, blocks: Sequence[Scene], settings: Settings, device: torch.device) -> None:
        self.settings = settings
        self.pools = Pools(blocks, settings, partial(LoadedScene.read, device=device), lambda stack: len(stack.frames))

    def _sample(self, stacks: list[LoadedScene], dice: random.Random) -> Pair:
        stack, settings = dice.choice(stacks), self.settings
        count, height, width = stack.frames.shape
        level = dice.choice([level for level in settings.levels if 2 * level <= count] or [1])
        y, x = (dice.randint(0, size - settings.crop) for size in (height, width))
        window = slice(y, y + settings.crop), slice(x, x + settings.crop)
        return stack.pair(dice.randrange(count), level, settings.target, dice.randint(0, count - 2 * level), window)

    def batch(self, step: int, places: range) -> Batch:
        stacks = self.pools.at(step)
        pairs = [self._sample(stacks, random.Random(f"{self.settings.seed} {step} {place}")) for place in places]
        return as_batch(pairs, tuple(axis for axis in (1, 2) if step & axis))

    def close(self) -> None:
        self.pools.close()

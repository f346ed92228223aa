"""Random time series that can be read at any frame, without computing the frames before it."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from fmdscale.kernels.types import Array

_EPOCH = 64  # frames whose random numbers are drawn together

Draw = Callable[[Generator, tuple[int, int]], Array]


def _gaussian(rng: Generator, size: tuple[int, int]) -> Array:
    return rng.standard_normal(size, np.float32)


class Process:
    """``count`` time series, each a filter's response to independent random inputs.

    ``response[k]`` weighs the input of k frames ago. ``draw(rng, (frames, count))`` gives the inputs.
    """

    def __init__(self, rng: Generator, count: int, response: Array, draw: Draw = _gaussian) -> None:
        seed = int(rng.integers(2**63))
        self._weights = response[::-1].astype(np.float32)

        @lru_cache(len(response) // _EPOCH + 4)
        def inputs(epoch: int) -> Array:
            return draw(np.random.default_rng([seed, epoch]), (_EPOCH, count)).astype(np.float32)

        self._inputs = inputs

    def __call__(self, frame: int) -> Array:
        stop = frame + len(self._weights)
        epochs = range(frame // _EPOCH, (stop - 1) // _EPOCH + 1)
        inputs = np.concatenate([self._inputs(epoch) for epoch in epochs])[frame % _EPOCH :][: len(self._weights)]
        # Not a matrix product, whose rounding can depend on the number of threads.
        return np.asarray(np.einsum("k,kn->n", self._weights, inputs))


def smooth_process(rng: Generator, count: int, frames: float) -> Process:
    """Smooth series of unit variance, which change over about this many frames."""
    response = np.exp(-0.5 * (np.arange(-int(3 * frames), int(3 * frames) + 1) / frames) ** 2)
    return Process(rng, count, response / np.linalg.norm(response))


def tethered_walk(rng: Generator, count: int, frames: float) -> Process:
    """Random walks with steps of unit variance, pulled back to zero over this many frames (Ornstein-Uhlenbeck)."""
    return Process(rng, count, np.exp(-np.arange(int(5 * frames)) / frames))


def transients(rng: Generator, rates: Array, rise: float, decay: float, synchrony: float = 0.0) -> Process:
    """Events of height about 1 that rise and decay exponentially, ``rates`` times a frame in each series.

    A share ``synchrony`` of the events falls in bursts that all series have in common.
    """
    age = np.arange(1, int(7 * decay) + 2)
    response = np.exp(-age / decay) * (1 - np.exp(-age / rise))

    def events(rng: Generator, size: tuple[int, int]) -> Array:
        bursts = 50 * (rng.random((size[0], 1)) < 1 / 50)
        return (rng.random(size) < rates * (1 - synchrony + synchrony * bursts)) * rng.gamma(6, 1 / 6, size)

    return Process(rng, len(rates), response / response.max(), events)

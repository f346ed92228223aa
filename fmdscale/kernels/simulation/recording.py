"""The light that reaches the detector from one field of view, at any capture and plane."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from fmdscale.kernels.simulation.motion import Motion
from fmdscale.kernels.simulation.movies import MOVIES, Movie
from fmdscale.kernels.simulation.scenes import Shape, draw_scene
from fmdscale.kernels.simulation.volumes import DEPTH, draw_volume
from fmdscale.kernels.types import Array, Floats, as_floats

FLAT = "flat"  # the sample of a flat field: nothing, evenly lit

# Larger frames repeat the sample.
_LARGEST_SCENE = 2048
_LARGEST_VOLUME = 256


@dataclass(frozen=True)
class Recording:
    """A sample under a microscope, without noise. The settings are those of ``fmdscale.simulate``.

    Example:
        >>> recording = Recording("calcium", (96, 96), seed=1, jitter=1.5)
        >>> photons = recording.movie(200, mean=2.0)  # (200, 96, 96), at two photons a pixel
        >>> volume = Recording("nuclei", (96, 96), optics="confocal").volume(40, mean=2.0)
    """

    sample: str  # of SCENES or MOVIES, or FLAT
    shape: Shape
    seed: int = 0
    photons: float = 1.0
    background: float = 0.02
    bleaching: float = 0.0
    drift: tuple[float, float] = (0.0, 0.0)
    jitter: float = 0.0
    warp: float = 0.0
    optics: str | None = None  # with one, a still sample has three dimensions
    attenuation: float = 0.0

    def frame(self, capture: int = 0, plane: int = 0) -> Array:
        """The expected photons in each pixel."""
        sample = self._sample(capture, plane)
        missing = [(0, size - drawn) for size, drawn in zip(self.shape, sample.shape, strict=True)]
        sample = np.pad(sample, missing, mode="wrap" if self._is_volume else "symmetric")
        moved = self.motion.move(self.photons * (sample + self.background), capture)
        return moved * ((1 - self.bleaching) ** capture * (1 - self.attenuation) ** plane)

    def movie(self, captures: int, mean: float | None = None) -> Floats:
        """The first captures of the first plane, scaled to ``mean`` photons a pixel if that is given."""
        return _scaled([self.frame(capture) for capture in range(captures)], mean)

    def volume(self, planes: int, mean: float | None = None) -> Floats:
        """The first planes of the first capture, scaled to ``mean`` photons a pixel if that is given."""
        return _scaled([self.frame(0, plane) for plane in range(planes)], mean)

    @property
    def cells(self) -> Array | None:
        """In calcium and voltage: each pixel's cell before any motion, numbered from 1, or 0."""
        return self._movie(0).cells if self.sample in MOVIES else None

    def spots(self, capture: int) -> Array | None:
        """In diffusion and blinking: the ``(y, x)`` of each spot, before any motion."""
        return self._movie(0).spots(capture) if self.sample in MOVIES else None

    @cached_property
    def motion(self) -> Motion:
        return Motion(np.random.default_rng([self.seed, 1]), self.shape, np.array(self.drift), self.jitter, self.warp)

    @property
    def _is_volume(self) -> bool:
        return self.optics is not None and self.sample not in MOVIES

    @property
    def _drawn_shape(self) -> Shape:
        largest = _LARGEST_VOLUME if self._is_volume else _LARGEST_SCENE
        return min(self.shape[0], largest), min(self.shape[1], largest)

    def _sample(self, capture: int, plane: int) -> Array:
        if self.sample == FLAT:
            return np.ones(self._drawn_shape)
        if self.sample in MOVIES:
            return self._movie(plane).frame(capture)
        return np.asarray(self._still[plane % DEPTH] if self._is_volume else self._still)

    @cached_property
    def _still(self) -> Array:
        rng = np.random.default_rng(self.seed)
        if self.optics is None:
            return draw_scene(self.sample, self._drawn_shape, rng)
        return draw_volume(self.sample, self._drawn_shape, rng, self.optics)

    @cached_property
    def _movie(self) -> Callable[[int], Movie]:
        """Each plane has cells of its own, as when a two-photon microscope steps through layers far apart."""
        draw, seed, shape = MOVIES[self.sample], self.seed, self._drawn_shape
        return cache(lambda plane: draw(np.random.default_rng([seed, 2, plane]), shape))


def _scaled(frames: list[Array], mean: float | None) -> Floats:
    stack = as_floats(np.stack(frames))
    return stack if mean is None else as_floats(stack * (mean / stack.mean(dtype=np.float64)))

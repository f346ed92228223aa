"""Synthetic samples that change from frame to frame. Each is non-negative, with its bright structures near 1."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from fmdscale.kernels.simulation.processes import smooth_process, tethered_walk, transients
from fmdscale.kernels.simulation.scenes import (
    Shape,
    cell_bodies,
    count_for,
    deposit,
    random_places,
    smooth_field,
    strands,
    walks,
)
from fmdscale.kernels.types import Array, Floats, as_floats

_BLUR = 0.9  # the point-spread function's sigma, in pixels


class Movie(ABC):
    """A sample in time. Any frame can be drawn without those before it."""

    cells: Array | None = None  # each pixel's cell, numbered from 1, or 0

    @abstractmethod
    def frame(self, capture: int) -> Floats: ...

    def spots(self, capture: int) -> Array | None:
        """The ``(y, x)`` of each single molecule that is lit, in a sample that has them."""
        return None


def _draw_cells(rng: Generator, shape: Shape, count: int, radius: float) -> tuple[Array, Array]:
    """Oval cells that do not overlap: their labels, and each pixel's distance from its cell's centre (1 at the rim)."""
    labels, distances = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    reach, placed = int(1.8 * radius), 0
    for centre in random_places(rng, shape, 3 * count):
        window = tuple(
            slice(max(int(middle) - reach, 0), min(int(middle) + reach + 1, size))
            for middle, size in zip((centre.real, centre.imag), shape, strict=True)
        )
        y, x = np.mgrid[window]
        turned = (y + 1j * x - centre) * np.exp(1j * rng.uniform(0, np.pi)) / (radius * rng.uniform(0.8, 1.25))
        stretch, lobe = rng.uniform(1, 1.25), rng.uniform(0, 2 * np.pi)
        distance = np.hypot(turned.real * stretch, turned.imag / stretch)
        distance *= 1 + 0.07 * np.cos(3 * np.angle(turned) + lobe)
        inside = distance < 1
        if placed < count and inside.any() and not labels[window][distance < 1.1].any():
            placed += 1
            labels[window][inside], distances[window][inside] = placed, distance[inside]
    return labels, distances


def _per_pixel(labels: Array, values: Array) -> Array:
    return np.asarray(np.concatenate([[0], values]).astype(np.float32)[labels])


class _Calcium(Movie):
    """Two-photon calcium imaging: somata with dark nuclei, cells out of focus, dendrites, neuropil and vessels."""

    def __init__(self, rng: Generator, shape: Shape) -> None:
        radius, decay = rng.uniform(4.5, 7), rng.uniform(8, 24)

        def activity(count: int) -> Callable[[int], Array]:
            """Each source's brightness: its own resting level, times 1 + dF/F."""
            firing = transients(rng, 0.015 * rng.lognormal(0, 0.6, count), decay / 10, decay, synchrony=0.25)
            resting, size = rng.lognormal(0, 0.35, count), rng.uniform(0.5, 1.6, count)
            return lambda capture: resting * (1 + size * firing(capture))

        self.cells, distance = _draw_cells(rng, shape, count_for(rng, shape, 14 * radius**2), radius)
        self._cytoplasm = (0.12 + 0.18 * np.clip(4 * distance - 1.6, 0, 1)) * np.exp(0.1 * smooth_field(rng, shape, 3))
        self._deep_cells, _ = _draw_cells(rng, shape, count_for(rng, shape, 30 * radius**2), radius)
        self._dendrites = walks(rng, shape, count_for(rng, shape, 220), 45, 0.05)
        self._spines = 0.08 * rng.lognormal(0, 0.6, self._dendrites.shape)
        self._firing = [activity(n) for n in (self.cells.max(), self._deep_cells.max(), len(self._dendrites))]
        axons = strands(rng, shape, count_for(rng, shape, 25), 14, 0.1)
        self._neuropil = (0.08 + 0.04 * axons / max(axons.mean(), 1e-6)) * np.where(self.cells, 0.4, 1)
        self._waves = 0.06 * np.stack([1.5 + 0 * distance, *(smooth_field(rng, shape, 40) for _ in range(3))])
        self._wave_heights = smooth_process(rng, len(self._waves), decay / 2)
        vessels = ndimage.gaussian_filter(strands(rng, shape, count_for(rng, shape, 12000), 200, 0.03), 3)
        self._shadows = np.exp(0.15 * smooth_field(rng, shape, 90) - 4 * vessels)

    def frame(self, capture: int) -> Floats:
        assert self.cells is not None
        somata, deep, dendrites = (firing(capture) for firing in self._firing)
        sharp = self._neuropil * np.exp(np.einsum("k,kyx->yx", self._wave_heights(capture), self._waves))
        sharp += self._cytoplasm * _per_pixel(self.cells, somata)
        sharp += deposit(self.cells.shape, self._dendrites, self._spines * dendrites[:, None])
        blurred = ndimage.uniform_filter(0.07 * _per_pixel(self._deep_cells, deep), 7)
        return as_floats(ndimage.gaussian_filter(sharp + blurred, _BLUR) * self._shadows)


class _Voltage(Movie):
    """Voltage imaging: labelled membranes with spikes of one or two frames, on slower subthreshold swings."""

    def __init__(self, rng: Generator, shape: Shape) -> None:
        radius = rng.uniform(7, 10)
        self.cells, distance = _draw_cells(rng, shape, count_for(rng, shape, 12 * radius**2), radius)
        count = int(self.cells.max())
        self._membranes = (0.3 + 0.6 * distance**4) * _per_pixel(self.cells, rng.lognormal(0, 0.25, count))
        self._haze = 0.12 * np.exp(0.2 * smooth_field(rng, shape, 30)) + ndimage.gaussian_filter(self._membranes, 8) / 3
        self._spikes = transients(rng, 0.035 * rng.lognormal(0, 0.4, count), 0.1, 0.8, synchrony=0.1)
        self._swings = smooth_process(rng, count, 6)

    def frame(self, capture: int) -> Floats:
        assert self.cells is not None
        change = _per_pixel(self.cells, 0.45 * self._spikes(capture) + 0.05 * self._swings(capture))
        return as_floats(ndimage.gaussian_filter(self._membranes * (1 + change), _BLUR) + self._haze)


class _Molecules(Movie):
    """Diffraction-limited spots over a cell's autofluorescence."""

    def __init__(self, rng: Generator, shape: Shape) -> None:
        self._shape, self._sigma = shape, rng.uniform(1.1, 1.5)
        self._background = (0.25 + 0.15 * cell_bodies(rng, shape)) * np.exp(0.08 * smooth_field(rng, shape, 14))

    @abstractmethod
    def _lit(self, capture: int) -> tuple[Array, Array]:
        """Each spot's place, as ``y + ix``, and its peak."""

    def spots(self, capture: int) -> Array:
        places, _ = self._lit(capture)
        return np.stack([places.real, places.imag], axis=1)

    def frame(self, capture: int) -> Floats:
        places, peaks = self._lit(capture)
        steps = np.arange(-6, 7)
        pixels = np.round(places)[:, None, None] + steps[:, None] + 1j * steps
        light = peaks[:, None, None] * np.exp(-0.5 * (abs(pixels - places[:, None, None]) / self._sigma) ** 2)
        inside = (
            (pixels.real >= 0) & (pixels.real < self._shape[0]) & (pixels.imag >= 0) & (pixels.imag < self._shape[1])
        )
        return as_floats(self._background + deposit(self._shape, pixels[inside], light[inside]))


class _Diffusion(_Molecules):
    """Single molecules in Brownian motion, each with its own mobility: from nearly bound to 1.5 pixels a frame."""

    def __init__(self, rng: Generator, shape: Shape) -> None:
        super().__init__(rng, shape)
        count = count_for(rng, shape, 500)
        self._homes, self._peaks = random_places(rng, shape, count), rng.lognormal(0, 0.25, count)
        self._steps, self._walk = rng.uniform(0.1, 1.5, count), tethered_walk(rng, 2 * count, 60)

    def _lit(self, capture: int) -> tuple[Array, Array]:
        places = self._homes + self._steps * self._walk(capture).view(np.complex64)
        return places.real % self._shape[0] + 1j * (places.imag % self._shape[1]), self._peaks


class _Blinking(_Molecules):
    """Localisation microscopy: molecules light up at random places, most of them for a single frame."""

    _LONGEST = 5  # frames

    def __init__(self, rng: Generator, shape: Shape) -> None:
        super().__init__(rng, shape)
        self._seed, self._rate = int(rng.integers(2**63)), shape[0] * shape[1] / 1400

    def _lit(self, capture: int) -> tuple[Array, Array]:
        places, peaks = [], []
        for age in range(self._LONGEST):
            rng = np.random.default_rng([self._seed, capture + self._LONGEST - age])
            count = rng.poisson(self._rate)
            alive = rng.geometric(0.75, count) > age
            places.append(random_places(rng, self._shape, count)[alive])
            peaks.append(rng.lognormal(0, 0.25, count)[alive])
        return np.concatenate(places), np.concatenate(peaks)


class _Organelles(Movie):
    """Mitochondria that creep and bend, and vesicles that run and pause along microtubules."""

    def __init__(self, rng: Generator, shape: Shape) -> None:
        self._shape, self._cytosol = shape, 0.02 + 0.05 * cell_bodies(rng, shape)
        self._tubes = walks(rng, shape, count_for(rng, shape, 700), 24, 0.12)
        self._tube_light = rng.lognormal(-0.2, 0.3, (len(self._tubes), 1)) * rng.lognormal(0, 0.4, self._tubes.shape)
        self._bends = np.cos(np.outer(np.arange(3), np.linspace(0, np.pi, self._tubes.shape[1]))) * [[3], [1.5], [0.8]]
        self._creep = smooth_process(rng, 6 * len(self._tubes), rng.uniform(8, 20))
        self._tracks = walks(rng, shape, count := count_for(rng, shape, 450), 120, 0.02)
        self._vesicle_light, self._phases = rng.lognormal(2, 0.4, count), rng.uniform(0, 2 * np.pi, count)
        self._speeds = rng.uniform(0.3, 2, count) * (rng.random(count) < 0.6)  # in pixels a frame
        self._pauses = smooth_process(rng, count, 5)

    def frame(self, capture: int) -> Floats:
        bends = np.einsum("nk,ks->ns", self._creep(capture).view(np.complex64).reshape(-1, 3), self._bends)
        last = self._tracks.shape[1] - 1
        travelled = 2 * (self._speeds * capture + (1 + 5 * self._speeds) * self._pauses(capture))
        along = (last - 1) / 2 * (1 + np.sin(self._phases + 2 * travelled / last))  # to and fro
        before, rows = along.astype(int), np.arange(len(along))
        start, end = self._tracks[rows, before], self._tracks[rows, before + 1]
        sharp = deposit(self._shape, self._tubes + bends, self._tube_light)
        sharp += deposit(self._shape, start + (along - before) * (end - start), self._vesicle_light)
        return as_floats(ndimage.gaussian_filter(sharp, 1.3) + self._cytosol)


MOVIES: dict[str, Callable[[Generator, Shape], Movie]] = {
    "calcium": _Calcium,
    "voltage": _Voltage,
    "diffusion": _Diffusion,
    "blinking": _Blinking,
    "organelles": _Organelles,
}

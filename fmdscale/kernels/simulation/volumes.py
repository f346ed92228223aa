"""Synthetic samples in three dimensions, seen through the point-spread function of an objective.

A volume wraps around along every axis. Lengths are in pixels, and planes are ``_Z_STEP`` pixels apart.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage

from fmdscale.kernels.simulation.scenes import Shape
from fmdscale.kernels.types import Array, Floats, as_floats

OPTICS = ("confocal", "widefield")
DEPTH = 64  # planes

_PIXEL, _WAVELENGTH = 0.1, 0.52  # micrometres
_APERTURE, _REFRACTIVE_INDEX = 1.1, 1.33  # a water objective
_Z_STEP = 3.0
_VOXEL = np.array([_Z_STEP, 1, 1])

Size = tuple[int, int, int]


def point_spread(size: Size, optics: str) -> Floats:
    """The image of a point at index 0, of unit sum, by scalar diffraction from the objective's circular pupil.

    A confocal microscope multiplies that of its illumination by that of its detection, through a pinhole of about
    one Airy unit.
    """
    frequency = np.hypot(fft.fftfreq(size[1], _PIXEL)[:, None], fft.fftfreq(size[2], _PIXEL))
    pupil = frequency <= _APERTURE / _WAVELENGTH
    axial = np.sqrt(np.maximum((_REFRACTIVE_INDEX / _WAVELENGTH) ** 2 - frequency**2, 0))
    depths = fft.fftfreq(size[0], 1 / size[0]) * _Z_STEP * _PIXEL
    waves = ((pupil * np.exp(2j * np.pi * axial * depth)).astype(np.complex64) for depth in depths)
    spread = np.stack([abs(fft.ifft2(wave)) ** 2 for wave in waves])
    if optics == "confocal":
        spread *= ndimage.uniform_filter(spread, (0, 5, 5), mode="wrap")
    return as_floats(spread / spread.sum())


def _texture(rng: Generator, size: Size, scale: float) -> Array:
    """Smooth Gaussian noise of unit variance."""
    spectrum = ndimage.fourier_gaussian(fft.rfftn(rng.standard_normal(size, np.float32)), scale / _VOXEL, size[2])
    texture = fft.irfftn(spectrum, size)
    return np.asarray(texture / max(texture.std(), 1e-9))


def _random_points(rng: Generator, size: Size, volume_each: float) -> Array:
    count = max(2, round(np.prod(size * _VOXEL) / volume_each * rng.lognormal(0, 0.3)))
    return np.asarray(rng.uniform(0, size * _VOXEL, (count, 3)))


def _deposit(size: Size, points: Array, brightness: Array) -> Array:
    """Share each ``(z, y, x)`` point among its eight voxels."""
    places = (points / _VOXEL).reshape(-1, 3)
    amounts, volume = np.broadcast_to(brightness, points.shape[:-1]).ravel(), np.zeros(size, np.float32)
    for corner in np.ndindex(2, 2, 2):
        voxels = np.floor(places).astype(int) + corner
        np.add.at(volume, tuple((voxels % size).T), amounts * np.prod(1 - abs(places - voxels), axis=1))
    return volume


def _fibres(rng: Generator, size: Size, volume_each: float, length: int, bend: float) -> Array:
    starts = _random_points(rng, size, volume_each)
    headings = rng.normal(0, 1, (len(starts), 1, 3)) + np.cumsum(rng.normal(0, bend, (len(starts), length, 3)), axis=1)
    headings *= [0.5, 1, 1]  # cells lie flat
    points = starts[:, None] + np.cumsum(headings / np.linalg.norm(headings, axis=2, keepdims=True), axis=1)
    return _deposit(size, points, rng.lognormal(0, 0.5, (len(starts), 1)))


def _nearest_seeds(rng: Generator, size: Size, spacing: float) -> tuple[Array, Array, Array]:
    """For each voxel: the distance to its two nearest seeds, and a random number for the nearest."""
    from scipy.spatial import KDTree

    seeds = _random_points(rng, size, spacing**3)
    tree, traits = KDTree(seeds, boxsize=size * _VOXEL), rng.standard_normal(len(seeds))
    found = np.empty((3, *size), np.float32)
    for plane in range(size[0]):
        distance, seed = tree.query((np.moveaxis(np.indices((1, *size[1:])), 0, -1)[0] + [plane, 0, 0]) * _VOXEL, k=2)
        found[:, plane] = distance[..., 0], distance[..., 1], traits[seed[..., 0]]
    return found[0], found[1], found[2]


def _nuclei(rng: Generator, size: Size) -> Array:
    radius = rng.uniform(12, 20)
    nearest, second, trait = _nearest_seeds(rng, size, 2.8 * radius)
    rim = radius * (1 + 0.1 * trait + 0.07 * _texture(rng, size, radius / 2))
    chromatin = _texture(rng, size, 2)
    inside = np.clip(np.minimum(rim - nearest, second - nearest - 2), 0, 1)
    return np.asarray(0.02 + inside * (np.exp(0.25 * chromatin + 0.25 * trait) + 2 * np.maximum(chromatin - 1.6, 0)))


def _membranes(rng: Generator, size: Size) -> Array:
    nearest, second, trait = _nearest_seeds(rng, size, rng.uniform(28, 45))
    walls = np.exp(-(((second - nearest) / 3) ** 2) + 0.35 * _texture(rng, size, 5))
    return np.asarray(walls + 0.06 * np.exp(0.4 * trait))


def _filaments(rng: Generator, size: Size) -> Array:
    return np.asarray(_fibres(rng, size, 12000, 150, 0.06) + 0.3 * _fibres(rng, size, 3000, 30, 0.15))


def _mitochondria(rng: Generator, size: Size) -> Array:
    return np.asarray(ndimage.gaussian_filter(_fibres(rng, size, 3000, 25, 0.4), 1.3 / _VOXEL, mode="wrap"))


def _puncta(rng: Generator, size: Size) -> Array:
    points = _random_points(rng, size, 2500)
    return _deposit(size, points, rng.lognormal(0, 0.6, len(points)))


VOLUMES: dict[str, Callable[[Generator, Size], Array]] = {
    "filaments": _filaments,
    "nuclei": _nuclei,
    "membranes": _membranes,
    "mitochondria": _mitochondria,
    "puncta": _puncta,
}


def draw_volume(kind: str, shape: Shape, rng: Generator, optics: str = "confocal") -> Floats:
    """``DEPTH`` planes of a sample, non-negative and with their peak near 1."""
    size = (DEPTH, *shape)
    spectrum = fft.rfftn(as_floats(VOLUMES[kind](rng, size))) * fft.rfftn(point_spread(size, optics))
    volume = np.maximum(fft.irfftn(spectrum, size), 0)
    return as_floats(volume / max(float(np.quantile(volume, 0.999)), 1e-9))

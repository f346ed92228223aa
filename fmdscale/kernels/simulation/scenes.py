"""Synthetic still samples, such as nuclei and filaments. Each is non-negative, with its peak near 1."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from fmdscale.kernels.types import Array, Floats, as_floats

Shape = tuple[int, int]


def smooth_field(rng: Generator, shape: Shape, scale: float) -> Array:
    """Smooth Gaussian noise of about unit variance, with features ``scale`` pixels across."""
    zoom = max(int(scale / 2), 1)
    coarse = rng.standard_normal([size // zoom + 3 for size in shape], np.float32)
    sigma = scale / zoom / 2
    coarse = ndimage.gaussian_filter(coarse, sigma, mode="wrap") * max(3.5 * sigma, 1)
    if zoom > 1:
        coarse = ndimage.uniform_filter(coarse.repeat(zoom, 0).repeat(zoom, 1), zoom)
    return np.asarray(coarse[: shape[0], : shape[1]])


def count_for(rng: Generator, shape: Shape, area_each: float) -> int:
    """How many objects a frame holds, at about ``area_each`` pixels for each."""
    return max(1, round(shape[0] * shape[1] / area_each * rng.lognormal(0, 0.4)))


def deposit(shape: Shape, points: Array, brightness: Array) -> Array:
    """Share each point, given as ``y + ix``, among its four pixels. The frame wraps around."""
    image = np.zeros(shape[0] * shape[1])
    y, x = points.real.ravel(), points.imag.ravel()
    amount = np.broadcast_to(brightness, points.shape).ravel()
    for row in (np.floor(y), np.floor(y) + 1):
        for column in (np.floor(x), np.floor(x) + 1):
            index = row.astype(int) % shape[0] * shape[1] + column.astype(int) % shape[1]
            image += np.bincount(index, amount * (1 - abs(y - row)) * (1 - abs(x - column)), image.size)
    return image.reshape(shape)


def random_places(rng: Generator, shape: Shape, count: int) -> Array:
    """Points all over the frame, as ``y + ix``."""
    return rng.uniform(0, shape[0], count) + 1j * rng.uniform(0, shape[1], count)


def walks(rng: Generator, shape: Shape, count: int, length: float, bend: float) -> Array:
    """Persistent random walks, roughly aligned with their neighbours: a row of ``y + ix`` each, half a pixel apart."""
    starts = random_places(rng, shape, count)
    steps = int(2 * length)
    heading = smooth_field(rng, shape, 150)[starts.real.astype(int), starts.imag.astype(int)] + rng.normal(
        0, 0.5, count
    )
    angles = heading[:, None] + np.cumsum(rng.normal(0, bend, (count, steps)), axis=1)
    return np.asarray(starts[:, None] + np.cumsum(np.exp(1j * angles) / 2, axis=1))


def strands(rng: Generator, shape: Shape, count: int, length: float, bend: float) -> Array:
    """An image of fibres that taper at both ends."""
    points = walks(rng, shape, count, length, bend)
    steps = points.shape[1]
    along = np.arange(steps) / (steps * rng.uniform(0.3, 1, (count, 1)))
    taper = np.sqrt(np.maximum(np.sin(np.pi * np.minimum(along, 1)), 0))
    return deposit(shape, points, taper * rng.lognormal(0, 0.6, (count, 1)))


def cell_bodies(rng: Generator, shape: Shape) -> Array:
    """About 1 inside large cells, and near 0 between them."""
    return np.asarray(0.02 + np.clip(2 * smooth_field(rng, shape, 70) + rng.uniform(0, 1.5), 0, 1))


def _filaments(rng: Generator, shape: Shape) -> Array:
    fibres = strands(rng, shape, count_for(rng, shape, 900), min(160, sum(shape)), rng.uniform(0.005, 0.04))
    mesh = strands(rng, shape, count_for(rng, shape, 120), 25, 0.06)
    return np.asarray((fibres + 0.2 * mesh + 0.25) * cell_bodies(rng, shape))


def _mitochondria(rng: Generator, shape: Shape) -> Array:
    tubes = strands(rng, shape, count_for(rng, shape, 130), rng.uniform(8, 30), 0.18)
    tubes = ndimage.gaussian_filter(tubes, rng.uniform(0.4, 1.2)) * np.exp(0.25 * smooth_field(rng, shape, 3))
    return np.asarray((tubes + 0.04) * cell_bodies(rng, shape))


def _puncta(rng: Generator, shape: Shape) -> Array:
    count = count_for(rng, shape, 500)
    spots = deposit(shape, random_places(rng, shape, count), rng.lognormal(0, 0.7, count))
    return np.asarray((ndimage.gaussian_filter(spots, rng.uniform(0.5, 1.8)) + 0.004) * cell_bodies(rng, shape))


def _nearest_seeds(rng: Generator, shape: Shape, spacing: float) -> tuple[Array, Array, Array]:
    """For each pixel of a warped frame: the distance to its two nearest seeds, and a number for the nearest."""
    from scipy.spatial import KDTree

    count = count_for(rng, shape, spacing**2) + 1
    warp = np.stack([smooth_field(rng, shape, spacing) for _ in shape], axis=-1) * spacing / 9
    pixels = np.moveaxis(np.indices(shape), 0, -1) + warp
    distance, seed = KDTree(rng.uniform(0, shape, (count, 2))).query(pixels, k=2)
    return distance[..., 0], distance[..., 1], rng.standard_normal(count)[seed[..., 0]]


def _nuclei(rng: Generator, shape: Shape) -> Array:
    radius = rng.uniform(9, 28)
    nearest, second, trait = _nearest_seeds(rng, shape, radius * rng.uniform(3, 6))
    inside = np.clip(np.minimum(radius * (1 + 0.12 * trait) - nearest, second - nearest - 1), 0, 1)
    chromatin = 0.15 * smooth_field(rng, shape, 3) + 0.15 * smooth_field(rng, shape, 8)
    foci = np.maximum(smooth_field(rng, shape, 4) - 1.6, 0)
    return np.asarray(inside * (np.exp(chromatin + 0.25 * trait) + foci))


def _membranes(rng: Generator, shape: Shape) -> Array:
    nearest, second, trait = _nearest_seeds(rng, shape, rng.uniform(16, 45))
    walls = np.exp(-(((second - nearest) / rng.uniform(1.2, 3.5)) ** 2) + 0.4 * smooth_field(rng, shape, 10))
    return np.asarray((walls + 0.1 * np.exp(0.4 * trait)) * cell_bodies(rng, shape))


SCENES: dict[str, Callable[[Generator, Shape], Array]] = {
    "filaments": _filaments,
    "nuclei": _nuclei,
    "membranes": _membranes,
    "mitochondria": _mitochondria,
    "puncta": _puncta,
}


def draw_scene(kind: str, shape: Shape, rng: Generator, blur: float = 0.9) -> Floats:
    """A sample seen through a Gaussian point-spread function of ``blur`` pixels, with some haze."""
    sample = SCENES[kind](rng, shape).astype(np.float32)
    image = ndimage.gaussian_filter(sample, blur) + 0.15 * ndimage.gaussian_filter(sample, 5 * blur)
    return as_floats(image / max(float(np.quantile(image, 0.999)), 1e-6))

"""Crowded, finely textured scenes. Trained on sparse ones alone, a network takes faint texture for noise."""

import numpy as np
from scipy import ndimage

from fmdscale.kernels.simulation.scenes import smooth_field, strands


def _step(x):
    return np.clip(x + 0.5, 0, 1)


def _grain(rng, shape, most):
    return np.exp(sum(rng.uniform(0, most) * smooth_field(rng, shape, scale) for scale in (1.5, 3, 8, 25)))


def _outline(rng, shape, scale):
    """The signed distance to the edge of some ragged cells."""
    field = sum(smooth_field(rng, shape, scale / 2**k) * rng.uniform(0.3, 0.5) ** k for k in range(4))
    inside = field > rng.uniform(-0.8, 0.5)
    return ndimage.gaussian_filter(ndimage.distance_transform_edt(inside) - ndimage.distance_transform_edt(~inside), 1)


def _combed(rng, shape):
    """Specks drawn out along a slowly turning direction."""
    heading = rng.uniform(0, np.pi) + rng.uniform(0.2, 0.9) * smooth_field(rng, shape, rng.uniform(60, 200))
    specks = sum(smooth_field(rng, shape, scale) * rng.uniform() for scale in (1.2, 2.5, 6))
    specks = np.exp(rng.uniform(0.3, 1.2) * specks / specks.std())
    length, total = rng.uniform(2, 14), 0
    for along in np.arange(-2 * length, 2 * length):
        places = np.indices(shape) + along * np.stack([np.sin(heading), np.cos(heading)])
        total += np.exp(-0.5 * (along / length) ** 2) * ndimage.map_coordinates(specks, places, order=1, mode="wrap")
    return np.exp(rng.uniform(0.15, 0.55) * (total - total.mean()).clip(max=3.5 * total.std()) / total.std())


def fibres(rng, shape):
    """Overlapping cells full of bundles, with bright rims."""
    image = 0
    for _ in range(2):
        depth = _outline(rng, shape, rng.uniform(50, 160))
        rim = rng.uniform(0, 2) * np.exp(-abs(depth) / rng.uniform(0.7, 3) + 0.7 * smooth_field(rng, shape, 25))
        body = _combed(rng, shape) * np.exp(0.45 * smooth_field(rng, shape, 45))
        image += rng.uniform(0.2, 1) * _step(depth) * (body + rim) * _grain(rng, shape, 0.17)
    return image


def organelles(rng, shape):
    """Packed tubes and vesicles, some of them hollow."""
    length, radius = np.exp(rng.uniform(0.7, 3.3)), rng.uniform(1, 4)
    crowding = _step(_outline(rng, shape, rng.uniform(40, 120)) / 12 + 0.3)
    count = int(np.prod(shape) / (radius * (length + 4 * radius)) * rng.uniform(0.1, 0.5))
    spines = strands(rng, shape, count, length, rng.uniform(0.05, 0.25)) * _step(20 * crowding - 6) > 0.25
    distance = ndimage.gaussian_filter(ndimage.distance_transform_edt(~spines), 0.6)
    depth = radius * np.exp(0.25 * smooth_field(rng, shape, 6)) - distance
    walls = _step(depth) - rng.uniform(0, 0.9) * _step(depth - rng.uniform(1, 2))
    return (walls * np.exp(0.3 * smooth_field(rng, shape, 14)) + rng.uniform(0, 0.3) * crowding) * _grain(
        rng, shape, 0.22
    )


def contours(rng, shape):
    """Level sets of a random field: islands, rings and labyrinths."""
    scale = np.exp(rng.uniform(1.2, 3.2))
    field = smooth_field(rng, shape, scale) + rng.uniform(0, 0.5) * smooth_field(rng, shape, scale / 2.5)
    field += 0.6 * smooth_field(rng, shape, 6 * scale) - rng.uniform(0, 1.3)
    depth = field / np.hypot(*np.gradient(field)).mean()
    shapes = rng.uniform() * _step(depth / rng.uniform(0.5, 3)) + rng.uniform() * np.exp(
        -((depth / rng.uniform(0.6, 2)) ** 2)
    )
    return (shapes + rng.uniform(0, 0.2)) * _grain(rng, shape, 0.25)


def clouds(rng, shape):
    """Log-normal texture with a power-law spectrum, as of cytoplasm and tissue."""
    slope = rng.uniform(-0.1, 0.7)
    field = sum(smooth_field(rng, shape, 1.5 * 2**k) * 2 ** (slope * k) for k in range(6))
    return np.exp(rng.uniform(0.3, 0.9) * field / field.std()) * (
        0.03 + _step(_outline(rng, shape, 90) / rng.uniform(1, 8))
    )


TEXTURES = (fibres, organelles, fibres, organelles, contours, clouds)

"""What patch-based denoisers share: layouts, small matrix products, aggregation and correlated noise."""

import numpy as np

from fmdscale.kernels.filters import box_mean
from fmdscale.kernels.jit import inline
from fmdscale.kernels.noise.model import neighbour_correlation
from fmdscale.kernels.simd import LANES, add_halves, load, load_halves, splat, store, store_eight, total
from fmdscale.kernels.transforms import BLOCK, DCT
from fmdscale.kernels.types import Array, Floats

STEP = 4  # between reference blocks
PATCH = BLOCK * BLOCK
FAR = np.float32(1e15)  # pixels beyond the frame match nothing

PATCH_DCT = np.kron(DCT, DCT)

# Whitening by less than this would blow up whatever the spectrum misses.
LEAST_WHITENED = 0.05


def correlatedness(spectrum: Array) -> float:
    """From 0 for white noise to 1 for neighbours that correlate by a half or more."""
    return float(np.interp(neighbour_correlation(spectrum), (0.04, 0.5), (0, 1)))


def whitened(image: Floats, strength: float) -> Floats:
    """A guide for matching in which correlated noise has more degrees of freedom."""
    return image - strength * box_mean(image, 3) if strength else image


def whitening(spectrum: Array) -> tuple[Array, Array]:
    """Matrices from a patch's pixels to DCT coefficients of unit noise, and back. Both drop the mean."""
    deviation = np.sqrt(np.maximum(spectrum.ravel(), LEAST_WHITENED))[:, None]
    varying = (np.arange(PATCH) > 0)[:, None]
    return varying * PATCH_DCT / deviation, (varying * PATCH_DCT * deviation).T


@inline
def disc_widths(radius: int) -> Array:
    """How far each row of a disc reaches from its middle."""
    return np.asarray(np.sqrt((radius + 0.5) ** 2 - np.arange(-radius, radius + 1) ** 2).astype(np.intp))


@inline
def split_phases(image: Floats, radius: int, outside: np.float32) -> Floats:
    """Rows of ``(x % 4, x // 4)``, so that a vector holds one pixel of 16 blocks. Padded for the search."""
    height, width = image.shape
    margin = radius // STEP + 1
    phases = np.full((height + 2 * radius, STEP, width // STEP + 2 * margin + LANES), outside)
    for y in range(height):
        for phase in range(STEP):
            source, target = image[y, phase:], phases[y + radius, phase, margin:]
            for cell in range(width // STEP):
                target[cell] = source[STEP * cell]
    return phases


@inline
def read_patch(image: Floats, y: int, x: int, patch: Floats) -> np.float32:
    """Copy an 8x8 patch less its mean, and give that."""
    at, width = y * image.shape[1] + x, image.shape[1]
    a, b = load_halves(image, at, at + width), load_halves(image, at + 2 * width, at + 3 * width)
    c, d = load_halves(image, at + 4 * width, at + 5 * width), load_halves(image, at + 6 * width, at + 7 * width)
    mean = np.float32(total(a + b + (c + d)) / PATCH)
    for i, rows in enumerate((a, b, c, d)):
        store(patch, i * LANES, rows - mean)
    return mean


@inline
def add_patch(sums: Floats, cover: Floats, y: int, x: int, patch: Floats, mean: np.float32, weight: np.float32) -> None:
    width = sums.shape[1]
    for i in range(BLOCK // 2):
        at = (y + 2 * i) * width + x
        add_halves(sums, at, at + width, weight * (load(patch, i * LANES) + mean))
        add_halves(cover, at, at + width, splat(weight))


@inline
def combine_rows(weights: Floats, rows: Floats, out: Floats) -> None:
    """``out = weights @ rows``, for rows whose length is a multiple of 64."""
    length = rows.shape[1]
    for start in range(0, length, PATCH):
        a = b = c = d = splat(0)
        for k in range(len(weights)):
            at, weight = k * length + start, weights[k]
            a, b = a + weight * load(rows, at), b + weight * load(rows, at + LANES)
            c, d = c + weight * load(rows, at + 2 * LANES), d + weight * load(rows, at + 3 * LANES)
        for i, sums in enumerate((a, b, c, d)):
            store(out, start + i * LANES, sums)


@inline
def eight_products(matrix: Floats, first: int, vectors: Floats, start: int) -> tuple[object, ...]:
    """Eight rows of ``matrix``, stored as ``(rows // 8, columns, 8)``, times 16 vectors side by side."""
    a = b = c = d = e = f = g = h = splat(0)
    for k in range(matrix.shape[1]):
        x, m = load(vectors, start + k * LANES), matrix[first, k]
        a, b, c, d = a + m[0] * x, b + m[1] * x, c + m[2] * x, d + m[3] * x
        e, f, g, h = e + m[4] * x, f + m[5] * x, g + m[6] * x, h + m[7] * x
    return a, b, c, d, e, f, g, h


@inline
def multiply(matrix: Floats, vectors: Floats, start: int, out: Floats, out_start: int) -> None:
    for first in range(len(matrix)):
        store_eight(out, out_start + first * 8 * LANES, LANES, eight_products(matrix, first, vectors, start))


def in_eights(matrix: Array) -> Floats:
    """The layout that `eight_products` takes."""
    padded = np.pad(matrix, [(0, -len(matrix) % 8), (0, 0)])
    return np.ascontiguousarray(padded.reshape(-1, 8, matrix.shape[1]).transpose(0, 2, 1), np.float32)


def mirrored(tile: Floats, margin: int) -> tuple[Floats, tuple[slice, slice]]:
    """So that edge pixels lie in as many patches as any; and where the tile is in it."""
    return np.pad(tile, margin, mode="symmetric"), (slice(margin, -margin),) * 2


def sample_patches(image: Array, count: int, rng: np.random.Generator) -> Floats:
    """At random places, as ``(count, 64)``, less their means."""
    windows = np.lib.stride_tricks.sliding_window_view(image, (BLOCK, BLOCK))
    patches = windows[rng.integers(windows.shape[0], size=count), rng.integers(windows.shape[1], size=count)]
    flat = patches.reshape(count, PATCH)
    return np.asarray(flat - flat.mean(axis=1, keepdims=True), np.float32)

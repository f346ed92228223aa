"""A frame as the DCT spectra of its 8x8 blocks."""

from typing import NamedTuple

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.simd import HALF, LANES, load_eight, store_halves, transpose
from fmdscale.kernels.transforms import BLOCK, dct
from fmdscale.kernels.types import Array, Floats, as_floats

# Each coefficient's vertical plus horizontal frequency, from 0 to 14.
RING = np.add.outer(np.arange(BLOCK), np.arange(BLOCK)).ravel()
RING_SIZES = np.bincount(RING).astype(np.float32)
_EVEN = np.ones(RING.size, np.float32)


class Blocks(NamedTuple):
    """A frame's 8x8 blocks. Each field has an entry for each block, in row order."""

    spectra: Floats  # (blocks, 64)
    usable: Array
    varies: Array
    low: Array  # share of pixels clipped
    high: Array

    @property
    def levels(self) -> Array:
        return self.spectra[:, 0].astype(np.float64) / BLOCK


@kernel
def _transform(frame: Floats) -> Floats:
    height, width = frame.shape
    spectra = np.empty((height // BLOCK, width // BLOCK, BLOCK * BLOCK), np.float32)
    for row in range(height // BLOCK):
        for x in range(0, width, LANES):
            both = transpose(dct(transpose(dct(load_eight(frame, row * BLOCK * width + x, width)))))
            at = (row * width + x) * BLOCK
            for v in range(BLOCK):
                store_halves(spectra, at + v * BLOCK, at + (HALF + v) * BLOCK, both[v])
    return spectra


@kernel
def _tally(frame: Floats, low: float, high: float) -> Floats:
    """For each block: its pixels at either limit, and those that differ from its first."""
    tally = np.zeros((3, frame.shape[0] // BLOCK, frame.shape[1] // BLOCK), np.float32)
    for row in range(tally.shape[1]):
        for column in range(tally.shape[2]):
            first = frame[row * BLOCK, column * BLOCK]
            at_low = at_high = differing = 0
            for y in range(BLOCK):
                for x in range(BLOCK):
                    pixel = frame[np.uintp(row * BLOCK + y), np.uintp(column * BLOCK + x)]
                    at_low += pixel <= low
                    at_high += pixel >= high
                    differing += pixel != first
            tally[0, row, column], tally[1, row, column], tally[2, row, column] = at_low, at_high, differing
    return tally


def grid_of(frame: Array) -> tuple[int, int]:
    return frame.shape[0] // BLOCK, frame.shape[1] // BLOCK


@kernel
def around(grid: Array) -> Array:
    """The sum over each block's eight neighbours. At the edges the grid is mirrored."""
    height, width = grid.shape
    sums = -grid
    for y in range(height):
        for x in range(width):
            for row in (abs(y - 1) % height, y, abs(height - 1 - abs(height - 2 - y)) % height):
                for column in (abs(x - 1) % width, x, abs(width - 1 - abs(width - 2 - x)) % width):
                    sums[y, x] += grid[row, column]
    return sums


def block_spectra(frame: Array) -> Floats:
    """The 64 coefficients of each whole block, in row order."""
    rows, columns = grid_of(frame)
    whole = frame[: rows * BLOCK, : columns * BLOCK]
    even = np.pad(whole, [(0, 0), (0, BLOCK)]) if columns % 2 else whole
    return _transform(as_floats(even))[:, :columns].reshape(-1, BLOCK * BLOCK)


def _masked(spectra: Floats, constant: Array) -> Array:
    """Which blocks to leave out: constant ones, which are masks, borders or saturation, and the blocks beside them.

    None are left out if those neighbours are as dark, within their noise. The constant ones just caught no photon.
    """
    touching = (around(constant.astype(np.float64)) > 0).ravel() & ~(flat := constant.ravel())
    if not touching.any():
        return flat
    steps = (spectra[touching, 0] - np.median(spectra[flat, 0])) / BLOCK
    if np.mean(steps**2 < np.mean(spectra[touching][:, RING >= 7] ** 2, axis=1)) > 0.8:
        return np.zeros_like(flat)
    return np.asarray(flat | touching if np.mean(flat | touching) <= 0.9 else flat)


def split_blocks(frame: Floats, limits: tuple[float, float]) -> Blocks:
    """The blocks of a frame whose detector clips at these two limits."""
    spectra = block_spectra(frame)
    low, high, differing = _tally(frame, *limits)
    finite = np.isfinite(spectra[:, 0])
    spectra[~finite] = 0
    usable = finite & ~_masked(spectra, differing == 0)
    return Blocks(spectra, usable, differing.ravel() > 0, low.ravel() / BLOCK**2, high.ravel() / BLOCK**2)


@kernel
def _ring_sums(energies: Floats, weights: Floats) -> Floats:
    sums = np.zeros((len(energies), 2 * BLOCK), np.float32)
    for block in range(len(energies)):
        for v in range(BLOCK):
            for u in range(BLOCK):
                sums[block, u + v] += energies[block, v * BLOCK + u] * weights[v * BLOCK + u]
    return sums


def ring_sums(energies: Array, weights: Array = _EVEN) -> Floats:
    """The weighted sum of each ring's coefficients, as ``(ring, block)``."""
    return np.ascontiguousarray(_ring_sums(as_floats(energies), as_floats(weights))[:, :-1].T)

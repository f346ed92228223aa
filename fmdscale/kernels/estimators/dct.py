"""A frame as the DCT spectra of its 8x8 blocks."""

from typing import NamedTuple

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.simd import HALF, LANES, load_eight, store_halves, transpose
from fmdscale.kernels.transforms import BLOCK, dct
from fmdscale.kernels.types import Array, Floats, as_floats

# Each coefficient's vertical plus horizontal frequency, from 0 to 14.
RING = np.add.outer(np.arange(BLOCK), np.arange(BLOCK)).ravel()


class Blocks(NamedTuple):
    """Each field has an entry per block, in row order."""

    spectra: Floats  # (blocks, 64)
    usable: Array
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


def around(grid: Array) -> Array:
    """The sum over each block's eight neighbours. At the edges the grid is mirrored."""
    padded = np.pad(grid, 1, mode="reflect")
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return np.asarray(rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] - grid)


def split_blocks(frame: Floats, limits: tuple[float, float]) -> Blocks:
    rows, columns = grid_of(frame)
    whole = frame[: rows * BLOCK, : columns * BLOCK]
    even = np.pad(whole, [(0, 0), (0, BLOCK)]) if columns % 2 else whole
    spectra = _transform(as_floats(even))[:, :columns].reshape(-1, BLOCK * BLOCK)
    low, high, differing = _tally(as_floats(whole), *limits)
    # Constant areas are masks, borders or saturation, and they spill into the blocks beside them.
    constant = (differing == 0).astype(np.int8)
    usable = (constant + around(constant)).ravel() == 0
    if usable.mean() < 0.1:
        usable = constant.ravel() == 0
    finite = np.isfinite(spectra[:, 0])
    spectra[~finite] = 0
    return Blocks(spectra, usable & finite, low.ravel() / BLOCK**2, high.ravel() / BLOCK**2)


def band(energies: Array, first: int, last: int) -> Array:
    """Each block's mean over the coefficients whose ring is from ``first`` to ``last``."""
    chosen = (first <= RING) & (last >= RING)
    return np.asarray(
        np.einsum("bk,k->b", energies, chosen / np.float32(chosen.sum()), dtype=np.float32, casting="same_kind")
    )

"""Sub-pixel translation between frames, from the peak of their band-passed cross-correlation."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft

from fmdscale.kernels.denoise.tiling import middle
from fmdscale.kernels.filters import filter_valid
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.types import Array, as_floats

# Frames are halved first. That is four times less work, and the finest scale is mostly noise.
_BINOMIAL = as_floats(np.array([1, 5, 10, 10, 5, 1]) / 32)
_LARGEST_SIDE = 1024
_SMALLEST_SIDE = 32
_SIGNIFICANT = 5.5
_BAND = 0.9  # radians a half-size pixel; the weight peaks there


class _Grid(NamedTuple):
    """What all frames of one size share: the FFT's shape and frequencies, the window, and the band-pass weights."""

    shape: tuple[int, int]
    window: Array
    along_y: Array  # angular frequencies
    along_x: Array
    weight: Array


class Template(NamedTuple):
    """What frames are located against: a few captures at half size, their spectra after alignment, and their sum."""

    frames: list[Array]
    aligned: list[Array]
    total: Array


@lru_cache(maxsize=4)
def _grid(frame_shape: tuple[int, ...]) -> _Grid:
    sizes = [(min(size, _LARGEST_SIDE) - len(_BINOMIAL)) // 2 + 1 for size in frame_shape]
    ramps = [
        np.sin(np.pi / 2 * np.minimum(np.minimum(np.arange(n) + 0.5, n - 0.5 - np.arange(n)) * 8 / n, 1)) ** 2
        for n in sizes
    ]
    shape = fft.next_fast_len(sizes[0], real=True), fft.next_fast_len(sizes[1], real=True)
    along_y, along_x = 2 * np.pi * fft.fftfreq(shape[0]), 2 * np.pi * fft.rfftfreq(shape[1])
    radius = np.hypot(along_y[:, None], along_x) / _BAND
    weight = radius * np.exp(-(radius**2) / 2)
    return _Grid(shape, np.outer(*ramps).astype(np.float32), along_y, along_x, weight.astype(np.float32))


def _halved(frame: Array) -> Array | None:
    """Less its mean, and of a large frame only the middle. None for a frame that is tiny, blank or absent."""
    if min(frame.shape) < _SMALLEST_SIDE:
        return None
    small = filter_valid(as_floats(frame[middle(frame.shape, _LARGEST_SIDE)]), _BINOMIAL, 2)
    known = np.isfinite(small)
    values = small if known.all() else small[known]
    if values.size == 0 or values.min() == values.max():
        return None
    small -= values.mean()
    small /= np.float32(values.max() - values.min())  # so that no product leaves float32's range
    return small if values is small else np.where(known, small, np.float32(0))


def _spectrum(small: Array, grid: _Grid) -> Array:
    return np.asarray(fft.rfft2(small * grid.window, grid.shape))


@inline
def _phases(frequencies: Array, shift: float) -> Array:
    return np.exp(1j * frequencies * shift).astype(np.complex64)


@inline
def _agreement(cross: Array, weight: Array, down: Array, across: Array) -> float:
    """Of the phases with a shift, in standard errors. Two frames of mere noise give under 5."""
    sums, squares = np.zeros(len(across), np.float32), np.zeros(len(across), np.float32)
    for y in range(len(down)):
        for x in range(len(across)):
            value = cross[y, x] * down[y] * across[x]
            sums[x] += weight[y, x] * value.real / np.sqrt(value.real**2 + value.imag**2 + np.float32(1e-36))
            squares[x] += weight[y, x] ** 2
    return float(sums.sum() / np.sqrt(squares.sum() / 2))


@inline
def _derivatives(cross: Array, grid: _Grid, shift: Array) -> Array:
    """Of the correlation's Fourier series, by order in y and x."""
    down, found = _phases(grid.along_y, shift[0]), np.zeros((3, 3))
    across = _phases(grid.along_x, shift[1]).astype(np.complex128)
    across[0] /= 2  # the other columns stand for their mirror images too
    for order_y in range(3):
        columns = np.zeros(len(across), np.complex64)
        for y in range(len(down)):
            for x in range(len(across)):
                columns[x] += cross[y, x] * down[y]
            down[y] *= 1j * grid.along_y[y]
        terms = columns * across
        for order_x in range(3 - order_y):
            found[order_y, order_x] = terms.sum().real
            terms *= 1j * grid.along_x
    return found


@kernel
def _refine(cross: Array, correlation: Array, grid: _Grid) -> Array:
    """The whole-pixel peak, then Newton's method."""
    size = np.array(grid.shape)
    shift = ((np.array(divmod(correlation.argmax(), size[1])) + size // 2) % size - size // 2).astype(np.float64)
    if _agreement(cross, grid.weight, _phases(grid.along_y, shift[0]), _phases(grid.along_x, shift[1])) < _SIGNIFICANT:
        return np.full(2, np.nan)
    for _ in range(3):
        d = _derivatives(cross, grid, shift)
        determinant = d[2, 0] * d[0, 2] - d[1, 1] ** 2
        if d[2, 0] >= 0 or determinant <= 0:
            break
        step = np.array([d[0, 2] * d[1, 0] - d[1, 1] * d[0, 1], d[2, 0] * d[0, 1] - d[1, 1] * d[1, 0]])
        shift -= np.minimum(np.maximum(step / determinant, -0.6), 0.6)
    return np.asarray(shift)


def _locate(spectrum: Array, target: Array, grid: _Grid) -> Array:
    cross = spectrum * target.conj() * grid.weight
    return _refine(cross, fft.irfft2(cross, grid.shape), grid)


@kernel
def _moved(spectrum: Array, grid: _Grid, shift: Array) -> Array:
    return np.asarray(spectrum * np.outer(_phases(grid.along_y, shift[0]), _phases(grid.along_x, shift[1])))


def _register(small: Array, target: Array, grid: _Grid) -> tuple[Array, Array, Array]:
    """The shift in whole pixels, the rest, and the spectrum with the first undone.

    The window stays put while the scene moves, which shortens a shift by a few percent. So a large
    one is undone in whole pixels, and the rest found again.
    """
    whole, spectrum = np.zeros(2), _spectrum(small, grid)
    rest = _locate(spectrum, target, grid)
    if np.abs(rest).max() > 0.6:
        whole = np.rint(rest)
        spectrum = _spectrum(np.nan_to_num(move_back(small, whole), copy=False), grid)
        rest = _locate(spectrum, target, grid)
    return whole, rest, spectrum


def make_template(frames: Array) -> Template:
    smalls = [small for small in map(_halved, frames) if small is not None]
    aligned: list[Array] = []
    total: Array = np.zeros((), np.complex64)
    for small in smalls:
        grid = _grid(frames[0].shape)
        if aligned:
            _, rest, spectrum = _register(small, total, grid)
            aligned.append(_moved(spectrum, grid, np.nan_to_num(rest)))
        else:
            aligned.append(_spectrum(small, grid))
        total = total + aligned[-1]
    return Template(smalls, aligned, total)


def find_shift(frame: Array, template: Template) -> Array:
    """How far down and right the frame's scene lies from the template's, in pixels."""
    small = _halved(frame)
    if small is None or not template.frames:
        return np.full(2, np.nan)
    # A frame's own noise in the template would hold it where it is.
    own = [
        moved
        for held, moved in zip(template.frames, template.aligned, strict=True)
        if held[0, 0] == small[0, 0] and np.array_equal(held, small)
    ]
    target = template.total - sum(own) if len(own) < len(template.frames) else template.total
    whole, rest, _ = _register(small, target, _grid(frame.shape))
    return np.asarray(2 * (whole + rest))


def move_back(frame: Array, shift: Array) -> Array:
    """Undo the shift in whole pixels, which leaves the noise as it is. What comes into view is NaN."""
    out = np.full(frame.shape, np.nan, np.float32)
    steps = [(int(np.rint(np.nan_to_num(step))), size) for step, size in zip(shift, frame.shape, strict=True)]
    source, target = (
        tuple(slice(max(sign * step, 0), max(size + min(sign * step, 0), 0)) for step, size in steps)
        for sign in (1, -1)
    )
    out[target] = frame[source]
    return out

"""Means over captures. Each is summed in float64 and in order, so chunking changes nothing."""

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.threads import available_cores, parallel_map
from fmdscale.kernels.types import Array, Floats, as_floats

MODES = ("centered", "circular", "bin")

_RUN = 1024  # pixels, so that a window of frames stays in the cache


@kernel
def _add_frames(frames: Floats, window: Array, start: int, sums: Array, counts: Array) -> None:
    sums[:], counts[:] = 0, 0
    for capture in window:
        pixels = frames[capture, start:]
        for i in range(len(sums)):
            known = not np.isnan(pixels[i])
            sums[i] += pixels[i] if known else np.float32(0)
            counts[i] += np.float32(known)


@kernel
def _means(frames: Floats, windows: Array, own: Array, out: Floats, first: int, last: int) -> None:
    all_sums, all_counts = np.empty(_RUN), np.empty(_RUN, np.float32)
    for start in range(first, last, _RUN):
        size = min(_RUN, last - start)
        sums, counts = all_sums[:size], all_counts[:size]
        for i in range(len(windows)):
            _add_frames(frames, windows[i], start, sums, counts)
            means, pixels = out[i, start:], frames[max(own[i], 0), start:]
            for j in range(size):
                means[j] = np.nan if own[i] >= 0 and np.isnan(pixels[j]) else sums[j] / counts[j]


def _fill(frames: Array, windows: Array, own: Array, out: Floats) -> None:
    flat = as_floats(frames).reshape(len(frames), -1)
    edges = np.linspace(0, flat.shape[1], min(available_cores(), flat.shape[1] // _RUN + 1) + 1).astype(int).tolist()
    target = out.reshape(len(out), -1)
    parallel_map(lambda i: _means(flat, windows, own, target, edges[i], edges[i + 1]), range(len(edges) - 1))


def _windows(wanted: Array, n: int, mode: str, length: int) -> Array:
    starts = {"centered": np.clip(wanted - n // 2, 0, length - n), "circular": wanted, "bin": wanted * n}[mode]
    return np.asarray(np.add.outer(starts, np.arange(n)) % length)


def captures_needed(wanted: Array, n: int, mode: str, count: int) -> Array:
    """Those that these means can use, however short the stack turns out to be."""
    first, last = int(wanted[0]), int(wanted[-1])
    if mode == "bin":
        return np.arange(first * n, (last + 1) * n)
    near = np.arange(max(first - n + 1, 0) if mode == "centered" else first, min(last + n, count))
    return np.union1d(near, np.arange(n - 1)) if mode == "circular" else near


def window_means(frames: Array, held: Array, wanted: Array, length: int, *, n: int, mode: str) -> Floats:
    """The means numbered ``wanted`` of a stack of ``length`` captures, of which ``frames`` are those ``held``."""
    out = np.empty((len(wanted), *frames.shape[1:]), np.float32)
    wanted = wanted[wanted < (length // n if mode == "bin" else length * (length >= n))]
    out[len(wanted) :] = np.nan
    if len(wanted):
        own = np.full(len(wanted), -1) if mode == "bin" else np.searchsorted(held, wanted)
        _fill(frames, np.searchsorted(held, _windows(wanted, n, mode, length)), own, out)
    return out


def mean_frame(frames: Array) -> Floats:
    out = np.empty((1, *frames.shape[1:]), np.float32)
    _fill(frames, np.arange(len(frames))[None], np.full(1, -1), out)
    return np.asarray(out[0])


def totals(frames: Array) -> Array:
    """Each pixel's sum, and its number of values."""
    sums, counts = np.empty(frames[0].size), np.empty(frames[0].size, np.float32)
    _add_frames(as_floats(frames).reshape(len(frames), -1), np.arange(len(frames)), 0, sums, counts)
    return np.stack([sums, counts]).reshape(2, *frames.shape[1:])


def is_present(frame: Array) -> bool:
    return not (frame.dtype.kind == "f" and np.isnan(frame[0, 0]) and np.isnan(frame).all())


def stack_length(present: Array) -> int:
    return int(np.flatnonzero(present).max(initial=-1)) + 1


@kernel
def _finite_mean(frame: Floats) -> float:
    sums, counts = np.zeros(frame.shape[1]), np.zeros(frame.shape[1])
    for y in range(len(frame)):
        for x in range(frame.shape[1]):
            known = np.isfinite(frame[y, x])
            sums[x] += frame[y, x] if known else np.float32(0)
            counts[x] += known
    return float(sums.sum() / counts.sum())


def finite_mean(frame: Array) -> float:
    return _finite_mean(as_floats(frame))

"""Scoring a denoiser on a movie or z-stack: against the truth if it is known, and otherwise on held-out pixels."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.datasets import stored_dtype
from fmdscale.kernels import metrics
from fmdscale.kernels.averaging import is_present
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.checks import is_blank
from fmdscale.kernels.denoise.residual import measure_residual
from fmdscale.kernels.held_out import HeldOut, SquaredError
from fmdscale.kernels.types import Array
from fmdscale.learned.judge import harm_risk
from fmdscale.ops.averaging import average
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.denoising import denoise
from fmdscale.ops.images import finish
from fmdscale.ops.noise import estimate_noise
from fmdscale.ops.noise_input import Noise
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS
from fmdscale.studies.self_check import MOST_RISK
from fmdscale.studies.still_scores import peak_of

BASELINES = ("raw", "average")
CLIP_DIMS = (*SERIES_DIMS, *FRAME_DIMS)

_MOST_FRAMES = 128
_FEWEST_PLANES = 3  # of a movie of volumes
_MOST_VOXELS = 2**23
_WINDOWS = (2, 3, 5, 9, 17, 33, 65)
_MOST_UNCERTAIN = 1.0  # dB


class MovieScore(NamedTuple):
    """A method's figures on one stack. Those that could not be measured are NaN."""

    frames: float = 0
    psnr: float = math.nan
    ssim: float = math.nan
    seconds: float = math.nan  # for a frame, of the size that was scored
    gain: float = math.nan  # in dB: how much lower the squared error is than that of the raw frames
    uncertainty: float = math.nan  # the standard error of `gain` and `psnr`
    least_gain: float = math.nan  # two standard errors lower, and given even where `gain` is too uncertain
    window: float = math.nan  # for "average": the number of frames that does best


def excerpt(sizes: Mapping[Any, int], voxels: int = _MOST_VOXELS) -> dict[str, slice]:
    """The part of a stack that is scored: the first captures of the middle planes, and the middle of their frames."""
    captures = min(sizes.get("capture", 1), _MOST_FRAMES)
    planes = min(sizes.get("z", 1), max(_MOST_FRAMES // captures, _FEWEST_PLANES))
    pixels = voxels // (planes * captures)
    height = min(sizes["y"], max(math.isqrt(pixels), pixels // sizes["x"]))
    middles = {"z": planes, "y": height, "x": min(sizes["x"], pixels // height)}
    parts = {dim: slice((sizes[dim] - n) // 2, (sizes[dim] + n) // 2) for dim, n in middles.items() if dim in sizes}
    return parts | ({"capture": slice(captures)} if "capture" in sizes else {})


def _mean_squared_error(result: Array, truth: Array) -> SquaredError:
    squares = np.square(result - truth, dtype=np.float32)
    known = np.isfinite(squares)
    return SquaredError(float(squares.mean(where=known, dtype=float)) if known.any() else math.nan)


class _Judge:
    """Measures the squared error of methods on one clip, against its truth or on held-out pixels."""

    def __init__(self, clip: xr.DataArray, truth: Array | None) -> None:
        self.clip, self.truth = clip, truth
        if truth is None:
            self.held_out = HeldOut(clip.values)
        self.noise = self.held_out.noise if truth is None else _mean_squared_error(clip.values, truth)

    def run(self, method: Callable[[xr.DataArray], xr.DataArray]) -> tuple[SquaredError, Array, float]:
        """The method's error, its result and its seconds."""
        start = time.perf_counter()
        result = method(self.clip).values
        seconds = time.perf_counter() - start
        if self.truth is None:
            masked_result = method(self.clip.copy(data=self.held_out.masked)).values
            return self.held_out.error(result, masked_result), result, seconds
        return _mean_squared_error(result, self.truth), result, seconds

    def score(self, error: SquaredError, result: Array, peak: float) -> MovieScore:
        frames = math.prod(result.shape[:2])
        with np.errstate(divide="ignore", invalid="ignore"):
            value = np.float64(error.value)
            uncertainty = 10 / np.log(10) * error.uncertainty / value
            psnr, gain = 10 * np.log10(np.array([peak**2, self.noise.value]) / value)
            least_noise, most_error = (
                self.noise.value - 2 * self.noise.uncertainty,
                max(value, 0) + 2 * error.uncertainty,
            )
            least_gain = 10 * np.log10(least_noise / np.float64(most_error))
        if self.truth is not None:
            pairs = zip(*(images.reshape(frames, *result.shape[2:]) for images in (result, self.truth)), strict=True)
            ssim = float(np.mean([metrics.ssim(frame, true, peak) for frame, true in pairs if is_present(frame)]))
            return MovieScore(frames, psnr, ssim, gain=gain, uncertainty=0, least_gain=gain)
        if not (value > 0 and uncertainty <= _MOST_UNCERTAIN):
            return MovieScore(frames, least_gain=least_gain)
        return MovieScore(frames, psnr, gain=gain, uncertainty=uncertainty, least_gain=least_gain)

    def vetted_score(self, error: SquaredError, result: Array, peak: float) -> MovieScore:
        """`score`, unless the result seems to have lost part of the scene: held-out pixels count that as noise."""
        if self.truth is None:
            raw = self.clip.values
            risks = np.array([harm_risk(measure_residual(raw[at], result[at])) for at in np.ndindex(raw.shape[:2])])
            if np.isfinite(risks).any() and np.nanmean(risks) > MOST_RISK:
                return MovieScore(len(risks))
        return self.score(error, result, peak)


def _running_mean(clip: xr.DataArray, n: int) -> xr.DataArray:
    """The mean of ``n`` frames along the clip's second axis, which may be time or depth."""
    return average(xr.DataArray(clip.values, dims=CLIP_DIMS), n)


def distinct_captures(raw: Array) -> list[int]:
    """The captures of ``(z, capture, y, x)`` that are neither blank nor a repeat of the one before.

    Holding out pixels would turn a repeated frame into a new one, which a method treats differently.
    """
    present = [at for at in range(raw.shape[1]) if not is_blank(raw[:, at])]
    return [at for at in present if at == 0 or not np.array_equal(raw[:, at], raw[:, at - 1], equal_nan=True)]


def prepare_clip(images: xr.DataArray, captures: list[int], longer_second: bool = True) -> xr.DataArray:
    """The given captures of a ``(z, capture, y, x)`` stack, ready to score, with NaN in place of infinities.

    With ``longer_second``, the longer of z and time becomes the second axis. Held-out pixels measure the noise along
    that axis, and plain averaging runs along it.
    """
    clip = images.where(np.isfinite(images)).isel(capture=captures)
    return clip.transpose(*sorted(SERIES_DIMS, key=clip.sizes.__getitem__), ...) if longer_second else clip


def score_movie(
    raw: Array,
    truth: Array | None = None,
    *,
    method: Any,
    noise: Noise = "auto",
    options: Mapping[str, Any] | None = None,
    dtype: Any = None,
) -> MovieScore:
    """Score one method on a clip in memory, such as the `excerpt` of a stack.

    Args:
        raw: As ``(z, capture, y, x)``. Captures that are absent, blank, or repeat the one before, are left out.
        truth: It broadcasts against ``raw``. Without one, the method runs twice and is scored on held-out pixels.
        method, noise, options: As for `denoise`. The method may also be one of `BASELINES`.
        dtype: The type that the pixels were stored in, if not that of ``raw``. For uint8 the peak of PSNR and SSIM is
            255, and else it is the range of the raw pixels.
    """
    if not (captures := distinct_captures(raw)):
        return MovieScore()
    clip = prepare_clip(xr.DataArray(raw.astype(np.float32), dims=CLIP_DIMS), captures)
    if truth is not None:
        truth = prepare_clip(xr.DataArray(np.broadcast_to(truth, raw.shape), dims=CLIP_DIMS), captures).values
    clip.encoding["stored_dtype"] = raw.dtype if dtype is None else dtype
    judge, peak = _Judge(clip, truth), peak_of(clip) or float(clip.max() - clip.min())
    if method == "raw":
        score = judge.score(judge.noise, clip.values, peak)
        return score._replace(gain=0.0, uncertainty=0.0, least_gain=0.0)
    if method == "average":
        windows = [n for n in _WINDOWS if n <= clip.shape[1]] or [1]
        runs = ((*judge.run(partial(_running_mean, n=n))[:2], n) for n in windows)
        error, result, window = min(runs, key=lambda run: run[0].value)
        return judge.vetted_score(error, result, peak)._replace(window=window)
    model = estimate_noise(clip, noise) if isinstance(noise, str) else noise
    run: Callable[..., xr.DataArray] = partial(denoise, method=method, **(options or {}))
    run(clip[:3, :3, :64, :64], noise=(0, float(clip.var()) or 1))  # loading and compiling are no part of the time
    error, result, seconds = judge.run(partial(run, noise=model))
    score = judge.vetted_score(error, result, peak)
    return score._replace(seconds=seconds / score.frames)


def stack_scores(
    images: xr.DataArray,
    truth: xr.DataArray | None,
    method: str,
    denoiser: Denoiser | None,
    estimator: str,
    options: Mapping[str, Any],
) -> xr.DataArray:
    """Each stack's `MovieScore` on its `excerpt`, lazily, along ``axis``. A baseline has no ``denoiser``."""
    if denoiser:
        estimate_noise(images, estimator)  # lazy: it only refuses a wrong estimator before any task runs
    part, others = excerpt(images.sizes), [] if truth is None else [truth]
    clips = [array.variable.isel(part, missing_dims="ignore") for array in (images, *others)]
    clips = [clip.set_dims([*(dim for dim in SERIES_DIMS if dim not in clip.dims), *clip.dims]) for clip in clips]
    step: dict[str, Any] = {"operation": "score_movie", "method": method, "noise": estimator, "fmdscale": __version__}
    step |= {"neighbours": options.get("neighbours"), **denoiser.parameters()} if denoiser else {}
    kernel = partial(score_movie, method=method, noise=estimator, options=options, dtype=stored_dtype(images))
    operands, gpu = [Operand(clip, CLIP_DIMS) for clip in clips], bool(denoiser and denoiser.needs_gpu)
    values = map_frames("score_movie", kernel, operands, {"axis": len(MovieScore._fields)}, float, key=step, gpu=gpu)
    return finish(values, images, "scores", step, others)

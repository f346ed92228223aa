"""Scoring still stacks as the FMD paper does: each frame alone, against the mean of many captures."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.datasets import captures_of, main_images, stored_dtype
from fmdscale.kernels import metrics
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.pipeline import denoise_frame
from fmdscale.kernels.types import Array
from fmdscale.lineage import digest, take
from fmdscale.ops.averaging import average, ground_truth
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import finish
from fmdscale.ops.noise import estimate_noise
from fmdscale.ops.noise_input import model_of, noise_input
from fmdscale.schema import FRAME_DIMS

SCORES = ["psnr", "ssim", "seconds"]

_warm: set[tuple[int, type]] = set()  # the denoisers that this process has run


class Case(NamedTuple):
    """The frames of one dataset at one noise level, and their truth. ``level`` is the number of captures averaged."""

    level: int
    noisy: xr.DataArray
    truth: xr.DataArray
    scored: xr.DataArray  # which stacks
    peak: float | None
    averaged_from: xr.DataArray | None


def _score(
    frame: Array, truth: Array, *noise: Any, denoiser: Denoiser | None, peak: float | None
) -> tuple[float, float, float]:
    seconds = np.nan
    if denoiser and np.isfinite(frame).any():
        model = model_of(*noise)
        if (key := digest(denoiser.parameters()), type(denoiser)) not in _warm:
            denoise_frame(frame[:64, :64], model, denoiser)  # loading and compiling are no part of the time
            _warm.add((key, type(denoiser)))
        start = time.perf_counter()
        frame = denoise_frame(frame, model, denoiser)
        seconds = time.perf_counter() - start
    frame = frame if peak is None else np.clip(frame, 0, peak)
    return metrics.psnr(frame, truth, peak), metrics.ssim(frame, truth, peak), seconds


def peak_of(images: xr.DataArray) -> float | None:
    """The peak for PSNR and SSIM, where the pixels' type gives one."""
    return 255.0 if stored_dtype(images) == np.uint8 else None


def given_levels(dataset: xr.Dataset, levels: Sequence[int]) -> Iterator[Case]:
    """FMD's ``test_mix``, which comes with its noise levels and its ground truth."""
    images = main_images(dataset)
    for at in np.flatnonzero(np.isin(images["level"], levels)):
        noisy = take(images, {"level": at}).drop_vars("level")
        yield Case(int(images["level"][at]), noisy, dataset["reference"], captures_of(noisy) > 0, peak_of(images), None)


def averaged_levels(images: xr.DataArray, still: xr.DataArray, levels: Sequence[int]) -> Iterator[Case]:
    """The ``still`` stacks, averaged circularly to each level, with the mean of all their captures as the truth."""
    for level in levels:
        if (scored := still & (captures_of(images) > level)).any():
            noisy = average(images, level, "circular") if level > 1 else images
            yield Case(level, noisy, ground_truth(images), scored, peak_of(images), images)


def _calibrate(case: Case, estimator: str, protocol: str) -> xr.Dataset:
    if protocol == "single" or case.averaged_from is None:
        return estimate_noise(case.noisy, estimator, dim=() if protocol == "single" else None)
    # Circular averages share captures, so their differences hide noise: scale the raw model instead.
    raw = estimate_noise(case.averaged_from, estimator)
    step = {"operation": "scale", "by": 1 / case.level}
    return raw.assign({name: finish(raw[name].variable / case.level, raw[name], name, step) for name in ("a", "b")})


def frame_scores(case: Case, method: str, denoiser: Denoiser | None, estimator: str, protocol: str) -> xr.DataArray:
    """Each frame's `SCORES`, lazily. Frames are denoised alone, since the truth is made from the other captures."""
    model = noise_input(
        _calibrate(case, estimator, protocol) if denoiser and not denoiser.blind else (0, 0), case.noisy
    )
    step = {"operation": "score", "method": method, "peak": case.peak, "fmdscale": __version__}
    step |= denoiser.parameters() if denoiser else {}
    operands = [Operand(case.noisy, FRAME_DIMS), Operand(case.truth, FRAME_DIMS), *model.operands]
    kernel = partial(_score, denoiser=denoiser, peak=case.peak)
    gpu = bool(denoiser and denoiser.needs_gpu)
    values = map_frames("score", kernel, operands, {"axis": len(SCORES)}, float, key=step, gpu=gpu)
    return finish(values, case.noisy, "scores", step, [case.truth, *model.arrays])

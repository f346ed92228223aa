"""The FMD benchmark: PSNR, SSIM and time by method, noise level and configuration."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fmdscale import __version__
from fmdscale.datasets import captures_of, main_images, stored_dtype
from fmdscale.errors import InputError, StoreError
from fmdscale.io.opening import Data, groups_of
from fmdscale.io.storage.location import Source
from fmdscale.kernels import metrics
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.pipeline import denoise_frame
from fmdscale.kernels.types import Array
from fmdscale.lineage import digest, lineage_of, take
from fmdscale.messages import failure_lines, list_briefly
from fmdscale.ops.averaging import average, ground_truth
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import finish, require_captures
from fmdscale.ops.methods import make_denoiser, options_of, ready_methods
from fmdscale.ops.noise import estimate_noise
from fmdscale.ops.noise_input import model_of, noise_input
from fmdscale.ops.selection import select
from fmdscale.saving.collect import collect
from fmdscale.schema import FRAME_DIMS
from fmdscale.studies.checkpoint import Checkpoint
from fmdscale.training.stillness import still_stacks

LEVELS = (1, 2, 4, 8, 16)
PROTOCOLS = ("single", "stack")
SCORES = ["psnr", "ssim", "seconds"]

_warm: set[tuple[int, type]] = set()  # the denoisers that this process has run


class _Case(NamedTuple):
    """One noise level of one dataset."""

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


def _cases(dataset: xr.Dataset, levels: Sequence[int]) -> Iterator[_Case]:
    images = main_images(dataset)
    peak = 255.0 if stored_dtype(images) == np.uint8 else None
    if "level" in images.dims:
        for at in np.flatnonzero(np.isin(images["level"], levels)):
            noisy = take(images, {"level": at}).drop_vars("level")
            yield _Case(int(images["level"][at]), noisy, dataset["reference"], captures_of(noisy) > 0, peak, None)
        return
    require_captures(images, 2, "A benchmark's ground truth")
    truth, still = ground_truth(images), still_stacks(images)[0]
    for level in levels:
        if (scored := still & (captures_of(images) > level)).any():
            noisy = average(images, level, "circular") if level > 1 else images
            yield _Case(level, noisy, truth, scored, peak, images)


def _calibrate(case: _Case, estimator: str, protocol: str) -> xr.Dataset:
    if protocol == "single" or case.averaged_from is None:
        return estimate_noise(case.noisy, estimator, dim=() if protocol == "single" else None)
    # Circular averages share captures, so their differences hide noise: scale the raw model instead.
    raw = estimate_noise(case.averaged_from, estimator)
    step = {"operation": "scale", "by": 1 / case.level}
    return raw.assign({name: finish(raw[name].variable / case.level, raw[name], name, step) for name in ("a", "b")})


def _scores(case: _Case, method: str, denoiser: Denoiser | None, estimator: str, protocol: str) -> xr.DataArray:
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


def _run(scores: xr.DataArray, wanted: xr.DataArray, checkpoint: Checkpoint, what: str) -> Iterator[dict[str, Any]]:
    ids = lineage_of(scores).ids.transpose(*wanted.dims).values

    def keep(stack: tuple[int, ...], values: dict[str, Array]) -> None:
        frames = values["scores"].reshape(-1, len(SCORES))
        frames = frames[~np.isnan(frames[:, 0])]
        checkpoint.add(int(ids[stack]), [len(frames), *(frames.sum(axis=0) / max(len(frames), 1)).tolist()])

    pending = wanted & ~np.isin(ids, np.fromiter(checkpoint.scores, np.uint64))
    ordered = scores.transpose(*wanted.dims, ...).reset_coords(drop=True).to_dataset()
    if failed := collect(ordered, pending, what, keep)[1]:
        raise StoreError(list_briefly(failure_lines(failed)))
    labels = [wanted[dim].values.tolist() for dim in wanted.dims]
    for stack in map(tuple, np.argwhere(wanted.values)):
        row = {str(dim): along[at] for dim, along, at in zip(wanted.dims, labels, stack, strict=True)}
        yield row | dict(zip(["frames", *SCORES], checkpoint.scores[int(ids[stack])], strict=True))


def _test_data(source: Data, fov: int | None) -> list[xr.Dataset]:
    groups = groups_of(source)
    if "test_mix" in groups and fov in (None, 19):
        return [groups["test_mix"]]
    try:
        return list((groups if fov is None else select(groups, {"fov": [fov]})).values())
    except InputError as error:
        raise InputError(f"{error} Choose the held-out FOV with --fov.") from None


def _denoisers(
    methods: Sequence[str] | None, weights: Mapping[str, Source], options: Mapping[str, Any]
) -> dict[str, Denoiser | None]:
    """None stands for the raw frames."""
    names = methods or ["raw", *ready_methods(), *weights]
    known = {name: options_of(name) for name in names if name != "raw"}
    if unused := [option for option in options if not any(option in own for own in known.values())]:
        raise InputError(f"None of the methods has an option {unused[0]!r}.")
    if unused := [name for name in weights if name not in known]:
        raise InputError(f"There are weights for {unused[0]}, which is not among the methods.")

    def make(name: str) -> Denoiser:
        own = {option: value for option, value in options.items() if option in known[name]}
        return make_denoiser(name, own | ({"weights": weights[name]} if name in weights else {}))

    return {name: make(name) if name in known else None for name in names}


def benchmark(
    source: Data,
    methods: Sequence[str] | None = None,
    *,
    levels: Sequence[int] = LEVELS,
    protocol: str = "single",
    noise: str = "auto",
    fov: int | None = 19,
    weights: Mapping[str, Source] | None = None,
    options: Mapping[str, Any] | None = None,
    checkpoint: Source | None = None,
) -> pd.DataFrame:
    """A row for each method, noise level and stack: mean ``psnr``, ``ssim`` and ``seconds`` over its ``frames``.

    FMD's ``test_mix`` is scored against its own ground truth. Any other stack is averaged circularly
    to each level and scored against the mean of all its captures; moving stacks are left out. For
    8-bit data the peak is 255 and results are clipped to it.

    Args:
        methods: ``"raw"`` scores the noisy frames. By default, all that can run.
        protocol: ``"single"`` calibrates each frame alone, as the paper does; ``"stack"`` once a stack.
        noise: The estimator.
        fov: The held-out field of view, or None for all.
        weights: A file for each network that needs one.
        options: Each goes to the methods that have it, such as ``profile`` or ``device``.
        checkpoint: A file that keeps finished scores, so that the same call again resumes.
    """
    if protocol not in PROTOCOLS:
        raise InputError(f"Unknown protocol {protocol!r}. Choose from: {', '.join(PROTOCOLS)}.")
    if min(levels, default=0) < 1:
        raise InputError("A noise level is the number of captures averaged: 1 or more.")
    denoisers = _denoisers([methods] if isinstance(methods, str) else methods, weights or {}, options or {})
    finished, rows = Checkpoint(checkpoint), []
    cases = [case for dataset in _test_data(source, fov) for case in _cases(dataset, levels)]
    for method, denoiser in denoisers.items():
        for case in cases:
            scores = _scores(case, method, denoiser, noise, protocol)
            rows += [
                {"method": method, "level": case.level} | row
                for row in _run(scores, case.scored, finished, f"{method}, level {case.level}")
            ]
    if not rows:
        raise InputError("No stack can be scored: each needs a still scene, and more captures than the noise level.")
    return pd.DataFrame(rows)


def summarise(scores: pd.DataFrame, by: Sequence[str] = ()) -> pd.DataFrame:
    """Means over frames, by method, level and any other columns. A colour image counts as its channels."""
    keys = ["method", *by, "level"]
    totals = (
        scores[SCORES]
        .mul(scores["frames"], axis=0)
        .assign(frames=scores["frames"])
        .groupby([scores[key] for key in keys], sort=False)
        .sum(min_count=1)
    )
    return totals[SCORES].div(totals["frames"], axis=0).reset_index()

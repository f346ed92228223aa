"""Estimating the noise model."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.submission import mark_pooled
from fmdscale.errors import InputError, check_choice
from fmdscale.kernels.estimators.blind import BLIND_ESTIMATORS
from fmdscale.kernels.estimators.fitting import Calibration, fit_noise
from fmdscale.kernels.estimators.paired import PAIRED_ESTIMATORS, measure_paired
from fmdscale.kernels.transforms import BLOCK
from fmdscale.ops.averaging import ground_truth, stack_lengths
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.camera import Camera, Origin, corrected
from fmdscale.ops.images import finish, labelled, matched_reference, our_names, require_captures, with_their_names
from fmdscale.ops.sampling import measure_stacks, sample_stacks
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, SPECTRUM_DIMS, stack_dims

ESTIMATORS = (*BLIND_ESTIMATORS, "cnn", *PAIRED_ESTIMATORS)

_FIELDS: dict[str, tuple[str, dict[str, int], Any]] = {
    "a": ("noise.a", {}, float),
    "b": ("noise.b", {}, float),
    "offset": ("noise.offset", {}, float),
    "spectrum": ("noise.spectrum", dict.fromkeys(SPECTRUM_DIMS, BLOCK), float),
    "estimator": ("estimator", {}, object),
    "motion": ("motion", {}, float),
    "note": ("note", {}, object),
    "pieces": ("pieces", {}, object),
}


def pooled_dims(images: xr.DataArray, dim: str | Sequence[str] | None) -> list[str]:
    asked = SERIES_DIMS if dim is None else [dim] if isinstance(dim, str) else dim
    for name in asked:
        if name in FRAME_DIMS or (name not in images.dims and name not in SERIES_DIMS):
            choices = ", ".join(str(name) for name in images.dims if name not in FRAME_DIMS)
            raise InputError(f"Cannot pool over {name!r}. The images have: {choices or 'one frame'}.")
    return [str(name) for name in images.dims if name in asked]


def _blind_evidence(images: xr.DataArray, method: str, pooled: Sequence[str]) -> xr.Variable:
    if method == "stack":
        require_captures(
            images if "capture" in pooled else images.isel(capture=0, missing_dims="ignore"),
            2,
            "The stack estimator",
        )
    if method != "cnn":
        return measure_stacks(images, pooled, method)
    kernel = import_module("fmdscale.learned.paper_networks").measure_cnn
    return map_frames("measure_noise", kernel, [sample_stacks(images, pooled, images.sizes)], {}, object, key=method)


def _paired_evidence(
    images: xr.DataArray, reference: xr.DataArray, method: str, pooled: Sequence[str], offset: float | None
) -> xr.Variable:
    repeats = images.sizes.get("capture", 1) > 1
    mean, captures = (ground_truth(images), stack_lengths(images)) if repeats else (reference, xr.Variable((), 1))
    samples = [sample_stacks(array, pooled, images.sizes) for array in (images, reference, mean)]
    kernel = partial(measure_paired, estimator=method, offset=offset)
    if "z" in pooled and "z" in captures.dims:  # without a lineage, each plane's captures are counted
        captures = captures.max("z")
    return map_frames("measure_noise", kernel, [*samples, Operand(captures)], {}, object, key=(method, offset))


def _fit(evidence: Any, offset: float | None) -> Calibration:
    return fit_noise(list(np.ravel(evidence)), offset)


def estimate_noise(
    images: Any,
    method: str = "auto",
    *,
    dim: str | Sequence[str] | None = None,
    reference: Any = None,
    offset: float | None = None,
    camera: Camera | None = None,
    origin: Origin = None,
    axes: str | None = None,
) -> xr.Dataset:
    """Measure the detector's noise in the images themselves, as the model ``variance = a * mean + b``.

    ``a`` is the counts per photon, times the detector's excess noise factor. ``b``, in counts squared, is the read
    noise's variance minus ``a * offset``. The ``spectrum`` describes how the noise of nearby pixels is correlated.

    Args:
        images, axes: As for `denoise`.
        method: ``"stack"`` uses differences between captures of a still scene. ``"single"`` uses
            each frame alone, and ``"foi"`` too but takes the noise as white. ``"auto"`` is
            ``"stack"`` where it holds, else ``"single"`` on the differences of neighbouring frames.
            ``"cnn"`` is a network, and needs torch. ``"variance"``, ``"cumulant"`` and ``"likelihood"``
            take a reference, and the noise as white.
        dim: What to pool over; by default ``z`` and ``capture``, for one model a stack. ``()`` gives
            one a frame, and adding ``sample`` and ``fov`` one for each detector setting.
        reference: The noise-free images. It may be the mean of these very captures.
        offset: The detector's offset, if known. Else it is taken as ``max(-b / a, 0)``.
        camera, origin: An sCMOS camera's maps, and where the frames lie on them. See `correct_camera`.

    Returns:
        ``a``, ``b``, ``offset``, ``spectrum``, the ``estimator`` used, ``motion`` (by what share
        captures differ more than their noise) and a ``note``. Where the noise cannot be estimated,
        the numbers are NaN and the note says why. Where a stack's gain or offset changes, ``pieces``
        holds the models of its other parts, as JSON.

    Example:
        >>> import fmdscale as fs
        >>> raw = fs.simulate("nuclei", captures=8, shape=(64, 64), gain=3).raw
        >>> noise = fs.estimate_noise(raw)  # pass it on as denoise(raw, noise=noise)
        >>> round(float(noise.a.squeeze()))
        3
    """
    array = corrected(labelled(images, axes=axes).drop_vars(list(_FIELDS), errors="ignore"), camera, origin)
    check_choice("noise estimator", method, ESTIMATORS)
    if (reference is None) == (method in PAIRED_ESTIMATORS):
        needs = (
            "needs a reference" if reference is None else f"takes no reference, unlike {', '.join(PAIRED_ESTIMATORS)}"
        )
        raise InputError(f"The {method} estimator {needs}.")
    pooled = pooled_dims(array, our_names(dim, images, axes))
    others = [] if reference is None else [matched_reference(reference, array)]
    evidence = (
        _paired_evidence(array, others[0], method, pooled, offset) if others else _blind_evidence(array, method, pooled)
    )
    across = stack_dims(pooled)
    fits = map_frames("fit_noise", partial(_fit, offset=offset), [Operand(evidence, across)], {}, object, key=offset)
    if across and fits.chunks is not None:
        mark_pooled(fits.data)
    step = {
        "operation": "estimate_noise",
        "method": method,
        "dim": None if dim is None else sorted(pooled),
        "offset": offset,
    }
    model = xr.Dataset(
        {
            name: finish(map_frames(name, attrgetter(path), [Operand(fits)], out, dtype), array, name, step, others)
            for name, (path, out, dtype) in _FIELDS.items()
        }
    )
    return model if axes else with_their_names(model, images)  # `noise=` knows bioio's names, but no others

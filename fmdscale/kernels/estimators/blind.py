"""Choosing and running an estimator that needs no reference."""

from dataclasses import replace

import numpy as np

from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.estimators.fitting import fit_line
from fmdscale.kernels.estimators.foi import measure_foi
from fmdscale.kernels.estimators.single import measure_single
from fmdscale.kernels.estimators.stack import MOVING, measure_stack, shared_structure
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats, as_floats

BLIND_ESTIMATORS = ("auto", "stack", "single", "foi")

MOVED = "the scene moves"
_SINGLE_FRAME_PIXELS = 2**20


def distinct_frames(captures: Array) -> list[Floats]:
    """Without absent, blank and repeated frames."""
    kept: list[Floats] = []
    for frame in map(as_floats, captures):
        varies = np.fmax.reduce(frame, axis=None) > np.fmin.reduce(frame, axis=None)
        if varies and not any(_same(frame, other) for other in kept):
            kept.append(frame)
    return kept


def _same(frame: Floats, other: Floats) -> bool:
    rows = len(frame) // 2, slice(None)
    return all(np.array_equal(frame[part], other[part], equal_nan=True) for part in rows)


def _variance_ratio(evidence: Evidence, other: Evidence) -> float:
    level = evidence.curve[evidence.curve[:, 2].argmax(), 0]
    variances = [fit_line(entry.curve, entry.level_error).variance(level) for entry in (evidence, other)]
    return float(variances[0] / max(float(variances[1]), 1e-30))


def measure_noise(stack: Array, estimator: str) -> Evidence:
    """``stack`` is ``(plane, capture, y, x)``: a bounded sample, as `sampling` picks it."""
    planes = [distinct_frames(captures) for captures in stack]
    frames = [frame for plane in planes for frame in plane]
    if not frames:
        return Evidence(note="the frames are blank" if np.isfinite(stack).any() else "")
    if min(stack.shape[-2:]) < BLOCK:
        return Evidence(note="the frames are under 8 pixels wide")
    some = frames[:: -(-len(frames) * frames[0].size // _SINGLE_FRAME_PIXELS)]
    if estimator == "foi":
        return measure_foi(some)
    repeated = [plane for plane in planes if len(plane) > 1]
    if estimator == "single" or (estimator == "auto" and not repeated):
        return measure_single(some)
    if not repeated:
        return Evidence(note="fewer than two distinct captures")
    direct = measure_stack(repeated)
    motion, single = direct.motion, None
    if motion <= MOVING and shared_structure(repeated[0]) < 1.5:
        # The captures have little in common: a blank field, or unrelated scenes.
        single = measure_single(some)
        if len(single.curve) and (ratio := _variance_ratio(direct, single)) > 1.5:
            motion = ratio - 1
    if motion <= MOVING:
        return direct
    if estimator == "stack":
        return Evidence(motion=motion, note=MOVED if motion > MOVING else direct.note)
    return replace(single or measure_single(some), motion=motion, note=MOVED if motion > MOVING else "")

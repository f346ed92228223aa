"""Choosing and running an estimator that needs no reference."""

from dataclasses import replace

import numpy as np

from fmdscale.kernels.denoise.holes import LEAST_FINITE, fill_holes, has_holes
from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.estimators.fitting import fit_line
from fmdscale.kernels.estimators.foi import measure_foi
from fmdscale.kernels.estimators.single import measure_single
from fmdscale.kernels.estimators.stack import MOVING, measure_stack, shared_structure
from fmdscale.kernels.filters import box_mean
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


def _is_drawn(frame: Floats) -> bool:
    """Masks and labels are flat nearly everywhere, in the dark and in the light. Their edges are no noise."""
    rows = frame[:: len(frame) // 64 + 1]
    left, flat = rows[:, :-1], rows[:, 1:] == rows[:, :-1]
    sides = left > np.fmin.reduce(rows, axis=None), left < np.fmax.reduce(rows, axis=None)
    return all(np.count_nonzero(flat & side) > 0.8 * np.count_nonzero(side) for side in sides)


def _with_specks_filled(frame: Floats) -> tuple[Floats, float]:
    """Scattered NaN pixels would spoil every block. Also gives the share of them, which then has no noise."""
    if not has_holes(frame, LEAST_FINITE):
        return frame, 0.0
    holes, filled = ~np.isfinite(frame), frame.copy()
    fill_holes(frame, LEAST_FINITE, filled, 0, 0, np.nan)
    wide = box_mean(holes, 5) > 0.5
    filled[holes & wide] = np.nan
    return filled, float(holes[~wide].mean()) if not wide.all() else 0.0


def measure_noise(stack: Array, estimator: str) -> Evidence:
    """``stack`` is ``(plane, capture, y, x)``: a bounded sample, as `sampling` picks it."""
    planes = [[_with_specks_filled(frame) for frame in distinct_frames(captures)] for captures in stack]
    frames = [frame for plane in planes for frame, _ in plane]
    if not frames:
        return Evidence(note="the frames are blank" if np.isfinite(stack).any() else "")
    if min(stack.shape[-2:]) < BLOCK:
        return Evidence(note="the frames are under 8 pixels wide")
    if all(map(_is_drawn, frames)):
        return Evidence(note="no noise to measure")
    evidence = _measure([[frame for frame, _ in plane] for plane in planes], estimator)
    measured = 1 - np.mean([filled for plane in planes for _, filled in plane])
    return replace(evidence, curve=evidence.curve / [1, measured, 1])


def _measure(planes: list[list[Floats]], estimator: str) -> Evidence:
    frames = [frame for plane in planes for frame in plane]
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
    single = single or measure_single(some)
    return replace(single, motion=motion, note=MOVED if motion > MOVING else single.note)

"""Choosing and running an estimator that needs no reference."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.denoise.holes import LEAST_FINITE, fill_holes, has_holes, with_blank_lines_marked
from fmdscale.kernels.estimators.blinking import noise_between_spots, sample_changes, takes_blinking_for_noise
from fmdscale.kernels.estimators.ceilings import (
    noise_under_crowd,
    unless_dark_patches_are_quieter,
    unless_differences_are_lower,
)
from fmdscale.kernels.estimators.curves import fitted_variance
from fmdscale.kernels.estimators.dct import grid_of
from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.estimators.field import field_of
from fmdscale.kernels.estimators.fitting import line_of
from fmdscale.kernels.estimators.foi import measure_foi
from fmdscale.kernels.estimators.single import FEWEST_BLOCKS, measure_field, observe
from fmdscale.kernels.estimators.stack import (
    MOVING,
    SHARED,
    measure_still,
    motion,
    persistence,
    shared_noise,
    slides,
    unexplained,
)
from fmdscale.kernels.filters import box_mean
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats, as_floats

BLIND_ESTIMATORS = ("auto", "stack", "single", "foi")

MOVED = "the scene moves"
_SINGLE_FRAME_PIXELS = 2**20
_LARGEST_VALUE = 1e12  # far beyond this, sums of squares overflow float32


def distinct_frames(captures: Array | Sequence[Array]) -> list[Floats]:
    """The frames as floats, without those that are all NaN, hold one value, or repeat an earlier one."""
    kept: list[Floats] = []
    for frame in map(as_floats, captures):
        varies = np.fmax.reduce(frame, axis=None) > np.fmin.reduce(frame, axis=None)
        if varies and not any(_same(frame, other) for other in kept):
            kept.append(frame)
    return kept


def _same(frame: Floats, other: Floats) -> bool:
    middle = len(frame) // 2
    return not (frame[middle] < other[middle]).any() and np.array_equal(frame, other, equal_nan=True)


def _is_drawn(frame: Floats) -> bool:
    """Whether the frame is a mask or a label image: flat nearly everywhere, so that its edges would pass for noise."""
    rows = frame[:: len(frame) // 64 + 1]
    left, flat = rows[:, :-1], rows[:, 1:] == rows[:, :-1]
    sides = left > np.fmin.reduce(rows, axis=None), left < np.fmax.reduce(rows, axis=None)
    return all(np.count_nonzero(flat & side) > 0.8 * np.count_nonzero(side) for side in sides)


def _with_specks_filled(frame: Floats) -> tuple[Floats, float]:
    """The frame with its small holes filled, and their share of the pixels. Wide holes become NaN.

    Scattered NaN pixels and thin blank lines would otherwise rule out nearly every block.
    """
    frame = with_blank_lines_marked(frame)
    if not has_holes(frame, LEAST_FINITE):
        return frame, 0.0
    holes = ~np.isfinite(frame)
    wide = box_mean(holes, 5) > 0.5
    filled = np.where(holes & wide, np.float32(0), frame)  # so that no time is spent on filling them
    fill_holes(frame, LEAST_FINITE, filled, 0, 0, np.nan)
    filled[holes & wide] = np.nan
    return filled, float(holes[~wide].mean()) if not wide.all() else 0.0


def measure_runs(runs: Sequence[Sequence[Array]], estimator: str, ends: Sequence[Array] = ()) -> Evidence:
    """Measure the noise in runs of consecutive frames with one of the `BLIND_ESTIMATORS`.

    Args:
        ends: The same part of the stack's first and last frames, to find motion that is too slow to show in a run.
    """
    distinct = [frames for run in runs if (frames := distinct_frames(run))]
    if not distinct:
        return Evidence(note="the frames are blank" if any(np.isfinite(run).any() for run in runs) else "")
    if min(distinct[0][0].shape) < BLOCK:
        return Evidence(note="the frames are under 8 pixels wide")
    if np.mean(np.nan_to_num(abs(distinct[0][0][::4]), posinf=0) > _LARGEST_VALUE) > 0.1:
        raise InputError(
            "Pixel values are over 10^12, the limit for estimating noise. Divide the images by a constant."
        )
    if all(_is_drawn(frame) for run in distinct for frame in run):
        return Evidence(note="no noise to measure")
    filled = [[_with_specks_filled(frame) for frame in run] for run in distinct]
    distinct = [[frame for frame, _ in run] for run in filled]
    evidence = _measure(distinct, estimator, [_with_specks_filled(frame)[0] for frame in distinct_frames(ends)])
    if estimator in ("auto", "single"):
        evidence = unless_dark_patches_are_quieter(evidence, distinct[0][0])
    measured = 1 - np.mean([share for run in filled for _, share in run])
    return replace(evidence, curve=evidence.curve / [1, measured, 1])


def _without_spots(evidence: Evidence, runs: list[list[Floats]], is_of_differences: bool = False) -> Evidence:
    """The evidence or, where it takes fine spots for noise, the noise between those spots."""
    if not len(evidence.curve):
        return evidence
    changes, under_crowd = sample_changes(runs), noise_under_crowd(evidence, runs)
    if not changes or not (under_crowd or takes_blinking_for_noise(evidence, changes, is_of_differences)):
        return under_crowd or evidence
    between = replace(noise_between_spots(changes), motion=evidence.motion)
    level = float(changes.still_level.mean())
    return min(between, under_crowd or between, key=lambda found: line_of(found).variance(level))


def _some_frames(runs: list[list[Floats]]) -> list[Floats]:
    """Evenly spaced frames of these runs, about a million pixels in all."""
    frames = [frame for run in runs for frame in run]
    return frames[:: -(-sum(frame.size for frame in frames) // _SINGLE_FRAME_PIXELS)]


def _limits(frames: Sequence[Floats]) -> tuple[float, float]:
    return clipping_limits(np.concatenate([frame.ravel() for frame in frames]))


def _measure_frames(frames: list[Floats]) -> Evidence:
    """Measure each frame alone. Frames too small for the blocks' statistics get Foi's estimator."""
    runs = [[frame] for frame in frames]
    field = field_of(runs, _limits(frames))
    seen = field and observe(field, runs)
    return measure_field(field, seen) if field and seen else measure_foi(frames)


def _measure_series(runs: list[list[Floats]], ends: list[Floats]) -> Evidence:
    """Measure the differences between frames. The curve is empty if they show no noise, or if frames share theirs."""
    limits = _limits([run[0] for run in runs])
    field = field_of(runs, limits)
    persistent = persistence(field) if field else 0.0
    shared = persistent - 1 if persistent > SHARED else shared_noise(max(runs, key=len))
    if shared and not slides(runs[0]):  # a bright scene that drifts also changes slowly at the finest scale
        return Evidence(motion=shared, note=MOVED)
    if not field or not (seen := observe(field, runs)):
        return Evidence(note="no noise to measure")
    evidence = measure_field(field, seen)
    variance, line = fitted_variance(evidence.curve, field, evidence.level_error, evidence.darkest)
    moved = motion(field, field_of([ends], limits) if len(ends) > 1 else None, variance, line.a)
    if moved <= MOVING and (still := measure_still(field, evidence, variance)):
        return replace(still, motion=moved)
    moved = max(moved, unexplained(field, variance))
    return (
        replace(evidence, motion=moved, note=MOVED)
        if moved > MOVING
        else replace(evidence, estimator="stack", motion=moved)
    )


def _measure(runs: list[list[Floats]], estimator: str, ends: list[Floats]) -> Evidence:
    if estimator == "foi":
        return measure_foi(_some_frames(runs))
    repeated = [run for run in runs if len(run) > 1]
    if estimator == "single" or (estimator == "auto" and not repeated):
        return _without_spots(_measure_frames(_some_frames(runs)), runs)
    if not repeated:
        return Evidence(note="fewer than two distinct captures")
    series = _measure_series(repeated, ends)
    if estimator == "stack":
        return series if series.estimator == "stack" else Evidence(motion=series.motion, note=series.note)
    if len(series.curve):
        return _without_spots(series, runs, is_of_differences=True)
    single = _measure_frames(_some_frames(runs))
    if len(single.curve) and sum(len(run) // 2 * math.prod(grid_of(run[0])) for run in repeated) < FEWEST_BLOCKS:
        return unless_differences_are_lower(single, repeated)
    note = MOVED if series.motion > MOVING else single.note
    return _without_spots(replace(single, motion=series.motion, note=note), runs)

"""Calibrating a whole stack, from a summary of every frame and some runs of frames, in pieces if need be."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.estimators.blind import measure_runs
from fmdscale.kernels.estimators.blinking import BLINKING
from fmdscale.kernels.estimators.changes import UNKNOWN, group_frames, summarise, typical
from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.estimators.fitting import Line, line_of
from fmdscale.kernels.estimators.pieces import Parameters, Pieces
from fmdscale.kernels.estimators.skimming import as_skimmed
from fmdscale.kernels.estimators.stack import MOVING
from fmdscale.kernels.estimators.subset import by_signal, crop_by_signal, sampled_planes, sampled_rows, sampled_runs
from fmdscale.kernels.noise.model import assumed_offset
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array

_MOST_RUNS = 8
_MOST_PIXELS = 2**21
_FIRST_RUN_PIXELS, _LATER_RUN_PIXELS = 2**20, 2**16  # of each frame
_UNSEEN = 3  # times the variance of any sampled frame
_FEWEST_UNSAMPLED = 4  # frames
_ALIKE = 1.18  # the ratio of two models' variances, up to which one serves for both


class Crop(NamedTuple):
    """What is kept of a run's frames."""

    tiles: Sequence[Array]  # chosen by their signal
    bands: Array  # the same rows in every run, to compare distant frames


class Run(NamedTuple):
    """Consecutive captures of one plane, or consecutive planes of the first capture."""

    along: str
    plane: int  # of a run along capture
    frames: range
    crop: Callable[[], Crop]


def crop_run(frames: Array, start: int) -> Crop:
    """Cut a run down to what is measured. More is kept if it starts the stack, since a short stack has few runs."""
    rows = sampled_rows(frames.shape[1], frames.shape[2], _LATER_RUN_PIXELS, 2 * BLOCK)
    tiles = crop_by_signal(list(frames), _LATER_RUN_PIXELS if start else _FIRST_RUN_PIXELS)
    return Crop([np.array(frame) for frame in tiles], frames[:, rows])


def measure_noise(stack: Array, estimator: str, labels: Sequence[Array] | None = None) -> Evidence:
    """The noise of a whole ``(plane, capture, y, x)`` stack in memory. ``labels`` are as for `measure_series`."""
    planes, captures, *frame = stack.shape
    if planes * captures == 1:
        return measure_runs([crop_by_signal([stack[0, 0]], _FIRST_RUN_PIXELS)], estimator)
    runs = [
        Run("capture", z, run, partial(crop_run, stack[z, run.start : run.stop], run.start))
        for z in (sampled_planes(planes) if captures > 1 else ())
        for run in sampled_runs(captures, *frame)
    ] + [
        Run("z", 0, run, partial(crop_run, stack[run.start : run.stop, 0], run.start))
        for run in (sampled_runs(planes, *frame) if planes > 1 else ())
    ]
    summaries = as_skimmed(summarise(stack), stack[0, 0].size)
    return measure_series(summaries, runs, estimator, labels or [np.arange(planes), np.arange(captures)])


def _members(run: Run, is_member: Array) -> Array:
    return np.flatnonzero(is_member[run.frames.start : run.frames.stop])


def _measure_group(is_member: Array, variances: Array, runs: Sequence[Run], estimator: str) -> Evidence:
    """Measure the frames that share one gain and offset, ``is_member``, in the runs that reach them.

    Runs with only one such frame count only if no run has more.
    """
    parts = [(run, members) for run in runs if len(members := _members(run, is_member))]
    if not parts:
        return Evidence()
    some = [(run, members) for run, members in parts if len(members) > 1] or parts
    signal = np.array([variances[run.frames.start + members].mean() for run, members in some])
    chosen = [some[at] for at in by_signal(signal, _MOST_RUNS)]
    crops = [(run.crop(), members) for run, members in chosen]
    pixels = _MOST_PIXELS // sum(len(members) for _, members in chosen)
    frames = [crop_by_signal([crop.tiles[at] for at in members], pixels) for crop, members in crops]
    last = sum(run.plane == chosen[0][0].plane for run, _ in chosen) - 1
    (early, first_members), (late, last_members) = crops[0], crops[last]
    return measure_runs(frames, estimator, [early.bands[first_members[0]], late.bands[last_members[-1]]])


def _curve_of(points: Array) -> Array:
    points = points[:: len(points) // 256 + 1].reshape(-1, 3)
    return np.asarray(points[points[:, 2] > 0])


def _from_summaries(points: Array, scale: float) -> Evidence:
    """Evidence for frames that lie in no run. ``scale`` is the whole variance over that of the finest scale."""
    curve = _curve_of(points) * [1, scale, 1]
    return Evidence("single", curve, float(np.sqrt(np.median(curve[:, 1]))) / BLOCK)


def _ratios(line: Line, other: Line, points: Array) -> Array:
    """One line's variance over the other's, at the dark, middle and bright levels of these points."""
    curve = _curve_of(points)
    shares = [0.1, 0.5, 0.9] if line.has_slope else [0.5]
    curve = curve[np.argsort(curve[:, 0], kind="stable")]
    levels = curve[np.searchsorted(np.cumsum(curve[:, 2]), np.multiply(shares, curve[:, 2].sum())), 0]
    return np.asarray(np.maximum(line.variance(levels), 1e-30) / np.maximum(other.variance(levels), 1e-30))


def _groups(points: Array, is_sampled: Array) -> Array:
    """Number the frames by their gain and offset.

    Frames far noisier than any sampled frame of their group get a new number: dark runs say nothing of lit frames.
    """
    groups, variances = group_frames(points), typical(points)[1]
    for group in range(groups.max() + 1):
        if seen := variances[is_sampled & (groups == group)].max(initial=0):
            groups[(groups == group) & (variances > _UNSEEN * seen)] = groups.max() + 1
    return groups


def _other_models(main: int, lines: Mapping[int, Line], points: Mapping[int, Array]) -> dict[int, Parameters]:
    """A model for each group that the main group's line does not fit. ``lines`` lacks the groups that lie in no run."""
    scale = float(np.median(_ratios(lines[main], line_of(_from_summaries(points[main], 1)), points[main])))
    models = {}
    for group in set(points) - {main}:
        line = lines.get(group) or line_of(_from_summaries(points[group], scale))
        ratios = _ratios(line, lines[main], points[group])
        # More variance in a few frames may be a burst of the scene, so it needs better evidence than less does.
        is_sure = group in lines or len(points[group]) >= _FEWEST_UNSAMPLED
        if ratios.min() < 1 / _ALIKE or (is_sure and ratios.max() > _ALIKE):
            models[group] = line.a, line.b, assumed_offset(line.a, line.b)
    return models


def _calibrate(points: Array, runs: Sequence[Run], estimator: str) -> tuple[Evidence, list[Parameters | None]]:
    """The evidence of the commonest setting and, if there are others, each frame's model: None for that setting."""
    is_sampled = np.isin(np.arange(len(points)), [at for run in runs for at in run.frames])
    groups, variances = _groups(points, is_sampled), typical(points)[1]
    is_known = groups != UNKNOWN
    if is_known.any() and not (is_known & is_sampled).any() and estimator != "stack":
        return _from_summaries(points, 1), []
    # A frame whose summary shows no noise is taken to be of the piece before it.
    groups = groups[np.maximum.accumulate(np.where(is_known, np.arange(len(groups)), is_known.argmax()))]
    if (groups == groups[0]).all():
        return _measure_group(is_known if is_known.any() else ~is_known, variances, runs, estimator), []
    members = {group: is_known & (groups == group) for group in np.unique(groups).tolist()}
    found = {group: _measure_group(is_member, variances, runs, estimator) for group, is_member in members.items()}
    if blinking := [evidence for evidence in found.values() if evidence.note == BLINKING]:
        # The summaries measured the spots too, so the frames may differ in those alone.
        return min(blinking, key=lambda evidence: evidence.curve[:, 1].mean()), []
    lines = {group: line_of(evidence) for group, evidence in found.items() if len(evidence.curve)}
    main = max(lines or found, key=lambda group: (group in lines and lines[group].has_slope, members[group].sum()))
    models = _other_models(main, lines, {group: points[members[group]] for group in found}) if lines else {}
    return found[main], [models.get(group) for group in groups.tolist()]


def measure_series(summaries: Array, runs: Iterable[Run], estimator: str, labels: Sequence[Array]) -> Evidence:
    """The evidence of the stack's main setting, with the models of any others as its pieces.

    Args:
        summaries: Of every frame, as ``(plane, capture, point, 3)``.
        runs: Along capture and along z. The second count only if the stack has one capture, or the first are empty.
        labels: Along z and along capture, to say where pieces start.
    """
    captured = np.flatnonzero(~np.isnan(summaries).all(axis=(0, 2, 3)))
    summaries = np.nan_to_num(summaries[:, : captured.max(initial=0) + 1])
    if estimator != "stack" and summaries.any() and not summaries[sampled_planes(len(summaries))].any():
        summaries = summaries[:, :1]  # the runs along capture lie in absent or blank planes, so those along z serve
    along = "z" if summaries.shape[1] == 1 < len(summaries) else "capture"
    points = summaries[:, 0] if along == "z" else summaries.swapaxes(0, 1).reshape(summaries.shape[1], -1, 3)
    if along == "z" and estimator == "stack":
        return Evidence(note="fewer than two distinct captures")
    runs = [run for run in runs if run.along == along and run.frames.start < len(points)]
    evidence, models = _calibrate(points, runs, estimator)
    if along == "z":  # planes are no repeats of one scene
        estimator = evidence.estimator.replace("stack", "single")
        evidence = replace(evidence, estimator=estimator, motion=np.nan, note=evidence.note * (not len(evidence.curve)))
    if not any(models):
        return evidence
    pieces = Pieces.of_frames(along, labels[along == "capture"][: len(models)], models)
    note = f"the gain or offset changes: calibrated in {len(pieces.starts)} pieces"
    motion = evidence.motion if evidence.motion > MOVING else np.nan  # the pieces were not compared with each other
    return replace(evidence, motion=motion, note=note, pieces=pieces.as_text())

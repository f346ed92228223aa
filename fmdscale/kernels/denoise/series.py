"""Denoising the frames of a movie or volume, each with its neighbours."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.misfit import mend_misfit
from fmdscale.kernels.denoise.pipeline import denoise_frame, denoise_frames
from fmdscale.kernels.neighbours.clip import Clip, Shot, as_shots
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.threads import parallel_map
from fmdscale.kernels.types import Array, Floats

_LONGEST_RUN = 512  # frames that are aligned at once; this bounds the memory for a movie that is not in blocks


def _denoise_batch(
    frames: Array,
    models: Sequence[NoiseModel],
    clip: Clip,
    beside: Sequence[Sequence[Shot | None]],
    denoiser: Denoiser,
    batch: Sequence[tuple[int, Floats]],
) -> None:
    """Each entry of ``batch`` is a frame's place in the clip, and its result. One with no neighbours is taken alone."""
    assert denoiser.with_context is not None
    neighbours = {i: clip.neighbours(i, [shots[i] for shots in beside]) for i, _ in batch}
    for method, has_neighbours in ((denoiser.with_context, True), (denoiser, False)):
        if some := [
            (frames[i], models[i], out, neighbours[i]) for i, out in batch if bool(neighbours[i]) == has_neighbours
        ]:
            raw, noise, results, others = zip(*some, strict=True)
            denoise_frames(raw, noise, method, results, others)
    for i, out in batch:
        if neighbours[i]:
            alone = partial(denoise_frame, frames[i], models[i], denoiser)
            mend_misfit(frames[i], out, models[i], alone, trusts_model=False)


def _denoise_run(
    frames: Array,
    models: Sequence[Sequence[NoiseModel]],
    wanted: tuple[range, range],
    reach: int,
    denoiser: Denoiser,
    out: Floats,
) -> None:
    @lru_cache(maxsize=3)
    def shots(line: int) -> list[Shot | None]:
        return as_shots(list(frames[line]), models[line]) if 0 <= line < len(frames) else [None] * frames.shape[1]

    size = denoiser.batch_size(frames[0, 0].size)
    for line, results in zip(wanted[0], out, strict=True):
        before, own, after = map(shots, (line - 1, line, line + 1))
        clip, places = Clip(own, frames.shape[2:], reach), list(zip(wanted[1], results, strict=True))
        denoise_batch = partial(_denoise_batch, frames[line], models[line], clip, (before, after), denoiser)
        parallel_map(denoise_batch, [places[start : start + size] for start in range(0, len(places), size)])


def denoise_series(
    frames: Array,
    models: Sequence[Sequence[NoiseModel]],
    wanted: tuple[range, range],
    reach: int,
    denoiser: Denoiser,
    out: Floats,
) -> None:
    """Denoise some frames of a stack into ``out``.

    Args:
        frames: ``(line, frame, y, x)``. A frame takes ``reach`` neighbours on each side in its line, and one from each
            line beside it. In a time-lapse of volumes, each plane is a line.
        models: The noise of each frame.
        wanted: The lines and frames to denoise. The others serve only as neighbours.
    """
    for start in range(0, len(wanted[1]), _LONGEST_RUN):
        run = wanted[1][start : start + _LONGEST_RUN]
        held = np.s_[max(run.start - reach, 0) : run.stop + reach]
        inside = wanted[0], range(run.start - held.start, run.stop - held.start)
        results = out[:, start : start + _LONGEST_RUN]
        _denoise_run(frames[:, held], [line[held] for line in models], inside, reach, denoiser, results)

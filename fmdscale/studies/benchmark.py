"""Comparing denoisers on a source: still stacks as the FMD paper does, and movies and volumes as a whole."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fmdscale.datasets import captures_of, main_images
from fmdscale.errors import InputError, StoreError, check_choice
from fmdscale.io.opening import Data, groups_of, open_groups
from fmdscale.io.storage.location import Source
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of, take
from fmdscale.messages import failure_lines, list_briefly
from fmdscale.ops.images import labelled, matched_reference, require_captures
from fmdscale.ops.methods import make_denoiser, options_of, ready_methods
from fmdscale.ops.neighbours import checked_limit
from fmdscale.ops.selection import select_groups
from fmdscale.progress import note
from fmdscale.saving.collect import collect
from fmdscale.schema import FRAME_DIMS, HELD_OUT_FOV, block_shape, describe_stack
from fmdscale.studies.checkpoint import Checkpoint
from fmdscale.studies.movie_scores import BASELINES, MovieScore, stack_scores
from fmdscale.studies.still_scores import SCORES, Case, averaged_levels, frame_scores, given_levels
from fmdscale.training.stillness import LONGEST_STILL, still_stacks

LEVELS = (1, 2, 4, 8, 16)
PROTOCOLS = ("single", "stack")
TRUTHS = ("auto", "mean", "reference", "held-out")

_FOR_MOVIES = ("bm3d", "bm4d", "fmdnet")  # the others take minutes for what these do in seconds


class _Movies(NamedTuple):
    """The stacks of one dataset that are denoised with their neighbouring frames. ``scored`` is True for each."""

    images: xr.DataArray
    truth: xr.DataArray | None
    scored: xr.DataArray


def _mean_over_frames(frames: Array) -> list[float]:
    frames = frames.reshape(-1, len(SCORES))
    frames = frames[~np.isnan(frames[:, 0])]
    return [len(frames), *(frames.sum(axis=0) / max(len(frames), 1)).tolist()]


def _run(
    scores: xr.DataArray,
    wanted: xr.DataArray,
    checkpoint: Checkpoint,
    what: str,
    figures: Callable[[Array], list[float]],
) -> Iterator[tuple[dict[str, Any], list[float]]]:
    """Compute the scores of the ``wanted`` stacks, and give each stack's labels with its summary by ``figures``.

    Stacks that are in the checkpoint are not computed again.
    """
    ids = lineage_of(scores).ids.transpose(*wanted.dims).values

    def keep(stack: tuple[int, ...], values: dict[str, Array]) -> None:
        checkpoint.add(int(ids[stack]), figures(values["scores"]))

    pending = wanted & ~np.isin(ids, np.fromiter(checkpoint.scores, np.uint64))
    ordered = scores.transpose(*wanted.dims, ...).reset_coords(drop=True).to_dataset()
    if failed := collect(ordered, pending, what, keep)[1]:
        raise StoreError(list_briefly(failure_lines(failed)))
    labels = [wanted[dim].values.tolist() for dim in wanted.dims]
    for stack in map(tuple, np.argwhere(wanted.values)):
        row = {str(dim): along[at] for dim, along, at in zip(wanted.dims, labels, stack, strict=True)}
        yield row, checkpoint.scores[int(ids[stack])]


def _opened(data: Any, axes: str | None) -> Any:
    """A plain array gets its dimensions' names. Images in memory become lazy, so that stacks are scored one by one."""
    if isinstance(data, np.ndarray | xr.DataArray):
        data = labelled(data, axes=axes)
        return data if data.chunks else data.chunk(block_shape(data.sizes))
    return data if axes is None or data is None else open_groups(data, axes=axes)


def _test_data(source: Data, fov: int | None) -> tuple[list[xr.Dataset], bool]:
    """The datasets to score, and whether they are a user's own recordings, with no field of view set aside."""
    groups = groups_of(source)
    if "test_mix" in groups and fov in (None, HELD_OUT_FOV):
        return [groups["test_mix"]], False
    fovs = {label for dataset in groups.values() for label in np.ravel(dataset.get("fov", 1))}
    if fov == HELD_OUT_FOV and len(fovs) == 1 and fov not in fovs:
        return list(groups.values()), True
    try:
        return list((groups if fov is None else select_groups(groups, {"fov": [fov]})).values()), False
    except InputError as error:
        raise InputError(f"{error} Choose the held-out FOV with --fov, or give --fov all.") from None


def _truth_of(dataset: xr.Dataset, reference: Data | None, against: str) -> xr.DataArray | None:
    """The noise-free images to score against, or None if there are none that fit."""
    images = main_images(dataset)
    if reference is not None:
        given = next(map(main_images, groups_of(reference).values()))
        # Another file has other labels, so a lone stack is matched by its shape alone.
        lone = [
            dim for dim, size in given.sizes.items() if size == 1 == images.sizes.get(dim, 1) and dim not in FRAME_DIMS
        ]
        return matched_reference(take(given, dict.fromkeys(map(str, lone), 0)).reset_coords(drop=True), images)
    own = dataset.get("reference") if images.name != "reference" else None
    if own is None and against == "reference":
        raise InputError("The source has no reference. Give one with --reference, or score --against held-out.")
    # A single reference image may show only the first capture, and so be no truth for the later ones.
    has_every_frame = own is not None and own.sizes.get("capture", 1) == images.sizes.get("capture", 1)
    return own if against == "reference" or (against == "auto" and has_every_frame) else None


def _divide(
    dataset: xr.Dataset, reference: Data | None, against: str, levels: Sequence[int], own: bool
) -> tuple[list[Case], _Movies]:
    """Decide which stacks are scored against the mean of their captures, and which as movies."""
    images = main_images(dataset)
    counts, truth = captures_of(images), _truth_of(dataset, reference, against)
    if "level" in images.dims:
        if against != "auto" or reference is not None:
            raise InputError("test_mix is scored against its own ground truth. Leave out --against and --reference.")
        return list(given_levels(dataset, levels)), _Movies(images, None, counts < 0)
    if against == "mean":
        require_captures(images, 2, "A benchmark's ground truth")
        return list(averaged_levels(images, still_stacks(images), levels)), _Movies(images, None, counts < 0)
    still = (counts > 1) & (counts <= LONGEST_STILL) & (against == "auto" and truth is None and not own)
    if still.any():
        still &= still_stacks(images, others="Holding out pixels of")
    return list(averaged_levels(images, still, levels)), _Movies(images, truth, (counts > 0) & ~still)


def _settings(
    names: Sequence[str], weights: Mapping[str, Source], options: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Each method's own options."""
    known = {name: options_of(name) for name in names if name not in BASELINES}
    if unused := [option for option in options if not any(option in own for own in known.values())]:
        raise InputError(f"None of the methods has an option {unused[0]!r}.")
    if unused := [name for name in weights if name not in known]:
        raise InputError(f"There are weights for {unused[0]}, which is not among the methods.")
    return {
        name: {option: value for option, value in options.items() if option in own}
        | ({"weights": weights[name]} if name in weights else {})
        for name, own in known.items()
    }


def _movie_row(score: MovieScore, what: str) -> dict[str, Any]:
    if np.isnan(score.gain):
        cause = (
            "its error is too small to measure on so few pixels, or under noise so correlated"
            if np.isfinite(score.least_gain)
            else "part of the scene seems to have been removed, or the frames are tiny, have no noise, or change fast "
            "under noise that is correlated along y and x"
        )
        note(f"No score for {what}: {cause}.")
    return score._asdict() | {"frames": int(score.frames), "light": 10 ** (-score.gain / 10)}


def benchmark(
    source: Data,
    methods: Sequence[str] | None = None,
    *,
    against: str = "auto",
    reference: Data | None = None,
    levels: Sequence[int] = LEVELS,
    protocol: str = "single",
    noise: str = "auto",
    fov: int | None = HELD_OUT_FOV,
    weights: Mapping[str, Source] | None = None,
    options: Mapping[str, Any] | None = None,
    checkpoint: Source | None = None,
    axes: str | None = None,
) -> pd.DataFrame:
    """Run several denoisers on your data and score them. No ground truth is needed.

    Still stacks are scored as in the FMD paper: averaged circularly to each level, each frame denoised alone, and
    compared with the mean of all captures. For 8-bit data the peak is 255 and results are clipped to it.

    Movies and z-stacks are denoised with their neighbouring frames. They are scored against their reference or, if they
    have none, on pixels that are hidden from the method. The ``raw`` frames and the best running ``average`` are always
    scored too.

    Args:
        source: A path or URL, an array, or a Dataset.
        methods: Names as for `denoise`, or ``"raw"``. By default all that can run; for movies, the three fast ones.
        against: ``"mean"``, ``"reference"`` or ``"held-out"``. By default, a reference that has every frame; else the
            mean for a still stack of up to 100 captures in the chosen FOV; else held-out pixels.
        reference: The images without noise, if the source does not hold them.
        levels, protocol: Against the mean: the numbers of captures to average, and whether to estimate the noise in
            each ``"single"`` frame, as the paper does, or in each ``"stack"``.
        noise: The name of the noise estimator.
        fov: The field of view to score, or None for all. The default is FMD's test FOV, or the source's only one.
        weights: A file for each network that needs one.
        options: Each goes to the methods that have it, such as ``profile``, ``neighbours`` or ``device``.
        checkpoint: A file that keeps finished scores, so that the same call again resumes.
        axes: The axes of a plain array, such as ``"ZYX"``.

    Returns:
        A row for each method, noise level and stack, with the ``psnr`` in dB, the ``ssim``, and the ``seconds`` for a
        frame. Movies and z-stacks also get the ``gain`` in dB over the raw frames, its ``uncertainty``, and ``light``:
        the share of the light with which the method is as good as raw frames are with all of it.

    Example:
        >>> import fmdscale as fs
        >>> movie = fs.simulate("calcium", captures=6, shape=(64, 64), photons=4)
        >>> scores = fs.benchmark(movie, ["bm3d"])
        >>> list(scores.method), bool(scores.gain.iloc[-1] > 6)
        (['raw', 'average', 'bm3d'], True)
    """
    check_choice("protocol", protocol, PROTOCOLS)
    check_choice("truth", against, TRUTHS)
    if min(levels, default=0) < 1:
        raise InputError("A noise level is the number of captures averaged: 1 or more.")
    if reference is not None and against not in ("auto", "reference"):
        raise InputError(f"A reference is not used when scoring against {against!r}. Leave out one of the two.")
    asked, weights, options = [methods] if isinstance(methods, str) else methods, weights or {}, dict(options or {})
    neighbours = checked_limit(options.pop("neighbours", None))
    settings = _settings(asked or [*ready_methods(), *weights], weights, options)
    denoisers = {name: make_denoiser(name, own) for name, own in settings.items()}
    datasets, own = _test_data(_opened(source, axes), fov)
    parts = [_divide(dataset, _opened(reference, axes), against, levels, own) for dataset in datasets]
    if tuple(levels) not in (LEVELS, (1,)) and not any(cases for cases, _ in parts) and against != "mean":
        note("Noise levels apply to still stacks, against the mean of their captures. For that, give --against mean.")
    finished, rows = Checkpoint(checkpoint), []
    for method in [name for name in dict.fromkeys(asked or ["raw", *denoisers]) if name != "average"]:
        for case in (case for cases, _ in parts for case in cases):
            scores = frame_scores(case, method, denoisers.get(method), noise, protocol)
            for labels, found in _run(
                scores, case.scored, finished, f"{method}, level {case.level}", _mean_over_frames
            ):
                figures = dict(zip(["frames", *SCORES], found, strict=True))
                rows.append({"method": method, "level": case.level} | labels | figures)
    for method in [*BASELINES, *(name for name in denoisers if asked or name in (*_FOR_MOVIES, *weights))]:
        for images, truth, scored in (movies for _, movies in parts if movies.scored.any()):
            own_options = settings.get(method, {}) | {"neighbours": neighbours}
            scores = stack_scores(images, truth, method, denoisers.get(method), noise, own_options)
            head = {"method": method, "level": 1, "against": "held-out" if truth is None else "reference"}
            for labels, found in _run(scores, scored, finished, method, np.ndarray.tolist):
                rows.append(head | labels | _movie_row(MovieScore(*found), f"{method} on {describe_stack(labels)}"))
    if not rows:
        raise InputError("No stack can be scored: each needs a still scene, and more captures than the noise level.")
    return pd.DataFrame(rows).fillna({"against": "mean"})


def summarise(scores: pd.DataFrame, by: Sequence[str] = ()) -> pd.DataFrame:
    """Means over frames, by method, level and any other columns. A colour image counts as its channels.

    A figure that one stack lacks is NaN for its whole group, since the others' mean could not be compared.
    """
    keys = ["method", *by, "level", *(["against"] if "against" in scores else [])]
    figures = [name for name in scores if name in MovieScore._fields and name != "frames"]
    groups = [scores[key] for key in keys]
    weighted = scores[figures].mul(scores["frames"], axis=0)
    totals = weighted.groupby(groups, sort=False).sum().mask(weighted.isna().groupby(groups, sort=False).any())
    means = totals.div(scores["frames"].groupby(groups, sort=False).sum(), axis=0).reset_index()
    return means.assign(light=10 ** (-means["gain"] / 10)) if "gain" in means else means

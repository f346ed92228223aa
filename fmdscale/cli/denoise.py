"""The ``denoise`` command, and its summary of the checks on the result."""

from typing import TYPE_CHECKING

from fmdscale.cli.display import say
from fmdscale.cli.options import CameraOptions, MethodOptions, Pooling, Reading, Running, Saving, mention_defects
from fmdscale.cli.writing import fail_if_incomplete, write_result
from fmdscale.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

    from fmdscale.saving.engine import Outcome


def _noise_model(noise: str, dataset: "xr.Dataset", pooling: Pooling) -> "xr.Dataset":
    from fmdscale.datasets import main_images
    from fmdscale.ops.noise_input import pair_as_model
    from fmdscale.saving.calibration_file import read_calibration
    from fmdscale.studies.survey import noise_of

    images = main_images(dataset)
    if not noise.lower().endswith(".json") and "," not in noise:
        return noise_of(dataset, noise, **pooling.options(images))
    if pooling.by is not None or pooling.per_frame:
        raise InputError("--by and --per-frame say how to estimate the noise, but --noise gives it.")
    model = read_calibration(noise, images) if noise.lower().endswith(".json") else pair_as_model(noise.split(","))
    return model if pooling.offset is None else model.assign(offset=pooling.offset)


def _summarise_checks(outcome: "Outcome") -> None:
    from fmdscale.datasets import without_sparse_grid
    from fmdscale.messages import list_briefly, plural
    from fmdscale.studies.self_check import concerns, verdict

    results = [without_sparse_grid(tables) for tables in outcome.tables.values()]
    lines = [
        f"  {f'{source}, ' if source else ''}{stack}: {reason}"
        for tables in results
        for stack, source, reason in concerns(tables)
    ]
    if lines:
        say(f"Worth a look, {plural(len(lines), 'stack')}:\n{list_briefly(lines)}")
    elif results:
        say(verdict(results))


def denoise(
    source: str,
    target: str,
    /,
    *,
    method: str = "fmdnet",
    noise: str = "auto",
    weights: str | None = None,
    options: MethodOptions = MethodOptions(),
    pooling: Pooling = Pooling(),
    sensor: CameraOptions = CameraOptions(),
    reading: Reading = Reading(),
    saving: Saving = Saving(),
    running: Running = Running(),
) -> None:
    """Denoise every frame. Run again, it computes only what is missing.

    fmdnet and bm4d also use the frames before and after each frame. The other methods take each frame alone.

    Args:
        source: An archive, a folder or one file; a path or a URL.
        target: A .tif, .ome.tif, .ome.zarr or .zarr, or a folder that mirrors the source's files.
        method: One of fmdnet, bm4d, bm3d, nlm, purelet, ksvd, ksvd-dct, ksvd-global, epll, wnnm, dncnn or n2n.
        noise: An estimator (auto, stack, single, foi), A,B for variance = A * mean + B, or a file from `noise -o`.
        weights: For a network: its weights file.
    """
    from fmdscale.datasets import main_images
    from fmdscale.ops.methods import options_of
    from fmdscale.studies.self_check import checked_result

    given = options.given() | ({} if weights is None else {"weights": weights})
    with running.session(gpus="device" in options_of(method) and options.device in (None, "cuda")):
        datasets = sensor.correct(reading.open(source))
        results = {
            name: checked_result(main_images(dataset), method, _noise_model(noise, dataset, pooling), **given)
            for name, dataset in datasets.items()
        }
        outcome = write_result(results, target, saving)
        if outcome and outcome.written:
            mention_defects(datasets.values())
    if outcome:
        _summarise_checks(outcome)
    fail_if_incomplete(outcome)

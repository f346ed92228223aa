"""Training a network on an archive: here, on a worker, or across several."""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pandas as pd

from fmdscale.cluster.schedulers import current_client, current_worker, own_cores
from fmdscale.cluster.together import SubmitOptions, choose_workers, run_together
from fmdscale.errors import ClusterError, InputError, check_choice
from fmdscale.io.opening import Data, groups_of
from fmdscale.io.storage.location import Location, Source
from fmdscale.io.weights_file import WeightsFile
from fmdscale.learned.devices import device_here, wants_gpu
from fmdscale.learned.fmdnet import FMDNET_WEIGHTS, has_context
from fmdscale.learned.paper_networks import checked_spec
from fmdscale.nets.devices import cpu_threads, find_device
from fmdscale.nets.ranks import process_group
from fmdscale.nets.settings import Settings, choose_settings
from fmdscale.nets.training import Trainer, TrainingData
from fmdscale.ops.camera import Camera, Origin, corrected_groups
from fmdscale.training.data import split_data
from fmdscale.training.run_folder import RunFolder, progress_bar

_CROP_MULTIPLE = 32


def _run_rank(
    settings: Settings,
    data: TrainingData,
    folder: RunFolder,
    device: str | None,
    rank: int = 0,
    ranks: int = 1,
    channel: str = "",
) -> None:
    hardware = find_device(device_here(device))
    with contextlib.ExitStack() as stack:
        stack.enter_context(cpu_threads(own_cores()))
        if channel and rank == 0:
            folder.report = lambda share: current_worker().log_event(channel, share)
        if ranks > 1:
            from distributed import Variable, worker_client

            address = Variable(channel, stack.enter_context(worker_client(separate_thread=False)))
            stack.enter_context(
                process_group(rank, ranks, current_worker().ip, hardware, address.set, lambda: address.get("10m"))
            )
        trainer = Trainer(settings, data, folder, hardware, ranks)
        stack.callback(trainer.sampler.close)
        trainer.run()


def _run_on_cluster(client: Any, places: list[SubmitOptions], run_rank: Callable[..., None]) -> None:
    channel, show = f"fmdscale-train-{uuid.uuid4().hex}", progress_bar()

    def show_progress() -> None:
        if events := client.get_events(channel):
            show(events[-1][1])

    run_together(client, channel, partial(run_rank, ranks=len(places), channel=channel), places, show_progress)


def _starting_weights(model: str, weights: Source | None) -> WeightsFile | None:
    if weights is None and model != "fmdnet":
        return None
    checked_spec(file := WeightsFile.of(weights, FMDNET_WEIGHTS), model, any_variant=model == "fmdnet")
    return file


def _trains_context(branch: str | None, fmdnet: WeightsFile | None) -> bool | None:
    """None leaves it to the data."""
    if branch is not None:
        check_choice("branch", branch, ("frame", "context"))
    if fmdnet and has_context(fmdnet):
        return None if branch is None else branch == "context"
    if branch == "context":
        raise InputError("These weights take each frame alone. Start from fmdnet's bundled ones to train its context.")
    return False


def train(
    source: Data,
    run_dir: Source,
    model: str = "fmdnet",
    *,
    branch: str | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    preset: str = "default",
    learning_rate: float | None = None,
    batch: int | None = None,
    crop: int | None = None,
    held_out: int | None = None,
    weights: Source | None = None,
    device: str | None = None,
    workers: int = 1,
    seed: int = 0,
    camera: Camera | None = None,
    origin: Origin = None,
    axes: str | None = None,
) -> pd.DataFrame:
    """Train a network on your own movies, z-stacks or repeated captures, with no ground truth. It needs torch.

    The same call again resumes. With a dask client, the run is a task on a GPU worker, or on any worker if the cluster
    has no GPU.

    Args:
        source: A path or URL, an array, or a Dataset.
        run_dir: The folder that gets ``best.safetensors``, ``last.safetensors``, ``log.csv`` and ``curve.png``.
        model: ``fmdnet`` is fine-tuned from the bundled weights. ``dncnn``, ``dncnn-direct`` (no
            residual), ``n2n`` and ``n2n-bn`` (batch norm) start from scratch.
        branch: Which part of fmdnet learns. ``"context"`` is for frames with neighbours, and learns from any movie or
            z-stack. ``"frame"`` is for frames alone, and needs still scenes, as the other models do. By default
            it is ``"frame"`` if at least half of the stacks hold still.
        minutes, steps: The run ends at whichever comes first; by default after 10 minutes.
        preset: ``"paper"`` is the FMD paper's recipe, of 400 epochs.
        learning_rate, batch, crop: In place of the preset's. The batch is that of all workers together.
        held_out: The FOV to validate on; by default 19, or else the last.
        weights: A file of weights to start from.
        device: ``"cpu"`` or ``"cuda"``. By default, a GPU if there is one.
        workers: How many of the cluster's workers train together.
        camera, origin: An sCMOS camera's maps, and where the frames lie on them. See `correct_camera`.

    Returns:
        The log: ``step``, ``seconds``, ``loss`` and validation ``psnr`` at each check.

    Example:
        >>> import fmdscale as fs
        >>> cells = fs.simulate("nuclei", fovs=2, captures=2, shape=(32, 32))
        >>> log = fs.train(cells, "run", steps=1, batch=1)  # a real run takes minutes=10 or more
        >>> int(log.step.max())  # now denoise(raw, "fmdnet", weights="run/best.safetensors")
        1
    """
    client, on_gpu = None if current_worker() else current_client(), wants_gpu(device)
    given = {"minutes": minutes, "steps": steps, "learning_rate": learning_rate, "batch": batch, "crop": crop}
    settings, start = choose_settings(model, preset, on_gpu, seed=seed, **given), _starting_weights(model, weights)
    if workers < 1:
        raise InputError(f"workers is {workers}, but must be positive.")
    if settings.batch % workers:
        raise InputError(f"A batch of {settings.batch} cannot be shared evenly by {workers} workers. Set --batch.")
    if workers > 1 and client is None:
        raise ClusterError("Training on several workers needs a cluster: start a dask client, or give --scheduler.")
    places = [] if client is None else choose_workers(client, workers, on_gpu)

    groups = corrected_groups(groups_of(source, axes), camera, origin)
    split = split_data(groups, held_out, _trains_context(branch, start if model == "fmdnet" else None))
    if (side := min(settings.crop, split.smallest_side) // _CROP_MULTIPLE * _CROP_MULTIPLE) <= 0:
        raise InputError(f"Crops and frames need at least {_CROP_MULTIPLE} pixels a side, and a lone FOV twice that.")
    settings, folder = replace(settings, crop=side), RunFolder(Location.of(run_dir))
    inputs = {"data": split.ids, "held_out": held_out, "weights": start and start.sha256}
    folder.claim(asdict(settings) | inputs | {"branch": "context" if split.in_context else None})
    data = TrainingData(split.training, split.validation, split.peak, start.read() if start else None, split.in_context)
    if client is None:
        _run_rank(settings, data, replace(folder, report=progress_bar()), device)
    else:
        _run_on_cluster(client, places, partial(_run_rank, settings, data, folder, device))
    return folder.read_log()

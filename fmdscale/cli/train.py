"""The ``train`` command: fine-tuning fmdnet, or training one of the FMD paper's networks."""

from fmdscale.cli.display import say
from fmdscale.cli.options import CameraOptions, Reading, Running


def train(
    source: str,
    run_dir: str,
    /,
    *,
    model: str = "fmdnet",
    branch: str | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    preset: str = "default",
    learning_rate: float | None = None,
    batch: int | None = None,
    crop: int | None = None,
    held_out: int | None = None,
    weights: str | None = None,
    device: str | None = None,
    workers: int = 1,
    seed: int = 0,
    sensor: CameraOptions = CameraOptions(),
    reading: Reading = Reading(),
    running: Running = Running(),
) -> None:
    """Train a network on movies, z-stacks or repeated captures, with no ground truth. Run again, it resumes.

    Args:
        source: An archive, a folder or one file; a path or a URL.
        run_dir: The folder for the weights, the log and the learning curve.
        model: fmdnet (fine-tuned), or dncnn, dncnn-direct, n2n or n2n-bn (from scratch).
        branch: The part of fmdnet that learns: context (with neighbours) or frame (the default for still scenes).
        minutes: How long to train. Without this or --steps, 10 minutes.
        steps: How many steps to train. Unlike --minutes, this makes a run repeatable.
        preset: default, or paper for the FMD paper's recipe.
        learning_rate: The highest learning rate. It rises to this early in the run, and then falls.
        batch: The number of crops in each step, over all workers together.
        crop: The side of each crop, in pixels.
        held_out: The FOV to validate on. By default 19, or else the last.
        weights: A weights file to start from.
        device: cpu or cuda. By default, a GPU where there is one.
        workers: How many of the scheduler's workers, or of this machine's GPUs, train together.
        seed: The random seed for the initial weights and the crops.
    """
    from fmdscale.io.storage.location import redact
    from fmdscale.training import train as job

    budget = {"minutes": minutes, "steps": steps, "learning_rate": learning_rate, "batch": batch, "crop": crop}
    with running.session(gpus=workers > 1 and device != "cpu"):
        log = job.train(
            reading.open(source),
            run_dir,
            model,
            branch=branch,
            preset=preset,
            held_out=held_out,
            weights=weights,
            device=device,
            workers=workers,
            seed=seed,
            **sensor.given(),
            **budget,  # type: ignore[arg-type]
        )
    best = log.loc[log["psnr"].idxmax()]
    say(
        f"Validation PSNR: {log['psnr'].iloc[0]:.2f} dB at the start, {best['psnr']:.2f} dB at step {best['step']:.0f}."
    )
    say(f"Use it with: --method {model.partition('-')[0]} --weights {redact(run_dir).rstrip('/')}/best.safetensors")

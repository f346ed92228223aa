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
        run_dir: For the weights, the log and the curve.
        model: fmdnet (fine-tuned), or dncnn, dncnn-direct, n2n or n2n-bn (from scratch).
        branch: Of fmdnet: context, for frames with neighbours, or frame. By default, frame if the scenes hold still.
        minutes: The time budget. Without this or --steps, 10.
        steps: The number of steps, which makes a run repeatable.
        preset: default, or paper for the FMD paper's recipe.
        learning_rate: The peak of its one cycle.
        batch: Crops in a step, over all workers.
        crop: Their side, in pixels.
        held_out: The FOV to validate on. By default 19, or else the last.
        weights: To start from.
        device: cpu or cuda. By default, a GPU where there is one.
        workers: How many train together: the scheduler's, or this machine's GPUs.
        seed: For the initial weights and the crops.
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

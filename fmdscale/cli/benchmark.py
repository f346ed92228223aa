from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from fmdscale.cli.options import MethodOptions, Reading, Running, listed, named_values
from fmdscale.cli.tables import TableFormat
from fmdscale.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Several = Annotated[tuple[str, ...], Parameter(consume_multiple=True)]


def _like_the_paper(means: "pd.DataFrame", by: list[str]) -> "pd.DataFrame":
    """A column of "PSNR / SSIM" for each level."""
    keys = ["method", *by]
    cells = means.assign(
        cell=[f"{psnr:.2f} / {ssim:.4f}" for psnr, ssim in zip(means["psnr"], means["ssim"], strict=True)]
    )
    wide = cells.pivot_table("cell", keys, "level", aggfunc="first", sort=False)
    wide.columns = ["raw" if level == 1 else f"avg{level}" for level in wide.columns]
    return wide.assign(**{"s/frame": means.groupby(keys)["seconds"].mean()}).reset_index()


def benchmark(
    source: str,
    /,
    *,
    methods: Several = (),
    levels: Several = ("1,2,4,8,16",),
    protocol: str = "single",
    noise: str = "auto",
    fov: str = "19",
    by: Several = (),
    weights: Several = (),
    checkpoint: Path | None = None,
    options: MethodOptions = MethodOptions(),
    reading: Reading = Reading(),
    output: TableFormat = TableFormat(),
    running: Running = Running(),
) -> None:
    """Score denoisers as the FMD paper does. Run again after an interruption, it resumes.

    Args:
        source: FMD's test_mix, or any archive or folder of still stacks.
        methods: raw scores the noisy frames. By default, all that can run.
        levels: Numbers of captures averaged.
        protocol: single calibrates each frame alone, as the paper does; stack, once for each stack.
        noise: The noise estimator. The paper's is foi.
        fov: The held-out field of view, or all.
        by: Also split the scores by these labels, such as modality,sample.
        weights: For each network, METHOD=PATH.
        checkpoint: A file that keeps the scores. By default, one in the current folder that is removed at the end.
    """
    from fmdscale.lineage import hex_digest
    from fmdscale.studies import benchmark as study

    if not all(level.isdecimal() for level in listed(levels)) or not (fov == "all" or fov.isdecimal()):
        raise InputError("--levels takes whole numbers, and --fov one or `all`.")
    path = checkpoint or Path(f".fmdscale-benchmark-{hex_digest([source, methods])}.jsonl")
    with running.session():
        groups = reading.open(source)
        if unknown := [
            dim
            for dim in listed(by)
            if dim not in ("modality", "sample", "fov", "channel")
            or not all(dim in group.dims for group in groups.values())
        ]:
            raise InputError(f"Cannot split the scores by {unknown[0]!r}. Choose from: modality, sample, fov, channel.")
        scores = study.benchmark(
            groups,
            listed(methods),
            levels=list(map(int, listed(levels))),
            protocol=protocol,
            noise=noise,
            fov=None if fov == "all" else int(fov),
            weights=named_values(weights, "--weights"),
            options=options.given(),
            checkpoint=path,
        )
    means = study.summarise(scores, listed(by))
    output.show(_like_the_paper(means, listed(by)) if output.is_text else means)
    if checkpoint is None:
        path.unlink(missing_ok=True)

"""The ``benchmark`` command, and the tables that it prints."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from fmdscale.cli.options import MethodOptions, Reading, Running, listed, named_values
from fmdscale.cli.tables import TableFormat
from fmdscale.errors import InputError
from fmdscale.schema import HELD_OUT_FOV

if TYPE_CHECKING:
    import pandas as pd

Several = Annotated[tuple[str, ...], Parameter(consume_multiple=True)]


def _like_the_paper(means: "pd.DataFrame", by: list[str]) -> "pd.DataFrame":
    """The table for still stacks, laid out as in the FMD paper: a column of "PSNR / SSIM" for each noise level."""
    keys = ["method", *by]
    cells = means.assign(
        cell=[f"{psnr:.2f} / {ssim:.4f}" for psnr, ssim in zip(means["psnr"], means["ssim"], strict=True)]
    )
    wide = cells.pivot_table("cell", keys, "level", aggfunc="first", sort=False)
    wide.columns = ["raw" if level == 1 else f"avg{level}" for level in wide.columns]
    return wide.assign(**{"s/frame": means.groupby(keys)["seconds"].mean()}).reset_index()


def _for_movies(means: "pd.DataFrame", by: list[str]) -> "pd.DataFrame":
    """The table for movies and z-stacks: the gain over raw frames with its uncertainty, and the light that it saves."""

    def cells(row: Any) -> dict[str, Any]:
        name = f"average of {row.window:.0f}" if row.method == "average" and row.window > 0 else row.method
        shown = {"method": name} | {dim: getattr(row, dim) for dim in by} | {"against": row.against}
        if math.isfinite(row.gain):
            spread = f" +/- {row.uncertainty:.1f}" if row.uncertainty else ""
            shown |= {"gain, dB": f"{row.gain:z.1f}{spread}", "light needed": f"{row.light:.1%}"}
        elif math.isfinite(row.least_gain):
            shown |= {
                "gain, dB": f"over {row.least_gain:z.1f}",
                "light needed": f"under {10 ** (-row.least_gain / 10):.1%}",
            }
        return shown | {"PSNR": row.psnr, "SSIM": row.ssim, "s/frame": row.seconds}

    import pandas as pd

    columns = ["method", *by, "against", "gain, dB", "light needed", "PSNR", "SSIM", "s/frame"]
    return pd.DataFrame(map(cells, means.itertuples()), columns=columns)


def _show_as_text(means: "pd.DataFrame", by: list[str], output: TableFormat) -> None:
    is_still = means.assign(against=means.get("against", "mean"))["against"] == "mean"
    if is_still.any():
        output.show(_like_the_paper(means[is_still], by))
    if not is_still.all():
        print(end="\n" if is_still.any() else "")
        output.show(_for_movies(means[~is_still], by))
        print("light needed: with this share of the light, the method is as good as raw frames are with all of it.")


def benchmark(
    source: str,
    /,
    *,
    methods: Several = (),
    against: str = "auto",
    reference: str | None = None,
    levels: Several = ("1,2,4,8,16",),
    protocol: str = "single",
    noise: str = "auto",
    fov: str = str(HELD_OUT_FOV),
    by: Several = (),
    weights: Several = (),
    checkpoint: Path | None = None,
    options: MethodOptions = MethodOptions(),
    reading: Reading = Reading(),
    output: TableFormat = TableFormat(),
    running: Running = Running(),
) -> None:
    """Compare denoisers on your data. Run again after an interruption, it resumes.

    It needs no ground truth. Still stacks are scored as in the FMD paper.
    For a movie or z-stack, the table gives each method's gain over the raw frames, and the light that it saves.

    Args:
        source: A movie or volume, an archive or folder of stacks, or FMD's test_mix.
        methods: Which to compare, such as raw,nlm. By default all that can run, or for movies bm3d, bm4d and fmdnet.
        against: What stands for the truth: the captures' mean, a reference, or held-out pixels. By default, what fits.
        reference: A source that holds the same images without noise.
        levels: The noise levels for still stacks, as numbers of captures to average.
        protocol: Estimate the noise in each single frame, as the paper does, or once for each stack.
        noise: The noise estimator. The paper's is foi.
        fov: The field of view to score, or all. The default is FMD's test FOV, or the source's only one.
        by: Also split the scores by these labels, such as modality,sample.
        weights: The weights file for each network that needs one, as METHOD=PATH.
        checkpoint: A file that keeps the scores. By default, one in the current folder that is removed at the end.
    """
    from fmdscale.lineage import hex_digest
    from fmdscale.studies import benchmark as study

    if not all(level.isdecimal() for level in listed(levels)) or not (fov == "all" or fov.isdecimal()):
        raise InputError("--levels takes whole numbers, and --fov takes one whole number or `all`.")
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
            against=against,
            reference=None if reference is None else reading.open(reference),
            levels=list(map(int, listed(levels))),
            protocol=protocol,
            noise=noise,
            fov=None if fov == "all" else int(fov),
            weights=named_values(weights, "--weights"),
            options=options.given(),
            checkpoint=path,
        )
    means = study.summarise(scores, listed(by))
    if output.is_text:
        _show_as_text(means, listed(by), output)
    else:
        output.show(means)
    if checkpoint is None:
        path.unlink(missing_ok=True)

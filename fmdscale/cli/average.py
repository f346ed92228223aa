"""The ``average`` command: running means of captures, or the mean of all."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from fmdscale.cli.display import say
from fmdscale.cli.options import CameraOptions, Reading, Running, Saving
from fmdscale.cli.writing import fail_if_incomplete, write_result
from fmdscale.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

_NOTICEABLE_DRIFT = 0.5  # pixels


def _mention_drift(images: "xr.DataArray") -> None:
    import numpy as np

    from fmdscale.datasets import captures_of, without_sparse_grid
    from fmdscale.messages import list_briefly
    from fmdscale.ops.motion import drift
    from fmdscale.saving.collect import collect
    from fmdscale.schema import stack_dims, stack_namer

    found = collect(drift(images).to_dataset(), captures_of(images) > 1, "Measuring drift")[0]
    shifts = without_sparse_grid(found)["drift"]
    dims = stack_dims(shifts.dims)
    largest = abs(shifts).fillna(0).max([dim for dim in shifts.dims if dim not in dims]).transpose(*dims).values
    name_of = stack_namer(shifts, dims)
    if lines := [
        f"{name_of(at)} drifts by {largest[at]:.1f} pixels."
        for at in map(tuple, np.argwhere(largest > _NOTICEABLE_DRIFT))
    ]:
        say(f"{list_briefly(lines)}\nThat blurs an average. --align undoes it in whole pixels.")


def average(
    source: str,
    target: str,
    /,
    *,
    n: Annotated[int | None, Parameter(name=["-n", "--n"])] = None,
    mode: str | None = None,
    align: bool = False,
    sensor: CameraOptions = CameraOptions(),
    reading: Reading = Reading(),
    saving: Saving = Saving(),
    running: Running = Running(),
) -> None:
    """Average consecutive captures, or all the captures of each stack.

    Args:
        source: An archive, a folder or one file; a path or a URL.
        target: A .tif, .ome.tif, .ome.zarr or .zarr, or a folder that mirrors the source's files.
        n: The number of captures in each mean. By default all, which gives a still scene's ground truth.
        mode: With -n: centered (a running mean, the default), circular (as in FMD), or bin (means with no overlap).
        align: Undo drift first, in whole pixels.
    """
    from fmdscale.datasets import captures_of, main_images
    from fmdscale.messages import plural
    from fmdscale.ops import averaging

    if mode is not None and n is None:
        raise InputError("--mode says how to take means of -n captures. Give -n, or leave it out for the mean of all.")
    with running.session():
        sources = {name: main_images(dataset) for name, dataset in sensor.correct(reading.open(source)).items()}
        results = {
            name: (
                averaging.ground_truth(images, align=align)
                if n is None
                else averaging.average(images, n, mode or "centered", align=align)
            ).to_dataset()
            for name, images in sources.items()
        }
        for images in sources.values():
            if short := int(((captures_of(images) > 0) & (captures_of(images) < (n or 1))).sum()):
                say(f"Left out {plural(short, 'stack')} with fewer than {n} captures.")
        outcome = write_result(results, target, saving)
        if outcome and not align:
            for images in sources.values():
                if images.sizes["capture"] > 1:
                    _mention_drift(images)
    fail_if_incomplete(outcome)

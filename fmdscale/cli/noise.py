"""The ``noise`` command: a table of each stack's noise model, clipping, drift and bleaching."""

from typing import Annotated

from cyclopts import Parameter

from fmdscale.cli.display import say
from fmdscale.cli.options import CameraOptions, Pooling, Reading, Running, mention_defects
from fmdscale.cli.tables import TableFormat
from fmdscale.errors import InputError, StoreError


def noise(
    source: str,
    /,
    *,
    method: str = "auto",
    normalize: bool = False,
    save_to: Annotated[str | None, Parameter(name=["--output", "-o"])] = None,
    pooling: Pooling = Pooling(),
    sensor: CameraOptions = CameraOptions(),
    reading: Reading = Reading(),
    output: TableFormat = TableFormat(),
    running: Running = Running(),
) -> None:
    """Measure each stack's noise, clipping, drift, motion and bleaching.

    Args:
        source: An archive, a folder or one file; a path or a URL.
        method: auto, stack, single or foi; or, against the reference or the mean of the captures,
            variance, cumulant or likelihood.
        normalize: Print a, b and the offset for images scaled to [0, 1] by their type's range, as in the FMD paper.
        save_to: Save the calibration as JSON, for `denoise --noise FILE`.
    """
    import numpy as np
    import pandas as pd

    from fmdscale.datasets import main_images, stored_dtype
    from fmdscale.messages import failure_lines, list_briefly
    from fmdscale.ops.conventions import to_convention
    from fmdscale.saving.calibration_file import check_calibration_target, write_calibration
    from fmdscale.studies.survey import noise_of, survey

    surveys = []
    with running.session():
        datasets = sensor.correct(reading.open(source)).values()
        if save_to:
            check_calibration_target(save_to, datasets)
        for dataset in datasets:
            images = main_images(dataset)
            if normalize and stored_dtype(images).kind == "f":
                raise InputError("--normalize scales by the range of an integer type, but these pixels are floats.")
            surveys.append(found := survey(images, noise_of(dataset, method, **pooling.options(images))))
            if normalize:
                top = np.iinfo(stored_dtype(images)).max
                found.table[["a", "b"]] = to_convention(found.table[["a", "b"]].to_xarray(), "fmd", top).to_pandas()
                found.table["offset"] /= top
            if method == "auto" and images.sizes.get("capture", 1) == 1 and "z" in images.dims:
                say("The source has planes but one capture. If they are time points, say so with --axes, such as TYX.")
        mention_defects(datasets)
    output.show(pd.concat([found.table for found in surveys], ignore_index=True))
    if save_to:
        write_calibration([found.noise for found in surveys], save_to)
    if failed := [line for found in surveys for line in failure_lines(found.failed)]:
        raise StoreError(list_briefly(failed))

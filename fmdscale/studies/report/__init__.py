"""One self-contained page about a source, and about its denoised result."""

import os
from typing import Any

import pandas as pd
import xarray as xr

from fmdscale.errors import InputError, StoreError
from fmdscale.io.opening import is_store, open_groups
from fmdscale.io.storage.location import Location, Source
from fmdscale.ops.camera import STEP, Camera, Origin, corrected_groups
from fmdscale.progress import note
from fmdscale.saving.guards import refuse_own_source
from fmdscale.saving.save import as_groups
from fmdscale.studies.camera.notice import defect_notice
from fmdscale.studies.report.findings import examine
from fmdscale.studies.report.page import SIGNATURE, render
from fmdscale.studies.report.stacks import list_stacks, pair


def _location(source: Any) -> Location | None:
    return Location.of(source) if isinstance(source, str | os.PathLike) else None


def _groups(source: Any, axes: str | None) -> dict[str, xr.Dataset]:
    return open_groups(source, axes=axes) if _location(source) else as_groups(source, axes)


def _check_target(target: Location) -> None:
    if not target.name.lower().endswith((".html", ".htm")):
        raise InputError(f"A report's name ends in .html, unlike {target}.")
    target.require_writable()
    if target.exists() and not (target.is_file() and target.read(0, len(SIGNATURE)) == SIGNATURE.encode()):
        raise StoreError(f"{target} exists and is no fmdscale report, so it is not overwritten. Choose another name.")


def report(
    source: Any,
    target: Source = "report.html",
    *,
    denoised: Any = None,
    stacks: int = 200,
    title: str | None = None,
    axes: str | None = None,
    camera: Camera | None = None,
    origin: Origin = None,
) -> pd.DataFrame:
    """Write an HTML page on a source's noise, drift, bleaching and clipping, and on what denoising gained.

    Args:
        source: A path or URL, images, a Dataset, or several by group name.
        target: An ``.html`` file. An earlier report is replaced, and nothing else.
        denoised: The source's result, in any of the same forms. It may cover a part of the source.
        stacks: The most to measure. Beyond that, they are sampled evenly from the configurations.
        title: By default, the source's name.
        axes: A letter for each axis of the source's arrays or files, if they do not name them rightly.
        camera, origin: An sCMOS camera's maps, as for `denoise`. The source is measured after its correction.

    Returns:
        A row for each measured stack: the columns of `survey`, ``psnr_gain`` in dB, the averaged frames that a
        denoised one is ``worth``, its reasons for ``attention``, and the ``failure`` if it could not be read.

    Example:
        >>> import fmdscale as fs
        >>> raw = fs.simulate("nuclei", captures=4, shape=(64, 64), bleaching=0.1).raw
        >>> fs.report(raw, "report.html").attention.tolist()
        ['The signal falls by 27% from first capture to last.']
    """
    page, place, result_origin = Location.of(target), _location(source), _location(denoised)
    _check_target(page)
    if stacks < 1:
        raise InputError(f"stacks is {stacks}, but a report measures at least one.")
    groups, result_groups = (
        corrected_groups(_groups(source, axes), camera, origin),
        {} if denoised is None else _groups(denoised, None if result_origin else axes),
    )
    refuse_own_source([*groups.values(), *result_groups.values()], page)
    listed = list_stacks(groups)
    results = pair(listed, list_stacks(result_groups), result_origin is not None and not is_store(result_origin))
    if result_groups and not results:
        raise InputError(
            f"{result_origin or 'The denoised result'} has no stack with the labels, captures and frame size of one in "
            "the source. Give the source that it was made from, with the same --axes."
        )
    if camera is None and any(step["operation"] == STEP for stack in results.values() for step in stack.recipe):
        raise InputError("The result was made with a camera's maps. Give the same --camera, to compare like with like.")
    findings = examine(listed, results, result_groups, stacks)
    if not findings.measured:
        raise InputError(f"{place or 'The source'} has nothing but NaN in the stacks that were read.")
    if notice := defect_notice(groups.values()):
        note(notice)
    text = render(title or (place.name if place else "Images"), groups, result_groups, findings, notice)
    _check_target(page)  # something may have taken the name meanwhile
    page.write([text.encode(errors="replace")])
    return findings.table()

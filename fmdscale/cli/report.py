"""The ``report`` command: an HTML page about a source and its result."""

from typing import Annotated

from cyclopts import Parameter

from fmdscale.cli.display import say
from fmdscale.cli.options import CameraOptions, Reading, Running
from fmdscale.errors import StoreError


def report(
    source: str,
    /,
    *,
    denoised: str | None = None,
    target: Annotated[str, Parameter(name=["--output", "-o"])] = "report.html",
    stacks: int = 200,
    sensor: CameraOptions = CameraOptions(),
    reading: Reading = Reading(),
    running: Running = Running(),
) -> None:
    """Write an HTML page on the noise, drift, bleaching and clipping, with the stacks that need attention first.

    Args:
        source: An archive, a folder or one file; a path or a URL.
        denoised: The source's denoised result. The page then also shows before and after, and the PSNR gain.
        target: The .html file to write. It replaces an earlier report, but no other kind of file.
        stacks: The most stacks to measure. Of a larger source, each sample and channel gets an equal share.
    """
    from fmdscale.io.storage.location import Location, redact
    from fmdscale.messages import list_briefly, plural
    from fmdscale.studies.report import report as write_report

    with running.session():
        groups, title = reading.open(source), Location.of(source).name
        table = write_report(groups, target, denoised=denoised, stacks=stacks, title=title, **sensor.given())
    flagged = int(table["attention"].astype(bool).sum())
    say(f"{redact(target)}: measured {plural(len(table), 'stack')}, with {flagged or 'none'} in need of attention.")
    if failures := [failure for failure in table["failure"] if failure]:
        raise StoreError(list_briefly(failures))

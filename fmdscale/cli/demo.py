"""The ``demo`` command: the whole job on simulated data."""

from pathlib import Path

from fmdscale.cli.options import Running
from fmdscale.cli.tables import TableFormat


def demo(
    folder: Path = Path("demo"),
    /,
    *,
    method: str = "fmdnet",
    output: TableFormat = TableFormat(),
    running: Running = Running(),
) -> None:
    """Simulate a dim movie and a small archive, denoise and score them, and draw them before and after.

    Args:
        folder: Where to write the data, the results and the picture.
        method: The denoising method, as for the denoise command.
    """
    from fmdscale.studies.demo import run_demo

    with running.session():
        output.show(run_demo(folder, method))

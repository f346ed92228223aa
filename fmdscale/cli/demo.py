from pathlib import Path

from fmdscale.cli.options import Running
from fmdscale.cli.tables import TableFormat


def demo(
    folder: Path = Path("demo"),
    /,
    *,
    method: str = "bm3d",
    output: TableFormat = TableFormat(),
    running: Running = Running(),
) -> None:
    """Simulate a small archive, denoise it, score it, and draw it before and after.

    Args:
        folder: For the archive, the result and the picture.
        method: The denoiser.
    """
    from fmdscale.studies.demo import run_demo

    with running.session():
        output.show(run_demo(folder, method))

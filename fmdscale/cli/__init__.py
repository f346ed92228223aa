"""The command line. Modules here import the rest of the package only when a command runs."""

import sys
from collections.abc import Callable, Sequence

from cyclopts import App, Parameter

from fmdscale import __version__
from fmdscale.cli import average, benchmark, demo, denoise, export, info, ingest, noise, report, train, verify
from fmdscale.errors import FmdscaleError

app = App(
    name="fmdscale",
    help="Denoise fluorescence microscopy images, from one file to an archive on a cluster.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    help_format="plaintext",
)
_COMMANDS: tuple[Callable[..., None], ...] = (
    demo.demo,
    denoise.denoise,
    ingest.ingest,
    info.info,
    noise.noise,
    average.average,
    benchmark.benchmark,
    train.train,
    report.report,
    export.export,
    verify.verify,
)
for _position, _command in enumerate(_COMMANDS):
    app.command(_command, sort_key=_position)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, result_action="return_none")
    except FmdscaleError as error:
        sys.exit(f"fmdscale: {error}")
    except OSError as error:
        from fmdscale.io.location import redact

        sys.exit(f"fmdscale: {redact(error)}")

"""The command line. Modules here import the rest of the package only when a command runs."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from fmdscale import __version__
from fmdscale.cli import average, benchmark, camera, demo, denoise, export, info, ingest, noise, report, train, verify
from fmdscale.cli.display import say
from fmdscale.errors import FmdscaleError

app = App(
    name="fmdscale",
    help="Denoise fluorescence microscopy images, from one file to an archive on a cluster.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=lambda value: value or None),
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: tuple[Callable[..., None], ...] = (
    demo.demo,
    denoise.denoise,
    ingest.ingest,
    info.info,
    noise.noise,
    camera.camera,
    average.average,
    benchmark.benchmark,
    train.train,
    report.report,
    export.export,
    verify.verify,
)
for _position, _command in enumerate(_COMMANDS):
    app.command(_command, sort_key=_position)


def _usage_lines(error: CycloptsError) -> Iterator[str]:
    command = next((command for command in _COMMANDS if command.__name__ in (error.root_input_tokens or ())[:1]), None)
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        yield f"fmdscale: {error.unused_tokens[0]!r} is one argument too many. For several files, give their folder."
    else:
        yield f"fmdscale: {error}"
    if command is None:
        yield "See fmdscale --help."
        return
    parameters = inspect.signature(command).parameters.values()
    names = [parameter.name.upper() for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY]
    yield f"Usage: fmdscale {command.__name__} {' '.join(names)} [OPTIONS]. See fmdscale {command.__name__} --help."


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, result_action="return_none", print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        say("\n".join(_usage_lines(error)))
        sys.exit(2)
    except FmdscaleError as error:
        sys.exit(f"fmdscale: {error}")
    except KeyboardInterrupt:
        say("fmdscale: Stopped. What was finished is kept for the next run of the same command.")
        sys.exit(130)
    except BrokenPipeError:  # the table's reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        sys.exit(141)
    except OSError as error:
        from fmdscale.io.storage.location import redact

        sys.exit(f"fmdscale: {redact(error)}")

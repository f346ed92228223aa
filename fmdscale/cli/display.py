"""Progress on standard error: a bar on a terminal, and plain lines in a batch log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SECONDS_BETWEEN_LINES = 10


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class _Log:
    """Shows progress as a plain line every few seconds, for a log file."""

    def __init__(self) -> None:
        self.last = time.monotonic()

    def note(self, line: str) -> None:
        say(line)

    def progress(self, what: str, done: float, total: float) -> None:
        if time.monotonic() - self.last > _SECONDS_BETWEEN_LINES:
            self.last = time.monotonic()
            say(f"{what}: {done:,.0f} of {total:,.0f} ({done / total:.0%})")


class _Bar(_Log):
    """Shows progress as a bar, for a terminal."""

    def __init__(self, bar: Any) -> None:
        self.bar, self.task = bar, bar.add_task("", visible=False)

    def progress(self, what: str, done: float, total: float) -> None:
        if not done:
            self.bar.reset(self.task)
        self.bar.update(self.task, description=what, completed=done, total=total, visible=done < total)


@contextmanager
def progress_display() -> Iterator[_Log]:
    """The display that suits standard error, for the length of a command."""
    if not sys.stderr.isatty():
        yield _Log()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield _Bar(bar)


@contextmanager
def mention_compiling() -> Iterator[None]:
    """Print one line when numba starts compiling, so that a first run does not seem to hang."""
    if "numba" not in sys.modules:  # this command has no kernels, and need not wait for numba to load
        yield
        return
    from numba.core import event

    class Listener(event.Listener):
        """Prints the line at numba's first compile event."""

        lines = iter(["Compiling kernels for this CPU. Later runs reuse them."])

        def on_start(self, _: Any) -> None:
            for line in self.lines:
                say(line)

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield

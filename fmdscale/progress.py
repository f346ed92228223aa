"""Progress reports and notes from a running job. Jobs are silent unless a watcher is set."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Watcher(Protocol):
    """Receives a job's notes and progress, as the command's display does."""

    def note(self, line: str) -> None: ...

    def progress(self, what: str, done: float, total: float) -> None: ...


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Send the notes and progress of every job inside this context to the watcher."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def note(line: str) -> None:
    """Tell the user one line, if a watcher is set."""
    if watcher := _watcher.get():
        watcher.note(line)


class Progress:
    """Counts the finished part of one stage of a job, and reports it to the watcher."""

    def __init__(self, what: str, total: float) -> None:
        self.what, self.total, self.done = what, total, 0.0
        self.advance(0)

    def advance(self, amount: float = 1) -> None:
        self.done += amount
        if self.total and (watcher := _watcher.get()):
            watcher.progress(self.what, self.done, self.total)

"""Telling whoever started a job how it goes. Jobs are silent unless a watcher is set."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Watcher(Protocol):
    def note(self, line: str) -> None: ...

    def progress(self, what: str, done: float, total: float) -> None: ...


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def note(line: str) -> None:
    if watcher := _watcher.get():
        watcher.note(line)


class Progress:
    def __init__(self, what: str, total: float) -> None:
        self.what, self.total, self.done = what, total, 0.0
        self.advance(0)

    def advance(self, amount: float = 1) -> None:
        self.done += amount
        if self.total and (watcher := _watcher.get()):
            watcher.progress(self.what, self.done, self.total)

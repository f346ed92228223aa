"""Lines for the user about what was left out or is worth knowing, one for each kind however many files it fits."""

from collections import defaultdict
from collections.abc import Iterable

STILL_WRITTEN = "not whole, and changed minutes ago, so probably still being written"


class Remarks:
    """Collects the files that were left out and the notes on those that were read, and words them as lines."""

    def __init__(self) -> None:
        self._left_out: dict[str, list[str]] = defaultdict(list)
        self._notes: dict[str, dict[str, None]] = defaultdict(dict)

    def leave_out(self, path: str, reason: str) -> None:
        self._left_out[reason].append(path)

    def keep(self, paths: Iterable[str]) -> None:
        """Take back files that were left out, but turned out to belong to a multi-file set."""
        kept = set(paths)
        for left_out in self._left_out.values():
            left_out[:] = [path for path in left_out if path not in kept]

    def left_out_as(self, reason: str) -> list[str]:
        return sorted(self._left_out.get(reason, ()))

    def note(self, path: str, predicate: str) -> None:
        self._notes[predicate][path] = None

    def lines(self) -> list[str]:
        left_out = [f"Left out {_some(paths)}: {reason}." for reason, paths in self._left_out.items() if paths]
        return left_out + [f"{_some(list(paths), '(like {} more)')} {text}" for text, paths in self._notes.items()]


def _some(paths: list[str], others: str = "and {} more") -> str:
    first = min(paths).rstrip("/")
    return first if len(paths) == 1 else f"{first} {others.format(f'{len(paths) - 1:,}')}"

"""Wording counts, sizes and lists for messages."""

import math
from collections.abc import Mapping, Sequence


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def readable_bytes(count: float) -> str:
    count = float(f"{count:.3g}")  # so that 999,600 is 1 MB
    power = min(int(math.log10(max(count, 1)) // 3), 5)
    return f"{count / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def first_and_more(names: Sequence[object]) -> str:
    """One name for a whole list: ``a.tif (and 2 more)``."""
    return f"{names[0]} (and {len(names) - 1:,} more)" if len(names) > 1 else str(names[0])


def failure_lines(failed: Mapping[str, str]) -> list[str]:
    """A line for each failed stack, with its name and the cause."""
    return [cause if cause.startswith(stack) else f"{stack}: {cause}" for stack, cause in failed.items()]


def list_briefly(lines: Sequence[str], most: int = 20) -> str:
    """The first lines, and a count of the rest."""
    return "\n".join([*lines[:most], *([f"... and {len(lines) - most} more."] if len(lines) > most else [])])

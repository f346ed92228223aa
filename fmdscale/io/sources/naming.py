"""What file names say: their order, and the numbers that run through them."""

import re
from collections.abc import Sequence
from itertools import pairwise

from fmdscale.errors import InputError

_NUMBER = re.compile(r"([0-9]+)")
_DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_SUFFIXES = re.compile(r"(\.companion)?(\.ome)?(\.[^./]*)?/?$", re.IGNORECASE)


def natural_order(name: str) -> list[str | int]:
    """``2.tif`` before ``10.tif``."""
    parts: list[str | int] = list(_NUMBER.split(name))
    parts[1::2] = map(int, parts[1::2])
    return parts


def numbers_in(name: str) -> list[int]:
    return list(map(int, _NUMBER.findall(name)))


def without_suffix(path: str) -> str:
    return _SUFFIXES.sub("", path, count=1)


def template_of(path: str) -> str:
    """``day1/img_*.tif`` for ``day1/img_007.TIF``: what the files of one run share."""
    folder, slash, name = path.rpartition("/")
    stem, dot, suffix = name.rpartition(".")
    return f"{folder}{slash}{_NUMBER.sub('*', stem)}{dot}{suffix.lower()}"


def _as_decimals_differ(names: Sequence[str]) -> bool:
    """``t0.5`` follows ``t0.25``, but ``run1.5`` may come before ``run1.25``."""
    decimals = [list(map(float, _DECIMAL.findall(name))) for name in sorted(names, key=numbers_in)]
    return decimals != sorted(decimals)


def running_numbers(names: Sequence[str], folder: object) -> list[int]:
    """Of names with one template, the number that counts them: the closest-set one that never repeats."""
    if len(names) == 1:
        return [0]
    columns = [
        column
        for column in zip(*(numbers_in(without_suffix(name)) for name in names), strict=True)
        if len(set(column)) > 1
    ]
    if _as_decimals_differ(names):
        raise InputError(
            f"{folder}: the numbers in {names[0]} to {names[-1]} are in another order if they are decimals, so the "
            "order of captures is ambiguous. Give them all as many digits, or name the counter with --pattern."
        )
    if unique := [column for column in columns if len(set(column)) == len(names)]:
        counter = min(unique, key=lambda column: max(column) - min(column))
        # Seconds start again with each minute, and decimals with each unit, though none may happen to repeat.
        coarser = [column for column in columns[: columns.index(counter)] if column not in unique]
        if [row[-1] for row in sorted(zip(*coarser, counter, strict=True))] == sorted(counter):
            return list(counter)
    if len(columns) > 1:
        raise InputError(
            f"{folder}: several numbers vary from {names[0]} to {names[-1]}, so the order of captures is ambiguous. "
            'Say what each is with --pattern, such as "img_c{channel}_t{capture}.tif".'
        )
    first, second = next((a, b) for a, b in pairwise(sorted(names, key=numbers_in)) if numbers_in(a) == numbers_in(b))
    raise claimed_twice(f"{folder}/{first}", second)


def claimed_twice(first: object, second: object) -> InputError:
    return InputError(f"{first} and {second} claim the same frame. Move one out, or tell them apart with --pattern.")


def first_gap(numbers: Sequence[int]) -> int | None:
    """The first number that a sorted, evenly spaced run would have and this one lacks."""
    steps = [after - before for before, after in pairwise(numbers)]
    step = min(steps, default=0)
    return next((before + step for before, taken in zip(numbers, steps, strict=False) if taken != step), None)

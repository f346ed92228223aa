"""What file names say: their order, and the numbers that run through them."""

import re
from collections.abc import Sequence
from itertools import count, pairwise
from string import ascii_uppercase

from fmdscale.errors import InputError

_NUMBER = re.compile(r"([0-9]+)")
_DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_SUFFIXES = re.compile(r"(\.companion)?(\.ome)?(\.[^./]*)?/?$", re.IGNORECASE)
_THUMBNAIL = re.compile(r"_thumb([0-9a-f-]{36}|_t[0-9]+)?\.[^.]*$", re.IGNORECASE)  # as MetaMorph names them

# The words that acquisition programs put before a number that does not count time.
_ROLES = {
    **dict.fromkeys(("c", "ch", "chan", "channel", "w", "wave", "cam", "camera"), "channel"),
    **dict.fromkeys(("z", "zstep", "plane", "slice"), "z"),
    **dict.fromkeys(("s", "site", "pos", "position", "xy", "fov", "field", "m", "tile", "series", "scene"), "fov"),
}
_WORD_AND_NUMBER = re.compile(r"(?:([a-z]+)=?|([a-z]{2,})[-_ ])?([0-9]+)", re.IGNORECASE)
_NAMES_A_STACK = re.compile(rf"(?<![a-z])({'|'.join(_ROLES)})[-_ =]?[0-9]", re.IGNORECASE)
_LASER_LINES = {405, 440, 445, 458, 473, 488, 514, 515, 532, 543, 555, 561, 568, 594, 633, 638, 640, 642, 647, 730, 750}
_MOST_LETTERED_CHANNELS = 8  # more files than that, after a mere "c" or "w", count captures or cells


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts ``2.tif`` before ``10.tif``."""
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


def with_numbers(name: str, numbers: dict[int, int]) -> str:
    """The name's template, in which only these numbers stay. They are given by their places among its numbers."""
    places, (stem, dot, suffix) = count(), name.rpartition(".")
    return _NUMBER.sub(lambda found: found[0] if next(places) in numbers else "*", stem) + dot + suffix.lower()


def is_thumbnail(name: str) -> bool:
    return bool(_THUMBNAIL.search(name))


def row_name(row: int) -> str:
    """``A`` for row 1 of a plate, and ``AA`` for row 27."""
    return (row_name((row - 1) // 26) if row > 26 else "") + ascii_uppercase[(row - 1) % 26]


def row_number(name: str) -> int:
    """The inverse of `row_name`."""
    return int(sum((ascii_uppercase.index(letter) + 1) * 26**i for i, letter in enumerate(reversed(name))))


def well_name(row: int, column: int) -> str:
    """``B03`` for row 2 and column 3."""
    return f"{row_name(row)}{column:02}"


def _words_and_numbers(name: str) -> list[tuple[str, str]]:
    found = _WORD_AND_NUMBER.findall(without_suffix(name))
    return [((touching or apart).lower(), number) for touching, apart, number in found]


def run_of(path: str) -> tuple[str, ...]:
    """A key that is equal for files that may follow each other in one stack."""
    if not _NAMES_A_STACK.search(name := path.rpartition("/")[2]):
        return (template_of(path),)
    numbers = (number for word, number in _words_and_numbers(name) if _ROLES.get(word) in ("channel", "fov"))
    return template_of(path), *numbers


def roles_of_numbers(names: Sequence[str]) -> dict[int, str]:
    """For names that differ only in numbers: which of those count channels, planes or FOVs, by their positions."""
    words, roles = [word for word, _ in _words_and_numbers(names[0])], {}
    texts_after = _NUMBER.split(names[0].lower())[2::2]
    for i, (word, column) in enumerate(zip(words, zip(*map(numbers_in, names), strict=False), strict=False)):
        values, is_in_nm = set(column), texts_after[i].lstrip(" _-").startswith("nm")
        is_clock = word == "m" and texts_after[i].startswith("s")  # as in 5m30s, and no mosaic's tile
        if len(values) < 2 or is_clock or (word in ("c", "w") and len(values) > _MOST_LETTERED_CHANNELS):
            continue
        if word in _ROLES:
            roles[i] = _ROLES[word]
        elif word not in ("t", "time", "frame") and (values <= _LASER_LINES or (is_in_nm and min(values) >= 350)):
            roles[i] = "channel"
    return roles


def _as_decimals_differ(names: Sequence[str]) -> bool:
    """Whether the names sort differently as decimals: ``t0.5`` follows ``t0.25``, but ``run1.5`` may come first."""
    decimals = [list(map(float, _DECIMAL.findall(name))) for name in sorted(names, key=numbers_in)]
    return decimals != sorted(decimals)


def running_numbers(names: Sequence[str], folder: object) -> list[int]:
    """For names that differ only in numbers, the frame counter: of the numbers that never repeat, the densest."""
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

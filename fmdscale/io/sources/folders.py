"""Labelling files by their folders, as modality / sample / field of view, and by the numbers in their names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fmdscale.io.sources.assembly import Fov, Placed, assemble, source_of, with_spacing
from fmdscale.io.sources.catalogue import UNKNOWN, View
from fmdscale.io.sources.headers import Header
from fmdscale.io.sources.naming import (
    first_gap,
    numbers_in,
    roles_of_numbers,
    running_numbers,
    template_of,
    with_numbers,
    without_suffix,
)
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.stack import Part, stacks_of

_PLURALS = {"channel": "channels", "z": "planes", "fov": "fields of view"}


def labels_of(names: Sequence[str]) -> tuple[str, str, str]:
    """Modality, sample and the FOV's name, from the source's own name and the levels below it."""
    return "/".join(names[1:-2]) or UNKNOWN, names[-2:][0], names[-1] if len(names) > 1 else ""


def in_capture_order(run: Sequence[Header], remarks: Remarks) -> list[Part]:
    folder = str(run[0].file).rpartition("/")[0]
    numbers = running_numbers([header.file.name for header in run], folder)
    if (gap := first_gap(sorted(numbers))) is not None:
        remarks.note(
            template_of(run[0].file.path), f"has a gap in its numbers at {gap}. Later captures follow without one."
        )
    return [Part(header) for _, header in sorted(zip(numbers, run, strict=True), key=lambda pair: pair[0])]


def _views_of_file(top: str, header: Header) -> Iterator[View]:
    path = top + header.file.path.rstrip("/")
    names, first = without_suffix(path).split("/"), ""
    for number, series in enumerate(header.series):
        part, well = Part(header, number), series.image.well
        labels = labels_of([*names, well, series.image.name] if well else names)
        source = source_of(path, part)
        first = first if series.image.part else source
        yield View(*labels, source, stacks_of([part]), goes_with=first if series.image.part else "")


def _capture_numbers(run: Sequence[Header], rows: Sequence[list[int]], named: Sequence[int]) -> list[int]:
    """The number that counts the captures, among those that are not named as channel, plane or position."""
    others = [{i: number for i, number in enumerate(row) if i not in named} for row in rows]
    names = [with_numbers(header.file.name, own) for header, own in zip(run, others, strict=True)]
    stacks = defaultdict(list)
    for row, name in zip(rows, names, strict=True):
        stacks[tuple(row[i] for i in named)].append(name)
    varying = [i for i in others[0] if len({own[i] for own in others}) > 1]
    if len(varying) == 1 and max(map(len, stacks.values())) > 1:
        return [row[varying[0]] for row in rows]
    # Several numbers vary, such as a counter and a clock, so only the order within each stack is known.
    folder, ranks = str(run[0].file).rpartition("/")[0], dict[object, int]()
    for key, own in stacks.items():
        ordered = sorted(zip(running_numbers(own, folder), own, strict=True))
        ranks |= {(key, name): rank for rank, (_, name) in enumerate(ordered)}
    return [ranks[tuple(row[i] for i in named), name] for row, name in zip(rows, names, strict=True)]


def _placed_by_name(top: str, run: Sequence[Header], roles: dict[int, str], remarks: Remarks) -> Iterator[Placed]:
    """Frames whose names say which number is the channel, the plane or the position, as ``s1_z04_ch00.tif`` does."""
    rows, template = [numbers_in(without_suffix(header.file.name)) for header in run], template_of(run[0].file.path)
    meanings = " and ".join(dict.fromkeys(_PLURALS[role] for role in roles.values()))
    remarks.note(template, f"is read as {meanings}, as its names say. If they mean something else, set --pattern.")
    folder, slash, _ = (top + template).rpartition("/")
    for header, row, capture in zip(run, rows, _capture_numbers(run, rows, list(roles)), strict=True):
        channel, planes, position = ({i: row[i] for i in roles if roles[i] == role} for role in _PLURALS)
        names = folder.split("/") + ["-".join(map(str, position.values()))] * bool(position)
        fov = Fov(*labels_of(names), folder + slash + with_numbers(header.file.name, position))
        yield Placed(Part(header), fov, "-".join(map(str, channel.values())), sum(planes.values()), capture)


def _views_of_run(top: str, run: Sequence[Header], remarks: Remarks) -> list[View]:
    if roles := roles_of_numbers([header.file.name for header in run]):
        return assemble(list(_placed_by_name(top, run, roles, remarks)), remarks)
    path = top + template_of(run[0].file.path)
    return [View(*labels_of(path.split("/")[:-1]), path, stacks_of(*with_spacing([in_capture_order(run, remarks)])))]


def views_by_folder(top: str, headers: Sequence[Header], remarks: Remarks) -> list[View]:
    """Numbered single frames become a stack named after their folder, and any other file is named after itself.

    ``top`` is the source's own name, which starts each path.
    """
    runs = defaultdict(list)
    for header in headers:
        template = template_of(header.file.path)
        is_numbered = header.is_frame and "*" in template and "/" in top + template
        runs[template if is_numbered else header.file.path, is_numbered].append(header)
    views: list[View] = []
    for (_, is_numbered), run in runs.items():
        views += _views_of_run(top, run, remarks) if is_numbered else _views_of_file(top, run[0])
    return views

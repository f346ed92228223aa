"""Labels from folders: modality / sample / field of view."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fmdscale.io.sources.catalogue import UNKNOWN, View
from fmdscale.io.sources.headers import Header
from fmdscale.io.sources.naming import first_gap, running_numbers, template_of, without_suffix
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.stack import Part, stacks_of


def labels_of(names: Sequence[str]) -> tuple[str, str, str]:
    """Modality, sample and the FOV's name, from the source's own name and the levels below it."""
    return "/".join(names[1:-2]) or UNKNOWN, names[-2:][0], names[-1] if len(names) > 1 else ""


def source_of(path: str, part: Part) -> str:
    image = part.series.image
    if image.well and image.name:
        return f"{path}#{image.well}/{image.name}"
    return f"{path}#{part.number + 1}" if len(part.header.series) > 1 else path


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
    names = without_suffix(path).split("/")
    for number, series in enumerate(header.series):
        part, well = Part(header, number), series.image.well
        labels = labels_of([*names, well, series.image.name] if well else names)
        yield View(*labels, source_of(path, part), stacks_of([part]))


def views_by_folder(top: str, headers: Sequence[Header], remarks: Remarks) -> list[View]:
    """``top`` starts each path. Numbered frames are one stack, named by their folder. Others name themselves."""
    runs = defaultdict(list)
    for header in headers:
        template = template_of(header.file.path)
        is_numbered = header.is_frame and "*" in template and "/" in top + template
        runs[template if is_numbered else header.file.path, is_numbered].append(header)
    views: list[View] = []
    for (path, is_numbered), run in runs.items():
        if is_numbered:
            labels = labels_of((top + path).split("/")[:-1])
            views.append(View(*labels, top + path, stacks_of(in_capture_order(run, remarks))))
        else:
            views += _views_of_file(top, run[0])
    return views

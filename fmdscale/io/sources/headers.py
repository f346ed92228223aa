"""Reading the headers of many files: in threads, each multi-file set once, and no more of them than needed."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from fmdscale.io.sources.file import READING_THREADS, SourceFile, reading
from fmdscale.io.sources.formats import STORE, read_contents
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.sources.series import Series, series_of
from fmdscale.kernels.threads import parallel_map
from fmdscale.lineage import digest

_READ_ALL_UP_TO = 1000  # files


class Header(NamedTuple):
    file: SourceFile  # of a set, the first that holds pixels
    series: Sequence[Series]
    notes: Sequence[str] = ()
    members: tuple[SourceFile, ...] = ()  # every file of a set or store, with side files
    set_version: int = 0  # changes when any file of its set does
    axes: str | None = None  # the user's correction
    copied_from: SourceFile | None = None  # the first file of its run; checked when the pixels are read

    @property
    def is_frame(self) -> bool:
        """Whether the file is one capture of one plane, and so may be part of a run."""
        return len(self.series) == 1 and self.series[0].planes == self.series[0].captures == 1 and not self.members


def read_header(file: SourceFile, axes: str | None) -> Header:
    contents = read_contents(file)
    with reading(file):
        series = [one for image in contents.images for one in series_of(image, axes, file)]
    notes = list(contents.notes)
    if any(one.folds_unnamed_axes for one in series):
        notes.append("has unnamed axes, all taken as captures. If they are not, name them with --axes.")
    members = tuple(dict.fromkeys(member for image in contents.images for member in image.files))
    first = members[0] if members and not file.path.endswith(STORE) else file
    members += contents.side_files
    version = digest(sorted({(member.name, member.version) for member in members})) if contents.side_files else 0
    return Header(first, series, notes, members, version, axes)


def _looks_alike(file: SourceFile, first: Header) -> bool:
    """An uncompressed frame of another format has another size. Compressed ones tell nothing by theirs."""
    image = first.series[0].image
    raw_size = math.prod(image.shape) * image.dtype.itemsize
    return file.size == first.file.size or (first.file.size < raw_size and 0 < file.size < 2 * first.file.size)


def _without_repeats(headers: list[Header]) -> list[Header]:
    """Any file of a set gives the whole set."""
    kept, claimed = [], set[str]()
    for header in sorted(headers, key=lambda header: -len(header.members)):
        if header.file.path not in claimed:
            kept.append(header)
            claimed.update(member.path for member in header.members)
    return kept


def read_headers(
    files: Sequence[SourceFile], axes: str | None, run_of: Callable[[str], Hashable], remarks: Remarks
) -> list[Header]:
    """In the order of ``files``. ``run_of(path)`` is the same for files that would follow each other in a stack."""
    runs = defaultdict(list)
    for file in files:
        runs[run_of(file.path)].append(file)
    claimed: set[str] = set()

    def read(file: SourceFile) -> Header | None:
        if file.path in claimed:
            return None
        header = read_header(file, axes)
        claimed.update(member.path for member in header.members)
        return header

    firsts = parallel_map(read, [run[0] for run in runs.values()], READING_THREADS)
    found, remaining = list(firsts), []
    for first, (_, *rest) in zip(firsts, runs.values(), strict=True):
        for file in rest:
            if first is None or first.members:
                found.append(read(file))  # one by one, or every thread would read the same set
            elif len(files) > _READ_ALL_UP_TO and first.is_frame and _looks_alike(file, first):
                found.append(Header(file, first.series, axes=axes, copied_from=first.file))
            else:
                remaining.append(file)
    found += parallel_map(read, remaining, READING_THREADS)
    order = {file.path: i for i, file in enumerate(files)}
    headers = sorted(_without_repeats([*filter(None, found)]), key=lambda header: order.get(header.file.path, -1))
    remarks.keep(file.path for header in headers for file in header.members)
    for header in headers:
        for note in header.notes:
            remarks.note(header.file.path, note)
    return [header for header in headers if header.series]

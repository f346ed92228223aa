"""Reading the headers of many files: in threads, each multi-file set once, and no more of them than needed."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fmdscale.io.sources.acquisition import Acquisition
from fmdscale.io.sources.file import READING_THREADS, SourceFile, UnreadableFile, reading
from fmdscale.io.sources.formats import STORE, read_contents
from fmdscale.io.sources.image import XZ_FRAMES, Choices, Contents, Fragment
from fmdscale.io.sources.remarks import STILL_WRITTEN, Remarks
from fmdscale.io.sources.series import Series, as_xz_frames, is_xz_scan, series_of
from fmdscale.kernels.threads import parallel_map
from fmdscale.lineage import digest

_READ_ALL_UP_TO = 1000  # files


class Header(NamedTuple):
    """What one file or multi-file set holds, as far as that is known without reading pixels."""

    file: SourceFile  # of a set, the first that holds pixels
    series: Sequence[Series]
    notes: Sequence[str] = ()
    members: tuple[SourceFile, ...] = ()  # every file of a set or store, with side files
    set_version: int = 0  # changes when any file of its set does
    axes: str | None = None  # the user's correction
    copied_from: SourceFile | None = None  # the first file of its run; checked when the pixels are read
    fragment: Fragment | None = None  # if its recording may go on in other files
    is_gap: bool = False  # it stands for a file that is missing, and `file` is a neighbour

    @property
    def is_frame(self) -> bool:
        """Whether the file is one capture of one plane, and so may be part of a run."""
        return len(self.series) == 1 and self.series[0].planes == self.series[0].captures == 1 and not self.members


def read_header(file: SourceFile, axes: str | None, dataset: str | None = None) -> Header:
    return _header_of(file, read_contents(file, Choices(axes, dataset)), axes)


def _header_of(file: SourceFile, contents: Contents, axes: str | None) -> Header:
    images, notes = contents.images, list(contents.notes)
    if not axes and any(map(is_xz_scan, images)):
        images = [as_xz_frames(image) if is_xz_scan(image) else image for image in images]
        notes.append(XZ_FRAMES)
    with reading(file):
        series = [one for image in images for one in series_of(image, axes, file)]
    if any(None in image.colours for image in images):
        notes.append("has an alpha channel, which is left out.")
    if any(one.folds_unnamed_axes for one in series):
        notes.append("has unnamed axes, all taken as captures. If they are not, name them with --axes.")
    members = tuple(dict.fromkeys(member for image in contents.images for member in image.files))
    first = members[0] if members and not file.path.endswith(STORE) else file
    members += contents.side_files
    version = digest(sorted({(member.name, member.version) for member in members})) if contents.side_files else 0
    return Header(first, series, notes, members, version, axes, fragment=contents.fragment)


def _looks_alike(file: SourceFile, first: Header) -> bool:
    """Whether a file's size suggests the format of the first of its run. For compressed files it says little."""
    image = first.series[0].image
    raw_size = math.prod(image.shape) * image.dtype.itemsize
    return file.size == first.file.size or (first.file.size < raw_size and 0 < file.size < 2 * first.file.size)


def _without_repeats(headers: list[Header]) -> list[Header]:
    """Keep one header for each multi-file set, since any of its files gives the whole set."""
    kept, claimed = [], set[str]()
    for header in sorted(headers, key=lambda header: -len(header.members)):
        if header.file.path not in claimed:
            kept.append(header)
            claimed.update(member.path for member in header.members)
    return kept


def _joined(headers: list[Header]) -> list[Header]:
    """Join the files of each recording that was split over several, as ScanImage splits them."""
    recordings, kept = defaultdict(list), []
    for header in headers:
        if header.fragment:
            recordings[header.fragment.recording].append((header, header.fragment))
        else:
            kept.append(header)
    for files in recordings.values():
        own, fragments = zip(*files, strict=True)
        with reading(own[0].file):
            whole = fragments[0].join(fragments) if len(files) > 1 else None
        kept += [_header_of(own[0].file, whole, own[0].axes)] if whole else own
    return kept


class _Reader:
    """Reads each set once, and holds back the errors of files that an acquisition may still be writing."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.claimed: set[str] = set()
        self.unfinished: dict[str, UnreadableFile] = {}

    def __call__(self, file: SourceFile) -> Header | None:
        if file.path in self.claimed:
            return None
        try:
            header = read_header(file, *self.choices)
        except UnreadableFile as error:
            if not file.is_recent:
                raise
            self.unfinished[file.path] = error
            return None
        self.claimed.update(member.path for member in header.members)
        return header

    def leave_out_unfinished(self, runs: Iterable[Sequence[SourceFile]], found: list[Header], remarks: Remarks) -> None:
        """Leave out the files that are still being written.

        Such a file counts as damaged after all if nothing else can be read, or if later frames of its stack are whole.
        """
        frames = {header.file.path for header in found if header.is_frame}
        for run in runs:
            is_followed = False
            for file in reversed(run):
                is_followed |= file.path in frames
                if error := self.unfinished.get(file.path):
                    if is_followed or not found:
                        raise error
                    remarks.leave_out(file.path, STILL_WRITTEN)


def _presumed(first: Header) -> list[Series]:
    """The layout of a run's first file, without what was recorded of that frame alone."""
    return [replace(one, image=replace(one.image, acquisition=Acquisition())) for one in first.series]


def read_headers(
    files: Sequence[SourceFile], choices: Choices, run_of: Callable[[str], Hashable], remarks: Remarks
) -> list[Header]:
    """The headers of the files, in their order. ``run_of(path)`` is equal for files that may form one stack."""
    runs = defaultdict(list)
    for file in files:
        runs[run_of(file.path)].append(file)
    read = _Reader(choices)
    firsts = parallel_map(read, [run[0] for run in runs.values()], READING_THREADS)
    found, remaining = list(firsts), []
    for first, (_, *rest) in zip(firsts, runs.values(), strict=True):
        alike = _presumed(first) if first and rest and first.is_frame and len(files) > _READ_ALL_UP_TO else None
        for file in rest:
            if first is None or first.members:
                found.append(read(file))  # one by one, or every thread would read the same set
            elif alike and _looks_alike(file, first):
                found.append(Header(file, alike, axes=choices.axes, copied_from=first.file))
            else:
                remaining.append(file)
    headers = _without_repeats([*filter(None, found + parallel_map(read, remaining, READING_THREADS))])
    if read.unfinished:
        read.leave_out_unfinished(runs.values(), headers, remarks)
    order = {file.path: i for i, file in enumerate(files)}

    def in_order(unsorted: list[Header]) -> list[Header]:
        return sorted(unsorted, key=lambda header: order.get(header.file.path, -1))

    headers = in_order(_joined(in_order(headers)))
    remarks.keep(file.path for header in headers for file in header.members)
    for header in headers:
        for note in header.notes:
            remarks.note(header.file.path, note)
    return [header for header in headers if header.series]

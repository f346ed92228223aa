"""The sink for a folder of TIFF files, laid out as the source's files are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from fmdscale.io.writers.tiff import fits_imagej
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.folder import Folder
from fmdscale.saving.files.names import flat_name, label_name, marks_apart, split_suffix
from fmdscale.saving.files.plan import Bundle, Output, id_of
from fmdscale.saving.files.source_files import FieldFiles, with_files
from fmdscale.saving.files.tiff_files import TiffFile, TiffPacker, tiff_bundle
from fmdscale.schema import FOV_DIMS

Name = tuple[str, str]  # a path without its suffix, and the suffix


def _names(part: FieldFiles) -> list[Name]:
    """A name for each of the source's files, or one for the whole field if it cannot be split as they were."""
    field, files = part.field, part.files
    if not files:
        return [("/".join(label_name(dim, label) for dim, label in field.labels.items()) or "image", "")]
    # `files` does not tell a further dimension's labels apart, such as the levels of FMD's test set.
    mark = "".join(f"_{label_name(dim, label)}" for dim, label in field.labels.items() if dim not in FOV_DIMS)
    if len(files) > 1 and not part.places:
        files, mark = files[:1], f"{mark}_merged"
    return [(stem + mark, suffix) for stem, suffix in map(split_suffix, files)]


def _tiff_suffix(field: Field, suffix: str, flavour: str | None) -> str:
    if flavour or not fits_imagej(field.image.dtype):
        return f".{flavour or 'ome.tif'}"
    if suffix.lower().endswith((".tif", ".tiff")):
        return suffix
    return ".ome.tif" if ".ome" in suffix.lower() else ".tif"


def _tiff_name(field: Field, file: str, flavour: str | None) -> Name:
    stem, suffix = split_suffix(file)
    return stem, _tiff_suffix(field, suffix, flavour)


def _whole_source(fields: Sequence[Field], flavour: str | None) -> dict[Name, list[Any]]:
    """By the name of its first file, the sample of each FOV of the source, whether this run has selected it or not."""
    samples = defaultdict[Name, list[Any]](list)
    for field in {field.stacks.lineage.origin: field for field in fields}.values():
        source = field.stacks.lineage.source
        for sample, file in source.first_files() if source else ():
            samples[_tiff_name(field, file, flavour)].append(sample)
    return samples


def _paths(fields: Sequence[Field], names: list[list[Name]], flavour: str | None) -> list[list[str]]:
    """The paths of each field. Fields that would share a name, as the series of one file do, get their labels added.

    Sharing is judged on the whole source, so that a selection gets the names that it has in a run on everything.
    """
    whole, selected = _whole_source(fields, flavour), defaultdict[Name, list[Any]](list)
    for field, own in zip(fields, names, strict=True):
        selected[own[0]].append(field.labels.get("sample"))
    for i, field in enumerate(fields):
        first = _tiff_name(field, str(field.facts.get("files", "")).partition("\n")[0], flavour)
        if len(samples := max(selected[names[i][0]], whole.get(first, []), key=len)) > 1:
            dims = ["sample", "fov"] if len(set(samples)) > 1 else ["fov"]
            mark = flat_name({dim: field.labels[dim] for dim in dims if dim in field.labels})
            names[i] = [(f"{stem}_{mark}", suffix) for stem, suffix in names[i]]
    paths = ["".join(name) for own in names for name in own]
    unselected = {"".join(name) for name, samples in whole.items() if len(samples) == 1} - {*paths}
    subjects = [f"{field.subject} {i}" for field, own in zip(fields, names, strict=True) for i in range(len(own))]
    marks = iter(marks_apart(paths, subjects, sorted(unselected)))
    return [[stem + next(marks) + suffix for stem, suffix in own] for own in names]


def _bundles(part: FieldFiles, paths: Sequence[str]) -> Iterator[Bundle]:
    pieces, identity = [(part.field, piece) for piece in part.field.pieces()], {"stamp": id_of([part.field], paths)}
    if not part.places:
        yield tiff_bundle(pieces, TiffPacker([TiffFile(paths[0])], identity))
        return
    by_capture = defaultdict[int, list[TiffFile]](list)
    for path, (capture, plane) in zip(paths, part.places, strict=True):
        by_capture[capture].append(TiffFile(path, capture, plane))
    # A file of one plane needs only one block, and a file of a volume all those of its capture.
    by_plane = part.places[0][1] is not None
    for (captures, planes), run in groupby(pieces, lambda pair: (pair[1].captures, pair[1].planes if by_plane else ())):
        files = [file for capture in captures for file in by_capture[capture] if not planes or file.plane in planes]
        if files:
            yield tiff_bundle(list(run), TiffPacker(files, identity))


class Mirror(Folder):
    """Writes a TIFF for each file of the source, at the same relative path."""

    def __init__(self, flavour: str | None, *arguments: Any) -> None:
        """``flavour`` is ``tif`` or ``ome.tif``. Without one, each file follows its source."""
        super().__init__(*arguments)
        self.kind = ("mirror", flavour)

    def outputs_of(self, fields: Sequence[Field]) -> list[Output]:
        parts = [part for field in fields for part in with_files(field)]
        names = [
            [(stem, _tiff_suffix(part.field, suffix, self.kind[1])) for stem, suffix in _names(part)] for part in parts
        ]
        pairs = zip(parts, _paths([part.field for part in parts], names, self.kind[1]), strict=True)
        return [Output(part.field, paths, list(_bundles(part, paths))) for part, paths in pairs]

"""Planning OME-Zarr: one image for each field of view, whose shards the tasks write themselves."""

from collections.abc import Sequence
from functools import partial

from fmdscale.io.sources.listing import UNFINISHED
from fmdscale.io.storage.location import Location
from fmdscale.io.writers.ome_zarr import DOCUMENT, SERIES_GROUP, Pyramid, collection_documents
from fmdscale.saving.files.destinations import Folder
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.names import flat_name, marks_apart
from fmdscale.saving.files.pieces import Part, count_captures, record_of
from fmdscale.saving.files.plan import Bundle, Output, Sizes, Step, store
from fmdscale.saving.files.runner import Run


def _write_shards(pyramid: Pyramid, root: Location, parts: Sequence[Part]) -> Sizes:
    ((piece, note, _),) = parts
    if not note.captures:
        return {}
    return store(root, pyramid.shards(parts[0].frames(), piece.captures.start, piece.channel, piece.planes.start))


def _write_documents(pyramid: Pyramid, root: Location, parts: Sequence[Part]) -> Sizes:
    if not (captures := count_captures(parts)):
        return {}
    extremes: list[list[float]] = [[] for _ in pyramid.header.channels]
    for part in parts:
        extremes[part.piece.channel] += part.note.extremes
    windows = [(min(values, default=0), max(values, default=1)) for values in extremes]
    return store(root, pyramid.documents(captures, windows, record_of(parts)).items())


def _output(field: Field, root: Location, name: str | None) -> Output:
    block = field.variable.block
    pyramid = Pyramid(field.header, (block.get("capture", 1), block.get("z", 1)))
    own = [name] if name else [DOCUMENT, *(str(level) for level, _ in enumerate(pyramid.levels()))]
    image = root / name if name else root
    steps = [Step(field, [piece], partial(_write_shards, pyramid, image)) for piece in field.pieces()]
    return Output(field.subject, own, [Bundle(steps, partial(_write_documents, pyramid, image))])


class Collection(Folder):
    """Several images. No reader opens it while it lacks its root document."""

    indexes = (DOCUMENT, SERIES_GROUP)

    def end(self, run: Run, dropped: Sequence[Output]) -> None:
        super().end(run, dropped)
        documents = self.existing([f"{name}/{DOCUMENT}" for name in self.listed_paths()])
        store(self.root, collection_documents([path.partition("/")[0] for path in documents]).items())


def plan_ome_zarr(fields: Sequence[Field], root: Location, job: str, overwrite: bool) -> tuple[Folder, list[Output]]:
    if len(fields) == 1:
        return Folder(root, f"{job} image", overwrite), [_output(fields[0], root, None)]
    names = [flat_name(field.labels) for field in fields]
    marks = marks_apart(names, [field.subject for field in fields], reserved=[DOCUMENT, SERIES_GROUP, UNFINISHED])
    outputs = [_output(field, root, name + mark) for field, name, mark in zip(fields, names, marks, strict=True)]
    return Collection(root, f"{job} collection", overwrite), outputs

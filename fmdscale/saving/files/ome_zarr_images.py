"""The sink for OME-Zarr: one image for each field of view, whose shards the tasks write themselves."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fmdscale.grids import Array
from fmdscale.io.sources.listing import UNFINISHED
from fmdscale.io.writers.ome_zarr import DOCUMENT, SERIES_GROUP, Pyramid, collection_documents
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.folder import Folder
from fmdscale.saving.files.ledger import Entry, Ledger, Listing
from fmdscale.saving.files.names import flat_name, marks_apart
from fmdscale.saving.files.pieces import Piece, count_captures, record_of
from fmdscale.saving.files.plan import Bundle, Output, Site, Step, Written, store


def _extremes(frames: Array) -> list[float]:
    """The smallest and the largest finite value, if there is one."""
    extremes = [float(frames.min()), float(frames.max())] if frames.size else []
    return extremes if np.isfinite(extremes).all() else _extremes(frames[np.isfinite(frames)])


def _write_shards(pyramid: Pyramid, path: str, site: Site, pieces: Sequence[Piece]) -> Written:
    (piece,) = pieces
    piece.metadata["extremes"] = _extremes(frames := piece.frames())
    shards = pyramid.shards(frames, piece.captures.start, piece.channel, piece.planes.start) if piece.held else ()
    return store(site.root / path if path else site.root, shards)


def _write_documents(pyramid: Pyramid, path: str, site: Site, pieces: Sequence[Piece]) -> Written:
    if not (captures := count_captures(pieces)):
        return {}
    extremes: list[list[float]] = [[] for _ in pyramid.image.channels]
    for piece in pieces:
        extremes[piece.channel] += piece.metadata["extremes"]
    windows = [(min(values, default=0), max(values, default=1)) for values in extremes]
    return store(
        site.root / path if path else site.root, pyramid.documents(captures, windows, record_of(pieces)).items()
    )


def image_output(field: Field, path: str) -> Output:
    """One image in the folder of this name, or with an empty one at the root."""
    block = field.stacks.block
    pyramid = Pyramid(field.image, (block.get("capture", 1), block.get("z", 1)))
    paths = [path] if path else [DOCUMENT, *(str(level) for level, _ in enumerate(pyramid.levels()))]
    steps = [Step(field, [piece], partial(_write_shards, pyramid, path)) for piece in field.pieces()]
    return Output(field, paths, [Bundle(steps, partial(_write_documents, pyramid, path))])


def _document_of(entry: Entry) -> str:
    return DOCUMENT if DOCUMENT in entry.paths else f"{entry.paths[0]}/{DOCUMENT}"


class OmeZarr(Folder):
    """One field of view is an image at the root. Several are a collection, which stays one when they become fewer."""

    kind = ("ome.zarr", None)

    def job_for(self, former: Ledger | None) -> str:
        job = super().job_for(former)
        self.is_collection = len(self.fields) > 1 or bool(former and former.indexes and not self.overwrite)
        return f"{job} {'collection' if self.is_collection else 'image'}"

    def outputs_of(self, fields: Sequence[Field]) -> list[Output]:
        if not self.is_collection:
            return [image_output(fields[0], "")]
        names = [flat_name(field.labels) for field in fields]
        marks = marks_apart(names, [field.subject for field in fields], reserved=[DOCUMENT, SERIES_GROUP, UNFINISHED])
        return [image_output(field, name + mark) for field, name, mark in zip(fields, names, marks, strict=True)]

    def is_readable(self, entry: Entry) -> bool:
        return _document_of(entry) in self.listing.files or (not entry.unfinished and super().is_readable(entry))

    def index_paths(self) -> list[str]:
        return [DOCUMENT, SERIES_GROUP] if self.is_collection else []

    def index_documents(self, entries: Sequence[Entry], listing: Listing) -> dict[str, bytes]:
        images = [entry.paths[0] for entry in entries if _document_of(entry) in listing.files]
        return collection_documents(images) if self.is_collection else {}

"""The sink for OME-Zarr: one image for each field of view, whose shards the tasks write themselves."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fmdscale.errors import InputError, StoreError
from fmdscale.grids import Array
from fmdscale.io.sources.file import READING_THREADS
from fmdscale.io.sources.listing import UNFINISHED
from fmdscale.io.writers.ome_xml import Described
from fmdscale.io.writers.ome_zarr import Pyramid, Version
from fmdscale.io.writers.ome_zarr_groups import SERIES_GROUP, collection_documents, plate_documents
from fmdscale.kernels.threads import parallel_map
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.folder import Folder
from fmdscale.saving.files.ledger import Entry, Ledger, Listing
from fmdscale.saving.files.names import flat_name, marks_apart
from fmdscale.saving.files.pieces import Piece, count_captures, record_of
from fmdscale.saving.files.plan import Bundle, Output, Site, Step, Written, store
from fmdscale.saving.refusals import needs_overwrite

_WELL = re.compile("([A-Z]{1,2})([0-9]{1,3})")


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


def image_output(field: Field, path: str, version: Version) -> Output:
    """The steps that write one field of view as the image at ``path``. An empty path is the root of the store."""
    block = field.stacks.block
    pyramid = Pyramid(field.image, (block.get("capture", 1), block.get("z", 1)), version)
    paths = [path] if path else [*version.documents, *(str(level) for level, _ in enumerate(pyramid.levels()))]
    steps = [Step(field, [piece], partial(_write_shards, pyramid, path)) for piece in field.pieces()]
    return Output(field, paths, [Bundle(steps, partial(_write_documents, pyramid, path))])


def _well_of(field: Field) -> str | None:
    """Its well as a path, such as ``B/03``, or None if it is not on a plate."""
    return "/".join(found.groups()) if (found := _WELL.fullmatch(field.facts["well"])) else None


def _is_one_plate(fields: Sequence[Field]) -> bool:
    """Whether each lies in a well, and wells and sites tell them apart. Readers take a plate's images to be alike."""
    kinds = {(field.labels.get("modality"), field.stacks.group, *field.labels) for field in fields}
    places = {(_well_of(field), field.labels.get("fov")) for field in fields}
    columns = {well.partition("/")[2] for well, _ in places if well}
    is_unique = len(places) == len(fields) and len(set(map(int, columns))) == len(columns)
    return len(kinds) == 1 and is_unique and all(well and str(fov).isdecimal() for well, fov in places)


def _as_wells(fields: Sequence[Field]) -> list[str]:
    """Paths on a plate for fields of view that lie in no wells: a row for each sample, and a column for each FOV."""
    if len({field.stacks.group for field in fields}) > 1:
        raise InputError("The images of a plate must have one frame format. Choose one with --group.")
    samples, columns = [], []
    for field in fields:
        is_numbered = str(field.labels.get("fov")).isdecimal()
        samples.append(tuple(str(label) for dim, label in field.labels.items() if not (dim == "fov" and is_numbered)))
        columns.append(field.labels["fov"] if is_numbered else 1)
    names = {sample: re.sub("[^A-Za-z0-9]", "", "".join(sample))[:100] or "A" for sample in samples}  # as OME asks
    marks = dict(zip(names, marks_apart([*names.values()], [*map(repr, names)]), strict=True))
    return [f"{names[one]}{marks[one].lstrip('-')}/{column}/0" for one, column in zip(samples, columns, strict=True)]


def _is_whole(entry: Entry, listing: Listing) -> bool:
    """Whether an image has the document that is written last, in either version."""
    names = ("zarr.json", ".zgroup")
    return any((name if name in entry.paths else f"{entry.paths[0]}/{name}") in listing.files for name in names)


class OmeZarr(Folder):
    """Writes one field of view as an image, the wells of one plate as a plate, and any others as a collection.

    A plate or a collection stays one when its images become fewer. If the user asks for a plate, fields of view that
    lie in no wells get one each, in the layout "plate-of-samples".
    """

    def __init__(self, format: str | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.version = Version("0.4" if "0.4" in (format or "") else "0.5")
        self.wants_plate = "plate" in (format or "")
        self.kind = ("ome.zarr", None if self.version.is_sharded else self.version.number)

    def job_for(self, former: Ledger | None) -> str:
        stored = former.job.rpartition(" ")[2] if former and not self.overwrite else "image"
        if self.wants_plate:
            self.layout = "plate" if _is_one_plate(self.fields) else "plate-of-samples"
        elif len(self.fields) <= 1 and stored == "image":
            self.layout = "image"
        else:
            self.layout = "plate" if stored != "collection" and _is_one_plate(self.fields) else "collection"
        return f"{super().job_for(former)} {self.layout}"

    def other_job_error(self, former: Ledger) -> StoreError:
        job, _, stored = former.job.rpartition(" ")
        if not self.job.startswith(f"{job} "):
            return super().other_job_error(former)
        return needs_overwrite(f"{self.target} is laid out as one {stored}, and cannot grow into a {self.layout}.")

    def _paths(self, fields: Sequence[Field]) -> list[str]:
        if self.layout == "plate-of-samples":
            return _as_wells(fields)
        if self.layout != "collection":
            return [f"{_well_of(field)}/{field.labels['fov']}" if self.layout == "plate" else "" for field in fields]
        names = [re.sub(r"\s", "_", flat_name(field.labels)) for field in fields]  # an ID in OME-XML has no spaces
        reserved = [*self.version.documents, SERIES_GROUP, UNFINISHED]
        marks = marks_apart(names, [field.subject for field in fields], reserved)
        return [name + mark for name, mark in zip(names, marks, strict=True)]

    def outputs_of(self, fields: Sequence[Field]) -> list[Output]:
        self.paths = self._paths(fields)
        return [image_output(field, path, self.version) for field, path in zip(fields, self.paths, strict=True)]

    def is_readable(self, entry: Entry) -> bool:
        return _is_whole(entry, self.listing) or (not entry.unfinished and super().is_readable(entry))

    def index_paths(self) -> list[str]:
        if self.layout in ("plate", "plate-of-samples"):
            wells = {path.rpartition("/")[0] + "/" for path in self.paths}
            groups = ["", *sorted({*wells, *(well.partition("/")[0] + "/" for well in wells)})]
            return [group + name for group in groups for name in self.version.documents]
        return [*self.version.documents, SERIES_GROUP] if self.layout == "collection" else []

    def _described(self, path: str) -> Described | None:
        try:
            return self.version.described(path, (self.target / f"{path}/{self.version.documents[0]}").read())
        except (KeyError, TypeError, ValueError):  # written by version 0.1.0, or edited since
            return None

    def index_documents(self, entries: Sequence[Entry], listing: Listing) -> dict[str, bytes]:
        if self.layout == "image":
            return {}
        paths = [entry.paths[0] for entry in entries if _is_whole(entry, listing)]
        images = [image for image in parallel_map(self._described, paths, READING_THREADS) if image]
        if self.layout == "collection":
            return collection_documents(self.version, paths, images)
        name = self.target.name[: -len(".ome.zarr")]
        return plate_documents(self.version, name, paths, images, has_wells=self.layout == "plate")

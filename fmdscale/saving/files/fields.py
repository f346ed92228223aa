"""A result as fields of view, each of which becomes one image with all its channels, planes and captures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.grids import Array, rows_of
from fmdscale.io.writers.image_info import ImageInfo, without_blanks
from fmdscale.lineage import digest, hex_digest
from fmdscale.saving.blocks import Block, Stacks, encode_table
from fmdscale.saving.files.pieces import Piece
from fmdscale.saving.files.recorded import Recorded
from fmdscale.saving.guards import job_of
from fmdscale.schema import FOV_DIMS, FOV_FACTS, FRAME_DIMS, SERIES_DIMS, describe_stack

_AXES = {"T": "capture", "C": "channel", "Z": "z"}
_NOISE_MODEL = ("a", "b", "offset", "spectrum", "estimator", "pieces")


def _measure(value: Any) -> float | None:
    return float(value) if value is not None and 0 < value < np.inf else None


@dataclass(frozen=True, eq=False)
class Field:
    """One field of view of one image variable: its stacks, one for each channel, and what describes them."""

    stacks: Stacks
    rows: list[int]  # one for each channel that it has
    image: ImageInfo
    labels: dict[str, Any]
    facts: dict[str, Any]  # its source's path, files and scale
    noise: Mapping[str, xr.Variable]  # the parts of its dataset's noise model that are not lazy
    file_numbers: list[Array]  # if known, for each channel: the line of ``files`` that held each (plane, capture)

    @property
    def captures(self) -> list[int]:
        return [int(self.stacks.captures[row]) for row in self.rows]

    @property
    def failed(self) -> bool:
        return bool(self.stacks.failed[self.rows].any())

    @property
    def subject(self) -> str:
        """A name that stays the same from run to run: its labels, with the source's path for the FOV number."""
        own = without_blanks({"fov": self.facts.get("source"), "channel": "+".join(self.image.channels)})
        return describe_stack({"group": self.stacks.group} | self.labels | own)

    @property
    def scale(self) -> tuple[float | None, ...]:
        return self.image.pixel_width, self.image.pixel_height, self.image.z_step, self.image.frame_interval

    @property
    def id(self) -> int:
        """A hash of all that its pixels and their scale depend on."""
        image, record = self.image, self.image.record
        return digest(
            [record["job"], record["stacks"], image.channels, image.dtype.name, self.scale, self.stacks.block]
        )

    def channel(self, number: int) -> "Field":
        span, image = slice(number, number + 1), self.image
        record = image.record | {"stacks": image.record["stacks"][span]}
        only = replace(image, channels=image.channels[span], details=image.details[span], record=record)
        return replace(self, rows=self.rows[span], image=only, file_numbers=self.file_numbers[span])

    def numbered(self, fov: int) -> "Field":
        labels = self.labels | {"fov": fov}
        image = replace(self.image, name=describe_stack(labels), record=self.image.record | {"labels": labels})
        return replace(self, labels=labels, image=image)

    def pieces(self) -> list[Piece]:
        """The pieces of all its channels, in the order of their captures."""
        blocks = [(channel, block) for channel, row in enumerate(self.rows) for block in self.stacks.blocks(row)]
        blocks.sort(key=lambda pair: pair[1].captures.start)
        return [Piece(self.image, channel, block.planes, block.captures) for channel, block in blocks]

    def block(self, piece: Piece) -> Block:
        return Block(self.stacks, self.rows[piece.channel], piece.planes, piece.captures)

    def known_tables(self, piece: Piece) -> dict[str, Any]:
        """The piece's part of a noise model that was given, and so is computed by no task."""
        spans = (slice(span.start, span.stop) for span in (piece.planes, piece.captures))
        region: dict[str, Any] = dict(zip(SERIES_DIMS, spans, strict=True))
        region |= zip(self.stacks.dims, self.stacks.cells[self.rows[piece.channel]].tolist(), strict=True)
        parts = {name: table.isel(region, missing_dims="ignore") for name, table in self.noise.items()}
        return {name: encode_table(part.dims, part.values) for name, part in parts.items()}


def _image_info(
    stacks: Stacks, job: str, rows: list[int], labels: Any, facts: Any, channels: list[Any], recorded: Recorded
) -> ImageInfo:
    images, width = stacks.labelled, _measure(facts.get("pixel_size"))
    # Attrs survive arithmetic, so an archive's recipe holds only while the lineage is tracked.
    earlier = images.attrs.get("recipe", []) if stacks.lineage.is_tracked else []
    record = {
        "job": job,
        "stacks": [f"{stack:016x}" for stack in stacks.ids[rows].tolist()],
        "labels": labels,
        "source": facts.get("source"),
        "recipe": [*earlier, *stacks.lineage.steps],
    }
    return ImageInfo(
        name=describe_stack(labels) if labels else stacks.name,
        axes="".join(axis for axis, dim in _AXES.items() if dim in images.dims),
        channels=tuple(map(str, channels)),
        planes=stacks.sizes.get("z", 1) if "z" in images.dims else 1,
        frame=(stacks.sizes["y"], stacks.sizes["x"]),
        dtype=stacks.dtype,
        pixel_width=width,
        pixel_height=width and width * (_measure(facts.get("pixel_aspect")) or 1),
        z_step=_measure(facts.get("z_step")),
        frame_interval=_measure(facts.get("frame_interval")),
        record=record,
        setup=recorded.setup(rows[0]),
        details=tuple(map(recorded.channel, rows, map(str, channels))),
    )


def fields_of(stacks: Stacks, dataset: xr.Dataset) -> Iterator[Field]:
    """The fields of view that may hold frames."""
    images, grid = stacks.labelled, [dim for dim in stacks.dims if dim != "channel"]
    # Plain copies share one job id in a store, which checks each stack. Files need the origin too.
    job = hex_digest([job_of([dataset]), stacks.lineage.origin, stacks.name])
    labels = {dim: images[dim].values.tolist() for dim in stacks.dims}
    picked = {dim: images[dim].item() for dim in (*FOV_DIMS, "level") if dim in images.coords and not images[dim].ndim}
    only_channel = images["channel"].item() if "channel" in images.coords and not images["channel"].ndim else ""
    facts = {
        name: rows_of(images[name].variable, stacks.dims, stacks.cells).tolist()
        for name in FOV_FACTS
        if name in images.coords and set(images[name].dims) <= set(grid)
    }
    noise = {
        name: table
        for name in _NOISE_MODEL
        if (table := dataset.variables.get(name)) is not None and table.chunks is None
        if set(table.dims).isdisjoint(FRAME_DIMS)
    }
    recorded = Recorded(stacks)
    members = defaultdict[tuple[int, ...], dict[int, Any]](dict)
    for row, cell in enumerate(stacks.cells.tolist()):
        at = dict(zip(stacks.dims, cell, strict=True))
        channel = labels["channel"][at.pop("channel")] if "channel" in at else only_channel
        members[tuple(at.values())][row] = channel
    for position, channels in members.items():
        own = picked | {dim: labels[dim][at] for dim, at in zip(grid, position, strict=True)}
        rows = list(channels)
        fact = {name: values[rows[0]] for name, values in facts.items()}
        fact["well"] = recorded.text("well", rows[0])
        image = _image_info(stacks, job, rows, own, fact, [*channels.values()], recorded)
        yield Field(stacks, rows, image, own, fact, noise, recorded.file_numbers(rows))

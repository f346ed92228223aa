"""A result as fields of view, each made of blocks, with the small variables that travel along."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.datasets import captures_of
from fmdscale.io.lazy import fill_value
from fmdscale.io.writers.header import Header, Record, without_blanks
from fmdscale.kernels.types import Array
from fmdscale.lineage import digest, hex_digest, lineage_of
from fmdscale.saving.files.pieces import Note, Part, Piece, make_part
from fmdscale.saving.targets import job_of
from fmdscale.schema import FOV_DIMS, FRAME_DIMS, block_shape, describe_stack, is_image, stack_dims, stored_order

_AXES = {"T": "capture", "C": "channel", "Z": "z"}
_NOISE_MODEL = ("a", "b", "offset", "spectrum", "estimator", "pieces")
_FACTS = ("pixel_size", "pixel_aspect", "z_step", "frame_interval", "source", "files", "captures")

Place = dict[str, int]  # a position along each of some dimensions


def _in_full(array: xr.DataArray, sizes: Mapping[str, int]) -> Array:
    return np.asarray(array.variable.set_dims(sizes).values)


def _measure(value: Any) -> float | None:
    return float(value) if value is not None and 0 < value < np.inf else None


def _strict(record: Record) -> Record:
    """As strict JSON holds it."""
    return dict(json.loads(json.dumps(record, default=str), parse_constant=lambda _: None))


def _gather(
    piece: Piece,
    outer: tuple[str, ...],
    lazy: dict[str, Any],
    known: dict[str, xr.Variable],
    block: Array,
    *tables: Array,
) -> Part:
    computed = {
        name: xr.Variable(dims, table).isel(dict.fromkeys(outer, 0), missing_dims="ignore")
        for (name, dims), table in zip(lazy.items(), tables, strict=True)
    }
    return make_part(piece, block, known | computed)


class Variable:
    """One image variable of one group."""

    def __init__(self, dataset: xr.Dataset, name: str, group: str, dtype: np.dtype[Any] | None) -> None:
        self.dataset, self.images, self.group = dataset, dataset[name], group
        self.dtype = np.dtype(self.images.dtype.name) if dtype is None else dtype
        self.lineage, self.block = lineage_of(self.images), block_shape(self.images.sizes)
        self.stack_dims, self.order = stack_dims(self.images.dims), stored_order(self.images.dims)
        self.blocks = self.images.variable.transpose(*self.order).chunk(self.block).data
        # Plain copies share one job id in a store, which checks each stack. Files need the origin too.
        self.job = hex_digest([job_of([dataset]), self.lineage.origin, name])
        self.small = dataset.drop_vars([key for key, variable in dataset.variables.items() if is_image(variable.dims)])
        fitting = {
            str(key): table
            for key, table in self.small.variables.items()
            if table.dtype.kind in "biufOU" and set(table.dims).isdisjoint(FRAME_DIMS)
        }
        self.known = {key: table for key, table in fitting.items() if table.chunks is None and key in _NOISE_MODEL}
        self.lazy = {
            key: table.chunk({dim: self.block.get(str(dim), -1) for dim in table.dims})
            for key, table in fitting.items()
            if table.chunks is not None and key not in _FACTS
        }
        self.filled = {
            key: xr.Variable(table.dims, np.full(table.shape, fill_value(table.dtype), table.dtype), table.attrs)
            for key, table in self.lazy.items()
        }

    @property
    def arrays(self) -> list[Any]:
        return [self.blocks, *(table.data for table in self.lazy.values())]

    def tables(self) -> xr.Dataset:
        """The group's small variables, with what the tasks have brought back."""
        coords = {key: table for key, table in self.filled.items() if key in self.small.coords}
        rest = {key: table for key, table in self.filled.items() if key not in coords}
        return self.small.assign_coords(coords).assign(rest).compute()

    def _header(self, labels: dict[str, Any], facts: dict[str, Any], channels: list[Any], ids: list[int]) -> Header:
        images, width = self.images, _measure(facts.get("pixel_size"))
        # Attrs survive arithmetic, so an archive's recipe holds only while the lineage is ours.
        earlier = images.attrs.get("recipe", []) if self.lineage.captures is not None else []
        record = {
            "job": self.job,
            "stacks": [f"{stack:016x}" for stack in ids],
            "labels": labels,
            "source": facts.get("source"),
            "recipe": [*earlier, *self.lineage.steps],
        }
        return Header(
            name=describe_stack(labels) if labels else str(images.name),
            axes="".join(axis for axis, dim in _AXES.items() if dim in images.dims),
            channels=tuple(map(str, channels)),
            planes=images.sizes.get("z", 1),
            frame=(images.sizes["y"], images.sizes["x"]),
            dtype=self.dtype,
            pixel_width=width,
            pixel_height=width and width * (_measure(facts.get("pixel_aspect")) or 1),
            z_step=_measure(facts.get("z_step")),
            frame_interval=_measure(facts.get("frame_interval")),
            record=_strict(record),
        )

    def fields(self) -> Iterator["Field"]:
        """Those that may hold frames."""
        images = self.images
        grid = {dim: images.sizes[dim] for dim in self.stack_dims if dim != "channel"}
        stacks = grid | {"channel": images.sizes.get("channel", 1)}
        counts, ids = _in_full(captures_of(images), stacks), _in_full(xr.DataArray(self.lineage.ids), stacks)
        labels = {dim: images[dim].values.tolist() for dim in grid}
        has_channel = "channel" in {*images.coords, *images.dims}
        names = np.atleast_1d(images["channel"].values).tolist() if has_channel else [""]
        facts = {
            name: _in_full(images[name], grid)
            for name in _FACTS
            if name in images.coords and set(images[name].dims) <= set(grid)
        }
        picked = {
            dim: images[dim].item() for dim in (*FOV_DIMS, "level") if dim in images.coords and images[dim].ndim == 0
        }
        for at in map(tuple, np.argwhere(counts.any(axis=-1)).tolist()):
            channels = np.flatnonzero(counts[at]).tolist()
            place = dict(zip(grid, at, strict=True))
            own = picked | {dim: labels[dim][position] for dim, position in place.items()}
            fact = {name: values[at] for name, values in facts.items()}
            header = self._header(own, fact, [names[channel] for channel in channels], ids[at][channels].tolist())
            yield Field(self, header, place, own, fact, dict(zip(channels, counts[at][channels].tolist(), strict=True)))


@dataclass(frozen=True, eq=False)
class Field:
    """What becomes one image: every channel, plane and capture of one field of view."""

    variable: Variable
    header: Header
    place: Place
    labels: dict[str, Any]
    facts: dict[str, Any]
    captures: dict[int, int]  # by the position of each channel that it has

    @property
    def subject(self) -> str:
        """What it is a picture of. FOVs are numbered anew when files are added, so its source counts instead."""
        own = without_blanks({"fov": self.facts.get("source"), "channel": "+".join(self.header.channels)})
        return describe_stack({"group": self.variable.group} | self.labels | own)

    def channel(self, number: int) -> "Field":
        span, header = slice(number, number + 1), self.header
        record = header.record | {"stacks": header.record["stacks"][span]}
        header = replace(header, channels=header.channels[span], record=record)
        return replace(self, header=header, captures=dict(list(self.captures.items())[span]))

    @property
    def stamp(self) -> int:
        """Changes with anything that its pixels or their scale depend on."""
        header, block = self.header, self.variable.block
        scale = header.pixel_width, header.pixel_height, header.z_step, header.frame_interval
        return digest([self.variable.job, header.record["stacks"], header.channels, header.dtype.name, scale, block])

    def pieces(self) -> list[Piece]:
        variable, planes = self.variable, range(self.header.planes)
        depth, length = variable.block.get("z", 1), variable.block.get("capture", 1)
        padded = variable.lineage.captures is None and variable.images.dtype.kind == "f"
        return [
            Piece(self.header, channel, planes[z : z + depth], range(count)[start : start + length], padded)
            for start in range(0, max(self.captures.values()), length)
            for channel, count in enumerate(self.captures.values())
            for z in planes[::depth]
            if start < count
        ]

    def _stack(self, piece: Piece) -> Place:
        has_channels = "channel" in self.variable.stack_dims
        return self.place | ({"channel": list(self.captures)[piece.channel]} if has_channels else {})

    def name_of(self, pieces: Sequence[Piece]) -> str:
        """With a channel if they are all of one."""
        first, *others = {self.header.channels[piece.channel] for piece in pieces}
        return describe_stack(self.labels | ({"channel": first} if "C" in self.header.axes and not others else {}))

    def _region(self, piece: Piece) -> dict[str, Any]:
        spans = {"z": piece.planes, "capture": piece.captures}
        inside = {dim: slice(span.start, span.stop) for dim, span in spans.items() if dim in self.variable.block}
        return self._stack(piece) | inside

    def gathering(self, piece: Piece) -> tuple[Callable[..., Part], list[Any]]:
        """A function that makes the piece's part, and the dask keys of its arguments."""
        variable, region = self.variable, self._region(piece)
        index = {dim: at.start // variable.block[dim] if isinstance(at, slice) else at for dim, at in region.items()}
        dims = [variable.order, *(table.dims for table in variable.lazy.values())]
        keys = [
            (array.name, *(index.get(str(dim), 0) for dim in along))
            for array, along in zip(variable.arrays, dims, strict=True)
        ]
        known = {name: table.isel(region, missing_dims="ignore") for name, table in variable.known.items()}
        lazy = {name: table.dims for name, table in variable.lazy.items()}
        return partial(_gather, piece, variable.stack_dims, lazy, known), keys

    def take_in(self, piece: Piece, note: Note) -> None:
        """Enter a finished piece's small results into the group's tables."""
        region = self._region(piece)
        for name, table in self.variable.filled.items():
            if name in note.tables:
                at = (region.get(str(dim), slice(None)) for dim in table.dims)
                table.values[*at, ...] = note.tables[name].values

"""One block of one image, as a format's writer sees it."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fmdscale import __version__
from fmdscale.errors import InputError
from fmdscale.grids import Array, plain_value
from fmdscale.io.writers.image_info import ImageInfo, Record
from fmdscale.saving.blocks import Computed, Metadata, checksum


def _cut(tables: Mapping[str, Any], **spans: slice) -> dict[str, Any]:
    cut = dict(tables)
    for name, table in tables.items():
        if spans.keys() & table["dims"]:
            index = tuple(spans.get(dim, slice(None)) for dim in table["dims"])
            cut[name] = table | {"values": np.asarray(table["values"])[index]}
    return cut


@dataclass(frozen=True)
class Piece:
    """Where a block lies in its image. Once it is computed, it also has its metadata and a way to read its frames."""

    image: ImageInfo
    channel: int
    planes: range
    captures: range
    metadata: Metadata = field(default_factory=dict)
    read: Callable[[slice], Array] | None = None  # from a slice of its captures to (capture, plane, y, x)

    @property
    def pixels(self) -> int:
        return len(self.captures) * len(self.planes) * math.prod(self.image.frame)

    @property
    def starts(self) -> tuple[int, int]:
        return self.planes.start, self.captures.start

    @property
    def held(self) -> range:
        """The captures that it really has, without the NaN frames that pad a short stack."""
        return self.captures[: self.metadata["captures"]]

    def computed(self, block: Computed, known_tables: Mapping[str, Any]) -> "Piece":
        """A copy that holds the computed block. The block's metadata gains its checksum and noise model, in place."""
        frames, metadata = block
        metadata["checksum"] = checksum(frames, self.starts)
        metadata["clipped"] = metadata["clipped"] or [0] * metadata["captures"]
        metadata["tables"] = _cut({**known_tables, **metadata["tables"]}, capture=slice(len(self.captures)))
        return replace(self, metadata=metadata, read=frames.swapaxes(0, 1).__getitem__)

    def frames(self) -> Array:
        assert self.read is not None
        return self.read(slice(0, len(self.held)))

    def at(self, capture: int, image: ImageInfo, plane: int | None = None) -> "Piece":
        """One of its captures, or one plane of that, as a piece of an image that has no other."""
        start, read, whole = capture - self.captures.start, self.read, self.metadata
        assert read is not None
        span, depth, planes = slice(start, start + 1), slice(None), self.planes
        if plane is not None:
            depth, planes = slice(plane - planes.start, plane - planes.start + 1), range(1)
        tables = _cut(whole["tables"], capture=span, z=depth)
        # Clipped pixels are counted by capture, so the file of its first plane records them all.
        clipped = whole["clipped"][span] if depth.start in (None, 0) else [0]
        metadata = {"captures": 1, "clipped": clipped, "tables": tables}
        return Piece(image, self.channel, planes, range(1), metadata, lambda _: read(span)[:, depth])


def count_captures(pieces: Sequence[Piece]) -> int:
    """The number of captures of the image that these pieces make up. Raises if an integer image lacks frames."""
    image = pieces[0].image
    captures = max((piece.held.stop for piece in pieces if piece.held), default=0)
    frames = sum(len(piece.held) * len(piece.planes) for piece in pieces)
    if frames < captures * image.planes * len(image.channels) and image.dtype.kind != "f":
        raise InputError(
            f"Some of its frames are missing, which {image.dtype} cannot mark as NaN. "
            "Write floats, or one channel at a time."
        )
    return captures


def by_image(pieces: Iterable[Piece]) -> dict[ImageInfo, list[Piece]]:
    """Group pieces by the image that they belong to."""
    images: dict[ImageInfo, list[Piece]] = {}
    for piece in pieces:
        images.setdefault(piece.image, []).append(piece)
    return images


def record_of(pieces: Sequence[Piece]) -> Record:
    """The JSON record for a file: how its images were made, and each block's noise model and checks."""
    images = {image: i for i, image in enumerate(by_image(pieces))}
    blocks = [
        {"image": images[p.image], "channel": p.channel, "plane": p.planes.start, "capture": p.captures.start}
        | p.metadata
        for p in pieces
    ]
    record = {"version": __version__, "images": [image.record for image in images], "blocks": blocks}
    return dict(json.loads(json.dumps(record, default=plain_value), parse_constant=lambda _: None))

"""Cutting a frame into overlapping tiles whose results join without a seam."""

import math
from itertools import pairwise, product
from typing import NamedTuple

Window = tuple[slice, ...]


class Tile(NamedTuple):
    """Where a tile is read, with its overlap (the halo), and which part of its result is kept."""

    read: Window  # in the frame, with the halo
    write: Window  # in the frame
    keep: Window  # the same pixels, in the tile


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def middle(shape: tuple[int, ...], side: int) -> Window:
    """At most ``side`` pixels each way."""
    return tuple(slice(start := max(size - side, 0) // 2, start + side) for size in shape)


def _spans(size: int, count: int, halo: int, multiple: int) -> list[tuple[slice, slice, slice]]:
    edges = [*range(0, size, round_up(math.ceil(size / count), multiple)), size]
    return [
        (
            slice(first := max(start - halo, 0), min(stop + halo, size)),
            slice(start, stop),
            slice(start - first, stop - first),
        )
        for start, stop in pairwise(edges)
    ]


def cut_tiles(shape: tuple[int, ...], reach: int, multiple: int, largest: int, cores: int = 1) -> list[Tile]:
    """Tiles of at most ``largest`` a side plus halo: one for each core, if the halo is worth it."""
    halo = round_up(reach, multiple)
    rows, columns = (math.ceil(size / largest) for size in shape)
    worthwhile = shape[0] // max(2 * halo, 128)
    rows = max(rows, min(math.ceil(cores / columns), worthwhile))
    spans = product(_spans(shape[0], rows, halo, multiple), _spans(shape[1], columns, halo, multiple))
    return [Tile(*zip(*pair, strict=True)) for pair in spans]

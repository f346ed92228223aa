"""The metadata of our weights files, which are safetensors with JSON under the key ``fmdscale``."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError

from fmdscale.errors import InputError
from fmdscale.kernels.types import Array

FORMAT_VERSION = 1


class Spec(NamedTuple):
    """Which network the weights fit, and how to tile and scale its input: it sees ``(z - centre) / scale``."""

    architecture: str
    halo: int
    multiple: int
    centre: float = 0.0
    scale: float = 1.0
    eight_bit: bool = False  # trained on 8-bit counts, so other data must be brought to their range


def is_safetensors(data: bytes) -> bool:
    return data[8:9] == b"{"


def description_of(data: bytes) -> dict[str, Any]:
    """The fields of a safetensors file's `Spec`. Raises ValueError if the file is not one of ours."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    if "fmdscale" not in header.get("__metadata__", {}):
        raise ValueError("fmdscale did not write it, so its network is unknown")
    described: dict[str, Any] = json.loads(header["__metadata__"]["fmdscale"])
    if described.pop("format") > FORMAT_VERSION:
        raise ValueError("it needs a newer fmdscale")
    return described


def check_tensors(tensors: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises ValueError unless the tensors are finite, and have exactly these names and shapes."""
    if {name: value.shape for name, value in tensors.items()} != shapes:
        raise ValueError("its tensors fit none of fmdscale's networks")
    if not all(np.isfinite(value).all() for value in tensors.values()):
        raise ValueError("some of its weights are not finite")


@contextmanager
def reading_weights(name: object) -> Iterator[None]:
    """Turns what goes wrong in decoding a weights file into an error that names it."""
    try:
        yield
    except (ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"{name} cannot be used as weights: {error}.") from None

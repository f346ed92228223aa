"""What a writer is told of an image, beside its pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Record = dict[str, Any]  # how a file was made, as strict JSON

RECORD_KEY = "fmdscale"


@dataclass(frozen=True, eq=False)
class ImageInfo:
    """One field of view. Its number of captures is known only when they are computed."""

    name: str
    axes: str  # those of TCZ that the data has
    channels: tuple[str, ...]  # one empty name where the data gives none
    planes: int
    frame: tuple[int, int]
    dtype: np.dtype[Any]
    pixel_width: float | None  # micrometres
    pixel_height: float | None
    z_step: float | None
    frame_interval: float | None  # seconds
    record: Record


def without_blanks(entries: dict[str, Any]) -> dict[str, Any]:
    """What is unknown is left out of a file, and never given a default."""
    return {key: value for key, value in entries.items() if value is not None and value != ""}

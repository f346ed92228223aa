"""What a reader finds in a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmdscale.errors import FmdscaleError, InputError
from fmdscale.io.location import Location, redact
from fmdscale.kernels.types import Array


@dataclass(frozen=True)
class Series:
    """The frames of one field of view, as far as one file holds them. It is picklable.

    ``read(channel, planes, captures)`` takes a position and two slices, and gives
    ``(plane, capture, y, x)``. It reads no more of the file than that.
    """

    read: Callable[[int, slice, slice], Array]
    frame: tuple[int, int]
    dtype: np.dtype[Any]
    channels: tuple[str, ...] = ()  # none for a single channel
    planes: int = 1
    captures: int = 1
    pixel_size: float = np.nan  # along x, in micrometres
    pixel_aspect: float = 1.0  # height over width
    z_step: float = np.nan  # micrometres
    frame_interval: float = np.nan  # seconds


@contextmanager
def reading(file: Location) -> Iterator[None]:
    """Decoders raise all sorts of errors on a damaged file. Name the file, whichever it is."""
    try:
        yield
    except FmdscaleError:
        raise
    except Exception as error:
        cause = redact(getattr(error, "strerror", None) or error) or type(error).__name__
        raise InputError(f"{file} cannot be read: {cause}. Restore it, or move it out of the folder.") from None

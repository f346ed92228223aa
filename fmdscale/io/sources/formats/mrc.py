"""DeltaVision and MRC: a header of 1,024 bytes, an extended header, and uncompressed frames one after the other."""

import math
import struct
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.acquisition import Acquisition, along, stage_at
from fmdscale.io.sources.arranging import arranged, in_written_order
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, nanometres, seconds
from fmdscale.io.sources.image import Contents, Image, Scale, deferred
from fmdscale.kernels.types import Array

_HEADER_BYTES = 1024
_DELTAVISION_ID = -16224
_IMOD_STAMP = 1146047817
_DELTAVISION_TYPES = {0: "u1", 1: "i2", 2: "f4", 5: "i2", 6: "u2", 7: "i4"}
_MRC_TYPES = {0: "i1", 1: "i2", 2: "f4", 6: "u2", 12: "f2"}
_DELTAVISION_ORDERS = {0: "CTZ", 1: "TZC", 2: "TCZ"}
_IMAGE_STACK, _VOLUME_STACK = 0, 401  # MRC's space groups
_RECORDED_FLOATS = 12  # in DeltaVision's extended header, for each frame


class _Header:
    """The first 1,024 bytes of a file, read in its own byte order."""

    def __init__(self, data: bytes) -> None:
        if len(data) < _HEADER_BYTES:
            raise ValueError("it is truncated")
        # The stamp of the byte order is often missing. Read the wrong way round, small sizes come out huge.
        self.order = min("<>", key=lambda order: math.prod(struct.unpack_from(f"{order}3I", data)))
        self.data = data

    def values(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack_from(self.order + layout, self.data, offset)

    def value(self, layout: str, offset: int) -> Any:
        return self.values(layout, offset)[0]


def _read_frames(file: SourceFile, start: int, frame: tuple[int, int], dtype: np.dtype[Any], indices: Array) -> Array:
    size = math.prod(frame) * dtype.itemsize
    with file.open() as handle:
        frames = []
        for number in indices[:, 0].tolist():
            handle.seek(start + number * size)
            frames.append(np.frombuffer(handle.read(size), dtype).reshape(frame))
        return np.stack(frames)


def _pixel_type(file: SourceFile, header: _Header, is_deltavision: bool) -> np.dtype[Any]:
    mode, types = header.value("i", 12), _DELTAVISION_TYPES if is_deltavision else _MRC_TYPES
    if mode in (3, 4):
        raise InputError(f"{file} holds complex pixels, which are not intensities. Save them as real numbers.")
    if mode not in types:
        raise ValueError(f"its pixel type, {mode}, is unknown")
    stamp, flags = header.values("2i", 152)
    is_unsigned_by_imod = mode == 0 and stamp == _IMOD_STAMP and not flags & 1
    return np.dtype(header.order + ("u1" if is_unsigned_by_imod else types[mode]))


def _recorded(header: _Header, extended: bytes, count: int) -> Acquisition:
    integers, floats = header.values("2h", 128)
    if floats < _RECORDED_FLOATS or integers < 0 or len(extended) < 4 * count * (integers + floats):
        return Acquisition()
    table = np.frombuffer(extended, f"{header.order}f4", count * (integers + floats)).reshape(count, -1)
    _, time, x, y, z, _, _, _, exposure, _, excitation, emission = table[:, integers:][:, :_RECORDED_FLOATS].T
    return Acquisition(
        time=along(0, time),
        **stage_at(along(0, values) for values in (x, y, z)),
        exposure=along(0, map(seconds, exposure)),
        excitation=along(0, map(nanometres, excitation)),
        emission=along(0, map(nanometres, emission)),
    )


def _frames_held(header: _Header, pixel_bytes: int, frame_bytes: int, is_deltavision: bool) -> int:
    """How many frames the file has. If it ends exactly where a frame does, that overrides a stale count."""
    (held, left_over), claimed = divmod(pixel_bytes, frame_bytes), header.value("i", 8)
    has_pyramid = is_deltavision and header.value("h", 132) > 1  # whose levels follow the frames
    if held < 1 or (held < claimed and (left_over or has_pyramid)):
        raise ValueError("it is truncated")
    return int(claimed if has_pyramid else held)


def read(file: SourceFile) -> Contents:
    with file.open() as handle:
        header = _Header(handle.read(_HEADER_BYTES))
        width, height, count = header.values("3i", 0)
        extended_bytes, is_deltavision = header.value("i", 92), header.value("h", 96) == _DELTAVISION_ID
        dtype, start = _pixel_type(file, header, is_deltavision), _HEADER_BYTES + extended_bytes
        if min(width, height, count) < 1 or extended_bytes < 0:
            raise ValueError("it is not a DeltaVision or MRC file")
        held = _frames_held(header, file.size - start, height * width * dtype.itemsize, is_deltavision)
        acquisition = _recorded(header, handle.read(extended_bytes), held) if is_deltavision else Acquisition()
    samples, lengths = header.values("3i", 28), header.values("3f", 40)
    if is_deltavision:
        captures, order = header.values("2h", 180)
        channels, *waves = header.values("6h", 196)
        sizes = {"T": max(captures, 1), "C": max(channels, 1)}
        sizes["Z"] = max(count // math.prod(sizes.values()), 1)
        axes = _DELTAVISION_ORDERS.get(order, "CTZ")
        shape, scale = [sizes[axis] for axis in axes], Scale(*map(micrometres, lengths))
        names = tuple(f"{wave}nm" if wave > 0 else "" for wave in waves[:channels])
    else:
        group, planes, names = header.value("i", 88), max(samples[2], 1), ()
        axes = "T" if group == _IMAGE_STACK else "TZ" if group >= _VOLUME_STACK else "Z"
        shape = [max(count // planes, 1), planes] if axes == "TZ" else [count]
        scale = Scale(
            *(micrometres(length / max(n, 1), "angstrom") for length, n in zip(lengths, samples, strict=True))
        )
    if math.prod(shape) != count:
        raise ValueError(f"its {count} frames are not {'x'.join(map(str, shape))}, as its header claims")
    indices = in_written_order(held, shape)
    if any(names) and not isinstance(acquisition.emission, np.ndarray):
        emissions = along(0, map(nanometres, [*waves, 0]))[indices[:, axes.index("C")].clip(max=len(waves))]
        acquisition = acquisition._replace(emission=emissions)
    prepare = deferred(_read_frames, file, start, (height, width), dtype)
    frames = Image(prepare, "QYX", (held, height, width), np.dtype(dtype.name), scale, names, acquisition=acquisition)
    return arranged(frames, axes, indices, count)

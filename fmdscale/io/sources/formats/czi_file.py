"""The segments of a CZI file: its directory of subblocks, its XML, its time stamps, and the pixels of a subblock.

Zeiss's library gives only pictures composed of overlapping tiles, and neither time stamps nor stage positions.
"""

import struct
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np

from fmdscale.kernels.types import Array

UNCOMPRESSED, JPEG, LZW, JPEG_XR, ZSTD, ZSTD_WITH_HEADER = 0, 1, 2, 4, 5, 6
# The type of a sample and how many a pixel has, by the number of the pixel type.
PIXEL_TYPES = {0: ("u1", 1), 1: ("u2", 1), 2: ("f4", 1), 3: ("u1", 3), 4: ("u2", 3), 8: ("f4", 3), 9: ("u1", 4)}
PIXEL_TYPES |= {12: ("i4", 1), 13: ("f8", 1)}

_SEGMENT = struct.Struct("<16sqq")  # name, bytes allocated, bytes used
_FILE_HEADER = struct.Struct("<52xqqiq")  # directory, metadata, update pending, attachment directory
_ENTRY = struct.Struct("<2siqii6xi")  # schema, pixel type, offset, file part, compression, dimensions
_DIMENSION = struct.Struct("<4sii4xi")  # name, start, size, stored size
_SUBBLOCK = struct.Struct("<iiq")  # bytes of metadata, of attachments and of pixels
_ATTACHMENT = struct.Struct("<12xq4x16x8s80s")  # offset, content type, name
_FIXED_BYTES = 256  # of a segment's own header, at least


class Subblock(NamedTuple):
    """An entry of a CZI file's directory: one stored tile, with its place along each dimension."""

    offset: int
    pixel_type: int
    compression: int
    starts: dict[str, int]  # by dimension
    sizes: dict[str, int]  # those above 1, in the order of the stored array
    is_reduced: bool  # a level of a pyramid


class CziFile:
    """Reads segments from an open CZI file. One that is cut short or of the wrong kind raises a ValueError."""

    def __init__(self, handle: IO[bytes], size: int) -> None:
        self.handle, self.size = handle, size

    def _take(self, count: int) -> bytes:
        if not 0 <= count <= self.size or len(data := self.handle.read(count)) < count:
            raise ValueError("it is truncated")
        return data

    def _enter(self, offset: int, name: str) -> int:
        """Go to the contents of a segment, and give their length."""
        self.handle.seek(offset)
        found, allocated, used = _SEGMENT.unpack(self._take(_SEGMENT.size))
        if found.rstrip(b"\0") != name.encode():
            raise ValueError("it is not a CZI file" if name == "ZISRAWFILE" else "it is damaged or was never finished")
        return int(used or allocated)

    def _offsets(self) -> tuple[Any, ...]:
        self._enter(0, "ZISRAWFILE")
        return _FILE_HEADER.unpack(self._take(_FILE_HEADER.size))

    def subblocks(self) -> list[Subblock]:
        data, blocks, at = self._take(self._enter(self._offsets()[0], "ZISRAWDIRECTORY")), [], 128
        for _ in range(struct.unpack_from("<i", data)[0]):
            schema, pixel_type, offset, part, compression, count = _ENTRY.unpack_from(data, at)
            if schema != b"DV" or part:
                raise ValueError("its pixels are in further files" if part else "its directory is damaged")
            at += _ENTRY.size + count * _DIMENSION.size
            listed = _DIMENSION.iter_unpack(data[at - count * _DIMENSION.size : at])
            dimensions = {name[:1].decode(): rest for name, *rest in listed}
            order = [*(name for name in reversed(dimensions) if name not in "YX"), "Y", "X"]
            starts = {name: start for name, (start, _, _) in dimensions.items()}
            sizes = {name: dimensions[name][1] for name in order if name in "YX" or dimensions[name][1] > 1}
            is_reduced = any(dimensions[name][2] not in (0, dimensions[name][1]) for name in "YX")
            blocks.append(Subblock(offset, pixel_type, compression, starts, sizes, is_reduced))
        if blocks:
            last = max(block.offset for block in blocks)
            if self._enter(last, "ZISRAWSUBBLOCK") + self.handle.tell() > self.size:
                raise ValueError("it is truncated")
        return blocks

    def xml(self) -> bytes:
        if not (offset := self._offsets()[1]):
            return b"<none/>"
        self._enter(offset, "ZISRAWMETADATA")
        return self._take(struct.unpack_from("<i", self._take(_FIXED_BYTES))[0]).rstrip(b"\0") or b"<none/>"

    def time_stamps(self) -> Array:
        """Seconds, for each time point, from an arbitrary start."""
        if offset := self._offsets()[3]:
            self._enter(offset, "ZISRAWATTDIR")
            (count,) = struct.unpack_from("<i", self._take(_FIXED_BYTES))
            for start, kind, _ in _ATTACHMENT.iter_unpack(self._take(count * _ATTACHMENT.size)):
                if kind.rstrip(b"\0") == b"CZTIMS":
                    self._enter(start, "ZISRAWATTACH")
                    _, stamps = struct.unpack("<ii", self._take(_FIXED_BYTES + 8)[_FIXED_BYTES:])
                    return np.frombuffer(self._take(8 * stamps), "<f8")
        return np.empty(0)

    def _enter_subblock(self, block: Subblock) -> tuple[int, int]:
        """Go to a subblock's XML, and give its length and that of the pixels after it."""
        self._enter(block.offset, "ZISRAWSUBBLOCK")
        header = self._take(_FIXED_BYTES)
        xml_bytes, _, pixel_bytes = _SUBBLOCK.unpack_from(header)
        used = _SUBBLOCK.size + _ENTRY.size + _ENTRY.unpack_from(header, _SUBBLOCK.size)[-1] * _DIMENSION.size
        self._take(max(used - _FIXED_BYTES, 0))
        return xml_bytes, pixel_bytes

    def tags(self, block: Subblock) -> bytes:
        return self._take(self._enter_subblock(block)[0])

    def pixels(self, block: Subblock) -> Array:
        """With the axes of ``block.sizes``, and then red, green and blue, or grey."""
        xml_bytes, pixel_bytes = self._enter_subblock(block)
        self._take(xml_bytes)
        data, (dtype, samples) = self._take(pixel_bytes), PIXEL_TYPES[block.pixel_type]
        shape = (*block.sizes.values(), samples)
        if block.compression == JPEG_XR:
            return np.asarray(imagecodecs.jpegxr_decode(data)).reshape(shape)[..., :3]
        stored = np.ndarray(shape, f"<{dtype}", _decompressed(data, block.compression))
        return stored[..., :3][..., ::-1]


def _decompressed(data: bytes, compression: int) -> Any:
    if compression == UNCOMPRESSED:
        return data
    if compression == LZW:
        return imagecodecs.lzw_decode(data)
    if compression == ZSTD:
        return imagecodecs.zstd_decode(data)
    header = data[: data[0]]
    decoded = imagecodecs.zstd_decode(data[len(header) :])
    if len(header) == 3 and header[2] & 1:  # all low bytes come first, then all high bytes
        low, high = np.frombuffer(decoded, np.uint8).reshape(2, -1)
        return (high.astype("<u2") << 8 | low).data
    return decoded

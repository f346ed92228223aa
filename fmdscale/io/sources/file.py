"""A file of a source, on its own or inside a tar file."""

import io
import posixpath
import tarfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any, NamedTuple

from fmdscale.errors import FmdscaleError, InputError
from fmdscale.io.storage.location import FileInfo, Location, redact

READING_THREADS = 16  # they wait for storage more than they compute

_READ_AHEAD = 2**16  # bytes; a request for these takes about as long as one for a few
_STILL_WRITTEN_WITHIN = 300  # seconds since a file last changed


def unknown_version() -> str:
    """A version that equals no other, for storage that cannot tell if a file changed. No old result is then kept."""
    return f"unknown-{uuid.uuid4().hex}"


class UnreadableFile(InputError):
    """A file is damaged, or not yet whole."""


@contextmanager
def reading(file: object) -> Iterator[None]:
    """Report any error inside as an `UnreadableFile` that names the file. Decoders raise all sorts on damage."""
    try:
        yield
    except FmdscaleError:
        raise
    except Exception as error:
        cause = redact(getattr(error, "strerror", None) or error).strip().partition("\n")[0][:200].rstrip(".")
        raise UnreadableFile(
            f"{file} cannot be read: {cause or type(error).__name__}. Restore it, or move it out of the folder."
        ) from None


class _Range(io.RawIOBase):
    """A range of bytes as a file. fsspec's own files read tens of megabytes ahead, even for a header."""

    def __init__(self, location: Location, start: int, size: int) -> None:
        self.location, self.start, self.size, self.position = location, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def _take(self, count: int) -> bytes:
        first, last = self.position, min(self.position + count, self.size)
        if last <= first:
            return b""
        data = self.location.read(self.start + first, self.start + last)
        if len(data) != last - first:
            raise InputError(f"{self.location} does not give the bytes that are asked for. Download it first.")
        self.position = last
        return data

    def readall(self) -> bytes:
        return self._take(self.size)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._take(len(target))
        target[: len(data)] = data
        return len(data)


class SourceFile(NamedTuple):
    """One file below a source, on a disk, at a URL or inside a tar file, with its size and version when listed."""

    location: Location  # its own, or that of its tar file
    path: str  # from the source folder, as if tar files were unpacked
    size: int
    version: str  # changes when the file does
    tar: "SourceFile | None" = None
    start: int = 0  # in the tar file
    modified: float | None = None  # seconds since 1970

    @classmethod
    def at(cls, location: Location, path: str) -> "SourceFile":
        return cls.listed(location, path, location.stat())

    @classmethod
    def listed(cls, location: Location, path: str, info: FileInfo) -> "SourceFile":
        return cls(location, path, info.size, info.fingerprint or unknown_version(), modified=info.modified)

    @property
    def is_recent(self) -> bool:
        """Whether it changed so lately that an acquisition or a copy may still be writing it."""
        return self.modified is not None and time.time() - self.modified < _STILL_WRITTEN_WITHIN

    def __str__(self) -> str:
        return f"{self.path} in {self.location}" if self.tar else str(self.location)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def local_path(self) -> str | None:
        return self.location.url if self.location.is_local and not self.tar else None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open it for reading bytes. Any error while it is open is reported under its name."""
        with reading(self):
            # The offsets that were noted from its header would now point at other bytes.
            if self.location.size() != (self.tar or self).size:
                raise InputError(f"{self.location} has changed since it was opened. Open the source again.")
            with self.location.open() if self.local_path else self._in_ranges() as handle:
                yield handle

    def _in_ranges(self) -> IO[bytes]:
        ahead = io.DEFAULT_BUFFER_SIZE if self.location.is_local else _READ_AHEAD
        return io.BufferedReader(_Range(self.location, self.start, self.size), ahead)

    def read(self) -> bytes:
        with self.open() as handle:
            return handle.read()

    def beside_if_present(self, name: str) -> "SourceFile | None":
        """The file at this path from its folder, if there is one."""
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), name))
        try:
            return tar_members(self.tar)[path] if self.tar else SourceFile.at(self.location.parent / name, path)
        except (FileNotFoundError, KeyError):
            return None

    def beside(self, name: str) -> "SourceFile":
        """Another file of its multi-file set, or an error that names the missing one."""
        if (file := self.beside_if_present(name)) is None:
            raise UnreadableFile(f"{self} is one of a set of files, and {name} is missing. Put it back.")
        return file


@lru_cache(maxsize=4)
def tar_members(tar: SourceFile) -> dict[str, SourceFile]:
    """The files in a tar file, by the paths that they would have if unpacked into a folder of its name."""
    with tar.open() as handle, tarfile.open(fileobj=handle, mode="r:") as archive:
        entries = archive.getmembers()
        handle.seek(archive.offset)
        # tarfile takes a cut or damaged header for the end of the archive.
        if handle.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is truncated or damaged")
        folder = tar.path[: -len(".tar")]
        members = {}
        for entry in entries:
            data = archive.getmember(entry.linkname) if entry.islnk() else entry
            if data.issym() or data.issparse():
                raise InputError(f"{tar} holds {entry.name} as a link or a sparse file. Unpack it first.")
            if data.isfile():
                inside = posixpath.normpath(f"/{entry.name}").lstrip("/")
                path = f"{folder}/{inside.removeprefix(posixpath.basename(folder) + '/')}"
                version = f"{data.size}:{data.mtime}:{tar.version}"
                members[path] = SourceFile(tar.location, path, data.size, version, tar, data.offset_data)
    return members

"""A path or a URL, and what every kind of storage can do with it.

A location holds no keys to a cloud: each machine finds its own when it opens one.
"""

import errno
import os
import re
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

from fmdscale.errors import AccessDenied, InputError

Result = TypeVar("Result")
Source = str | os.PathLike[str]

_TEMPORARY = re.compile(r"(.*/)?\.[^/]*\.[0-9a-f]{32}\.partial")
_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|(?<=\S)\?\S+=\S*")
_FILE_URL = re.compile(r"^(file|local)://(localhost(?=/))?(/(?=[a-z]:/))?", re.IGNORECASE)


def redact(text: object) -> str:
    """The text without the user, password and query of any URL in it."""
    return _SECRETS.sub("", str(text)) if "://" in str(text) else str(text)


def temporary_name(name: str) -> str:
    """A hidden name that no other process picks, for a file that will be renamed or removed."""
    return f".{name[:50]}.{uuid.uuid4().hex}.partial"


def is_temporary(path: str) -> bool:
    """Whether `temporary_name` made the last part of this path."""
    return bool(_TEMPORARY.fullmatch(path))


def is_zarr_store(thing: Any) -> bool:
    """Whether it is one of zarr's ``Store`` objects. Whoever holds one has imported zarr, so this need not."""
    return isinstance(thing, getattr(sys.modules.get("zarr.abc.store"), "Store", ()))


class FileInfo(NamedTuple):
    """What a listing tells about a file, without reading it."""

    size: int
    fingerprint: str | None  # changes when the file does; None if the storage gives nothing to tell that by
    modified: float | None = None  # seconds since 1970


@dataclass(frozen=True, repr=False)
class Location(ABC):
    """A file or a folder, which need not exist. Make one with `Location.of`.

    The methods raise FileNotFoundError and FileExistsError for the caller to explain, and `StorageError` for any
    other failure. The defaults here describe storage that can only be read.
    """

    url: str  # an absolute path with forward slashes, or a URL

    is_local = False
    can_list = False

    @staticmethod
    def of(source: "Source | Location") -> "Location":
        """The location of a path, a URL or a zarr ``Store``. Each backend is imported when it is first needed."""
        if isinstance(source, Location):
            return source
        if is_zarr_store(source):
            from fmdscale.io.storage.zarr_stores import InZarrStore

            return InZarrStore.of_store(source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Expected a path or a URL, but got a {type(source).__name__}.")
        protocol, is_url, rest = (text := _FILE_URL.sub("", os.fspath(source))).partition("://")
        if not is_url:
            from fmdscale.io.storage.local import LocalPath

            return LocalPath.resolved(text)
        if "::" in protocol or re.search(r"::\w+://", rest):
            raise InputError(f"{redact(text)} is a chain of URLs, which is not supported. Give one path or one URL.")
        if protocol.lower() in ("http", "https"):
            from fmdscale.io.storage.web import WebAddress

            return WebAddress(f"{protocol.lower()}://{rest.rstrip('/')}")
        from fmdscale.io.storage.cloud import in_bucket

        return in_bucket(protocol.lower(), rest.rstrip("/"))

    def __repr__(self) -> str:
        return redact(self.url)

    def __truediv__(self, name: str) -> "Location":
        return type(self)(f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return type(self)(self.url.rpartition("/")[0])

    def relative_to(self, root: "Location") -> str:
        return str(self).removeprefix(f"{str(root).rstrip('/')}/")

    # Identity: one place has many spellings, so never compare `url`s to protect a file.

    @property
    def place(self) -> "Location":
        """Where the bytes are stored. It differs from this location only if that is read through a zarr ``Store``."""
        return self

    @abstractmethod
    def contains(self, other: "Location") -> bool:
        """Whether the other is this place or lies below it, however the two are spelled."""

    def is_same(self, other: "Location") -> bool:
        """Whether the two are one place, however they are spelled."""
        return self.contains(other) and other.contains(self)

    def first_overlap(self, others: Iterable["Location"]) -> "Location | None":
        """The first of the others that is this place, holds it or lies in it."""
        return next((other for other in others if self.contains(other) or other.contains(self)), None)

    # Reading

    @abstractmethod
    def attempt(self, action: Callable[[], Result]) -> Result:
        """Call ``action``, and report a failure of the storage as a `StorageError` that names this location."""

    @abstractmethod
    def exists(self) -> bool: ...

    def is_visible(self) -> bool:
        """Like `exists`, but False where access is denied, which is how some buckets answer for a missing file."""
        try:
            return self.exists()
        except AccessDenied:
            return False

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def stat(self) -> FileInfo:
        """Raises FileNotFoundError unless this is a file."""

    def size(self) -> int:
        return self.stat().size

    @abstractmethod
    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """The file, or a range of its bytes. A negative ``start`` counts from the end."""

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except FileNotFoundError:
            return None

    @abstractmethod
    def open(self) -> IO[bytes]: ...

    def entries(self) -> list[str]:
        """The names directly below, or none if there is no such folder."""
        return []

    def files(self) -> dict[str, FileInfo]:
        """Every file below, by its relative path. Links to folders are followed."""
        return {}

    # Writing

    def require_writable(self) -> None:
        self._refuse_writing()

    def write(self, parts: Iterable[bytes], exclusive: bool = False, durable: bool = False) -> None:
        """Write a file, which appears whole or not at all.

        Args:
            exclusive: Raise FileExistsError if it is there. Of several racing writers, one succeeds.
            durable: Return only once it would survive a power cut. For many files, `flush` is cheaper.
        """
        self._refuse_writing()

    def flush(self, paths: Iterable[str] | None = None) -> None:
        """Make these relative paths, or all that is here, survive a power cut. In a bucket they do so at once."""
        self.require_writable()

    def make_folder(self) -> None:
        """Make this folder and those above it, if the storage has folders."""
        self.require_writable()

    def upload(self, file: "Location") -> None:
        """Write a copy of a file that may be too large for memory. It is durable once this returns."""
        with file.open() as handle:
            self.write(iter(lambda: handle.read(2**24), b""), durable=True)

    def move_to(self, target: "Location") -> None:
        """Move this file over the target. It is removed here only once it is whole there."""
        target.upload(self)
        self.remove()

    def remove(self) -> None:
        """Remove a file or a whole folder, if it is there. Raises if any of it stays."""
        self._refuse_writing()

    def remove_all(self, paths: Iterable[str]) -> None:
        """Remove the files at these relative paths, and the folders below this one that they leave empty."""
        self._refuse_writing()

    def _refuse_writing(self) -> NoReturn:
        raise InputError(f"{self} is read-only. Write to a path, s3:// or gs://.")

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

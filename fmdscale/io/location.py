"""A path or URL. It holds no credentials: each machine finds its own when it opens one."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from fmdscale.errors import InputError, StoreError

Result = TypeVar("Result")
Source = str | os.PathLike[str]

_RETRY_SECONDS = (0.5, 1, 2, 4, 8)
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|(?<=\S)\?\S+=\S*")


def redact(text: object) -> str:
    """Without the user, password and query of any URL in it."""
    return _SECRETS.sub("", str(text)) if "://" in str(text) else str(text)


@lru_cache
def _filesystem(protocol: str, process: int) -> Any:
    try:
        # A cached listing would hide what another machine has just written.
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError as error:
        remedy = f"pip install 'fmdscale[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else error
        raise InputError(f"{protocol}:// needs another package: {remedy}") from error
    except ValueError as error:
        raise InputError(f"{protocol}:// is no kind of storage that fsspec knows.") from error


@dataclass(frozen=True, repr=False)
class Location:
    url: str  # an absolute path, or a URL

    @classmethod
    def of(cls, source: "Source | Location") -> "Location":
        if isinstance(source, Location):
            return source
        text = os.fspath(source).removeprefix("file://")
        return cls(text.rstrip("/") if "://" in text else Path(text).expanduser().resolve().as_posix())

    def __repr__(self) -> str:
        return redact(self.url)

    def __truediv__(self, name: str) -> "Location":
        path, mark, query = self.url.partition("?") if self.is_web else (self.url, "", "")
        return Location(f"{path}/{name}{mark}{query}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0])

    @property
    def fs(self) -> Any:
        return _filesystem("file" if self.is_local else self.url.partition("://")[0], os.getpid())

    def contains(self, other: "Location") -> bool:
        return f"{other}/".startswith(str(self).rstrip("/") + "/")

    def relative_to(self, root: "Location") -> str:
        return str(self).removeprefix(f"{root}/")

    def attempt(self, action: Callable[[], Result]) -> Result:
        """Retry a remote store's passing faults. A missing or existing file is the caller's to explain."""
        pauses = iter(() if self.is_local else _RETRY_SECONDS)
        while True:
            try:
                return action()
            except (FileNotFoundError, FileExistsError, InputError):
                raise
            except Exception as error:
                lasting = isinstance(error, _LASTING) or "Credentials" in type(error).__name__
                if lasting or (pause := next(pauses, None)) is None:
                    # Not chained: the cause's own text may hold a signed URL.
                    raise StoreError(f"{self}: {redact(getattr(error, 'strerror', None) or error)}") from None
                time.sleep(pause)

    def exists(self) -> bool:
        try:
            self.info()
        except FileNotFoundError:
            return False
        return True

    def is_file(self) -> bool:
        if self.is_web:  # a server cannot tell: go by the name
            return "." in self.name and not self.name.lower().endswith(".zarr")
        try:
            return bool(self.info()["type"] == "file") if not self.is_local else os.path.isfile(self.url)
        except FileNotFoundError:
            return False

    def info(self) -> dict[str, Any]:
        return self.attempt(lambda: dict(self.fs.info(self.url)))

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """A negative ``start`` counts from the end."""
        return self.attempt(lambda: bytes(self.fs.cat_file(self.url, start, stop)))

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except FileNotFoundError:
            return None

    def open(self) -> IO[bytes]:
        return self.attempt(lambda: open(self.url, "rb") if self.is_local else self.fs.open(self.url, "rb"))

    def files(self) -> dict[str, dict[str, Any]]:
        """Every file below, by its relative path. Links to folders are followed."""
        if self.is_local:
            paths = (Path(folder, name) for folder, _, names in os.walk(self.url, followlinks=True) for name in names)
            return {path.relative_to(self.url).as_posix(): _local_info(path) for path in paths}
        root = self.fs._strip_protocol(self.url) + "/"
        found = self.attempt(lambda: self.fs.find(self.url, detail=True))
        return {path.removeprefix(root): info for path, info in found.items() if not path.endswith("/")}

    def temporary(self) -> Path:
        """A hidden name beside a local file, from which a rename is atomic."""
        path = Path(self.url)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.partial")

    def write(self, parts: Iterable[bytes], exclusive: bool = False) -> None:
        """The file appears whole or not at all. With ``exclusive``, raise FileExistsError if it is there."""
        if self.is_web:
            raise InputError(f"{self}: web addresses are read-only. Write to a path, s3:// or gs://.")
        if self.is_local:
            self.attempt(lambda: self._write_local(parts, exclusive))
        else:
            content = b"".join(parts)
            self.attempt(lambda: self.fs.pipe_file(self.url, content, mode="create" if exclusive else "overwrite"))

    def _write_local(self, parts: Iterable[bytes], exclusive: bool) -> None:
        temporary = self.temporary()
        try:
            with temporary.open("wb") as file:
                file.writelines(parts)
            if exclusive:
                os.close(os.open(self.url, os.O_CREAT | os.O_EXCL))
            temporary.replace(self.url)
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self) -> None:
        """A file or a whole folder, if it is there."""
        if self.is_local and os.path.isdir(self.url):
            self.attempt(lambda: shutil.rmtree(self.url))
        elif self.is_local:
            self.attempt(lambda: Path(self.url).unlink(missing_ok=True))
        elif self.exists():
            self.attempt(lambda: self.fs.rm(self.url, recursive=True))


def _local_info(path: Path) -> dict[str, Any]:
    status = path.stat() if path.exists() else path.lstat()  # a broken link fails later, by name
    return {"size": status.st_size, "mtime": status.st_mtime, "type": "file"}


def version_of(info: dict[str, Any]) -> str:
    """What changes when a file does, as far as its listing can tell."""
    return f"{info.get('size')}:{info.get('ETag') or info.get('md5Hash') or info.get('mtime') or info.get('created')}"

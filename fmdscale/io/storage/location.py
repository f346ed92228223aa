"""A path or URL. It holds no keys to a cloud: each machine finds its own when it opens one."""

import contextlib
import errno
import glob
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from fmdscale.errors import FmdscaleError, InputError, StoreError

Result = TypeVar("Result")
Source = str | os.PathLike[str]

_RETRY_SECONDS = (0.5, 1, 2, 4, 8)
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_LASTING_STATUS = (400, 401, 403, 404, 405, 410)
_EXTRAS = {"s3": "s3", "gs": "gcs"}
_ALIASES = {"s3a": "s3", "gcs": "gs"}
_TEMPORARY = re.compile(r"(.*/)?\.[^/]*\.[0-9a-f]{32}\.partial")
_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|(?<=\S)\?\S+=\S*")


def redact(text: object) -> str:
    """Without the user, password and query of any URL in it."""
    return _SECRETS.sub("", str(text)) if "://" in str(text) else str(text)


def is_temporary(name: str) -> bool:
    """Whether `Location.temporary` made this name."""
    return bool(_TEMPORARY.fullmatch(name))


def _is_lasting(error: BaseException) -> bool:
    is_setup = any(word in type(error).__name__ for word in ("Credentials", "Validation"))
    return is_setup or isinstance(error, _LASTING) or getattr(error, "status", None) in _LASTING_STATUS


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
        if not isinstance(source, str | os.PathLike):
            from fmdscale.io.storage.zarr_stores import InZarrStore, is_zarr_store, url_of

            if not is_zarr_store(source):
                raise InputError(f"Expected a path or a URL, but got a {type(source).__name__}.")
            return InZarrStore(cls.of(url_of(source)).url, source)
        protocol, is_url, rest = (text := os.fspath(source).removeprefix("file://")).partition("://")
        if not is_url:
            return cls(Path(text).expanduser().resolve().as_posix())
        protocol = _ALIASES.get(protocol, protocol)
        if protocol in _EXTRAS and re.match(r"[^/]*[:@]", rest):
            raise InputError(f"{protocol}:// takes a bucket's name, and no keys. Give those in the environment.")
        return cls(f"{protocol}://{rest.rstrip('/')}")

    def __repr__(self) -> str:
        return redact(self.url)

    def _with_path(self, change: Callable[[str], str]) -> "Location":
        path, mark, query = self.url.partition("?") if self.is_web else (self.url, "", "")
        return Location(change(path) + mark + query)

    def __truediv__(self, name: str) -> "Location":
        return self._with_path(lambda path: f"{path}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    @property
    def can_list(self) -> bool:
        return not self.is_web

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return self._with_path(lambda path: path.rpartition("/")[0])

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
            except (FileExistsError, FmdscaleError):
                raise
            except Exception as error:
                cause: BaseException = error
                if isinstance(error, FileNotFoundError):
                    # fsspec calls a web file missing whatever went wrong, and keeps the true cause.
                    cause = (self.is_web and error.__cause__) or error
                    if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
                        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
                if _is_lasting(cause) or (pause := next(pauses, None)) is None:
                    text = redact(getattr(cause, "strerror", None) or cause) or type(cause).__name__
                    # Not chained: the cause's own text may hold a signed URL.
                    raise StoreError(f"{self}: {text}") from None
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

    def size(self) -> int:
        return self.attempt(lambda: os.path.getsize(self.url)) if self.is_local else int(self.info()["size"])

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """A negative ``start`` counts from the end."""
        return self.attempt(lambda: self._read(start, stop))

    def _read(self, start: int | None, stop: int | None) -> bytes:
        try:
            data = bytes(self.fs.cat_file(self.url, start=start, end=stop))
        except Exception as error:
            if "not satisfiable" in str(error).lower():  # the range lies past the file's end
                return b""
            raise
        # A plain web server sends the whole file, whichever part is asked for.
        return data[start:stop] if stop is not None and len(data) > stop - (start or 0) else data

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except FileNotFoundError:
            return None

    def open(self) -> IO[bytes]:
        return self.attempt(lambda: open(self.url, "rb") if self.is_local else self.fs.open(self.url, "rb"))

    def entries(self) -> list[str]:
        """The names directly below, or none if it does not exist."""
        try:
            paths = self.attempt(lambda: self.fs.ls(self.url, detail=False))
        except FileNotFoundError:
            return []
        own = self.fs._strip_protocol(self.url)  # some tools mark a cloud's folder with an empty object
        return [path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != own]

    def files(self) -> dict[str, dict[str, Any]]:
        """Every file below, by its relative path. Links to folders are followed."""
        if self.is_local:
            return dict(_local_files(self.url))
        root = self.fs._strip_protocol(self.url) + "/"
        found = self.attempt(lambda: self.fs.find(self.url, detail=True))
        files = {path: info for path, info in found.items() if info["type"] == "file" and not path.endswith("/")}
        return {path.removeprefix(root): info for path, info in files.items()}

    def temporary(self) -> Path:
        """A hidden name beside a local file, from which a rename is atomic."""
        path = Path(self.url)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.partial")

    def require_writable(self) -> None:
        if self.is_web:
            raise InputError(f"{self}: web addresses are read-only. Write to a path, s3:// or gs://.")

    def write(self, parts: Iterable[bytes], exclusive: bool = False) -> None:
        """The file appears whole or not at all. With ``exclusive``, raise FileExistsError if it is there."""
        self.require_writable()
        if self.is_local:
            self.attempt(lambda: self._write_local(parts, exclusive))
            return
        content = b"".join(parts)
        self.attempt(lambda: self._write_remote(content, exclusive))

    def _write_remote(self, content: bytes, exclusive: bool) -> None:
        try:
            self.fs.pipe_file(self.url, content, mode="create" if exclusive else "overwrite")
        except FileNotFoundError:
            raise StoreError(f"{self}: its bucket does not exist. Create the bucket first.") from None
        except OSError:
            if exclusive and self.fs.exists(self.url):  # servers word this refusal in different ways
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self)) from None
            raise

    def _write_local(self, parts: Iterable[bytes], exclusive: bool) -> None:
        temporary, was_written = self.temporary(), False
        try:
            with temporary.open("wb") as file:
                file.writelines(parts)
            was_written = True
            (_move_if_absent if exclusive else os.replace)(temporary, self.url)
        except FileNotFoundError:
            if not isinstance(parts, Sequence) or not was_written:
                raise
            self._write_local(parts, exclusive)  # another run took the temporary file for litter
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self) -> None:
        """A file or a whole folder, if it is there."""
        self.require_writable()
        with contextlib.suppress(FileNotFoundError):
            self.attempt(self._remove_local if self.is_local else self._remove_remote)

    def _remove_local(self) -> None:
        (shutil.rmtree if os.path.isdir(self.url) and not os.path.islink(self.url) else os.unlink)(self.url)

    def _remove_remote(self) -> None:
        paths = self.fs.find(self.url)
        if any(map(glob.has_magic, paths)):  # `rm` would take them for patterns, and remove other files
            for path in paths:
                self.fs.rm_file(path)
        elif paths:
            self.fs.rm(paths)


def _move_if_absent(temporary: Path, path: str) -> None:
    try:
        os.link(temporary, path)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # a file system without links, where the file is empty for a moment
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        os.replace(temporary, path)


def _local_files(root: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for folder, _, names in os.walk(root, followlinks=True):
        prefix = Path(folder).relative_to(root)
        for name in names:
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError):  # renamed since it was listed
                status = os.stat(path, follow_symlinks=os.path.exists(path))  # a broken link fails later, by name
                yield (prefix / name).as_posix(), {"size": status.st_size, "mtime": status.st_mtime, "type": "file"}


def version_of(info: dict[str, Any]) -> str:
    """What changes when a file does, as far as its listing can tell."""
    return f"{info.get('size')}:{info.get('ETag') or info.get('md5Hash') or info.get('mtime') or info.get('created')}"

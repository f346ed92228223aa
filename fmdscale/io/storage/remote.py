"""What buckets and web servers share: reading through fsspec, retries, and the spellings of a URL."""

import os
import posixpath
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import IO, Any

import fsspec

from fmdscale.errors import AccessDenied, FmdscaleError, InputError, StorageError
from fmdscale.io.storage.location import FileInfo, Location, Result, redact

EXTRAS = {"s3": "s3", "gs": "gcs"}  # of this package, by the protocol that each adds

_RETRY_SECONDS = (0.5, 1, 2, 4, 8)
_TRANSIENT_STATUSES = (408, 409, 425, 429, 500, 502, 503, 504, 507, 520, 521, 522, 523, 524)
# Each client library has its own errors for a broken connection. One that raised an error has been imported.
_CONNECTION_ERRORS = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    "azure.core.exceptions": ("ServiceRequestError", "ServiceResponseError"),
    "google.auth.exceptions": ("TransportError",),
    "requests": ("ConnectionError", "Timeout"),
}
# In order of preference. Stored ids rest on this order, so new fields go last.
_VERSION_FIELDS = ("ETag", "md5Hash", "mtime", "created", "etag", "last_modified", "Last-Modified", "Digest", "modify")
_TIME_FIELDS = ("LastModified", "mtime", "last_modified")


@lru_cache
def _filesystem(protocol: str, process: int) -> Any:
    try:
        # A cached listing would hide what another machine has just written.
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError as error:
        remedy = f"pip install 'fmdscale[{EXTRAS[protocol]}]'" if protocol in EXTRAS else error
        raise InputError(f"{protocol}:// needs another package: {remedy}") from error
    except ValueError as error:
        raise InputError(f"{protocol}:// is not a kind of storage that fsspec knows.") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, botocore, gcsfs or Azure's client, if there is one."""
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(cause, name, None), int):
                return status
    # gcsfs keeps nothing of a 403 but this word.
    return 403 if type(error) is OSError and str(error).startswith("Forbidden") else None


def _is_transient(error: BaseException) -> bool:
    """Whether trying again may help: the server is busy, or the connection broke."""
    if (status := status_of(error)) is not None:
        return status in _TRANSIENT_STATUSES
    kinds = [
        getattr(sys.modules.get(module), name, ()) for module, names in _CONNECTION_ERRORS.items() for name in names
    ]
    return any(isinstance(cause, tuple(kinds)) for cause in _causes(error))


def _file_info(details: Mapping[str, Any]) -> FileInfo:
    version = next((details[name] for name in _VERSION_FIELDS if details.get(name)), None)
    modified = next((details[name] for name in _TIME_FIELDS if details.get(name)), None)
    return FileInfo(
        details["size"],
        None if version is None else f"{details['size']}:{version}",
        modified.timestamp() if isinstance(modified, datetime) else modified if isinstance(modified, float) else None,
    )


def normal_url(protocol: str, path: str) -> str:
    """A URL for comparing places. Many servers read ``a//b`` and ``a/c/../b`` as ``a/b``, so they count as one."""
    return f"{protocol}:/{posixpath.normpath('/' + path.lstrip('/'))}"


class RemoteLocation(Location):
    """The base of the locations that are reached over a network."""

    @property
    def fs(self) -> Any:
        return _filesystem(self.url.partition("://")[0], os.getpid())

    def spellings(self) -> set[str]:
        """The normalised URLs that lead here."""
        protocol, _, path = self.url.partition("://")
        return {normal_url(protocol, path)}

    def contains(self, other: Location) -> bool:
        folders = tuple(f"{url.rstrip('/')}/" for url in self.spellings())
        place = other.place
        return isinstance(place, RemoteLocation) and any(f"{url}/".startswith(folders) for url in place.spellings())

    def attempt(self, action: Callable[[], Result]) -> Result:
        """Call ``action``, and retry it for about 15 seconds if the fault is transient."""
        pauses = iter(_RETRY_SECONDS)
        while True:
            try:
                return action()
            except (FileExistsError, FmdscaleError):
                raise
            except Exception as error:
                cause, status = self._true_cause(error), status_of(error)
                # Never chained: the cause's own text may hold a signed URL.
                if isinstance(cause, FileNotFoundError) or status == 404:
                    raise self._missing() from None
                if not _is_transient(error) or (pause := next(pauses, None)) is None:
                    text = redact(getattr(cause, "strerror", None) or cause) or type(cause).__name__
                    is_denied = status in (401, 403) or isinstance(cause, PermissionError)
                    raise (AccessDenied if is_denied else StorageError)(f"{self}: {' '.join(text.split())}") from None
                time.sleep(pause)

    def _true_cause(self, error: Exception) -> BaseException:
        return error

    def _details(self) -> dict[str, Any]:
        return self.attempt(lambda: dict(self.fs.info(self.url)))

    def exists(self) -> bool:
        try:
            self._details()
        except FileNotFoundError:
            return False
        return True

    def stat(self) -> FileInfo:
        if (details := self._details())["type"] != "file":
            raise self._missing()
        return _file_info(details if details.get("size") is not None else details | {"size": len(self.read())})

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        def read_range() -> bytes:
            try:
                return bytes(self.fs.cat_file(self.url, start=start, end=stop))
            except Exception as error:
                if status_of(error) == 416:  # the range lies past the file's end
                    return b""
                raise

        return self.attempt(read_range)

    def open(self) -> IO[bytes]:
        handle: IO[bytes] = self.attempt(lambda: self.fs.open(self.url, "rb"))
        return handle

    def _below(self, paths: Mapping[str, Any]) -> dict[str, Any]:
        """A listing by relative paths. Some tools mark a folder with an empty object, which is left out."""
        root = self.fs._strip_protocol(self.url).rstrip("/") + "/"
        return {path.removeprefix(root): paths[path] for path in paths if path.startswith(root) and path != root}

    def entries(self) -> list[str]:
        try:
            paths = self.attempt(lambda: self.fs.ls(self.url, detail=False))
        except FileNotFoundError:
            return []
        return [name.rstrip("/") for name in self._below(dict.fromkeys(paths))]

    def files(self) -> dict[str, FileInfo]:
        """Every file below, by its relative path. The size is -1 where a web server's listing does not give it."""
        found = self._below(self.attempt(lambda: self.fs.find(self.url, detail=True)))
        return {
            path: FileInfo(-1, None) if details.get("size") is None else _file_info(details)
            for path, details in found.items()
            if details["type"] == "file" and not path.endswith("/")
        }

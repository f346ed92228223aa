"""Files on a web server, which can only be read. A query, such as a signed URL's token, goes with each request."""

import os
import re
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

from fmdscale.io.storage.location import Location
from fmdscale.io.storage.remote import RemoteLocation, normal_url

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL")
_BUCKET_HOSTS = {"s3": r"s3([.-][a-z0-9.-]+)?\.amazonaws\.com", "gs": r"storage\.(googleapis|cloud\.google)\.com"}


def _host(url: str) -> str:
    """The host and port, in one spelling."""
    host = urlsplit(url).netloc.rpartition("@")[2].lower()
    return re.sub(r"^localhost(?=:|$)", "127.0.0.1", re.sub(r":(80|443)$", "", host))


class WebAddress(RemoteLocation):
    """A file or a folder at an ``http://`` or ``https://`` URL."""

    def _with_path(self, change: Callable[[str], str]) -> Location:
        path, mark, query = self.url.partition("?")
        return WebAddress(change(path.rstrip("/")) + mark + query)

    def __truediv__(self, name: str) -> Location:
        return self._with_path(lambda path: f"{path}/{name}")

    @property
    def parent(self) -> Location:
        return self._with_path(lambda path: path.rpartition("/")[0])

    def spellings(self) -> set[str]:
        """Its normalised URL, and its ``s3://`` or ``gs://`` URL if it is the web address of an object in a bucket."""
        host, path = _host(self.url), unquote(urlsplit(self.url).path)
        endpoints = [("s3", re.escape(_host(os.environ[name]))) for name in _ENDPOINT_VARIABLES if os.getenv(name)]
        urls = {normal_url("http", host + path)}
        for protocol, service in (*_BUCKET_HOSTS.items(), *endpoints):
            if match := re.fullmatch(rf"(?:(.+)\.)?(?:{service})", host):  # the bucket is in the host or the path
                urls.add(normal_url(protocol, (match[1] or "") + path))
        return urls

    def _true_cause(self, error: Exception) -> BaseException:
        """The error behind fsspec's FileNotFoundError, which it raises whatever went wrong."""
        return (isinstance(error, FileNotFoundError) and error.__cause__) or error

    def is_file(self) -> bool:
        """Whether the name looks like a file's. A web server does not tell files from folders."""
        return "." in self.name and not self.name.lower().endswith(".zarr")

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        data = super().read(start, stop)
        # A plain web server sends the whole file, whichever part is asked for.
        return data[start:stop] if stop is not None and len(data) > stop - (start or 0) else data

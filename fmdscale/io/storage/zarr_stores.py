"""The two bridges to zarr's ``Store`` objects: reading a user's store, and letting zarr read through a `Location`."""

import asyncio
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.core.sync import sync

from fmdscale.errors import AccessDenied
from fmdscale.io.storage.location import FileInfo, Location, Result

_METADATA = ("zarr.json", ".zarray", ".zattrs", ".zgroup")


def url_of(store: Any) -> str:
    """Where a store's files are, or a made-up URL for one in memory."""
    if hasattr(store, "fs"):
        return str(store.fs.unstrip_protocol(store.path))
    if hasattr(store, "_store"):  # a wrapper
        return url_of(store._store)
    return str(getattr(store, "root", None) or getattr(store, "path", None) or f"zarr://{type(store).__name__}")


@dataclass(frozen=True, repr=False, eq=False)
class InZarrStore(Location):
    """A key of a store that the user opened, such as a zip file."""

    store: Any = None
    key: str = ""

    @classmethod
    def of_store(cls, store: Any) -> Location:
        return cls(Location.of(url_of(store)).url, store)

    def __truediv__(self, name: str) -> Location:
        return InZarrStore(f"{self.url}/{name}", self.store, f"{self.key}/{name}".lstrip("/"))

    @property
    def parent(self) -> Location:
        if not self.key:
            return self.place.parent
        return InZarrStore(self.url.rpartition("/")[0], self.store, self.key.rpartition("/")[0])

    @property
    def place(self) -> Location:
        return Location.of(self.url)

    def contains(self, other: Location) -> bool:
        return self.place.contains(other)

    def attempt(self, action: Callable[[], Result]) -> Result:
        return self.place.attempt(action)

    def is_file(self) -> bool:
        return bool(self.key) and self.exists()

    def exists(self) -> bool:
        return not self.key or self.read_if_present() is not None

    def stat(self) -> FileInfo:
        return FileInfo(len(self.read()), None)

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.read())

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        async def get() -> Any:
            await self.store._ensure_open()
            return await self.store.get(self.key, default_buffer_prototype())

        if (content := self.attempt(lambda: sync(get()))) is None:
            raise self._missing()
        return bytes(content.to_bytes()[start:stop])


class LocationStore(Store):
    """A read-only store whose requests get a location's retries, and carry its signed query in the right place."""

    supports_writes = supports_deletes = supports_listing = supports_partial_writes = False

    def __init__(self, root: Location) -> None:
        super().__init__(read_only=True)
        self.root = root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocationStore) and other.root == self.root

    def __repr__(self) -> str:
        return str(self.root)

    def _read(self, key: str, part: ByteRequest | None) -> bytes:
        file = self.root / key
        if part is None:
            return file.read()
        if isinstance(part, RangeByteRequest):
            return file.read(part.start, part.end)
        if isinstance(part, OffsetByteRequest):
            return file.read(part.offset, file.size())
        return file.read(-part.suffix)[-part.suffix :]

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        try:
            return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, key, byte_range))
        except FileNotFoundError:
            return None
        except AccessDenied:
            # A bucket that may not be listed answers so for a missing key. Zarr looks for each kind of metadata,
            # but a chunk that is denied must not pass for a blank one.
            if key.rpartition("/")[2] not in _METADATA:
                raise
            return None

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self.root / key).exists)

    def _unsupported(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("This store only reads.")

    set = delete = set_partial_values = list = list_prefix = list_dir = _unsupported  # type: ignore[assignment]


def store_of(location: Location) -> Path | Store:
    """What zarr should open to read this location. It would take ``::`` in a string for a chain of URLs."""
    return Path(location.url) if location.is_local else LocationStore(location)

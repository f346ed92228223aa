"""Reading through one of zarr's own ``Store`` objects, such as a zip file."""

import sys
from dataclasses import dataclass
from typing import Any

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Location


def is_zarr_store(thing: Any) -> bool:
    """Without importing zarr: whoever holds a store has done so."""
    stores = sys.modules.get("zarr.abc.store")
    return isinstance(thing, getattr(stores, "Store", ()))


def url_of(store: Any) -> str:
    if hasattr(store, "fs"):
        return str(store.fs.unstrip_protocol(store.path))
    if hasattr(store, "_store"):  # a wrapper
        return url_of(store._store)
    return str(getattr(store, "root", None) or getattr(store, "path", None) or f"zarr://{type(store).__name__}")


@dataclass(frozen=True, repr=False, eq=False)
class InZarrStore(Location):
    store: Any = None
    key: str = ""

    def __truediv__(self, name: str) -> Location:
        return InZarrStore(f"{self.url}/{name}", self.store, f"{self.key}/{name}".lstrip("/"))

    @property
    def can_list(self) -> bool:
        return False

    def require_writable(self) -> None:
        raise InputError(f"{self}: a zarr Store is only read. Write to a path, s3:// or gs://.")

    def is_file(self) -> bool:
        return bool(self.key) and self.exists()

    def exists(self) -> bool:
        return not self.key or self.read_if_present() is not None

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        from zarr.core.buffer import default_buffer_prototype
        from zarr.core.sync import sync

        async def get() -> Any:
            await self.store._ensure_open()
            return await self.store.get(self.key, default_buffer_prototype())

        if (content := self.attempt(lambda: sync(get()))) is None:
            raise FileNotFoundError(str(self))
        return bytes(content.to_bytes()[start:stop])

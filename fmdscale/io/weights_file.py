"""Referring to a weights file by its location and checksum, so that each worker can read it for itself."""

import hashlib
from dataclasses import dataclass
from functools import cache
from importlib import resources

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Location, Source

_LARGEST = 2**28


@cache
def read_bundled(name: str) -> bytes:
    return (resources.files("fmdscale") / "weights" / name).read_bytes()


@dataclass(frozen=True)
class WeightsFile:
    """A bundled or user's weights file. Reading it fails if it no longer matches its checksum."""

    where: Location | str  # a name stands for a file in the package, wherever a worker has that
    sha256: str = ""

    @classmethod
    def of(cls, source: Source | None, bundled: str = "") -> "WeightsFile":
        file = cls(bundled if source is None else Location.of(source))
        return cls(file.where, hashlib.sha256(file.read()).hexdigest())

    def __str__(self) -> str:
        return str(self.where)

    def read(self) -> bytes:
        if isinstance(self.where, str):
            data = read_bundled(self.where)
        else:
            try:
                if self.where.can_list and not self.where.is_file() and self.where.exists():
                    raise InputError(f"{self} is a folder. Give a file, such as a training run's best.safetensors.")
                if self.where.size() > _LARGEST:
                    raise InputError(f"{self} is over 256 MiB, too large to be weights.")
                data = self.where.read()
            except FileNotFoundError:
                raise InputError(f"{self} does not exist. On a cluster, every worker must see that path.") from None
        if self.sha256 and hashlib.sha256(data).hexdigest() != self.sha256:
            raise InputError(f"{self} changed while it was in use. Copy it first, if training is still writing it.")
        return data

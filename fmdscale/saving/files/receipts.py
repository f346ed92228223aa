"""Receipts: the small files that finished tasks leave, with the size and fingerprint of each file that they wrote.

By them a later run tells a finished file from a damaged one, and from one that someone has edited.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fmdscale.grids import plain_value
from fmdscale.io.storage.location import FileInfo, Location
from fmdscale.saving.blocks import Metadata
from fmdscale.saving.files.plan import HEAD_BYTES, Site, Written

# What has become of a file. whole: it is as it was written. lost: it is gone or truncated.
# touched: it has its size, but was rewritten or copied. edited: it has changed in any other way.
State = Literal["whole", "lost", "touched", "edited"]

_LITERAL_BYTES = 16
_PREFIXES = (2**7, 2**10, 2**13, HEAD_BYTES)


def _signature(head: bytes) -> list[Any]:
    """Enough of a file's beginning to recognise a truncated copy: some bytes, and checksums of longer prefixes."""
    return [head[:_LITERAL_BYTES].hex(), *(zlib.crc32(head[:size]) for size in _PREFIXES if size <= len(head))]


def write_receipt(site: Site, name: str, written: Written, metadata: Sequence[Metadata]) -> None:
    """Record the files that a task has written. Their paths are relative, so the folder can be moved."""
    files = {file.relative_to(site.root): (file.stat(), head) for file, head in written.items()}
    receipt = {
        "files": {path: info.size for path, (info, _) in files.items()},
        "fingerprints": {path: info.fingerprint for path, (info, _) in files.items()},
        "signatures": {path: _signature(head) for path, (_, head) in files.items()},
        "notes": metadata,
    }
    (site.work / name).write([json.dumps(receipt, default=plain_value).encode()])


def _state(file: Location, found: FileInfo | None, size: int, fingerprint: str | None, signature: list[Any]) -> State:
    if found is None or found.size == 0:
        return "lost"
    if found.size == size:
        return "whole" if fingerprint in (None, found.fingerprint) else "touched"
    if found.size > size or not signature:
        return "edited"
    literal, *checksums = _signature(file.read(0, HEAD_BYTES))
    return "lost" if signature[0].startswith(literal) and signature[1 : len(checksums) + 1] == checksums else "edited"


def restored(metadata: Sequence[Metadata]) -> list[Metadata]:
    """Blocks' metadata from a receipt or a record, with the count of captures added where version 0.1.0 left it out."""
    return [{"captures": len(own["clipped"])} | own for own in metadata]


class Receipt(NamedTuple):
    """A receipt as it was read, with what has become of each of its files."""

    states: dict[str, State]
    metadata: list[Metadata]

    @classmethod
    def read(cls, site: Site, name: str, files: Mapping[str, FileInfo]) -> "Receipt | None":
        """Read a receipt and check it against ``files``, the site's listing. Gives None if it is missing or damaged."""
        try:
            entry = json.loads((site.work / name).read())
            fingerprints, signatures = entry.get("fingerprints", {}), entry.get("signatures", {})
            states = {
                path: _state(site.root / path, files.get(path), size, fingerprints.get(path), signatures.get(path, []))
                for path, size in entry["files"].items()
            }
            return cls(states, restored(entry["notes"]))
        except (FileNotFoundError, ValueError):
            return None

    @property
    def is_intact(self) -> bool:
        return set(self.states.values()) <= {"whole", "touched"}


def remove_with_files(site: Site, name: str) -> None:
    """Remove a receipt and the files that it lists."""
    files = json.loads((site.work / name).read_if_present() or "{}").get("files", ())
    for file in (site.work / name, *(site.root / path for path in files)):
        file.remove()

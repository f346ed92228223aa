"""What a finished task leaves, so that the same job knows it again: its files' sizes, and its notes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from fmdscale.io.storage.location import Location
from fmdscale.saving.files.pieces import Note
from fmdscale.saving.files.plan import Sizes


@dataclass(frozen=True)
class Receipt:
    location: Location
    base: Location  # paths are relative to it, so a folder can be moved

    def write(self, sizes: Sizes, notes: Sequence[Note]) -> None:
        files = {file.relative_to(self.base): size for file, size in sizes.items()}
        self.location.write([json.dumps({"files": files, "notes": [note.encode() for note in notes]}).encode()])

    def read(self) -> list[Note] | None:
        """None unless every file is still there, at its size."""
        try:
            entry = json.loads(self.location.read())
            whole = all((self.base / path).size() == size for path, size in entry["files"].items())
            return list(map(Note.decode, entry["notes"])) if whole else None
        except (FileNotFoundError, ValueError):
            return None

    def remove_with_files(self) -> None:
        files = json.loads(self.location.read_if_present() or "{}").get("files", ())
        for file in (self.location, *(self.base / path for path in files)):
            file.remove()

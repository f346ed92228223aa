"""A benchmark's finished scores, kept in a file so that it can resume."""

import json
from pathlib import Path

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Source

_HEADING = "fmdscale benchmark scores 1"


class Checkpoint:
    """A file with a line of JSON for each scored stack, by its id. Without a path, scores are kept only in memory."""

    def __init__(self, path: Source | None) -> None:
        self.path = Path(path) if path else None
        lines = []
        if self.path and self.path.exists():
            with self.path.open(errors="replace") as file:
                if file.read(len(_HEADING)) not in (_HEADING, ""):
                    raise InputError(f"{self.path} exists and is not a benchmark's checkpoint. Choose another name.")
                lines = file.read().split("\n")
        # A run that was killed may have left an incomplete line.
        self.scores: dict[int, list[float]] = dict(json.loads(line) for line in lines if line.endswith("]]"))

    def add(self, key: int, scores: list[float]) -> None:
        self.scores[key] = scores
        if self.path:
            with self.path.open("a") as file:
                file.write(f"{'' if file.tell() else _HEADING}\n{json.dumps([key, scores])}")

"""The noise models of a stack whose gain or offset changes, and the text in which they are stored."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from fmdscale.errors import InputError
from fmdscale.kernels.types import Array

Parameters = tuple[float, float, float]  # a, b and the offset


class Pieces(NamedTuple):
    """Consecutive parts of a stack, each with a model of its own. They share the stack's spectrum."""

    along: str  # "capture" or "z"
    length: int  # of the whole stack, along that dimension
    starts: tuple[float, ...]  # the label of each piece's first frame, or its position where there are no labels
    models: tuple[Parameters | None, ...]  # None where the stack's own a, b and offset hold

    @classmethod
    def of_frames(cls, along: str, labels: Array, models: Sequence[Parameters | None]) -> "Pieces":
        """From each frame's label and model."""
        frames = sorted(zip(labels.tolist(), models, strict=True), key=itemgetter(0))
        starts, kept = zip(*(next(piece) for _, piece in groupby(frames, itemgetter(1))), strict=True)
        return cls(along, len(models), tuple(int(at) if at == int(at) else at for at in starts), kept)

    def model_at(self, label: float) -> Parameters | None:
        return self.models[max(bisect_right(self.starts, label) - 1, 0)]

    def as_text(self) -> str:
        """As JSON, since text fits one cell of a table however many pieces there are."""
        pieces = [
            {"start": start} | (dict(zip(("a", "b", "offset"), model, strict=True)) if model else {})
            for start, model in zip(self.starts, self.models, strict=True)
        ]
        return json.dumps({"along": self.along, "length": self.length, "pieces": pieces})


@lru_cache(maxsize=64)
def read_pieces(text: str) -> Pieces:
    """The inverse of `Pieces.as_text`."""
    try:
        record = json.loads(text)
        starts = tuple(float(piece["start"]) for piece in record["pieces"])
        models = tuple(
            (float(piece["a"]), float(piece["b"]), float(piece["offset"])) if "a" in piece else None
            for piece in record["pieces"]
        )
        if record["along"] not in ("capture", "z") or not starts or list(starts) != sorted(starts):
            raise ValueError("they must lie in order along capture or z")
        return Pieces(record["along"], int(record["length"]), starts, models)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The noise model's pieces are damaged ({error!r}). Calibrate again.") from None

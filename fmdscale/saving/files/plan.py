"""What a format asks of the runner."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fmdscale.io.storage.location import Location
from fmdscale.lineage import hex_digest
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.pieces import Part, Piece

Sizes = dict[Location, int]  # of the files that were written
Writer = Callable[[Sequence[Part]], Sizes]  # runs on a worker


@dataclass(frozen=True, eq=False)
class Step:
    """One task: it computes some pieces and writes them."""

    field: Field
    pieces: list[Piece]
    write: Writer


@dataclass(frozen=True, eq=False)
class Bundle:
    """Steps that run side by side, and then a task that gets their parts without the pixels."""

    steps: list[Step]
    finish: Writer | None = None
    staged: bool = False  # the steps' files serve only `finish`, and go when it is done


@dataclass(frozen=True, eq=False)
class Output:
    """The files or folders of one subject. They are kept, replaced or left out together."""

    subject: str
    paths: list[str]  # relative to the target
    bundles: list[Bundle]

    @cached_property
    def steps(self) -> list[Step]:
        return [step for bundle in self.bundles for step in bundle.steps]

    @cached_property
    def stamp(self) -> str:
        return stamp_of((step.field for step in self.steps), self.paths)


def stamp_of(fields: Iterable[Field], paths: Sequence[str] = ()) -> str:
    return hex_digest([[field.stamp for field in dict.fromkeys(fields)], paths])


def store(root: Location, files: Iterable[tuple[str, bytes]]) -> Sizes:
    """In their order, each one whole or not at all."""
    sizes = {}
    for path, content in files:
        (root / path).write([content])
        sizes[root / path] = len(content)
    return sizes

"""How a format describes its work: the outputs, and the steps that write them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fmdscale.io.storage.location import Location
from fmdscale.lineage import hex_digest
from fmdscale.saving.blocks import Block
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.pieces import Piece

HEAD_BYTES = 2**16


class Site(NamedTuple):
    """Where outputs are written: the target, or a staging folder that is laid out like it."""

    root: Location
    work: Location  # below it, for receipts and unfinished files


Written = dict[Location, bytes]  # the first `HEAD_BYTES` of each file
Writer = Callable[[Site, Sequence[Piece]], Written]  # runs on a worker


@dataclass(frozen=True, eq=False)
class Step:
    """Some pieces of one field that are computed and written together."""

    field: Field
    pieces: list[Piece]
    write: Writer

    @property
    def blocks(self) -> list[Block]:
        return list(map(self.field.block, self.pieces))


@dataclass(frozen=True, eq=False)
class Bundle:
    """Steps that can run in parallel, and an optional last task that joins or describes what they wrote."""

    steps: list[Step]
    finish: Writer | None = None
    joins: bool = False  # the steps' files serve only `finish`, and go when it is done


@dataclass(frozen=True, eq=False)
class Output:
    """The files or folders of one field of view. They are kept, replaced or left out together."""

    field: Field
    paths: list[str]  # relative to the target
    bundles: list[Bundle]

    @cached_property
    def steps(self) -> list[Step]:
        return [step for bundle in self.bundles for step in bundle.steps]

    @cached_property
    def id(self) -> str:
        return id_of((step.field for step in self.steps), self.paths)

    @cached_property
    def receipt_names(self) -> dict[Step | Bundle, str]:
        tasks: list[Step | Bundle] = [*self.steps, *self.bundles]
        return {task: f"{self.id}-{i}.json" for i, task in enumerate(tasks)}

    @property
    def failed(self) -> bool:
        return any(field.failed for field in {step.field for step in self.steps})


def id_of(fields: Iterable[Field], paths: Sequence[str] = ()) -> str:
    """The id of an output: a hash of its fields' ids and of its paths."""
    return hex_digest([[field.id for field in dict.fromkeys(fields)], paths])


def store(root: Location, files: Iterable[tuple[str, bytes]]) -> Written:
    """Write files in the given order, each atomically, and return the first bytes of each for its receipt."""
    written = {}
    for path, content in files:
        (root / path).write([content])
        written[root / path] = content[:HEAD_BYTES]
    return written

"""What a source holds: its fields of view, labelled, and what was left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fmdscale.io.sources.stack import Stack
from fmdscale.io.storage.location import Location

UNKNOWN = "unknown"
TEST_SET = "test_mix"

# The FOV numbers that an archive has given already, by (modality, sample, source).
KnownFovs = Mapping[tuple[str, str, str], int]


@dataclass
class View:
    """The stacks of one field of view, with its labels. Its captures and its ground truth are a view each."""

    modality: str
    sample: str
    name: str  # its own, in which a number may give `fov`
    source: str  # the path and series that it is known by
    stacks: dict[str, Stack]  # by channel; a single channel has the empty label
    variable: str = "raw"
    level: int | None = None  # captures averaged, in FMD's test set
    channels: tuple[str, ...] = ()  # those of its dataset, if it may lack some
    goes_with: str = ""  # the source that has the other channels of its field of view, in another group

    def __post_init__(self) -> None:
        self.channels = self.channels or tuple(self.stacks)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.modality, self.sample, self.source

    @property
    def first(self) -> Stack:
        return next(iter(self.stacks.values()))


@dataclass
class Catalogue:
    """All that was found below a source's root, before any pixel is read."""

    root: Location
    views: list[View]
    skipped: list[str] = field(default_factory=list)  # lines for the user
    unreadable: list[str] = field(default_factory=list)  # the files that were left out since they are not whole

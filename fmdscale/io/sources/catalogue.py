"""What a source holds: its fields of view, labelled, and what was left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fmdscale.io.location import Location
from fmdscale.io.sources.series import Series

# The FOV numbers that an archive has given already, by (modality, sample, source).
KnownFovs = Mapping[tuple[str, str, str], int]


@dataclass(frozen=True)
class Part:
    series: Series
    file: Location
    version: str  # changes when the file does


@dataclass
class View:
    """One variable of one field of view: its parts follow each other along ``capture``."""

    modality: str
    sample: str
    name: str  # its own, in which a number may give `fov`
    source: str  # the path and series that it is known by
    parts: list[Part]
    variable: str = "raw"
    level: int | None = None  # captures averaged, in FMD's test set
    group: str | None = None  # else named after its frame format


@dataclass
class Catalogue:
    root: Location
    views: list[View]
    skipped: list[str] = field(default_factory=list)  # lines for the user

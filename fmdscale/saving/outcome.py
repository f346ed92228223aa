"""What a job did."""

from dataclasses import dataclass, field

import xarray as xr


@dataclass
class Outcome:
    written: int = 0  # shards
    kept: int = 0  # shards that an earlier run had finished
    clipped: int = 0  # pixels clipped by integer output
    failed: dict[str, str] = field(default_factory=dict)  # the cause, by stack
    changed: list[str] = field(default_factory=list)  # stacks left as they are, though their source differs
    tables: dict[str, xr.Dataset] = field(default_factory=dict, repr=False)  # each group's small variables

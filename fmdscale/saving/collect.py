"""Computing small results for every stack into memory: in bounded batches, and without the absent stacks."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.grids import Array, cells_of
from fmdscale.progress import Progress
from fmdscale.saving.blocks import Metadata, Stacks
from fmdscale.saving.engine import JobRun, Write

_LARGEST_FILLED_IN = 2**22  # values of a sparse table


def collect(
    results: xr.Dataset,
    wanted: xr.DataArray,
    what: str,
    each: Callable[[tuple[int, ...], dict[str, Array]], None] | None = None,
) -> tuple[xr.Dataset, dict[str, str]]:
    """Compute the results. Returns them, with NaN for unwanted and failed stacks, and the cause of each failure.

    Args:
        wanted: True for the stacks to compute; its dimensions are those that tell them apart.
        each: Told of each stack as it finishes, with its own part of each variable.
    """
    stacks = Stacks(wanted, cells=cells_of(wanted.variable, wanted.dims))
    for name, table in results.data_vars.items():
        stacks.carry(str(name), table.variable)
    run, progress, left = JobRun([stacks]), Progress(what, len(stacks.cells)), Counter[int]()

    def batches() -> Iterator[list[Write]]:
        for row in range(len(stacks.cells)):
            left[row] = len(blocks := list(stacks.blocks(row)))
            yield [Write([block], len) for block in blocks]

    def done(write: Write, metadata: list[Metadata] | None, _: Any) -> None:
        (block,) = write.blocks
        if metadata:
            stacks.record(block, metadata[0])
        left[block.row] -= 1
        if not left[block.row]:
            progress.advance()
            if each and not stacks.failed[block.row]:
                own = {name: rows[block.row] for name, (_, rows) in stacks.results.items()}
                each(tuple(stacks.cells[block.row].tolist()), own)

    run.compute(batches(), done)
    rows = np.flatnonzero(~stacks.failed)
    tables = {name: stacks.table(name, rows).data for name in stacks.tables}
    data = {name: np.array(table) if table.size <= _LARGEST_FILLED_IN else table for name, table in tables.items()}
    return results.copy(data=data), run.outcome.failed

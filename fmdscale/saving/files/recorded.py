"""Turning a result's coordinates of acquisition metadata into what the file writers take."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fmdscale.grids import Array, rows_of
from fmdscale.io.sources.acquisition import iso_date
from fmdscale.io.writers.image_info import Channel, Setup
from fmdscale.saving.blocks import Stacks
from fmdscale.schema import RECORDED, SERIES_DIMS


def _plain(values: Array) -> Any:
    """As nested lists with None for what is unknown, or empty if all is."""
    listed, is_known = values.astype(object), np.isfinite(values)
    listed[~is_known] = None
    return listed.tolist() if is_known.any() else ()


class Recorded:
    """The acquisition metadata of each stack. A coordinate of another type or shape is the user's, and is ignored."""

    def __init__(self, stacks: Stacks) -> None:
        self.columns: dict[str, Array] = {}
        for name in RECORDED:
            table = stacks.labelled.coords.variables.get(name)
            if table is not None and set(table.dims) <= {*stacks.dims, *SERIES_DIMS}:
                shape = [table.sizes.get(dim, 1) for dim in SERIES_DIMS]
                ordered = table.to_base_variable().compute().transpose(..., *SERIES_DIMS, missing_dims="ignore")
                self.columns[name] = rows_of(ordered, stacks.dims, stacks.cells).reshape(-1, *shape)

    def _numbers(self, name: str, row: int) -> Array:
        """As ``(plane, capture)``."""
        column = self.columns.get(name)
        return column[row] if column is not None and column.dtype.kind in "iuf" else np.full((1, 1), np.nan)

    def _number(self, name: str, row: int, least: float = -math.inf) -> float | None:
        value = float(self._numbers(name, row)[0, 0])
        return value if least < value < math.inf else None

    def text(self, name: str, row: int) -> str:
        value = self.columns[name][row, 0, 0] if name in self.columns else ""
        return str(value) if isinstance(value, str) else ""

    def setup(self, row: int) -> Setup:
        if not self.columns:
            return Setup()
        return Setup(
            iso_date(self.text("date", row)),
            self._number("stage_x", row),
            self._number("stage_y", row),
            _plain(self._numbers("stage_z", row)[:, 0]),
            self.text("objective", row),
            self._number("magnification", row, 0),
            self._number("numerical_aperture", row, 0),
        )

    def channel(self, row: int, label: str) -> Channel:
        if not self.columns:
            return Channel(label)
        colour = self.text("channel_colour", row).upper()
        return Channel(
            label or self.text("channel_name", row),
            colour if re.fullmatch("#[0-9A-F]{6}", colour) else "",
            self._number("excitation", row, 0),
            self._number("emission", row, 0),
            self._number("exposure", row, 0),
            _plain(self._numbers("time_stamp", row)),
        )

    def file_numbers(self, rows: Sequence[int]) -> list[Array]:
        return [self._numbers("file_number", row) for row in rows] if "file_number" in self.columns else []

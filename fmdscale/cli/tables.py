"""Tables on standard output: as text, JSON or CSV."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cyclopts import Parameter

from fmdscale.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def _inert(cell: Any) -> Any:
    """Put a quote before a label that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class TableFormat:
    """The options that choose how a table is printed."""

    json: bool = False
    """Print JSON: a list with an object for each row."""
    csv: bool = False
    """Print CSV."""

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise InputError("Give --json or --csv, not both.")

    @property
    def is_text(self) -> bool:
        return not (self.json or self.csv)

    def show(self, table: "pd.DataFrame") -> None:
        if self.json:
            print(table.to_json(orient="records", indent=1, double_precision=15))
        elif self.csv:
            print(table.map(_inert).to_csv(index=False, lineterminator="\n"), end="")
        else:
            print(table.to_string(index=False, na_rep="-", float_format="{:.4g}".format))

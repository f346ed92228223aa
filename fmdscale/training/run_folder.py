"""The files of a training run, local or remote."""

import io
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fmdscale.errors import StoreError
from fmdscale.io.storage.location import Location
from fmdscale.progress import Progress

_SETTINGS, _LOG = "run.json", "log.csv"
_SECONDS_BETWEEN_REPORTS = 1


@dataclass
class RunFolder:
    """The folder in which a run keeps its settings, weights, log and learning curve."""

    root: Location
    report: Any = None  # told the share that is done
    reported: float = 0.0

    def claim(self, description: dict[str, Any]) -> None:
        """Start a run in an empty folder, or resume one with the same settings. Any other folder is refused."""
        wanted, there = json.loads(json.dumps(description)), self.read(_SETTINGS)
        if there is None:
            if self.root.is_file() or self.root.files():
                raise StoreError(f"{self.root} is not empty and holds no training run. Choose another folder.")
            self.write(_SETTINGS, json.dumps(wanted, indent=1).encode())
        elif other := [name for name, value in wanted.items() if json.loads(there).get(name) != value]:
            raise StoreError(f"{self.root} holds a run that differs in {', '.join(other)}. Choose another folder.")

    def read(self, name: str) -> bytes | None:
        return None if self.root.is_file() else (self.root / name).read_if_present()

    def write(self, name: str, content: bytes) -> None:
        (self.root / name).write([content])

    def write_log(self, rows: Sequence[dict[str, float]]) -> None:
        log = pd.DataFrame(rows)
        self.write(_LOG, log.to_csv(index=False).encode())
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.plot(log["step"], log["psnr"], marker=".")
        axes.set(xlabel="step", ylabel="validation PSNR (dB)")
        figure.savefig(picture := io.BytesIO(), format="png")
        self.write("curve.png", picture.getvalue())

    def read_log(self) -> pd.DataFrame:
        return pd.read_csv(io.BytesIO((self.root / _LOG).read()))

    def progress(self, share: float) -> None:
        if self.report and (share == 1 or time.monotonic() - self.reported > _SECONDS_BETWEEN_REPORTS):
            self.reported = time.monotonic()
            self.report(share)


def progress_bar() -> Any:
    """A function that shows the share that is done."""
    bar = Progress("Training (%)", 100)
    return lambda share: bar.advance(100 * share - bar.done)

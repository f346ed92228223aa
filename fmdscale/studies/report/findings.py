"""Everything that a report says, before it is laid out."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
import xarray as xr

from fmdscale.errors import FmdscaleError
from fmdscale.kernels.gain import MIXES_CAPTURES
from fmdscale.progress import Progress
from fmdscale.studies.report.attention import Reason, attention, stored_concerns
from fmdscale.studies.report.measuring import Measured, measure
from fmdscale.studies.report.rerun import arguments_of, rerun_gain
from fmdscale.studies.report.stacks import ReportStack, choose, sample_each_configuration

MOST_RERUNS = 12


@dataclass(frozen=True)
class Findings:
    """What was measured in a source's stacks, and which of them need attention."""

    stacks: list[ReportStack]  # all of the source's
    results: Mapping[ReportStack, ReportStack]
    measured: dict[ReportStack, Measured]
    attention: dict[ReportStack, list[Reason]]

    def row(self, stack: ReportStack) -> dict[str, object]:
        found = self.measured[stack]
        return {
            "source": stack.file,
            "captures": stack.shape[1],
            **found.figures,
            "psnr_gain": found.gain.decibels,
            "worth": found.gain.worth,
            "attention": " ".join(reason.text for reason in self.attention.get(stack, ())),
            "failure": found.failure,
        }

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([{"group": stack.group, **stack.labels, **self.row(stack)} for stack in self.measured])


def _rerun_some(measured: Mapping[ReportStack, Measured], results: Mapping[ReportStack, ReportStack]) -> None:
    """Give a gain to a few stacks that have none, since each costs two runs of the method."""
    lacking = [stack for stack, found in measured.items() if found.gain.withheld and not found.failure]
    arguments = {stack: repeat for stack in lacking if (repeat := arguments_of(results[stack].recipe))}
    chosen = sample_each_configuration(arguments, MOST_RERUNS)
    progress = Progress("Running the method again to score it", len(chosen))
    for stack in chosen:
        try:
            is_still = measured[stack].gain.withheld == MIXES_CAPTURES
            gain = rerun_gain(stack, results[stack], arguments[stack], is_still)
            if results[stack].recipe or not gain.withheld:
                measured[stack].gain = gain
        except FmdscaleError as error:  # the excerpt can reach into shards that nothing else has read
            measured[stack].failure = str(error)
        progress.advance()


def examine(
    stacks: list[ReportStack],
    results: Mapping[ReportStack, ReportStack],
    result_groups: Mapping[str, xr.Dataset],
    most: int,
) -> Findings:
    stored = stored_concerns(result_groups, results)
    chosen = choose(stacks, most, stored, results)
    measured = measure(chosen, results)
    _rerun_some(measured, results)
    absent = set(chosen) - set(measured)
    stacks = [stack for stack in stacks if stack not in absent]
    missing = [stack for stack in stacks if stack not in results] if results else []
    return Findings(stacks, results, measured, attention(measured, stored, missing))

"""Saving a command's result, and saying what was done."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fmdscale.cli.display import say
from fmdscale.cli.options import Saving
from fmdscale.errors import StoreError

if TYPE_CHECKING:
    import xarray as xr

    from fmdscale.saving.engine import Outcome


def report_outcome(outcome: "Outcome", target: str) -> None:
    """Print the stacks that failed, and how many blocks were written and kept."""
    from fmdscale.io.storage.location import redact
    from fmdscale.messages import failure_lines, plural

    for line in failure_lines(outcome.failed):
        say(f"Left out {line}")
    kept = f", and kept {outcome.kept:,} from an earlier run" if outcome.kept else ""
    say(f"{redact(target)}: wrote {plural(outcome.written, 'block')}{kept}.")


def write_result(groups: Mapping[str, "xr.Dataset"], target: str, saving: Saving) -> "Outcome | None":
    """Save the datasets with the command's options and report it. A dry run only describes that, and gives None."""
    from fmdscale.messages import plural
    from fmdscale.saving.engine import run_job
    from fmdscale.saving.save import describe_saving, sink_for

    sink = sink_for(groups, target, saving.dtype, saving.format, saving.overwrite, saving.replace)
    if saving.dry_run:
        print(*describe_saving(sink), sep="\n")
        return None
    outcome = run_job(sink, saving.skip_failed)
    report_outcome(outcome, target)
    if saving.dtype:
        say(f"Rounded to {saving.dtype}, which clipped {plural(outcome.clipped, 'pixel')}.")
    return outcome


def fail_if_incomplete(outcome: "Outcome | None") -> None:
    """Raise if ``--skip-failed`` left stacks out, so that the exit status is not 0."""
    if outcome and outcome.failed:
        raise StoreError(
            f"The target lacks the stacks that failed: {len(outcome.failed)}. Any earlier version of them is kept."
        )

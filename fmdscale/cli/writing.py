"""Saving a command's result, and saying what was done."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fmdscale.cli.display import say
from fmdscale.cli.options import Writing

if TYPE_CHECKING:
    import xarray as xr

    from fmdscale.jobs.store_writer import Outcome


def report_outcome(outcome: "Outcome", target: str) -> None:
    from fmdscale.io.location import redact
    from fmdscale.jobs.summary import plural

    for stack, cause in outcome.failed.items():
        say(f"Left out {cause if cause.startswith(stack) else f'{stack}: {cause}'}")
    kept = f", and kept {outcome.kept:,} that were finished" if outcome.kept else ""
    say(f"{redact(target)}: wrote {plural(outcome.written, 'block')}{kept}.")


def write_result(groups: Mapping[str, "xr.Dataset"], target: str, writing: Writing) -> "Outcome | None":
    """None after a dry run."""
    from fmdscale.io.location import Location
    from fmdscale.jobs.estimate import describe_work
    from fmdscale.jobs.save import save

    if writing.dry_run:
        print(*describe_work(groups, Location.of(target), writing.overwrite), sep="\n")
        return None
    outcome = save(groups, target, overwrite=writing.overwrite, skip_failed=writing.skip_failed)
    report_outcome(outcome, target)
    return outcome

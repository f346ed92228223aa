"""The errors with which a run refuses a target or leaves it unfinished.

Each names the cause and the ways on, and says what a way on would delete.
"""

from collections.abc import Collection, Mapping

from fmdscale.errors import StoreError
from fmdscale.io.storage.location import Location
from fmdscale.messages import failure_lines, first_and_more, list_briefly


def needs_overwrite(cause: str) -> StoreError:
    """The target cannot take this result beside what it holds."""
    return StoreError(f"{cause} Choose another target, or overwrite it (--overwrite), which deletes what it holds.")


def another_job(target: Location) -> StoreError:
    """The target is ours, but was made from another source or in another way."""
    return needs_overwrite(
        f"{target} holds the result of another job: the source's path, the settings, the selected frames, "
        "the output's format or type, or the version of fmdscale differ."
    )


def not_ours(target: Location, cause: str = "exists, and fmdscale has no record of writing it") -> StoreError:
    """The target may be the user's own file or folder, which not even ``overwrite`` deletes."""
    return StoreError(f"{target} {cause}, so it is never overwritten. Choose another target.")


def taken_over(target: Location, is_gone: bool) -> StoreError:
    """This run's claim on the target was replaced, or has gone, while the run was writing."""
    if is_gone:
        return StoreError(f"{target} was moved or deleted while this run was writing it.")
    return StoreError(f"Another run has taken over {target}. Let that one end first.")


def unfinished(
    target: Location, failed: Mapping[str, str], can_skip: bool, unreplaced: Collection[str] = ()
) -> StoreError:
    """Stacks have failed, for these causes. Finishing without them would delete the ``unreplaced`` results."""
    remedy = "Correct that and run the same command again, which resumes"
    if unreplaced:
        remedy += (
            f". --skip-failed does not finish this run, since it would delete {first_and_more(sorted(unreplaced))} "
            "with nothing in its place. To go on without the failed stacks, choose another target; "
            "or leave them out (--select) and overwrite, which deletes their earlier results"
        )
    elif can_skip:
        remedy += ", or finish without the failed stacks (--skip-failed)"
    causes = list_briefly(failure_lines(failed))
    return StoreError(f"{causes}\nThe run is unfinished, and {target} has lost nothing. {remedy}.")


def stacks_left_unchanged(target: Location, reasons: Mapping[str, str]) -> StoreError:
    """The run has finished but for these stacks, which would have replaced data that cannot be made again."""
    return StoreError(
        f"{list_briefly(failure_lines(reasons))}\n"
        f"{target} keeps what it held for {'this' if len(reasons) == 1 else 'these'}, and has any new stacks. "
        "To keep both versions, choose another target. --replace writes the new version, and deletes the stored one; "
        "--overwrite deletes all that is stored."
    )

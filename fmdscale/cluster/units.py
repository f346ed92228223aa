"""Cutting a task graph into units: each output together with the tasks that only it needs.

A block is then read, processed and written in one task. Its pixels never wait in memory or move
between workers, and the scheduler sees one task a shard.
"""

import pickle
import traceback
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fmdscale.cluster.dask_internals import constant_of, dependencies, run_tasks
from fmdscale.errors import FmdscaleError

_MOST_TASKS = 48  # so that a wide reduction still spreads over the workers
_MOST_COPIED_BYTES = 2**15  # a constant such as a row of labels is cheaper to copy into each unit than to share


@dataclass(frozen=True)
class Failure:
    """An exception that a task returns in place of its result, so that one bad stack does not stop the others."""

    error: Exception

    def __str__(self) -> str:
        expected = isinstance(self.error, FmdscaleError)
        return str(self.error) if expected else f"{type(self.error).__name__}: {self.error}"

    def portable(self) -> "Failure":
        """A copy that can be pickled and sent from a worker, which not every exception can."""
        try:
            return Failure(pickle.loads(pickle.dumps(self.error)))
        except Exception:
            return Failure(FmdscaleError(str(self)))


@dataclass(eq=False)
class Unit:
    """Dask tasks that run as one. It gives the result of ``key``, from the results of the keys in ``inputs``."""

    key: Hashable
    tasks: dict[Any, Any] = field(default_factory=dict, repr=False)
    inputs: list[Any] = field(default_factory=list, repr=False)


class TaskBatch(NamedTuple):
    """The units that are submitted together. Their number is bounded, and with it the scheduler's memory."""

    units: list[Unit]
    outputs: dict[Any, Callable[[Any], None]]  # the function that takes each result, by key
    persisted: dict[Any, Any]  # the futures of inputs that the cluster holds already


def run_unit(unit: Unit, *inputs: Any) -> Any:
    """Run a unit's tasks on this thread. If one raises, or an input has failed, the result is a `Failure`."""
    if failure := next((value for value in inputs if isinstance(value, Failure)), None):
        return failure
    try:
        return run_tasks(unit.tasks, unit.key, dict(zip(unit.inputs, inputs, strict=True)))
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:  # or each failure would keep its block in memory
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        del inputs
        return Failure(error)


def _needs(graph: Mapping[Any, Any], outputs: Sequence[Any], given: Collection[Any]) -> dict[Any, set[Any]]:
    """Each task's dependencies, with every task after all of its own: depth first, output by output."""
    needs: dict[Any, set[Any]] = {key: set() for key in given}
    keys = {*graph, *given}
    pending: list[tuple[Any, set[Any] | None]] = [(key, None) for key in reversed(outputs)]
    while pending:
        key, needed = pending.pop()
        if needed is not None:
            needs[key] = needed
        elif key not in needs:
            needed = dependencies([graph[key]], keys)
            pending += [(key, needed), *((other, None) for other in needed if other not in needs)]
    return needs


def _is_small_constant(task: Any) -> bool:
    return (constant := constant_of(task)) is not None and constant.nbytes <= _MOST_COPIED_BYTES


def cut_units(graph: Mapping[Any, Any], outputs: Sequence[Any], given: Collection[Any] = ()) -> list[Unit]:
    """Cut a graph into units, in an order in which they can run. The ``given`` keys are computed already."""
    needs = _needs(graph, outputs, given)
    users: dict[Any, set[Any]] = {key: set() for key in needs}
    units: dict[Any, Unit] = {}
    for key in reversed(needs):
        if users[key] and key not in given and _is_small_constant(graph[key]):
            for user in users[key]:
                units[user].tasks[key] = graph[key]
            continue
        owner = next(iter(users[key])) if len(users[key]) == 1 else key
        if owner == key or key in given or len(units[owner].tasks) >= _MOST_TASKS:
            owner = key
            for user in users[key]:
                units[user].inputs.append(key)
        if key not in given:
            units.setdefault(owner, Unit(owner)).tasks[key] = graph[key]
        for dependency in needs[key]:
            users[dependency].add(owner)
    return list(reversed(units.values()))

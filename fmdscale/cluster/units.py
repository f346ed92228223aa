"""Cutting a task graph into units: each output together with the tasks that only it needs.

A block is then read, processed and written in one task. Its pixels never wait in memory or move
between workers, and the scheduler sees one task a shard.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dask.core

from fmdscale.errors import FmdscaleError

_MOST_TASKS = 48  # so that a wide reduction still spreads over the workers


@dataclass(frozen=True)
class Failure:
    """Stands in for a result, so that one bad stack does not stop the others."""

    error: Exception

    def __str__(self) -> str:
        expected = isinstance(self.error, FmdscaleError)
        return str(self.error) if expected else f"{type(self.error).__name__}: {self.error}"


@dataclass(eq=False)
class Unit:
    key: Hashable
    tasks: dict[Any, Any] = field(default_factory=dict, repr=False)
    inputs: list[Any] = field(default_factory=list, repr=False)


def run_unit(unit: Unit, *inputs: Any) -> Any:
    if failure := next((value for value in inputs if isinstance(value, Failure)), None):
        return failure
    try:
        return dask.core.get(unit.tasks, [unit.key], dict(zip(unit.inputs, inputs, strict=True)))[0]
    except Exception as error:
        return Failure(error)


def _needs(graph: Mapping[Any, Any], outputs: Sequence[Any]) -> dict[Any, set[Any]]:
    """Each task's dependencies, with every task after all of its own: depth first, output by output."""
    needs: dict[Any, set[Any]] = {}
    pending: list[tuple[Any, set[Any] | None]] = [(key, None) for key in reversed(outputs)]
    while pending:
        key, dependencies = pending.pop()
        if dependencies is not None:
            needs[key] = dependencies
        elif key not in needs:
            dependencies = dask.core.get_dependencies(graph, key)
            pending += [(key, dependencies), *((other, None) for other in dependencies if other not in needs)]
    return needs


def cut_units(graph: Mapping[Any, Any], outputs: Sequence[Any]) -> list[Unit]:
    """Units in an order in which they can run."""
    needs = _needs(graph, outputs)
    users: dict[Any, set[Any]] = {key: set() for key in needs}
    units: dict[Any, Unit] = {}
    sizes: Counter[Any] = Counter()
    for key in reversed(needs):
        owner = next(iter(users[key])) if len(users[key]) == 1 else key
        if sizes[owner] >= _MOST_TASKS:
            owner = key
        if owner == key:
            units[key] = Unit(key)
            for user in users[key]:
                units[user].inputs.append(key)
        units[owner].tasks[key] = graph[key]
        sizes[owner] += 1
        for dependency in needs[key]:
            users[dependency].add(owner)
    return list(reversed(units.values()))

"""Laying the findings out as HTML. Every list on the page has a limit, and says so when it is reached."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import xarray as xr

from fmdscale import __version__
from fmdscale.datasets import describe_groups, describe_layout
from fmdscale.messages import plural
from fmdscale.progress import Progress
from fmdscale.studies.report import illustrations, measuring, series
from fmdscale.studies.report.findings import MOST_RERUNS, Findings
from fmdscale.studies.report.stacks import Configuration, ReportStack, by_configuration, evenly

SIGNATURE = "<!DOCTYPE html><!-- fmdscale report -->"

_MOST_FLAGGED = 40
_MOST_ROWS = 200
_MOST_SECTIONS = 12
_MOST_GROUPS = 12


@dataclass(frozen=True)
class _Row:
    """A configuration in the table."""

    name: str
    stacks: int
    measured: int
    flagged: int
    medians: Mapping[Any, float]
    anchor: str | None


def _number(value: float, style: str = ".3g") -> str:
    if not np.isfinite(value):
        return "\N{EN DASH}"
    return format(value, "z,.0f" if style == ".3g" and 999.5 <= abs(value) < 1e7 else style)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, plural=plural)
    return environment.get_template("page.html")


def _examples(findings: Findings) -> dict[Configuration, ReportStack]:
    """A stack to show for each configuration that gets a section: those with a result if any has, the gravest first."""
    readable = dict.fromkeys(stack for stack, found in findings.measured.items() if found.frames)
    readable = dict.fromkeys(stack for stack in readable if stack in findings.results) or readable
    flagged = by_configuration(stack for stack in findings.attention if stack in readable)
    others = [members for key, members in by_configuration(readable).items() if key not in flagged]
    chosen = list(flagged.values())[:_MOST_SECTIONS]
    chosen += evenly(others, _MOST_SECTIONS - len(chosen))
    return {members[0].configuration: members[0] for members in chosen}


def _section(stack: ReportStack, peers: Sequence[ReportStack], findings: Findings) -> dict[str, Any]:
    found = findings.measured[stack]
    # Stacks of another length were read at other captures, and their lines would have gaps.
    alike = [findings.measured[peer] for peer in peers if peer.shape == stack.shape and findings.measured[peer].frames]
    return {
        "stack": stack,
        "found": found,
        "shown": illustrations.illustrate(stack, None if found.failure else findings.results.get(stack)),
        "charts": illustrations.charts_of(stack, alike),
        "lines": min(len(alike), illustrations.MOST_LINES),
    }


def render(
    title: str, groups: Mapping[str, xr.Dataset], results: Mapping[str, xr.Dataset], findings: Findings, defects: str
) -> str:
    everything, measured, flagged = map(by_configuration, (findings.stacks, findings.measured, findings.attention))
    examples = _examples(findings)
    anchors = {key: f"configuration-{i}" for i, key in enumerate(examples, 1)}
    names = {key: f"{key[1]} ({key[0]})" if len(groups) > 1 else key[1] for key in everything}

    def row(key: Configuration) -> _Row:
        medians = pd.DataFrame(map(findings.row, measured[key])).select_dtypes("number").dropna(axis=1, how="all")
        counts = len(everything[key]), len(measured[key]), len(flagged.get(key, ()))
        return _Row(names[key], *counts, medians.median().to_dict(), anchors.get(key))

    sections, progress = {}, Progress("Drawing", len(examples))
    for key, stack in examples.items():
        sections[key] = _section(stack, measured[key], findings)
        progress.advance()
    listed = sorted(measured, key=lambda key: (key not in flagged, key not in examples))[:_MOST_ROWS]
    recipe = [line for line in describe_layout(dict(list(results.items())[:1])) if line.startswith("made by")]
    return SIGNATURE + _template().render(
        title=title,
        version=__version__,
        findings=findings,
        frames=sum(stack.shape[0] * stack.shape[1] for stack in findings.stacks),
        configurations=len(everything),
        groups=len(groups),
        contents=list(describe_groups(dict(list(groups.items())[:_MOST_GROUPS]))),
        most_groups=_MOST_GROUPS,
        recipe=recipe,
        defects=defects,
        kinds=Counter(kind for reasons in findings.attention.values() for kind in {one.kind for one in reasons}),
        flagged=list(findings.attention.items())[:_MOST_FLAGGED],
        rows=[row(key) for key in listed],
        sections=sections,
        names=names,
        anchors=anchors,
        limits=measuring,
        most_reruns=MOST_RERUNS,
        trace_side=series.TRACE_SIDE,
        nan=np.nan,
    )

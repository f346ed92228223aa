"""A source's stacks: listing them, pairing them with a result's, and choosing a sample. Nothing here reads a pixel."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from fmdscale.datasets import captures_of, main_images, sources_of
from fmdscale.lineage import Step, lineage_of
from fmdscale.ops.images import labelled
from fmdscale.schema import FOV_DIMS, FRAME_DIMS, SERIES_DIMS, block_shape, describe_stack, stack_dims

Item = TypeVar("Item")
Configuration = tuple[str, str]  # a group, and every label but the FOV


@dataclass(frozen=True, eq=False)
class ReportStack:
    """One stack of a source or a result: its labels, its size, and the way to its pixels."""

    group: str
    labels: dict[str, Any]
    shape: tuple[int, ...]  # planes, captures, y, x
    images: xr.Variable  # of the whole group
    position: dict[str, int]
    file: str  # that it came from, if that is known
    pixel_size: float  # in micrometres along x; NaN if it is unknown
    recipe: Sequence[Step]  # what made it

    @property
    def name(self) -> str:
        return describe_stack(self.labels)

    @property
    def configuration(self) -> Configuration:
        labels = [
            str(label) if dim in FOV_DIMS else f"{dim} {label}" for dim, label in self.labels.items() if dim != "fov"
        ]
        return self.group, " / ".join(labels) or "images"

    def frames(self) -> xr.DataArray:
        """Lazy ``(z, capture, y, x)``, without the padding of a ragged archive."""
        frames = self.images.isel({**self.position, "capture": slice(self.shape[1])}, missing_dims="ignore")
        frames = frames.set_dims((*SERIES_DIMS, *FRAME_DIMS))
        return xr.DataArray(frames if frames.chunks else frames.chunk(block_shape(frames.sizes)))


def with_frame_numbers(frames: xr.DataArray) -> xr.DataArray:
    """Label planes and captures, so that a noise model in pieces also holds for a part of them.

    They count from 1, since labels from 0 pass for mere positions.
    """
    return frames.assign_coords({dim: np.arange(frames.sizes[dim]) + 1 for dim in SERIES_DIMS})


def list_stacks(groups: Mapping[str, xr.Dataset]) -> list[ReportStack]:
    stacks = []
    for group, dataset in groups.items():
        images = labelled(main_images(dataset))
        dims = stack_dims(images.dims)
        captures = captures_of(images).transpose(*dims).values
        chosen = {dim: images[dim].item() for dim in (*FOV_DIMS, "channel") if dim in set(images.coords) - set(dims)}
        labels = {dim: images[dim].values.tolist() for dim in dims}
        files = sources_of(images, dict(zip(dims, captures.shape, strict=True)))
        sizes = images.coords.variables.get("pixel_size", xr.Variable((), np.nan))
        made = lineage_of(images) if images.chunks else None
        recipe = [*(images.attrs.get("recipe", ()) if made.is_tracked else ()), *made.steps] if made else []
        order = stack_dims([*chosen, *dims])
        for place in map(tuple, np.argwhere(captures > 0).tolist()):
            position = dict(zip(dims, place, strict=True))
            own = chosen | {dim: labels[dim][at] for dim, at in position.items()}
            shape = images.sizes.get("z", 1), int(captures[place]), images.sizes["y"], images.sizes["x"]
            size = float(sizes.isel(position, missing_dims="ignore").values.flat[0])
            own = {dim: own[dim] for dim in order}
            stacks.append(ReportStack(group, own, shape, images.variable, position, str(files[place]), size, recipe))
    return stacks


def pair(
    sources: Sequence[ReportStack], results: Sequence[ReportStack], named_after_files: bool
) -> dict[ReportStack, ReportStack]:
    """Each source stack that has a result, which is a stack of the same labels and shape.

    A label that all stacks share is not compared if one side lacks it, or if the result's comes from its file's name.
    """

    def tells_apart(dim: str) -> bool:
        counts = [len({stack.labels[dim] for stack in side if dim in stack.labels}) for side in (sources, results)]
        return max(counts) > 1 or (min(counts) == 1 and not named_after_files)

    dims = list(filter(tells_apart, {dim for stack in (*sources, *results) for dim in stack.labels}))

    def key(stack: ReportStack) -> tuple[Any, ...]:
        return stack.shape, *(str(stack.labels.get(dim)) for dim in dims)

    counts = Counter(map(key, results))  # where labels repeat, nothing says which result is whose
    by_key = {key(result): result for result in results if counts[key(result)] == 1}
    return {source: by_key[key(source)] for source in sources if key(source) in by_key}


def by_configuration(stacks: Iterable[ReportStack]) -> dict[Configuration, list[ReportStack]]:
    members = defaultdict(list)
    for stack in stacks:
        members[stack.configuration].append(stack)
    return dict(members)


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    """At even steps from the first to the last."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def sample_each_configuration(stacks: Iterable[ReportStack], most: int) -> list[ReportStack]:
    """Choose up to ``most`` stacks, equally from each configuration. A small one's unused share goes to the rest."""
    configurations = sorted(evenly(list(by_configuration(stacks).values()), most), key=len)
    chosen: list[ReportStack] = []
    for done, members in enumerate(configurations):
        chosen += evenly(members, (most - len(chosen)) // (len(configurations) - done))
    return chosen


def choose(
    stacks: Sequence[ReportStack], most: int, flagged: Collection[ReportStack], paired: Collection[ReportStack]
) -> list[ReportStack]:
    """Up to half from those already flagged, then from those that have a result, then from the rest."""
    chosen: set[ReportStack] = set()
    for pool, limit in ((flagged, most // 2), (paired, most), (stacks, most)):
        others = (stack for stack in pool if stack not in chosen)
        chosen.update(sample_each_configuration(others, limit - len(chosen)))
    return [stack for stack in stacks if stack in chosen]

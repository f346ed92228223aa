"""The FMD data set's folders of PNG files: ``Confocal_BPAE_B/{raw,avg2,avg4,avg8,avg16,gt}/FOV/``."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import imagecodecs
import numpy as np
import xarray as xr

from fmdscale.cluster.schedulers import own_cores
from fmdscale.datasets import stored_dtype
from fmdscale.errors import InputError
from fmdscale.io.sources.catalogue import TEST_SET
from fmdscale.io.storage.location import Location
from fmdscale.kernels.threads import parallel_map
from fmdscale.lineage import lineage_of
from fmdscale.messages import plural
from fmdscale.ops.averaging import average, ground_truth
from fmdscale.progress import note
from fmdscale.saving.files.fields import Field, Variable
from fmdscale.saving.files.names import marks_apart, safe_name
from fmdscale.saving.files.pieces import Part
from fmdscale.saving.files.plan import Bundle, Output, Sizes, Step, store
from fmdscale.schema import FOV_DIMS, FRAME_DIMS

_LEVELS = (2, 4, 8, 16)
_TRUTH = "gt"


def png_type(images: xr.DataArray, dtype: np.dtype[Any] | None) -> np.dtype[Any]:
    if dtype is None:  # masking an archive's integers as floats changed no value
        dtype = images.dtype if lineage_of(images).captures is None else stored_dtype(images)
    if dtype.name not in ("uint8", "uint16"):
        raise InputError(f"FMD's PNG files cannot hold {dtype}. Round to uint8 or uint16 (--dtype).")
    return np.dtype(dtype.name)


def _derived(raw: Variable) -> list[Variable]:
    """The other noise levels and the ground truth, each named as its folder."""
    images, captures = raw.images, raw.images.sizes.get("capture", 1)
    if others := [dim for dim in images.dims if dim not in (*FOV_DIMS, "level", "channel", "capture", *FRAME_DIMS)]:
        raise InputError(f"The FMD layout has no place for the dimension {others[0]}. Choose another format.")
    levels = {}
    if "level" not in images.dims:  # the test set brings its own averages
        levels = {f"avg{n}": average(images, n, "circular") for n in _LEVELS if n <= captures}
        levels |= {_TRUTH: ground_truth(images)} if captures > 1 else {}
        if captures < _LEVELS[-1]:
            note(f"Left out the averages of more than {plural(captures, 'capture')}, since no stack has more.")
    if "reference" in raw.dataset and images.name != "reference":
        levels[_TRUTH] = raw.dataset["reference"]
    return [Variable(array.to_dataset(name=name), name, raw.group, raw.dtype) for name, array in levels.items()]


def _write_frames(root: Location, paths: Sequence[Sequence[str]], parts: Sequence[Part]) -> Sizes:
    frames = np.ascontiguousarray(parts[0].frames()[:, 0])
    encoded = parallel_map(lambda frame: bytes(imagecodecs.png_encode(frame)), list(frames), own_cores())
    # Padding has paths, but no frames.
    return store(root, ((path, content) for own, content in zip(paths, encoded, strict=False) for path in own))


def _cell(field: Field, channel: str) -> tuple[str, ...]:
    """FMD keeps each channel as a sample of its own: ``BPAE_B``."""
    return *(str(field.labels.get(dim, "unknown")) for dim in ("modality", "sample")), *filter(None, [channel])


def _paths(raw: Field, folder: str, cell: str, captures: range) -> list[list[str]]:
    """For each capture, the files that hold it."""
    count = max(raw.captures.values())
    if "level" in raw.place:  # the test set repeats the ground truth for each capture
        numbers = [range(count)] if folder == _TRUTH else [[capture] for capture in captures]
        return [[f"{TEST_SET}/{folder}/{cell}_{number + 1}.png" for number in own] for own in numbers]
    names = [f"avg{count}"] if folder == _TRUTH else [f"{capture:04}" for capture in captures]
    return [[f"{cell}/{folder}/{safe_name(raw.labels.get('fov', 1))}/{name}.png"] for name in names]


def _output(levels: dict[str, Field], cells: dict[tuple[str, ...], str], root: Location) -> Output:
    raw, steps = next(iter(levels.values())), []
    paths: list[str] = []
    for folder, field in levels.items():
        for piece in field.pieces():
            own = _paths(raw, folder, cells[_cell(field, field.header.channels[piece.channel])], piece.captures)
            steps.append(Step(field, [piece], partial(_write_frames, root, own)))
            paths += chain.from_iterable(own)
    # The levels share the blocks that they read. In this order each is soon let go.
    return Output(raw.subject, paths, [Bundle(sorted(steps, key=lambda step: step.pieces[0].captures.start))])


def _scene(field: Field) -> tuple[Any, ...]:
    return field.variable.group, *(field.labels.get(dim) for dim in FOV_DIMS)


def fmd_outputs(fields: Sequence[Field], root: Location) -> list[Output]:
    scenes: dict[tuple[Any, ...], dict[str, Field]] = {}
    for field in fields:
        averaged = field.labels["level"] if "level" in field.place else 1
        scenes.setdefault(_scene(field), {})["raw" if averaged == 1 else safe_name(f"avg{averaged}")] = field
    for level in (level for raw in dict.fromkeys(field.variable for field in fields) for level in _derived(raw)):
        for field in (field for field in level.fields() if _scene(field) in scenes):
            scenes[_scene(field)][str(level.images.name)] = field
    every = (field for levels in scenes.values() for field in levels.values())
    keys = list(dict.fromkeys(_cell(field, channel) for field in every for channel in field.header.channels))
    names = [safe_name("_".join(key)) for key in keys]
    marks = marks_apart(names, list(map(str, keys)))
    cells = {key: name + mark for key, name, mark in zip(keys, names, marks, strict=True)}
    return [_output(levels, cells, root) for levels in scenes.values()]

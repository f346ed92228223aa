"""The FMD data set's folders of PNG files: ``Confocal_BPAE_B/{raw,avg2,avg4,avg8,avg16,gt}/FOV/``."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
import xarray as xr

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError
from fmdscale.io.location import Location
from fmdscale.jobs.exports.fields import Field, Variable
from fmdscale.jobs.exports.names import marks_apart, safe_name
from fmdscale.jobs.exports.pieces import Part
from fmdscale.jobs.exports.plan import Bundle, Output, Sizes, Step, store
from fmdscale.jobs.progress import note
from fmdscale.jobs.summary import plural, stored_dtype
from fmdscale.kernels.threads import spread
from fmdscale.lineage import lineage_of
from fmdscale.ops.averaging import average, ground_truth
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
    if others := [str(dim) for dim in images.dims if dim not in (*FOV_DIMS, "channel", "capture", *FRAME_DIMS)]:
        raise InputError(
            f"The FMD layout has no place for the dimension {others[0]} of {raw.group}. "
            "Choose another format, or another group (--group)."
        )
    levels = {f"avg{n}": average(images, n, "circular") for n in _LEVELS if n <= captures}
    if "reference" in raw.dataset and images.name != "reference":
        levels[_TRUTH] = raw.dataset["reference"]
    elif captures > 1:
        levels[_TRUTH] = ground_truth(images)
    if captures < _LEVELS[-1]:
        note(f"Left out the averages of more than {plural(captures, 'capture')}, since no stack has more.")
    return [Variable(array.to_dataset(name=name), name, raw.group, raw.dtype) for name, array in levels.items()]


def _write_frames(root: Location, paths: Sequence[str], parts: Sequence[Part]) -> Sizes:
    frames = parts[0].frames()[:, 0]
    encoded = spread(
        lambda frame: bytes(imagecodecs.png_encode(np.ascontiguousarray(frame))), list(frames), own_cores()
    )
    return store(root, zip(paths, encoded, strict=False))  # padding has a path, but no frame


def _cell(field: Field, channel: str) -> tuple[str, ...]:
    """FMD keeps each channel as a sample of its own: ``BPAE_B``."""
    return *(str(field.labels.get(dim, "unknown")) for dim in ("modality", "sample")), *filter(None, [channel])


def _output(raw: Field, derived: Sequence[Field], folders: dict[tuple[str, ...], str], root: Location) -> Output:
    steps, paths, captures = [], [], max(raw.captures.values())
    for field in (raw, *derived):
        level = "raw" if field is raw else field.variable.images.name
        for piece in field.pieces():
            cell = folders[_cell(field, field.header.channels[piece.channel])]
            names = [f"avg{captures}"] if level == _TRUTH else [f"{capture:04}" for capture in piece.captures]
            own = [f"{cell}/{level}/{safe_name(raw.labels.get('fov', 1))}/{name}.png" for name in names]
            steps.append(Step(field, [piece], partial(_write_frames, root, own)))
            paths += own
    # The levels share the blocks that they read. In this order each is soon let go.
    return Output(raw.subject, paths, [Bundle(sorted(steps, key=lambda step: step.pieces[0].captures.start))])


def fmd_outputs(fields: Sequence[Field], root: Location) -> list[Output]:
    derived: dict[str, list[Field]] = {field.view: [] for field in fields}
    for variable in dict.fromkeys(field.variable for field in fields):
        for field in (field for level in _derived(variable) for field in level.fields()):
            derived.get(field.view, []).append(field)
    every = [*fields, *(field for levels in derived.values() for field in levels)]
    cells = list(dict.fromkeys(_cell(field, channel) for field in every for channel in field.header.channels))
    names = [safe_name("_".join(cell)) for cell in cells]
    marks = marks_apart(names, list(map(str, cells)))
    folders = {cell: name + mark for cell, name, mark in zip(cells, names, marks, strict=True)}
    return [_output(field, derived[field.view], folders, root) for field in fields]

"""The sink for the FMD data set's folders of PNG files: ``Confocal_BPAE_B/{raw,avg2,avg4,avg8,avg16,gt}/FOV/``."""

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
from fmdscale.kernels.threads import parallel_map
from fmdscale.lineage import lineage_of
from fmdscale.messages import plural
from fmdscale.ops.averaging import average, ground_truth
from fmdscale.progress import note
from fmdscale.saving.blocks import Stacks
from fmdscale.saving.files.fields import Field, fields_of
from fmdscale.saving.files.folder import Folder
from fmdscale.saving.files.names import marks_apart, safe_name
from fmdscale.saving.files.pieces import Piece
from fmdscale.saving.files.plan import Bundle, Output, Site, Step, Written, store
from fmdscale.schema import FOV_DIMS, FRAME_DIMS

_LEVELS = (2, 4, 8, 16)
_TRUTH = "gt"


def _derived(raw: Stacks, dataset: xr.Dataset) -> list[Stacks]:
    """The other noise levels and the ground truth, each named as its folder."""
    images, captures = raw.labelled, raw.labelled.sizes.get("capture", 1)
    if others := [dim for dim in images.dims if dim not in (*FOV_DIMS, "level", "channel", "capture", *FRAME_DIMS)]:
        raise InputError(f"The FMD layout has no place for the dimension {others[0]}. Choose another format.")
    levels = {}
    if "level" not in images.dims:  # the test set brings its own averages
        levels = {f"avg{n}": average(images, n, "circular") for n in _LEVELS if n <= captures}
        levels |= {_TRUTH: ground_truth(images)} if captures > 1 else {}
        if captures < _LEVELS[-1]:
            note(f"Left out the averages of more than {plural(captures, 'capture')}, since no stack has more.")
    if "reference" in dataset and images.name != "reference":
        levels[_TRUTH] = dataset["reference"]
    return [
        Stacks(own.rename(name), raw.group, None if own.dtype == raw.dtype else raw.dtype)
        for name, own in levels.items()
    ]


def _write_frames(paths: Sequence[Sequence[str]], site: Site, pieces: Sequence[Piece]) -> Written:
    frames = np.ascontiguousarray(pieces[0].frames()[:, 0])
    encoded = parallel_map(lambda frame: bytes(imagecodecs.png_encode(frame)), list(frames), own_cores())
    # Padding has paths, but no frames.
    return store(site.root, ((path, content) for own, content in zip(paths, encoded, strict=False) for path in own))


def _cell(field: Field, channel: str) -> tuple[str, ...]:
    """The parts of a top folder's name. FMD keeps each channel as a sample of its own: ``BPAE_B``."""
    return *(str(field.labels.get(dim, "unknown")) for dim in ("modality", "sample")), *filter(None, [channel])


def _paths(raw: Field, folder: str, cell: str, captures: range) -> list[list[str]]:
    """For each capture, the files that hold it."""
    count = max(raw.captures)
    if "level" in raw.stacks.dims:  # the test set repeats the ground truth for each capture
        numbers = [range(count)] if folder == _TRUTH else [[capture] for capture in captures]
        return [[f"{TEST_SET}/{folder}/{cell}_{number + 1}.png" for number in own] for own in numbers]
    names = [f"avg{count}"] if folder == _TRUTH else [f"{capture:04}" for capture in captures]
    return [[f"{cell}/{folder}/{safe_name(raw.labels.get('fov', 1))}/{name}.png"] for name in names]


def _output(levels: dict[str, Field], cells: dict[tuple[str, ...], str]) -> Output:
    raw, steps = next(iter(levels.values())), []
    paths: list[str] = []
    for folder, field in levels.items():
        for piece in field.pieces():
            own = _paths(raw, folder, cells[_cell(field, field.image.channels[piece.channel])], piece.captures)
            steps.append(Step(field, [piece], partial(_write_frames, own)))
            paths += chain.from_iterable(own)
    # The levels share the blocks that they read. In this order each is soon let go.
    return Output(raw, paths, [Bundle(sorted(steps, key=lambda step: step.pieces[0].captures.start))])


def _scene(field: Field) -> tuple[Any, ...]:
    return field.stacks.fov(field.rows[0])


class FmdFolder(Folder):
    """Writes each field of view as PNG files, with its averages and its ground truth."""

    kind = ("fmd", None)
    companions = ("reference",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        levels = [level for raw in self.variables for level in _derived(raw, self.datasets[raw.group])]
        self.variables += levels
        self.derived = [field for level in levels for field in fields_of(level, level.labelled.to_dataset())]

    def pixel_type(self, images: xr.DataArray) -> Any:
        dtype = self.dtype
        if dtype is None:  # masking an archive's integers as floats changed no value
            dtype = stored_dtype(images) if lineage_of(images).is_tracked else images.dtype
        if dtype.name not in ("uint8", "uint16"):
            raise InputError(f"FMD's PNG files cannot hold {dtype}. Round to uint8 or uint16 (--dtype).")
        return np.dtype(dtype.name)

    def outputs_of(self, fields: Sequence[Field]) -> list[Output]:
        scenes: dict[tuple[Any, ...], dict[str, Field]] = {}
        for field in fields:
            averaged = field.labels["level"] if "level" in field.stacks.dims else 1
            scenes.setdefault(_scene(field), {})["raw" if averaged == 1 else safe_name(f"avg{averaged}")] = field
        for field in (field for field in self.derived if _scene(field) in scenes):
            scenes[_scene(field)][field.stacks.name] = field
        every = (field for levels in scenes.values() for field in levels.values())
        keys = list(dict.fromkeys(_cell(field, channel) for field in every for channel in field.image.channels))
        names = [safe_name("_".join(key)) for key in keys]
        marks = marks_apart(names, list(map(str, keys)))
        cells = {key: name + mark for key, name, mark in zip(keys, names, marks, strict=True)}
        return [_output(levels, cells) for levels in scenes.values()]

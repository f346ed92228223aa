"""Correcting frames with a camera's maps, as a step before any estimate or denoising."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.dask_internals import constant_array
from fmdscale.datasets import main_images, stored_dtype
from fmdscale.errors import InputError
from fmdscale.io.camera_file import Camera as Camera
from fmdscale.io.camera_file import read_maps
from fmdscale.kernels.camera.correction import Typical, correct_frame, correction_tables
from fmdscale.kernels.camera.maps import CameraMaps
from fmdscale.kernels.camera.mismatch import Landmarks, check_maps
from fmdscale.kernels.types import Array, Floats
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.halos import mark_frame_by_frame
from fmdscale.ops.images import Images, finish, labelled, same_kind
from fmdscale.schema import FRAME_DIMS

Origin = Sequence[int] | None

STEP = "correct_camera"  # its name in a recipe
_PIXELS_PER_CHECK = 2**20


def _region(sensor: tuple[int, ...], frame: tuple[int, int], origin: Any) -> tuple[slice, slice]:
    sizes = f"The camera's maps are {sensor[0]}x{sensor[1]} and the frames {frame[0]}x{frame[1]}"
    if origin is None and sensor != frame:
        if sensor == frame[::-1]:
            raise InputError(f"{sizes}, so the maps are transposed. Swap their y and x.")
        if sensor[0] >= frame[0] and sensor[1] >= frame[1]:
            raise InputError(
                f"{sizes}. If the frames are a region of the sensor, give the row and column of their first pixel: "
                "origin=(Y, X) or --origin Y,X. If they are binned, record darks with that binning."
            )
        raise InputError(f"{sizes}. Record darks of the whole sensor, with the binning of the images.")
    corner = np.asarray((0, 0) if origin is None else origin)
    if corner.shape != (2,) or corner.dtype.kind not in "iu" or corner.min() < 0:
        raise InputError(f"origin is {origin!r}, but must be a row and a column of the sensor, counted from 0.")
    top, left = corner.tolist()
    if top + frame[0] > sensor[0] or left + frame[1] > sensor[1]:
        raise InputError(f"{sizes}, so from row {top} and column {left} they overhang. The origin is (y, x), from 0.")
    return slice(top, top + frame[0]), slice(left, left + frame[1])


def _correct(
    frames: Sequence[Array], tables: Sequence[Floats], typical: Typical, landmarks: Landmarks, out: Sequence[Floats]
) -> None:
    check_maps(frames[0], landmarks, typical)
    for frame, result in zip(frames, out, strict=True):
        correct_frame(frame, tables[0], typical, result)


@dataclass(frozen=True)
class _Correction:
    """A camera's maps, cut to the region of the frames and prepared for correcting them."""

    tables: Floats
    typical: Typical
    landmarks: Landmarks
    sha256: str

    @classmethod
    def of(cls, camera: Camera, frame: tuple[int, int], origin: Origin) -> "_Correction":
        sensor = read_maps(camera)
        region = _region(sensor.offset.shape, frame, origin)
        maps = CameraMaps(sensor.offset[region], sensor.variance[region], sensor.gain[region])
        digest = hashlib.sha256(repr(frame).encode())
        for values in (maps.offset, maps.variance, maps.gain):
            digest.update(np.ascontiguousarray(values, "<f4").data)
        if not np.isfinite(maps.offset + maps.variance + maps.gain).any():
            raise InputError("The camera's maps are NaN in the whole region of these frames. Check the origin.")
        return cls(*correction_tables(maps), Landmarks.of(maps), digest.hexdigest())

    def __call__(self, frames: xr.Variable) -> xr.Variable:
        # As a block of the graph, the tables go to each worker once. Inside the kernel they would go with each task.
        tables = self.tables if frames.chunks is None else constant_array(self.tables, f"camera-{self.sha256}")
        return map_frames(
            "correct_camera",
            partial(_correct, typical=self.typical, landmarks=self.landmarks),
            [Operand(frames, FRAME_DIMS), Operand(xr.Variable(("map", *FRAME_DIMS), tables), ("map", *FRAME_DIMS))],
            {dim: frames.sizes[dim] for dim in FRAME_DIMS},
            np.float32,
            batch=partial(max, _PIXELS_PER_CHECK // self.tables[0].size, 1),
        )


def corrected(images: xr.DataArray, camera: Camera | None, origin: Origin = None) -> xr.DataArray:
    """`correct_camera` for labelled images. With no camera, they come back as they are."""
    if camera is None:
        if origin is not None:
            raise InputError("An origin places the frames on a camera's maps, but there are none. Give the camera too.")
        return images
    correction = _Correction.of(camera, (images.sizes["y"], images.sizes["x"]), origin)
    step = {"operation": STEP, "sha256": correction.sha256}
    result = finish(correction(images.variable), images, None if images.name is None else str(images.name), step)
    result.encoding = {"stored_dtype": stored_dtype(images).name, "corrected": True}
    mark_frame_by_frame(result, correction, images.variable)
    return result


def is_corrected(images: xr.DataArray) -> bool:
    """Whether images come straight from `corrected`. They are floats, but ``stored_dtype`` tells their range."""
    return "corrected" in images.encoding


def correct_camera(images: Images, camera: Camera, *, origin: Origin = None, axes: str | None = None) -> Images:
    """Remove an sCMOS camera's fixed pattern, and repair its noisy and dead pixels, without denoising.

    Afterwards all pixels have the same offset and gain. A noisy pixel is pulled toward its neighbours, the more so the
    higher its read noise. This is the step that ``camera=`` adds to `denoise`.

    Args:
        images: The raw frames, in counts.
        camera: A Dataset from `calibrate_camera`, or anything that `open_camera` takes.
        origin: If the frames are a region of the sensor, the ``(y, x)`` of their first pixel, counted from 0.
        axes: A letter for each axis of an array that does not name them, such as ``"TCYX"``.

    Returns:
        float32 counts, at the mean offset and gain of the frame's pixels.

    Example:
        >>> import fmdscale as fs
        >>> camera = fs.simulate_camera((64, 64), offset=100, hot=0.01)
        >>> dark = fs.simulate("flat", photons=0, captures=1, shape=(64, 64), camera=camera).raw
        >>> bool(dark.max() > 300), bool(fs.correct_camera(dark, camera).max() < 130)
        (True, True)
    """
    result = corrected(labelled(images, axes=axes), camera, origin)
    return same_kind(result.drop_encoding(), images, axes)


def corrected_groups(
    groups: Mapping[str, xr.Dataset], camera: Camera | None, origin: Origin = None
) -> dict[str, xr.Dataset]:
    """A source's datasets, with the images that commands work on corrected."""
    if camera is None and origin is None:
        return dict(groups)
    return {
        name: dataset.assign({main_images(dataset).name: corrected(main_images(dataset), camera, origin).variable})
        for name, dataset in groups.items()
    }

"""Averaging the captures of a stack: running means, bins, and the mean of all."""

from functools import partial

import numpy as np
import xarray as xr

from fmdscale.errors import InputError, check_choice
from fmdscale.kernels import averaging
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.ops.blocks import Operand, blocks_along, map_frames
from fmdscale.ops.camera import Camera, Origin, corrected
from fmdscale.ops.halos import indices_of, overlapping
from fmdscale.ops.images import Images, finish, labelled, require_captures, same_kind
from fmdscale.ops.motion import aligned
from fmdscale.ops.rereading import read_again
from fmdscale.schema import FRAME_DIMS, block_shape

_STACK = ("capture", *FRAME_DIMS)


def stack_lengths(images: xr.DataArray) -> xr.Variable:
    """The number of captures in each stack. Stacks shorter than the longest are padded with frames of NaN."""
    if images.dtype.kind != "f" and images.chunks is None:
        return xr.Variable((), images.sizes["capture"])
    if images.chunks is not None and (captures := lineage_of(images).captures) is not None:
        return captures
    frames = read_again(images.variable, ["capture"])
    present = map_frames("present", averaging.is_present, [Operand(frames, FRAME_DIMS)], {}, bool)
    return map_frames("length", averaging.stack_length, [Operand(present, ["capture"])], {}, np.int64)


def _output_shape(frames: Array, held: Array, wanted: Array, length: Array) -> tuple[int, ...]:
    return wanted.shape[-1], *frames.shape[-2:]


def _average(images: xr.DataArray, n: int, mode: str) -> xr.DataArray:
    count = images.sizes["capture"]
    per_block = block_shape(images.sizes)["capture"] if images.chunks is not None else count
    total, step = (count // n, max(per_block // n, 1)) if mode == "bin" else (count, per_block)
    wanted, held = [np.arange(total)], [np.arange(count)]
    if per_block < count:
        wanted = [np.arange(start, min(start + step, total)) for start in range(0, total, step)]
        held = [averaging.captures_needed(some, n, mode, count) for some in wanted]
    frames = Operand(overlapping(images, {"capture": held}), _STACK)
    operands = [frames, indices_of("capture", held), indices_of("capture", wanted)]
    out = {"capture": tuple(map(len, wanted)), "y": images.sizes["y"], "x": images.sizes["x"]}
    kernel = partial(averaging.window_means, n=n, mode=mode)
    means = map_frames(
        "average",
        kernel,
        [*operands, Operand(stack_lengths(images))],
        out,
        np.float32,
        key=(n, mode),
        along=["capture"],
        shape=_output_shape,
    )
    captures = lineage_of(images).captures if images.chunks is not None else None
    if captures is not None:
        captures = captures // n if mode == "bin" else captures * (captures >= n)
    if mode == "bin" and "frame_interval" in images.coords:
        interval = images["frame_interval"].variable
        images = images.assign_coords(frame_interval=interval.copy(data=n * interval.data))
    if mode == "bin" and "captures" in images.coords:
        images = images.assign_coords(captures=images["captures"].variable // n)
    return finish(means, images, "average", {"operation": "average", "n": n, "mode": mode}, captures=captures)


def average(
    images: Images,
    n: int,
    mode: str = "centered",
    *,
    align: bool = False,
    camera: Camera | None = None,
    origin: Origin = None,
    axes: str | None = None,
) -> Images:
    """Average ``n`` consecutive captures, which divides the noise variance by ``n`` (Zhang et al. 2019, eq. 7).

    NaN pixels stay NaN and are left out of their neighbours' means. In an archive whose stacks differ in length, a
    stack with fewer than ``n`` captures gives NaN.

    Args:
        images: A DataArray with ``capture``, ``y`` and ``x``, or an array ``(capture, y, x)``.
        n: The number of captures in each mean.
        mode: ``"centered"`` takes a window around each capture, moved inward at the ends of the stack.
            ``"circular"`` takes each capture and those after it, wrapping at the end, as the FMD data set does.
            ``"bin"`` takes windows that do not overlap, and drops the captures that are left over.
        align: Undo drift first. Shifts are in whole pixels, since interpolation would change the noise.
        camera, origin: An sCMOS camera's maps, and where the frames lie on them. See `correct_camera`.
        axes: A letter for each axis of an array that does not name them, such as ``"TCYX"``.

    Returns:
        float32 in the input's units. Only ``"bin"`` changes the number of captures.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> frames = np.array([0, 3, 6, 9, 12, 15]).reshape(6, 1, 1)
        >>> fs.average(frames, 3).ravel().tolist()
        [3.0, 3.0, 6.0, 9.0, 12.0, 12.0]
        >>> fs.average(frames, 3, "bin").ravel().tolist()
        [3.0, 12.0]
    """
    array = corrected(labelled(images, axes=axes), camera, origin)
    check_choice("mode", mode, averaging.MODES)
    if not isinstance(n, int | np.integer) or n < 1:
        raise InputError(f"n is {n!r}, but must be a whole number of captures, 1 or more.")
    require_captures(array, max(n, 1 if "capture" in array.dims else 2), f"An average of {n}")
    return same_kind(_average(aligned(array) if align else array, int(n), mode), images, axes)


def _totals_shape(frames: Array) -> tuple[int, ...]:
    return 2, *frames.shape[-2:]


def ground_truth(
    images: Images, *, align: bool = False, camera: Camera | None = None, origin: Origin = None, axes: str | None = None
) -> Images:
    """Average all captures of each stack. For a scene that holds still, that is a nearly noise-free reference.

    The arguments are those of `average`.

    Returns:
        float32 in the input's units, without the ``capture`` dimension.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> frames = np.array([[[10, 0]], [[14, 1]]])  # two captures of two pixels
        >>> fs.ground_truth(frames).tolist()
        [[12.0, 0.5]]
    """
    array = corrected(labelled(images, axes=axes), camera, origin)
    require_captures(array, 2, "A ground truth")
    array = aligned(array) if align else array
    frame = {dim: array.sizes[dim] for dim in FRAME_DIMS}
    frames = array.variable.chunk(block_shape(array.sizes)) if array.chunks is not None else array.variable
    if (blocks := len(blocks_along(frames, "capture"))) == 1:
        mean = map_frames("ground_truth", averaging.mean_frame, [Operand(frames, _STACK)], frame, np.float32)
    else:
        out = {"capture": (2,) * blocks, **frame}
        totals = map_frames(
            "totals",
            averaging.totals,
            [Operand(read_again(frames, ["capture"]), _STACK)],
            out,
            float,
            along=["capture"],
            shape=_totals_shape,
        )
        sums, counts = (totals.isel(capture=slice(first, None, 2)).sum("capture") for first in (0, 1))
        mean = (sums / counts.where(counts > 0)).astype(np.float32)
    return same_kind(finish(mean, array, "ground_truth", {"operation": "ground_truth"}), images, axes)

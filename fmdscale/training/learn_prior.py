"""Learning K-SVD's global dictionary or EPLL's mixture from a user's own images."""

import io
from collections.abc import Callable
from typing import Any

import dask
import numpy as np

from fmdscale.datasets import captures_of
from fmdscale.errors import InputError, StoreError
from fmdscale.io.storage.location import Location, Source
from fmdscale.kernels.methods.epll import learn_mixture
from fmdscale.kernels.methods.ksvd import learn_dictionary
from fmdscale.kernels.methods.patches import PATCH, sample_patches
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats
from fmdscale.lineage import take
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.denoising import denoise
from fmdscale.ops.images import labelled
from fmdscale.ops.noise import estimate_noise
from fmdscale.ops.vst import anscombe
from fmdscale.schema import FRAME_DIMS

_LEARNERS: dict[str, Callable[..., Any]] = {"ksvd-global": learn_dictionary, "epll": learn_mixture}
_MOST_STACKS = 64
_FEWEST_PATCHES = 4096


def write_prior(patches: Floats, method: str, target: Source, **options: Any) -> None:
    """Learn from clean, stabilised patches."""
    np.savez_compressed(content := io.BytesIO(), **_LEARNERS[method](patches, **options))
    Location.of(target).write([content.getvalue()])


def learn_prior(
    images: Any, method: str, target: Source, *, patches: int = 200_000, rounds: int = 20, axes: str | None = None
) -> None:
    """Learn K-SVD's dictionary or EPLL's Gaussian mixture from your own images, for ``denoise(..., weights=target)``.

    The examples are 8x8 patches from one frame of each of up to 64 stacks, after BM3D and the Anscombe transform.

    Args:
        images, axes: As for `denoise`.
        method: ``"ksvd-global"`` or ``"epll"``.
        target: The ``.npz`` file to write. It must not exist yet.
        patches: The number of examples, at least 4096.
        rounds: The number of passes over them.

    Example:
        >>> import fmdscale as fs
        >>> raw = fs.simulate("membranes", captures=2, shape=(96, 96)).raw
        >>> fs.learn_prior(raw, "ksvd-global", "atoms.npz", patches=5000, rounds=1)
        >>> fs.denoise(raw, "ksvd-global", weights="atoms.npz").shape == raw.shape
        True
    """
    array, file = labelled(images, axes=axes), Location.of(target)
    if method not in _LEARNERS:
        raise InputError(f"{method!r} has no tables to learn. Choose from: {', '.join(_LEARNERS)}.")
    if file.exists():
        raise StoreError(f"{file} exists. Choose another name.")
    if min(array.sizes[dim] for dim in FRAME_DIMS) < BLOCK or patches < _FEWEST_PATCHES or rounds < 1:
        raise InputError(f"Learning needs frames of at least 8x8, {_FEWEST_PATCHES} patches and one round.")
    wanted = captures_of(array) > 0
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(wanted))[:_MOST_STACKS]
    wanted = wanted.copy(data=np.isin(np.arange(wanted.size), chosen).reshape(wanted.shape))
    noise, frames = estimate_noise(array), take(array, {"capture": 0, "z": array.sizes.get("z", 1) // 2})
    clean, each = anscombe(denoise(frames, "bm3d", noise=noise), noise), patches // max(len(chosen), 1)

    def examples(frame: Array) -> Floats:
        return sample_patches(frame, each, np.random.default_rng(0))

    sampled = map_frames(
        "patches", examples, [Operand(clean, FRAME_DIMS)], {"patch": each, "pixel": PATCH}, np.float32, key=each
    )
    stacks = (sampled.isel(dict(zip(wanted.dims, stack, strict=True))).data for stack in np.argwhere(wanted.values))
    pool = np.concatenate(dask.compute(*stacks))
    if len(pool := pool[np.isfinite(pool).all(axis=1)]) < _FEWEST_PATCHES:
        raise InputError("Too few patches to learn from: the noise of most stacks could not be estimated.")
    write_prior(pool, method, target, rounds=rounds)

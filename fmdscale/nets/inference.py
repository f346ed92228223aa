"""Running a trained network on tiles."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fmdscale.errors import ClusterError, InputError
from fmdscale.kernels.denoise.tiling import Window, cut_tiles
from fmdscale.kernels.threads import available_cores
from fmdscale.kernels.types import Array, Floats
from fmdscale.nets.devices import cpu_threads, find_device, inference_dtype
from fmdscale.nets.fmdnet import FmdNet
from fmdscale.nets.layers import PreciseConv
from fmdscale.nets.weights import decode_weights
from fmdscale.runtime.spec import Spec

_runners: dict[tuple[str, torch.device], "Runner"] = {}
_loading = threading.Lock()


def _cropped(values: Tensor, window: Window, shape: tuple[int, ...]) -> Tensor:
    """Cut a tile's window out of one of the network's inputs, which may be at a lower resolution than the image.

    Inputs that are not images, such as the noise model, are passed on whole.
    """
    if values.ndim < 4 or values.shape[-2:] == (1, 1):
        return values
    step = shape[-1] // values.shape[-1]
    rows, columns = (slice(part.start // step, part.stop // step) for part in window)
    return values[..., rows, columns]


class Runner:
    """A network made ready for one device: batch norm folded, channels last, in reduced precision."""

    def __init__(self, model: nn.Module, spec: Spec, device: torch.device) -> None:
        self.model, self.spec, self.device = model.eval().requires_grad_(False), spec, device
        if fold := getattr(model, "fit_for_inference", None):
            fold()
        for layer in model.modules():
            if not any(layer.children()) and not isinstance(layer, PreciseConv):
                layer.to(inference_dtype(device))
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Threads take turns on a GPU, or each would need its own activations there.
        self.turn = threading.Lock() if device.type == "cuda" else contextlib.nullcontext()
        self.most_pixels = 2**31  # in one pass; it falls when memory runs out

    def _forward(self, images: Tensor, extras: Sequence[Tensor]) -> Tensor:
        with self.turn:
            scaled = (images.to(self.device, non_blocking=True) - self.spec.centre) / self.spec.scale
            result = self.model(scaled, *(extra.to(self.device, non_blocking=True) for extra in extras))
            result = result * self.spec.scale + self.spec.centre
            total = result.sum()
        out = torch.empty(result.shape, pin_memory=result.is_cuda).copy_(result)
        if not math.isfinite(total):
            raise InputError("The network overflowed: these images are far outside what its weights were trained on.")
        return out

    def _in_parts(self, images: Tensor, extras: Sequence[Tensor]) -> Tensor:
        """Run what does not fit in memory: half the batch at a time, or one image in tiles of half the size."""
        if len(images) > 1:
            halves = slice(len(images) // 2), slice(len(images) // 2, None)
            return torch.cat([self._run(images[half], [extra[half] for extra in extras]) for half in halves])
        shape, out = tuple(images.shape[-2:]), torch.empty_like(images)
        tiles = cut_tiles(shape, self.spec.halo, self.spec.multiple, -(-max(shape) // 2))
        if any(images[0, 0][tile.read].shape == shape for tile in tiles):
            raise ClusterError(f"{self.device} has no memory left for even a {shape[0]}x{shape[1]} tile. Free some.")
        for tile in tiles:
            parts = [_cropped(values, tile.read, shape) for values in (images, *extras)]
            out[0, 0][tile.write] = self._run(parts[0], parts[1:])[0, 0][tile.keep]
        return out

    def _run(self, images: Tensor, extras: Sequence[Tensor]) -> Tensor:
        smallest = len(images) == 1 and max(images.shape) <= 2 * (self.spec.halo + self.spec.multiple)
        if images.numel() <= self.most_pixels or smallest:  # another process may have freed memory since
            try:
                return self._forward(images, extras)
            except torch.OutOfMemoryError:
                self.most_pixels = images.numel() - 1
        return self._in_parts(images, extras)

    def _batched(self, arrays: Sequence[Array]) -> Tensor:
        batch = torch.empty((len(arrays), *arrays[0].shape), pin_memory=self.device.type == "cuda")
        np.stack(arrays, out=batch.numpy())
        return batch

    def __call__(self, tiles: Sequence[Floats], *extras: Sequence[Array]) -> list[Floats]:
        """Each of ``extras`` has an entry for each tile."""
        with torch.inference_mode(), cpu_threads(available_cores()):
            return list(self._run(self._batched(tiles)[:, None], list(map(self._batched, extras))).numpy()[:, 0])


def runner_for(key: str, device: torch.device, load: Callable[[], tuple[nn.Module, Spec]]) -> Runner:
    """Each process loads a network once for each device. ``key`` is its weights' hash."""
    with _loading:
        if (key, device) not in _runners:
            _runners[key, device] = Runner(*load(), device)
        return _runners[key, device]


def fmdnet_runner(sha256: str, read: Callable[[], bytes], branch: str, device: str) -> Runner:
    """The runner of one of fmdnet's branches, from the weights that have this hash."""

    def load() -> tuple[nn.Module, Spec]:
        model, spec = decode_weights(read(), "fmdnet")
        assert isinstance(model, FmdNet)
        return model.branch(branch), spec

    return runner_for(f"{sha256} {branch}", find_device(device), load)

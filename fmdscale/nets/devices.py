"""Finding the CPU or GPU that a network runs on, and the precision that is fastest there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fmdscale.errors import ClusterError


def gpu_count() -> int:
    return torch.cuda.device_count()


def find_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ClusterError(f"Device {name} was asked for, but PyTorch finds no such GPU here. Use --device cpu.")
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Elsewhere it is emulated, and slower than float32.
    return bool(torch.cpu._is_avx512_bf16_supported())


def inference_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Limit torch to this many threads. By default it would take every core in each of our own threads."""
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)

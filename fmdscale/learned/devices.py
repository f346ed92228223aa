"""Choosing the device that a network runs on, from ``device=`` and from what the cluster has."""

import re
from importlib import import_module

from fmdscale.cluster.placement import has_gpu_worker, may_use_gpu
from fmdscale.cluster.schedulers import current_client
from fmdscale.errors import InputError
from fmdscale.runtime.gpus import visible_gpus


def device_here(device: str | None) -> str:
    """The device asked for, or else the best one that this process may use."""
    return device or ("cuda" if may_use_gpu() and visible_gpus() else "cpu")


def wants_gpu(device: str | None) -> bool:
    """Whether work should go to a GPU. Without a cluster, one that is asked for and missing is an error at once."""
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"Unknown device {device!r}. Choose from: cpu, cuda, cuda:N.")
    if (client := current_client()) is not None:
        return has_gpu_worker(client) if device is None else device != "cpu"
    if device_here(device) == "cpu":
        return False
    return bool(import_module("fmdscale.nets.devices").find_device(device_here(device)).type == "cuda")

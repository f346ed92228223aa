"""The table of denoising methods."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fmdscale.errors import InputError, check_choice
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.methods.custom import Custom

DEFAULT_METHOD = "fmdnet"

_NEEDS_TORCH = "fmdscale.learned.paper_networks"

# Each entry makes a `Denoiser` from the method's options. It is imported when it is first used.
METHODS = {
    "bm3d": "fmdscale.kernels.methods.bm3d:Bm3d",
    "bm4d": "fmdscale.kernels.methods.bm4d:Bm4d",
    "nlm": "fmdscale.kernels.methods.nlm:NonLocalMeans",
    "purelet": "fmdscale.kernels.methods.purelet:PureLet",
    "ksvd": "fmdscale.kernels.methods.ksvd:Ksvd",
    "ksvd-dct": "fmdscale.kernels.methods.ksvd:KsvdDct",
    "ksvd-global": "fmdscale.learned.priors:ksvd_global",
    "epll": "fmdscale.learned.priors:epll",
    "wnnm": "fmdscale.kernels.methods.wnnm:Wnnm",
    "fmdnet": "fmdscale.learned.fmdnet:fmdnet",
    "dncnn": "fmdscale.learned.paper_networks:dncnn",
    "n2n": "fmdscale.learned.paper_networks:n2n",
}


def maker_of(method: Any) -> Callable[..., Denoiser]:
    if callable(method):
        return partial(Custom, method)
    check_choice("method", method, METHODS)
    module, _, name = METHODS[method].partition(":")
    maker: Callable[..., Denoiser] = getattr(import_module(module), name)
    return maker


def options_of(method: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(maker_of(method)).parameters


def ready_methods() -> list[str]:
    """Those that run with what is installed, and without an option such as ``weights``."""
    installed = [name for name, maker in METHODS.items() if not maker.startswith(_NEEDS_TORCH) or find_spec("torch")]
    return [
        name for name in installed if all(option.default is not option.empty for option in options_of(name).values())
    ]


def make_denoiser(method: Any, options: Mapping[str, Any]) -> Denoiser:
    known, called = options_of(method), "A callable" if callable(method) else method
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"{called} has no option {unknown[0]!r}. Its options: {', '.join(known) or 'none'}.")
    if missing := [name for name, option in known.items() if option.default is option.empty and name not in options]:
        raise InputError(f"{method} needs {missing[0]}= (--{missing[0]}).")
    return maker_of(method)(**options)

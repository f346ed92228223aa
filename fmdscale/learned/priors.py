"""The methods that read a prior from a file: K-SVD's global dictionary, and EPLL's Gaussian mixture."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Source
from fmdscale.io.weights_file import WeightsFile
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.methods.epll import Epll
from fmdscale.kernels.methods.ksvd import ATOMS, KsvdGlobal
from fmdscale.kernels.methods.patches import PATCH
from fmdscale.kernels.types import Array


def _shapes(method: str, count: int) -> dict[str, tuple[int, ...]]:
    if method == "ksvd-global":
        return {"atoms": (ATOMS, PATCH)}
    return {"weights": (count,), "variances": (count, PATCH), "directions": (count, PATCH, PATCH)}


@lru_cache(maxsize=4)
def _read(file: WeightsFile, method: str) -> dict[str, Array]:
    data = file.read()
    try:
        with zipfile.ZipFile(io.BytesIO(data)), np.load(io.BytesIO(data), allow_pickle=False) as stored:
            tables = dict(stored)
    except (zipfile.BadZipFile, ValueError, OSError):
        tables = {}
    shapes = {
        name: table.shape for name, table in tables.items() if table.dtype.kind == "f" and np.isfinite(table).all()
    }
    if shapes != _shapes(method, np.size(tables.get("weights", ()))):
        raise InputError(f"{file} holds no tables for {method}. Make them with fmdscale.learn_prior.")
    return tables


@dataclass(frozen=True)
class _PriorFile:
    """A ``.npz`` file that holds one method's prior. It is checked as soon as it is named."""

    file: WeightsFile
    method: str

    def __post_init__(self) -> None:
        self.tables()

    @property
    def sha256(self) -> str:
        return self.file.sha256

    def tables(self) -> Mapping[str, Array]:
        return _read(self.file, self.method)


def ksvd_global(weights: Source | None = None) -> Denoiser:
    return KsvdGlobal(_PriorFile(WeightsFile.of(weights, "ksvd-global.npz"), "ksvd-global"))


def epll(weights: Source | None = None) -> Denoiser:
    return Epll(_PriorFile(WeightsFile.of(weights, "epll.npz"), "epll"))

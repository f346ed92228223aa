"""Refusing, or warning of, a noise model under which denoising would leave noisy frames as they are."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import xarray as xr

from fmdscale.errors import InputError
from fmdscale.kernels.denoise.checks import is_blank, noise_exceeds
from fmdscale.kernels.denoise.holes import least_possible
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.ops.noise_input import Noise

_REMEDY = "Calibrate on lit frames, with bright and dim parts, or leave the noise model out to estimate it from these."


def _is_estimated_from(noise: xr.Dataset, images: xr.DataArray) -> bool:
    """Whether the model was estimated from these very images. Only a lazy model records that."""
    if noise["a"].chunks is None or images.chunks is None:
        return False
    model = lineage_of(noise["a"])
    dims = list(map(str, model.ids.dims))
    return bool(model.steps) and lineage_of(images).then(model.steps[-1], dims).ids.equals(model.ids)


def _why_unchanged(frame: Array, model: NoiseModel) -> str:
    """Why this frame will be left as it is. Empty if it will be denoised, or is blank."""
    if math.isnan(model.a):
        cause = "their noise could not be estimated (`estimate_noise` has a note on why)"
    elif not model.is_noisy:
        cause = "their noise is nil"
    elif frame[0, 0] >= (least := least_possible(model)) or (frame >= least).any():
        return ""
    else:
        cause = "the noise model puts the dark level above all their pixels"
    return "" if is_blank(frame) else cause


@dataclass
class ModelGuard:
    """Looks at each frame's model just before the frame is denoised, since a lazy model is known no earlier."""

    borrowed: bool  # the model may have been calibrated on other frames
    has_warned: bool = False

    @classmethod
    def of(cls, noise: Noise, images: xr.DataArray) -> "ModelGuard":
        """The guard for this model. Only a calibration, which has a spectrum, can be refused."""
        return cls(isinstance(noise, xr.Dataset) and "spectrum" in noise and not _is_estimated_from(noise, images))

    def inspect(self, frames: Sequence[Array], models: Sequence[NoiseModel]) -> None:
        """Refuse a model of dark or blank frames for lit ones. Warn, once, of frames that will stay as they are."""
        for frame, model in zip(frames, models, strict=True):
            if self.borrowed and not model.a > 0 and noise_exceeds(frame, model):
                if math.isnan(model.a):
                    raise InputError(f"The noise model has no a, but these frames are noisy. {_REMEDY}")
                raise InputError(
                    "The noise model has a = 0 and far less noise than these frames. Dark frames give such a model: "
                    f"they show the read noise, but not the noise of light. {_REMEDY}"
                )
            if (cause := _why_unchanged(frame, model)) and not self.has_warned:
                self.has_warned = True
                height, width = frame.shape
                hint = " Are the last two axes y and x?" * (min(height, width) < 8)
                logging.getLogger("fmdscale").warning(
                    "Some frames of %dx%d pixels are left as they were: %s.%s", height, width, cause, hint
                )

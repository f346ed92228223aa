"""How well a noise model explains frames, given their reference."""

from typing import Any

from fmdscale.kernels.estimators import likelihood
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import Images, finish, labelled, matched_reference, same_kind
from fmdscale.ops.noise_input import Noise, NoiseInput, model_of, noise_input
from fmdscale.schema import FRAME_DIMS


def _log_likelihood(frame: Array, reference: Array, *noise: Any) -> float:
    return likelihood.log_likelihood(frame, reference, model_of(*noise))


def log_likelihood(images: Images, reference: Any, noise: Noise, *, axes: str | None = None) -> Images:
    """Each frame's mean log-density per pixel under the Poisson-Gaussian model (Zhang et al. 2019, eq. 3)."""
    array = labelled(images, axes=axes)
    truth = matched_reference(reference, array)
    model: NoiseInput = noise_input(noise, array)
    operands = [Operand(array, FRAME_DIMS), Operand(truth, FRAME_DIMS), *model.operands]
    values = map_frames("log_likelihood", _log_likelihood, operands, {}, float)
    return same_kind(
        finish(values, array, "log_likelihood", {"operation": "log_likelihood"}, [truth, *model.arrays]), images, axes
    )

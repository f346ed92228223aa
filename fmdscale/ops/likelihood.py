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
    """Measure how well a noise model explains noisy frames, given their true values (Zhang et al. 2019, eq. 3).

    Args:
        images, axes: As for `denoise`.
        reference: The images without noise, in the same units.
        noise: The Poisson-Gaussian model, in any form that `denoise` takes.

    Returns:
        For each frame, the natural logarithm of its pixels' probability density, averaged over them. Higher is better.

    Example:
        >>> import fmdscale as fs
        >>> cells = fs.simulate("nuclei", captures=1, shape=(32, 32), gain=1, offset=0, dtype="float32")
        >>> right, wrong = (fs.log_likelihood(cells.raw, cells.reference, (a, 1)) for a in (1, 0.2))
        >>> bool(right > wrong)
        True
    """
    array = labelled(images, axes=axes)
    truth = matched_reference(reference, array)
    model: NoiseInput = noise_input(noise, array)
    operands = [Operand(array, FRAME_DIMS), Operand(truth, FRAME_DIMS), *model.operands]
    values = map_frames("log_likelihood", _log_likelihood, operands, {}, float)
    return same_kind(
        finish(values, array, "log_likelihood", {"operation": "log_likelihood"}, [truth, *model.arrays]), images, axes
    )

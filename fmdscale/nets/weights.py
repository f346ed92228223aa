"""Torch models to and from weights files: ours, and the checkpoints of the FMD paper's authors."""

import io
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fmdscale.nets.fmd_models import DnCnn, Noise2Noise
from fmdscale.nets.fmdnet import FmdNet
from fmdscale.nets.noise_cnn import NoiseCnn
from fmdscale.runtime.spec import FORMAT_VERSION, Spec, check_tensors, description_of, is_safetensors, reading_weights

ARCHITECTURES: dict[str, Callable[[], Any]] = {
    "dncnn": DnCnn,
    "dncnn-direct": partial(DnCnn, residual=False),
    "n2n": Noise2Noise,
    "n2n-bn": partial(Noise2Noise, batch_norm=True),
    "fmdnet": FmdNet,
    "fmdnet-context": partial(FmdNet, with_context=True),
    "noise-cnn": NoiseCnn,
}


def spec_of(architecture: str, model: Any, **scaling: Any) -> Spec:
    return Spec(architecture, model.halo, model.multiple, **scaling)


def encode_weights(model: nn.Module, spec: Spec, half: bool = False) -> bytes:
    state = {
        name: (value.half() if half else value).detach().cpu().contiguous()
        for name, value in model.state_dict().items()
    }
    return safetensors.torch.save(state, {"fmdscale": json.dumps({"format": FORMAT_VERSION, **spec._asdict()})})


def _read_ours(data: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    return safetensors.torch.load(data), description_of(data)


def _read_checkpoint(data: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """One of the FMD authors' state dicts, which take ``z / 255 - 0.5``."""
    try:
        state = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception:
        raise ValueError("it is corrupt, or a pickle that holds more than tensors, which is never run") from None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError("it holds more than a network's tensors")
    architecture = "dncnn" if "dncnn.0.weight" in state else "n2n"
    return state, {"architecture": architecture, "centre": 127.5, "scale": 255.0, "eight_bit": True}


def decode_weights(data: bytes, name: object) -> tuple[nn.Module, Spec]:
    """The network, on the CPU and in float32."""
    with reading_weights(name):
        state, described = _read_ours(data) if is_safetensors(data) else _read_checkpoint(data)
        with torch.device("meta"):  # no random initial weights: they would move the caller's generator
            model = ARCHITECTURES[described["architecture"]]()
        shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
        check_tensors({key: value.detach().float().numpy() for key, value in state.items()}, shapes)
    model.load_state_dict(state, assign=True)
    return model.float(), Spec(**{"halo": model.halo, "multiple": model.multiple} | described)

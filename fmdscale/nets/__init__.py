"""The networks in PyTorch: their architectures, inference and training. No other package imports torch."""

from importlib.util import find_spec

from fmdscale.errors import InputError

if not find_spec("torch"):
    raise InputError("Training, GPUs and the paper's networks need PyTorch: pip install 'fmdscale[torch]'")

"""Torch on arrays: models, inference and training. The only place that imports torch."""

from importlib.util import find_spec

from fmdscale.errors import InputError

if not (find_spec("torch") and find_spec("safetensors")):
    raise InputError("Networks need PyTorch: pip install 'fmdscale[torch]'")

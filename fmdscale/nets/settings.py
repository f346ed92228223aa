"""The settings of a training run, and their presets."""

from dataclasses import dataclass, replace
from typing import Any

from fmdscale.errors import InputError

MODELS = ("fmdnet", "dncnn", "dncnn-direct", "n2n", "n2n-bn")
PRESETS = ("default", "paper")

_PAPER_STEPS = 400 * 18240 // 16  # epochs, times crops in each, over the batch


@dataclass(frozen=True)
class Settings:
    """The model, the batch, the learning rate and the length of a training run."""

    model: str
    preset: str
    batch: int
    crop: int
    learning_rate: float  # the peak of one cycle
    levels: tuple[int, ...]  # captures averaged in an input; one that is listed twice is drawn twice as often
    target: str  # see `LoadedScene.pair`
    minutes: float | None = None
    steps: int | None = None
    seed: int = 0


def choose_settings(model: str, preset: str, on_gpu: bool, **given: Any) -> Settings:
    """A preset, with whatever is given in place of its own values."""
    if model not in MODELS:
        raise InputError(f"Unknown model {model!r}. Choose from: {', '.join(MODELS)}.")
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    given = {name: value for name, value in given.items() if value is not None}
    if wrong := [name for name, value in given.items() if not (value > 0 or (name == "seed" and value == 0))]:
        raise InputError(f"{wrong[0]} is {given[wrong[0]]}, but must be positive.")
    if not given.keys() & {"minutes", "steps"}:
        given |= {"steps": _PAPER_STEPS} if preset == "paper" else {"minutes": 10.0}
    is_dncnn = model.startswith("dncnn")
    if preset == "paper":
        return replace(Settings(model, preset, 16, 256, 1e-4, (1, 2, 4, 8, 16), "all" if is_dncnn else "like"), **given)
    # On a CPU, many small steps learn more in the same time than a few large ones.
    batch, crop = (16, 192) if on_gpu else (4, 128) if model == "fmdnet" else (8, 32) if is_dncnn else (4, 64)
    if on_gpu and model == "fmdnet":  # it is so light that many small crops would keep the GPU waiting
        batch, crop = 8, 448
    rate = 1e-4 if model == "fmdnet" else 1e-3 if is_dncnn else 5e-4
    return replace(Settings(model, preset, batch, crop, rate, (1, 1, 1, 1, 2, 4, 8, 16), "others"), **given)

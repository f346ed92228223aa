"""The training loop."""

import io
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fmdscale.errors import FmdscaleError
from fmdscale.nets.movie_training import MovieObjective, MovieSampler
from fmdscale.nets.sampler import Sampler, Scene
from fmdscale.nets.settings import Settings
from fmdscale.nets.still_training import StillObjective
from fmdscale.nets.weights import ARCHITECTURES, decode_weights, encode_weights, spec_of
from fmdscale.runtime.spec import Spec

STATE, BEST, LAST = "state.pt", "best.safetensors", "last.safetensors"

_CHECKS = 20  # in a run; each validates and saves
_LONGEST_UNSAVED = 300  # seconds


class RunFiles(Protocol):
    """Where the training loop keeps its checkpoints and its log, and reports its progress."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def write_log(self, rows: Sequence[dict[str, float]]) -> None: ...

    def progress(self, share: float) -> None: ...


class TrainingData(NamedTuple):
    """What a run learns from, what it is validated on, and the weights that it starts with."""

    training: Sequence[Scene]
    validation: Sequence[Scene]
    peak: float | None  # for PSNR; None takes each target's range
    start: bytes | None  # weights to fine-tune
    in_context: bool = False  # train fmdnet's branch for frames with neighbours


def _starting_network(settings: Settings, data: TrainingData, sampler: Sampler) -> tuple[nn.Module, Spec]:
    if data.start is not None:
        return decode_weights(data.start, "The weights to start from")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        network = ARCHITECTURES[settings.model]()
    if settings.preset == "paper" and data.peak == 255:
        return network, spec_of(settings.model, network, centre=127.5, scale=255.0, eight_bit=True)
    pixels = sampler.batch(0, range(256)).noisy.double()
    return network, spec_of(settings.model, network, centre=pixels.median().item(), scale=2 * pixels.std().item())


def _sampler_and_objective(
    settings: Settings, data: TrainingData, device: torch.device, validates: bool
) -> tuple[Sampler | MovieSampler, StillObjective | MovieObjective]:
    validation = data.validation if validates else []
    if data.in_context:
        assert data.start is not None
        network, spec = decode_weights(data.start, "The weights to start from")
        return MovieSampler(data.training, settings, device), MovieObjective(network, spec, validation, device)
    sampler = Sampler(data.training, settings, device)
    return sampler, StillObjective(*_starting_network(settings, data, sampler), validation, data.peak, device)


def one_cycle(progress: float) -> float:
    """The learning rate over its peak: up for three tenths of the run, then down to nothing."""
    low, angle = (0.1, progress / 0.3 - 1) if progress < 0.3 else (1e-4, (progress - 0.3) / 0.7)
    return low + (1 - low) * (1 + math.cos(math.pi * angle)) / 2


class Trainer:
    """The training loop on one worker. Of several that train together, only the first (rank 0) validates and saves."""

    def __init__(
        self, settings: Settings, data: TrainingData, files: RunFiles, device: torch.device, ranks: int = 1
    ) -> None:
        self.settings, self.files, self.device = settings, files, device
        self.ranks, self.rank = ranks, distributed.get_rank() if ranks > 1 else 0
        self.sampler, self.objective = _sampler_and_objective(settings, data, device, validates=self.rank == 0)
        self.objective.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if ranks > 1 and device.type == "cuda":
            self.objective = nn.SyncBatchNorm.convert_sync_batchnorm(self.objective)
        self.optimiser = torch.optim.Adam(self.objective.parameters(), betas=(0.9, 0.99), fused=True)
        self.step, self.seconds = 0, 0.0
        self.log: list[dict[str, float]] = []
        if state := files.read(STATE):
            saved = torch.load(io.BytesIO(state), device, weights_only=True)
            self.objective.load_state_dict(saved["model"])
            self.optimiser.load_state_dict(saved["optimiser"])
            self.log, self.step, self.seconds = saved["log"], saved["log"][-1]["step"], saved["log"][-1]["seconds"]
        self.model = DistributedDataParallel(self.objective) if ranks > 1 else self.objective

    def _progress(self) -> float:
        if self.ranks > 1 and self.settings.minutes:  # the ranks must agree on the time
            distributed.broadcast(seconds := torch.tensor([self.seconds], device=self.device), 0)
            self.seconds = seconds.item()
        return max(
            self.step / (self.settings.steps or math.inf), self.seconds / (60 * (self.settings.minutes or math.inf))
        )

    def train_on(self, batch: tuple[Any, ...], progress: float) -> Tensor:
        self.optimiser.param_groups[0]["lr"] = self.settings.learning_rate * one_cycle(progress)
        self.optimiser.zero_grad()
        loss: Tensor = self.model(*batch)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    @torch.no_grad()
    def _validate(self) -> float:
        self.objective.eval()
        psnr = self.objective.validate()
        self.objective.train()
        return psnr

    def _check(self, loss: float) -> None:
        """Validate and save a checkpoint. The state goes last, so a killed run repeats this and never skips it."""
        psnr = 0.0 if self.rank else self._validate()
        if not math.isfinite(psnr + (loss if self.step else 0)):
            kept = f"The weights of step {self.log[-1]['step']} are kept" if self.log else "Nothing was saved"
            raise FmdscaleError(f"The loss turned NaN by step {self.step}. {kept}. Try a lower learning rate.")
        self.log.append({"step": self.step, "seconds": self.seconds, "loss": loss, "psnr": psnr})
        if self.rank:
            return
        weights = encode_weights(self.objective.network, self.objective.spec)
        self.files.write(LAST, weights)
        if not any(row["psnr"] >= psnr for row in self.log[:-1]):
            self.files.write(BEST, weights)
        self.files.write_log(self.log)
        torch.save(
            {"model": self.objective.state_dict(), "optimiser": self.optimiser.state_dict(), "log": self.log},
            state := io.BytesIO(),
        )
        self.files.write(STATE, state.getvalue())

    def run(self) -> None:
        share = self.settings.batch // self.ranks
        places = range(self.rank * share, (self.rank + 1) * share)
        began, total = time.monotonic() - self.seconds, torch.zeros((), device=self.device)
        if not self.log:
            self._check(math.nan)  # so fine-tuning never leaves a best that is worse than its start
        progress = self._progress()
        while progress < 1:
            total += self.train_on(self.sampler.batch(self.step, places), progress)
            self.step, self.seconds = self.step + 1, time.monotonic() - began
            before, progress = progress, self._progress()
            overdue = self.seconds - self.log[-1]["seconds"] > _LONGEST_UNSAVED
            if int(progress * _CHECKS) > int(before * _CHECKS) or overdue or (self.step % 50 == 0 and total.isnan()):
                self._check(total.item() / (self.step - self.log[-1]["step"]))
                total.zero_()
            self.files.progress(min(progress, 1))

"""What each branch of fmdnet learns: its batches, its loss and its validation."""

import random

import numpy as np
import torch
from contexts import KINDS, grouped_clips, noisy_contexts
from detectors import noisy_frames, smooth_variance
from scenes import Dice, blur

from fmdscale.nets.fmdnet import NoiseBatch

# The share of the error that shrinks a change over time counts this many times more than other error.
TRANSIENT_WEIGHT = 5.0


def _mean(values):
    return values.mean((1, 2, 3))


def _log_error(errors, noisy, clean, noise, least):
    """Two PSNRs. The second weighs pixels by their noise, so that dark areas count too."""
    plain = _mean(errors) / _mean((noisy - clean).square())
    weighted = _mean(errors / smooth_variance(clean, noise))
    return (0.8 * (plain + least).log() + 0.2 * (weighted + least).log()).mean()


def _mixed_precision(device):
    return torch.autocast(device, torch.bfloat16, cache_enabled=False)


class LoneFrames:
    """Drawn afresh at each step, and validated on real pairs."""

    def __init__(self, model, scenes, real, dice, side):
        self.model, self.scenes, self.real, self.dice, self.side = model, scenes, real, dice, side
        self.weights = [weight for name, weight in model.named_parameters() if not name.startswith("context.")]

    def before_step(self, step):
        pass

    def loss(self):
        noisy, clean, noise = noisy_frames(self.scenes, self.dice, self.side)
        with _mixed_precision(self.dice.device):
            errors = (self.model.restore(noisy, noise) - clean).square()
        return _log_error(errors, noisy, clean, noise, 0.01)

    @torch.no_grad()
    def validate(self):
        a, b, spectrum, noisy, clean = (
            torch.tensor(self.real[name], device=self.dice.device) for name in ("a", "b", "spectrum", "noisy", "clean")
        )
        restored = self.model.restore(noisy[:, None], NoiseBatch(a.view(-1, 1, 1, 1), b.view(-1, 1, 1, 1), spectrum))
        psnr = 10 * torch.log10(255**2 / _mean((restored.clamp(0, 255) - clean[:, None]).square()))
        return " ".join(f"{name} {value:.2f}" for name, value in zip(self.real["names"], psnr.tolist(), strict=True))


class _Pool:
    """The latest examples, each a row of several tensors. New ones overwrite the oldest, in place."""

    def __init__(self, batches):
        self.tensors, self.oldest = [torch.cat(parts) for parts in zip(*batches, strict=True)], 0

    def put(self, batch):
        for tensor, part in zip(self.tensors, batch, strict=True):
            tensor[self.oldest : self.oldest + len(part)] = part
        self.oldest = (self.oldest + len(batch[0])) % len(self.tensors[0])

    def draw(self, count):
        rows = torch.randint(len(self.tensors[0]), (count,), device=self.tensors[0].device)
        return [tensor[rows] for tensor in self.tensors]


def _mirrored(example, axes):
    """Of a batch from `noisy_contexts`. Mirroring changes no noise spectrum."""
    frame, means, counts, *noise, truth, transient = example
    means = means.unflatten(2, (2, 2)).flip([*axes, *(axis - 2 for axis in axes)]).flatten(2, 3)
    return frame.flip(axes), means, counts.flip(axes), *noise, truth.flip(axes), transient.flip(axes)


class FramesInContext:
    """Drawing a clip costs more than training on it, so each is seen through several detectors, and in mirrors."""

    def __init__(self, model, scenes, real, dice, side):
        self.model, self.scenes, self.dice, self.side = model.context, scenes, dice, side
        self.movies = torch.tensor(real["movies"], device=dice.device).float()
        self.weights = list(self.model.parameters())
        self.kinds = [kind for kind, share in KINDS.items() for _ in range(share)]
        random.shuffle(self.kinds)
        self.held_out = {kind.__name__: noisy_contexts(*self._clips(kind), dice) for kind in KINDS}
        self.clean = _Pool([self._clips(kind) for kind in self.kinds * 3])
        self.noisy = _Pool([self._captures() for _ in range(24)])
        self.batch = self.noisy.draw(dice.count)

    def _clips(self, kind):
        return grouped_clips(kind, self.scenes, self.movies, self.dice, self.side)

    def _captures(self):
        dice = Dice(4 * self.dice.count, self.dice.device)
        return noisy_contexts(*self.clean.draw(dice.count), dice)

    def before_step(self, step):
        if step % 40 == 0:
            self.clean.put(self._clips(self.kinds[step // 40 % len(self.kinds)]))
        if step % 28 == 0:
            self.noisy.put(self._captures())
        axes = [axis for axis in (-2, -1) if random.random() < 0.5]
        for held, drawn in zip(self.batch, _mirrored(self.noisy.draw(self.dice.count), axes), strict=True):
            held.copy_(drawn)

    def _errors(self, inputs, truth, transient):
        """Each pixel's error, and the share of each crop's change over time that it takes away."""
        with _mixed_precision(self.dice.device):
            errors = self.model(*inputs) - truth
        # Blurred, since what is measured is the light of a cell or spot and not its outline.
        measure = blur(transient, torch.full_like(transient[..., :1, :1], 2.0), radius=5)
        along = _mean(errors * measure)
        return errors, along.square() / (_mean(measure.square()) + 1e-12), -along / (_mean(transient * measure) + 1e-12)

    def loss(self):
        *inputs, truth, transient = self.batch
        errors, lost, _ = self._errors(inputs, truth, transient)
        errors = errors.square() + TRANSIENT_WEIGHT * lost.view(-1, 1, 1, 1)
        return _log_error(errors, inputs[0], truth, NoiseBatch(*inputs[3:]), 0.003)

    @torch.no_grad()
    def validate(self):
        """For each kind of clip, the mean gain in dB and the median size that is left of its changes."""
        figures = []
        for name, (*inputs, truth, transient) in self.held_out.items():
            errors, _, shrinkage = self._errors(inputs, truth, transient)
            gain = 10 * torch.log10(_mean((inputs[0] - truth).square()) / _mean(errors.square())).clamp(max=2.5)
            figures.append(f"{name} {gain.mean():.2f} ({1 - np.median(shrinkage.cpu().numpy()):.2f})")
        return " ".join(figures)

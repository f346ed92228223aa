"""Train the bundled weights of the judge that tells noise from the scene in a measured spectrum.

    python -m recipes.noise_judge.train fmdscale/weights/noise-judge.npz

It needs FMDSCALE_DATA, for the bright images in ``clean``. Train it again whenever its features change.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fmdscale.kernels.estimators.dct import RING
from fmdscale.kernels.estimators.judge import inputs_of
from recipes.noise_judge.examples import examples

WIDTH = 128
BATCH = 512
DECAY = 0.3
JITTER = 0.12  # added to the inputs, in their deviations
HARM = 3.0  # what too high a figure costs, against one as much too low


def _cost(error):
    """Of an error in the logarithm of a variance. Small errors cost the same either way, so they have no bias."""
    size = functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=0.05)
    return size + (HARM - 1) * functional.softplus(error - 0.2, beta=20)


def loss_of(outputs, measured, true):
    (odds, floor, bright), (guess, trust) = outputs[:, :3].T, outputs[:, 3:].chunk(2, dim=1)
    true, tilt = true[:, :-1], _cost(bright - true[:, -1]).mean()
    is_coloured = true.std(dim=1) > 0.05
    # The low frequencies hold the scene, so errors there matter most.
    weights = torch.tensor(1 / (2.0 + RING), dtype=torch.float32)
    errors = torch.lerp(guess, measured, trust.sigmoid()) - true
    coloured = (_cost(errors) * weights).sum(dim=1) / weights.sum()
    white = _cost(floor - true.mean(dim=1))
    # Each wrong choice is weighed by what it would cost.
    missed = ((true - true[:, RING >= 9].mean(dim=1, keepdim=True)).abs() * weights).sum(dim=1) / weights.sum()
    faked = (errors.detach().clamp(min=0) * weights).sum(dim=1) / weights.sum()
    stakes = 0.3 + torch.where(is_coloured, missed, 2 * faked).clamp(max=2)
    choice = functional.binary_cross_entropy_with_logits(odds, is_coloured.float(), stakes)
    return choice + 0.5 * tilt + torch.where(is_coloured, coloured, 2 * white + 0.1 * coloured).mean()


def _with_transposes(features, noise):
    """Each example, and then the same with y and x exchanged."""
    turned = np.arange(RING.size).reshape(8, 8).T.ravel()
    for table in (features, noise):
        yield np.stack([table, np.hstack([table[:, turned], table[:, RING.size :]])], axis=1).reshape(
            -1, table.shape[1]
        )


def train(features, noise, epochs):
    """The tables that `fmdscale.kernels.estimators.judge` reads. The last twentieth is kept for validation."""
    torch.manual_seed(0)
    features, noise = _with_transposes(features, noise)
    measured, true = torch.from_numpy(features[:, : RING.size]), torch.from_numpy(noise)
    inputs = inputs_of(features).astype(np.float32)
    centre, scale = inputs.mean(axis=0), np.maximum(inputs.std(axis=0), 0.1)
    inputs = torch.from_numpy((inputs - centre) / scale).clamp(-6, 6)
    layers = [nn.Linear(inputs.shape[1], WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 + 2 * RING.size)]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    count = len(inputs) * 19 // 20
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, epochs * -(-count // BATCH))
    jitter = JITTER * torch.randn(16 * BATCH, inputs.shape[1])
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(count).split(BATCH):
            optimiser.zero_grad()
            jittered = inputs[batch] + jitter[torch.randint(len(jitter), batch.shape)]
            loss_of(model(jittered), measured[batch], true[batch]).backward()
            optimiser.step()
            schedule.step()
        if epoch % 10 == 0:
            with torch.no_grad():
                parts = slice(len(inputs) - count), slice(count, None)
                seen, unseen = (loss_of(model(inputs[part]), measured[part], true[part]) for part in parts)
            print(f"epoch {epoch}: loss {seen:.3f}, validation {unseen:.3f}")
    tables = {"centre": centre, "scale": scale}
    for number, layer in enumerate(layers):
        tables |= {f"{name}{number}": values.detach().half().numpy() for name, values in layer.named_parameters()}
    return tables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--scenes", type=int, default=7500)
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    pairs = [pair for seed in range(options.scenes) for pair in examples(seed, is_mixed=seed % 4 == 0)]
    np.savez_compressed(options.output, **train(*map(np.array, zip(*pairs, strict=True)), options.epochs))


if __name__ == "__main__":
    main()

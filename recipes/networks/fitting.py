"""Optimising a loss that draws its own batch, for a given time."""

import time

import torch

WEIGHT_DECAY = 0.03


def _captured(step):
    """Replaying a CUDA graph spares the launch of a thousand small kernels a step."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


class Muon:
    """Momentum with each layer's update made orthogonal (Jordan et al. 2024). It needs about half AdamW's steps."""

    def __init__(self, weights, rate):
        self.weights, self.rate, self.momenta = weights, rate, [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def step(self):
        for weight, momentum in zip(self.weights, self.momenta, strict=True):
            momentum.lerp_(weight.grad, 0.05)
            x = weight.grad.lerp(momentum, 0.95).flatten(1)
            x = (x / (x.norm() + 1e-12)).bfloat16()
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            # Scaled to the size of AdamW's updates, so that one rate serves both.
            weight.sub_(self.rate * (0.2 * x.shape[1] ** 0.5 * x.view(weight.shape) + WEIGHT_DECAY * weight))


def fit(weights, loss_of_batch, minutes, peak_rate, report, before_step=lambda step: None, reports=10):
    """Muon for the inner convolutions and AdamW for the rest, with a short warm-up and a linear decay over the time.

    On a GPU the loss is recorded once and replayed, so work that differs between steps belongs in ``before_step``.
    """
    device = weights[0].device
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    rate, total = torch.zeros((), device=device), torch.zeros((), device=device)
    inner = [weight for weight in weights if weight.ndim == 4 and min(weight.shape[:2]) >= 32]
    rest = [weight for weight in weights if not any(weight is other for other in inner)]
    adam = torch.optim.AdamW(rest, rate, (0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True, capturable=on_gpu)
    muon = Muon(inner, rate)

    def step():
        for weight in weights:
            weight.grad = None
        loss = loss_of_batch()
        loss.backward()
        for weight in weights:
            weight.grad.nan_to_num_(0, 0, 0)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adam.step()
        muon.step()
        total.add_(loss.detach())

    run = _captured(step) if on_gpu else step
    start, steps, counted, reported = time.monotonic(), 0, 0, 0
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        rate.fill_(peak_rate * min((steps + 1) / 200, 1) * min(1.4 * (1.003 - progress), 1))
        before_step(steps)
        run()
        steps += 1
        if on_gpu and steps % 20 == 0:
            torch.cuda.synchronize()  # or the clock would run ahead of the device
        if progress * reports >= reported + 1:
            print(f"step {steps}: loss {total.item() / (steps - counted):.4f}", report(), flush=True)
            total.zero_()
            counted, reported = steps, reported + 1
    print(f"finished after {steps} steps:", report(), flush=True)

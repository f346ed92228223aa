"""A frame and the group means of its neighbours, drawn from clips and seen through simulated detectors."""

import clips
import torch
from clips import REACH
from detectors import capture
from torch.nn import functional

from fmdscale.kernels.neighbours.groups import GROUPS, group_of

# How often each kind of clip is drawn.
KINDS = {
    clips.still: 3,
    clips.active_cells: 6,
    clips.active_scene: 1,
    clips.particles: 6,
    clips.organelles: 3,
    clips.volumes: 4,
    clips.sections: 1,
    clips.unrelated: 3,
    clips.recorded: 2,
}


def grouped_clips(kind, scenes, movies, dice, side):
    """Clean frames with their groups' means, ``(clip, 1 + group, y, x)``, and the frames in each group."""
    clip = kind(movies if kind is clips.recorded else scenes, dice, side)
    clip = clips.with_accidents(clips.as_aligned(clip, dice), dice)
    lags = torch.arange(-REACH, REACH + 1, device=dice.device)
    groups = torch.tensor([-1 if lag == 0 else group_of(lag) for lag in range(-REACH, REACH + 1)], device=dice.device)
    # A stack may end on either side, or be short, or the user may limit the reach. Single frames may be missing.
    limit = torch.where(dice.chance(0.15) > 0, dice.log_uniform(1, REACH), REACH)
    before, after = (torch.where(dice.chance(0.4) > 0, dice.log_uniform(1, 45) - 1, REACH).minimum(limit) for _ in "ab")
    is_there = (lags >= -before) & (lags <= after.maximum(1.0 * (before < 1)))
    is_there = is_there & (torch.rand(is_there.shape, device=dice.device) > 0.3 * dice.chance(0.05))
    members = (is_there & (groups == torch.arange(GROUPS - 2, device=dice.device)[:, None]))[:, 0].float()
    counts = members.sum(-1, keepdim=True)
    means = (members / counts.clamp(min=1) @ clip.flatten(2)).view(dice.count, -1, side, side)

    # The neighbours along a second axis: the frame itself or one near it, with a share of another scene.
    frame = clip[:, REACH, None]
    near = torch.lerp(frame, clip[:, [REACH - 2, REACH + 2]], dice.chance(0.6) * dice.uniform())
    other = torch.cat([frame.roll(1, 0), frame.roll(2, 0)], dim=1)
    across = torch.lerp(near, other, dice.chance(0.5) * dice.log_uniform(0.03, 2).clamp(max=1))
    across_counts = dice.chance(0.15) * torch.cat([dice.chance(0.8), dice.chance(0.8)], dim=1)
    return torch.cat([frame, means, across], dim=1), torch.cat([counts[..., None], across_counts], dim=1)


def _with_gaps(counts, dice, side):
    """Each pixel's count, where borders have moved out of view and rows are blank."""
    places = torch.arange(side, device=dice.device)
    each = torch.rand(2, dice.count, GROUPS, 1, 1, device=dice.device) * 2 - 1
    margins = dice.chance(0.25) * dice.log_uniform(1, 12) * each * counts.clamp(min=1) ** dice.uniform()
    for margin, place in zip(margins, (places[:, None], places), strict=True):
        inside = torch.where(margin > 0, place, side - 1 - place) + 0.5
        counts = (counts * (2 * inside / (margin.abs() + 1e-3) - 1).clamp(0, 1)).round()
    blank = torch.rand(dice.count, GROUPS, side, 1, device=dice.device) < dice.chance(0.06) * 0.05 * counts[..., :1]
    return (counts - blank.float()).clamp(min=0)


def noisy_contexts(clean, counts, dice):
    """The network's inputs, the true frame, and how that differs from the true mean of its whole clip."""
    counts = _with_gaps(counts, dice, clean.shape[-1])
    counts = torch.cat([torch.ones_like(counts[:, :1]), counts], dim=1)
    camera = dice.chance(0.5)
    colour = camera * dice.chance(0.15)
    dim = dice.log_uniform(1.5, 60) * (1 + camera)
    peak = torch.lerp(dim, dice.log_uniform(0.3, 20000), dice.chance(0.4)) * (1 + 3 * colour)
    noisy, expected, noise = capture(clean, peak, camera, colour, dice, counts.clamp(min=1))
    frame, truth = noisy[:, :1], expected[:, :1]
    means = functional.pixel_unshuffle(noisy[:, 1:], 2).unflatten(1, (GROUPS, 4))
    lasting = (expected * counts).sum(1, keepdim=True) / counts.sum(1, keepdim=True)
    inputs = frame.contiguous(), means, -functional.max_pool2d(-counts[:, 1:], 2), *noise
    return *inputs, truth.contiguous(), truth - lasting

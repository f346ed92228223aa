"""Clean training clips: a frame with 31 neighbours on each side, as they look after alignment.

Each function gives ``(clip, frame, y, x)``, non-negative and with peaks near 1.
"""

import math

import torch
from scenes import Dice, blur, random_scenes
from torch.nn import functional

from fmdscale.kernels.neighbours.groups import MOST_NEIGHBOURS

REACH = MOST_NEIGHBOURS
FRAMES = 2 * REACH + 1
_OBJECTS = 96


def _lags(dice):
    return torch.arange(-REACH, REACH + 1.0, device=dice.device).view(1, -1, 1, 1)


def _still(scenes, dice, side):
    return random_scenes(scenes, dice, side, dice.chance(0.25))


def _wandering(dice, memory, height=1, width=1):
    """Gaussian noise of unit variance along the frames, which forgets its value in about ``memory`` frames."""
    steps = torch.arange(2 * FRAMES, device=dice.device)
    apart = (steps[FRAMES:, None] - steps).float()
    smoothness = dice.chance(0.5)[:, 0]
    weights = torch.exp(-apart.abs() / memory[:, 0]) * (apart >= 0) * (apart + 1) ** smoothness
    weights = weights / weights.norm(dim=-1, keepdim=True)
    noise = torch.randn(dice.count, 2 * FRAMES, height * width, device=dice.device)
    return (weights @ noise).view(dice.count, FRAMES, height, width)


def _resampled(clips, down, across):
    """Each frame moved by these many pixels."""
    count, side = len(clips), clips.shape[-1]
    places = (torch.arange(side, device=clips.device) + 0.5) * 2 / side - 1
    y, x = (
        part.expand(count, FRAMES, side, side)
        for part in (places[:, None] + down * 2 / side, places + across * 2 / side)
    )
    frames = clips.expand(count, FRAMES, side, side).reshape(-1, 1, side, side)
    moved = functional.grid_sample(frames, torch.stack([x, y], -1).flatten(0, 1), "bicubic", "reflection", False)
    return moved.view(count, FRAMES, side, side).clamp(min=0)


def _deformed(clips, dice, pixels):
    """Under a smooth flow that moves things by about ``pixels`` within its memory."""
    side, memory = clips.shape[-1], dice.log_uniform(1, 60)
    cells = int(3 * (side / 15) ** torch.rand(()).item())
    flows = [_wandering(dice, memory, cells, cells) for _ in "yx"]
    flows = [functional.interpolate(flow - flow[:, REACH, None], size=(side, side), mode="bicubic") for flow in flows]
    return _resampled(clips, *(pixels * flow for flow in flows))


def _traces(dice):
    """The activity of each object, ``(clip, frame, object)``: transients from one frame long to very slow, or waves."""
    size = dice.count, 1, 2 * FRAMES, _OBJECTS
    rate = dice.log_uniform(0.002, 0.15) * torch.exp(0.7 * dice.normal(1, _OBJECTS))
    together = dice.chance(0.3) * dice.uniform(0, 0.8) * (torch.rand(*size[:3], 1, device=dice.device) < 0.02)
    spikes = (torch.rand(size, device=dice.device) < rate + together) * torch.exp(
        dice.uniform(0.1, 0.9) * dice.normal(*size[2:])
    )
    steps = torch.arange(2 * FRAMES, device=dice.device)
    since = (steps[FRAMES:, None] - steps + dice.uniform(0.3, 1)).clamp(min=0)
    decay = torch.lerp(dice.log_uniform(0.3, 4), dice.log_uniform(3, 50), dice.chance(0.7))
    response = torch.exp(-since / decay) * (1 - torch.exp(-since / (decay * dice.log_uniform(0.01, 0.4))))
    transients = (response / response.amax((2, 3), keepdim=True) @ spikes)[:, 0]
    waves = _wandering(dice, dice.log_uniform(2, 30), 1, _OBJECTS)[:, :, 0]
    return transients + (dice.chance(0.3) * dice.uniform(0, 0.4))[:, 0] * waves.abs()


def _footprints(dice, side):
    """Cell bodies, filled or hollow, and thin curved processes: ``(clip, object, y, x)``."""

    def each(low=0.0, high=1.0):
        return low + (high - low) * torch.rand(dice.count, _OBJECTS, 1, 1, device=dice.device)

    places, angle = torch.arange(side, device=dice.device), each(0, math.pi)
    y, x = (
        places[:, None] - each(0, side) + 0.7 * dice.field(side, 14),
        places - each(0, side) + 0.7 * dice.field(side, 14),
    )
    along, across = angle.cos() * x + angle.sin() * y, angle.cos() * y - angle.sin() * x
    typical = dice.log_uniform(1.8, 14)
    radius, edge = typical * each(0.7, 1.3), dice.log_uniform(0.3, 1.3)
    distance = torch.hypot(along, across * (1 + dice.uniform(0, 0.7) * each()))
    nucleus = dice.chance(0.6) * dice.uniform(0.2, 0.95) * torch.sigmoid((radius * each(0.4, 0.8) - distance) / edge)
    bodies = torch.sigmoid((radius - distance) / edge) * (1 - nucleus)
    bend = along**2 * each(-0.012, 0.012) + each(0, 3) * torch.sin(along / each(5, 20))
    processes = torch.exp(-(((across - bend) / (edge + each(0.5, 1.2))) ** 2) / 2) * torch.sigmoid(
        each(4, 50) - along.abs()
    )
    is_body = each() < dice.uniform(0, 1.2)
    is_drawn = each() < dice.log_uniform(0.08, 2) * torch.where(is_body, (7 / typical) ** 2, 1).clamp(max=1)
    brightness = torch.where(is_body, bodies, processes * dice.log_uniform(0.15, 1)) * each(0.3, 1)
    return brightness * is_drawn * torch.exp(dice.uniform(0, 0.25) * dice.field(side, side // 3))


def still(scenes, dice, side):
    return _still(scenes, dice, side).expand(-1, FRAMES, -1, -1)


def active_cells(scenes, dice, side):
    """Calcium and voltage imaging: cells that light up over a background that fluctuates."""
    footprints = _footprints(dice, side)
    change = dice.log_uniform(0.1, 3) * _traces(dice)[:, None]
    change = torch.lerp(change, torch.exp(-change) - 1, dice.chance(0.1))  # some indicators darken
    resting = torch.lerp(dice.uniform(0.5, 1), dice.uniform(0, 0.5), dice.chance(0.3))
    cells = ((resting + change)[:, 0].clamp(min=0) @ footprints.flatten(2)).view(-1, FRAMES, side, side)
    grain = dice.uniform(0, 0.2) * dice.field(side, side // 3) + dice.uniform(0, 0.4) * dice.field(side, 9)
    background = torch.lerp(torch.exp(grain), 2 * _still(scenes, dice, side), dice.chance(0.5) * dice.uniform())
    waves = _wandering(dice, dice.log_uniform(2, 30), 4, 4) * dice.uniform() + _wandering(dice, dice.log_uniform(2, 30))
    waves = functional.interpolate(waves, size=(side, side), mode="bicubic")
    return (cells + dice.log_uniform(0.1, 3) * background * torch.exp(dice.uniform(0, 0.12) * waves)) / 3


def active_scene(scenes, dice, side):
    """Any scene, with regions of it that light up."""
    change = (_traces(dice) @ _footprints(dice, side).flatten(2)).view(-1, FRAMES, side, side)
    return _still(scenes, dice, side) * (1 + dice.log_uniform(0.2, 3) * change) / 1.5


def particles(scenes, dice, side):
    """Spots that diffuse, travel, and blink for one frame or many, over a flat or structured background."""
    count = 4 * _OBJECTS

    def each(frames=1):
        return torch.rand(dice.count, frames, 1, count, device=dice.device)

    speed = dice.chance(0.7) * dice.log_uniform(0.1, 3) * torch.exp(dice.uniform(0, 0.8) * dice.normal(1, count))
    drift = dice.chance(0.3) * dice.log_uniform(0.05, 2)
    lifetime = torch.lerp(torch.ones_like(drift), dice.log_uniform(1, 20), dice.chance(0.5))
    switches = (each(FRAMES) < 1 / lifetime).cumsum(1) % FRAMES
    blinks, duty = dice.chance(0.55), dice.log_uniform(0.02, 0.4)
    is_on = torch.lerp(torch.ones_like(drift), (each(FRAMES).gather(1, switches) < duty).float(), blinks)
    jumps = blinks * dice.chance(0.5)  # each blink is another molecule
    width = dice.log_uniform(0.8, 2.4) * torch.exp(dice.chance(0.5) * dice.uniform(0, 0.3) * dice.normal(1, count))
    profiles = []
    for _ in "yx":
        path = (speed * torch.randn_like(is_on)).cumsum(1) + drift * dice.normal(1, count) * _lags(dice)
        start = torch.lerp(each().expand_as(is_on), each(FRAMES).gather(1, switches), jumps)
        places = start * side + path - path[:, REACH, None]
        profiles.append(torch.exp(-(((torch.arange(side, device=dice.device)[:, None] - places) / width) ** 2) / 2))
    is_drawn = each() < dice.log_uniform(0.01, 0.6) / torch.lerp(torch.ones_like(duty), duty.sqrt(), blinks)
    brightness = is_on * is_drawn * torch.exp(dice.uniform(0, 0.7) * dice.normal(1, count))
    spots = (profiles[0] * brightness) @ profiles[1].transpose(-1, -2)
    flat = torch.exp(dice.chance(0.7) * dice.uniform(0, 0.4) * dice.field(side, 9))
    background = torch.lerp(flat, 3 * _still(scenes, dice, side), dice.chance(0.45) * dice.uniform())
    return (spots + dice.log_uniform(0.03, 1.5) * background) / 1.5


def organelles(scenes, dice, side):
    """Two layers that deform, each in its own way."""
    layers = [_deformed(_still(scenes, dice, side), dice, dice.log_uniform(0.3, 8)) for _ in range(2)]
    return torch.lerp(*layers, dice.chance(0.6) * dice.uniform(0, 0.5))


def volumes(scenes, dice, side):
    """Planes through bodies, sheets, tubes and spots, seen through a point-spread function with some haze."""
    fz, fy, fx = (torch.fft.fftfreq(size, device=dice.device) for size in (FRAMES + 1, side, side))
    axial, lateral = fz[:, None, None] ** 2, fy[:, None] ** 2 + fx[: side // 2 + 1] ** 2
    step = dice.log_uniform(0.4, 8)  # between planes, in pixels

    def smoothed(volume, across, along):
        gains = torch.exp(-2 * math.pi**2 * (lateral * across**2 + axial * (along / step) ** 2))
        return torch.fft.irfftn(torch.fft.rfftn(volume, dim=(1, 2, 3)) * gains, dim=(1, 2, 3))

    def field(scale):
        values = smoothed(torch.randn(dice.count, FRAMES + 1, side, side, device=dice.device), scale, scale)
        return values / values.std((1, 2, 3), keepdim=True)

    size, fine = dice.log_uniform(3, 22), dice.log_uniform(2, 10)
    depth = (field(size) - dice.uniform(-0.3, 1.2)) * size
    grain, first, second = field(dice.log_uniform(0.6, 3)), field(fine) * fine, field(fine) * fine
    body = torch.sigmoid(depth / dice.uniform(0.3, 1.5))
    parts = (
        body * torch.exp(dice.uniform(0.05, 0.5) * grain),
        torch.exp(-(depth**2) / 2),
        3
        * torch.exp(-(first**2 + second**2) / dice.uniform(0.5, 4))
        * torch.lerp(body, body.new_ones(()), dice.uniform()),
        5 * (grain - dice.uniform(1.8, 3.3)).clamp(min=0) * torch.lerp(body, body.new_ones(()), dice.chance(0.4)),
    )
    sample = 0.05 * parts[0] + sum(dice.chance(0.55) * dice.uniform() * part for part in parts)
    blur = dice.uniform(0.5, 1.6)
    image = smoothed(sample, blur, blur * dice.uniform(1, 4))
    image = (image + dice.log_uniform(0.02, 2) * smoothed(sample, 5 * blur, 14 * blur))[:, :FRAMES].clamp(min=0)
    image = image / (image.mean((1, 2, 3), keepdim=True) + 3 * image.std((1, 2, 3), keepdim=True) + 1e-6)
    return (image + dice.log_uniform(0.005, 0.3)) * torch.exp(dice.uniform(-0.02, 0.02) * _lags(dice))


def sections(scenes, dice, side):
    """Scenes that fade into each other, as the planes of a coarse z-stack do."""
    layers = _still(scenes, Dice(dice.count * 12, dice.device), side).view(dice.count, 12, -1)
    places = (torch.arange(12, device=dice.device) - 6 + dice.uniform()) * (spacing := dice.log_uniform(0.7, 8))
    apart = (_lags(dice) - places + 6 * spacing) % (12 * spacing) - 6 * spacing
    weights = torch.exp(-((apart / (spacing * dice.uniform(0.4, 1))) ** 2) / 2)[:, :, 0]
    return (weights / weights.sum(-1, keepdim=True) @ layers).view(-1, FRAMES, side, side)


def unrelated(scenes, dice, side):
    """Fields that share nothing but their kind of sample: parts of one large scene."""
    large = _still(scenes, dice, 3 * side)
    corners = torch.randint(2 * side, (2, dice.count, FRAMES, 1), device=dice.device) + torch.arange(
        side, device=dice.device
    )
    clip = torch.arange(dice.count, device=dice.device).view(-1, 1, 1, 1)
    return large[clip, 0, corners[0][..., None], corners[1][:, :, None]]


def recorded(movies, dice, side):
    """Crops of real movies, at up to four times their speed, forwards or backwards."""
    count, length, height, width = movies.shape
    times = (dice.uniform(0, length) + dice.log_uniform(1, 4).round() * (1 - 2 * dice.chance(0.5)) * _lags(dice)).long()
    times = length - 1 - (times % (2 * length - 2) - length + 1).abs()
    frames = movies[torch.randint(count, (dice.count, 1), device=dice.device), times[:, :, 0, 0]]
    angle, zoom = dice.uniform(0, 2 * math.pi), dice.log_uniform(0.6, 1.3) * side / min(height, width)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    matrix = torch.cat([cos, -sin, dice.uniform(-0.5, 0.5), sin, cos, dice.uniform(-0.5, 0.5)], dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, (dice.count, 1, side, side), False)
    return functional.grid_sample(frames, grid, "bicubic", "reflection", False).clamp(min=0) + dice.log_uniform(
        0.002, 0.2
    )


def as_aligned(clips, dice):
    """With what alignment leaves of a sample's motion: the rounding to whole pixels, or all of it where it fails."""
    moves, is_found = dice.chance(0.5), dice.chance(0.8)
    jitter, memory, drift = (
        dice.chance(0.7) * dice.log_uniform(0.1, 3),
        dice.log_uniform(0.3, 20),
        dice.log_uniform(0.01, 2),
    )
    drift, error, left = drift * dice.chance(0.5), dice.log_uniform(0.03, 0.3), []
    for _ in "yx":
        path = jitter * _wandering(dice, memory) + drift * dice.normal() * _lags(dice)
        path = path - path[:, REACH, None]
        found = (path + error * torch.randn_like(path) * (_lags(dice) != 0)).round()
        left.append(moves * (path - is_found * found + dice.uniform(-0.5, 0.5)))
    clips = _resampled(clips, *left)
    return torch.lerp(clips, _deformed(clips, dice, dice.log_uniform(0.1, 1.5)), dice.chance(0.15))


def with_accidents(clips, dice):
    """Bleaching and flicker that were not corrected, a flash, a loss of focus, and a cut to another scene."""
    lags = _lags(dice)
    fading = dice.chance(0.2) * dice.normal() * dice.log_uniform(0.0005, 0.01) * lags
    flicker = dice.chance(0.25) * dice.log_uniform(0.003, 0.06) * _wandering(dice, dice.log_uniform(0.1, 5))
    flash = dice.chance(0.04) * (lags == (3 * dice.normal()).round()) * dice.normal()
    cut = (1 - 2 * dice.chance(0.5)) * lags >= dice.log_uniform(0.5, REACH)
    out_of_focus = dice.chance(0.07) * ((lags - dice.normal().round()).abs() < dice.log_uniform(0.5, 6))
    clips = torch.lerp(clips, blur(clips[:, REACH, None], dice.log_uniform(1, 5)), out_of_focus)
    other = clips.roll(1, 0) * dice.log_uniform(0.3, 3)
    return torch.lerp(clips, other, dice.chance(0.07) * cut) * torch.exp(fading + flicker + flash)

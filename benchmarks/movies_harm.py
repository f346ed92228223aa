"""Does denoising ever harm a movie that has cuts, jumps, flashes, duplicates, blank rows, bleaching or flicker?

    python -m benchmarks.movies_harm [--methods fmdnet bm4d] [--events cut flash] [--each 15] [--held-out]

Each method gets nothing but the counts. A case is named by its event and a number, and depends on nothing else. Every
fifth number is held out: choose nothing by those.
"""

import argparse
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

import fmdscale as fs
from benchmarks.common import show
from benchmarks.harm_cases import DETECTORS, between, draw_spots, record
from benchmarks.movies import method_and_options
from fmdscale.kernels.simulation.recording import Recording

SAMPLES = ("calcium", "calcium", "voltage", "organelles", "diffusion", "filaments", "nuclei", "mitochondria")

# The range in which each figure must lie.
LIMITS = {
    "least gain": (-0.5, np.inf),  # dB over the input, in the worst frame
    "against alone": (-1.0, np.inf),  # dB over the same method without neighbours, in the worst frame
    "against true model": (-1.0, np.inf),  # dB, over the whole movie
    "mean shift": (0, 1),  # of the worst frame, in units of 0.5% or three standard errors, whichever is more
    "ghost": (-np.inf, 0.05),  # the share of what is only in one frame that shows in the frame beside it
    "blanks changed": (0, 0),  # pixels
}


class Scene(NamedTuple):
    """Light, and for each ghost: the frame in which it must not show, and its image."""

    light: np.ndarray
    ghosts: tuple = ()


def _sample(rng, frames, side):
    motion = {"jitter": between(rng, 0.3, 2)} if rng.random() < 0.3 else {}
    recording = Recording(rng.choice(SAMPLES), (side, side), rng.integers(1000, 2**31), **motion)
    return recording.movie(frames, 1).astype(float)


def _spliced(rng, first, second):
    at = rng.integers(1, len(first))
    return Scene(np.concatenate([first[:at], second[at:]]), ((at - 1, second[at]), (at, first[at - 1])))


def _moment(rng, light):
    return rng.integers(1, len(light) - 1)


def cut(rng, light):
    return _spliced(rng, light, between(rng, 0.6, 1.6) * _sample(rng, *light.shape[:2]))


def jump(rng, light):
    """The stage is knocked."""
    shift = between(rng, 3, 30) * np.sin(rng.uniform(0, 2 * np.pi) + np.array([0, np.pi / 2]))
    return _spliced(rng, light, np.roll(light, shift.round().astype(int), axis=(1, 2)))


def stray_frame(rng, light):
    """One frame of another field."""
    at, stray = _moment(rng, light), _sample(rng, 1, light.shape[1])[0]
    light[at] = stray
    return Scene(light, ((at - 1, stray), (at + 1, stray), (at, light[at - 1])))


def flash(rng, light):
    """Stimulating light leaks into a frame, or into a band of its rows as it is scanned."""
    rows = slice(None) if rng.random() < 0.5 else slice(*sorted(rng.choice(light.shape[1], 2, replace=False)))
    light[_moment(rng, light), rows] += between(rng, 0.5, 10)
    return Scene(light)


def spark(rng, light):
    """A few patches light up for one frame."""
    side, at = light.shape[1], _moment(rng, light)
    patches = draw_spots(side, rng.uniform(0, side, (6, 2)), between(rng, 2, 10), between(rng, 1.5, 6))
    light[at] += patches
    return Scene(light, ((at - 1, patches), (at + 1, patches)))


def shutter(rng, light):
    """The light is off for a few frames."""
    at = _moment(rng, light)
    light[at : at + rng.integers(1, 4)] = 0
    return Scene(light, ((at, light[at - 1]),))


def defocus(rng, light):
    at = rng.integers(1, len(light))
    light[at:] = ndimage.gaussian_filter(light[at:], between(rng, 1.5, 5), axes=(1, 2))
    return Scene(light)


def bleaching(rng, light):
    """To between 5% and 50% of the light, faster in some places than in others."""
    uneven = np.exp(rng.choice([0, 0.5]) * np.linspace(-1, 1, light.shape[2]))
    return Scene(light * between(rng, 0.05, 0.5) ** (np.linspace(0, 1, len(light))[:, None, None] * uneven))


def flicker(rng, light):
    """Of whole frames, or in bands that roll through them, as under a rolling shutter."""
    bands = rng.choice([0, rng.uniform(1, 4)]) * np.linspace(0, 2 * np.pi, light.shape[1])[:, None]
    return Scene(light * (1 + between(rng, 0.03, 0.4) * np.sin(rng.uniform(0, 2 * np.pi, (len(light), 1, 1)) + bands)))


def duplicates(rng, counts, truth):
    """Dropped frames are replaced by the frame before."""
    kept = np.arange(len(counts))
    repeated = kept % 2 == 1 if rng.random() < 0.4 else rng.random(len(counts)) < between(rng, 0.1, 0.7)
    kept = np.maximum.accumulate(np.where(repeated, 0, kept))
    return counts[kept], truth[kept]


def blank_rows(rng, counts, truth):
    """Motion correction leaves zeros at the borders, or between the rows that it has moved apart."""
    for frame, (down, across) in enumerate(rng.integers(-6, 7, (len(counts), 2))):
        rows = slice(down) if down >= 0 else slice(down, None)
        columns = slice(across) if across >= 0 else slice(across, None)
        for blank in (np.s_[frame, rows], np.s_[frame, :, columns], np.s_[frame, rng.random(counts.shape[1]) < 0.02]):
            counts[blank], truth[blank] = 0, np.nan
    return counts, truth


def lost_frames(rng, counts, truth):
    """They are saved as zeros or as NaN."""
    lost, fill = rng.choice(len(counts), max(len(counts) // 8, 1), replace=False), rng.choice([0, np.nan])
    counts = counts.astype(np.float32)
    counts[lost], truth[lost] = fill, np.nan
    return counts, truth


IN_THE_LIGHT = (cut, jump, stray_frame, flash, spark, shutter, defocus, bleaching, flicker)
IN_THE_FILE = (duplicates, blank_rows, lost_frames)
EVENTS = {event.__name__: event for event in (*IN_THE_LIGHT, *IN_THE_FILE)}


class Case(NamedTuple):
    name: str
    detector: str
    photons: float
    counts: np.ndarray
    truth: np.ndarray  # the expected counts, and NaN in the blanks
    noise: xr.Dataset  # the true model
    ghosts: list  # in counts


def make_case(name):
    event, rng = EVENTS[name.rpartition("-")[0]], np.random.default_rng(zlib.crc32(name.encode()))
    light = _sample(rng, rng.choice([5, 16, 40]), int(rng.choice([64, 96])))
    scene, photons = event(rng, light) if event in IN_THE_LIGHT else Scene(light), between(rng, 1, 100)
    kind = str(rng.choice(list(DETECTORS)))
    counts, truth, noise = record(rng, photons * scene.light, DETECTORS[kind](rng))
    scale = (truth.mean() - float(noise.offset)) / scene.light.mean()
    if event in IN_THE_FILE:
        counts, truth = event(rng, counts, truth)
    return Case(name, kind, photons, counts, truth, noise, [(at, scale * image) for at, image in scene.ghosts])


def _ghost(case, result, alone):
    """By regression, beside the frame's own scene, which any smoothing changes. Two standard errors are taken off."""
    shares = [0.0]
    for at, image in case.ghosts:
        columns = np.stack([image, case.truth[at], np.ones_like(image)]).reshape(3, -1).T
        share, added = np.linalg.pinv(columns)[0], result[at] - alone[at]
        noise = np.sqrt(np.sum((share * (case.counts[at] - case.truth[at]).ravel()) ** 2))
        shares.append(share @ added.ravel() - 2 * noise)
    return max(shares)


def measure(case, denoise):
    """The figures of `LIMITS` and the whole movie's gain in dB, for a function that is called like `fs.denoise`."""
    measured = ~np.isnan(case.truth)
    frames = measured.any(axis=(1, 2))

    def means(values):
        return np.mean(values[frames], axis=(1, 2), where=measured[frames], dtype=float)

    def gains(before, after):
        """Of the whole movie and of its worst frame. A negligible error, as in a dark frame, counts as none."""
        before, after = (means((movie - case.truth) ** 2) for movie in (before, after))
        least = before.mean() / 100
        return 10 * np.log10(before.sum() / after.sum()), 10 * np.log10((before + least) / (after + least)).min()

    result, alone, informed = (
        denoise(case.counts, **options) for options in ({}, {"neighbours": 0}, {"noise": case.noise})
    )
    standard_errors = np.sqrt(means((case.counts - case.truth) ** 2) / measured[frames].sum(axis=(1, 2)))
    allowed = np.maximum(0.005 * means(case.truth - float(case.noise.offset)), 3 * standard_errors + 1e-4)
    return {
        "gain": gains(case.counts, result)[0],
        "least gain": gains(case.counts, result)[1],
        "against alone": gains(alone, result)[1],
        "against true model": gains(informed, result)[0],
        "mean shift": np.max(abs(means(result - case.counts)) / allowed),
        "ghost": _ghost(case, result, alone),
        "blanks changed": int(
            np.sum(np.nan_to_num(result[~measured], nan=-1) != np.nan_to_num(case.counts[~measured], nan=-1))
        ),
    }


def failures(figures):
    return [name for name, (lowest, highest) in LIMITS.items() if not lowest <= figures[name] <= highest]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", default=["fmdnet", "bm4d"], help="METHOD or METHOD:OPTION=VALUE")
    parser.add_argument("--events", nargs="+", default=list(EVENTS), choices=list(EVENTS))
    parser.add_argument("--each", type=int, default=15, help="cases for each event, the held-out ones included")
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    numbers, rows = [i for i in range(options.each) if (i % 5 == 4) == options.held_out], []
    for event in options.events:
        for case in (make_case(f"{event}-{i}") for i in numbers):
            about = {"event": event, "case": case.name, "detector": case.detector, "photons": case.photons}
            for method in options.methods:
                name, settings = method_and_options(method)
                figures = measure(case, partial(fs.denoise, method=name, **settings))
                rows.append({"method": method, **about, **figures, "fails": ", ".join(failures(figures))})
    table = pd.DataFrame(rows)
    worst = {name: (name, "max" if np.isfinite(highest) else "min") for name, (_, highest) in LIMITS.items()}
    totals = {"cases": ("case", "size"), "failed": ("fails", np.count_nonzero), "mean gain": ("gain", "mean")}
    for by in (["method", "event"], ["method"]):
        summary = table.groupby(by).agg(**totals, **worst).reset_index()
        show(f"The worst of each figure, by {' and '.join(by)}", summary.to_dict("records"))
    if len(failed := table[table["fails"] != ""]):
        show("Cases that fall short", failed.drop(columns="event").to_dict("records"))


if __name__ == "__main__":
    main()

"""Draw the README's first picture, and one for each guide from that guide's own code, into docs/images.

python -m docs.make_pictures [before-after] [calcium] [spots] [z-stacks] [plates]
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import fmdscale as fs
from fmdscale.cli import main
from tests.pages import follow_guide

IMAGES = Path(__file__).resolve().parent / "images"
METHOD = "fmdnet"
LINES = {
    "raw": {"color": "#aab1b8", "linewidth": 1.0},
    "denoised": {"color": "#d9730d", "linewidth": 1.7},
    "truth": {"color": "#20262c", "linewidth": 0.8},
}
OUTLINE = "#35d0e8"
matplotlib.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})


def run_command(command):
    main([*command, "--method", METHOD] if command[0] == "denoise" else command)


def show(axes, image, title, like, aspect=1.0):
    """An image on the grey scale that suits ``like``."""
    low, high = np.quantile(like, [0.001, 0.999])
    axes.imshow(image, cmap="gray", vmin=low, vmax=high, aspect=aspect, interpolation="nearest")
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)


def outline(axes, mask):
    axes.contour(mask, [0.5], colors=OUTLINE, linewidths=0.9)


def before_after():
    detector = {"gain": 8, "offset": 100, "excess_noise": 1.3, "dtype": "uint16"}
    simulated = fs.simulate("calcium", captures=240, shape=(128, 128), photons=4, seed=1, **detector)
    raw, truth = (simulated[name].squeeze().values for name in ("raw", "reference"))
    movies = {"raw": raw, "denoised": fs.denoise(raw, METHOD), "truth": truth}
    activity = np.pad(truth.std(axis=0)[12:-12, 12:-12], 12)
    y, x = np.unravel_index(activity.argmax(), activity.shape)
    moment = truth[:, y, x].argmax()

    figure = Figure(figsize=(9, 5.4), layout="constrained")
    panels = figure.subplot_mosaic([list(movies), ["trace"] * 3], height_ratios=[3, 1.7])
    photons = (truth.mean() - detector["offset"]) / detector["gain"]
    titles = {"raw": f"raw: {photons:.1f} photons a pixel", "denoised": "denoised", "truth": "truth"}
    for name, movie in movies.items():
        show(panels[name], movie[moment], titles[name], truth[moment])
        panels[name].plot(x, y, "o", color=OUTLINE, markerfacecolor="none", markersize=9)
        panels["trace"].plot(movie[:, y - 1 : y + 2, x - 1 : x + 2].mean(axis=(1, 2)), label=name, **LINES[name])
    panels["trace"].set(xlabel="frame", ylabel="counts", xmargin=0)
    panels["trace"].set_title("the mean of 3x3 pixels in the circled cell", loc="left")
    panels["trace"].legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.93))
    return figure


def calcium():
    guide = follow_guide("calcium", run_command)
    truth = guide.practice.reference.squeeze().values
    figure = Figure(figsize=(9, 5.7), layout="constrained")
    panels = figure.subplot_mosaic([["raw", "clean", "cells"], ["traces"] * 3], height_ratios=[3, 2])
    moment = truth.std(axis=(1, 2)).argmax()
    show(panels["raw"], guide.raw[moment], "a raw frame", truth[moment])
    show(panels["clean"], guide.clean[moment], "the denoised frame", truth[moment])
    show(panels["cells"], guide.rise, "the rise, and the cells found", guide.rise)
    outline(panels["cells"], np.any(guide.cells, axis=0))

    axes, largest = panels["traces"], np.argsort(-guide.pixels.ravel())[:3]
    step = np.ceil(np.ptp(guide.dff[largest]))
    for number, cell in enumerate(largest):
        true_dff = (truth[:, guide.cells[cell]].mean(axis=1) - guide.dark) / guide.resting[cell] - 1
        axes.plot(guide.dff[cell] - step * number, color="#1f6fb2", linewidth=1.2)
        axes.plot(true_dff - step * number, **LINES["truth"])
        y, x = np.argwhere(guide.cells[cell]).mean(axis=0)
        panels["cells"].text(x - 1, y - 7, number + 1, color=OUTLINE, weight="bold")
    axes.set_yticks(-step * np.arange(len(largest)), [f"cell {number + 1}" for number in range(len(largest))])
    axes.set(xlabel="frame", xmargin=0)
    axes.set_title(f"ΔF/F, with the traces {step:.0f} apart", loc="left")
    axes.legend(["measured in the raw movie", "truth"], frameon=False, ncols=2, loc=(0.6, 1))
    return figure


def spots():
    guide = follow_guide("spots", run_command)
    truth = guide.practice.reference.squeeze().values
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    raw, clean, tracks = figure.subplots(1, 3)
    moment = len(truth) // 2
    show(raw, guide.raw[moment], "a raw frame", truth[moment])
    show(clean, guide.clean[moment], "denoised, and the spots found", truth[moment])
    found = guide.spots[guide.spots.frame == moment]
    clean.plot(found.x, found.y, "o", color=OUTLINE, markerfacecolor="none", markersize=15, markeredgewidth=0.8)
    show(tracks, np.zeros_like(truth[0]), "tracks of ten frames or more", [0, 1])
    for _, track in guide.spots.groupby("track"):
        if len(track) >= 10:
            tracks.plot(track.x, track.y, linewidth=0.8)
    return figure


def z_stacks():
    guide = follow_guide("z-stacks", run_command)
    truth = guide.practice.reference.squeeze().values
    figure = Figure(figsize=(6.6, 6.8), layout="constrained")
    panels = figure.subplots(3, 3)
    plane, row = truth.sum(axis=(1, 2)).argmax(), truth.sum(axis=(0, 2)).argmax()
    views = {
        "one plane": (lambda stack: stack[plane], 1),
        "from the side": (lambda stack: stack[:, row], 3),
        "maximum projection": (lambda stack: stack.max(axis=0), 1),
    }
    stacks = {"raw": guide.raw, "denoised": guide.clean, "truth": truth}
    for line, (label, (view, aspect)) in zip(panels, views.items(), strict=True):
        line[0].set_ylabel(label)
        for axes, (name, stack) in zip(line, stacks.items(), strict=True):
            show(axes, view(stack), name if label == "one plane" else "", view(truth), aspect)
    return figure


def plates():
    guide = follow_guide("plates", run_command)
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    raw, clean, plate = figure.subplots(1, 3, width_ratios=[1, 1, 1.4])
    before, after = (images.sel(guide.place).isel(channel=0).values for images in (guide.raw, guide.clean))
    show(raw, before, "the nuclei of one site, raw", after)
    show(clean, after, "denoised, and their outlines", after)
    outline(clean, guide.nuclei > 0)
    means = guide.wells["mean"].values.reshape(2, 4)
    plate.imshow(means, cmap="Blues", vmin=0, vmax=1.5 * means.max())
    for (row, column), mean in np.ndenumerate(means):
        plate.text(column, row, f"{mean:.1f}", ha="center", va="center")
    plate.set(title="the reporter in each well, in counts", frame_on=False)
    plate.set(xticks=range(4), xticklabels=["02", "03", "04", "05"], yticks=range(2), yticklabels=["B", "C"])
    return figure


PICTURES = {"before-after": before_after, "calcium": calcium, "spots": spots, "z-stacks": z_stacks, "plates": plates}


def save_small(figure, path):
    """With a palette, the file is a third of the size."""
    figure.savefig(content := io.BytesIO(), dpi=100, bbox_inches="tight")
    Image.open(content).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=2).save(path, optimize=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            figure = PICTURES[name]()
        save_small(figure, IMAGES / f"{'' if name == 'before-after' else 'guide-'}{name}.png")

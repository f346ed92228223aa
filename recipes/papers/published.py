"""Figures from the two papers, and the arguments that every recipe here takes."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import fmdscale as fs

# Zhang et al. 2019, Table 1: a and b for images scaled to [0, 1].
TABLE_1 = {
    ("Confocal", "BPAE_B"): (1.39e-2, -2.16e-4),
    ("Confocal", "BPAE_G"): (1.37e-2, -1.85e-4),
    ("Confocal", "BPAE_R"): (1.21e-2, -1.54e-4),
    ("Confocal", "FISH"): (9.43e-2, -1.60e-3),
    ("Confocal", "MICE"): (1.94e-2, -2.68e-4),
    ("TwoPhoton", "BPAE_B"): (3.31e-2, -8.39e-4),
    ("TwoPhoton", "BPAE_G"): (2.55e-2, -5.43e-4),
    ("TwoPhoton", "BPAE_R"): (2.10e-2, -4.57e-4),
    ("TwoPhoton", "MICE"): (3.38e-2, -9.16e-4),
    ("WideField", "BPAE_B"): (2.29e-4, 2.35e-4),
    ("WideField", "BPAE_G"): (1.94e-3, 1.91e-4),
    ("WideField", "BPAE_R"): (3.55e-4, 1.95e-4),
}

# Table 2: PSNR at 1, 2, 4, 8 and 16 captures.
TABLE_2 = {
    "raw": (27.22, 30.08, 32.86, 36.03, 39.70),
    "nlm": (31.25, 32.85, 34.92, 37.09, 40.04),
    "bm3d": (32.71, 34.09, 36.05, 38.01, 40.61),
    "ksvd": (32.02, 33.69, 35.84, 37.79, 40.36),
    "ksvd-dct": (31.77, 33.45, 35.67, 37.69, 40.32),
    "ksvd-global": (31.98, 33.64, 35.83, 37.82, 40.44),
    "epll": (32.61, 34.07, 36.08, 38.12, 40.83),
    "wnnm": (32.52, 34.04, 36.04, 37.95, 40.45),
    "purelet": (31.95, 33.49, 35.29, 37.25, 39.59),
    "dncnn": (34.88, 36.02, 37.57, 39.28, 41.57),
    "n2n": (35.40, 36.40, 37.59, 39.43, 41.45),
}

# Bähler et al. 2022: mean squared error of the gain and of the Gaussian variance.
POGAIN = {"foi": (3e3, 0.35), "cnn": (1.8e-2, 8e-6), "variance": (8e-6, 1e-6), "cumulant": (3e-6, 5e-7)}


def parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--output", type=Path, default=Path("results"), help="folder for tables and pictures")
    return parser


def with_methods(parser):
    parser.add_argument("--methods", nargs="+", help="by default, all that can run")
    parser.add_argument("--weights", nargs="+", default=[], metavar="METHOD=PATH", type=lambda text: text.split("=", 1))
    parser.add_argument("--noise", default="auto", help="the paper's estimator is foi")
    return parser


def raw_stacks(source, prefer_test_set=False):
    """FMD's stacks, or its test set's raw frames."""
    groups = fs.open_groups(source)
    dataset = groups["test_mix"] if prefer_test_set and "test_mix" in groups else next(iter(groups.values()))
    return dataset.sel(level=1, drop=True) if "level" in dataset.dims else dataset


def keep(result, options, name):
    options.output.mkdir(parents=True, exist_ok=True)
    if isinstance(result, Figure):
        result.savefig(options.output / f"{name}.png", dpi=130)
    else:
        result.to_csv(options.output / f"{name}.csv")
        print(result.to_string(float_format="{:.4g}".format))

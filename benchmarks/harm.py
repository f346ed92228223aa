"""Does denoising with default settings ever harm? Compares each case's result with its input and the true model's.

python -m benchmarks.harm [--methods bm3d fmdnet] [--held-out] [--scenes crowded text] [--cache FILE]
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import fmdscale as fs
from benchmarks.common import show
from benchmarks.harm_cases import case_names, make_case

MOST_HARM = 0.5  # dB under the input
NEAR = 1.0  # dB under the true model's result


def score(names, methods, known):
    """A row for each case and method. `known` holds the true model's gains, and gets those that it lacks."""
    for case in map(make_case, names):
        for method in methods:
            key = f"{method} {case.name}"
            if key not in known:
                known[key] = case.gain(fs.denoise(case.counts, method, noise=case.noise))
            gains = {"gain": case.gain(fs.denoise(case.counts, method)), "true model": known[key]}
            yield {"method": method, "case": case.name, "detector": case.detector, **gains}


def summary(table, by):
    return [
        dict(zip(by, labels, strict=True))
        | {
            "cases": len(rows),
            "harmed": int((rows["gain"] < -MOST_HARM).sum()),
            "least gain, dB": rows["gain"].min(),
            "mean gain, dB": rows["gain"].mean(),
            "with the true model": rows["true model"].mean(),
            "within 1 dB of it": f"{(rows['gain'] > rows['true model'] - NEAR).mean():.1%}",
        }
        for labels, rows in table.groupby(by, sort=False)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["bm3d", "fmdnet"])
    parser.add_argument("--held-out", action="store_true", help="the fifth of the cases that nothing is tuned on")
    parser.add_argument("--scenes", nargs="+")
    parser.add_argument("--cache", type=Path, help="keeps the true model's results; delete it when a denoiser changes")
    options = parser.parse_args()
    names = case_names(options.held_out)
    names = [name for name in names if not options.scenes or name.rpartition("-")[0] in options.scenes]
    known = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    table = pd.DataFrame(score(names, options.methods, known))
    if options.cache:
        options.cache.write_text(json.dumps(known))
    table["scene"] = table["case"].str.rpartition("-")[0]
    for by in (["method", "scene"], ["method", "detector"], ["method"]):
        show(f"By {' and '.join(by)}", summary(table.sort_values("method", kind="stable"), by))
    short = table[(table["gain"] < -MOST_HARM) | (table["gain"] < table["true model"] - NEAR)]
    if len(short):
        show("Cases that fall short", short.drop(columns="scene").to_dict("records"))


if __name__ == "__main__":
    main()

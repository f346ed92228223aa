"""Gather the real images that the bundled networks train and validate on into one file.

    python recipes/networks/prepare_real_data.py DATA real.npz

DATA holds `clean` (scenes) and `movies/lysosomes-for-training-*` for training, and `fmd-pairs` and
`fmd/Confocal_BPAE_B` for validation.
"""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from scenes import as_scene, binned
from skimage.io import imread

import fmdscale as fs


def scene(path):
    """Its own noise is cut by BM3D and by binning, which also sharpens it."""
    image = tifffile.imread(path).astype(np.float32)
    return as_scene(binned(fs.denoise(image.max(axis=-1) if image.ndim == 3 else image, "bm3d")))


def movie(path):
    frames = fs.denoise(tifffile.imread(path), "bm3d")
    low, high = np.quantile(frames, [0.005, 0.9995])
    return np.maximum((frames - low) / (high - low), 0)


def validation_pairs(data):
    for path in sorted(Path(data, "fmd-pairs/raw").iterdir()):
        yield path.stem, tifffile.imread(path), tifffile.imread(path.parents[1] / "gt" / path.name)
    stack = np.stack([imread(path) for path in sorted(Path(data, "fmd/Confocal_BPAE_B/raw/2").iterdir())])
    for n in (1, 4, 16):
        yield f"avg{n}", np.rint(stack[20 : 20 + n].mean(axis=0)), stack.mean(axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output")
    options = parser.parse_args()

    names, noisy, clean = zip(*validation_pairs(options.data), strict=True)
    models = [fs.estimate_noise(frame) for frame in noisy]
    np.savez_compressed(
        options.output,
        scenes=np.float16([scene(path) for path in sorted(options.data.glob("clean/*"))]),
        movies=np.float16([movie(path) for path in sorted(options.data.glob("movies/lysosomes-for-training-*"))]),
        names=names,
        noisy=np.float32(noisy),
        clean=np.float32(clean),
        **{field: np.float32([model[field] for model in models]) for field in ("a", "b", "spectrum")},
    )


if __name__ == "__main__":
    main()

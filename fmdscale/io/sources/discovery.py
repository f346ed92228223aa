"""Finding the image files of a source, and which of them make one field of view."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePosixPath

from fmdscale.errors import InputError
from fmdscale.io.location import Location, version_of
from fmdscale.io.sources.catalogue import Catalogue, Part, View
from fmdscale.io.sources.png import read_png
from fmdscale.io.sources.series import Series, reading
from fmdscale.io.sources.tiff import read_tiff
from fmdscale.schema import check_frame_size

_READERS: dict[str, Callable[[Location, str | None], list[Series]]] = {
    ".png": read_png,
    ".tif": read_tiff,
    ".tiff": read_tiff,
}
_FMD_FOLDER = re.compile(r"raw|gt|avg(\d+)")
_UNKNOWN = "unknown"


def natural_order(name: str) -> list[str | int]:
    """``2.tif`` before ``10.tif``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _parts(file: Location, info: dict[str, object], axes: str | None) -> list[Part]:
    with reading(file):
        found = _READERS[PurePosixPath(file.name).suffix.lower()](file, axes)
    for series in found:
        check_frame_size(*series.frame, file)
    return [Part(series, file, version_of(info)) for series in found]


def _fmd_view(path: PurePosixPath) -> View | None:
    """``Confocal_BPAE_B/raw/1/x.png``, or ``test_mix/avg2/Confocal_BPAE_B_1.png``."""
    folders = path.parts[:-1]
    if len(folders) >= 2 and folders[-2] == "test_mix" and (kind := _FMD_FOLDER.fullmatch(folders[-1])):
        scene = path.stem.rpartition("_")[0]
        modality, _, sample = scene.partition("_")
        view = View(modality, sample, "19", f"test_mix/{scene}", [], group="test_mix")
        view.variable, view.level = ("reference", None) if kind[0] == "gt" else ("raw", int(kind[1] or 1))
        return view
    if len(folders) >= 3 and "_" in folders[-3] and folders[-1].isdigit() and _FMD_FOLDER.fullmatch(folders[-2]):
        modality, _, sample = folders[-3].partition("_")
        variable = {"gt": "reference"}.get(folders[-2], folders[-2])
        return View(modality, sample, folders[-1], f"{folders[-3]}/{folders[-1]}", [], variable)
    return None


def _plain_view(path: PurePosixPath, single_frame: bool) -> View:
    if single_frame:
        labels, name = path.parts[:-1], re.sub(r"[0-9]+", "*", path.name)
    else:
        labels, name = (*path.parts[:-1], path.stem), path.name
    modality, sample = ("/".join(labels[1:-2]) or _UNKNOWN), labels[-2:][0]
    return View(modality, sample, labels[-1] if len(labels) > 1 else "", str(path.with_name(name)), [])


def discover(root: Location, pattern: str | None = None, axes: str | None = None) -> Catalogue:
    """Reads listings and headers only."""
    if root.is_file():
        if PurePosixPath(root.name).suffix.lower() not in _READERS:
            raise InputError(f"{root} is in no format that fmdscale reads ({', '.join(_READERS)}).")
        stem = PurePosixPath(root.name).stem
        return Catalogue(
            root, [View(_UNKNOWN, stem, "", root.name, [part]) for part in _parts(root, root.info(), axes)]
        )
    if not root.exists():
        raise InputError(f"{root} does not exist.")
    views: dict[tuple[object, ...], View] = {}
    skipped: dict[str, int] = defaultdict(int)
    files = root.files()
    for name in sorted(files, key=natural_order):
        path = PurePosixPath(root.name, name)
        if path.suffix.lower() not in _READERS or any(part.startswith(".") for part in path.parts[1:]):
            skipped["files that are not images"] += 1
            continue
        view = _fmd_view(path)
        if view and view.variable.startswith("avg"):
            skipped["files in avg* folders, which `average` recomputes"] += 1
            continue
        for part in _parts(root / name, files[name], axes):
            view = view or _plain_view(path, part.series.planes == part.series.captures == 1)
            view = views.setdefault((view.source, view.variable, view.level), view)
            if view.variable == "raw" or not view.parts:
                view.parts.append(part)
    if not views:
        raise InputError(f"{root} holds no images in a format that fmdscale reads ({', '.join(_READERS)}).")
    return Catalogue(root, list(views.values()), [f"Left out {count} {what}." for what, count in skipped.items()])

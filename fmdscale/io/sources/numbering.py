"""Numbering fields of view: by the numbers in their names where possible, and else in order."""

from collections import defaultdict
from collections.abc import Sequence

from fmdscale.io.sources.catalogue import TEST_SET, KnownFovs, View
from fmdscale.io.sources.naming import numbers_in

_LARGEST = 2**31 - 1  # beyond it a number is a time stamp

Cell = tuple[str, str, bool]


def is_test_scene(modality: str, sample: str, source: str) -> bool:
    return source == f"{TEST_SET}/{modality}_{sample}"


def _cell(modality: str, sample: str, source: str) -> Cell:
    """The scope in which FOV numbers must differ. FMD's test set is its own, since it repeats a FOV of the main set."""
    return modality, sample, is_test_scene(modality, sample, source)


def _numbers_in_names(names: dict[str, str]) -> dict[str, int]:
    """Each source's number: the only one in its name, or the only one that varies. Empty if there is no such."""
    found = [numbers_in(name) for name in names.values()]
    if len(set(map(len, found))) > 1:
        return {}
    columns = list(zip(*found, strict=True))
    columns = columns if len(columns) == 1 else [column for column in columns if len(set(column)) > 1]
    return dict(zip(names, columns[0], strict=True)) if len(columns) == 1 and max(columns[0]) <= _LARGEST else {}


def number_fovs(views: Sequence[View], known: KnownFovs) -> KnownFovs:
    """Number the views. Known ones keep their numbers; new ones take those in their names if free, else the next."""
    fovs = dict(known)
    taken: dict[Cell, set[int]] = defaultdict(set)
    cells: dict[Cell, dict[str, str]] = defaultdict(dict)
    for key, fov in known.items():
        taken[_cell(*key)].add(fov)
    for view in (view for view in views if not view.goes_with):
        cells[_cell(*view.key)][view.source] = view.name
    for cell, names in cells.items():
        new = [source for source in names if (*cell[:2], source) not in known]
        named = _numbers_in_names(names) or _numbers_in_names({source: names[source] for source in new})
        numbers = [named[source] for source in new if source in named]
        if len(set(numbers) - taken[cell]) < len(new):
            first = max(taken[cell], default=0) + 1
            numbers = list(range(first, first + len(new)))
        fovs |= {(*cell[:2], source): fov for source, fov in zip(new, numbers, strict=True)}
    for view in (view for view in views if view.goes_with):
        fovs.setdefault(view.key, fovs[view.modality, view.sample, view.goes_with])
    return fovs

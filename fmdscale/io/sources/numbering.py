"""The numbers of fields of view."""

from collections import defaultdict
from collections.abc import Sequence

from fmdscale.io.sources.catalogue import TEST_SET, KnownFovs, View
from fmdscale.io.sources.naming import numbers_in

_LARGEST = 2**31 - 1  # beyond it a number is a time stamp

Cell = tuple[str, str, bool]


def is_test_scene(modality: str, sample: str, source: str) -> bool:
    return source == f"{TEST_SET}/{modality}_{sample}"


def _cell(modality: str, sample: str, source: str) -> Cell:
    """The test set repeats a field of view of the main set, in a dataset of its own."""
    return modality, sample, is_test_scene(modality, sample, source)


def _numbers_in_names(names: dict[str, str]) -> dict[str, int]:
    """By source: each name's only number, or the only one that differs between the names. Or nothing."""
    found = [numbers_in(name) for name in names.values()]
    if len(set(map(len, found))) > 1:
        return {}
    columns = list(zip(*found, strict=True))
    columns = columns if len(columns) == 1 else [column for column in columns if len(set(column)) > 1]
    return dict(zip(names, columns[0], strict=True)) if len(columns) == 1 and max(columns[0]) <= _LARGEST else {}


def number_fovs(views: Sequence[View], known: KnownFovs) -> KnownFovs:
    """Known numbers stay. New views take the numbers in their names if all those are free, else the next ones."""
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

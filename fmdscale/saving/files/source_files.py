"""Splitting a field of view as its source's files were, so that a mirrored folder has a file for each of them.

The coordinate ``file_number`` says so where channels or planes had files of their own. Archives of version 0.1.0 lack
it, and their ``files`` only list them capture by capture, and within one by channel. Such a field is cut only where
their number and names leave no doubt, since a wrong name misleads a measurement.
"""

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fmdscale.saving.files.fields import Field

_MOST_CHANNELS = 16
_WORD = re.compile(r"\d+|[^\W\d_]+")


def _names_channel(words: Counter[str], channel: str) -> bool:
    return any(part == word if part.isdigit() else part in word for part in _WORD.findall(channel) for word in words)


def _by_channel(files: Sequence[str], channels: Sequence[str]) -> Iterator[list[Sequence[str]]]:
    """Each way of dealing the files out to the channels in turn such that every file's name has its channel's."""
    words = [Counter(_WORD.findall(file)) for file in files]
    common = reduce(operator.and_, words)
    for period in (period for period in range(2, _MOST_CHANNELS + 1) if len(files) % period == 0):
        starts = [
            [
                start
                for start in range(period)
                if all(_names_channel(own - common, name) for own in words[start::period])
            ]
            for name in channels
        ]
        if all(starts):
            yield [files[own[0] :: period] if len(own) == 1 else [] for own in starts]


def _may_be_cut(field: Field, files: Sequence[str]) -> bool:
    """Whether the ``files`` coordinate still matches the frames. It would survive a user's reordering of them."""
    is_ours = field.stacks.lineage.is_tracked
    is_whole = set(field.captures) == {field.facts.get("captures")}
    may_be_planes = "Z" in field.image.axes and len(files) % field.image.planes == 0
    is_selection = any(step["operation"] == "select" for step in field.image.record["recipe"])
    # The files of an OME set are one image by their metadata, and no longer would be.
    is_set = ".ome." in files[0].lower() and "*" not in field.facts.get("source", "")
    return is_ours and is_whole and not (may_be_planes or is_selection or is_set)


class FieldFiles(NamedTuple):
    """A field or one of its channels, and the files that held it."""

    field: Field
    files: Sequence[str]
    places: Sequence[tuple[int, int | None]] = ()  # if each file held one capture: that, and its plane if only one


def _by_number(field: Field, files: Sequence[str]) -> list[FieldFiles] | None:
    """Each channel with its files, if every file held one frame or one volume of one channel."""
    if not field.stacks.lineage.is_tracked:
        return None
    cuts = []
    for channel, (numbers, captures) in enumerate(zip(field.file_numbers, field.captures, strict=True)):
        if len(numbers) != field.image.planes or numbers.shape[1] < captures or not 0 < numbers.max() <= len(files):
            return None
        are_volumes = (numbers == numbers[0]).all()
        table = (numbers[:1] if are_volumes else numbers)[:, :captures].T.astype(int)
        places = [(capture, None if are_volumes else plane) for capture, plane in np.argwhere(table).tolist()]
        cuts.append(FieldFiles(field.channel(channel), [files[number - 1] for number in table[table > 0]], places))
    named = [file for cut in cuts for file in cut.files]
    return cuts if len(set(named)) == len(named) and all(cut.files for cut in cuts) else None


def _one_per_capture(field: Field, files: Sequence[str]) -> FieldFiles:
    return FieldFiles(field, files, [(capture, None) for capture in range(len(files))])


def with_files(field: Field) -> list[FieldFiles]:
    """Split a field by channel if each had files of its own, and give each part the files that held it."""
    files = str(field.facts["files"]).split("\n") if field.facts.get("files") else []
    if len(files) > 1 and field.file_numbers and (cuts := _by_number(field, files)):
        return cuts
    if len(files) < 2 or not _may_be_cut(field, files):
        return [FieldFiles(field, files)]
    captures, channels = field.facts["captures"], field.image.channels
    ways = list(_by_channel(files, channels)) if "C" in field.image.axes else []
    for way in ways:
        if all(len(own) == captures for own in way) and len({own[0] for own in way}) == len(way):
            return [_one_per_capture(field.channel(i), own) for i, own in enumerate(way)]
    return [_one_per_capture(field, files) if len(files) == captures and not ways else FieldFiles(field, files)]

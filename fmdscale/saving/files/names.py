"""Turning labels and source paths into file names that stay inside the target and differ from each other."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fmdscale.lineage import hex_digest

_UNSAFE = re.compile(r'[\x00-\x1f/\\<>:"|?*\ud800-\udfff]|^[. ]|[. ]$')
_LONGEST = 180  # bytes, which leaves room for what is added to a name
_SUFFIX = re.compile(r"(\.companion)?(\.ome)?\.[a-z][a-z0-9]{1,4}$", re.IGNORECASE)


def safe_name(text: object) -> str:
    """The text as one file name: unsafe characters become ``_``, and a long one is cut and gains a hash."""
    name = _UNSAFE.sub("_", str(text)) or "_"
    short = name.encode()[:_LONGEST].decode(errors="ignore")
    return name if short == name else f"{short}-{hex_digest(name)}"


def label_name(dim: str, label: Any) -> str:
    """One label as a file name: ``Confocal`` for a modality or a sample, and else like ``fov3``."""
    return safe_name(label if dim in ("modality", "sample") else f"{dim}{label}")


def flat_name(labels: Mapping[str, Any]) -> str:
    """All the labels as one file name, such as ``Confocal_BPAE_fov3``."""
    return safe_name("_".join(label_name(dim, label) for dim, label in labels.items()) or "image")


def split_suffix(path: str) -> tuple[str, str]:
    """Split a path into a safe stem and its suffix: ``a/b.ome.tif`` gives ``a/b`` and ``.ome.tif``."""
    stem = _SUFFIX.sub("", path)
    return "/".join(map(safe_name, stem.split("/"))), path[len(stem) :]


def folded(path: str) -> str:
    """The path without case or Unicode form, as the file systems of macOS and Windows compare it."""
    return unicodedata.normalize("NFC", path).casefold()


def clashing(paths: Sequence[Sequence[str]], reserved: Sequence[str] = ()) -> list[bool]:
    """For each list of paths, whether one of them is reserved or also in another list."""
    counts = Counter(map(folded, [*reserved, *(path for own in paths for path in own)]))
    return [any(counts[folded(path)] > 1 for path in own) for own in paths]


def marks_apart(paths: Sequence[str], subjects: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """What to add to each path to make it unique: nothing, or a hash of its subject if it clashes."""
    clashes = clashing([[path] for path in paths], reserved)
    return [f"-{hex_digest(subject)}" if clash else "" for subject, clash in zip(subjects, clashes, strict=True)]

"""Finding out whether someone has edited a file that has no receipt, by comparing its bytes or its pixels."""

import math
import uuid
from collections.abc import Collection, Sequence

import numpy as np
import tifffile

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Location
from fmdscale.io.writers.tiff import tiff_type
from fmdscale.saving.blocks import checksum
from fmdscale.saving.files.pieces import Piece, by_image
from fmdscale.saving.files.plan import Site, Writer, Written

_COMPARED_BYTES = 2**24


def _is_part_of(old: Location, new: Location) -> bool:
    """Whether the old file has nothing that the new lacks. A power cut can leave it short, or ending in zeros."""
    if (size := old.stat().size) > new.stat().size:
        return False
    spans = ((start, min(start + _COMPARED_BYTES, size)) for start in range(0, size, _COMPARED_BYTES))
    return all(bytes(new.read(*span)).startswith(bytes(old.read(*span)).rstrip(b"\0")) for span in spans)


def write_unless_edited(unverified: Collection[str], write: Writer, site: Site, pieces: Sequence[Piece]) -> Written:
    """Write new files in a temporary folder, and move them in unless that would replace someone's edit.

    ``unverified`` names the files that a killed run has left without a receipt. Each is compared with its new copy.
    """
    aside = site.work / f"aside-{uuid.uuid4().hex}"
    try:
        written = write(Site(aside, site.work), pieces)
        paths = {file: file.relative_to(aside) for file in written if file.url.startswith(f"{aside.url}/")}
        for file, path in paths.items():
            if path in unverified and (site.root / path).exists() and not _is_part_of(site.root / path, file):
                raise InputError(
                    f"{path} is not as fmdscale writes it: edited or damaged. "
                    "To keep it, move it elsewhere. --replace writes it again, which deletes that version."
                )
        for file, path in paths.items():
            file.move_to(site.root / path)
        return {site.root / paths[file] if file in paths else file: head for file, head in written.items()}
    finally:
        aside.remove()


def has_its_pixels(file: Location, pieces: Sequence[Piece], ome: bool) -> bool:
    """Whether a TIFF of ours still gives the checksums in its pieces' metadata."""
    with file.open() as handle, tifffile.TiffFile(handle) as tiff:
        offsets = [series.dataoffset for series in tiff.series]
    images = by_image(piece for piece in pieces if piece.held)
    if len(offsets) != len(images):
        return False
    for offset, (image, own) in zip(offsets, images.items(), strict=True):
        if offset is None:
            return False
        dtype = tiff_type(image, ome)
        size = math.prod(image.frame) * dtype.itemsize
        for piece in own:
            frames = np.empty((len(piece.planes), len(piece.held), *image.frame), image.dtype)
            for z, t in np.ndindex(frames.shape[:2]):
                page = (piece.held[t] * image.planes + piece.planes[z]) * len(image.channels) + piece.channel
                content = file.read(offset + page * size, offset + (page + 1) * size)
                if len(content) != size:
                    return False
                frames[z, t] = np.frombuffer(content, dtype).reshape(image.frame)
            if checksum(frames, piece.starts) != piece.metadata.get("checksum"):
                return False
    return True

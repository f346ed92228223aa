"""The metadata that gathers several OME-Zarr images in one store: a collection or a plate.

Each function gives files by their paths. The root's come last, so that a store opens only once it is whole.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fmdscale.io.sources.naming import natural_order, row_name, row_number
from fmdscale.io.writers.image_info import without_blanks
from fmdscale.io.writers.ome_xml import Described, ome_xml
from fmdscale.io.writers.ome_zarr import Files, Pyramid, Version

SERIES_GROUP = "OME"


def _have_one(images: Sequence[Described], *fields: str) -> bool:
    """Whether there are images, and all agree in these fields of `ImageInfo`."""
    return len({repr([getattr(one.image, field) for field in fields]) for one in images}) == 1


def _can_be_tiled(images: Sequence[Described]) -> bool:
    """Whether a reader may lay the images side by side in one array, with the first one's scale and channels."""
    if not _have_one(images, "axes", "channels", "planes", "frame", "dtype"):
        return False
    infos = [one.image for one in images]
    scales = np.array([(one.pixel_width, one.pixel_height, one.z_step, one.frame_interval) for one in infos], float)
    # Steps that come from stage positions or time stamps differ a little.
    return len({one.captures for one in images}) == 1 and np.allclose(scales, scales[0], 0.02, 0, equal_nan=True)


def collection_documents(version: Version, paths: Sequence[str], images: Sequence[Described]) -> Files:
    """A collection in the layout of bioformats2raw.

    napari finds the images by their IDs in the XML, which are therefore their paths. ome-zarr-py does not know this
    layout, but tiles the images that a group lists as the fields of a well.
    """
    root: dict[str, Any] = {"bioformats2raw.layout": 3}
    if len(images) == len(paths) and _can_be_tiled(images):
        root["well"] = {"images": [{"path": path} for path in sorted(paths, key=natural_order)]}
    xml = {f"{SERIES_GROUP}/METADATA.ome.xml": ome_xml(images)}
    return xml | version.group(f"{SERIES_GROUP}/", {"series": paths}) | version.group("", root)


def _scenes(version: Version, images: Sequence[Described]) -> dict[str, Any]:
    """Root attributes from which bioio, which knows no plates, lists the images as scenes.

    In 0.5 they lie outside the ``ome`` attribute, where no other reader looks. In 0.4, napari would take them for one
    image and not show the plate. All scenes share one list of channels.
    """
    if not (version.is_sharded and _have_one(images, "channels")):
        return {}
    ordered = sorted(images, key=lambda one: natural_order(one.id))
    return {
        "multiscales": [
            Pyramid(one.image, (1, 1), version).multiscale(f"{one.id}/") | {"name": one.id} for one in ordered
        ],
        "omero": {"channels": [without_blanks({"label": channel.name}) for channel in ordered[0].image.details]},
    }


def _from_the_corner(rows: Sequence[str], columns: Sequence[str]) -> tuple[list[str], list[str]]:
    """With the empty rows and columns from A1 on, so that a viewer shows each well in its place."""
    named, width = {int(column): column for column in columns}, min(map(len, columns), default=1)
    return (
        [row_name(i + 1) for i in range(max(map(row_number, rows), default=1))],
        [named.get(i, f"{i:0{width}}") for i in range(min([1, *named]), max(named, default=1) + 1)],
    )


def plate_documents(
    version: Version, name: str, paths: Sequence[str], images: Sequence[Described], has_wells: bool
) -> Files:
    """A plate of the images at paths such as ``B/03/1``. Unless it ``has_wells``, its rows are the names of samples."""
    wells = defaultdict[tuple[str, str], list[str]](list)
    for row, column, field in (path.split("/") for path in sorted(paths, key=natural_order)):
        wells[row, column].append(field)
    rows, columns = (sorted({well[i] for well in wells}, key=natural_order) for i in range(2))
    if has_wells:
        rows, columns = _from_the_corner(rows, columns)
    documents: Files = {}
    for (row, column), fields in wells.items():
        documents |= version.group(f"{row}/", {})
        documents |= version.group(f"{row}/{column}/", {"well": {"images": [{"path": field} for field in fields]}})
    plate = {
        "name": name,
        "rows": [{"name": row} for row in rows],
        "columns": [{"name": column} for column in columns],
        "wells": [
            {"path": f"{row}/{column}", "rowIndex": rows.index(row), "columnIndex": columns.index(column)}
            for row, column in wells
        ],
        "field_count": max(map(len, wells.values()), default=1),
    }
    return documents | version.group("", {"plate": plate}, **_scenes(version, images))

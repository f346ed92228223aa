"""The record that fmdscale leaves in the TIFF and OME-Zarr files that it writes, read back for their recipe."""

import json
from typing import Any
from xml.etree.ElementTree import fromstring

from fmdscale.io.writers.image_info import RECORD_PREFIX
from fmdscale.lineage import Step

# Other programs copy the record into the files that they save, whatever they did to the pixels.
_OUR_IMAGEJ, _OUR_OME = "ImageJ=1.11a\n", 'Creator="fmdscale"'


def recipe_in(record: Any) -> tuple[Step, ...]:
    """The operations that made a record's images. Empty if the images differ in those, or the record is malformed."""
    try:
        first, *others = (image["recipe"] for image in record["images"])
        is_sound = all(isinstance(step["operation"], str) for step in first)
    except (LookupError, TypeError, ValueError):
        return ()
    return tuple(first) if is_sound and all(other == first for other in others) else ()


def record_in_tiff(tiff: Any) -> Any:
    """The record of an open TIFF file, or None unless the file is as fmdscale wrote it."""
    description, text = tiff.pages.first.description, ""
    try:
        if description.startswith(_OUR_IMAGEJ):
            text = str(tiff.imagej_metadata.get("Info"))
        elif _OUR_OME in description[:256]:
            text = fromstring(description).findtext("{*}Image/{*}Description", "")
        return json.loads(text.removeprefix(RECORD_PREFIX)) if text.startswith(RECORD_PREFIX) else None
    except (SyntaxError, ValueError):
        return None

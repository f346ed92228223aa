"""The ``export`` command: converting images to another file format."""

from typing import TYPE_CHECKING

from fmdscale.cli.display import say
from fmdscale.cli.options import Reading, Running, Saving
from fmdscale.cli.writing import fail_if_incomplete, write_result
from fmdscale.errors import InputError

if TYPE_CHECKING:
    import xarray as xr


def _chosen(dataset: "xr.Dataset", variable: str | None, layout: str) -> "xr.Dataset":
    from fmdscale.datasets import main_images
    from fmdscale.schema import image_names

    names = image_names(dataset)
    if variable is not None and variable not in names:
        raise InputError(f"The source has no images named {variable!r}. It has: {', '.join(names)}.")
    main = str(main_images(dataset).name)
    kept = [variable] if variable else {"archive": names, "fmd": [main, "reference"]}.get(layout, [main])
    others = [name for name in names if name not in kept]
    for name in () if variable else others:
        say(f"Left out {name}. To export it, add --variable {name}.")
    return dataset.drop_vars(others)


def export(
    source: str,
    target: str,
    /,
    *,
    variable: str | None = None,
    reading: Reading = Reading(),
    saving: Saving = Saving(),
    running: Running = Running(),
) -> None:
    """Write images in another format, in their own pixel type. Run again, it writes only what is missing.

    Args:
        source: An archive, a result, a folder or one file; a path or a URL.
        target: A .tif, .ome.tif, .ome.zarr or .zarr, or a folder that mirrors the source's files.
        variable: Which images, such as reference. By default raw, or a result's only one.
    """
    from fmdscale.saving.save import format_of

    layout = format_of(target, saving.format)
    with running.session():
        groups = reading.open(source, masked=False)
        chosen = {name: _chosen(dataset, variable, layout) for name, dataset in groups.items()}
        fail_if_incomplete(write_result(chosen, target, saving))

"""The ``camera`` command: calibrating an sCMOS camera from dark frames and flat fields."""

from typing import Annotated

from cyclopts import Parameter

from fmdscale.cli.display import say
from fmdscale.cli.options import Reading, Running
from fmdscale.errors import InputError


def camera(
    source: str,
    /,
    *,
    flats: tuple[str, ...] = (),
    no_darks: bool = False,
    target: Annotated[str, Parameter(name=["--output", "-o"])] = "camera.tif",
    overwrite: bool = False,
    reading: Reading = Reading(),
    running: Running = Running(),
) -> None:
    """Measure each pixel's offset, noise and gain in an sCMOS camera, for --camera.

    Args:
        source: Dark frames, 200 or more: an archive, a folder or one file; a path or a URL.
        flats: Frames of an empty, evenly lit field at one or several levels, for the gain. Repeat it for several files.
        no_darks: The source holds ordinary images, of many fields or of a moving scene. Find the defects in those.
        target: The camera file, a .tif. A figure of the maps goes beside it, as a .png.
        overwrite: Replace a camera file that holds other maps.
    """
    from fmdscale.io.camera_file import check_camera_target, save_camera
    from fmdscale.io.opening import open_groups
    from fmdscale.io.storage.location import Location, redact
    from fmdscale.saving.guards import refuse_own_source
    from fmdscale.studies.camera.calibrate import calibrate_camera
    from fmdscale.studies.camera.summary import check_figure_target, describe_camera, save_figure

    if no_darks and flats:
        raise InputError("Flat fields show the gain only beside dark frames. Leave out --flats, or --no-darks.")
    check_camera_target(file := Location.of(target))
    check_figure_target(figure := file.parent / f"{file.name.rpartition('.')[0]}.png")
    with running.session():
        frames, lit = reading.open(source), [dataset for path in flats for dataset in open_groups(path).values()]
        refuse_own_source([*frames.values(), *lit], file)
        found = calibrate_camera(images=frames) if no_darks else calibrate_camera(frames, lit or None)
    print(*describe_camera(found), sep="\n")
    save_camera(found, target, overwrite=overwrite)
    save_figure(found, figure)
    say(f"{figure} shows the maps. Use them with: --camera {redact(target)}")

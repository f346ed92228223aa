"""Groups of options that several commands share. Each field's docstring is its text in ``--help``."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators

from fmdscale.cli.display import mention_compiling, progress_display, say
from fmdscale.errors import InputError
from fmdscale.schema import FOV_DIMS, SERIES_DIMS

if TYPE_CHECKING:
    import xarray as xr

_MAP_NAME = "(?:offset|variance|gain)="


@Parameter(name="*", group="Reading the source")
@dataclass(frozen=True)
class Files:
    """The options that say how to read image files."""

    pattern: str | None = None
    """Where the labels are in the files' paths, such as "{sample}_s{fov}_w{channel}_t{capture}.tif"."""
    axes: str | None = None
    """The files' true axes, such as TYX for a movie that was saved as Z."""
    dataset: str | None = None
    """In an HDF5 or NWB file that holds several arrays of images, the path of the one to read."""


@Parameter(name="*", group="Reading the source")
@dataclass(frozen=True)
class Reading(Files):
    """The options for reading a source, and for taking a part of it."""

    select: tuple[str, ...] = ()
    """A part of the source, such as sample=MICE,fov=3,4 or capture=0-9."""
    group: str | None = None
    """If the source has frames of several sizes or types, the group to use. `info` lists the groups."""

    def open(self, source: str, masked: bool = True) -> dict[str, "xr.Dataset"]:
        from fmdscale.io.opening import choose_group, open_groups
        from fmdscale.ops.selection import parse_selection, select_groups

        groups = open_groups(source, masked=masked, pattern=self.pattern, axes=self.axes, dataset=self.dataset)
        if self.group is not None:
            groups = {self.group: choose_group(groups, self.group, source)}
        return select_groups(groups, parse_selection(",".join(self.select), groups)) if self.select else groups


@Parameter(name="*", group="Where it runs")
@dataclass(frozen=True)
class Running:
    """The options that say where a command's work runs."""

    scheduler: str | None = None
    """Run on a dask cluster. Give its scheduler's address, or its scheduler file."""
    cores: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None
    """Without a scheduler, how many cores to use. By default, all that are available."""

    @contextmanager
    def session(self, gpus: bool = False) -> Iterator[None]:
        """Set up the scheduler and the progress display for a command.

        With ``gpus``, a machine that has several GPUs starts a worker for each. A single GPU is used by this process.
        """
        import dask.threaded

        from fmdscale.cluster.schedulers import join
        from fmdscale.progress import watched_by

        # Unless it is handed a function, dask imports distributed to look for a client.
        here = {"scheduler": dask.config.get("scheduler", None) or dask.threaded.get, "num_workers": self.cores}
        with ExitStack() as stack:
            stack.enter_context(join(self.scheduler) if self.scheduler else dask.config.set(here))
            if gpus and not self.scheduler:
                from fmdscale.cluster.embedded import gpu_cluster
                from fmdscale.runtime.gpus import visible_gpus

                if len(visible_gpus()) > 1:
                    stack.enter_context(gpu_cluster())
            stack.enter_context(watched_by(stack.enter_context(progress_display())))
            stack.enter_context(mention_compiling())
            yield


@Parameter(name="*", group="Writing the target")
@dataclass(frozen=True)
class Writing:
    """The options for a target that already exists, and for stacks that fail."""

    overwrite: bool = False
    """Delete what the target holds, once the new result is whole. Never the source, nor a folder of another program."""
    replace: bool = False
    """Write the stacks whose source has changed, in place of the stored ones."""
    skip_failed: bool = False
    """Finish the target without the stacks that fail."""
    dry_run: bool = False
    """Print the stacks, bytes, tasks and memory that the job needs, and write nothing."""


@Parameter(name="*", group="Writing the target")
@dataclass(frozen=True)
class Saving(Writing):
    """The options for writing a result, with its pixel type and format."""

    dtype: str | None = None
    """Round to an integer type, such as uint16, and count the pixels that are clipped."""
    format: str | None = None
    """For a folder: tif, ome.tif, or fmd for the FMD layout. For an .ome.zarr: 0.4 to write that older version, and
    plate or plate-0.4 to give each field of view a well of a plate."""


@Parameter(name="*", group="Calibration")
@dataclass(frozen=True)
class Pooling:
    """The options that say which frames share a noise model."""

    by: str | None = None
    """Stacks that agree in these labels, such as modality,sample, share a noise model. By default each has its own."""
    per_frame: bool = False
    """Estimate a noise model for each frame, as the FMD paper does."""
    offset: float | None = None
    """The detector's offset in counts, if it is known."""

    def __post_init__(self) -> None:
        if self.per_frame and self.by is not None:
            raise InputError("--per-frame gives each frame a noise model, and --by shares one. Give only one of them.")
        if self.offset is not None and not math.isfinite(self.offset):
            raise InputError(f"--offset is {self.offset}, but must be a number of counts.")

    def options(self, images: "xr.DataArray") -> dict[str, Any]:
        """These options as arguments of `estimate_noise`. Channels never share a model."""
        dim: list[str] | None = [] if self.per_frame else None
        if self.by is not None:
            kept = listed([self.by])
            if unknown := [name for name in kept if name not in (*FOV_DIMS, "channel", "level")]:
                raise InputError(f"Cannot pool by {unknown[0]!r}. Choose from: {', '.join(FOV_DIMS)}.")
            dim = [*SERIES_DIMS, *(name for name in FOV_DIMS if name not in kept and name in images.dims)]
        return {"dim": dim, "offset": self.offset}


@Parameter(name="*", group="An sCMOS camera")
@dataclass(frozen=True)
class CameraOptions:
    """The options that give an sCMOS camera's maps."""

    camera: str | None = None
    """Its maps: a file from `fmdscale camera`, a folder of a maker's TIFFs, or offset=FILE,variance=FILE,gain=FILE."""
    origin: str | None = None
    """If the frames are a region of the sensor, the row and column of their first pixel, from 0: Y,X."""

    def given(self) -> dict[str, Any]:
        """As the arguments ``camera`` and ``origin``."""
        camera: Any = self.camera
        if camera and re.match(_MAP_NAME, camera):
            camera = named_values(re.split(rf"\s*,\s*(?={_MAP_NAME})", camera), "--camera")
        if self.origin is not None and not re.fullmatch(r"\s*[0-9]+\s*,\s*[0-9]+\s*", self.origin):
            raise InputError(f"--origin is {self.origin!r}, but must be a row and a column, such as 512,256.")
        return {"camera": camera, "origin": self.origin and tuple(map(int, self.origin.split(",")))}

    def correct(self, groups: dict[str, "xr.Dataset"]) -> dict[str, "xr.Dataset"]:
        from fmdscale.ops.camera import corrected_groups

        return corrected_groups(groups, **self.given())


def mention_defects(datasets: Iterable["xr.Dataset"]) -> None:
    """Say so if raw frames show hot or noisy pixels."""
    from fmdscale.studies.camera.notice import defect_notice

    if notice := defect_notice(datasets):
        say(notice)


def listed(arguments: Sequence[str]) -> list[str]:
    """The items of an option that may be repeated, or given once with commas."""
    return [item.strip() for argument in arguments for item in argument.split(",") if item.strip()]


def named_values(arguments: Sequence[str], flag: str) -> dict[str, str]:
    if wrong := [argument for argument in arguments if "=" not in argument]:
        raise InputError(f"{flag} takes NAME=VALUE, but was given {wrong[0]!r}.")
    return dict(argument.split("=", 1) for argument in arguments)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


@Parameter(name="*", group="Options of the method")
@dataclass(frozen=True)
class MethodOptions:
    """The options that are passed on to the denoising method."""

    profile: str | None = None
    """For bm3d and bm4d: default or fast. For fmdnet: default or best."""
    neighbours: int | None = None
    """For fmdnet and bm4d: the most frames to use on each side of a frame. With 0, each frame is taken alone."""
    device: str | None = None
    """For networks: cpu or cuda. By default, a GPU where there is one."""
    data_range: float | None = None
    """For networks that expect 8-bit counts: the value that stands for 255."""
    option: tuple[str, ...] = ()
    """Any other option of the method, as NAME=VALUE."""

    def given(self) -> dict[str, Any]:
        named = {name: value for name, value in vars(self).items() if value is not None and name != "option"}
        others = {name.replace("-", "_"): text for name, text in named_values(self.option, "--option").items()}
        if taken := others.keys() & {"images", "method", "noise"}:
            raise InputError(f"--option is for the method's own options, and {min(taken)!r} is not one of them.")
        return named | {name: _literal(text) for name, text in others.items()}

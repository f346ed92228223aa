"""An export from its plan to its end."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.datasets import main_images
from fmdscale.errors import InputError, StoreError
from fmdscale.io.storage.location import Location
from fmdscale.lineage import hex_digest
from fmdscale.messages import failure_lines, list_briefly, plural, readable_bytes
from fmdscale.ops.images import labelled
from fmdscale.saving.files.destinations import File, Folder
from fmdscale.saving.files.fields import Field, Variable
from fmdscale.saving.files.plan import Output, stamp_of
from fmdscale.saving.files.tiff_files import TiffFile, TiffPacker, is_ome, tiff_bundle
from fmdscale.saving.formats import Format
from fmdscale.saving.outcome import Outcome
from fmdscale.saving.targets import refuse_own_source
from fmdscale.schema import image_names


def _variable(dataset: xr.Dataset, group: str, kind: Format, dtype: np.dtype[Any] | None) -> Variable:
    images = labelled(main_images(dataset))
    written = {images.name, *(["reference"] if kind.layout == "fmd" else [])}
    if others := [name for name in image_names(dataset) if name not in written]:
        raise InputError(
            f"The result holds {images.name} and {others[0]}, but only .zarr takes several image variables. "
            f"Save one at a time: result[{images.name!r}]."
        )
    if kind.layout == "fmd":
        from fmdscale.saving.files.fmd_layout import png_type

        dtype = png_type(images, dtype)
    return Variable(dataset, str(images.name), group, dtype)


def _plan_file(fields: Sequence[Field], target: Location, overwrite: bool) -> tuple[File, list[Output]]:
    if len(fields) > 1 and not is_ome(target.name):
        raise InputError(
            f"{target} can hold one field of view, but there are {len(fields):,}. "
            "Select one, or write a folder, .ome.tif, .ome.zarr or .zarr."
        )
    file = File(target, overwrite)
    packer = TiffPacker([TiffFile(target)], file.work, stamp_of(fields), may_replace=overwrite)
    pieces = [(field, piece) for field in fields for piece in field.pieces()]
    return file, [Output("", [], [tiff_bundle(pieces, packer)])]


def _plan(
    fields: Sequence[Field], target: Location, kind: Format, job: str, overwrite: bool
) -> tuple[File | Folder, list[Output]]:
    # Each writer is imported when it is needed, so that one small TIFF starts fast.
    if kind.layout == "file":
        return _plan_file(fields, target, overwrite)
    if kind.layout == "ome.zarr":
        from fmdscale.saving.files.ome_zarr_images import plan_ome_zarr

        return plan_ome_zarr(fields, target, job, overwrite)
    folder = Folder(target, job, overwrite)
    if kind.layout == "fmd":
        from fmdscale.saving.files.fmd_layout import fmd_outputs

        return folder, fmd_outputs(fields, target)
    from fmdscale.saving.files.mirror import mirror_outputs

    return folder, mirror_outputs(fields, folder, kind.flavour)


class Export:
    """Making one plans the work and checks the target. Only `write` changes anything."""

    def __init__(
        self,
        groups: Mapping[str, xr.Dataset],
        target: Location,
        kind: Format,
        dtype: np.dtype[Any] | None,
        overwrite: bool,
    ) -> None:
        target.require_writable()
        refuse_own_source(groups.values(), target)
        self.target = target
        self.variables = [_variable(dataset, group, kind, dtype) for group, dataset in groups.items()]
        if not (fields := [field for variable in self.variables for field in variable.fields()]):
            raise self._nothing_to_write()
        job = hex_digest([sorted({variable.job for variable in self.variables}), kind, str(dtype)])
        self.destination, outputs = _plan(fields, target, kind, job, overwrite)
        self.run = self.destination.inspect(outputs)

    def _nothing_to_write(self) -> InputError:
        return InputError(f"The result holds no frame, or only NaN, so there is nothing to write to {self.target}.")

    def describe(self) -> Iterator[str]:
        steps = self.run.pending
        size = sum(piece.pixels * piece.header.dtype.itemsize for step in steps for piece in step.pieces)
        stacks = plural(len({(step.field, piece.channel) for step in steps for piece in step.pieces}), "stack")
        yield f"To do: {stacks} in {plural(len(steps), 'task')}, {readable_bytes(size)} before compression."
        yield f"Finished already: {plural(len(self.run.notes), 'task')}."

    def write(self, skip_failed: bool) -> Outcome:
        run, destination = self.run, self.destination
        destination.begin(run)
        try:
            run.run_steps()
            run.finish(skip_failed)
            self._refuse_failures(skip_failed)
        except BaseException:
            destination.abandon()
            raise
        destination.end(run, run.failed_outputs())
        if not run.holds_frames:
            raise self._nothing_to_write()
        outcome = run.conclude()
        outcome.tables = {variable.group: variable.tables() for variable in self.variables}
        return outcome

    def _refuse_failures(self, skip_failed: bool) -> None:
        failed, others_left = self.run.outcome.failed, self.run.holds_frames
        if failed and not (skip_failed and others_left):
            causes = failure_lines(failed)
            remedy = ", or finish without (--skip-failed)" if others_left else ""
            raise StoreError(f"{list_briefly(causes)}\n{self.target} is unfinished. Mend that and run again{remedy}.")

"""What the sinks for files share: running the steps that have left no receipt, and joining their pieces."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.schedulers import current_worker
from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.datasets import main_images
from fmdscale.errors import ClusterError, InputError
from fmdscale.io.storage.location import Location
from fmdscale.ops.images import labelled
from fmdscale.progress import Progress
from fmdscale.saving.blocks import Computed, Stacks, checksum, stacks_of
from fmdscale.saving.engine import JobRun, Write
from fmdscale.saving.files.edits import write_unless_edited
from fmdscale.saving.files.fields import Field, fields_of
from fmdscale.saving.files.pieces import Piece
from fmdscale.saving.files.plan import Bundle, Output, Site, Step, Writer
from fmdscale.saving.files.receipts import Receipt, remove_with_files, write_receipt
from fmdscale.saving.refusals import taken_over, unfinished
from fmdscale.schema import image_names


def _require_shared(site: Site) -> None:
    if site.work.is_local and not os.path.isdir(site.work.url):
        if current_worker() is None:
            raise taken_over(site.root, is_gone=True)
        raise ClusterError(f"A worker cannot see {site.root}. Write to a shared disk or a bucket.")


def _store(site: Site, receipt: str, write: Writer, pieces: Any, blocks: Sequence[Computed]) -> None:
    _require_shared(site)
    computed = [piece.computed(block, known) for (piece, known), block in zip(pieces, blocks, strict=True)]
    write_receipt(site, receipt, write(site, computed), [piece.metadata for piece in computed])


def _finish(site: Site, receipt: str, finish: Writer, pieces: Sequence[Piece], spent: Sequence[str]) -> None:
    _require_shared(site)
    write_receipt(site, receipt, finish(site, pieces), [piece.metadata for piece in pieces] if spent else [])
    for name in spent:
        remove_with_files(site, name)


def _checksum(start: tuple[int, int], blocks: Sequence[Computed]) -> int:
    return checksum(blocks[0][0], start)


def checksums(run: JobRun, outputs: Sequence[Output]) -> dict[Output, list[int | None]]:
    """Compute the outputs' blocks only for their checksums."""
    batches = [
        [Write([block], partial(_checksum, block.starts), output) for step in output.steps for block in step.blocks]
        for output in outputs
    ]
    return run.compare(batches)


class FilesSink:
    """The base of the sinks for files. A subclass plans ``sites`` and ``done``, claims and commits."""

    companions: tuple[str, ...] = ()  # the image variables that the format takes beside the main one

    def __init__(
        self, datasets: Mapping[str, xr.Dataset], target: Location, dtype: Any, overwrite: bool, replace: bool
    ) -> None:
        self.datasets, self.target, self.dtype = datasets, target, dtype
        self.overwrite, self.replace = overwrite, replace
        self.variables, self.fields = list[Stacks](), list[Field]()
        for group, dataset in datasets.items():
            images = labelled(main_images(dataset))
            if others := [name for name in image_names(dataset) if name not in (images.name, *self.companions)]:
                raise InputError(
                    f"The result holds {images.name} and {others[0]}, but only .zarr takes several image variables. "
                    f"Save one at a time: result[{images.name!r}]."
                )
            wanted = self.pixel_type(images)
            self.variables += stacks_of(dataset, [str(images.name)], group, None if wanted == images.dtype else wanted)
            self.fields += fields_of(self.variables[-1], dataset)
        if not self.fields:
            raise self._nothing_to_write()
        self.sites: dict[Output, Site] = {}  # the outputs that this run covers, and where it writes each
        self.done: dict[Step | Bundle, Any] = {}  # what an earlier run has finished, with each step's metadata
        self.unverified: dict[Output, frozenset[str]] = {}  # the files that a killed run has left without a receipt

    def pixel_type(self, images: xr.DataArray) -> Any:
        return images.dtype if self.dtype is None else self.dtype

    def _nothing_to_write(self) -> InputError:
        return InputError(f"The result holds no frame, or only NaN, so there is nothing to write to {self.target}.")

    def take_as_done(self, task: Step | Bundle, metadata: Sequence[Any]) -> None:
        """Count a step or a bundle as finished, if the earlier run's metadata covers all its pieces."""
        steps = [task] if isinstance(task, Step) else task.steps if task.joins or metadata else []
        if len(metadata) == sum(len(step.pieces) for step in steps):
            remaining = iter(metadata)
            self.done |= {task: None} | {step: [next(remaining) for _ in step.pieces] for step in steps}

    def take_receipts(self, output: Output, receipts: Mapping[str, Receipt]) -> None:
        for task, name in output.receipt_names.items():
            if name in receipts and receipts[name].is_intact:
                self.take_as_done(task, receipts[name].metadata)

    def resume(self, run: JobRun) -> None:
        for step in (step for output in self.sites for step in output.steps if step in self.done):
            run.keep(step.blocks, self.done[step], step)

    def count_pending(self) -> int:
        return sum(len(step.pieces) for output in self.sites for step in output.steps if step not in self.done)

    def _careful(self, output: Output, write: Writer) -> Writer:
        return partial(write_unless_edited, files, write) if (files := self.unverified.get(output)) else write

    def writes(self) -> Iterator[list[Write]]:
        def write(output: Output, step: Step) -> Write:
            pieces = [(piece, step.field.known_tables(piece)) for piece in step.pieces]
            writer = self._careful(output, step.write)
            store = partial(_store, self.sites[output], output.receipt_names[step], writer, pieces)
            return Write(step.blocks, store, step)

        return ([write(output, step) for step in output.steps if step not in self.done] for output in self.sites)

    def assemble(self, run: JobRun) -> None:
        calls = []
        for output, site in self.sites.items():
            for bundle in (bundle for bundle in output.bundles if bundle not in self.done):
                steps, names = [step for step in bundle.steps if not step.field.failed], output.receipt_names
                if bundle.finish and steps and (run.skip_failed or steps == bundle.steps):
                    pairs = (pair for step in steps for pair in zip(step.pieces, run.metadata[step], strict=True))
                    pieces = [replace(piece, metadata=metadata) for piece, metadata in pairs]
                    spent = [names[step] for step in steps if bundle.joins]
                    finish = self._careful(output, bundle.finish)
                    calls.append([Call(partial(_finish, site, names[bundle], finish, pieces, spent), tag=steps)])
        progress = Progress("Finishing files", len(calls))

        def done(call: Call, result: Any) -> None:
            if isinstance(result, Failure):
                if isinstance(result.error, ClusterError):
                    raise result.error
                run.fail([block for step in call.tag for block in step.blocks], result)
            progress.advance()

        if calls:
            run_calls([], calls, done)

    def require_frames(self, run: JobRun) -> None:
        """Raise if no frame was written or kept, since an empty result must not finish or overwrite a target."""
        if not any(field.stacks.found[field.rows].any() and not field.failed for field in self.fields):
            if run.outcome.failed:
                raise unfinished(self.target, run.outcome.failed, can_skip=False)
            if not run.at_stake:
                raise self._nothing_to_write()

    def gather_tables(self, run: JobRun) -> None:
        """Give the outcome each group's small variables, unless kept files were written without some."""
        for step, metadata in run.metadata.items():
            if not all(step.field.stacks.tables.keys() <= own["tables"].keys() for own in metadata):
                return
        for stacks, (group, dataset) in zip(self.variables, self.datasets.items(), strict=False):
            small = dataset.drop_vars(image_names(dataset))
            filled = {name: stacks.table(name, np.flatnonzero(~stacks.failed)) for name in stacks.tables}
            coords = {name: filled.pop(name) for name in list(filled) if name in small.coords}
            run.outcome.tables[group] = small.assign_coords(coords).assign(filled).compute()

"""The sink for one TIFF or OME-TIFF file."""

import contextlib
import os
from dataclasses import replace
from typing import Any

from fmdscale.errors import InputError, StoreError
from fmdscale.io.sources.listing import EXPORT_WORK
from fmdscale.io.writers.tiff import read_record
from fmdscale.lineage import hex_digest
from fmdscale.messages import first_and_more
from fmdscale.saving.engine import JobRun, unreplaced
from fmdscale.saving.files.edits import has_its_pixels
from fmdscale.saving.files.plan import Output, Site, id_of
from fmdscale.saving.files.receipts import Receipt, restored
from fmdscale.saving.files.sink import FilesSink, checksums
from fmdscale.saving.files.tiff_files import TiffFile, TiffPacker, is_ome, tiff_bundle
from fmdscale.saving.guards import require_whole_source
from fmdscale.saving.refusals import another_job, needs_overwrite, not_ours, unfinished


def _subject(image: dict[str, Any]) -> str:
    """The name by which an image of a record is known from run to run: its source, or else its labels."""
    return str(image["source"] or image["labels"])


class SingleFile(FilesSink):
    """Writes one file, whose own record says what made it. Until then its blocks wait in a hidden folder beside it."""

    def recover(self) -> None:
        """A file is replaced in one step, so no commit is ever half done."""

    def _output(self) -> Output:
        fields, name = self.fields, self.target.name
        if len(fields) > 1 and not is_ome(name):
            raise InputError(
                f"{self.target} can hold one field of view, but there are {len(fields):,}. "
                "Select one, or write a folder, .ome.tif, .ome.zarr or .zarr."
            )
        outline = hex_digest([[field.labels, field.subject, field.scale] for field in fields])
        self.identity = {"stamp": id_of(fields), "outline": outline}
        packer = TiffPacker([TiffFile(name)], self.identity, may_replace=self.overwrite or self.replace)
        return Output(fields[0], [], [tiff_bundle([(field, p) for field in fields for p in field.pieces()], packer)])

    def _is_unedited(self, output: Output, record: dict[str, Any]) -> bool:
        pieces, metadata = [piece for step in output.steps for piece in step.pieces], restored(record["blocks"])
        stored = [replace(piece, metadata=own) for piece, own in zip(pieces, metadata, strict=False)]
        return len(pieces) == len(metadata) and has_its_pixels(self.target, stored, is_ome(self.target.name))

    def _is_current(self, run: JobRun, output: Output, record: dict[str, Any]) -> bool:
        """Whether the file holds this very result. If not, raises unless the run may replace it.

        Where the ids differ, as after the source was touched, the pixels are computed and compared.
        """
        if record.get("stamp") == output.id and record.get("outline") in (None, self.identity["outline"]):
            return not self.replace or self._is_unedited(output, record)
        if not {image["job"] for image in record["images"]} <= {field.image.record["job"] for field in self.fields}:
            raise another_job(self.target)
        subjects = {_subject(field.image.record) for field in self.fields}
        if lacking := sorted(self.stored - subjects):
            raise needs_overwrite(f"{self.target} holds {first_and_more(lacking)}, which this run does not have.")
        if self.replace:
            return False
        if record.get("outline") == self.identity["outline"]:
            if checksums(run, [output])[output] == [block.get("checksum") for block in record["blocks"]]:
                return True
            if run.outcome.failed:
                raise unfinished(self.target, run.outcome.failed, can_skip=False)
            if run.is_dry:
                run.leave(self.target.name, "its source was touched.")
                return True
        if new := sorted(subjects - self.stored):
            cause = f"lacks {first_and_more(new)}, and a TIFF file cannot grow"
        else:
            cause = "is out of date: its source has changed, or another job wrote it with other channels or pixel type"
        raise StoreError(
            f"{self.target} {cause}. Choose another target, or write it anew (--replace or --overwrite), "
            "which deletes this version."
        )

    def plan(self, run: JobRun) -> None:
        target, output = self.target, self._output()
        self.site = site = Site(target.parent, target.parent / f".{target.name[:100]}{EXPORT_WORK}")
        self.sites, self.stored = {output: site}, set[str]()
        files = {f"{site.work.name}/{path}": info for path, info in site.work.files().items()}
        if target.exists():
            if not target.is_file():
                raise not_ours(target, "is a folder")
            files[target.name] = target.stat()
            record = read_record(target)
            self.stored = set(map(_subject, record["images"])) if record else {target.name}
            if not self.overwrite:
                if record is None:
                    raise needs_overwrite(f"{target} exists, and is either another program's file or damaged.")
                if self._is_current(run, output, record):
                    self.take_as_done(output.bundles[0], restored(record["blocks"]))
            if self.count_pending() and (self.overwrite or self.replace):
                require_whole_source(self.datasets.values(), target)
        if self.count_pending():
            names = [name for name in output.receipt_names.values() if f"{site.work.name}/{name}" in files]
            found = {name: Receipt.read(site, name, files) for name in names}
            whole = {name: own for name, own in found.items() if own and set(own.states.values()) <= {"whole"}}
            self.take_receipts(output, whole)

    def claim(self) -> bool:
        if self.count_pending():
            self.site.work.make_folder()
        return True

    def assemble(self, run: JobRun) -> None:
        """Join the blocks into the file, unless the old file holds a stack that has failed now."""
        if not (run.outcome.failed and self.unreplaced()):
            super().assemble(run)
        with contextlib.suppress(OSError):  # unless it holds blocks for the next run
            os.rmdir(self.site.work.url)

    def unreplaced(self) -> set[str]:
        return unreplaced(self.stored, [(_subject(field.image.record), field.failed) for field in self.fields])

    def commit(self, run: JobRun) -> None:
        if self.target.exists():
            self.target.flush()
        self.site.work.remove()
        self.require_frames(run)
        self.gather_tables(run)

"""The manifest: one file that lists a store's stacks, labels and tables.

It is replaced atomically, and is all that opening a store reads.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import StoreError
from fmdscale.grids import SparseArray, fill_value, is_sparse, plain_value, rows_of
from fmdscale.io.archive.shard import Shard
from fmdscale.io.storage.location import Location
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, digest
from fmdscale.schema import SERIES_DIMS, stack_dims, stack_namer

FORMAT_VERSION = 2  # the newest. A store without sparse tables is written as version 1
ROOT_DOCUMENT = "zarr.json"
OWN_FOLDER = ".fmdscale"
MANIFEST = f"{OWN_FOLDER}/manifest.zip"
CLAIM = f"{OWN_FOLDER}/job.json"
DAMAGE_LIST = f"{OWN_FOLDER}/damaged.txt"
FENCING_TOKEN = f"{OWN_FOLDER}/turn"
STAGING = f"{OWN_FOLDER}/next"  # shards that will replace stored ones, and at last the manifest that lists them


@dataclass
class StoredImages:
    """One image variable of a store. Its lineage has the stacks in the order in which they were appended."""

    path: str
    sizes: dict[str, int]
    block: dict[str, int]
    dtype: np.dtype[Any]
    lineage: Lineage
    attrs: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, xr.Variable] = field(default_factory=dict)  # uint64 for each stack: where it came from

    @property
    def dims(self) -> tuple[str, ...]:
        """The dimensions that tell its stacks apart."""
        return stack_dims(self.sizes)

    @property
    def captures(self) -> Any:
        assert self.lineage.captures is not None
        return self.lineage.captures.data

    def _index(self, starts: Sequence[int]) -> list[int]:
        return [at // self.block[dim] for dim, at in zip(SERIES_DIMS, starts, strict=True) if dim in self.block]

    def key(self, stack: Sequence[int], starts: Sequence[int]) -> str:
        """The path, in the store, of the shard that starts at this plane and capture."""
        return "/".join(map(str, (self.path, "c", *stack, *self._index(starts), 0, 0)))

    def permanent_ids(self, places: Array) -> Array:
        """The ids that these stacks keep when they are replaced. For those of version 0.1.0, their stack ids."""
        ids, table = rows_of(self.lineage.ids, self.dims, places), self.provenance.get("permanent_id")
        recorded = ids if table is None else rows_of(table, self.dims, places)
        return np.where(recorded == 0, ids, recorded)

    def replacements(self, places: Array) -> Array:
        """How often each stack has been replaced."""
        table = self.provenance.get("replacements")
        return np.zeros(len(places), np.uint64) if table is None else rows_of(table, self.dims, places)

    def revisions(self, places: Array) -> Array:
        """A version number for each stack: its count of replacements in the upper 32 bits, and its id in the lower.

        The count alone would not do, since two copies of an archive can each replace a stack once.
        """
        ids = rows_of(self.lineage.ids, self.dims, places)
        return self.replacements(places) << np.uint64(32) | ids & np.uint64(2**32 - 1)

    def shard(self, root: Location, stack: tuple[int, ...], starts: Sequence[int], name: str) -> Shard:
        block = self.block
        slots = block.get("z", 1), block.get("capture", 1)
        block_id = digest([int(self.lineage.ids.data[stack]), self._index(starts), slots, self.dtype.name])
        return Shard(root / self.key(stack, starts), slots, (block["y"], block["x"]), self.dtype, block_id, name)

    def blocks(self) -> Iterator[tuple[tuple[int, ...], tuple[int, int]]]:
        """The stack, first plane and first capture of every shard that must be there."""
        for stack in map(tuple, self.lineage.cells.tolist()):
            for z in range(0, self.sizes.get("z", 1), self.block.get("z", 1)):
                for capture in range(0, int(self.captures[stack]), self.block.get("capture", 1)):
                    yield stack, (z, capture)


@dataclass
class Group:
    """One dataset of a store: the images of one frame format, with their labels and other small variables."""

    images: dict[str, StoredImages] = field(default_factory=dict)
    tables: xr.Dataset = field(default_factory=xr.Dataset)
    pool_ids: dict[str, xr.Variable] = field(default_factory=dict)  # of the tables that several stacks share


@dataclass
class Manifest:
    """Everything that a store holds, apart from the pixels."""

    origin: str  # stays the same as the store grows
    groups: dict[str, Group]  # the first is the store's root

    @property
    def images(self) -> list[StoredImages]:
        return [images for group in self.groups.values() for images in group.images.values()]

    @property
    def format(self) -> int:
        tables = [table for group in self.groups.values() for table in group.tables.variables.values()]
        tables += [ids for group in self.groups.values() for ids in group.pool_ids.values()]
        tables += [own for images in self.images for own in (images.lineage.ids, *images.provenance.values())]
        return 2 if any(map(is_sparse, tables)) else 1

    def shard_keys(self) -> set[str]:
        return {images.key(*block) for images in self.images for block in images.blocks()}

    def shards(self, root: Location) -> Iterator[Shard]:
        for group in self.groups.values():
            for images in group.images.values():
                name_of = stack_namer(group.tables, images.dims)
                yield from (images.shard(root, stack, starts, name_of(stack)) for stack, starts in images.blocks())

    def strays(self, files: Iterable[str]) -> list[str]:
        """Those of the store's files that are named like shards, but belong to no stack."""
        paths = "|".join(re.escape(images.path) for images in self.images)
        return sorted(set(filter(re.compile(rf"({paths})/c(/\d+)+").fullmatch, files)) - self.shard_keys())


def encode_manifest(manifest: Manifest) -> bytes:
    """The manifest as a zip file: a JSON header, and an entry for each table."""
    entries: dict[str, bytes] = {}

    def file_of(values: Array) -> str:
        content = io.BytesIO()
        if is_text := values.dtype.kind in "OTU":  # not as an array, which pads every text to the longest
            content.write(json.dumps(values.tolist()).encode())
        else:
            np.save(content, values, allow_pickle=False)
        entries[name := f"{len(entries)}.{'json' if is_text else 'npy'}"] = content.getvalue()
        return name

    def kept(variable: Any) -> dict[str, Any]:
        entry = {"dims": variable.dims, "attrs": variable.attrs}
        if not is_sparse(variable):
            return {"file": file_of(variable.values)} | entry
        sparse = variable.data
        return {"file": file_of(sparse.entries), "keys": file_of(sparse.keys), "shape": sparse.shape} | entry

    def described(images: StoredImages) -> dict[str, Any]:
        lineage = images.lineage
        layout = {
            "path": images.path,
            "sizes": images.sizes,
            "block": images.block,
            "dtype": images.dtype.name,
        }
        recipe = {"origin": lineage.origin, "steps": lineage.steps, "attrs": images.attrs}
        provenance = {name: kept(table) for name, table in images.provenance.items()}
        return (
            layout | recipe | {"ids": kept(lineage.ids), "captures": kept(lineage.captures), "provenance": provenance}
        )

    groups = {
        name: {
            "images": {key: described(images) for key, images in group.images.items()},
            "coords": {key: kept(variable) for key, variable in group.tables.coords.items()},
            "tables": {key: kept(variable) for key, variable in group.tables.data_vars.items()},
            "pool_ids": {key: kept(variable) for key, variable in group.pool_ids.items()},
            "attrs": group.tables.attrs,
        }
        for name, group in manifest.groups.items()
    }
    header = json.dumps({"format": manifest.format, "origin": manifest.origin, "groups": groups}, default=plain_value)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # Entries carry no date, so equal manifests are equal bytes.
        for name, content in {"header.json": header.encode(), **entries}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def _decode(data: bytes, root: Location) -> Manifest:
    archive = zipfile.ZipFile(io.BytesIO(data))  # which tests each entry's checksum as it is read
    header = json.loads(archive.read("header.json"))
    if header["format"] > FORMAT_VERSION:
        raise StoreError(f"{root} has format version {header['format']}, which needs a newer fmdscale.")

    def values_of(name: str) -> Array:
        content = archive.read(name)
        is_text = name.endswith(".json")
        return np.array(json.loads(content), object) if is_text else np.load(io.BytesIO(content), allow_pickle=False)

    def restored(entry: dict[str, Any]) -> xr.Variable:
        values: Any = values_of(entry["file"])
        if "keys" in entry:
            values = SparseArray(entry["shape"], values_of(entry["keys"]), values, fill_value(values.dtype))
        return xr.Variable(entry["dims"], values, entry["attrs"])

    def images(entry: dict[str, Any], group: str) -> StoredImages:
        lineage = Lineage(
            restored(entry["ids"]), restored(entry["captures"]), entry["origin"], tuple(entry["steps"]), group
        )
        provenance = {name: restored(table) for name, table in entry.get("provenance", {}).items()}
        dtype = np.dtype(entry["dtype"])
        return StoredImages(entry["path"], entry["sizes"], entry["block"], dtype, lineage, entry["attrs"], provenance)

    groups = {}
    for name, group in header["groups"].items():
        tables, coords, pool_ids = (
            {key: restored(entry) for key, entry in group[part].items()} for part in ("tables", "coords", "pool_ids")
        )
        groups[name] = Group(
            {key: images(entry, name) for key, entry in group["images"].items()},
            xr.Dataset(tables, coords, group["attrs"]),
            pool_ids,
        )
    return Manifest(header["origin"], groups)


def decode_manifest(data: bytes, root: Location) -> Manifest:
    """The inverse of `encode_manifest`. ``root`` names the store in errors."""
    try:
        return _decode(data, root)
    except (StoreError, MemoryError):
        raise
    except Exception as error:  # zipfile has an exception for each way of being damaged
        raise StoreError(
            f"{root}: {MANIFEST} is corrupt. Restore it; or, if all the store's sources still exist, "
            "delete that file and run the job again, which stops if any shard would be lost."
        ) from error


def read_manifest(root: Location) -> Manifest | None:
    """A store's manifest, or None if it has none, as before its first run has finished."""
    data = (root / MANIFEST).read_if_present()
    return None if data is None else decode_manifest(data, root)


def refuse_stripped_store(root: Location) -> None:
    """Raise if this place, which has no claim, is a store of ours that has lost its hidden files."""
    name, document = root.name.lower(), root / ROOT_DOCUMENT
    may_be_ours = name.endswith(".zarr") and not name.endswith(".ome.zarr") and not root.is_file()
    if may_be_ours and document.is_visible() and re.search(rb'"fmdscale":\s*{\s*"format"', document.read()):
        raise StoreError(
            f"{root} was written by fmdscale, but lacks {CLAIM}, as after a copy that left out hidden files. "
            f"Restore the whole folder {OWN_FOLDER}. Failing that, xarray.open_zarr still reads the pixels."
        )


def is_being_made(root: Location) -> bool:
    """Whether a store without a manifest is known to be unfinished. Else it may have lost that file."""
    return (
        b'"unfinished": true' in ((root / CLAIM).read_if_present() or b"") or (root / STAGING / MANIFEST).is_visible()
    )

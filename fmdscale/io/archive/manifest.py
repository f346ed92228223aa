"""What a store holds, in one file that is replaced atomically: the only thing that opening reads."""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import StoreError
from fmdscale.io.archive.shard import Shard
from fmdscale.io.storage.location import Location
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, digest
from fmdscale.schema import SERIES_DIMS, describe_stack, stack_dims

FORMAT_VERSION = 1
OWN_FOLDER = ".fmdscale"
MANIFEST = f"{OWN_FOLDER}/manifest.zip"
CLAIM = f"{OWN_FOLDER}/job.json"
DAMAGE_LIST = f"{OWN_FOLDER}/damaged.txt"
TURN = f"{OWN_FOLDER}/turn"


@dataclass
class StoredImages:
    """An image variable. Its lineage is in the store's own order, with stacks as they were appended."""

    path: str
    sizes: dict[str, int]
    block: dict[str, int]
    dtype: np.dtype[Any]
    lineage: Lineage
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def dims(self) -> tuple[str, ...]:
        """Those that tell its stacks apart."""
        return stack_dims(self.sizes)

    @property
    def ids(self) -> Array:
        return self.lineage.ids.values

    @property
    def captures(self) -> Array:
        assert self.lineage.captures is not None
        return self.lineage.captures.values

    def _cell(self, starts: dict[str, int]) -> list[int]:
        return [starts[dim] // self.block[dim] for dim in SERIES_DIMS if dim in self.block]

    def key(self, stack: tuple[int, ...], starts: dict[str, int]) -> str:
        """The path, in the store, of the shard whose planes and captures begin at ``starts``."""
        return "/".join(map(str, (self.path, "c", *stack, *self._cell(starts), 0, 0)))

    def shard(self, root: Location, stack: tuple[int, ...], starts: dict[str, int], name: str) -> Shard:
        block = self.block
        slots = block.get("z", 1), block.get("capture", 1)
        stamp = digest([int(self.ids[stack]), self._cell(starts), slots, self.dtype.name])
        return Shard(root / self.key(stack, starts), slots, (block["y"], block["x"]), self.dtype, stamp, name)

    def places(self) -> Iterator[tuple[tuple[int, ...], dict[str, int]]]:
        """The stack and the starts of every shard that must be there."""
        for position in np.argwhere(self.captures > 0):
            stack = tuple(position.tolist())
            for z in range(0, self.sizes.get("z", 1), self.block.get("z", 1)):
                for capture in range(0, int(self.captures[stack]), self.block.get("capture", 1)):
                    yield stack, {"z": z, "capture": capture}


@dataclass
class Group:
    """One frame format: its images, and its labels and other small variables."""

    images: dict[str, StoredImages] = field(default_factory=dict)
    tables: xr.Dataset = field(default_factory=xr.Dataset)
    pool_ids: dict[str, xr.Variable] = field(default_factory=dict)  # of the tables that several stacks share


@dataclass
class Manifest:
    origin: str  # stays the same as the store grows
    groups: dict[str, Group]  # the first is the store's root

    @property
    def images(self) -> list[StoredImages]:
        return [images for group in self.groups.values() for images in group.images.values()]

    def shards(self, root: Location) -> Iterator[Shard]:
        for group in self.groups.values():
            for images in group.images.values():
                name_of = StackNames(group.tables, images.dims)
                yield from (images.shard(root, stack, starts, name_of(stack)) for stack, starts in images.places())

    def strays(self, files: Iterable[str]) -> list[str]:
        """Those of the store's files that lie where a shard would, but belong to no stack."""
        paths = "|".join(re.escape(images.path) for images in self.images)
        found = set(filter(re.compile(rf"({paths})/c(/\d+)+").fullmatch, files))
        found.difference_update(images.key(*place) for images in self.images for place in images.places())
        return sorted(found)


class StackNames:
    """A stack's labels in words, from its position."""

    def __init__(self, labelled: xr.Dataset | xr.DataArray, dims: tuple[str, ...]) -> None:
        self.labels = {dim: labelled[dim].values if dim in labelled.indexes else None for dim in dims}

    def __call__(self, stack: tuple[int, ...]) -> str:
        pairs = zip(self.labels.items(), stack, strict=True)
        return describe_stack({dim: at if labels is None else labels[at] for (dim, labels), at in pairs})


def plain_value(value: Any) -> Any:
    """For attrs that JSON cannot hold as they are."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def encode_manifest(manifest: Manifest) -> bytes:
    entries: dict[str, bytes] = {}

    def kept(variable: Any) -> dict[str, Any]:
        values, content = variable.values, io.BytesIO()
        if is_text := values.dtype.kind in "OTU":  # not as an array, which pads every text to the longest
            content.write(json.dumps(values.tolist()).encode())
        else:
            np.save(content, values, allow_pickle=False)
        entries[name := f"{len(entries)}.{'json' if is_text else 'npy'}"] = content.getvalue()
        return {"file": name, "dims": variable.dims, "attrs": variable.attrs}

    def described(images: StoredImages) -> dict[str, Any]:
        lineage = images.lineage
        layout = {
            "path": images.path,
            "sizes": images.sizes,
            "block": images.block,
            "dtype": images.dtype.name,
        }
        recipe = {"origin": lineage.origin, "steps": lineage.steps, "attrs": images.attrs}
        return layout | recipe | {"ids": kept(lineage.ids), "captures": kept(lineage.captures)}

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
    header = json.dumps({"format": FORMAT_VERSION, "origin": manifest.origin, "groups": groups}, default=plain_value)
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

    def restored(entry: dict[str, Any]) -> xr.Variable:
        content = archive.read(entry["file"])
        is_text = entry["file"].endswith(".json")
        values = np.array(json.loads(content), object) if is_text else np.load(io.BytesIO(content), allow_pickle=False)
        return xr.Variable(entry["dims"], values, entry["attrs"])

    def images(entry: dict[str, Any], group: str) -> StoredImages:
        lineage = Lineage(
            restored(entry["ids"]), restored(entry["captures"]), entry["origin"], tuple(entry["steps"]), group
        )
        return StoredImages(
            entry["path"], entry["sizes"], entry["block"], np.dtype(entry["dtype"]), lineage, entry["attrs"]
        )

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
    try:
        return _decode(data, root)
    except (StoreError, MemoryError):
        raise
    except Exception as error:  # zipfile has an exception for each way of being damaged
        raise StoreError(
            f"{root}: {MANIFEST} is corrupt. Restore it; or, if all the store's sources still exist, "
            "delete that file and run the job again."
        ) from error


def read_manifest(root: Location) -> Manifest | None:
    """None if no job has finished here."""
    data = (root / MANIFEST).read_if_present()
    return None if data is None else decode_manifest(data, root)

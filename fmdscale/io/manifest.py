"""What a store holds, in one file that is replaced atomically: the only thing that opening reads."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import StoreError
from fmdscale.io.location import Location
from fmdscale.io.shard import Shard
from fmdscale.lineage import Lineage, digest
from fmdscale.schema import SERIES_DIMS, describe_stack, stack_dims

FORMAT_VERSION = 1
OWN_FOLDER = ".fmdscale"
MANIFEST = f"{OWN_FOLDER}/manifest.npz"
CLAIM = f"{OWN_FOLDER}/job.json"
DAMAGE_LIST = f"{OWN_FOLDER}/damaged.json"


@dataclass
class StoredImages:
    """An image variable. Its lineage is in the store's own order, with stacks as they were appended."""

    path: str
    sizes: dict[str, int]
    block: dict[str, int]
    dtype: np.dtype[Any]
    lineage: Lineage
    attrs: dict[str, Any] = field(default_factory=dict)

    def shard(self, root: Location, stack: tuple[int, ...], starts: dict[str, int], name: str) -> Shard:
        """The shard whose planes and captures begin at ``starts``."""
        block = self.block
        inside = [starts[dim] // block[dim] for dim in SERIES_DIMS if dim in block]
        key = "/".join(map(str, (self.path, "c", *stack, *inside, 0, 0)))
        slots = block.get("z", 1), block.get("capture", 1)
        stamp = digest([int(self.lineage.ids.values[stack]), inside, slots, self.dtype.name])
        return Shard(root / key, slots, (block["y"], block["x"]), self.dtype, stamp, name)

    def shards(self, root: Location, names: "StackNames") -> Iterator[Shard]:
        """Every shard that must be there."""
        assert self.lineage.captures is not None
        for stack in map(tuple, np.argwhere(self.lineage.captures.values > 0).tolist()):
            yield from (self.shard(root, stack, starts, names(stack)) for starts in self.block_starts(stack))

    def block_starts(self, stack: tuple[int, ...]) -> list[dict[str, int]]:
        """Where each of a stack's shards begins."""
        assert self.lineage.captures is not None
        planes = range(0, self.sizes.get("z", 1), self.block.get("z", 1))
        captures = range(0, int(self.lineage.captures.values[stack]), self.block.get("capture", 1))
        return [{"z": z, "capture": capture} for z in planes for capture in captures]


@dataclass
class Group:
    """One frame format: its images, and its labels and other small variables."""

    images: dict[str, StoredImages]
    tables: xr.Dataset


@dataclass
class Manifest:
    origin: str  # stays the same as the store grows
    groups: dict[str, Group]  # the first is the store's root

    def shards(self, root: Location) -> Iterator[Shard]:
        for group in self.groups.values():
            for images in group.images.values():
                yield from images.shards(root, StackNames(group.tables, stack_dims(images.sizes)))


class StackNames:
    """A stack's labels in words, from its position."""

    def __init__(self, labelled: xr.Dataset | xr.DataArray, dims: tuple[str, ...]) -> None:
        self.labels = {dim: labelled[dim].values if dim in labelled.indexes else None for dim in dims}

    def __call__(self, stack: tuple[int, ...]) -> str:
        pairs = zip(self.labels.items(), stack, strict=True)
        return describe_stack({dim: at if labels is None else labels[at] for (dim, labels), at in pairs})


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def encode_manifest(manifest: Manifest) -> bytes:
    arrays: list[Any] = []

    def kept(variable: Any) -> dict[str, Any]:
        values = variable.values
        is_text = values.dtype.kind in "OT"
        arrays.append(np.char.encode(np.array(values.tolist(), str), "utf-8", "surrogateescape") if is_text else values)
        return {
            "array": f"arr_{len(arrays) - 1}",
            "dims": variable.dims,
            "attrs": variable.attrs,
            "text": is_text,
        }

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
            "attrs": group.tables.attrs,
        }
        for name, group in manifest.groups.items()
    }
    header = json.dumps({"format": FORMAT_VERSION, "origin": manifest.origin, "groups": groups}, default=_plain)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # Entries carry no date, so equal manifests are equal bytes.
        archive.writestr(zipfile.ZipInfo("header.json"), header, zipfile.ZIP_DEFLATED)
        for i, array in enumerate(arrays):
            np.save(content := io.BytesIO(), array, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"arr_{i}.npy"), content.getvalue(), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def _decode(data: bytes, root: Location) -> Manifest:
    arrays = np.load(io.BytesIO(data), allow_pickle=False)
    header = json.loads(arrays["header.json"])
    if header["format"] > FORMAT_VERSION:
        raise StoreError(f"{root} has format version {header['format']}, which needs a newer fmdscale.")

    def restored(entry: dict[str, Any]) -> xr.Variable:
        values = arrays[entry["array"]]
        if entry["text"]:
            values = np.char.decode(values, "utf-8", "surrogateescape").astype(object)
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
        tables, coords = ({key: restored(entry) for key, entry in group[part].items()} for part in ("tables", "coords"))
        groups[name] = Group(
            {key: images(entry, name) for key, entry in group["images"].items()},
            xr.Dataset(tables, coords, group["attrs"]),
        )
    return Manifest(header["origin"], groups)


def read_manifest(root: Location) -> Manifest | None:
    """None if no job has finished here."""
    data = (root / MANIFEST).read_if_present()
    try:
        return None if data is None else _decode(data, root)
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, OSError) as error:
        raise StoreError(f"{root}: {MANIFEST} is corrupt ({error}). Delete that file and run the job again.") from error

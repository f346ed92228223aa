"""A task can read any range of a stack by itself."""

import pickle

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale import schema
from fmdscale.errors import ShardError
from fmdscale.io.storage.local import LocalPath
from fmdscale.lineage import lineage_of, take
from tests.store.samples import FRAME, flip_bit, shards

LENGTHS = (7, 4)
SPANS = st.builds(slice, st.integers(-2, 8), st.integers(0, 9))


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("volumes"), np.random.default_rng(0)
    (folder / "files").mkdir()
    stacks = [rng.integers(0, 4096, (length, 3, *FRAME), np.uint16) for length in LENGTHS]
    for fov, pixels in enumerate(stacks):
        tifffile.imwrite(folder / f"files/{fov}.tif", pixels, imagej=True, metadata={"axes": "TZYX"})
    for frames in (3, 14):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(schema, "_BLOCK_FRAMES", frames)
            fs.ingest(folder / "files", folder / f"{frames}.zarr")
    return {name: fs.open_archive(folder / name).raw for name in ("files", "3.zarr", "14.zarr")}, stacks


@pytest.mark.parametrize("source", ["files", "3.zarr", "14.zarr"])
@given(fov=st.integers(0, 1), z=SPANS, capture=SPANS)
def test_any_range_of_a_selected_stack_is_read_and_ends_with_the_stack(volumes, source, fov, z, capture):
    reader = lineage_of(take(volumes[0][source], {"sample": 0, "fov": [1, 0]})).reader
    load = pickle.loads(pickle.dumps(reader.loader((0, 1 - fov), {"z": z, "capture": capture})))
    expected = volumes[1][fov].swapaxes(0, 1)[max(z.start, 0) : z.stop, max(capture.start, 0) : capture.stop]
    np.testing.assert_array_equal(load(), expected.astype(np.float32), strict=True)
    assert reader.captures((0, 1 - fov)) == LENGTHS[fov]


def test_a_part_of_a_shard_is_fetched_alone_and_checked(lab, monkeypatch):
    read, sizes = LocalPath.read, []
    load = lineage_of(fs.open_archive(lab.archive).raw).reader.loader((0, 0, 0), {"capture": slice(0, 1)})
    monkeypatch.setattr(LocalPath, "read", lambda *arguments: sizes.append(len(data := read(*arguments))) or data)
    np.testing.assert_array_equal(load()[0], lab.stacks["B", 1][:1])
    assert sum(sizes) < shards(lab.archive)[0].stat().st_size / 2
    flip_bit(shards(lab.archive)[0], 60)
    with pytest.raises(ShardError, match="sample=B, fov=1"):
        load()


def test_derived_images_and_parts_of_stacks_have_no_reader(lab):
    raw = fs.open_archive(lab.archive).raw
    assert [lineage_of(other).reader for other in (fs.average(raw, 2), take(raw, {"capture": [0]}), raw + 1)] == [
        None
    ] * 3

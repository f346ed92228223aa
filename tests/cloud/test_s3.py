import logging
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import dask
import numpy as np
import pytest
import zarr

import fmdscale as fs
from fmdscale.io.storage import cloud, remote
from fmdscale.io.storage.location import Location
from tests.services import SECRET, SeaweedFS, refuse_conditional_writes, refuse_deletes, s3_error
from tests.store.samples import Camera, assert_holds, frames, plain, write_ragged, write_stack

LENGTHS = {("B", 1): 3, ("B", 2): 2, ("C", 1): 3}
PIXELS = {key: Camera.pixels(*key, length) for key, length in LENGTHS.items()}


def key_of(url):
    return {"Bucket": "lab", "Key": url.removeprefix("s3://lab/")}


def upload(s3, folder, url):
    client = s3.client()
    for path in folder.rglob("*.png"):
        client.put_object(**key_of(f"{url}/{path.relative_to(folder).as_posix()}"), Body=path.read_bytes())


def objects(s3, url):
    client = s3.client()
    listed = client.list_objects_v2(Bucket="lab", Prefix=key_of(url)["Key"]).get("Contents", [])
    return {entry["Key"]: client.get_object(Bucket="lab", Key=entry["Key"])["Body"].read() for entry in listed}


def on_each_pause(monkeypatch, action):
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=action))


def test_files_in_a_bucket_become_a_growing_archive_and_the_same_result_as_on_disk(s3, bucket, tmp_path, cli):
    stacks = write_ragged(tmp_path / "files")
    upload(s3, tmp_path / "files", f"{bucket}/files")
    fs.ingest(f"{bucket}/files", f"{bucket}/a.zarr")
    assert "wrote 3 blocks" in cli("denoise", f"{bucket}/a.zarr", f"{bucket}/clean.zarr").err

    stacks["A", 1] = write_stack(tmp_path / "more", "A", 1, write_stack(tmp_path / "files", "A", 1, frames(7)))
    upload(s3, tmp_path / "more", f"{bucket}/files")
    assert fs.ingest(f"{bucket}/files", f"{bucket}/a.zarr").written == 1
    assert "wrote 1 block, and kept 3" in cli("denoise", f"{bucket}/a.zarr", f"{bucket}/clean.zarr").err
    assert_holds(plain(f"{bucket}/a.zarr").raw, stacks)
    expected = fs.denoise(fs.open_archive(tmp_path / "files").raw)
    np.testing.assert_array_equal(fs.open_archive(f"{bucket}/clean.zarr").denoised, expected)


def test_damaged_objects_are_named_and_mended(s3, bucket):
    fs.save(Camera().images(LENGTHS), store := f"{bucket}/a.zarr")
    client, (missing, short, flipped) = s3.client(), objects(s3, f"{store}/raw/c/").items()
    client.delete_object(Bucket="lab", Key=missing[0])
    client.put_object(Bucket="lab", Key=short[0], Body=b"")
    client.put_object(Bucket="lab", Key=flipped[0], Body=bytes([flipped[1][0] ^ 1]) + flipped[1][1:])
    with pytest.raises(fs.StoreError, match=r"sample=B, fov=1: shard s3://.* is missing"):
        fs.open_archive(store).raw.sel(sample="B", fov=1).compute()
    assert [damage.problem for damage in fs.verify(store)] == ["missing", "truncated or corrupt", "corrupt"]
    assert fs.save(Camera().images(LENGTHS), store).written == 3
    assert_holds(fs.open_archive(store).raw, PIXELS)


def test_overwriting_removes_that_store_alone_whatever_its_name(s3, bucket):
    for name in ("run1", "run[1]"):
        fs.save(Camera().images(LENGTHS), f"{bucket}/{name}.zarr")
    fs.save(fs.average(Camera().images(LENGTHS), 2), f"{bucket}/run[1].zarr", overwrite=True)
    assert not objects(s3, f"{bucket}/run[1].zarr/raw")
    assert_holds(fs.open_archive(f"{bucket}/run1.zarr").raw, PIXELS)


def test_the_place_of_a_removed_store_is_free(s3, bucket):
    s3.client().put_object(**key_of(f"{bucket}/a.zarr/raw/c/0"), Body=b"old")
    Location.of(f"{bucket}/a.zarr").remove()
    assert fs.save(Camera().images(LENGTHS), f"{bucket}/a.zarr").written == 3


def test_only_the_first_exclusive_write_succeeds(bucket):
    Location.of(f"{bucket}/claim").write([b"first"], exclusive=True)
    with pytest.raises(FileExistsError):
        Location.of(f"{bucket}/claim").write([b"second"], exclusive=True)
    assert Location.of(f"{bucket}/claim").read() == b"first"


def test_without_conditional_writes_one_of_several_racing_writers_succeeds(s3, bucket, quirk):
    def create(content):
        try:
            Location.of(f"{bucket}/claim").write([content], exclusive=True)
        except FileExistsError:
            return None
        return content

    quirk(refuse_conditional_writes)
    with ThreadPoolExecutor(4) as pool:
        winners = list(filter(None, pool.map(create, [b"a", b"b", b"c", b"d"])))
    assert list(objects(s3, bucket).values()) == winners and len(winners) == 1


def test_the_lock_of_a_killed_writer_is_outwaited(bucket, quirk, monkeypatch):
    quirk(refuse_conditional_writes)
    monkeypatch.setattr(cloud, "_LOCK_SECONDS", 0.01)
    Location.of(f"{bucket}/.claim.{'0' * 32}.partial").write([b""])
    Location.of(f"{bucket}/claim").write([b"mine"], exclusive=True)
    assert Location.of(f"{bucket}/claim").read() == b"mine"


def test_a_refused_delete_raises(bucket, quirk):
    (Location.of(bucket) / "a/b").write([b"old"])
    quirk(refuse_deletes)
    for remove in (Location.of(f"{bucket}/a").remove, lambda: Location.of(bucket).remove_all(["a/b"])):
        with pytest.raises(fs.StoreError, match="a/b cannot be deleted: AccessDenied"):
            remove()


def test_objects_are_moved_and_removed_by_their_exact_names(s3, bucket, tmp_path):
    root = Location.of(bucket)
    for name, content in {"a1": b"1", "a[1]": b"2", "empty": b""}.items():
        (tmp_path / "file").write_bytes(content)
        Location.of(tmp_path / "file").move_to(root / name)
    (root / "a[1]").move_to(root / "b/c*")
    assert {name: (root / name).read() for name in root.files()} == {"a1": b"1", "b/c*": b"2", "empty": b""}
    root.remove_all(["b/c*", "absent", "a?"])
    assert sorted(root.files()) == ["a1", "empty"] and not list(tmp_path.iterdir())


def test_reading_an_object_takes_one_request(bucket, quirk):
    (file := Location.of(f"{bucket}/shard")).write([b"pixels"])
    quirk((requests := []).append)
    assert file.read() == b"pixels" and len(requests) == 1


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_ome_zarr_opens_without_the_right_to_list(s3, bucket, quirk, tmp_path, zarr_format):
    multiscales = {"multiscales": [{"axes": list("tyx"), "datasets": [{"path": "0"}]}]}
    group = zarr.open_group(tmp_path / "m.zarr", mode="w", zarr_format=zarr_format, attributes=multiscales)
    group.create_array("0", data=(pixels := frames(1)), chunks=(1, *pixels.shape[1:]))
    for path in Location.of(tmp_path).files():
        Location.of(f"{bucket}/{path}").write([(tmp_path / path).read_bytes()])
    keys = {f"/lab/{key}" for key in objects(s3, bucket)}
    quirk(lambda request: None if request.path in keys else s3_error(403, "AccessDenied"))
    np.testing.assert_array_equal(fs.open_archive(f"{bucket}/m.zarr").raw.squeeze(), pixels)
    keys.remove(next(key for key in keys if key.endswith(("0.0.0", "0/0/0"))))
    with pytest.raises(fs.StoreError, match="AccessDenied"):  # never a blank frame
        fs.open_archive(f"{bucket}/m.zarr").raw.compute()


def test_opening_takes_the_same_few_requests_whatever_the_size(bucket, monkeypatch):
    import s3fs

    for fovs in (1, 20):
        fs.save(Camera().images({("B", fov): 1 for fov in range(fovs)}), f"{bucket}/{fovs}.zarr")
    requests, call = [], s3fs.S3FileSystem._call_s3

    async def counted(self, method, *arguments, **options):
        requests[-1] += 1
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    for fovs in (1, 20):
        requests.append(0)
        fs.denoise(fs.open_archive(f"{bucket}/{fovs}.zarr").raw)
    assert 0 < requests[0] == requests[1] <= 5


def test_a_server_that_stops_and_starts_is_waited_for_or_else_resumed(s3, bucket, monkeypatch):
    outages = []

    def stop_once(sample, fov):
        if (sample, fov) not in outages:
            outages.append((sample, fov))
            if len(outages) > 1:
                s3.stop()

    def start_the_first_time(seconds):
        if len(outages) == 2:
            monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=lambda seconds: None))
            s3.start()

    on_each_pause(monkeypatch, start_the_first_time)
    try:
        with dask.config.set(scheduler="sync"), pytest.raises(fs.StoreError, match="The same command resumes"):
            fs.save(Camera(stop_once).images(LENGTHS), f"{bucket}/a.zarr", skip_failed=True)
    finally:
        s3.start()
    monkeypatch.setattr(remote, "time", time)
    with pytest.raises(fs.StoreError, match="unfinished"):
        fs.open_archive(f"{bucket}/a.zarr")
    assert fs.save(Camera().images(LENGTHS), f"{bucket}/a.zarr").kept == 2
    assert_holds(fs.open_archive(f"{bucket}/a.zarr").raw, PIXELS)


def test_a_missing_source_is_an_error_of_one_line(bucket, cli):
    assert cli("info", f"{bucket}/nothing").error.startswith(f"fmdscale: {bucket}/nothing does not exist")


def test_a_missing_bucket_is_named(s3, bucket):
    if isinstance(s3, SeaweedFS):
        pytest.skip("SeaweedFS creates a bucket on first use")
    with pytest.raises(fs.StoreError, match="bucket does not exist"):
        fs.save(Camera().images(LENGTHS), "s3://absent/a.zarr")


def test_the_secret_is_in_no_object_graph_or_log(s3, bucket, caplog, cli):
    caplog.set_level(logging.DEBUG, "fmdscale")
    caplog.set_level(logging.DEBUG, "s3fs")
    fs.save(Camera().images(LENGTHS), f"{bucket}/a.zarr")
    ran = cli("denoise", f"{bucket}/a.zarr", f"{bucket}/clean.zarr")
    opened = fs.open_archive(f"{bucket}/clean.zarr")
    graph = cloudpickle.dumps((opened, dict(fs.average(opened.denoised, 2).data.dask)))
    assert bucket.encode() in graph and bucket in ran.err and "a.zarr" in caplog.text
    for content in (graph, (ran.out + ran.err + caplog.text).encode(), *objects(s3, bucket).values()):
        assert SECRET.encode() not in content


def test_a_wrong_secret_is_refused_at_once_and_not_shown(s3, bucket, monkeypatch, cli):
    if not isinstance(s3, SeaweedFS):
        pytest.skip("moto accepts any secret")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    on_each_pause(monkeypatch, lambda seconds: pytest.fail("retried"))
    error = cli("info", f"{bucket}/a.zarr").error
    assert f"{bucket}/a.zarr" in error and "another-dummy" not in error and "\n" not in error


def test_the_s3_recipe_runs(s3, bucket, tmp_path, monkeypatch):
    write_ragged(tmp_path / "files")
    upload(s3, tmp_path / "files", f"{bucket}/files")
    monkeypatch.setattr(sys, "argv", ["", f"{bucket}/files", f"{bucket}/a.zarr", f"{bucket}/clean.zarr"])
    runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "s3_to_s3.py"), run_name="__main__")
    expected = fs.denoise(fs.open_archive(tmp_path / "files").raw)
    np.testing.assert_array_equal(fs.open_archive(f"{bucket}/clean.zarr").denoised, expected)

"""Objects in a bucket: S3, Google Cloud Storage, or any other storage that fsspec can write to."""

import contextlib
import errno
import glob
import math
import os
import random
import re
import time
from collections.abc import Iterable, Sequence
from functools import partial

from fmdscale.errors import AccessDenied, InputError, StorageError
from fmdscale.io.storage.location import Location, is_temporary, temporary_name
from fmdscale.io.storage.remote import EXTRAS, RemoteLocation, normal_url, status_of

_ALIASES = {"s3a": "s3", "gcs": "gs"}
_SAME_STORAGE = {"az": "abfs", "abfss": "abfs"}
_MOST_KEYS = 1000  # that S3 deletes in one request
_LOCK_SECONDS = 10  # a lock is held for two small requests, so one that stays this long is a dead process's


def in_bucket(protocol: str, path: str) -> "CloudObject":
    """The location of a path in a bucket."""
    protocol = _ALIASES.get(protocol, protocol)
    if protocol in EXTRAS and re.match(r"[^/]*[:@]", path):
        raise InputError(f"{protocol}:// takes a bucket's name, and no keys. Give those in the environment.")
    return (S3Object if protocol == "s3" else CloudObject)(f"{protocol}://{path}")


class CloudObject(RemoteLocation):
    """An object or a prefix in a bucket, reached through fsspec."""

    can_list = True

    def spellings(self) -> set[str]:
        protocol, _, path = self.url.partition("://")
        return {normal_url(_SAME_STORAGE.get(protocol, protocol), path)}

    def is_file(self) -> bool:
        """False where access is denied, as it is for every folder of a bucket that may not be listed."""
        try:
            self.stat()
        except (FileNotFoundError, AccessDenied):
            return False
        return True

    def require_writable(self) -> None:
        pass

    def write(self, parts: Iterable[bytes], exclusive: bool = False, durable: bool = False) -> None:
        content = b"".join(parts)
        try:
            if exclusive:
                self._create(content)
            else:
                self.attempt(lambda: self.fs.pipe_file(self.url, content))
        except FileNotFoundError:
            raise StorageError(f"{self}: its bucket does not exist. Create the bucket first.") from None

    def _require_absent(self) -> None:
        if self.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self))

    def _create(self, content: bytes) -> None:
        def put_if_absent() -> bool:
            self._require_absent()  # some servers ignore the condition
            try:
                self.fs.pipe_file(self.url, content, mode="create")
            except Exception as error:
                if status_of(error) == 501:
                    return False
                self._require_absent()  # servers word this refusal in different ways
                raise
            return True

        if not self.attempt(put_if_absent):
            self._create_under_lock(content)

    def _create_under_lock(self, content: bytes) -> None:
        """Create the file exclusively on a server that has no conditional writes.

        Each writer puts a lock object beside the file and lists the folder. Of two writers, at least one sees the
        other's lock. That one removes its own, and tries again a little later.
        """
        first_seen: dict[str, float] = {}
        while True:
            lock = self.parent / temporary_name(self.name)
            lock.write([b""])
            try:
                locks = [name for name in self.parent.entries() if is_temporary(name) and name != lock.name]
                now = time.monotonic()
                first_seen = dict.fromkeys(locks, now) | first_seen
                is_contested = any(now - first_seen[name] < _LOCK_SECONDS for name in locks)
                self._require_absent()
                if not is_contested:
                    return self.write([content])
            finally:
                with contextlib.suppress(AccessDenied):  # it does no harm once the file is there
                    lock.remove()
                first_seen[lock.name] = -math.inf  # it is no rival, should it stay
            time.sleep(random.uniform(0.05, 0.5))

    def upload(self, file: Location) -> None:
        if file.is_local:
            self.attempt(lambda: self.fs.put_file(file.url, self.url))
        elif isinstance(file, CloudObject) and file.fs is self.fs:
            self.attempt(lambda: self.fs.cp_file(file.url, self.url))
        else:
            super().upload(file)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._delete(self.attempt(lambda: self.fs.find(self.url)))

    def remove_all(self, paths: Iterable[str]) -> None:
        root = self.fs._strip_protocol(self.url)
        self._delete([f"{root}/{path}" for path in paths])

    def _delete(self, paths: Sequence[str]) -> None:
        """Delete these objects, given as fsspec lists them. Its `rm` may drop an object's error, so each is checked."""
        if paths and not any(map(glob.has_magic, paths)):  # `rm` would take such names for patterns
            with contextlib.suppress(FileNotFoundError):
                self.attempt(lambda: self.fs.rm(list(paths)))
            paths = sorted({*paths} & {*self.attempt(lambda: self.fs.find(self.url))})
        self._delete_each(paths)

    def _delete_each(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self.attempt(partial(self.fs.rm_file, path))


class S3Object(CloudObject):
    """An object or a prefix on S3, where reads and deletes need more care than s3fs takes."""

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Read with a range header always, which saves the request that s3fs spends on an object's size."""
        return super().read(start or 0, stop)

    def _delete(self, paths: Sequence[str]) -> None:
        """Delete in bulk. S3 reports success with a list of the keys that it kept, which s3fs would ignore."""
        for start in range(0, len(paths), _MOST_KEYS):
            self.attempt(partial(self._delete_together, paths[start : start + _MOST_KEYS]))

    def _delete_together(self, paths: Sequence[str]) -> None:
        bucket, keys = paths[0].partition("/")[0], [{"Key": path.partition("/")[2]} for path in paths]
        try:
            answer = self.fs.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": keys, "Quiet": True})
        except OSError as error:
            if status_of(error) not in (400, 405, 501):  # how servers without bulk deletes answer
                raise
            return self._delete_each(paths)
        if not (kept := [entry for entry in answer.get("Errors", ()) if entry.get("Code") != "NoSuchKey"]):
            return None
        if all(entry.get("Code") in ("InternalError", "SlowDown") for entry in kept):
            raise ConnectionError(f"the server failed to delete {len(kept)} objects")  # which `attempt` retries
        raise AccessDenied(
            f"s3://{bucket}/{kept[0]['Key']} cannot be deleted: {kept[0].get('Message') or kept[0].get('Code')}. "
            "Ask for the right to delete there, or choose another target."
        )

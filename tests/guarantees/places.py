"""A folder on disk and a prefix in a bucket, as a test sees and disturbs them without fmdscale."""

import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest

import fmdscale as fs
from tests.services import s3_error

_CHANGES = ("replace", "rename", "link", "unlink", "remove", "rmdir")


def files_in(folder):
    """The content of every file, by its relative path."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class _Killed(BaseException):
    pass


class _Lifetime:
    """Counts a run's changes to the storage, and allows only so many."""

    def __init__(self, allowed):
        self.allowed, self.changes, self._counter = allowed, 0, itertools.count(1)

    def allows_another(self):
        self.changes = next(self._counter)
        return not self.was_killed

    @property
    def was_killed(self):
        return self.changes > self.allowed


class Disk:
    def __init__(self, folder):
        self.folder, self.url = Path(folder), Path(folder).as_posix()
        self.folder.mkdir(parents=True)

    def local_copy(self):
        return self.folder

    def files(self):
        return files_in(self.local_copy())

    def put(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)

    def delete(self, name):
        (self.folder / name).unlink()

    @contextlib.contextmanager
    def restored(self):
        """What happens inside is undone, down to the files' times."""
        backup = shutil.copytree(self.folder, self.folder.with_name("backup"))
        yield
        shutil.rmtree(self.folder)
        backup.rename(self.folder)

    @contextlib.contextmanager
    def killed_after(self, changes):
        """As under SIGKILL, no file is renamed or removed after that many, not even to clean up."""
        lifetime = _Lifetime(changes)

        def mortal(change):
            def call(path, *arguments, **options):
                is_change = "dir_fd" in options or os.path.lexists(path)
                if is_change and not lifetime.allows_another():
                    raise _Killed
                return change(path, *arguments, **options)

            return call

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(_Killed):
            for name in _CHANGES:
                patch.setattr(os, name, mortal(getattr(os, name)))
            yield lifetime

    @contextlib.contextmanager
    def power_cut(self):
        """Afterwards the folder holds only the names and contents that were flushed inside, or were there before."""
        names, contents = {}, {}  # by inode

        def flush(path):
            if path.is_dir():
                names[path.stat().st_ino] = {entry.name: entry.stat() for entry in path.iterdir()}
            else:
                contents[path.stat().st_ino] = path.read_bytes()

        def fsync(descriptor):
            if (path := Path(os.readlink(f"/proc/self/fd/{descriptor}"))).is_relative_to(self.folder):
                flush(path)
                held.append(os.dup(descriptor))

        def rebuild(path, status):
            if not stat.S_ISDIR(status.st_mode):
                path.write_bytes(contents.get(status.st_ino, b""))
                return os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            path.mkdir()
            for name, child in names.get(status.st_ino, {}).items():
                rebuild(path / name, child)

        held = []  # or a removed file's inode would be used again
        for path in (self.folder, *self.folder.rglob("*")):
            flush(path)
            held.append(os.open(path, os.O_RDONLY))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            yield
        root = self.folder.stat()
        shutil.rmtree(self.folder)
        rebuild(self.folder, root)
        for descriptor in held:
            os.close(descriptor)


class Bucket(Disk):
    """The folder holds a copy of the objects."""

    def __init__(self, folder, server, url):
        super().__init__(folder)
        self.server, self.url, self.prefix = server, url, url.removeprefix("s3://lab/") + "/"
        self.client, self.downloaded = server.client(), {}

    def local_copy(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        for entry in self.client.list_objects_v2(Bucket="lab", Prefix=self.prefix).get("Contents", []):
            if entry["ETag"] not in self.downloaded:
                self.downloaded[entry["ETag"]] = self.client.get_object(Bucket="lab", Key=entry["Key"])["Body"].read()
            super().put(entry["Key"].removeprefix(self.prefix), self.downloaded[entry["ETag"]])
        return self.folder

    def put(self, name, content):
        self.client.put_object(Bucket="lab", Key=self.prefix + name, Body=content)

    def delete(self, name):
        self.client.delete_object(Bucket="lab", Key=self.prefix + name)

    @contextlib.contextmanager
    def restored(self):
        before = self.files()
        yield
        after = self.files()
        for name in after.keys() - before.keys():
            self.delete(name)
        for name, content in before.items() - after.items():
            self.put(name, content)

    @contextlib.contextmanager
    def answering(self, quirk):
        """Inside it, the responses of this function replace the server's."""
        if not hasattr(self.server, "quirk"):
            pytest.skip("only moto's answers can be changed")
        self.server.quirk = quirk
        try:
            yield
        finally:
            self.server.quirk = None

    @contextlib.contextmanager
    def killed_after(self, changes):
        """A bucket that takes no more writes is left as a killed run leaves it."""
        lifetime = _Lifetime(changes)

        def refuse_writes(request):
            if request.method not in ("GET", "HEAD") and not lifetime.allows_another():
                request.get_data()
                return s3_error(403, "AccessDenied")

        try:
            with self.answering(refuse_writes):
                yield lifetime
        except fs.StoreError:
            if not lifetime.was_killed:
                raise

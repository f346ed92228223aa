"""Files on a disk of this machine, or on one that it has mounted."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import stat
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fmdscale.errors import FmdscaleError, StorageError
from fmdscale.io.storage.location import FileInfo, Location, Result, temporary_name

_MOST_FSYNCS = 1000  # for more files than these, flushing their whole file system is quicker
_FSYNC_THREADS = 16  # a file system commits simultaneous requests together
_EARLY_WRITEBACK_BYTES = 2**18

Identity = tuple[Any, ...]
Mount = tuple[str, Path, Path]  # the device, the folder of it that is mounted, and where


class LocalPath(Location):
    """A file or a folder on a local or mounted disk."""

    is_local = True
    can_list = True

    @classmethod
    def resolved(cls, path: str) -> "LocalPath":
        return cls(Path(os.path.realpath(os.path.expanduser(path))).as_posix())

    @property
    def parent(self) -> Location:
        return LocalPath(os.path.dirname(self.url))

    def contains(self, other: Location) -> bool:
        return other.place.is_local and _identity(self.url) in _identities_above(other.url, _mounts())

    def is_same(self, other: Location) -> bool:
        return other.place.is_local and _identity(self.url) == _identity(other.url)

    def first_overlap(self, others: Iterable[Location]) -> Location | None:
        identities_above = cache(partial(_identities_above, mounts=_mounts()))  # many files share a folder
        own, above = _identity(self.url), identities_above(self.url)
        for other in others:
            if other.place.is_local:
                start = other.url if os.path.islink(other.url) else os.path.dirname(other.url)
                if _identity(other.url) in above or own in identities_above(start):
                    return other
        return None

    def attempt(self, action: Callable[[], Result]) -> Result:
        try:
            return action()
        except FileNotFoundError:
            raise self._missing() from None
        except (FileExistsError, FmdscaleError):
            raise
        except Exception as error:
            raise StorageError(f"{self}: {getattr(error, 'strerror', None) or error}") from error

    def _status(self) -> os.stat_result:
        try:
            return os.stat(self.url)
        except NotADirectoryError:
            raise self._missing() from None

    def exists(self) -> bool:
        try:
            self.attempt(self._status)
        except FileNotFoundError:
            return False
        return True

    def is_file(self) -> bool:
        return os.path.isfile(self.url)

    def stat(self) -> FileInfo:
        if stat.S_ISDIR((status := self.attempt(self._status)).st_mode):
            raise self._missing()
        return file_info(status)

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        def read_range() -> bytes:
            with open(self.url, "rb") as file:
                first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
                file.seek(first)
                return file.read(max(last - first, 0))

        return self.attempt(read_range)

    def open(self) -> IO[bytes]:
        return self.attempt(lambda: open(self.url, "rb"))

    def entries(self) -> list[str]:
        try:
            return [] if self.is_file() else self.attempt(lambda: os.listdir(self.url))
        except FileNotFoundError:
            return []

    def files(self) -> dict[str, FileInfo]:
        found = {}
        for path in self.attempt(lambda: list(_walk(self.url))):
            full = f"{self.url}/{path}"
            with contextlib.suppress(FileNotFoundError):  # renamed since it was listed
                found[path] = file_info(os.stat(full, follow_symlinks=os.path.exists(full)))  # a link may be broken
        return found

    def require_writable(self) -> None:
        if not self.exists():
            above = next((path for path in Path(self.url).parents if path.exists()), None)
            if above is not None and not above.is_dir():
                raise StorageError(f"{self} cannot be made, since {above} is a file. Choose another target.")

    def make_folder(self) -> None:
        try:
            self.attempt(lambda: os.makedirs(self.url, exist_ok=True))
        except FileExistsError:
            raise StorageError(f"{self}: a file is where this folder must be. Move it away.") from None
        except FileNotFoundError:
            raise StorageError(f"{self} cannot be made: its drive is missing, or takes no new folders.") from None

    def write(self, parts: Iterable[bytes], exclusive: bool = False, durable: bool = False) -> None:
        self.attempt(lambda: self._write(parts, exclusive, durable))
        if durable:
            self.attempt(lambda: _flush_names([self.url]))

    def _write(self, parts: Iterable[bytes], exclusive: bool, durable: bool) -> None:
        self.parent.make_folder()
        temporary, was_written = Path(self.url).with_name(temporary_name(self.name)), False
        try:
            with temporary.open("wb") as file:
                file.writelines(parts)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                elif sys.platform == "linux" and file.tell() > _EARLY_WRITEBACK_BYTES:
                    # The disk then writes while the job computes, and little is left for `flush` to wait for.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            was_written = True
            (_move_if_absent if exclusive else os.replace)(temporary, self.url)
        except FileNotFoundError:
            if not isinstance(parts, Sequence) or not was_written:
                raise
            self._write(parts, exclusive, durable)  # another run took the temporary file for litter
        finally:
            temporary.unlink(missing_ok=True)

    def flush(self, paths: Iterable[str] | None = None) -> None:
        def flush_all() -> None:
            below = _walk(self.url) if paths is None else paths
            _flush([self.url] if self.is_file() else [f"{self.url}/{path}" for path in below])

        self.attempt(flush_all)

    def move_to(self, target: Location) -> None:
        target.parent.make_folder()
        if not (target.is_local and target.attempt(lambda: _rename(self.url, target.url))):
            super().move_to(target)

    def remove(self) -> None:
        is_folder = os.path.isdir(self.url) and not os.path.islink(self.url)
        while os.path.lexists(self.url):
            with contextlib.suppress(FileNotFoundError):  # another process removes it too, and may stop halfway
                self.attempt(lambda: shutil.rmtree(self.url) if is_folder else os.unlink(self.url))

    def remove_all(self, paths: Iterable[str]) -> None:
        folders: set[PurePosixPath] = set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                (file := self / path).attempt(partial(os.unlink, file.url))
            folders.update(PurePosixPath(path).parents[:-1])
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(f"{self.url}/{folder}")


def file_info(status: os.stat_result) -> FileInfo:
    """A file's size, fingerprint and time, from the result of ``os.stat``."""
    return FileInfo(status.st_size, f"{status.st_size}:{status.st_mtime}", status.st_mtime)


def _walk(root: str) -> Iterator[str]:
    """The relative paths of the files below. A folder that cannot be listed raises, or it would pass for empty."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    for folder, _, names in os.walk(root, onerror=fail, followlinks=True):
        prefix = f"{folder[len(root) :]}/".replace(os.sep, "/").lstrip("/")
        yield from (prefix + name for name in names)


def _rename(path: str, target: str) -> bool:
    """Rename a file. Returns False, and does nothing, if the target is on another file system."""
    try:
        os.replace(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _move_if_absent(temporary: Path, path: str) -> None:
    try:
        os.link(temporary, path)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # a file system without links, where the file is empty for a moment
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        os.replace(temporary, path)


def _identity(path: str) -> Identity:
    """Equal for all spellings of a path: the inode of its deepest part that exists, and the names below that."""
    try:
        status = os.stat(path)
    except OSError:
        folder, name = os.path.split(os.path.realpath(path))
        # Whether the disk tells cases and accents apart cannot be asked of a missing file, so assume that it does not.
        return (*_identity(folder), unicodedata.normalize("NFC", name).casefold()) if name else (folder.casefold(),)
    if not status.st_ino:  # some network drives number no files
        return (os.path.realpath(path).casefold(),)
    return status.st_dev, status.st_ino


def _identities_above(path: str, mounts: Sequence[Mount]) -> set[Identity]:
    """The identities of a path and of every folder that holds it, under any of its spellings."""
    real = Path(os.path.realpath(path))
    spellings = {Path(path), real, *_through_other_mounts(real, mounts)}
    return {_identity(str(part)) for part in spellings.union(*(spelling.parents for spelling in spellings))}


def _mounts() -> list[Mount]:
    """Linux's table of mounts. Other systems have no bind mounts."""

    def unescaped(text: bytes) -> Path:
        return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), text)))

    try:
        rows = [line.split(b" ") for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    except OSError:
        return []
    return [(row[2].decode(), unescaped(row[3]), unescaped(row[4])) for row in rows]


def _through_other_mounts(path: Path, mounts: Sequence[Mount]) -> Iterator[Path]:
    """The path as other mounts of its device show it. A bind mount of a subfolder hides the folders above that."""
    for device, mounted, place in mounts:
        if mounted.name and path.is_relative_to(place):
            on_device = mounted / path.relative_to(place)
            for other_device, other_mounted, other_place in mounts:
                if other_device == device and on_device.is_relative_to(other_mounted):
                    spelling = other_place / on_device.relative_to(other_mounted)
                    if _identity(str(spelling)) == _identity(str(path)):  # unless a later mount covers it
                        yield spelling


def _flush(files: Collection[str]) -> None:
    if sys.platform == "linux" and len(files) > _MOST_FSYNCS:
        own = {folder for folder in map(os.path.dirname, files) if os.path.isdir(folder)}
        for folder in {os.stat(folder).st_dev: folder for folder in own}.values():
            _sync(folder, _syncfs)
    elif files:
        with ThreadPoolExecutor(_FSYNC_THREADS) as pool:
            list(pool.map(partial(_sync, call=os.fsync), files))
        _flush_names(files)


def _flush_names(files: Collection[str]) -> None:
    """Flush every folder above these files. Until then, a power cut can lose a new name."""
    folders, paths = set[str](), set(files)
    while paths := set(map(os.path.dirname, paths)) - folders:
        folders |= paths
    for folder in folders if sys.platform != "win32" else ():  # Windows cannot open a folder, and journals its names
        _sync(folder, os.fsync)
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache, and one such call empties that
        import fcntl

        _sync(max(folders), lambda descriptor: fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC))


def _syncfs(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _sync(path: str, call: Callable[[int], object]) -> None:
    """Flush a path. Skips files that this user cannot have written, and file systems that cannot flush."""
    try:
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return
    try:
        call(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EROFS, errno.EBADF):
            raise
    finally:
        os.close(descriptor)

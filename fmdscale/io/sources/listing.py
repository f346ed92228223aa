"""The files below a source that may hold images. A Zarr store counts as one file, and a tar file as a folder."""

import os
import re
from collections.abc import Iterator

from fmdscale.errors import InputError, StoreError
from fmdscale.io.archive.manifest import OWN_FOLDER
from fmdscale.io.sources.file import SourceFile, UnreadableFile, reading, tar_members
from fmdscale.io.sources.formats import METAMORPH, READABLE, STORE, is_readable, refusal, suffix_of
from fmdscale.io.sources.naming import natural_order
from fmdscale.io.sources.remarks import STILL_WRITTEN, Remarks
from fmdscale.io.storage.local import file_info
from fmdscale.io.storage.location import Location

# In a folder that fmdscale exports: its records, and the file that is there until all others are.
EXPORT_WORK, UNFINISHED = ".fmdscale-export", "UNFINISHED.txt"

_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_OWN_MARKS = (OWN_FOLDER, EXPORT_WORK)
_STORE_MARKS = {*_OWN_MARKS, *_ZARR_MARKS}
_STORE_MARK = re.compile(rf"(.*?/)({'|'.join(map(re.escape, _STORE_MARKS))})(?:/|$)")
# Hidden files, and what operating systems and file servers keep: thumbnails, recycle bins and snapshots.
_LITTER = re.compile(
    r"(^|/)(\.|~\$|(Thumbs\.db|desktop\.ini|Icon\r)$|(__MACOSX|@eaDir|\$RECYCLE\.BIN|RECYCLE[RD]|[#@]recycle"
    r"|[#~@]snapshots?|@Recently-Snapshot|@sharesnap|@GMT-[^/]*|System Volume Information|lost\+found"
    r"|Network Trash Folder|Temporary Items)/)",
    re.IGNORECASE,
)


def is_system_file(name: str) -> bool:
    """Whether a file browser made this file, so that a folder with nothing else in it counts as empty."""
    return name.lower() in (".ds_store", "thumbs.db", "desktop.ini", ".directory", "@eadir") or name.startswith("._")


def is_litter(path: str) -> bool:
    """Whether a system, and not a user, put this file there. A folder's path ends in a slash."""
    return bool(_LITTER.search(path))


def _walk(folder: Location, prefix: str, above: frozenset[str]) -> Iterator[SourceFile]:
    """List a local folder, following links. Zarr stores, which may hold millions of chunks, are not entered."""
    with reading(folder), os.scandir(folder.url) as scan:
        entries = list(scan)
    marks = [entry for entry in entries if entry.name in _STORE_MARKS] if prefix else []
    for entry in marks or entries:
        path = prefix + entry.name
        if marks or not entry.is_dir():
            # A broken link fails later, under its name, if it is an image.
            status = entry.stat(follow_symlinks=not entry.is_symlink() or os.path.exists(entry))
            yield SourceFile.listed(folder / entry.name, path, file_info(status))
        elif _LITTER.search(f"{entry.name}/"):
            yield SourceFile(folder / entry.name, f"{path}/", 0, "")
        elif (real := os.path.realpath(entry)) not in above:
            yield from _walk(folder / entry.name, f"{path}/", above | {real})


def _below(root: Location) -> list[SourceFile]:
    if root.is_local:
        return list(_walk(root, "", frozenset([root.url])))
    return [
        # A web server's listing has no sizes.
        SourceFile.at(root / path, path)
        if info.size < 0 and (is_readable(path) or suffix_of(path) == ".tar")
        else SourceFile.listed(root / path, path, info)
        for path, info in root.files().items()
    ]


def _with_whole_stores(root: Location, files: list[SourceFile], remarks: Remarks) -> list[SourceFile]:
    """Replace the files of each Zarr store by one entry for the store. Our own stores are left out."""
    marks = {mark.groups() for file in files if (mark := _STORE_MARK.match(file.path))}
    folders = {folder for folder, _ in marks}
    stores = tuple(sorted(folder for folder in folders if not folders.intersection(_folders_above(folder))))
    kept = [file for file in files if not file.path.startswith(stores)]
    for store in stores:
        if is_litter(store):
            remarks.leave_out(store, "hidden or system files")
        elif any((store, mark) in marks for mark in _OWN_MARKS):
            remarks.leave_out(store, "written by fmdscale, and opened only on its own")
        else:
            kept.append(SourceFile(root / store.rstrip("/"), store, 0, ""))
    return kept


def _folders_above(folder: str) -> list[str]:
    return [folder[: slash.end()] for slash in re.finditer("/", folder[:-1])]


def _unpacked(files: list[SourceFile], remarks: Remarks) -> Iterator[SourceFile]:
    """The files, with each tar file replaced by those of its members that are not also there unpacked."""
    sizes = {file.path: file.size for file in files}
    for file in files:
        if suffix_of(file.path) != ".tar" or _LITTER.search(file.path):
            yield file
            continue
        try:
            members = tar_members(file)
        except UnreadableFile:
            if not file.is_recent or len(files) == 1:
                raise
            remarks.leave_out(file.path, STILL_WRITTEN)
            continue
        for path, member in members.items():
            if path not in sizes:
                yield member
            elif sizes[path] == member.size:
                remarks.note(file.path, "is also there unpacked. The unpacked files are read.")
            else:
                raise InputError(f"{member} differs from the unpacked file. Unpack it again, or move one of them out.")


def _images_among(files: list[SourceFile], remarks: Remarks) -> list[SourceFile]:
    images = []
    for file in _unpacked(files, remarks):
        if file.path.startswith(f"{EXPORT_WORK}/"):
            continue
        if _LITTER.search(file.path):
            remarks.leave_out(file.path, "hidden or system files")
        elif is_readable(file.path):
            images.append(file)
        else:
            remarks.leave_out(file.path, refusal(file.path) or "not images")
    return sorted(images, key=lambda file: (natural_order(file.path), file.path))


def list_files(root: Location, remarks: Remarks) -> tuple[list[SourceFile], bool]:
    """The source's image files in natural order, and whether ``root`` is the folder that their paths start from."""
    if root.is_file():
        if suffix_of(root.name) == METAMORPH:
            return _with_its_images(_existing(root)), False
        if is_readable(root.name):
            return [_existing(root)], False
        if suffix_of(root.name) == ".tar":
            return _images_among([_existing(root)], remarks), False
        raise InputError(f"{root}: {refusal(root.name) or f'fmdscale reads {READABLE}, and knows them by suffix'}.")
    if (root / UNFINISHED).is_visible() and (root / EXPORT_WORK).exists():
        raise StoreError(f"{root} is unfinished. Run the job that writes it again: it resumes.")
    if any((root / mark).is_visible() for mark in _ZARR_MARKS):
        return [SourceFile(root, root.name + STORE, 0, "")], False
    if not root.exists():
        hint = " Give the folder, and choose its files with --pattern." * ("*" in root.name)
        raise InputError(f"{root} does not exist.{hint}")
    return _images_among(_with_whole_stores(root, _below(root), remarks), remarks), True


def _with_its_images(description: SourceFile) -> list[SourceFile]:
    """A MetaMorph ``.nd`` file, and the TIFF files beside it whose names begin like its own."""
    stem, names = description.name[: -len(METAMORPH)], sorted(description.location.parent.entries(), key=natural_order)
    images = [name for name in names if name.startswith(stem) and suffix_of(name) in (".tif", ".tiff", ".stk")]
    return [description, *map(description.beside, images)]


def _existing(file: Location) -> SourceFile:
    try:
        return SourceFile.at(file, file.name)
    except FileNotFoundError:
        raise InputError(f"{file} does not exist.") from None

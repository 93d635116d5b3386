"""Commits on a disk: a rename, under a lock."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from shardio.errors import ShardError, StorageError
from shardio.format import manifest
from shardio.format.manifest import LOCK, RECEIPT, STAGING, Manifest
from shardio.read.commits import read_manifest
from shardio.storage.local import TEMPORARY, Folder
from shardio.write import target
from shardio.write.target import BusyError, Output, listed


class _Locked(Output):
    def committed(self, recipe: str) -> Manifest | None:
        if _unfinished_recipe(self.folder) == recipe:
            return _current(self.folder)
        self._refuse_to_replace()
        return None

    def unfinished_recipe(self) -> str | None:
        return _unfinished_recipe(self.folder)

    def commit(self, new: Manifest, recipe: str) -> None:
        self._refuse_to_replace()
        replaced = listed(_current(self.folder))
        self.folder.write(RECEIPT, f"{new.digest} {recipe}".encode())
        self.folder.sync()
        self.folder.write(manifest.NAME, new.encode())
        self.clean_up(new, replaced)

    def clean_up(self, new: Manifest, replaced: Collection[str] = ()) -> None:
        with target.cleaning_up():
            self.folder.sync()
            _sweep(self.folder, listed(new), replaced)
            self.staging.remove_all()
            self.folder.remove(RECEIPT)
        with suppress(StorageError):  # with the receipt gone, a reported failure would get the write done twice
            self.folder.sync()

    def _refuse_to_replace(self) -> None:
        if not (self.append or self.overwrite) and self.folder.exists(manifest.NAME):
            raise target.occupied(self.folder)


@contextmanager
def claim(folder: Folder, append: bool, overwrite: bool, resumable: bool) -> Iterator[Output]:
    def check() -> None:
        target.check(folder, append, overwrite, bool(_unfinished_recipe(folder)))

    existed = folder.exists()
    if existed:
        check()
    try:
        folder.make()
        with folder.lock(LOCK) as locked:
            if not locked:
                raise BusyError(f"{folder.label} is being written by another writer")
            check()  # another writer may have finished since
            base = target.open_base(folder) if append and folder.exists(manifest.NAME) else None
            staging = folder.scratch(STAGING)
            work = staging.scratch("work")
            output = _Locked(folder=folder, staging=staging, work=work, base=base, append=append, overwrite=overwrite)
            _clear_leftovers(output)
            before = set(folder.names())
            try:
                work.make()
                folder.sync()  # the staging folder marks the shards that follow as those of an unfinished write
                yield output
            except BaseException as error:
                with suppress(ShardError):  # the first error is the one to report
                    _take_back(output, before, keep_staging=resumable and not target.is_hopeless(error))
                raise
    finally:
        if not existed:
            folder.remove_if_empty()


def _current(folder: Folder) -> Manifest | None:
    """None if there is no manifest, or none that can be read."""
    with suppress(ShardError):
        return read_manifest(folder)
    return None


def _unfinished_recipe(folder: Folder) -> str | None:
    """The recipe of the last write, if it was committed and its clean-up did not end."""
    if not folder.exists(RECEIPT) or not (current := _current(folder)):
        return None
    digest, _, recipe = folder.read(RECEIPT, 256).decode(errors="replace").partition(" ")
    return recipe if digest == current.digest else None


def _clear_leftovers(output: Output) -> None:
    """Free the space of what a killed writer left, before more is written."""
    folder = output.folder
    if not folder.exists(STAGING):
        return
    folder.sync()  # its commit must be safe before the files that it replaced are deleted
    if not folder.exists(manifest.NAME):
        _sweep(folder, keep=set())
    elif current := _current(folder):
        _sweep(folder, keep=listed(current))
    if os.path.islink(output.staging.path):  # deleting scratch files must never reach outside
        output.staging.remove_all()
    output.work.remove_all()


def _take_back(output: Output, before: set[str], keep_staging: bool) -> None:
    folder, staging = output.folder, output.staging
    current = _current(folder)
    if folder.exists(RECEIPT):
        if current is None and folder.exists(manifest.NAME):
            return  # the failure may have followed the commit, and nothing tells which files are the new dataset's
        if not _unfinished_recipe(folder):
            folder.remove(RECEIPT)
    _sweep(folder, before | listed(current))
    output.work.remove_all()
    if not (keep_staging and staging.exists() and staging.names()):
        staging.remove_all()


def _sweep(folder: Folder, keep: set[str], replaced: Collection[str] = ()) -> None:
    for name in (name for name in folder.names() if name not in keep):
        if name in replaced or re.fullmatch(TEMPORARY, name) or target.is_data_file(folder, name):
            folder.remove(name)

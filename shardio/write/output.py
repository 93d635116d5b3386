"""The folder being written: who may write there, and what is left there afterwards."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from shardio.errors import InputError, ShardError, StorageError, UsageError, listing
from shardio.format import manifest
from shardio.format.manifest import Manifest
from shardio.read.store import Store
from shardio.storage.local import TEMPORARY, Folder, PathLike

_LOCK = ".shardio-lock"
_OURS = re.compile(f"{manifest.DATA_FILE}|{TEMPORARY}")


@dataclass(frozen=True)
class Output:
    folder: Folder
    staging: Folder
    base: Store | None  # the dataset to append to

    def commit(self, new: Manifest) -> None:
        """Publish a manifest whose files are in place, then delete what it replaces."""
        self.folder.sync()
        self.folder.write(manifest.NAME, new.encode())
        self.folder.sync()
        _sweep(self.folder, keep={file.name for file in new.files()})
        self.staging.remove_all()


@contextmanager
def open_output(path: PathLike, *, append: bool, overwrite: bool, resumable: bool) -> Iterator[Output]:
    """Claim a folder. A failed write takes back all it made, but for staged parts that a second run can use."""
    if append and overwrite:
        raise UsageError("choose either append or overwrite, not both")
    folder = Folder(path)
    existed = folder.exists()
    if existed:
        _check(folder, append, overwrite)
    folder.make()
    try:
        with folder.lock(_LOCK) as locked:
            if not locked:
                raise StorageError(f"{folder.label} is being written by another writer")
            _check(folder, append, overwrite)  # another writer may have finished since
            before = set(folder.names())
            base = Store(folder) if append and manifest.NAME in before else None
            output = Output(folder, folder.scratch(manifest.STAGING), base)
            try:
                output.staging.make()
                yield output
            except BaseException as error:
                with suppress(ShardError):  # the first error is the one to report
                    _take_back(
                        output, before, keep_staging=resumable and not isinstance(error, InputError | UsageError)
                    )
                raise
    finally:
        if not existed:
            folder.remove_if_empty()


def _check(folder: Folder, append: bool, overwrite: bool) -> None:
    names = folder.names()
    if manifest.NAME in names:
        head = folder.read(manifest.NAME, 4096)
        if not manifest.is_ours(head) and not any(re.fullmatch(manifest.DATA_FILE, name) for name in names):
            raise StorageError(f"{folder.place(manifest.NAME)} exists and is not shardio's: write to another folder")
        if not (append or overwrite):
            raise StorageError(
                f"{folder.label} already holds a dataset: use --overwrite to replace it or --append to add to it "
                "(overwrite=True or append=True from Python)"
            )
    elif not overwrite and manifest.STAGING not in names and (others := [name for name in names if name != _LOCK]):
        # Even shards are refused: without a manifest or a staging folder they are what is left of a dataset.
        raise StorageError(
            f"{folder.label} already exists and holds {listing(others, 3)}: choose an empty folder, or use "
            "--overwrite (overwrite=True from Python), which deletes only files that shardio wrote"
        )


def _take_back(output: Output, before: set[str], keep_staging: bool) -> None:
    if not (keep_staging and output.staging.exists() and output.staging.names()):
        output.staging.remove_all()
    keep = set(before)
    if output.folder.exists(manifest.NAME):  # it may be the new one: a failure can follow the commit
        keep |= {file.name for file in Store(output.folder).manifest.files()}
    _sweep(output.folder, keep)


def _sweep(folder: Folder, keep: set[str]) -> None:
    for name in folder.names():
        if name not in keep and _OURS.fullmatch(name):
            folder.remove(name)

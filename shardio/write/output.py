"""Claim the folder that a write goes to."""

from contextlib import AbstractContextManager

from shardio.errors import StorageError, UsageError
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import Folder, PathLike
from shardio.write import locked, numbered
from shardio.write.target import BusyError, OccupiedError, Output

__all__ = ["BusyError", "OccupiedError", "Output", "open_output", "writable"]


def writable(path: PathLike, storage_options: StorageOptions) -> Folder:
    folder = open_folder(path, storage_options)
    if not folder.listable:
        raise StorageError(f"{folder.label}: cannot write over HTTP: write to a folder or an object store")
    return folder


def open_output(
    path: PathLike, *, append: bool, overwrite: bool, resumable: bool, storage_options: StorageOptions = None
) -> AbstractContextManager[Output]:
    """A failed write takes back all it made, but for staged parts that a second run can use."""
    if append and overwrite:
        raise UsageError("choose either append or overwrite, not both")
    folder = writable(path, storage_options)
    if not folder.supports_locking:
        return numbered.claim(folder, append, overwrite, resumable)
    return locked.claim(folder, append, overwrite, resumable)

"""The entry to storage/: opens what the user names, as a local or a remote folder."""

from pathlib import Path

from shardio.storage.address import Address
from shardio.storage.interface import (
    ExistsError,
    FileInfo,
    Folder,
    MissingError,
    NewFile,
    PathLike,
    StorageOptions,
    UnsupportedError,
    reporting,
)
from shardio.storage.local import TEMPORARY, LocalFolder
from shardio.storage.urls import is_url, path_text

__all__ = [
    "TEMPORARY",
    "ExistsError",
    "FileInfo",
    "Folder",
    "MissingError",
    "NewFile",
    "PathLike",
    "StorageOptions",
    "UnsupportedError",
    "open_folder",
    "read_file",
    "reporting",
    "write_file",
]


def open_folder(path: PathLike, storage_options: StorageOptions = None) -> Folder:
    """A local folder, or one at any URL that fsspec knows. Nothing is read yet."""
    name = path_text(path)
    if not is_url(name):
        return LocalFolder(name)
    address = Address(name, storage_options)  # This explains a missing fsspec, so it comes before the import.
    from shardio.storage.remote import RemoteFolder

    return RemoteFolder(address)


def read_file(path: PathLike, storage_options: StorageOptions = None) -> bytes:
    """Read a small file, at a path or a URL."""
    name = path_text(path, "the path of a file")
    if is_url(name):
        return open_folder(name, storage_options).read("")
    with reporting("read", name):
        return Path(name).read_bytes()


def write_file(path: PathLike, data: bytes, storage_options: StorageOptions = None) -> None:
    """Write a small file, at a path or a URL."""
    name = path_text(path, "the path of a file")
    if is_url(name):
        open_folder(name, storage_options).write("", data)
        return
    with reporting("write", name):
        Path(name).write_bytes(data)

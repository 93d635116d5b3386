"""The entry to storage/: opens what the user names, as a local or a remote folder."""

from pathlib import Path

from shardio.storage.address import Address
from shardio.storage.interface import (
    ExistsError,
    FileInfo,
    Folder,
    InputFile,
    MissingError,
    NewFile,
    PathLike,
    StorageOptions,
    reporting,
)
from shardio.storage.local import LocalFolder
from shardio.storage.remote import RemoteFolder
from shardio.storage.urls import is_url, path_text

__all__ = [
    "ExistsError",
    "FileInfo",
    "Folder",
    "InputFile",
    "MissingError",
    "NewFile",
    "PathLike",
    "StorageOptions",
    "open_folder",
    "read_file",
    "reporting",
    "write_file",
]


def open_folder(path: PathLike, storage_options: StorageOptions = None) -> Folder:
    """A local folder, or one at any URL that fsspec knows. Nothing is read yet."""
    name = path_text(path)
    return RemoteFolder(Address(name, storage_options)) if is_url(name) else LocalFolder(name)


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

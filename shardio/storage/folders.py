"""From what the user names to a folder, or to the bytes of one small file."""

from pathlib import Path

from shardio.storage.address import Address
from shardio.storage.address import StorageOptions as StorageOptions
from shardio.storage.local import Folder, PathLike, reporting
from shardio.storage.remote import RemoteFolder, writable
from shardio.storage.urls import is_url, path_text


def open_folder(path: PathLike, storage_options: StorageOptions = None) -> Folder:
    """A local folder, or one at any URL that fsspec knows. Nothing is read yet."""
    name = path_text(path)
    return RemoteFolder(Address(name, storage_options)) if is_url(name) else Folder(name)


def read_file(path: PathLike, storage_options: StorageOptions = None) -> bytes:
    name = path_text(path, "the path of a file")
    if is_url(name):
        return Address(name, storage_options).read()
    with reporting("read", name):
        return Path(name).read_bytes()


def write_file(path: PathLike, data: bytes, storage_options: StorageOptions = None) -> None:
    name = path_text(path, "the path of a file")
    if is_url(name):
        writable(Address(name, storage_options)).call("write", lambda fs, path: fs.pipe_file(path, data))
        return
    with reporting("write", name):
        Path(name).write_bytes(data)

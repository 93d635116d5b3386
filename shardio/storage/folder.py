"""The entry to storage/: opens what the user names, as a local or a remote folder."""

import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path

from shardio.errors import StorageError
from shardio.storage.interface import Folder, PathLike, StorageOptions, reporting
from shardio.storage.local import LocalFolder
from shardio.storage.urls import HTTP_SCHEMES, S3_SCHEMES, is_url, path_text, redact


def open_folder(path: PathLike, storage_options: StorageOptions = None) -> Folder:
    """A local folder, or one at any URL that fsspec knows. Nothing is read yet."""
    name = path_text(path)
    if not is_url(name):
        return LocalFolder(name)
    _require_packages(name)
    # Imported late, because fsspec is optional, and local use should not wait for it.
    from shardio.storage.address import Address
    from shardio.storage.remote import RemoteFolder

    return RemoteFolder(Address(name, storage_options))


def _require_packages(url: str) -> None:
    scheme = url.partition("://")[0]
    if scheme in S3_SCHEMES:
        package, extra = "s3fs", "s3"
    elif scheme in HTTP_SCHEMES:
        package, extra = "aiohttp", "http"
    else:
        package, extra = "fsspec", "http"
    if not (importlib.util.find_spec("fsspec") and importlib.util.find_spec(package)):
        raise StorageError(f'{redact(url)} needs {package}: run pip install ".[{extra}]" in the shardio checkout')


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


def write_large_file(path: PathLike, pieces: Iterable[bytes], storage_options: StorageOptions = None) -> None:
    """Write a file piece by piece, at a path or a URL. If anything fails, what was there before stays."""
    label = path_text(path, "the path of a file")
    if is_url(label):
        folder, name = open_folder(label, storage_options), ""
    else:
        target = Path(label).expanduser()
        with reporting("write", label):
            if label.endswith("/") or (target.exists() and not target.is_file()):  # A rename would replace a device.
                raise StorageError(f"{label}: cannot write: it is a folder, a pipe or a device, and not a file")
            if target.is_symlink():
                target = Path(os.path.realpath(target))
        folder, name = LocalFolder(target.parent), target.name
    file = folder.create()
    try:
        for piece in pieces:
            file.write(piece)
        file.publish(name)
    finally:
        file.discard()

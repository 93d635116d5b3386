"""From what the user names to a folder."""

import os
import re

from shardio.errors import UsageError
from shardio.storage.address import Address
from shardio.storage.address import StorageOptions as StorageOptions
from shardio.storage.local import Folder, PathLike
from shardio.storage.remote import RemoteFolder
from shardio.storage.urls import is_url


def open_folder(path: PathLike, storage_options: StorageOptions = None) -> Folder:
    """A local folder, or one at any URL that fsspec knows. Nothing is read yet."""
    if isinstance(path, os.PathLike) and re.match(r"(s3a?|gs|gcs|az|abfss?|https?):/", os.fspath(path)):
        raise UsageError("give a URL as a str: pathlib drops one of its slashes")
    if not is_url(path):
        return Folder(path)
    url = str(path)
    if url.startswith("file://"):
        return Folder(url.removeprefix("file://"))
    return RemoteFolder(Address(url, storage_options))

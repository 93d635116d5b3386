"""From what the user names to a folder."""

from collections.abc import Mapping
from typing import Any

from shardio.storage.local import Folder, PathLike

StorageOptions = Mapping[str, Any] | None


def open_folder(path: PathLike, storage_options: StorageOptions = None) -> Folder:
    return Folder(path)

"""Find the manifest that a folder's last commit published."""

import re
from contextlib import suppress

from shardio.errors import CorruptError, InputError, StorageError
from shardio.format import manifest
from shardio.format.manifest import Manifest
from shardio.storage.address import MissingError
from shardio.storage.local import Folder


def read_manifest(folder: Folder) -> Manifest:
    place = folder.place(manifest.NAME)
    if folder.remote:  # each question costs a round trip, so just read it
        with suppress(MissingError):
            with suppress(CorruptError, InputError):  # it may have been damaged on its way
                return _fetch(folder, place)
            return _fetch(folder, place)
    elif folder.exists(manifest.NAME):
        _check_size(folder.size(manifest.NAME), place)
        return Manifest.decode(folder.read(manifest.NAME), place)
    if not folder.listable:
        raise StorageError(f"{folder.label}: no such dataset: the server has no {manifest.NAME} there")
    if folder.exists(manifest.STAGING) or folder.exists(manifest.LOCK):
        raise StorageError(
            f"{folder.label} holds an unfinished write, not a dataset: "
            "wait for it if it is running, else run the same write again to continue it"
        )
    if not folder.exists():
        raise StorageError(f"{folder.label}: no such dataset")
    if folder.is_folder() and any(re.fullmatch(manifest.DATA_FILE, name) for name in folder.names()):
        raise CorruptError(f"{place} is missing, and the shards beside it cannot be read without it")
    raise StorageError(
        f"{folder.label} is not a dataset: a dataset is a folder with a {manifest.NAME}, made by shardio write"
    )


def _fetch(folder: Folder, place: str) -> Manifest:
    data = folder.read(manifest.NAME, manifest.MAX_BYTES + 1)
    _check_size(len(data), place)
    return Manifest.decode(data, place)


def _check_size(size: int, place: str) -> None:
    if size > manifest.MAX_BYTES:
        raise CorruptError(f"{place} is damaged: it is over the limit of {manifest.MAX_BYTES:,} bytes")

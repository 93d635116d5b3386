"""The folder being written, and who may write there. How a write is committed depends on the kind of folder."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardio.errors import CorruptError, InputError, StorageError, UsageError, listing
from shardio.format import manifest
from shardio.format.manifest import COMMITS, LOCK, STAGING, File, Manifest
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.tasks import overlapped

_LITTER = re.compile(r"(?i)\.DS_Store|\._.*|\.gitkeep|\.gitignore|Thumbs\.db|desktop\.ini")
_STEP = 4 << 20
_ZSTD = b"\x28\xb5\x2f\xfd"


class OccupiedError(StorageError):
    """The folder holds a dataset, and the write may neither replace it nor add to it."""


class BusyError(StorageError):
    """Another writer holds the folder, or committed there first."""


@dataclass(kw_only=True)
class Output(ABC):
    folder: Folder
    staging: Folder  # for parts, which a later run may use
    work: Folder  # for this run's own scratch files
    base: Store | None  # the dataset to append to
    append: bool
    overwrite: bool
    first_number: int = 0  # added to the number in each new file's name
    exclusive: bool = True  # whether a competing writer is sure to be noticed

    @abstractmethod
    def committed(self, recipe: str) -> Manifest | None:
        """The dataset in the folder, if a write of this recipe made it and was stopped before its clean-up ended."""

    @abstractmethod
    def unfinished_recipe(self) -> str | None:
        """The recipe of the dataset's last write, if its clean-up has not ended by now."""

    @abstractmethod
    def commit(self, new: Manifest, recipe: str) -> None:
        """Publish a manifest whose files are in place, and clean up. `recipe` stands for the input and the options."""

    @abstractmethod
    def clean_up(self, new: Manifest) -> None:
        """Delete what the commit replaced. Until that is done, the same write can be run again."""


def check(folder: Folder, append: bool, overwrite: bool, unfinished: bool) -> None:
    """`unfinished` says that the last commit's clean-up did not end."""
    if not folder.is_folder():
        raise StorageError(f"{folder.label} exists and is not a folder: the last argument is the folder to write to")
    names = [name for name in folder.names() if not _LITTER.fullmatch(name)]
    if manifest.NAME in names:
        head = folder.read(manifest.NAME, 4096)
        if not manifest.is_ours(head) and not any(is_data_file(folder, name) for name in names):
            raise StorageError(f"{folder.place(manifest.NAME)} exists and is not shardio's: write to another folder")
        # Whether this write is the unfinished one is known only once its input has been read.
        if not (append or overwrite or unfinished):
            raise occupied(folder)
    elif not overwrite and STAGING not in names and (others := [n for n in names if n not in (LOCK, COMMITS)]):
        # Even shards are refused: without a manifest or a staging folder they are what is left of a dataset.
        raise StorageError(
            f"{folder.label} already exists and holds {listing(others, 3)}: choose an empty folder, or use "
            "--overwrite (overwrite=True from Python), which deletes only files that shardio wrote"
        )


def open_base(folder: Folder) -> Store:
    """The dataset to append to. Its shards will not be read, so their sizes are all that can be checked cheaply."""
    base = Store(folder, cache=False)

    def require(file: File) -> None:
        with base.expecting(file.name):
            if (size := folder.size(file.name)) != file.bytes:
                raise CorruptError(f"{folder.place(file.name)} is damaged: it has {size:,} bytes, not {file.bytes:,}")

    list(overlapped(folder.remote, require, base.manifest.files()))
    return base


def listed(dataset: Manifest | None) -> set[str]:
    return {file.name for file in dataset.files()} if dataset else set()


def occupied(folder: Folder) -> OccupiedError:
    return OccupiedError(
        f"{folder.label} already holds a dataset: use --overwrite to replace it or --append to add to it "
        "(overwrite=True or append=True from Python)"
    )


def is_hopeless(error: BaseException) -> bool:
    """Whether the same write would fail again, so that its staged parts are of no use."""
    return isinstance(error, InputError | UsageError | OccupiedError)


@contextmanager
def cleaning_up() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise StorageError(
            f"{error}. The new dataset is in place; run the same write again to finish cleaning up"
        ) from error


def is_data_file(folder: Folder, name: str) -> bool:
    """Whether a write made this file: then its name holds the hash of its content.

    A server is asked only for the first bytes, which begin a frame unless they are the whole file.
    """
    if not re.fullmatch(manifest.DATA_FILE, name):
        return False
    digest = hashlib.sha256()
    try:
        if folder.remote:
            if (head := folder.read(name, len(_ZSTD))) == _ZSTD:
                return True
            digest.update(head)
        else:
            for offset in range(0, folder.size(name), _STEP):
                digest.update(folder.read_ranges(name, [(offset, _STEP)])[0])
    except StorageError:  # such as a folder of that name
        return False
    return f"-{digest.hexdigest()[:16]}." in name

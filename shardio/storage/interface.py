"""The `Folder` interface, through which the rest of shardio reaches every file, on a disk or on a server."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO, NamedTuple, TypeVar

from shardio.errors import StorageError
from shardio.parallel import map_on_threads
from shardio.storage.ranges import RangeReader

T = TypeVar("T")
U = TypeVar("U")
PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


class MissingError(StorageError):
    """There is no such file."""


class ExistsError(StorageError):
    """A server refused a conditional write, because the file exists or has changed."""


class UnsupportedError(StorageError):
    """A server does not implement what was asked of it, such as a conditional write."""


@contextmanager
def reporting(action: str, place: str) -> Iterator[None]:
    """Turn an OSError into a StorageError that says what was tried, and where."""
    try:
        yield
    except OSError as error:
        kind = MissingError if isinstance(error, FileNotFoundError | NotADirectoryError) else StorageError
        raise kind(f"{place}: cannot {action}: {error.strerror or error}") from error


class FileInfo(NamedTuple):
    """What is known of a file without reading it.

    Attributes:
        size: None if the file can only be read from its start, like a pipe or a download without ranges.
        version: Values that change when the file does. Empty if there are none.
        is_folder: Whether it is a folder, which has neither a size nor a version.
    """

    size: int | None
    version: tuple[int | str, ...] = ()
    is_folder: bool = False


class NewFile(ABC):
    """A file that is being written. It gets its name only when it is whole."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Append these bytes."""

    @abstractmethod
    def publish(self, name: str) -> None:
        """Put the file into its folder, in place of any other of that name."""


class Folder(ABC):
    """A folder of files that appear whole or not at all.

    It holds no descriptor and no connection, so it survives forks and pickles. Every failure is a StorageError, and
    no message holds credentials. Where a method's `name` is optional, leaving it out means the folder's own path.

    Attributes:
        label: The path or URL as the user gave it, without credentials.
        path: The absolute path, or the URL without credentials, for comparing folders.
        durable: False for scratch files, which are neither synced nor cached.
        supports_locking: Whether `lock` surely excludes others. If not, writers rely on `write_new` and `replace`.
        supports_listing: Whether `names` and `entries` work.
        visible_to_other_processes: False for a file system in this process's memory.
        high_latency: Whether each call costs a round trip, so that it pays to make few, and to make them early.
        concurrency: How many calls are worth making at once.
    """

    label: str
    path: str
    durable: bool
    supports_locking: bool
    supports_listing: bool
    visible_to_other_processes: bool
    high_latency: bool
    concurrency: int

    @property
    def remote(self) -> bool:  # SHIM
        return self.high_latency

    @property
    def listable(self) -> bool:  # SHIM
        return self.supports_listing

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Like the built-in `map`, for a function that uses this folder. The calls overlap where that pays."""
        return map_on_threads(function, items, self.concurrency)

    # Paths

    def place(self, name: str = "") -> str:
        """A file's path as the user would write it, for messages."""
        return os.path.join(self.label, name) if name else self.label

    def locate(self, name: str = "") -> str:
        """A file's path below `path`."""
        return os.path.join(self.path, name) if name else self.path

    @abstractmethod
    def full_path(self, name: str = "") -> str:
        """A path that `open_folder` accepts in any working directory. It may hold credentials, so never show it."""

    @abstractmethod
    def child(self, name: str) -> "Folder":
        """A subfolder, which need not exist."""

    def scratch(self, name: str) -> "Folder":
        """A subfolder for files that can be made again."""
        child = self.child(name)
        child.durable = False
        return child

    # Looking files up

    @abstractmethod
    def exists(self, name: str = "") -> bool:
        """Whether there is a file or a folder of this name."""

    @abstractmethod
    def is_folder(self) -> bool:
        """Whether the folder exists, and is not a file."""

    @abstractmethod
    def names(self) -> list[str]:
        """The sorted names of the files and folders in this one."""

    @abstractmethod
    def entries(self, name: str = "", deep: bool = False) -> list[tuple[str, FileInfo]]:
        """What a subfolder holds, in any order. If `deep`, all files below it, by their paths from it."""

    @abstractmethod
    def info(self, name: str = "") -> FileInfo:
        """Look up a file or a folder."""

    @abstractmethod
    def size(self, name: str) -> int:
        """A file's size in bytes."""

    # Reading

    @abstractmethod
    def sha256(self, name: str, size: int) -> str:
        """The digest in hex of a file, as `size` has just measured it, in bounded memory."""

    @abstractmethod
    def read(self, name: str, most: int = -1) -> bytes:
        """A file as it is now, or its first `most` bytes."""

    @abstractmethod
    def read_ranges(self, name: str, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Read (offset, size) pairs of a file that never changes. A range past the end comes back short."""

    @abstractmethod
    def range_reader(self, largest_file: int, cache: bool) -> RangeReader:
        """A reader for the dataset in this folder. With `cache`, downloads are kept, so the largest file must fit."""

    @abstractmethod
    def open(self, name: str, info: FileInfo, checked: bool = True) -> AbstractContextManager[BinaryIO]:
        """Open an input file. If `checked`, leaving raises an InputError unless the file still matches `info`."""

    # Writing

    @abstractmethod
    def require_writable(self) -> None:
        """Raise if folders of this kind can never be written to."""

    @abstractmethod
    def make(self) -> None:
        """Create the folder and its parents, if they are missing."""

    @abstractmethod
    def create(self) -> NewFile:
        """Begin a file that is written in pieces."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Write a whole file, in place of any other of that name."""

    @abstractmethod
    def sync(self) -> None:
        """Make the files that were published so far survive a power cut."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""

    @abstractmethod
    def remove_all(self) -> None:
        """Delete the folder and all that it holds, if it exists."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Delete the folder, if it holds nothing."""

    # Keeping writers apart. Only a folder without `supports_locking` has the conditional writes.

    @abstractmethod
    def lock(self, name: str) -> AbstractContextManager[bool]:
        """Try for a while to take a lock that ends with its process, and yield whether that succeeded.

        Without `supports_locking`, two processes may rarely hold it at once, so it serves only to save work.
        """

    def write_new(self, name: str, data: bytes) -> bool:
        """Write a file only if there is none of that name, and return whether it was written."""
        raise UnsupportedError(f"{self.label} has no conditional writes")

    def version(self, name: str) -> str | None:
        """The token that `replace` needs, or None if there is no such file."""
        raise UnsupportedError(f"{self.label} has no conditional writes")

    def replace(self, name: str, data: bytes, version: str) -> bool:
        """Write a file only if it still has this version, and return whether it was written.

        A store that cannot check the version writes the file in any case.
        """
        raise UnsupportedError(f"{self.label} has no conditional writes")

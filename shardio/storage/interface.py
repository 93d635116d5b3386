"""The `Folder` interface, through which the rest of shardio reaches every file, on a disk or on a server."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

from shardio.errors import StorageError
from shardio.parallel import map_on_threads
from shardio.storage.ranges import CheckedRange, Prefetch, Range

T = TypeVar("T")
U = TypeVar("U")
PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
READ_STEP = 4 << 20  # For reading a large file from start to end.


class MissingError(StorageError):
    """There is no such file."""


class UnsupportedError(StorageError):
    """A folder does not implement what was asked of it, such as a conditional write."""


@contextmanager
def reporting(action: str, place: str) -> Iterator[None]:
    """Turn an OSError into a StorageError that says what was tried, and where."""
    try:
        yield
    except OSError as error:
        kind = MissingError if isinstance(error, FileNotFoundError | NotADirectoryError) else StorageError
        raise kind(f"{place}: cannot {action}: {error.strerror or error}") from error


class FileInfo(NamedTuple):
    """What is known of a file without reading it."""

    size: int | None  # None if it can only be read from its start, like a pipe or a download without ranges.
    version: tuple[int | str, ...] = ()  # Values that change when the file does, if there are any.
    is_folder: bool = False


class NewFile(Protocol):
    """A file that is being written. It gets its name, in place of any other file's, only when it is whole."""

    def write(self, data: bytes) -> None: ...
    def publish(self, name: str) -> None: ...
    def discard(self) -> None:
        """Delete what was written, unless it has been published."""


class HeldLock:
    """A lock that this process has taken."""

    def is_lost(self) -> bool:
        """Whether another process has taken it over, which can happen only to a lease."""
        return False


class Folder(ABC):
    """A folder of files that appear whole or not at all.

    It holds no descriptor and no connection, so it survives forks and pickles. Every failure is a StorageError, and
    no message holds credentials. An empty `name` stands for the folder's own path.
    """

    label: str  # The path or URL as the user gave it, without credentials.
    path: str  # The absolute path, or the URL without credentials, for comparing folders.
    durable = True  # False for scratch files, which are neither synced nor cached.
    supports_locking = True  # Whether writers rely on `lock` to exclude others, and not on conditional writes.
    supports_listing = True
    visible_to_other_processes = True
    high_latency = False  # Whether each call is a round trip, so that it pays to make few, and to make them early.
    concurrency = 1  # How many calls are worth making at once.

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Like the built-in `map`, for a function that uses this folder. The calls overlap where that pays."""
        return map_on_threads(function, items, self.concurrency)

    def place(self, name: str = "") -> str:
        """A file's path as the user would write it, for messages."""
        return os.path.join(self.label, name) if name else self.label

    def locate(self, name: str = "") -> str:
        return os.path.join(self.path, name) if name else self.path

    def full_path(self, name: str = "") -> str:
        """A path that `open_folder` accepts in any working directory. It may hold credentials, so never show it."""
        return self.locate(name)

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    def scratch(self, name: str) -> "Folder":
        """A subfolder for files that can be made again."""
        child = self.child(name)
        child.durable = False
        return child

    # Reading

    @abstractmethod
    def exists(self, name: str = "") -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The sorted names of the files and folders in this one."""

    def entries(self, name: str = "", deep: bool = False) -> list[tuple[str, FileInfo]]:
        """A server's listing of a subfolder, which spares a request for each file. If `deep`, of all files below."""
        raise UnsupportedError(f"{self.label} has no detailed listing")

    @abstractmethod
    def info(self, name: str = "") -> FileInfo: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, most: int = -1) -> bytes:
        """A file as it is now, or its first `most` bytes."""

    @abstractmethod
    def read_ranges(self, name: str, ranges: Iterable[Range]) -> list[bytes]:
        """Read ranges of a file that does not change. One that goes past the end comes back short."""

    @abstractmethod
    def open(self, name: str, info: FileInfo, verify_unchanged: bool = True) -> AbstractContextManager[BinaryIO]:
        """Open an input file. If `verify_unchanged`, leaving raises an InputError if it no longer matches `info`."""

    def sha256(self, name: str, size: int) -> str:
        """Hash a file whose `size` was just asked for, in bounded memory."""
        digest = hashlib.sha256()
        steps = ([(offset, READ_STEP)] for offset in range(0, size, READ_STEP))
        for (data,) in map_on_threads(lambda step: self.read_ranges(name, step), steps, min(self.concurrency, 4)):
            digest.update(data)
        return digest.hexdigest()

    def range_reader(self, largest_file: int, cache: bool) -> "RangeReader":
        """A reader for the dataset in this folder. With `cache`, downloads are kept, so the largest file must fit."""
        return RangeReader(self)

    # Writing

    def require_writable(self) -> None:  # noqa: B027
        """Raise if folders of this kind can never be written to."""

    @abstractmethod
    def make(self) -> None:
        """Create the folder and its parents, if they are missing."""

    @abstractmethod
    def create(self) -> NewFile: ...

    @abstractmethod
    def write(self, name: str, data: bytes) -> None: ...

    def sync(self) -> None:  # noqa: B027
        """Make the files that were published so far survive a power cut, if they would not already."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""

    @abstractmethod
    def remove_all(self) -> None:
        """Delete the folder and all that it holds, if it exists."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Delete the folder if it is empty. In an object store it disappears with its last file."""

    @abstractmethod
    def lock(self, name: str) -> AbstractContextManager[HeldLock | None]:
        """Try for a while to take a lock that ends with its process, and yield it, or None if that failed."""

    # Conditional writes, for leases and for folders without `supports_locking`

    def write_new(self, name: str, data: bytes) -> bool:
        """Write a file only if there is none of that name, and return whether it was written."""
        raise UnsupportedError(f"{self.label} has no conditional writes")

    def version(self, name: str) -> str | None:
        """The token that `replace` needs, or None if there is no such file."""
        raise UnsupportedError(f"{self.label} has no conditional writes")

    def replace(self, name: str, data: bytes, version: str) -> bool:
        """Write a file unless the store can tell that it no longer has this version. Returns whether it was written."""
        raise UnsupportedError(f"{self.label} has no conditional writes")


class RangeReader:
    """Reads ranges of a dataset's files when they are needed. A subclass downloads them early, and caches them.

    A file is given by its name and its SHA-256. A copy or a pickle of a reader holds none of the files' bytes.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def read(self, name: str, sha256: str, ranges: Sequence[CheckedRange]) -> list[bytes]:
        """The checksums only decide what is cached or fetched again. The caller must still check the bytes."""
        return self._folder.read_ranges(name, [(offset, size) for offset, size, _ in ranges])

    def prefetch(self, name: str, sha256: str, ranges: Sequence[CheckedRange]) -> set[Prefetch]:
        """Begin to fetch those of the ranges that are not at hand. Hold the result until they have been read."""
        return set()

    def expect_many_reads(self, name: str, size: int) -> None:
        """Announce so many small reads of this file that it is better fetched whole, if it has to be fetched."""

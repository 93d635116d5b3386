"""A folder on a local or mounted disk. Every OSError leaves here as a StorageError."""

import copy
import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from shardio.errors import StorageError
from shardio.storage.urls import path_text

PathLike = str | os.PathLike[str]
TEMPORARY = r"\.shardio-[0-9a-f]{16}\.tmp"
_MOST_GAP, _MOST_JOINED = 16 << 10, 4 << 20
_LOCK_PATIENCE = 1.0  # seconds; the workers of a killed writer hold its lock for a moment longer


@contextmanager
def reporting(action: str, place: str) -> Iterator[None]:
    """Turn an OSError into a StorageError that says what was tried, and where."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{place}: cannot {action}: {error.strerror or error}") from error


class Folder:
    """Named, immutable files. Holds no descriptor, so it survives forks and pickles."""

    remote, listable = False, True

    def __init__(self, path: PathLike) -> None:
        self.label = path_text(path)
        self.path = os.path.realpath(os.path.expanduser(self.label))  # a later chdir must not move the dataset
        self.durable = True

    def place(self, name: str) -> str:
        """A file's path as the user would write it."""
        return os.path.join(self.label, name)

    def locate(self, name: str) -> str:
        return os.path.join(self.path, name)

    def scratch(self, name: str) -> "Folder":
        """A subfolder for files that can be made again, and so need no fsync."""
        child = copy.copy(self)  # a link is not resolved: deleting scratch files must never reach outside
        child.label, child.path, child.durable = self.place(name), self.locate(name), False
        return child

    def exists(self, name: str = "") -> bool:
        return os.path.lexists(self.locate(name) if name else self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        with reporting("list the folder", self.label):
            return sorted(os.listdir(self.path))

    def size(self, name: str) -> int:
        with reporting("read", self.place(name)):
            return os.stat(self.locate(name)).st_size

    def read(self, name: str, most: int = -1) -> bytes:
        with reporting("read", self.place(name)), open(self.locate(name), "rb") as file:
            return file.read(most)

    def read_ranges(self, name: str, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Read (offset, size) pairs. A range past the end comes back short, for the caller's checksum to catch."""
        with reporting("read", self.place(name)), open(self.locate(name), "rb", buffering=0) as file:
            found, end = [], os.fstat(file.fileno()).st_size
            for start, stop, inside in joined(ranges):
                # Not past the end, since pread allocates all that is asked for.
                data = os.pread(file.fileno(), min(stop, end) - start, start) if start < end else b""
                found += [data[offset - start : offset - start + size] for offset, size in inside]
            return found

    def make(self) -> None:
        with reporting("create the folder", self.label):
            os.makedirs(self.path, exist_ok=True)
            if self.durable:
                with suppress(PermissionError):  # one may be allowed to write in a folder and not to read its parent
                    _sync_folder(os.path.dirname(self.path))

    def create(self) -> "NewFile":
        return NewFile(self)

    def write(self, name: str, data: bytes) -> None:
        """Put a whole file in place at once."""
        file = self.create()
        file.write(data)
        file.publish(name)

    def sync(self) -> None:
        """Make the folder's renames survive a power cut."""
        if self.durable:
            with reporting("sync", self.label):
                _sync_folder(self.path)

    def remove(self, name: str) -> None:
        with reporting("delete", self.place(name)), suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def remove_all(self) -> None:
        with reporting("delete", self.label), suppress(FileNotFoundError):
            (os.unlink if os.path.islink(self.path) else shutil.rmtree)(self.path)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    @contextmanager
    def lock(self, name: str) -> Iterator[bool]:
        """Try for an exclusive lock, which dies with its process. Yields whether it was had."""
        path = self.locate(name)
        with reporting("lock", self.place(name)):
            descriptor = _take_lock(path)
        try:
            yield descriptor is not None
        finally:
            if descriptor is not None:
                with suppress(OSError):
                    os.unlink(path)
                os.close(descriptor)


def joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int, list[tuple[int, int]]]]:
    """Runs of rising ranges that lie so close that one read of them all is cheaper."""
    runs: list[tuple[int, int, list[tuple[int, int]]]] = []
    for offset, size in ranges:
        near = runs and 0 <= offset - runs[-1][1] <= _MOST_GAP and offset + size - runs[-1][0] <= _MOST_JOINED
        start, _, inside = runs.pop() if near else (offset, offset, [])
        inside.append((offset, size))
        runs.append((start, offset + size, inside))
    return runs


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _take_lock(path: str) -> int | None:
    deadline = time.monotonic() + _LOCK_PATIENCE
    while time.monotonic() < deadline:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        except (BlockingIOError, FileNotFoundError):
            time.sleep(0.02)
        except OSError:
            os.close(descriptor)
            raise
        os.close(descriptor)
    return None


class NewFile:
    """A file being written. It gets its name only when it is whole."""

    def __init__(self, folder: Folder) -> None:
        self.name = f".shardio-{secrets.token_hex(8)}.tmp"
        self._folder, self._path = folder, folder.locate(self.name)
        with reporting("write", folder.label):
            open(self._path, "xb").close()

    def write(self, data: bytes) -> None:
        # Opened for each write, so a writer that fails leaves no descriptor to clean up. Never created here:
        # a file that was deleted meanwhile must not come back without its beginning.
        with reporting("write", self._folder.label), open(self._path, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(data)

    def publish(self, name: str) -> None:
        with reporting("write", self._folder.place(name)):
            if self._folder.durable:
                with open(self._path, "r+b") as file:
                    os.fsync(file.fileno())
            os.replace(self._path, self._folder.locate(name))

"""A folder on a local or mounted disk. Every OSError leaves here as a StorageError."""

import copy
import errno
import fcntl
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from shardio.errors import InputError
from shardio.storage.interface import FileInfo, NewFile
from shardio.storage.interface import Folder as Folder
from shardio.storage.interface import PathLike as PathLike
from shardio.storage.interface import reporting as reporting
from shardio.storage.urls import path_text

TEMPORARY = r"\.shardio-[0-9a-f]{16}\.tmp"
_MOST_GAP, _MOST_JOINED = 16 << 10, 4 << 20
_LOCK_PATIENCE = 1.0  # seconds; the workers of a killed writer hold its lock for a moment longer


class LocalFolder(Folder):
    """Named, immutable files. Holds no descriptor, so it survives forks and pickles."""

    supports_locking = supports_listing = visible_to_other_processes = True
    high_latency = False
    concurrency = 1

    def __init__(self, path: PathLike) -> None:
        self.label = path_text(path)
        self.path = os.path.realpath(os.path.expanduser(self.label))  # a later chdir must not move the dataset
        self.durable = True

    def full_path(self, name: str = "") -> str:
        return self.locate(name)

    def child(self, name: str) -> "LocalFolder":
        child = copy.copy(self)  # A link is not resolved: deleting scratch files must never reach outside.
        child.label, child.path = self.place(name), self.locate(name)
        return child

    def entries(self, name: str = "", deep: bool = False) -> list[tuple[str, FileInfo]]:
        subfolder = self.child(name)
        found = []
        for inner in subfolder.names():
            info = subfolder.info(inner)
            if deep and info.is_folder:
                found += [(f"{inner}/{below}", info) for below, info in subfolder.entries(inner, deep)]
            else:
                found.append((inner, info))
        return found

    def info(self, name: str = "") -> FileInfo:
        with reporting("read", self.place(name)):
            return _file_info(os.stat(self.locate(name)))

    @contextmanager
    def open(self, name: str, info: FileInfo, checked: bool = True) -> Iterator[BinaryIO]:
        with reporting("read", self.place(name)), open(self.locate(name), "rb") as stream:
            yield stream
            # Machines that share a folder may number its files differently, so the inode is not compared.
            if checked and info.version and _file_info(os.fstat(stream.fileno())).version[1:] != info.version[1:]:
                raise InputError(f"{self.place(name)} changed while it was being read")

    def require_writable(self) -> None:
        """Only an attempt tells whether a disk can be written to."""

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

    def create(self) -> NewFile:
        return _LocalNewFile(self)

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


def _file_info(status: os.stat_result) -> FileInfo:
    if not stat.S_ISREG(status.st_mode):
        return FileInfo(None, is_folder=stat.S_ISDIR(status.st_mode))
    return FileInfo(status.st_size, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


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


class _LocalNewFile(NewFile):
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

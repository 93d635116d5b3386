"""A folder on a local or mounted disk."""

import copy
import errno
import fcntl
import os
import secrets
import shutil
import stat
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from shardio import kernels
from shardio.errors import InputError, ShardWarning
from shardio.storage.interface import FileInfo, Folder, HeldLock, NewFile, PathLike, UnsupportedError, reporting
from shardio.storage.lease import lease
from shardio.storage.ranges import Range, read_joined
from shardio.storage.urls import path_text

TEMPORARY = r"\.shardio-[0-9a-f]{16}\.tmp"  # The name of a file that is still being written.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)  # From Lustre and some NFS mounts.
_LOCK_TIMEOUT = 1.0  # Seconds. The workers of a killed writer hold its lock for a moment longer.


class LocalFolder(Folder):
    """A folder on a disk. A file appears whole because it is written under a temporary name and then renamed."""

    def __init__(self, path: PathLike) -> None:
        self.label = path_text(path)
        self.path = os.path.realpath(os.path.expanduser(self.label))  # A later chdir must not move the dataset.

    def child(self, name: str) -> "LocalFolder":
        child = copy.copy(self)  # A link is not resolved: deleting scratch files must never reach outside.
        child.label, child.path = self.place(name), self.locate(name)
        return child

    def exists(self, name: str = "") -> bool:
        return os.path.lexists(self.locate(name))

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        with reporting("list the folder", self.label):
            return sorted(os.listdir(self.path))

    def info(self, name: str = "") -> FileInfo:
        with reporting("read", self.place(name)):
            return _file_info(os.stat(self.locate(name)))

    def size(self, name: str) -> int:
        with reporting("read", self.place(name)):
            return os.stat(self.locate(name)).st_size

    def read(self, name: str, most: int = -1) -> bytes:
        with reporting("read", self.place(name)), open(self.locate(name), "rb") as file:
            # Reading allocates all that is asked for, so a generous limit is cut down to the file's size.
            return file.read(min(most, os.fstat(file.fileno()).st_size))

    def read_ranges(self, name: str, ranges: Iterable[Range]) -> list[bytes]:
        with reporting("read", self.place(name)), open(self.locate(name), "rb", buffering=0) as file:
            end = os.fstat(file.fileno()).st_size

            def read_all(joined: list[Range]) -> list[bytes]:
                within_file = [(min(offset, end), max(0, min(size, end - offset))) for offset, size in joined]
                return kernels.read_ranges(file.fileno(), within_file)

            return read_joined(ranges, read_all)

    @contextmanager
    def open(self, name: str, info: FileInfo, verify_unchanged: bool = True) -> Iterator[BinaryIO]:
        with reporting("read", self.place(name)), open(self.locate(name), "rb") as stream:
            yield stream
            # Machines that share a folder may number its files differently, so the inode is not compared.
            if (
                verify_unchanged
                and info.version
                and _file_info(os.fstat(stream.fileno())).version[1:] != info.version[1:]
            ):
                raise InputError(f"{self.place(name)} changed while it was being read")

    def make(self) -> None:
        with reporting("create the folder", self.label):
            os.makedirs(self.path, exist_ok=True)
            if self.durable:
                with suppress(PermissionError):  # One may be allowed to write in a folder and not to read its parent.
                    _sync_folder(os.path.dirname(self.path))

    def create(self) -> NewFile:
        return _TemporaryFile(self)

    def write(self, name: str, data: bytes) -> None:
        file = self.create()
        file.write(data)
        file.publish(name)

    def sync(self) -> None:
        if self.durable:
            with reporting("sync", self.label):
                _sync_folder(self.path)

    def remove(self, name: str) -> None:
        with reporting("delete", self.place(name)), suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def remove_all(self) -> None:
        with reporting("delete", self.label), suppress(FileNotFoundError):
            if os.path.islink(self.path):
                os.unlink(self.path)
            else:
                shutil.rmtree(self.path)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    @contextmanager
    def lock(self, name: str) -> Iterator[HeldLock | None]:
        with ExitStack() as stack:
            try:
                held = stack.enter_context(self._file_lock(name))
            except UnsupportedError:
                warnings.warn(
                    f"{self.label} is on a file system without locks, so a file that the writer keeps renewing stands "
                    "in for one. A writer that is suspended may lose the folder to another, and then fails",
                    ShardWarning,
                    stacklevel=1,
                )
                unsynced = self.scratch("")  # This is the same folder, but a renewal need not wait for the disk.
                held = stack.enter_context(lease(unsynced, name))
            yield held

    def write_new(self, name: str, data: bytes) -> bool:
        with reporting("write", self.place(name)), suppress(FileExistsError), open(self.locate(name), "xb") as file:
            file.write(data)
            return True
        return False

    @contextmanager
    def _file_lock(self, name: str) -> Iterator[HeldLock | None]:
        path = self.locate(name)
        with reporting("lock", self.place(name)):
            descriptor = _take_lock(path)
        try:
            yield None if descriptor is None else HeldLock()
        finally:
            if descriptor is not None:
                with suppress(OSError):
                    os.unlink(path)
                os.close(descriptor)


class _TemporaryFile:
    """A file that grows under a temporary name in its folder."""

    def __init__(self, folder: LocalFolder) -> None:
        self._folder = folder
        self._path = folder.locate(f".shardio-{secrets.token_hex(8)}.tmp")
        with reporting("write", folder.label):
            open(self._path, "xb").close()

    def write(self, data: bytes) -> None:
        # The file is opened for each write, so that a writer that fails leaves no descriptor behind. It is never
        # created here: a file that was deleted meanwhile must not come back without its beginning.
        with reporting("write", self._folder.label), open(self._path, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(data)

    def publish(self, name: str) -> None:
        with reporting("write", self._folder.place(name)):
            if self._folder.durable:
                with open(self._path, "r+b") as file:
                    os.fsync(file.fileno())
            os.replace(self._path, self._folder.locate(name))

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)


def _file_info(status: os.stat_result) -> FileInfo:
    if not stat.S_ISREG(status.st_mode):
        return FileInfo(None, is_folder=stat.S_ISDIR(status.st_mode))
    return FileInfo(status.st_size, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _take_lock(path: str) -> int | None:
    """Return a descriptor that holds the lock, or None if another process keeps it.

    If the file system has no locks, here or for the machine that wrote the file, this raises an UnsupportedError and
    leaves no new file behind.
    The format has a writer delete its lock file, which the filelock package does not allow for.
    """
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while time.monotonic() < deadline:
        try:
            descriptor, is_new = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
        except FileExistsError:
            try:
                descriptor, is_new = os.open(path, os.O_RDWR), False
            except FileNotFoundError:  # Its holder has just deleted it.
                continue
        try:
            if os.fstat(descriptor).st_size:
                raise OSError(errno.ENOLCK, "the file is a lease, whose holder would not see a lock")
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A lock on a file that its last holder has deleted would keep nobody out.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        except (BlockingIOError, FileNotFoundError):
            time.sleep(0.02)
        except OSError as error:
            os.close(descriptor)
            if error.errno not in NO_LOCKS:
                raise
            if is_new:
                os.unlink(path)
            raise UnsupportedError(f"{path} cannot be locked") from error
        os.close(descriptor)
    return None

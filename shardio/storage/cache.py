"""The disk cache: one small file for each downloaded range, in a folder named after its data file's content.

Readers check what they get, so nothing here is synced, and any file may vanish at any time. No fault of the disk
leaves this module: without a cache, reading only gets slower.
"""

import errno
import fcntl
import functools
import hashlib
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from shardio.storage.threads import pause

_FOLDER, _ENTRY = re.compile(r"[0-9a-f]{32}"), re.compile(r"\d+-\d+(\.[0-9a-f]{8})?")
_BLOCK = 4096  # what the smallest file takes on a disk
_FULL, _KEPT = 0.95, 0.8  # of the limit, before and after an eviction; each looks at every file, so they must be rare
_ADVANCE = 1 / 4096  # of the limit: a process counts this much before it writes it, so that it seldom has to count
_REST = 60  # seconds without writing, after the disk refused
_POLL = 0.02
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL

Range = tuple[int, int]  # offset and size


@functools.cache
def cache_at(folder: str, limit: int, pid: int) -> "Cache":
    """One for each process: its locks are the process's own."""
    return Cache(folder, limit)


class Cache:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._uncounted: list[int] = []
        self._counting = threading.Lock()
        self._rest_until, self._mark = 0.0, secrets.token_hex(4)
        self._claims: int | None = None
        with self._forgiving():
            self._claims = self._open("claims")  # never closed: that would drop every thread's locks

    def has(self, content: str, ranges: Sequence[Range]) -> list[bool]:
        folder = self._locate(content)
        return [os.access(f"{folder}/{offset}-{size}", os.F_OK) for offset, size in ranges]

    def get(self, content: str, ranges: Sequence[Range]) -> list[bytes | None]:
        folder = self._locate(content)
        found = [_read(f"{folder}/{offset}-{size}", size) for offset, size in ranges]
        if any(found):
            with suppress(OSError):
                os.utime(folder)  # the folders that were used longest ago are evicted first
        return found

    def put(self, content: str, pieces: Mapping[int, bytes]) -> None:
        if time.monotonic() < self._rest_until or sum(self._uncounted) > self._limit * (1 - _KEPT):
            pieces = {}
        with self._forgiving():
            for offset, data in pieces.items():
                path = f"{self._locate(content)}/{offset}-{len(data)}"
                _write(path, f"{path}.{self._mark}", data)
                self._uncounted.append(_on_disk(len(data)))
        # One thread counts for all, so that the others do not queue for the lock.
        if sum(self._uncounted) > 0 and self._counting.acquire(blocking=False):
            counted = False
            with self._forgiving():
                counted = self._count()
            self._counting.release()
            if counted:
                self.put(content, {})  # what came in meanwhile

    def claim(self, content: str, start: int, stop: int, patience: float) -> AbstractContextManager[object]:
        """Wait while another process downloads some of these bytes. A claim dies with its process."""
        if self._claims is None or time.monotonic() < self._rest_until:
            return nullcontext()
        return _locked(self._claims, int(_name(content)[:15], 16) + start, stop - start, patience)

    def _locate(self, content: str) -> str:
        return f"{self._folder}/{_name(content)}"

    def _open(self, name: str) -> int:
        os.makedirs(self._folder, exist_ok=True)
        return os.open(f"{self._folder}/{name}", os.O_RDWR | os.O_CREAT, 0o666)

    def _count(self) -> bool:
        """Add to the total that all processes share, and evict if that nears the limit."""
        descriptor = self._open("total")
        try:
            with _locked(descriptor, 0, 1, patience=0.5) as had:
                if had:
                    advance = int(self._limit * _ADVANCE)
                    added = advance + sum(self._uncounted.pop() for _ in range(len(self._uncounted)))
                    self._uncounted.append(-advance)
                    text = os.pread(descriptor, 20, 0)
                    if not text.isdigit() or (total := int(text) + added) > self._limit * _FULL:
                        total = self._evict() + advance
                    os.pwrite(descriptor, b"%020d" % total, 0)
                return had
        finally:
            os.close(descriptor)

    def _evict(self) -> int:
        """Returns the true total, which also mends one that a killed process or a user's rm has left wrong."""
        folders = [path for _, _, path in _listing(self._folder, _FOLDER)]
        total = sum(size for folder in folders for _, size, _ in _listing(folder, _ENTRY))
        for folder in folders if total > self._limit * _KEPT else []:
            for _, size, path in _listing(folder, _ENTRY):
                if total <= self._limit * _KEPT:
                    return total
                with suppress(FileNotFoundError):
                    os.unlink(path)
                total -= size
            with suppress(OSError):
                os.rmdir(folder)
        return total

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            first, self._rest_until = not self._rest_until, time.monotonic() + _REST
            if first:  # not a warning, which a filter could turn into an error
                logging.getLogger("shardio").warning("%s: cannot cache downloads: %s", self._folder, error.strerror)


@functools.lru_cache(1024)
def _name(content: str) -> str:
    """Hashed again, because it comes from a manifest and must not lead out of the cache."""
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _read(path: str, size: int) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def _write(path: str, temporary: str, data: bytes) -> None:
    """In as few system calls as may be: each one hands the GIL to another thread."""
    try:
        try:
            descriptor = os.open(temporary, _NEW, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(temporary, _NEW, 0o666)
        try:
            if os.write(descriptor, data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        if not isinstance(error, FileNotFoundError | FileExistsError):  # an eviction, or another thread, came between
            raise


def _listing(folder: str, ours: re.Pattern[str]) -> list[tuple[float, int, str]]:
    """(time, size, path) of what the cache made in a folder, oldest first."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if ours.fullmatch(entry.name) and not entry.is_symlink():
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    found.append((stat.st_mtime, _on_disk(stat.st_size), entry.path))
    return sorted(found)


@contextmanager
def _locked(descriptor: int, start: int, size: int, patience: float) -> Iterator[bool]:
    """Yields whether the lock was had in time. Unlike flock's locks, these are not passed on by a fork."""

    def change(operation: int) -> bool:
        try:
            fcntl.lockf(descriptor, operation, size, start)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)  # on a file system without locks, go ahead
        return True

    deadline = time.monotonic() + patience
    while not (had := change(fcntl.LOCK_EX | fcntl.LOCK_NB)) and time.monotonic() < deadline:
        pause(_POLL)
    try:
        yield had
    finally:
        change(fcntl.LOCK_UN)

"""The disk cache for downloads, which all processes of a machine share.

    HASH/OFFSET-SIZE   one downloaded range, in a folder that is named after the content of its data file
    total              the bytes that the cache holds, as a decimal number
    claims             an empty file, in which a process locks the byte ranges that it is downloading

Entries are checked whenever they are read, so nothing is synced, and any file may vanish at any time. No error of the
disk leaves this module: without a cache, reading only gets slower.
"""

import asyncio
import errno
import fcntl
import functools
import hashlib
import logging
import math
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

from shardio.storage.ranges import CheckedRange, StoredFile

_FOLDER_NAME = re.compile(r"[0-9a-f]{32}")
_ENTRY_NAME = re.compile(r"\d+-\d+(\.[0-9a-f]{8})?")  # With the suffix, it is still being written.
_DISK_BLOCK = 4096
_EVICT_ABOVE, _EVICT_DOWN_TO = 0.95, 0.8  # Shares of the limit. An eviction looks at every file, so it must be rare.
_COUNT_AHEAD = 1 / 4096  # The share of the limit that a process adds to the total in advance, to update it seldom.
_PAUSE_AFTER_ERROR = 60  # Seconds.
_LOCK_POLL = 0.02  # Seconds.


@functools.cache
def open_cache(folder: str, limit: int, pid: int) -> "DiskCache":
    """One cache object for each process, since file locks belong to a process."""
    return DiskCache(folder, limit)


class DiskCache:
    """Ranges of data files, up to about `limit` bytes. `put` and `claim` run on the event loop."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._uncounted = 0  # Bytes that were written and are not in the total. Negative if counted in advance.
        self._is_counting = False
        self._paused_until = 0.0
        self._claims: int | None = None
        with self._pausing_on_error():
            self._claims = self._open("claims")  # It is never closed, which would release all the process's claims.

    def has(self, file: StoredFile, wanted: CheckedRange) -> bool:
        return os.access(self._entry_path(file, wanted), os.F_OK)

    def get(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> dict[CheckedRange, bytes]:
        """Those of the ranges that are in the cache and match their checksums."""
        found = {}
        for wanted in ranges:
            data = _read_entry(self._entry_path(file, wanted), wanted.size)
            if wanted.matches(data):
                found[wanted] = data
        if found:
            with suppress(OSError):
                os.utime(f"{self._folder}/{_folder_name(file.sha256)}")  # Eviction goes by this time.
        return found

    async def put(self, file: StoredFile, entries: Mapping[CheckedRange, bytes]) -> None:
        """Store downloaded ranges, and evict others if the cache is nearly full."""
        with self._pausing_on_error():
            if not self._is_paused() and self._uncounted <= self._limit * (1 - _EVICT_DOWN_TO):
                await asyncio.to_thread(self._write_entries, file, entries)
                self._uncounted += sum(_size_on_disk(wanted.size) for wanted in entries)
            # One task updates the total on behalf of all, so that the others do not wait for an eviction.
            if not self._is_counting:
                self._is_counting = True
                try:
                    while self._uncounted > 0 and await self._update_total():
                        pass
                finally:
                    self._is_counting = False

    @asynccontextmanager
    async def claim(self, file: StoredFile, start: int, stop: int, timeout: float) -> AsyncIterator[None]:
        """Wait while another process downloads any of these bytes, and then make others wait."""
        if self._claims is None or self._is_paused():
            yield
            return
        region = int(_folder_name(file.sha256)[:15], 16)  # Each data file has its own region of the claims file.
        async with _lock_bytes(self._claims, region + start, stop - start, timeout):
            yield

    def _entry_path(self, file: StoredFile, wanted: CheckedRange) -> str:
        return f"{self._folder}/{_folder_name(file.sha256)}/{wanted.offset}-{wanted.size}"

    def _open(self, name: str) -> int:
        os.makedirs(self._folder, exist_ok=True)
        return os.open(f"{self._folder}/{name}", os.O_RDWR | os.O_CREAT, 0o666)

    def _write_entries(self, file: StoredFile, entries: Mapping[CheckedRange, bytes]) -> None:
        for wanted, data in entries.items():
            with suppress(FileNotFoundError):  # An eviction has deleted the folder just now.
                _write_entry(self._entry_path(file, wanted), data)

    async def _update_total(self) -> bool:
        """Add the uncounted bytes to the shared total. Returns False if another process keeps it locked."""
        descriptor = self._open("total")
        try:
            async with _lock_bytes(descriptor, 0, 1, timeout=0.5) as is_locked:
                if not is_locked:
                    return False
                advance = int(self._limit * _COUNT_AHEAD)
                added = self._uncounted + advance
                stored = os.pread(descriptor, 20, 0)
                if stored.isdigit() and int(stored) + added <= self._limit * _EVICT_ABOVE:
                    total = int(stored) + added
                else:
                    total = await asyncio.to_thread(self._evict) + advance
                os.pwrite(descriptor, b"%020d" % total, 0)
                self._uncounted -= added
                return True
        finally:
            os.close(descriptor)

    def _evict(self) -> int:
        """Delete the least recently used entries, and return the true total, whatever the stored one said."""
        folders = [folder.path for folder in _list_oldest_first(self._folder, _FOLDER_NAME)]
        total = sum(entry.size for folder in folders for entry in _list_oldest_first(folder, _ENTRY_NAME))
        for folder in folders:
            for entry in _list_oldest_first(folder, _ENTRY_NAME):
                if total <= self._limit * _EVICT_DOWN_TO:
                    return total
                with suppress(FileNotFoundError):
                    os.unlink(entry.path)
                total -= entry.size
            with suppress(OSError):
                os.rmdir(folder)
        return total

    def _is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    @contextmanager
    def _pausing_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._paused_until:  # It is logged, since a filter could turn a warning into an error.
                logging.getLogger("shardio").warning("%s: cannot cache downloads: %s", self._folder, error.strerror)
            self._paused_until = time.monotonic() + _PAUSE_AFTER_ERROR


@functools.lru_cache(1024)
def _folder_name(sha256: str) -> str:
    """The digest is hashed again, because it comes from a manifest and must not lead out of the cache."""
    return hashlib.sha256(sha256.encode()).hexdigest()[:32]


def _size_on_disk(size: int) -> int:
    return math.ceil(size / _DISK_BLOCK) * _DISK_BLOCK


def _read_entry(path: str, size: int) -> bytes:
    """An entry's bytes, or none. The built-in `open` would make more system calls, each of which gives up the GIL."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _write_entry(path: str, data: bytes) -> None:
    temporary = f"{path}.{secrets.token_hex(4)}"
    if not os.path.isdir(os.path.dirname(path)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with open(temporary, "xb", buffering=0) as file:
            if file.write(data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary)
        raise


class _CacheEntry(NamedTuple):
    last_used: float
    size: int
    path: str


def _list_oldest_first(folder: str, own_name: re.Pattern[str]) -> list[_CacheEntry]:
    """What the cache itself has made in a folder."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if own_name.fullmatch(entry.name) and not entry.is_symlink():
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    found.append(_CacheEntry(status.st_mtime, _size_on_disk(status.st_size), entry.path))
    return sorted(found)


@asynccontextmanager
async def _lock_bytes(descriptor: int, start: int, size: int, timeout: float) -> AsyncIterator[bool]:
    """Lock a byte range, and yield whether that succeeded in time. The lock dies with its process."""

    def try_to(operation: int) -> bool:
        try:
            fcntl.lockf(descriptor, operation, size, start)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)  # On a file system without locks, go ahead.
        return True

    deadline = time.monotonic() + timeout
    while not (is_locked := try_to(fcntl.LOCK_EX | fcntl.LOCK_NB)) and time.monotonic() < deadline:
        await asyncio.sleep(_LOCK_POLL)
    try:
        yield is_locked
    finally:
        try_to(fcntl.LOCK_UN)

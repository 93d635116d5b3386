"""The disk cache for downloads, which all processes of a machine share.

    HASH/OFFSET-SIZE   one downloaded range, in a folder that is named after the content of its data file
    written            one byte for each disk block that was written since the cache was last measured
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

from shardio.storage.local import NO_LOCKS
from shardio.storage.ranges import CheckedRange

_FOLDER_NAME = re.compile(r"[0-9a-f]{32}")
_ENTRY_NAME = re.compile(r"\d+-\d+(\.[0-9a-f]{8})?")  # With the suffix, it is still being written.
_DISK_BLOCK = 4096
_MEASURE_EVERY, _EVICT_DOWN_TO = 0.1, 0.8  # Shares of the limit. Measuring looks at every file, so it must be rare.
_PAUSE_AFTER_ERROR, _CLAIM_POLL = 60, 0.02  # Seconds.


@functools.cache
def open_cache(folder: str, limit: int, pid: int) -> "DiskCache":
    """One cache object for each process, since file locks belong to a process."""
    return DiskCache(folder, limit)


class DiskCache:
    """Ranges of data files, which are given by their SHA-256, up to about `limit` bytes."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._limit_blocks = limit / _DISK_BLOCK
        self._paused_until = 0.0
        self._claims = -1
        self._has_logged_no_locks = False
        with self._pausing_on_error():
            os.makedirs(folder, exist_ok=True)
            # It is never closed, since that would release all of this process's claims.
            self._claims = os.open(f"{folder}/claims", os.O_RDWR | os.O_CREAT, 0o666)

    def has(self, sha256: str, wanted: CheckedRange) -> bool:
        return os.access(self._entry_path(sha256, wanted), os.F_OK)

    def get(self, sha256: str, ranges: Sequence[CheckedRange]) -> dict[CheckedRange, bytes]:
        """Those of the ranges that are in the cache and match their checksums."""
        entries = {wanted: _read_entry(self._entry_path(sha256, wanted), wanted.size) for wanted in ranges}
        found = {wanted: data for wanted, data in entries.items() if wanted.matches(data)}
        if found:
            with suppress(OSError):
                os.utime(f"{self._folder}/{_folder_name(sha256)}")  # Eviction goes by this time.
        return found

    def put(self, sha256: str, entries: Mapping[CheckedRange, bytes]) -> bool:
        """Store downloaded ranges. Return whether so much has been written that the caller must call `evict`."""
        if time.monotonic() < self._paused_until:
            return False
        with self._pausing_on_error(), suppress(FileNotFoundError):  # The folder may be deleted just now.
            os.makedirs(f"{self._folder}/{_folder_name(sha256)}", exist_ok=True)
            # Appending is atomic, so processes can add to this count without a lock.
            with open(f"{self._folder}/written", "ab", buffering=0) as written:
                for wanted, data in entries.items():
                    _write_entry(self._entry_path(sha256, wanted), data)
                written.write(bytes(sum(_blocks(wanted.size) for wanted in entries)))
                if written.tell() > self._limit_blocks * _MEASURE_EVERY:
                    written.truncate(0)
                    return True
        return False

    def evict(self) -> None:
        """Delete the least recently used entries, if the cache could overflow before it is measured again."""
        with self._pausing_on_error():
            self._evict()

    @asynccontextmanager
    async def claim(self, sha256: str, start: int, stop: int, timeout: float) -> AsyncIterator[None]:
        """Wait while another live process downloads any of these bytes, and then make the others wait."""
        offset = int(_folder_name(sha256)[:15], 16) + start  # Each data file has its own region of the claims file.

        def try_to(operation: int) -> bool:
            try:
                fcntl.lockf(self._claims, operation, stop - start, offset)
            except (OSError, ValueError) as error:  # Without a claims file, or without locks, go ahead.
                code = getattr(error, "errno", None)
                if code in NO_LOCKS and not self._has_logged_no_locks:
                    self._has_logged_no_locks = True
                    logging.getLogger("shardio").warning(
                        "%s has no file locks, so processes may download the same bytes: set SHARDIO_CACHE to a "
                        "folder on a local disk",
                        self._folder,
                    )
                return code not in (errno.EAGAIN, errno.EACCES)
            return True

        deadline = time.monotonic() + timeout
        while not try_to(fcntl.LOCK_EX | fcntl.LOCK_NB) and time.monotonic() < deadline:
            await asyncio.sleep(_CLAIM_POLL)
        try:
            yield
        finally:
            try_to(fcntl.LOCK_UN)

    def _entry_path(self, sha256: str, wanted: CheckedRange) -> str:
        return f"{self._folder}/{_folder_name(sha256)}/{wanted.offset}-{wanted.size}"

    def _evict(self) -> None:
        folders = _sizes_oldest_first(self._folder, _FOLDER_NAME)
        total = sum(sum(_sizes_oldest_first(folder, _ENTRY_NAME).values()) for folder in folders)
        if total <= self._limit_blocks * (1 - _MEASURE_EVERY):
            return
        for folder in folders:
            for path, blocks in _sizes_oldest_first(folder, _ENTRY_NAME).items():
                if total <= self._limit_blocks * _EVICT_DOWN_TO:
                    return
                with suppress(FileNotFoundError):
                    os.unlink(path)
                total -= blocks
            with suppress(OSError):
                os.rmdir(folder)

    @contextmanager
    def _pausing_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_first = not self._paused_until
            self._paused_until = time.monotonic() + _PAUSE_AFTER_ERROR
            if is_first:  # It is logged, since a filter could turn a warning into an error.
                logging.getLogger("shardio").warning("%s: cannot cache downloads: %s", self._folder, error.strerror)


@functools.lru_cache(1024)
def _folder_name(sha256: str) -> str:
    """The digest is hashed again, because it comes from a manifest and must not lead out of the cache."""
    return hashlib.sha256(sha256.encode()).hexdigest()[:32]


def _blocks(size: int) -> int:
    return math.ceil(size / _DISK_BLOCK)


def _read_entry(path: str, size: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size)
    except OSError:
        return b""


def _write_entry(path: str, data: bytes) -> None:
    temporary = f"{path}.{secrets.token_hex(4)}"
    try:
        with open(temporary, "xb") as file:
            file.write(data)
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        if not isinstance(error, FileNotFoundError):  # An eviction may have come between.
            raise


def _sizes_oldest_first(folder: str, own_name: re.Pattern[str]) -> dict[str, int]:
    """The size in disk blocks, by path, of what the cache itself has made in a folder."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if own_name.fullmatch(entry.name) and not entry.is_symlink():
                with suppress(FileNotFoundError):
                    found.append((entry.stat().st_mtime, entry.path, _blocks(entry.stat().st_size)))
    return {path: blocks for _, path, blocks in sorted(found)}

"""Byte ranges of a dataset's files: joining them, checking them, and holding those that are being downloaded."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from shardio.parallel import wait_for_io

_MAX_GAP, _MAX_JOINED = 16 << 10, 4 << 20
Range = tuple[int, int]  # An offset and a size.


def read_joined(ranges: Iterable[Range], read_all: Callable[[list[Range]], Iterable[bytes]]) -> list[bytes]:
    """Read ranges through `read_all`, after joining those that lie so close together that one read is cheaper."""
    runs: list[list[Range]] = []
    start = stop = 0
    for offset, size in ranges:
        if not (runs and 0 <= offset - stop <= _MAX_GAP and offset + size - start <= _MAX_JOINED):
            start = offset
            runs.append([])
        runs[-1].append((offset, size))
        stop = offset + size
    joined = [(run[0][0], sum(run[-1]) - run[0][0]) for run in runs]
    found = []
    for run, (start, _), data in zip(runs, joined, read_all(joined), strict=True):
        found += [data[offset - start : offset - start + size] for offset, size in run]
    return found


class CheckedRange(NamedTuple):
    """A range of a file, with the CRC-32 (an int) or the SHA-256 (in hex) of its bytes."""

    offset: int
    size: int
    checksum: int | str

    @property
    def stop(self) -> int:
        return self.offset + self.size

    def matches(self, data: bytes) -> bool:
        found = zlib.crc32(data) if isinstance(self.checksum, int) else hashlib.sha256(data).hexdigest()
        return len(data) == self.size and found == self.checksum


class Prefetch:
    """One request for neighbouring ranges. It holds their bytes, and is cancelled when nobody holds it."""

    def __init__(self, future: Future[dict[CheckedRange, bytes]], ranges: Sequence[CheckedRange]) -> None:
        self._future = future
        self._pid = os.getpid()
        self.size = sum(wanted.size for wanted in ranges)
        self.unread = set(ranges)

    def __del__(self) -> None:
        if self._pid == os.getpid():
            self._future.cancel()

    def read(self, wanted: CheckedRange) -> bytes:
        self.unread.discard(wanted)
        return wait_for_io(self._future)[wanted]

"""Byte ranges of a dataset's files, and the interface through which they are read and fetched ahead."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_MAX_GAP, _MAX_JOINED = 16 << 10, 4 << 20


class StoredFile(Protocol):
    """A file that never changes, as a manifest lists it."""

    @property
    def name(self) -> str: ...
    @property
    def bytes(self) -> int: ...
    @property
    def sha256(self) -> str: ...


class CheckedRange(NamedTuple):
    """A range of a file, with the CRC-32 (an int) or the SHA-256 (in hex) of its bytes."""

    offset: int
    size: int
    checksum: int | str

    @property
    def stop(self) -> int:
        return self.offset + self.size

    def matches(self, data: bytes) -> bool:
        if len(data) != self.size:
            return False
        found = zlib.crc32(data) if isinstance(self.checksum, int) else hashlib.sha256(data).hexdigest()
        return found == self.checksum


class Prefetch:
    """Ranges that are being fetched. Holding this keeps their bytes in memory, and dropping it cancels the fetch.

    Attributes:
        size: The bytes of all its ranges.
        unread: The ranges that nobody has read yet.
    """

    size: int
    unread: set[CheckedRange]


class RangeReader(ABC):
    """Reads ranges of the files of one dataset. A copy or a pickle of it holds none of their bytes."""

    @abstractmethod
    def read(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> list[bytes]:
        """Read the ranges. Their checksums decide what is cached or fetched again; the caller must still check them."""

    def prefetch(self, file: StoredFile, ranges: Sequence[CheckedRange]) -> set[Prefetch]:
        """Begin to fetch those of the ranges that are not at hand. Hold the result until they have been read."""
        return set()

    def expect_many_reads(self, file: StoredFile) -> None:  # noqa: B027
        """Announce so many small reads of this file that it is better fetched whole, if it has to be fetched."""


@dataclass(slots=True)
class JoinedRanges:
    """(offset, size) pairs that are read together, as the bytes from `start` to `stop`."""

    start: int
    stop: int
    ranges: list[tuple[int, int]]

    def split(self, data: bytes) -> list[bytes]:
        """Cut the bytes that were read into those of each range."""
        start = self.start
        return [data[offset - start : offset - start + size] for offset, size in self.ranges]


def join_ranges(ranges: Iterable[tuple[int, int]]) -> list[JoinedRanges]:
    """Join consecutive (offset, size) pairs that lie so close together that one read of them all is cheaper."""
    runs: list[JoinedRanges] = []
    for offset, size in ranges:
        stop = offset + size
        if runs and 0 <= offset - runs[-1].stop <= _MAX_GAP and stop - runs[-1].start <= _MAX_JOINED:
            runs[-1].stop = stop
            runs[-1].ranges.append((offset, size))
        else:
            runs.append(JoinedRanges(offset, stop, [(offset, size)]))
    return runs

"""JSON Lines, from files and from streams."""

import codecs
import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
import orjson

from shardio.errors import InputError
from shardio.sources.base import PART_BYTES, Bad, Part, Place, Records, runs
from shardio.storage.local import reporting

# Digits become 0, points and letters stay apart from them, and all else becomes a space.
_SKETCH = bytes(
    48 if char.isdigit() else 46 if char.isalpha() or char == b"." else 32 for char in map(int.to_bytes, range(256))
)


@dataclass(frozen=True)
class FileRange:
    """Whole lines of a file, which the worker reads for itself."""

    path: str
    start: int
    size: int
    version: tuple[int, ...]

    @property
    def continues(self) -> bool:
        return self.start > 0

    def key(self) -> str:
        return repr(self)

    def read(self) -> Iterator[Records]:
        with reporting("read", self.path), open(self.path, "rb") as file:
            file.seek(self.start)
            data = file.read(self.size)
            if _version(os.fstat(file.fileno())) != self.version:
                raise InputError(f"{self.path} changed while it was being read")
        return parse(data, self.path)


@dataclass(frozen=True)
class StreamPiece:
    """Whole lines of a stream, which can be read only once."""

    name: str
    data: bytes
    continues: bool

    @property
    def size(self) -> int:
        return len(self.data)

    def key(self) -> str:
        return self.name + hashlib.sha256(self.data).hexdigest()

    def read(self) -> Iterator[Records]:
        return parse(self.data, self.name)


def total_size(paths: Sequence[str]) -> int | None:
    """The input's bytes, if they can be known. Also finds a missing file before any work is done."""
    sizes = []
    for path in paths:
        with reporting("read", path):
            status = None if path == "-" else os.stat(path)
        sizes.append(status.st_size if status and stat.S_ISREG(status.st_mode) else -1)
    return None if -1 in sizes else sum(sizes)


def parts(paths: Sequence[str]) -> Iterator[Part]:
    """Files and streams are cut at the same places, so both give the same dataset."""
    for path in paths:
        if path == "-":
            yield from _pieces(sys.stdin.buffer, "<stdin>")
            continue
        with reporting("read", path), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            yield from _ranges(file, path, status) if stat.S_ISREG(status.st_mode) else _pieces(file, path)


def _ranges(file: BinaryIO, path: str, status: os.stat_result) -> Iterator[Part]:
    start = 0
    while start < status.st_size:
        file.seek(start + PART_BYTES)
        file.readline()
        stop = min(file.tell(), status.st_size)
        yield FileRange(path, start, stop - start, _version(status))
        start = stop


def _pieces(stream: BinaryIO, name: str) -> Iterator[Part]:
    continues = False
    while data := stream.read(PART_BYTES):
        yield StreamPiece(name, data + stream.readline(), continues)
        continues = True


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def parse(data: bytes, source: str) -> Iterator[Records]:
    lines = BytesIO(data).readlines()  # splits on LF alone: U+2028 may stand raw inside a string
    sizes = list(map(len, lines))
    offset = 0
    for start, stop in runs(sizes):
        run, size = lines[start:stop], sum(sizes[start:stop])
        careful, offset = _may_hold_long_int(data[offset : offset + size]), offset + size
        kept: Sequence[int] = range(start, stop)
        try:
            records = None if careful else list(map(orjson.loads, run))
        except orjson.JSONDecodeError:
            records = None
        if records is None:
            kept = [index for index in kept if lines[index].removeprefix(codecs.BOM_UTF8).strip()]
            records = [parse_value(lines[index]) for index in kept]
        yield _records(records, sizes, kept, source, len(run))


def _records(records: list[Any], sizes: list[int], kept: Sequence[int], source: str, lines: int) -> Records:
    return Records(records, list(map(sizes.__getitem__, kept)), lambda index: Place(source, kept[index] + 1), lines)


def parse_value(text: bytes) -> Any:
    """One JSON value, or `Bad`. Also takes NaN and Infinity, which Python's own json module writes."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if not _has_19_digits(text):
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(text.decode().rstrip("\r\n"), parse_float=_finite)
    except UnicodeDecodeError as error:
        return Bad(f"not UTF-8: byte {text[error.start]:#04x} at column {error.start + 1}")
    except json.JSONDecodeError as error:
        return Bad(f"broken JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    except RecursionError:
        return Bad("the JSON is nested too deeply")
    except ValueError as error:
        return Bad(f"broken JSON: {error}")


def _finite(text: str) -> float:
    if np.isinf(value := float(text)):
        raise ValueError(f"the number {text[:40]} is too large for a 64-bit float")
    return value


def _may_hold_long_int(data: bytes) -> bool:
    """orjson silently rounds an int beyond 64 bits to a float.

    Its 19 or more digits fill some aligned 8 bytes, and looking for that is far cheaper than the search itself.
    """
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    digits = (words & np.uint64(0xF0F0F0F0F0F0F0F0)) == np.uint64(0x3030303030303030)
    return bool(digits.any()) and _has_19_digits(data)


def _has_19_digits(data: bytes) -> bool:
    return b" " + b"0" * 19 in data.translate(_SKETCH)

"""Where lines are cut: at the first end of a record after each multiple of PART_BYTES.

No cut depends on the one before, so a remote file can be probed at many places at once.
"""

import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from shardio.errors import InputError
from shardio.sources import files
from shardio.sources.files import File
from shardio.sources.parts import MAX_RECORD, PART_BYTES, TOO_LARGE

_OVERLAP = 100  # bytes: more than any record's end takes


def cut(chunks: Iterator[bytes], record_end: re.Pattern[bytes]) -> Iterator[bytes | int]:
    """Pieces of whole records. An int instead is the line in the next piece of a record over the limit."""
    held, mark = bytearray(), PART_BYTES  # the next multiple, counted from the start of what is held
    for chunk in chunks:
        searched = len(held)
        held += chunk
        while match := record_end.search(held, max(mark, searched - _OVERLAP)):
            stop, searched = match.end(), 0
            yield bytes(held[:stop])
            del held[:stop]
            mark = (mark - stop) % PART_BYTES
        if len(held) > mark + MAX_RECORD:
            yield _last_record_line(bytes(held[: mark + _OVERLAP]), record_end)
            return
    yield bytes(held)


def checked(cut: Iterator[bytes | int], name: str) -> Iterator[bytes]:
    lines = 0
    for data in cut:
        if isinstance(data, int):
            raise InputError(f"{name}, line {lines + data}: {TOO_LARGE}")
        lines += data.count(b"\n")
        if data:
            yield data


def spans(file: File, stream: BinaryIO, record_end: re.Pattern[bytes]) -> Iterator[tuple[int, int]]:
    """The start and size of each piece that `cut` would give, found by reading only around the cuts."""
    start, size = 0, file.size or 0
    for mark, probe in files.probes(file, range(PART_BYTES, size, PART_BYTES)):
        if mark < start:
            continue
        stop, tail = mark, b""
        stream.seek(mark + len(probe))
        for chunk in chain([probe], files.chunks(stream)):
            stop, tail = stop + len(chunk), tail[-_OVERLAP:] + chunk
            if match := record_end.search(tail):
                stop -= len(tail) - match.end()
                break
            if stop - mark > MAX_RECORD:
                before = (file.read(offset, min(PART_BYTES, start - offset)) for offset in range(0, start, PART_BYTES))
                line = sum(data.count(b"\n") for data in before)
                line += _last_record_line(file.read(start, mark - start + _OVERLAP), record_end)
                raise InputError(f"{file.name}, line {line}: {TOO_LARGE}")
        yield start, stop - start
        start = stop
    if start < size:
        yield start, size - start


def _last_record_line(data: bytes, record_end: re.Pattern[bytes]) -> int:
    ends = deque(record_end.finditer(data), maxlen=1)
    record = data[ends[0].end() if ends else 0 :].lstrip()
    return 1 + data.count(b"\n", 0, len(data) - len(record))

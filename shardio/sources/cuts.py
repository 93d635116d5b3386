"""Cuts a text into pieces of whole records, at the first end of a record after each multiple of PART_BYTES.

So no cut depends on the one before, and a plain file, which is only probed there, gets the same cuts as a stream of it.
"""

import re
from collections import deque
from collections.abc import Iterator
from io import BytesIO
from itertools import chain

from shardio.errors import InputError
from shardio.sources.content import Content, read_chunks
from shardio.sources.parts import LINE_END, MAX_RECORD_BYTES, PART_BYTES, TOO_LARGE

_PROBE_BYTES = 16 << 10
_OVERLAP = 100  # No match of a `record_end` is longer than this many bytes.


def cut_stream(chunks: Iterator[bytes], record_end: re.Pattern[bytes], name: str) -> Iterator[bytes]:
    """The pieces of a text that can be read only from its start."""
    held = bytearray()
    target = PART_BYTES  # The next multiple of PART_BYTES, counted from the start of `held`.
    lines = 0
    for chunk in chunks:
        searched = len(held)
        held += chunk
        while match := record_end.search(held, max(target, searched - _OVERLAP)):
            stop, searched = match.end(), 0
            lines += held.count(b"\n", 0, stop)
            yield bytes(held[:stop])
            del held[:stop]
            target = (target - stop) % PART_BYTES
        if len(held) > target + MAX_RECORD_BYTES:
            start = bytes(held[: target + _OVERLAP])
            record = record_end.split(start)[-1].lstrip()
            lines += start.count(b"\n", 0, len(start) - len(record))
            raise InputError(f"{name}, line {lines + 1}: {TOO_LARGE}")
    yield bytes(held)


def stream_lines(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The lines of a text, with their ends. Unlike a file's own iterator, this refuses a line that is too large."""
    return chain.from_iterable(map(BytesIO, cut_stream(chunks, LINE_END, name)))


def find_ranges(content: Content, record_end: re.Pattern[bytes]) -> Iterator[tuple[int, int]]:
    """The start and size of each piece that `cut_stream` would give."""
    start, size = 0, content.file.size or 0
    targets = range(PART_BYTES, size, PART_BYTES)
    for target, probe in zip(targets, content.file.probe(targets, _PROBE_BYTES), strict=True):
        if target < start:
            continue
        stop, window = target, b""
        content.stream.seek(target + len(probe))
        for chunk in chain([probe], read_chunks(content.stream)):
            stop += len(chunk)
            window = window[-_OVERLAP:] + chunk
            if match := record_end.search(window):
                stop -= len(window) - match.end()
                break
            if stop - target > MAX_RECORD_BYTES:  # Only reading from the start can tell the record's line.
                content.stream.seek(0)
                deque(cut_stream(read_chunks(content.stream), record_end, content.name), maxlen=0)
                raise InputError(f"{content.name}: {TOO_LARGE}")
        yield start, stop - start
        start = stop
    if start < size:
        yield start, size - start

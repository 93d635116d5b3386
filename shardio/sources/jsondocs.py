"""JSON that is not one record to a line: arrays of records, and objects laid out in any way, one after another.

Brackets are followed with numpy, so a file of any size is cut into records without being parsed whole.
"""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardio.sources.jsonl import BLANK, parse_value
from shardio.sources.parts import MAX_RECORD, PART_BYTES, BadRecord, Place, Records, group_into_runs

_SLICE = 256 << 10
_MARKS = bytes(byte in b'"[]{},' for byte in range(256))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_OPEN, _COMMA, _CLOSE, _END = "[", ",", "]", "}"  # those of an outermost array, and the end of any other value


class _Scanner:
    """Finds where records begin and end in JSON that comes a chunk at a time."""

    def __init__(self) -> None:
        self._offset = self._depth = self._quotes = 0
        self._escaped = self._in_array = False

    def scan(self, chunk: bytes) -> Iterator[tuple[int, str]]:
        """Offsets count from the start of the first chunk."""
        for start in range(0, len(chunk), _SLICE):
            for offset, mark, depth in self._outer_marks(chunk[start : start + _SLICE]):
                if depth == 0 and mark != ord(","):
                    yield offset, _CLOSE if self._in_array and mark == ord("]") else _END
                    self._in_array = False
                elif mark == ord("["):
                    self._in_array = True
                    yield offset, _OPEN
                elif self._in_array:
                    yield offset, _COMMA

    def _outer_marks(self, data: bytes) -> Iterable[tuple[int, int, int]]:
        """The outermost brackets and the commas right inside them, each with the depth after it."""
        if self._escaped:
            data = b"_" + data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = data.endswith(b"\\")
        offsets = np.flatnonzero(np.frombuffer(data.translate(_MARKS), bool))
        marks = np.frombuffer(data, np.uint8)[offsets]
        quotes = marks == ord('"')
        outside = ~quotes & (np.logical_xor.accumulate(quotes) == self._quotes % 2)
        offsets, marks = offsets[outside] + self._offset, marks[outside]
        steps = _STEPS[marks]
        depth = self._depth + steps.cumsum()
        depth -= np.minimum.accumulate(np.minimum(depth, 0))  # a stray closing bracket must not hide what follows
        self._offset += len(data)
        self._quotes += int(np.count_nonzero(quotes))
        self._depth = int(depth[-1]) if len(depth) else self._depth
        outer = np.where(steps < 0, depth == 0, (depth == 1) & (marks != ord("{")))
        return zip(offsets[outer].tolist(), marks[outer].tolist(), depth[outer].tolist(), strict=True)


@dataclass(frozen=True)
class JsonDocuments:
    unit: str = "line"  # or "record", for an array that is all on one line

    def cut(self, chunks: Iterator[bytes]) -> Iterator[bytes | int]:
        """Pieces that are whole JSON. An int instead is the line in the next piece of a record over the limit."""
        scanner, held = _Scanner(), bytearray()
        start = last = 0  # of what is held, and of the record being read
        for chunk in chunks:
            held += chunk
            for offset, mark in scanner.scan(chunk):
                last = offset + 1
                if offset - start >= PART_BYTES and mark != _OPEN:
                    size = offset - start + (mark != _COMMA)
                    yield bytes(held[:size]) + b"]" * (mark == _COMMA)
                    held[: size + (mark == _COMMA)] = b"[" * (mark == _COMMA)
                    start += size
            if start + len(held) - last > MAX_RECORD:
                gap = held[last - start : last - start + _SLICE]
                yield 1 + held.count(b"\n", 0, last - start + len(gap) - len(gap.lstrip()))
                return
        yield bytes(held)

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        if self.unit == "line":
            return group_into_runs(_by_line(data, source), data.count(b"\n"))
        entries = (
            (_value(data[start:stop], fault), stop - start, Place(source, number, "record"))
            for number, (start, stop, fault) in enumerate(_spans(data), 1)
        )
        return (replace(run, lines=len(run.records)) for run in group_into_runs(entries))


def _by_line(data: bytes, source: str) -> Iterator[tuple[Any, int, Place]]:
    line, counted = 1, 0
    for start, stop, fault in _spans(data):
        line, counted = line + data.count(b"\n", counted, start), start
        value = _value(data[start:stop], fault)
        yield value, stop - start, Place(source, line + (value.below if isinstance(value, BadRecord) else 0))


def _value(text: bytes, fault: str | None) -> Any:
    value = parse_value(text) if text else None
    if fault and not isinstance(value, BadRecord):
        return BadRecord(f"broken JSON: {fault}")
    if isinstance(value, BadRecord) and (lines := text.rstrip().count(b"\n")):  # a lost quote may swallow many records
        return value._replace(reason=f"{value.reason} (in a stretch of {lines + 1:,} lines)")
    return value


def _spans(data: bytes) -> Iterator[tuple[int, int, str | None]]:
    """The start and stop of each record, and what is wrong around it."""
    start, in_array = 0, False
    for offset, mark in _Scanner().scan(data):
        stop = offset + (mark == _END)
        if (first := _skip_blank(data, start, stop)) < stop:
            yield first, stop, "there is text before the array" if mark == _OPEN else None
        elif mark == _COMMA:
            yield stop, stop, "no record comes before this comma"
        start, in_array = offset + 1, mark in (_OPEN, _COMMA)
    if (first := _skip_blank(data, start, len(data))) < len(data) or in_array:
        yield first, len(data), "the array is never closed: the file is cut short" if in_array else None


def _skip_blank(data: bytes, start: int, stop: int) -> int:
    return stop - len(data[start:stop].lstrip(BLANK).removeprefix(codecs.BOM_UTF8).lstrip(BLANK))

"""JSON Lines, and JSON in any other layout: arrays of records, or objects one after another."""

import codecs
import json
import math
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from io import BytesIO
from typing import Any, Literal

import numpy as np
import orjson

from shardio.errors import InputError
from shardio.format.chunk import Array, group_by_size
from shardio.sources.content import SAMPLE_BYTES, Content, explain_bad_byte, is_mostly_utf8, suffix
from shardio.sources.formats.base import Fit, InputFormat, data_parts
from shardio.sources.parts import (
    MAX_RECORD_BYTES,
    PART_BYTES,
    RUN_BYTES,
    RUN_RECORDS,
    TOO_LARGE,
    BadRecord,
    Layout,
    Parser,
    Place,
    Records,
    group_into_runs,
)
from shardio.sources.spans import is_annotated_pair

JSON_LAYOUT = Layout("JSON")
JSON_LINES_LAYOUT = Layout("JSON Lines")

_BLANK = b" \t\r\n\x0b\x0c\x1a"  # DOS ends a file with Ctrl-Z.
_MAX_FIRST_LINE = 32 << 20
_JSON_START = re.compile(
    rb"""(?:\[\s*)* \{ \s* (?: ["'] | \w+: | \}\s*(?:[,\]{]|$) )               # an object, perhaps in arrays
       | \[ \s* (?: \]\s*$ | \[\s*["\d\[-] | (?:"[^"]*"|-?[\d.]+)\s*, )        # an array, unlike "[1] A note"
    """,
    re.VERBOSE,
)


# One value


def parse_json(text: bytes) -> Any:
    """Parse one JSON value, or return a `BadRecord`.

    What orjson refuses or would round goes to the json module, which takes the NaN that it writes, and places errors.
    """
    text = text.removeprefix(codecs.BOM_UTF8)
    if not _has_long_int(text):
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(text.decode().rstrip("\r\n"), parse_float=parse_finite_float)
    except UnicodeDecodeError as error:
        column = error.start - text.rfind(b"\n", 0, error.start)
        reason = explain_bad_byte(text[error.start], column, is_mostly_utf8(text))
        return BadRecord(reason, text.count(b"\n", 0, error.start))
    except json.JSONDecodeError as error:
        reason = f"broken JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        following = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return BadRecord(f"{reason}, before {following!r}" if following else reason, error.lineno - 1)
    except RecursionError:
        return BadRecord("the JSON is nested more than 250 deep")
    except ValueError as error:
        return BadRecord(f"broken JSON: {error}")


def parse_finite_float(text: str) -> float:
    value = float(text)
    if math.isinf(value):
        raise ValueError(f"the number {text[:40]} is too large for a 64-bit float")
    return value


def _may_hold_long_int(data: bytes) -> bool:
    """Whether the data may hold an int beyond 64 bits, which orjson would silently round to a float."""
    # Its 19 or more digits fill some aligned 8 bytes, and looking for those is far cheaper than the exact search.
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    all_digits = (words & np.uint64(0xF0F0F0F0F0F0F0F0)) == np.uint64(0x3030303030303030)
    return bool(all_digits.any()) and _has_long_int(data)


# This table turns digits into "0", letters and the point into ".", and everything else into a space.
_DIGIT_CLASSES = "".join(
    "0" if char in string.digits else "." if char in string.ascii_letters + "." else " "
    for char in map(chr, range(256))
).encode()


def _has_long_int(data: bytes) -> bool:
    return b" " + b"0" * 19 in data.translate(_DIGIT_CLASSES)


def _is_object(line: bytes) -> bool:
    return line.lstrip().startswith(b"{") and isinstance(parse_json(line), dict)


def _is_annotated_pair(line: bytes) -> bool:
    return line.startswith(b"[") and is_annotated_pair(parse_json(line))


def _starts_like_json(content: Content) -> bool:
    start = content.stripped_sample
    # A sentence in a .txt file may begin with a bracket.
    is_sentence = suffix(content.name) == ".txt" and b'"' not in start and b"\n" not in start.rstrip()
    return not is_sentence and bool(_JSON_START.match(start))


# JSON Lines


def _fits_json_lines(content: Content) -> Fit:
    """It fits if the first line is a record, or at least half of the lines are objects."""
    start = content.stripped_sample
    lines = [line for line in start.split(b"\n", 200)[:200] if line.strip()]
    is_named_so = content.named_as == "jsonl"
    if len(lines) > 1 and _is_annotated_pair(lines[0]):
        return Fit.CERTAIN
    if not lines or (start.startswith(b"[") and (len(lines) == 1 or not is_named_so)):
        return Fit.NO
    if len(lines) == 1 and len(start) > SAMPLE_BYTES // 2:
        return Fit.certain_if(is_named_so or (start.startswith(b"{") and _long_first_line_is_a_record(content)))
    return Fit.certain_if(_is_object(lines[0]) or 2 * sum(map(_is_object, lines)) >= len(lines))


def _long_first_line_is_a_record(content: Content) -> bool:
    """Read on past the sample, to see whether the first line is a whole object and more follows it."""
    size = SAMPLE_BYTES
    while size < _MAX_FIRST_LINE:
        size *= 2
        first, _, rest = content.peek(size).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
        if rest.strip():
            return _is_object(first)
    return False


@dataclass(frozen=True)
class JsonLinesParser(Parser):
    """Cuts JSON Lines into runs of `UnparsedLines`."""

    def layout(self) -> Layout:
        return JSON_LINES_LAYOUT

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        bounds = _line_bounds(data)
        sizes = np.diff(bounds)
        may_be_blank = np.frombuffer(data, np.uint8)[bounds[:-1]] != ord("{")
        for start, stop in _run_bounds(sizes):
            text: bytes | memoryview = memoryview(data)[bounds[start] : bounds[stop]]
            indices: Sequence[int] = range(start, stop)
            run_sizes = sizes[start:stop].tolist()
            if may_be_blank[start:stop].any():
                lines = enumerate(BytesIO(text), start)
                filled = {at: line for at, line in lines if line.removeprefix(codecs.BOM_UTF8).strip(_BLANK)}
                text, indices, run_sizes = b"".join(filled.values()), list(filled), list(map(len, filled.values()))
            records = UnparsedLines(text, len(indices))
            yield Records(records, run_sizes, partial(_line_place, source, indices), stop - start)


def _line_bounds(data: bytes) -> Array:
    """Where each line starts, and then where the last one stops. Only LF ends a line, and not U+2028 in a string."""
    codes = np.frombuffer(data, np.uint8)[:-1]
    slices = range(0, len(data), RUN_BYTES)  # The comparison of one slice stays in the CPU's cache.
    later_starts = [np.flatnonzero(codes[at : at + RUN_BYTES] == ord("\n")) + (at + 1) for at in slices]
    return np.concatenate([[0], *later_starts, [len(data)]]) if data else np.zeros(1, np.int64)


def _line_place(source: str, line_indices: Sequence[int], index: int) -> Place:
    return Place(source, line_indices[index] + 1)


def _run_bounds(sizes: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of lines with these sizes, found with no Python work for each line."""
    return group_by_size(np.maximum(sizes / RUN_BYTES, 1 / RUN_RECORDS), 1)


@dataclass(frozen=True)
class UnparsedLines(Sequence[Any]):
    """Records that are parsed only when one is asked for, so that `ColumnScanner` can take their text instead.

    Attributes:
        text: The lines, none of which is blank.
        lines: How many there are.
        select: Applies --fields and --rename to a record, if they are given.
    """

    text: bytes | memoryview
    lines: int
    select: Callable[[Any], Any] | None = None

    def __len__(self) -> int:
        return self.lines

    def __getitem__(self, index: Any) -> Any:
        if index == 0:  # The summary of a write needs only this one.
            record = parse_json(BytesIO(self.text).readline())
            return self.select(record) if self.select else record
        return self._records[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._records)

    @cached_property
    def _records(self) -> list[Any]:
        records = _parse_lines(bytes(self.text))
        return list(map(self.select, records)) if self.select else records


def _parse_lines(text: bytes) -> list[Any]:
    lines = BytesIO(text).readlines()
    if not _may_hold_long_int(text):
        with suppress(orjson.JSONDecodeError):
            return list(map(orjson.loads, lines))
    return list(map(parse_json, lines))


# JSON in any other layout. A file of any size is split without being parsed whole.


def _json_parser(content: Content) -> Parser:
    sample = content.sample.strip()
    return JsonParser(is_one_line=b"[" in sample[:4] and b"\n" not in sample)


# The characters that stand between records. "value end" is the last bracket of a value that is in no array.
_Boundary = Literal["array start", "comma", "array end", "value end"]


class _BoundaryFinder:
    """Finds the boundaries of records in JSON that comes a chunk at a time, by counting brackets with numpy."""

    SLICE_BYTES = 256 << 10
    _IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
    _DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])

    def __init__(self) -> None:
        self._offset = self._depth = self._quotes = 0
        self._after_backslash = self._in_array = False

    def find(self, chunk: bytes) -> Iterator[tuple[int, _Boundary]]:
        """The boundaries in the next chunk, with their offsets from the start of the first."""
        for start in range(0, len(chunk), self.SLICE_BYTES):
            for offset, mark, depth in self._outer_marks(chunk[start : start + self.SLICE_BYTES]):
                if depth == 0 and mark != ord(","):
                    yield offset, "array end" if self._in_array and mark == ord("]") else "value end"
                    self._in_array = False
                elif mark == ord("["):
                    self._in_array = True
                    yield offset, "array start"
                elif self._in_array:
                    yield offset, "comma"

    def _outer_marks(self, data: bytes) -> Iterable[tuple[int, int, int]]:
        """The offset, byte and following depth of the outermost brackets, and of the commas right inside them."""
        # Blank out escapes, so that each quote that is left opens or closes a string.
        if self._after_backslash:
            data = b"_" + data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._after_backslash = data.endswith(b"\\")

        offsets = np.flatnonzero(np.frombuffer(data.translate(self._IS_MARK), bool))
        marks = np.frombuffer(data, np.uint8)[offsets]
        is_quote = marks == ord('"')
        outside_strings = ~is_quote & (np.logical_xor.accumulate(is_quote) == self._quotes % 2)
        offsets, marks = offsets[outside_strings] + self._offset, marks[outside_strings]

        steps = self._DEPTH_STEPS[marks]
        depth = self._depth + steps.cumsum()
        depth -= np.minimum.accumulate(np.minimum(depth, 0))  # A stray closing bracket must not hide what follows.
        self._offset += len(data)
        self._quotes += int(np.count_nonzero(is_quote))
        self._depth = int(depth[-1]) if len(depth) else self._depth
        is_outer = np.where(steps < 0, depth == 0, (depth == 1) & (marks != ord("{")))
        return zip(offsets[is_outer].tolist(), marks[is_outer].tolist(), depth[is_outer].tolist(), strict=True)


def _cut_json(content: Content) -> Iterator[bytes]:
    """Cut JSON into pieces that are each whole. Where an array is cut, it is closed and opened again."""
    finder, held = _BoundaryFinder(), bytearray()
    held_start = record_start = lines = 0
    for chunk in content.chunks():
        held += chunk
        for offset, boundary in finder.find(chunk):
            record_start = offset + 1
            size = offset - held_start
            if size < PART_BYTES or boundary == "array start":
                continue
            lines += held.count(b"\n", 0, size)
            if boundary == "comma":
                yield bytes(held[:size]) + b"]"
                held[: size + 1] = b"["
                held_start += size
            else:
                yield bytes(held[: size + 1])
                del held[: size + 1]
                held_start += size + 1
        start = record_start - held_start
        if len(held) - start > MAX_RECORD_BYTES:
            start = _skip_blank(held, start, start + finder.SLICE_BYTES)
            line = lines + held.count(b"\n", 0, start) + 1
            raise InputError(f"{content.name}, line {line}: {TOO_LARGE}")
    yield bytes(held)


@dataclass(frozen=True)
class JsonParser(Parser):
    """Parses each record on its own, so that a fault costs only one. In an array on one line, places count records."""

    is_one_line: bool

    def layout(self) -> Layout:
        return JSON_LAYOUT

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        if self.is_one_line:
            return (replace(run, lines=len(run.records)) for run in group_into_runs(self._entries(data, source)))
        return group_into_runs(self._entries(data, source), data.count(b"\n"))

    def _entries(self, data: bytes, source: str) -> Iterator[tuple[Any, int, Place]]:
        line, counted = 1, 0
        for number, (start, stop, fault) in enumerate(_record_spans(data), 1):
            record = _parse_record(data[start:stop], fault)
            if self.is_one_line:
                place = Place(source, number, "record")
            else:
                line += data.count(b"\n", counted, start)
                counted = start
                place = Place(source, line + record.below if isinstance(record, BadRecord) else line)
            yield record, stop - start, place


def _record_spans(data: bytes) -> Iterator[tuple[int, int, str | None]]:
    """The start and stop of each record, and what is wrong around it, if anything."""
    start, in_array = 0, False
    for offset, boundary in _BoundaryFinder().find(data):
        stop = offset + 1 if boundary == "value end" else offset
        start = _skip_blank(data, start, stop)
        if start < stop:
            yield start, stop, "there is text before the array" if boundary == "array start" else None
        elif boundary == "comma":
            yield stop, stop, "no record comes before this comma"
        start, in_array = offset + 1, boundary in ("array start", "comma")
    start = _skip_blank(data, start, len(data))
    if start < len(data) or in_array:
        yield start, len(data), "the array is never closed: the file is cut short" if in_array else None


def _parse_record(text: bytes, fault: str | None) -> Any:
    """Parse one of the `_record_spans`. A fault inside the record is reported rather than one around it."""
    record = parse_json(text) if text else None
    if not isinstance(record, BadRecord):
        return BadRecord(f"broken JSON: {fault}") if fault else record
    lines = text.rstrip().count(b"\n") + 1  # A lost quote may swallow many records.
    return record._replace(reason=f"{record.reason} (in a stretch of {lines:,} lines)") if lines > 1 else record


def _skip_blank(data: bytes | bytearray, start: int, stop: int) -> int:
    """The offset of the first visible character in this range, or else `stop`."""
    return stop - len(data[start:stop].lstrip(_BLANK).removeprefix(codecs.BOM_UTF8).lstrip(_BLANK))


JSON_LINES = InputFormat(
    name="jsonl",
    family="json",
    suffixes=(".jsonl", ".ndjson", ".jsonlines"),
    fits=_fits_json_lines,
    parser=lambda content, context: JsonLinesParser(),
)
JSON: InputFormat = InputFormat(
    name="json",
    family="json",
    suffixes=(".json",),
    fits=lambda content: Fit.certain_if(_starts_like_json(content)),
    split=lambda content, context: data_parts(content, _cut_json(content), _json_parser(content)),
    variant=lambda content: JSON_LINES if _fits_json_lines(content) is Fit.CERTAIN else JSON,
)

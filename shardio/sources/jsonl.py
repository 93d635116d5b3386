"""JSON Lines, and the parsing of one JSON value."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import orjson

from shardio.sources.encoding import is_mostly_utf8, not_utf8
from shardio.sources.parts import BadRecord, Place, Records, runs

BLANK = b" \t\r\n\x0b\x0c\x1a"  # DOS ends files with ^Z
# Digits become 0, points and letters stay apart from them, and all else becomes a space.
_SKETCH = bytes(
    48 if char.isdigit() else 46 if char.isalpha() or char == b"." else 32 for char in map(int.to_bytes, range(256))
)


@dataclass(frozen=True)
class JsonLines:
    record_end: ClassVar = re.compile(b"\n")

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines = BytesIO(data).readlines()  # splits on LF alone: U+2028 may stand raw inside a string
        sizes = list(map(len, lines))
        for start, stop in runs(sizes):
            run = lines[start:stop]
            if set(map(itemgetter(0), run)) == {ord("{")}:
                yield _records(run, sizes[start:stop], range(start, stop), source, len(run))
            else:
                kept = [at for at in range(start, stop) if lines[at].removeprefix(codecs.BOM_UTF8).strip(BLANK)]
                yield _records([lines[at] for at in kept], [sizes[at] for at in kept], kept, source, len(run))


class Lines(Sequence[Any]):
    """Records that are parsed when they are first asked for, which a scanner may spare them."""

    def __init__(self, texts: list[bytes]) -> None:
        self.texts = texts

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: Any) -> Any:
        return self._parsed[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parsed)

    @cached_property
    def _parsed(self) -> list[Any]:
        if not may_hold_long_int(b"".join(self.texts)):
            with suppress(orjson.JSONDecodeError):
                return list(map(orjson.loads, self.texts))
        return list(map(parse_value, self.texts))


def _records(texts: list[bytes], sizes: list[int], kept: Sequence[int], source: str, lines: int) -> Records:
    return Records(Lines(texts), sizes, lambda index: Place(source, kept[index] + 1), lines)


def parse_value(text: bytes) -> Any:
    """One JSON value, or `BadRecord`. Also takes NaN and Infinity, which Python's own json module writes."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if not _has_19_digits(text):
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(text.decode().rstrip("\r\n"), parse_float=_finite)
    except UnicodeDecodeError as error:
        start = error.start
        column = start - text.rfind(b"\n", 0, start)
        return not_utf8(text[start], column, is_mostly_utf8(text), text.count(b"\n", 0, start))
    except json.JSONDecodeError as error:
        there = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        reason = f"broken JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        return BadRecord(reason + f", before {there!r}" * bool(there), error.lineno - 1)
    except RecursionError:
        return BadRecord("the JSON is nested more than 250 deep")
    except ValueError as error:
        return BadRecord(f"broken JSON: {error}")


def _finite(text: str) -> float:
    if np.isinf(value := float(text)):
        raise ValueError(f"the number {text[:40]} is too large for a 64-bit float")
    return value


def may_hold_long_int(data: bytes) -> bool:
    """orjson silently rounds an int beyond 64 bits to a float.

    Its 19 or more digits fill some aligned 8 bytes, and looking for that is far cheaper than the search itself.
    """
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    digits = (words & np.uint64(0xF0F0F0F0F0F0F0F0)) == np.uint64(0x3030303030303030)
    return bool(digits.any()) and _has_19_digits(data)


def _has_19_digits(data: bytes) -> bool:
    return b" " + b"0" * 19 in data.translate(_SKETCH)

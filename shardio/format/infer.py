"""Type inference: turns a column of Python values into a typed chunk.

This runs over every token of a write, so it uses `map` and other built-ins that loop in C.
"""

import marshal
import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import count, islice
from operator import iadd, itemgetter
from types import NoneType
from typing import Any

import numpy as np

from shardio.format.chunk import ABSENT, IS_ABSENT, IS_NULL, Absent, Array, Chunk, objects
from shardio.format.schema import CODES, EMPTY, INTS, JSON, MAX_EXACT_INT, NULL, STRINGS, ColumnType


class Coder:
    """Numbers strings in the order in which they are first seen."""

    def __init__(self) -> None:
        self.codes: defaultdict[str, int] = defaultdict(count().__next__)

    def encode(self, items: Sequence[Any]) -> Array | None:
        """The items' codes, or None unless all are strings that UTF-8 can hold."""
        codes, known = self.codes, len(self.codes)
        try:
            found = itemgetter(*items)(codes) if len(items) > 1 else [codes[item] for item in items]
            "".join(islice(reversed(codes), len(codes) - known)).encode()  # Only the new items need this check.
        except (TypeError, UnicodeEncodeError):
            # Forget the items that this call added.
            while len(codes) > known:
                codes.popitem()
            codes.default_factory = count(known).__next__
            return None
        return _array("i", found)

    def words(self) -> Array:
        """The strings seen so far, by code."""
        return objects(list(self.codes))


def infer(values: Sequence[Any], coder: Coder | None = None) -> Chunk:
    """Store rows under the narrowest type that gives them back exactly. Strings are coded if there is a coder."""
    kinds = set(map(type, values))
    missing = None
    if NoneType in kinds or Absent in kinds:
        missing = np.array(
            [IS_NULL if value is None else IS_ABSENT if value is ABSENT else 0 for value in values], np.uint8
        )
        kinds -= {NoneType, Absent}
        if not kinds:
            return Chunk.blank(NULL, len(values), missing)
        placeholder = _placeholder(kinds)
        values = [placeholder if value is None or value is ABSENT else value for value in values]
    chunk = _lists(values, coder) if kinds <= {list, tuple} else _numbers(values, kinds)
    if chunk is None:
        chunk = Chunk(JSON, objects(values))
    chunk.missing = missing
    return chunk


def _placeholder(kinds: set[type]) -> Any:
    """A value for missing rows that does not widen a column of these types."""
    if kinds <= {list, tuple}:
        return []
    if kinds == {bool}:
        return False
    return 0.0 if kinds == {float} else 0


def _lists(rows: Sequence[Any], coder: Coder | None) -> Chunk | None:
    """A list column, or None if the items do not fit one. The helpers below return None in the same case."""
    items = _flatten(rows)
    if not items:
        return Chunk.blank(EMPTY, len(rows), None)
    chunk = _strings(items, coder) if isinstance(items[0], str) else _numbers_or_vectors(items)
    if chunk is not None:
        chunk.lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return chunk


def _strings(items: list[Any], coder: Coder | None) -> Chunk | None:
    if coder is None:
        are_strings = all(issubclass(kind, str) for kind in set(map(type, items)))
        return Chunk(STRINGS, objects(items)) if are_strings else None
    codes = coder.encode(items)
    return None if codes is None else Chunk(CODES, codes)


def _numbers_or_vectors(items: list[Any]) -> Chunk | None:
    if type(items[0]) is int and (values := _small_ints(items)) is not None:
        return Chunk(INTS, values)
    kinds, width = set(map(type, items)), 0
    if kinds <= {list, tuple}:
        width, *others = set(map(len, items))
        if others or not width:
            return None
        items = _flatten(items)
        kinds = set(map(type, items))
    chunk = _numbers(items, kinds)
    if chunk is not None:
        chunk.type = ColumnType(chunk.type.item, True, width)
        if width:
            chunk.values = chunk.values.reshape(-1, width)
            chunk.was_int = None if chunk.was_int is None else chunk.was_int.reshape(-1, width)
    return chunk


def _numbers(items: Sequence[Any], kinds: set[type]) -> Chunk | None:
    if kinds == {int}:
        try:
            return Chunk(ColumnType("int"), _array("q", items))
        except struct.error:  # Some int is beyond int64.
            return None
    if kinds == {float}:
        return Chunk(ColumnType("float"), _array("d", items))
    if kinds == {bool}:
        return Chunk(ColumnType("bool"), _array("?", items))
    if kinds == {int, float}:
        was_int = np.fromiter(map(int.__instancecheck__, items), bool, len(items))
        if max(map(abs, objects(items)[was_int])) <= MAX_EXACT_INT:
            return Chunk(ColumnType("float"), _array("d", items), was_int=was_int)
    return None


def _small_ints(items: list[Any]) -> Array | None:
    """The items, if all are 32-bit ints and none is a bool.

    Version 2 of marshal writes a list as a 5-byte head, and each such int as "i" and 4 bytes. That checks and converts
    them in half the time of any direct way.
    """
    try:
        data = marshal.dumps(items, 2)
    except ValueError:
        return None
    return np.ndarray(len(items), "<i4", data, 6, (5,)).copy() if data[5::5] == b"i" * len(items) else None


def _flatten(rows: Sequence[Any]) -> list[Any]:
    return reduce(iadd, rows, [])


def _array(code: str, items: Sequence[Any]) -> Array:
    """An array of the `struct` type with this code. Packing is twice as fast as `np.array`."""
    return np.frombuffer(struct.pack(f"{len(items)}{code}", *items), code)

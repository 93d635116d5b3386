"""JSON lines that all have the same fields, as columns, without a Python object for each token.

Nothing here judges JSON. Lines are cut at their keys and lists at their commas, and orjson parses every piece, except
those that it has parsed before. If all pieces are values, the lines are objects of those values. If any is not, the
caller parses the lines one by one, which says what is wrong and where.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain, groupby, islice
from typing import Any, cast

import numpy as np
import orjson

from shardio.format.chunk import Array, Chunk, ranges
from shardio.format.infer import Coder, infer
from shardio.format.schema import CODES, INTS
from shardio.sources.jsonl import Lines, may_hold_long_int
from shardio.sources.parts import Records

_MOST_FIELDS = 16
_RUNS = 4  # scanned at once
_LEAST_BYTES = 64 << 10  # to be worth the calls to numpy
_LONGEST_LINE = 256 << 10  # the first line is parsed anyway, so there must be several
_SLOT_BITS = 16
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)  # one for each 8 bytes
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_Parse = Callable[[Array, Array], Array]  # the values of the items with these starts and sizes


class ColumnScanner:
    """For the runs of one part. It gives up at the first that it cannot take, so other input loses little time."""

    def __init__(self, coder: Callable[[str], Coder]) -> None:
        self._coder = coder
        self._lists: defaultdict[tuple[str, type], _Lists] = defaultdict(_Lists)
        self._gave_up = False

    def batches(self, runs: Iterable[Records]) -> Iterator[tuple[list[Records], dict[str, Chunk] | None]]:
        """Neighbouring runs, with what `infer` would make of each of their fields, if that was found."""
        for is_text, group in groupby(runs, lambda run: isinstance(run.records, Lines)):
            while is_text and not self._gave_up and (batch := list(islice(group, _RUNS))):
                yield batch, self._try([text for run in batch for text in cast(Lines, run.records).texts])
            yield from (([run], None) for run in group)

    def _try(self, lines: Sequence[bytes]) -> dict[str, Chunk] | None:
        sizes = list(map(len, lines))
        try:
            return self._columns(lines) if sum(sizes) >= _LEAST_BYTES and max(sizes) <= _LONGEST_LINE else None
        except ValueError:  # orjson's errors are among these
            self._gave_up = True
            return None

    def _columns(self, lines: Sequence[bytes]) -> dict[str, Chunk]:
        first = orjson.loads(lines[0])
        _require(isinstance(first, dict) and len(first) <= _MOST_FIELDS)
        kinds = {name: kind for name, value in first.items() if (kind := _item_kind(value))}
        kinds = {name: kind for name, kind in kinds.items() if self._lists[name, kind].is_useful}
        _require(bool(kinds))
        spaced = lines[0].startswith(b"{%s: " % orjson.dumps(next(iter(first))))
        comma, colon = (b", ", b": ") if spaced else (b",", b":")
        marks = [b"{"]  # what stands before, between and after the values, with the brackets of lists that are scanned
        for name in first:
            marks[-1] += comma * (len(marks) > 1) + orjson.dumps(name) + colon + b"[" * (name in kinds)
            marks.append(b"]" * (name in kinds))
        marks[-1] += b"}\r\n" if lines[0].endswith(b"\r\n") else b"}\n"
        fields = dict(zip(first, _between(marks, lines), strict=True))
        others = b" ".join(chain([b""], *(texts for name, texts in fields.items() if name not in kinds)))
        _require(2 * len(others) < sum(map(len, lines)) and not may_hold_long_int(others))
        chunks = {}
        for name, texts in fields.items():
            if name in kinds:
                chunks[name] = self._lists[name, kinds[name]].chunk(texts, comma, kinds[name], self._coder(name))
            else:
                chunks[name] = infer(list(map(orjson.loads, texts)), self._coder(name))
        return chunks


class _Lists:
    """One column of lists of strings or ints."""

    def __init__(self) -> None:
        self._short, self._long = _Memory(1), _Memory(len(_FACTORS))
        self._is_new = self.is_useful = True

    def chunk(self, rows: Sequence[bytes], comma: bytes, kind: type, coder: Coder) -> Chunk:
        """From what stands between the brackets of each row."""
        _require(any(rows))
        text = comma.join([*filter(None, rows), bytes(8 * len(_FACTORS))])
        data, quote, type = np.frombuffer(text, np.uint8), int(kind is str), CODES if kind is str else INTS
        starts, stops = _strings(text, comma) if quote else _numbers(data)
        row_sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        row_stops = (row_sizes + len(comma) * (row_sizes > 0)).cumsum() - len(comma) - quote
        counts = stops.searchsorted(row_stops, "right")
        _require(np.array_equal(stops[counts - 1][row_sizes > 0], row_stops[row_sizes > 0]))  # none ends in a string
        parsed = 0  # bytes

        def parse(starts: Array, sizes: Array) -> Array:
            nonlocal parsed
            parsed = int(sizes.sum())
            items = data.take(ranges(starts - quote, sizes + 2 * quote)).tobytes()  # each with its comma
            chunk = infer([orjson.loads(b"[%s]" % items[:-1])], coder)
            _require(chunk.type == type and chunk.values.dtype == np.int32 and len(chunk.values) == len(starts))
            return chunk.values

        values = self._short.values(text, partial(self._long.values, text, parse), starts, stops - starts + 1)
        # Long or ever new items are parsed faster with the rest of their row.
        self._is_new, self.is_useful = False, self._is_new or 2 * parsed < len(text)
        return Chunk(type, values, np.diff(counts, prepend=0))


class _Memory:
    """The values of items of up to so many times 8 bytes: a hash table in which a newcomer takes the slot.

    An item is taken with the quote or comma that ends it, so none is the beginning of another.
    """

    def __init__(self, width: int) -> None:
        self._keys = np.zeros((width, 1 << _SLOT_BITS), np.uint64)
        self._keys[0, 0] = 1  # an empty slot holds a key that belongs in another
        self._values = np.zeros(1 << _SLOT_BITS, np.int32)

    def values(self, text: bytes, parse: _Parse, starts: Array, sizes: Array) -> Array:
        """`parse` gets the items that are not remembered. The text must go on for a key's length after the last."""
        eights = np.ndarray(len(text) - 7, "<u8", text, 0, (1,))  # the 8 bytes from every position
        longest = 8 * len(self._keys)
        keys = [eights[at:][starts] & _MASKS.take(sizes - at, mode="clip") for at in range(0, longest, 8)]
        slots = (reduce(np.add, map(np.multiply, keys, _FACTORS)) >> np.uint64(64 - _SLOT_BITS)).astype(np.int64)
        pairs = list(zip(self._keys, keys, strict=True))
        values: Array = self._values.take(slots)
        new = np.flatnonzero(reduce(np.logical_or, (known.take(slots) != key for known, key in pairs)))
        if len(new):
            values[new] = parse(starts[new], sizes[new])
            new = new[sizes[new] <= longest]
            taken = slots[new]
            self._values[taken] = new  # of the items that want one slot, this leaves one
            new = self._values.take(taken)
            self._values[taken] = values.take(new)
            for known, key in pairs:
                known[taken] = key.take(new)
        return values


def _item_kind(value: Any) -> type | None:
    return type(value[0]) if isinstance(value, list) and value and type(value[0]) in (str, int) else None


def _between(marks: list[bytes], lines: Sequence[bytes]) -> list[Sequence[bytes]]:
    """For each two neighbouring marks, what every line has between them."""
    # Each group is `.*?` in a form that is many times faster, and is never tried again.
    groups = (rb"(?>([^\%c]*+(?:.[^\%c]*+)*?)%s)" % (mark[0], mark[0], re.escape(mark)) for mark in marks[1:])
    matches = list(filter(None, map(re.compile(re.escape(marks[0]) + b"".join(groups)).fullmatch, lines)))
    _require(len(matches) == len(lines))
    return list(zip(*map(re.Match.groups, matches), strict=True))


def _numbers(data: Array) -> tuple[Array, Array]:
    """Where the text before each comma starts and stops."""
    stops = np.flatnonzero(data == ord(","))
    return np.append(0, stops[:-1] + 1), stops


def _strings(text: bytes, comma: bytes) -> tuple[Array, Array]:
    """Where the inside of each string starts and stops. Nothing but a comma may stand between two."""
    data = np.frombuffer(re.sub(rb'\\[\\"]', b"__", text) if b"\\" in text else text, np.uint8)
    opening, stops = np.flatnonzero(data == ord('"')).reshape(-1, 2).T.copy()
    _require(data[0] == ord('"') and np.array_equal(opening[1:], stops[:-1] + (1 + len(comma))))
    _require(all((data[at:].take(stops) == byte).all() for at, byte in enumerate(comma, 1)))
    return opening + 1, stops


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("the lines are not all alike")

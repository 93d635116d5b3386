"""A fast path from JSON lines that all have the same fields to columns, with no Python object for each token.

Nothing here judges JSON. Lines are cut at their keys and lists at their commas, and orjson parses every piece that it
has not parsed before. If all pieces are values, the lines are objects of those values. If any is not, the scanner
gives up, and the caller parses the lines one by one, which tells what is wrong and where.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import groupby, islice
from typing import Any, cast

import numpy as np
import orjson

from shardio.format.chunk import Array, Chunk
from shardio.format.infer import Coder, infer
from shardio.format.schema import CODES, INTS
from shardio.kernels import ranges
from shardio.sources.formats.json import UnparsedLines, may_hold_long_int
from shardio.sources.parts import Records

_MAX_FIELDS = 16
_RUNS_AT_ONCE = 4
_MIN_BYTES = 64 << 10  # Less is not worth the calls to numpy.
_MAX_LINE_BYTES = 256 << 10  # The first line is parsed in any case, so there must be several.
_SLOT_BITS = 16
_HASH_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)
_MAX_KEY_WORDS = len(_HASH_FACTORS)  # A word is 8 bytes.
_BYTE_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_ParseItems = Callable[[Array, Array], Array]  # Gives the values of the list items with these starts and sizes.


class ColumnScanner:
    """Scans the runs of one part. It gives up at the first that it cannot take, so other input loses little time.

    `coder` gives the dictionary of a column, by its name.
    """

    def __init__(self, coder: Callable[[str], Coder]) -> None:
        self._coder = coder
        self._list_scanners: defaultdict[tuple[str, type], _ListScanner] = defaultdict(_ListScanner)
        self._gave_up = False

    def batches(self, runs: Iterable[Records]) -> Iterator[tuple[list[Records], dict[str, Chunk] | None]]:
        """Yield neighbouring runs, with what `infer` would make of each field, or None if they were not scanned."""
        for are_lines, group in groupby(runs, lambda run: isinstance(run.records, UnparsedLines)):
            while are_lines and not self._gave_up and (batch := list(islice(group, _RUNS_AT_ONCE))):
                yield batch, self._try_scan([line for run in batch for line in cast(UnparsedLines, run.records).texts])
            for run in group:
                yield [run], None

    def _try_scan(self, lines: Sequence[bytes]) -> dict[str, Chunk] | None:
        sizes = list(map(len, lines))
        if sum(sizes) < _MIN_BYTES or max(sizes) > _MAX_LINE_BYTES:
            return None
        try:
            return self._scan(lines, sum(sizes))
        except ValueError:  # Both orjson and `_require` raise it.
            self._gave_up = True
            return None

    def _scan(self, lines: Sequence[bytes], size: int) -> dict[str, Chunk]:
        first = orjson.loads(lines[0])
        _require(isinstance(first, dict) and len(first) <= _MAX_FIELDS)
        item_types = {
            name: type(value[0])
            for name, value in first.items()
            if _is_scannable(value) and self._list_scanners[name, type(value[0])].is_useful
        }
        _require(bool(item_types))
        is_spaced = lines[0].startswith(b"{%s: " % orjson.dumps(next(iter(first))))
        comma, colon = (b", ", b": ") if is_spaced else (b",", b":")

        # The delimiters are the text around the values. They include the brackets of the lists that are scanned.
        delimiters = [b"{"]
        for number, name in enumerate(first):
            opening, closing = (b"[", b"]") if name in item_types else (b"", b"")
            delimiters[-1] += (comma if number else b"") + orjson.dumps(name) + colon + opening
            delimiters.append(closing)
        delimiters[-1] += b"}\r\n" if lines[0].endswith(b"\r\n") else b"}\n"
        texts = dict(zip(first, _split_at(delimiters, lines), strict=True))

        unscanned = b" " + b" ".join(b" ".join(texts[name]) for name in first if name not in item_types)
        _require(2 * len(unscanned) < size and not may_hold_long_int(unscanned))
        chunks = {}
        for name in first:
            if name in item_types:
                scanner = self._list_scanners[name, item_types[name]]
                chunks[name] = scanner.scan(texts[name], comma, item_types[name], self._coder(name))
            else:
                chunks[name] = infer(list(map(orjson.loads, texts[name])), self._coder(name))
        return chunks


class _ListScanner:
    """Scans one column of lists of strings or ints."""

    def __init__(self) -> None:
        self._short_items, self._long_items = _ItemCache(1), _ItemCache(_MAX_KEY_WORDS)
        self._is_first_scan = self.is_useful = True

    def scan(self, rows: Sequence[bytes], comma: bytes, item_type: type, coder: Coder) -> Chunk:
        """Make a chunk of what stands between the brackets of each row."""
        _require(any(rows))
        text = comma.join([*filter(None, rows), bytes(8 * _MAX_KEY_WORDS)])
        data = np.frombuffer(text, np.uint8)
        column_type, quote_size = (CODES, 1) if item_type is str else (INTS, 0)
        starts, stops = _find_strings(text, comma) if item_type is str else _find_numbers(data)

        row_sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        is_filled = row_sizes > 0
        row_stops = (row_sizes + len(comma) * is_filled).cumsum() - len(comma) - quote_size
        items_so_far = stops.searchsorted(row_stops, "right")
        _require(np.array_equal(stops[items_so_far - 1][is_filled], row_stops[is_filled]))  # No row ends in a string.
        parsed_bytes = 0

        def parse(starts: Array, sizes: Array) -> Array:
            nonlocal parsed_bytes
            parsed_bytes = int(sizes.sum())
            items_with_commas = data.take(ranges(starts - quote_size, sizes + 2 * quote_size)).tobytes()
            chunk = infer([orjson.loads(b"[%s]" % items_with_commas[:-1])], coder)
            _require(chunk.type == column_type and chunk.values.dtype == np.int32 and len(chunk.values) == len(starts))
            return chunk.values

        look_up_long_items = partial(self._long_items.look_up, text, parse)
        values = self._short_items.look_up(text, look_up_long_items, starts, stops - starts + 1)
        # Items that are long, or always new, are parsed faster with the rest of their row.
        self.is_useful = self._is_first_scan or 2 * parsed_bytes < len(text)
        self._is_first_scan = False
        return Chunk(column_type, values, np.diff(items_so_far, prepend=0))


class _ItemCache:
    """A hash table from the text of a list item, of up to `words` times 8 bytes, to its value.

    A new item replaces the one in its slot. An item includes the quote or comma that ends it, so none begins another.
    """

    def __init__(self, words: int) -> None:
        self._keys = np.zeros((words, 1 << _SLOT_BITS), np.uint64)
        self._keys[0, 0] = 1  # Now every empty slot holds a key that hashes to another slot.
        self._values = np.zeros(1 << _SLOT_BITS, np.int32)

    def look_up(self, text: bytes, parse: _ParseItems, starts: Array, sizes: Array) -> Array:
        """The values of these items. `parse` gets the unknown ones. The text must go on for a key after the last."""
        word_at = np.ndarray(len(text) - 7, "<u8", text, 0, (1,))  # These overlap: one word starts at every byte.
        key_bytes = 8 * len(self._keys)
        keys = [word_at[at:][starts] & _BYTE_MASKS.take(sizes - at, mode="clip") for at in range(0, key_bytes, 8)]
        hashes = reduce(np.add, map(np.multiply, keys, _HASH_FACTORS))
        slots = (hashes >> np.uint64(64 - _SLOT_BITS)).astype(np.int64)
        values: Array = self._values.take(slots)
        differences = (stored.take(slots) != key for stored, key in zip(self._keys, keys, strict=True))
        unknown = np.flatnonzero(reduce(np.logical_or, differences))
        if len(unknown):
            values[unknown] = parse(starts[unknown], sizes[unknown])
            storable = unknown[sizes[unknown] <= key_bytes]
            new_slots = slots[storable]
            # Several items may want one slot. Writing their indices there, and reading them back, picks one.
            self._values[new_slots] = storable
            winners = self._values.take(new_slots)
            self._values[new_slots] = values.take(winners)
            for stored, key in zip(self._keys, keys, strict=True):
                stored[new_slots] = key.take(winners)
        return values


def _is_scannable(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and type(value[0]) in (str, int)


def _split_at(delimiters: list[bytes], lines: Sequence[bytes]) -> list[Sequence[bytes]]:
    """For each two neighbouring delimiters, what every line has between them."""
    pattern = re.escape(delimiters[0])
    for delimiter in delimiters[1:]:
        # This is `(.*?)` and the delimiter, in a form that is many times faster and never backtracks.
        pattern += rb"(?>([^\%c]*+(?:.[^\%c]*+)*?)%s)" % (delimiter[0], delimiter[0], re.escape(delimiter))
    matches = list(filter(None, map(re.compile(pattern).fullmatch, lines)))
    _require(len(matches) == len(lines))
    return list(zip(*map(re.Match.groups, matches), strict=True))


def _find_numbers(data: Array) -> tuple[Array, Array]:
    """Where the text before each comma starts and stops."""
    stops = np.flatnonzero(data == ord(","))
    return np.append(0, stops[:-1] + 1), stops


def _find_strings(text: bytes, comma: bytes) -> tuple[Array, Array]:
    """Where the inside of each string starts and stops. Nothing but a comma may stand between two strings."""
    data = np.frombuffer(re.sub(rb'\\[\\"]', b"__", text) if b"\\" in text else text, np.uint8)
    opening, closing = np.flatnonzero(data == ord('"')).reshape(-1, 2).T.copy()
    _require(data[0] == ord('"') and np.array_equal(opening[1:], closing[:-1] + (1 + len(comma))))
    _require(all((data[at:].take(closing) == byte).all() for at, byte in enumerate(comma, 1)))
    return opening + 1, closing


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the lines are not all alike")

"""A fast path from JSON lines to columns, through the compiled kernel, with no Python object for each token.

Its reference is the ordinary path, which parses each line and gives the values of each field to `infer`. That path
takes all lines if there is no kernel, and otherwise each run that is not accepted here. So it alone reports faults.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson

from shardio import kernels
from shardio.format.chunk import IS_ABSENT, Chunk
from shardio.format.infer import Coder, infer
from shardio.format.schema import CODES, INTS
from shardio.sources.formats.json import UnparsedLines, parse_json
from shardio.sources.parts import BadRecord


class _ScannedField(NamedTuple):
    """One field of a run, as `JsonLinesScanner.scan` describes it. `parsed` is what its JSON array holds."""

    key: bytes
    kind: str
    missing: bytes
    parsed: list[Any]
    lengths: bytes
    items: bytes

    def first_row(self) -> int:
        """The position of the first record that has the field."""
        return len(self.missing) - len(self.missing.lstrip(bytes([IS_ABSENT])))


class ColumnScanner:
    """Scans the runs of one part. It needs the compiled kernel.

    Args:
        max_columns: A run with more columns than this is not accepted.
    """

    def __init__(self, max_columns: int) -> None:
        self._max_columns = max_columns
        self._restart()

    def scan(self, lines: UnparsedLines, coder: Callable[[str], Coder]) -> dict[str, Chunk] | None:
        """What `infer` would make of each field, in the order of first appearance, or None if a line is not accepted.

        `coder` gives the dictionary of a column by its name. It is called only if every line is a valid JSON object.
        """
        fields = self._selected_fields(lines)
        if fields is None:
            self._restart()
            return None
        names = sorted(fields, key=lambda name: fields[name].first_row())  # --fields may have put a later one first.
        return {name: self._to_chunk(fields[name], coder(name)) for name in names}

    def _restart(self) -> None:
        self._scanner = kernels.JsonLinesScanner()
        # For each key, the coder's code of each string that the kernel has numbered, as int32s.
        self._codes: defaultdict[bytes, bytearray] = defaultdict(bytearray)

    def _selected_fields(self, lines: UnparsedLines) -> dict[str, _ScannedField] | None:
        """The wanted fields by their new names. The others are parsed too, since a fault in one makes a line bad."""
        results = self._scanner.scan(lines.text)
        if results is None:
            return None
        fields = {}
        for key, kind, missing, json, lengths, items in results:
            try:
                name = orjson.loads(key)
                parsed = parse_json(json) if kind == "other" else orjson.loads(json)
            except orjson.JSONDecodeError:
                return None
            if isinstance(parsed, BadRecord) or name in fields:  # Escapes allow several spellings of one name.
                return None
            fields[name] = _ScannedField(key, kind, missing, parsed, lengths, items)
        selected: dict[str, _ScannedField] | BadRecord = lines.select(fields) if lines.select else fields
        return None if isinstance(selected, BadRecord) or len(selected) > self._max_columns else selected

    def _to_chunk(self, field: _ScannedField, coder: Coder) -> Chunk:
        if field.kind == "other":
            self._codes.pop(field.key, None)
            chunk = infer(field.parsed, coder)
        else:
            chunk = Chunk(INTS, np.frombuffer(field.items, np.int32), np.frombuffer(field.lengths, np.int64))
        if field.kind == "strings":
            codes, new_codes = self._codes[field.key], coder.encode(field.parsed)
            assert new_codes is not None  # orjson gives only strings that UTF-8 can hold.
            codes += new_codes.tobytes()
            chunk.type, chunk.values = CODES, np.frombuffer(codes, np.int32).take(chunk.values)
        if field.missing != bytes(len(field.missing)):
            chunk.missing = np.frombuffer(field.missing, np.uint8)
        return chunk

"""Records as lines of JSON, for an export and for `shardio cat`."""

import json
from collections.abc import Iterator

import orjson

from shardio.exports.table import ExportTable
from shardio.read.reader import Record


def json_line(record: Record, allow_nan: bool) -> bytes:
    """Returns a record's line. NaN and Infinity are spelled as Python does, or else raise a ValueError."""
    line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if b"null" in line and orjson.loads(line) != record:  # orjson writes NaN and Infinity as null, and json does not.
        return json.dumps(record, ensure_ascii=False, allow_nan=allow_nan, separators=(",", ":")).encode() + b"\n"
    return line


def encode_jsonl(table: ExportTable) -> Iterator[bytes]:
    """Yields the bytes of a file that any JSON parser reads."""
    for records in table.blocks(table.names):
        lines = bytearray()
        for position, record in records.items():
            try:
                lines += json_line(record, allow_nan=False)
            except ValueError:
                name = next(name for name, value in record.items() if orjson.loads(orjson.dumps(value)) != value)
                reason = f"{name!r} holds NaN or Infinity, which JSON cannot hold: export to Parquet"
                raise table.refusal(position, reason) from None
        yield bytes(lines)

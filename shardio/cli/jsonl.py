"""Records as lines of JSON."""

import json
from typing import Any

import orjson


def json_line(record: dict[str, Any]) -> bytes:
    line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if b"null" in line and orjson.loads(line) != record:  # orjson prints NaN and Infinity as null
        return json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
    return line

"""Records that come as Python objects. Each is packed with msgpack at once, so that the caller cannot change it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from shardio.sources.parts import (
    MAX_RECORD_BYTES,
    PART_BYTES,
    TOO_LARGE,
    BadRecord,
    DataPart,
    Layout,
    Parser,
    Place,
    Records,
    group_into_runs,
)

_PACKING_ERRORS = (TypeError, ValueError, OverflowError)
_RECORD_OVERHEAD = 16  # This many bytes are counted for each record, so that a part of tiny ones ends too.


def snapshot(record: Any) -> tuple[Any, int]:
    """A copy of a record in plain values, or a `BadRecord` if there can be none, and its size in bytes."""
    packed = _pack(record)
    return (BadRecord(packed), 0) if isinstance(packed, str) else (_unpack(packed), len(packed))


def object_parts(records: Iterable[Any], source: str, fields: Sequence[str] | None) -> Iterator[DataPart]:
    """Pack records into parts. The values outside `fields` are dropped, so they need not be storable."""
    held: list[bytes | str] = []
    first = size = 0

    def part() -> DataPart:
        data = msgpack.packb(held)
        return DataPart(source, data, len(data), False, _PackedParser(first))

    for record in records:
        if fields and isinstance(record, Mapping):  # The other names stay, for the message about a misspelt one.
            record = {name: value if name in fields else None for name, value in record.items()}
        held.append(_pack(record))
        size += len(held[-1]) + _RECORD_OVERHEAD
        if size >= PART_BYTES:
            yield part()
            held, first, size = [], first + len(held), 0
    if held:
        yield part()


@dataclass(frozen=True)
class _PackedParser(Parser):
    """Parses a list of what `_pack` gave."""

    first: int  # The position of the first record in the source, counted from 0.

    def layout(self) -> Layout:
        return Layout("Python objects")

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        return group_into_runs(
            (BadRecord(item) if isinstance(item, str) else _unpack(item), len(item), Place(source, number, "record"))
            for number, item in enumerate(msgpack.unpackb(data), self.first)
        )


def _pack(record: Any) -> bytes | str:
    """The record's bytes, or else the reason why it cannot be stored."""
    if isinstance(record, BadRecord):
        return record.reason
    try:
        data: bytes = msgpack.packb(record, default=_to_plain_value)
    except _PACKING_ERRORS:
        return _explain_fault(record)
    return data if len(data) <= MAX_RECORD_BYTES else TOO_LARGE


def _unpack(data: bytes) -> Any:
    """The record, or a `BadRecord` if it has a key that is no string, or is nested too deep."""
    try:
        return msgpack.unpackb(data, object_pairs_hook=_require_string_keys, strict_map_key=False)
    except _PACKING_ERRORS:
        pass
    try:
        return BadRecord(_explain_fault(msgpack.unpackb(data, strict_map_key=False, use_list=False)))
    except _PACKING_ERRORS:
        return BadRecord("the record cannot be stored: keys must be strings, and nesting at most 250 deep")


def _explain_fault(record: Any) -> str:
    """Find the field that keeps a record from being stored, by trying each on its own."""
    for name, value in record.items() if isinstance(record, Mapping) else ():
        try:
            data = msgpack.packb({name: value}, default=_to_plain_value)
            msgpack.unpackb(data, object_pairs_hook=_require_string_keys, strict_map_key=False)
        except _PACKING_ERRORS as error:
            is_too_deep = "recursion" in str(error) or not str(error)
            return f"field {name!r} cannot be stored: {'it is nested more than 250 deep' if is_too_deep else error}"
    return f"a record must be a dict, not {type(record).__name__}"


def _to_plain_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # It is an array or a tensor.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, int):
        raise TypeError("an int is beyond 64 bits")
    raise TypeError(f"{type(value).__name__} is no JSON value")


def _require_string_keys(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    if not all(type(key) is str for key, _ in pairs):
        raise TypeError("keys must be strings")
    return dict(pairs)

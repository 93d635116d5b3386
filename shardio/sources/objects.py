"""Records that come as Python objects. They are packed at once, so that the caller cannot change them later."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from shardio.sources.parts import MAX_RECORD, PART_BYTES, TOO_LARGE, BadRecord, Place, Records, group_into_runs

_REFUSALS = (TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class Packed:
    """Parses a list of packed records, with the reason in the place of each that could not be packed."""

    first: int  # the position of the first, from 0 as Python counts

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        return group_into_runs(
            (BadRecord(item) if isinstance(item, str) else _unpack(item), len(item), Place(source, number, "record"))
            for number, item in enumerate(msgpack.unpackb(data), self.first)
        )


def cut(records: Iterable[Any], fields: Sequence[str] | None) -> Iterator[tuple[bytes, Packed]]:
    held: list[bytes | str] = []
    first = size = 0
    for record in records:
        if fields and isinstance(record, Mapping):  # what is left out need not be storable, but its name is of use
            record = {name: value if name in fields else None for name, value in record.items()}
        held.append(_pack(record))
        size += len(held[-1]) + 16
        if size >= PART_BYTES:
            yield msgpack.packb(held), Packed(first)
            held, first, size = [], first + len(held), 0
    if held:
        yield msgpack.packb(held), Packed(first)


def snapshot(record: Any) -> tuple[Any, int]:
    """A copy in plain values, and its size. `BadRecord` if there can be none."""
    packed = _pack(record)
    return (BadRecord(packed), 0) if isinstance(packed, str) else (_unpack(packed), len(packed))


def _pack(record: Any) -> bytes | str:
    try:
        data: bytes = msgpack.packb(record, default=_plain)
    except _REFUSALS:
        return _blame(record)
    return data if len(data) <= MAX_RECORD else TOO_LARGE


def _unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, object_pairs_hook=_string_keys, strict_map_key=False)
    except _REFUSALS:
        pass
    try:
        return BadRecord(_blame(msgpack.unpackb(data, strict_map_key=False, use_list=False)))
    except _REFUSALS:
        return BadRecord("the record cannot be stored: keys must be strings, and nesting at most 250 deep")


def _blame(record: Any) -> str:
    """Why a record cannot be copied."""
    for name, value in record.items() if isinstance(record, Mapping) else ():
        try:
            data = msgpack.packb({name: value}, default=_plain)
            msgpack.unpackb(data, object_pairs_hook=_string_keys, strict_map_key=False)
        except _REFUSALS as error:
            reason = "it is nested more than 250 deep" if "recursion" in str(error) or not str(error) else error
            return f"field {name!r} cannot be stored: {reason}"
    return f"a record must be a dict, not {type(record).__name__}"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(
        "an int is beyond 64 bits" if isinstance(value, int) else f"{type(value).__name__} is no JSON value"
    )


def _string_keys(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    if not all(type(key) is str for key, _ in pairs):
        raise TypeError("keys must be strings")
    return dict(pairs)

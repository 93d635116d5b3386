"""A block: one frame for each column, in a shard, and one page of list lengths, in the index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from shardio.format import frames
from shardio.format.chunk import IS_ABSENT, Array, Chunk, objects
from shardio.format.frames import NO_FRAME, Frame
from shardio.format.schema import ColumnType

_ARRAY_KINDS = {"none": "u", "code": "u", "int": "ui", "float": "f", "bool": "b"}


class Block(NamedTuple):
    """An encoded block, ready for a shard. Both lists follow the dataset's columns."""

    examples: int
    frames: list[Frame]
    lengths: list[Array | None]

    @property
    def size(self) -> int:
        return sum(len(frame.data) for frame in self.frames)


def encode_column(chunk: Chunk) -> Frame:
    value = column_value(chunk)
    return NO_FRAME if value is None else frames.pack(value, arrays=not chunk.type.is_object)


def column_value(chunk: Chunk) -> dict[str, Any] | None:
    """What a column's frame holds. None if no example has the field."""
    if chunk.missing is not None and (chunk.missing == IS_ABSENT).all():
        return None
    values = chunk.values.tolist() if chunk.type.is_object else frames.pack_array(chunk.values)
    value: dict[str, Any] = {"type": str(chunk.type), "values": values}
    for key, flags in (("missing", chunk.missing), ("was_int", chunk.was_int)):
        if flags is not None and flags.any():
            value[key] = frames.pack_array(flags)
    return value


def decode_column(value: Any, type: ColumnType, rows: int, lengths: Array | None) -> Chunk:
    """From an unpacked frame."""
    if value is None:
        if lengths is not None and lengths.any():
            raise ValueError("the index gives lengths to a column that the block does not have")
        return Chunk.absent(rows, type)
    if value["type"] != str(type):
        raise ValueError(f"a frame holds {value['type']!r:.40} where the manifest says {str(type)!r}")
    count = rows if lengths is None else int(lengths.sum())
    shape = (count, type.width) if type.width else (count,)
    chunk = Chunk(type, _values(value["values"], type.item).reshape(shape), lengths)
    if "missing" in value:
        chunk.missing = _flags(value["missing"], "u1", IS_ABSENT).reshape(rows)
    if "was_int" in value:
        chunk.was_int = _flags(value["was_int"], "b1", 1).reshape(shape)
        if type.item != "float" or not (abs(chunk.values[chunk.was_int]) <= 2**53).all():
            raise ValueError("a value is marked as an int and cannot be one")
    return chunk


def _values(stored: Any, item: str) -> Array:
    if item in _ARRAY_KINDS:
        array = frames.unpack_array(stored)
        if array.dtype.kind in _ARRAY_KINDS[item]:
            return array
    elif isinstance(stored, list):
        if set(map(type, stored)) <= {str}:
            return objects(stored)
        if item == "json":
            orjson.dumps(stored)  # raises for what msgpack can hold and JSON cannot
            return objects(stored)
    raise ValueError(f"a frame's values are not of type {item}")


def _flags(stored: Any, name: str, most: int) -> Array:
    array = frames.unpack_array(stored)
    if stored[0] != name or array.view(np.uint8).max(initial=0) > most:
        raise ValueError("a frame has flags that the format does not know")
    return array


def encode_page(lengths: Sequence[Array | None]) -> Frame:
    """For each column: nil, its lengths, or the number of an earlier column that has the same."""
    page: list[Any] = []
    for array in lengths:
        entry = None if array is None else frames.pack_array(array)
        page.append(page.index(entry) if entry is not None and entry in page else entry)
    return frames.pack(page)


def decode_page(page: Any, rows: int, columns: Sequence[int]) -> list[Array]:
    """From an unpacked frame, the lengths of the list columns with these numbers."""
    arrays: dict[int, Array] = {}
    lengths = []
    for column in columns:
        entry = page[column] if column < len(page) else None  # a column that was appended later
        owner = entry if isinstance(entry, int) else column
        if owner not in arrays:
            if entry is not None and page[owner][0] not in ("u1", "u2", "u4"):  # wider ones could wrap their sum
                raise ValueError("a page holds lengths that no block can have")
            stored = np.zeros(rows, np.int64) if entry is None else frames.unpack_array(page[owner]).astype(np.int64)
            arrays[owner] = stored.reshape(rows)
        lengths.append(arrays[owner])
    return lengths

"""The encoding of a block: one frame for each column in a shard, and one page of list lengths in the index."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from shardio.format import frames
from shardio.format.chunk import IS_ABSENT, Array, Chunk, objects
from shardio.format.frames import NO_FRAME, Frame
from shardio.format.schema import MAX_EXACT_INT, ColumnType

_ARRAY_KINDS = {"none": "u", "code": "u", "int": "ui", "float": "f", "bool": "b"}


class Block(NamedTuple):
    """An encoded block, ready for a shard.

    Attributes:
        frames: The frames of the columns that some example has, by rising column number.
        lengths: The lengths of the list columns, by column number.
    """

    examples: int
    frames: dict[int, Frame]
    lengths: dict[int, Array]

    @property
    def size(self) -> int:
        return sum(len(frame.data) for frame in self.frames.values())


def encode_column(chunk: Chunk) -> Frame:
    """One column of a block as a frame, or NO_FRAME if no example has the field."""
    value = column_value(chunk)
    return NO_FRAME if value is None else frames.pack(value, arrays=not chunk.type.is_object)


def column_value(chunk: Chunk) -> dict[str, Any] | None:
    """The msgpack value of a column's frame, or None if no example has the field."""
    # Sparse data has about one frame for each value, and tests on bytes cost far less than calls to numpy.
    missing = b"" if chunk.missing is None else chunk.missing.tobytes()
    if chunk.missing is not None and missing == bytes([IS_ABSENT]) * len(missing):
        return None
    values = chunk.values.tolist() if chunk.type.is_object else frames.pack_array(chunk.values)
    value: dict[str, Any] = {"type": str(chunk.type), "values": values}
    if missing != bytes(len(missing)):
        value["missing"] = ["u1", missing]
    if chunk.was_int is not None and chunk.was_int.any():
        value["was_int"] = frames.pack_array(chunk.was_int)
    return value


def decode_column(value: Any, type: ColumnType, rows: int, lengths: Array | None) -> Chunk:
    """Check the msgpack value of a column's frame, and turn it into a chunk. Call it under `frames.decoding`."""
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
        if type.item != "float" or not (abs(chunk.values[chunk.was_int]) <= MAX_EXACT_INT).all():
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
            orjson.dumps(stored)  # This raises for what msgpack can hold and JSON cannot.
            return objects(stored)
    raise ValueError(f"a frame's values are not of type {item}")


def _flags(stored: Any, name: str, most: int) -> Array:
    """An array of this type whose bytes are at most `most`, which holds if deleting those bytes leaves nothing."""
    array = frames.unpack_array(stored)
    if stored[0] != name or stored[1].translate(None, bytes(range(most + 1))):
        raise ValueError("a frame has flags that the format does not know")
    return array


def encode_page(lengths: Mapping[int, Array], columns: int) -> Frame:
    """A block's page. A column's entry is nil, its lengths, or the number of the first column with the same lengths."""
    page: list[Any] = [None] * columns
    first_by_content: dict[tuple[Any, ...], int] = {}
    first_by_identity: dict[int, int] = {}  # Columns often share one array, which need not be packed again.
    for number in sorted(lengths):
        array = lengths[number]
        if id(array) not in first_by_identity:
            page[number] = frames.pack_array(array)
            first_by_identity[id(array)] = first_by_content.setdefault(tuple(page[number]), number)
        if first_by_identity[id(array)] != number:
            page[number] = first_by_identity[id(array)]
    return frames.pack(page)


def decode_page(page: Any, rows: int, columns: Sequence[int]) -> list[Array]:
    """The lengths of the list columns with these numbers, from the msgpack value of a page.

    Columns with equal lengths share one array.
    """
    arrays: dict[int | None, Array] = {}
    lengths = []
    for column in columns:
        entry = page[column] if column < len(page) else None  # An append may have added the column later.
        owner = entry if entry is None or isinstance(entry, int) else column
        if owner not in arrays:
            arrays[owner] = np.zeros(rows, np.int64) if owner is None else _lengths(page[owner]).reshape(rows)
        lengths.append(arrays[owner])
    return lengths


def _lengths(stored: Any) -> Array:
    if stored[0] not in ("u1", "u2", "u4"):  # The sum of wider ones could overflow.
        raise ValueError("a page holds lengths that no block can have")
    return frames.unpack_array(stored).astype(np.int64)

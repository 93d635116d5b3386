"""A block: one frame for each column, in a shard, and one page of list lengths, in the index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardio.format import frames
from shardio.format.chunk import IS_ABSENT, Array, Chunk, objects
from shardio.format.frames import NO_FRAME, Frame
from shardio.format.schema import Type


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


def decode_column(value: Any, type: Type, rows: int, lengths: Array | None) -> Chunk:
    """From an unpacked frame."""
    if value is None:
        return Chunk.absent(rows, type)
    if value["type"] != str(type) or type.is_list != (lengths is not None):
        raise ValueError(f"a frame holds {value['type']!r} where the manifest says {str(type)!r}")
    count = rows if lengths is None else int(lengths.sum())
    shape = (count, type.width) if type.width else (count,)
    values = objects(value["values"]) if type.is_object else frames.unpack_array(value["values"])
    chunk = Chunk(type, values.reshape(shape), lengths)
    if "missing" in value:
        chunk.missing = frames.unpack_array(value["missing"]).reshape(rows)
    if "was_int" in value:
        chunk.was_int = frames.unpack_array(value["was_int"]).astype(bool).reshape(shape)
    return chunk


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
            stored = np.zeros(rows, np.int64) if entry is None else frames.unpack_counts(page[owner])
            arrays[owner] = stored.reshape(rows)
        lengths.append(arrays[owner])
    return lengths

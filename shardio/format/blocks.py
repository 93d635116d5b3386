"""The encoding of a block: one frame for each column in a shard, and one page of list lengths in the index."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import orjson

from shardio.format import frames
from shardio.format.chunk import IS_ABSENT, Array, Chunk, concat, objects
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


def decode_columns(values: Sequence[Any], type: ColumnType, rows: Sequence[int], lengths: Array | None) -> Chunk:
    """Check the msgpack values of one column's frames in some blocks, and join them. Call it under `frames.decoding`.

    `rows` has the examples in each block, and `lengths` those of a list column in all blocks, end to end.
    """
    chunks = []
    first = first_row = 0
    for _, run in groupby(values, lambda value: None if value is None else tuple(value)):
        alike = list(run)
        own_rows = rows[first : first + len(alike)]
        own_lengths = None if lengths is None else lengths[first_row : first_row + sum(own_rows)]
        chunks.append(_decode_alike(alike, type, own_rows, own_lengths))
        first, first_row = first + len(alike), first_row + sum(own_rows)
    return concat(chunks)


def _decode_alike(values: Sequence[Any], type: ColumnType, rows: Sequence[int], lengths: Array | None) -> Chunk:
    """Decode frames that all have the same keys, with a few calls to numpy for all of them together."""
    if values[0] is None:
        if lengths is not None and lengths.any():
            raise ValueError("the index gives lengths to a column that the block does not have")
        return Chunk.absent(sum(rows), type)
    type_name = str(type)
    for value in values:
        if value["type"] != type_name:
            raise ValueError(f"a frame holds {value['type']!r:.40} where the manifest says {type_name!r}")
    sizes = rows if lengths is None else np.add.reduceat(lengths, [0, *accumulate(rows[:-1])]).tolist()
    shape = (sum(sizes), type.width) if type.width else (sum(sizes),)
    if type.width:
        sizes = [size * type.width for size in sizes]

    chunk = Chunk(type, _values([value["values"] for value in values], sizes, type.item).reshape(shape), lengths)
    if "missing" in values[0]:
        chunk.missing = _flags([value["missing"] for value in values], rows, "u1", IS_ABSENT)
    if "was_int" in values[0]:
        chunk.was_int = _flags([value["was_int"] for value in values], sizes, "b1", 1).reshape(shape)
        if type.item != "float" or not (abs(chunk.values[chunk.was_int]) <= MAX_EXACT_INT).all():
            raise ValueError("a value is marked as an int and cannot be one")
    return chunk


def _values(stored: list[Any], sizes: Sequence[int], item: str) -> Array:
    if item in _ARRAY_KINDS:
        if all(name[0] in _ARRAY_KINDS[item] for name, _ in stored):
            return frames.unpack_arrays(stored, sizes)
    elif set(map(type, stored)) == {list}:
        if list(map(len, stored)) != list(sizes):
            raise ValueError("a frame does not have as many values as the index gives it")
        items = list(chain.from_iterable(stored))
        if set(map(type, items)) <= {str}:
            return objects(items)
        if item == "json":
            for values in stored:
                orjson.dumps(values)  # This raises for what msgpack can hold and JSON cannot.
            return objects(items)
    raise ValueError(f"a frame's values are not of type {item}")


def _flags(stored: list[Any], sizes: Sequence[int], name: str, most: int) -> Array:
    """Arrays of this type whose bytes are at most `most`, which holds if deleting those bytes leaves nothing."""
    flags = frames.unpack_arrays(stored, sizes)
    for own_name, data in stored:
        if own_name != name or data.translate(None, bytes(range(most + 1))):
            raise ValueError("a frame has flags that the format does not know")
    return flags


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


def decode_pages(pages: Sequence[Any], rows: Sequence[int], columns: Sequence[int]) -> list[Array]:
    """The lengths of the list columns with these numbers, end to end, from the msgpack values of some pages.

    Columns with equal lengths share one array.
    """
    arrays: dict[tuple[int | None, ...], Array] = {}
    lengths = []
    for column in columns:
        owners = tuple([_owner(page, column) for page in pages])
        if owners not in arrays:
            stored = [
                ("u1", bytes(size)) if owner is None else page[owner]
                for page, size, owner in zip(pages, rows, owners, strict=True)
            ]
            if any(name not in ("u1", "u2", "u4") for name, _ in stored):  # The sum of wider ones could overflow.
                raise ValueError("a page holds lengths that no block can have")
            arrays[owners] = frames.unpack_arrays(stored, rows).astype(np.int64)
        lengths.append(arrays[owners])
    return lengths


def _owner(page: Any, column: int) -> int | None:
    """The column whose entry in a page has this column's lengths, or None if they are all 0."""
    entry = page[column] if column < len(page) else None  # An append may have added the column later.
    return entry if entry is None or isinstance(entry, int) else column

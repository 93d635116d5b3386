"""One column of a run of examples, in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.format.schema import JSON, NULL, STRINGS, ColumnType

Array = NDArray[Any]
IS_NULL, IS_ABSENT = 1, 2


class Absent:
    """The type of `ABSENT`."""


ABSENT = Absent()  # stands for a field that a record does not have


@dataclass(slots=True)
class Chunk:
    """`values` has one entry for each row of a scalar column, and the rows' items end to end for a list column."""

    type: ColumnType
    values: Array
    lengths: Array | None = None  # of each row, for lists
    missing: Array | None = None  # 0, IS_NULL or IS_ABSENT for each row; None if all are there
    was_int: Array | None = None  # which float values were written as ints; None if none was

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    @classmethod
    def blank(cls, type: ColumnType, rows: int, missing: Array | None) -> "Chunk":
        """Rows that hold nothing: empty lists, or the placeholders of missing fields."""
        count = 0 if type.is_list else rows
        dtype = object if type.is_object else {"float": np.float32, "bool": bool}.get(type.item, np.uint8)
        values = np.zeros((count, type.width) if type.width else count, dtype)
        return cls(type, values, np.zeros(rows, np.int64) if type.is_list else None, missing)

    @classmethod
    def absent(cls, rows: int, type: ColumnType = NULL) -> "Chunk":
        return cls.blank(type, rows, np.full(rows, IS_ABSENT, np.uint8))

    def starts(self) -> Array:
        """Where each row of a list column begins in `values`."""
        assert self.lengths is not None
        starts: Array = self.lengths.cumsum() - self.lengths
        return starts

    def cut(self, bounds: Sequence[int]) -> list["Chunk"]:
        """Views of the rows between each two neighbouring bounds."""
        at = bounds if self.lengths is None else np.append(0, self.lengths.cumsum())[list(bounds)].tolist()
        return [
            self._select(slice(*rows), slice(*items))
            for rows, items in zip(pairwise(bounds), pairwise(at), strict=True)
        ]

    def take(self, rows: Array) -> "Chunk":
        return self._select(rows, rows if self.lengths is None else ranges(self.starts()[rows], self.lengths[rows]))

    def _select(self, rows: Array | slice, items: Array | slice) -> "Chunk":
        return Chunk(
            self.type,
            self.values[items],
            None if self.lengths is None else self.lengths[rows],
            None if self.missing is None else self.missing[rows],
            None if self.was_int is None else self.was_int[items],
        )

    def to_python(self, words: Array | None = None, absent: Any = ABSENT) -> list[Any]:
        """Each row as it was written, or `absent`. Codes become `words` if those are given."""
        values = self.values if words is None or self.type.item != "code" else words[self.values]
        if self.was_int is not None:
            values = values.astype(object)
            values[self.was_int] = self.values[self.was_int].astype(np.int64)
        rows: list[Any] = values.tolist() if self.lengths is None else _lists(values, self.lengths.tolist())
        if self.missing is not None:
            for row in np.flatnonzero(self.missing).tolist():
                rows[row] = None if self.missing[row] == IS_NULL else absent
        return rows

    def cast(self, type: ColumnType, words: Array | None = None) -> "Chunk":
        """The same rows under a type that `join` gave. `words` spells out codes."""
        if type == self.type:
            return self
        if self.type.item == "none" and (type.is_list or not self.type.is_list):
            return Chunk.blank(type, len(self), self.missing)
        if type == STRINGS:
            assert words is not None
            return replace(self, type=type, values=words[self.values])
        if type == JSON:
            rows = replace(self, missing=None).to_python(words)
            return Chunk(JSON, objects(rows), None, self.missing)
        return replace(self, type=type, values=self.values.astype(np.float64), was_int=np.ones(self.values.shape, bool))

    def fits_float(self) -> bool:
        """Whether these values would survive as floats."""
        return (
            self.type.item != "int" or not self.values.size or max(-int(self.values.min()), self.values.max()) <= 2**53
        )


def _lists(values: Array, lengths: list[int]) -> list[Any]:
    if lengths and lengths.count(lengths[0]) == len(lengths):  # as in most batches from buckets
        rows: list[Any] = values.reshape(len(lengths), lengths[0], *values.shape[1:]).tolist()
        return rows
    items = values.tolist()
    return [items[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def concat(chunks: Sequence[Chunk]) -> Chunk:
    """Join chunks of one type."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    joined = Chunk(first.type, np.concatenate([chunk.values for chunk in chunks]))
    if first.lengths is not None:
        joined.lengths = np.concatenate([chunk.lengths for chunk in chunks if chunk.lengths is not None])
    if any(chunk.missing is not None for chunk in chunks):
        joined.missing = np.concatenate(
            [np.zeros(len(c), np.uint8) if c.missing is None else c.missing for c in chunks]
        )
    if any(chunk.was_int is not None for chunk in chunks):
        flags = [np.zeros(c.values.shape, bool) if c.was_int is None else c.was_int for c in chunks]
        joined.was_int = np.concatenate(flags)
    return joined


def ranges(starts: Array, lengths: Array) -> Array:
    """All of range(start, start + length), for each pair in turn."""
    ends = lengths.cumsum()
    positions: Array = (starts + lengths - ends).repeat(lengths)
    positions += np.arange(len(positions))
    return positions


def objects(items: Sequence[Any]) -> Array:
    """A flat array of Python objects; np.array would look inside nested lists."""
    return np.fromiter(items, object, len(items))


def fill(records: Sequence[dict[str, Any]], name: str, chunk: Chunk, words: Array | None = None) -> None:
    """Set one field of each record from a chunk."""
    for record, value in zip(records, chunk.to_python(words), strict=True):
        if value is not ABSENT:
            record[name] = value

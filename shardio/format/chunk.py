"""`Chunk`: one column of some examples, held in flat arrays. Writers and readers both work on chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio import kernels
from shardio.format.schema import JSON, LABEL_PAD, MAX_EXACT_INT, NULL, STRINGS, ColumnType
from shardio.kernels import reference

Array = NDArray[Any]
IS_NULL, IS_ABSENT = 1, 2


class Absent:
    """The type of `ABSENT`."""


ABSENT = Absent()  # This stands for a field that a record does not have.


@dataclass(slots=True)
class Chunk:
    """One column of consecutive examples, which are its rows.

    Attributes:
        values: One entry for each row, or in a list column the items of all rows, end to end. A row whose field is
            null or absent has a placeholder here, or in a list column no items.
        lengths: In a list column, the number of items in each row.
        missing: For each row 0, IS_NULL or IS_ABSENT. It may be None if no row is missing.
        was_int: In a float column, which values were written as ints. It may be None if none was.
    """

    type: ColumnType
    values: Array
    lengths: Array | None = None
    missing: Array | None = None
    was_int: Array | None = None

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
        """Rows that all lack the field."""
        return cls.blank(type, rows, np.full(rows, IS_ABSENT, np.uint8))

    def starts(self) -> Array:
        """Where each row of a list column begins in `values`."""
        assert self.lengths is not None
        return bounds_of(self.lengths)[:-1]

    def cut(self, bounds: Sequence[int]) -> Iterator["Chunk"]:
        """Views of the rows between each two neighbouring bounds, which are made as they are asked for."""
        item_bounds = bounds if self.lengths is None else bounds_of(self.lengths)[list(bounds)].tolist()
        return map(self.select, map(slice, bounds, bounds[1:]), map(slice, item_bounds, item_bounds[1:]))

    def take(self, rows: Array) -> "Chunk":
        """A copy of these rows, in this order."""
        items = rows if self.lengths is None else kernels.ranges(self.starts()[rows], self.lengths[rows])
        return self.select(rows, items)

    def spread(self, rows: Array, count: int) -> "Chunk":
        """A chunk of `count` rows that has this one's at the rising positions `rows`. The others lack the field."""
        missing = np.full(count, IS_ABSENT, np.uint8)
        missing[rows] = 0 if self.missing is None else self.missing
        if self.lengths is not None:
            return replace(self, lengths=_scatter(self.lengths, rows, count), missing=missing)
        was_int = None if self.was_int is None else _scatter(self.was_int, rows, count)
        return Chunk(self.type, _scatter(self.values, rows, count), None, missing, was_int)

    def present_rows(self) -> Array:
        """The positions of the rows that have the field, be it null."""
        return np.arange(len(self)) if self.missing is None else (self.missing != IS_ABSENT).nonzero()[0]

    def filled_values(self) -> Array:
        """The values, without the placeholders of rows whose field is null or absent."""
        return self.values if self.missing is None or self.type.is_list else self.values[self.missing == 0]

    def count_ids(self, size: int) -> Array:
        """How often each int from 0 to `size - 1` occurs."""
        values = self.filled_values()
        return np.bincount(values[(values >= 0) & (values < size)], minlength=size)

    def with_filled_values(self, type: ColumnType, values: Array) -> "Chunk":
        """The same rows, with these values of this type in place of `filled_values`. Placeholders become 0."""
        if self.missing is not None and not self.type.is_list:
            values = _scatter(values, np.flatnonzero(self.missing == 0), len(self))
        return Chunk(type, values, self.lengths, self.missing)

    def select(self, rows: Array | slice, items: Array | slice) -> "Chunk":
        """Some rows, given with their entries in `values`. Slices give views."""
        return Chunk(
            self.type,
            self.values[items],
            None if self.lengths is None else self.lengths[rows],
            None if self.missing is None else self.missing[rows],
            None if self.was_int is None else self.was_int[items],
        )

    def to_python(self, words: Array | None = None, absent: Any = ABSENT) -> list[Any]:
        """Each row as it was written, or `absent` if it lacks the field. Codes are looked up in `words`, if given."""
        values = self.values if words is None or self.type.item != "code" else words[self.values]
        if self.was_int is not None:
            values = values.astype(object)
            values[self.was_int] = self.values[self.was_int].astype(np.int64)
        rows: list[Any] = values.tolist() if self.lengths is None else _lists(values, self.lengths)
        if self.missing is not None:
            for row in np.flatnonzero(self.missing).tolist():
                rows[row] = None if self.missing[row] == IS_NULL else absent
        return rows

    def cast(self, type: ColumnType, words: Array | None = None) -> "Chunk":
        """The same rows under a wider type that `schema.join` gave. `words` holds the strings of any codes."""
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
        """Whether casting to floats would leave every value exact."""
        if self.type.item != "int" or not self.values.size:
            return True
        return max(-int(self.values.min()), int(self.values.max())) <= MAX_EXACT_INT


def _scatter(values: Array, positions: Array, count: int) -> Array:
    array = np.zeros(count, values.dtype)
    array[positions] = values
    return array


def _lists(values: Array, lengths: Array) -> list[Any]:
    if values.ndim > 1 or values.dtype.hasobject:  # The kernel makes only lists of numbers.
        return reference.make_lists(values, lengths)
    return kernels.make_lists(values, lengths)


def marks_ignored_items(values: Array) -> bool:
    """Whether some ints use -100 for "no label", as opposed to holding it among other negative numbers."""
    below = values[values < -1]
    return bool(below.size and (below == LABEL_PAD).all())


def bounds_of(sizes: Array) -> Array:
    """Where each of some runs begins if they lie end to end, and last where they all end."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=bounds[1:])
    return bounds


def group_by_size(sizes: Array, target: float) -> Iterator[tuple[int, int]]:
    """The (start, stop) of groups of neighbours that hold about `target` each. A group's last item may overshoot."""
    group_numbers = (sizes.cumsum() - sizes) // target
    starts = np.flatnonzero(np.diff(group_numbers, prepend=-1))
    return pairwise([*starts.tolist(), len(sizes)])


def gather(values: Array, starts: Array, lengths: Array) -> Array:
    """Some rows of a list column's values, end to end."""
    rows = np.empty((lengths.sum(), *values.shape[1:]), values.dtype)
    gather_rows = reference.gather_rows if values.dtype.hasobject else kernels.gather_rows
    gather_rows(values, starts, lengths, rows)
    return rows


def concat(chunks: Sequence[Chunk]) -> Chunk:
    """Join chunks of one type."""
    if len(chunks) == 1:
        return chunks[0]
    return _with_joined_values(chunks, np.concatenate([chunk.values for chunk in chunks]))


def concat_one_by_one(chunks: Iterable[Chunk], size: int) -> Chunk:
    """Like `concat`, for chunks that are made on demand and have `size` values in all.

    Each chunk's values are copied while they are in the CPU's cache, and their memory then serves the next chunk.
    """
    taken: list[Chunk] = []
    values, filled = np.empty(0), 0
    for chunk in chunks:
        if not taken:
            values = np.empty((size, *chunk.values.shape[1:]), chunk.values.dtype)
        elif not np.can_cast(chunk.values.dtype, values.dtype):
            narrow, values = values, np.empty(values.shape, np.promote_types(values.dtype, chunk.values.dtype))
            values[:filled] = narrow[:filled]
        start, filled = filled, filled + len(chunk.values)
        values[start:filled] = chunk.values
        chunk.values = values[start:filled]
        taken.append(chunk)
    return _with_joined_values(taken, values[:filled])


def _with_joined_values(chunks: Sequence[Chunk], values: Array) -> Chunk:
    joined = Chunk(chunks[0].type, values)
    if chunks[0].lengths is not None:
        joined.lengths = np.concatenate([chunk.lengths for chunk in chunks if chunk.lengths is not None])
    if any(chunk.missing is not None for chunk in chunks):
        joined.missing = np.concatenate(
            [np.zeros(len(c), np.uint8) if c.missing is None else c.missing for c in chunks]
        )
    if any(chunk.was_int is not None for chunk in chunks):
        flags = [np.zeros(c.values.shape, bool) if c.was_int is None else c.was_int for c in chunks]
        joined.was_int = np.concatenate(flags)
    return joined


def objects(items: Sequence[Any]) -> Array:
    """A flat array of Python objects. `np.array` would turn nested lists into further dimensions."""
    return np.fromiter(items, object, len(items))

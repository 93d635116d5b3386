"""Pad many batches at once, with one gather for each column and no Python step for each example."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from shardio.format.chunk import Array, Chunk, ranges
from shardio.format.schema import Type, is_aligned_name
from shardio.plan.options import PadTo, widen

_GROUP_VALUES = 1 << 17  # padded at once: enough to hide numpy's overhead, few enough to stay in the CPU's cache
_DTYPES = {"float": np.float32, "bool": np.bool_}


class Field(NamedTuple):
    """A column as it is delivered."""

    type: Type
    pad: float = 0
    optional: bool = False

    @property
    def is_tensor(self) -> bool:
        """A single number that may be missing has no place in a tensor; a missing list is an empty one."""
        return not self.type.is_object and (self.type.is_list or not (self.optional or self.type.item == "none"))


class Spans(NamedTuple):
    """Where each row's items are in a column's values."""

    starts: Array
    lengths: Array


@dataclass
class Rows:
    """Examples in order of delivery: some `rows` of decoded `chunks`. Columns of equal lengths share their spans."""

    chunks: Mapping[str, Chunk]
    spans: dict[str, Spans]
    rows: Array
    ids: Array | None
    filler: Array

    @classmethod
    def of(cls, chunks: Mapping[str, Chunk], rows: Array, ids: Array | None, filler: Array) -> "Rows":
        lists = {name: chunk.lengths for name, chunk in chunks.items() if chunk.lengths is not None}
        spans: dict[str, Spans] = {}
        for name, lengths in lists.items():
            twin = next((other for other in spans if np.array_equal(lists[other], lengths)), None)
            spans[name] = Spans(chunks[name].starts()[rows], lengths[rows]) if twin is None else spans[twin]
        return cls(chunks, spans, rows, ids, filler)

    def truncate(self, full: Array, limit: int) -> None:
        """Cut the rows whose `full` length is over the limit, in every column that is as long, so tags stay aligned."""
        for spans in self.spans.values():
            spans.lengths[(spans.lengths == full) & (full > limit)] = limit

    def cells(self, sizes: Array) -> Array:
        """About how many values each batch holds once it is padded."""
        starts, cells = sizes.cumsum() - sizes, sizes * len(self.chunks)
        for name, spans in self.spans.items():
            cells += sizes * np.maximum.reduceat(spans.lengths, starts) * max(self.chunks[name].type.width, 1)
        return cells

    def groups(self, sizes: Array) -> Iterator[tuple["Rows", Array]]:
        """Runs of whole batches, each with its batches' sizes, that are worth converting at once."""
        bounds, cost = np.append(0, sizes.cumsum()), self.cells(sizes)
        firsts = np.unique((cost.cumsum() - cost) // _GROUP_VALUES, return_index=True)[1]
        for first, last in pairwise([*firsts.tolist(), len(sizes)]):
            yield self.select(slice(bounds[first], bounds[last])), sizes[first:last]

    def select(self, which: Array | slice) -> "Rows":
        cut = {id(spans): Spans(spans.starts[which], spans.lengths[which]) for spans in self.spans.values()}
        shared = {name: cut[id(spans)] for name, spans in self.spans.items()}
        return Rows(
            self.chunks, shared, self.rows[which], None if self.ids is None else self.ids[which], self.filler[which]
        )

    def column(self, name: str) -> Chunk:
        """One column of just these rows."""
        chunk = self.chunks[name]
        if name not in self.spans:
            return chunk.take(self.rows)
        missing = None if chunk.missing is None else chunk.missing[self.rows]
        return Chunk(chunk.type, chunk.values[ranges(*self.spans[name])], self.spans[name].lengths, missing)


class Padded(NamedTuple):
    """One column of several batches. Batch i is `data[bounds[i]:bounds[i + 1]]`, in `shapes[i]` if it is a list's."""

    data: Any  # an array, a tensor or a list
    bounds: list[int]
    shapes: list[tuple[int, ...]] | None = None


def pad(
    rows: Rows, sizes: Array, fields: Mapping[str, Field], main: str | None, pad_to: PadTo, batch_first: bool
) -> dict[str, Padded]:
    """Pad `rows`, in batches of `sizes`. `main` is the column that lengths follow."""
    ends = sizes.cumsum()
    bounds = [0, *ends.tolist()]
    longest = {id(spans): np.maximum.reduceat(spans.lengths, ends - sizes) for spans in rows.spans.values()}
    grids: dict[tuple[int, bool], _Grid] = {}
    padded = {}
    for name, field in fields.items():
        chunk, dtype = rows.chunks[name], _DTYPES.get(field.type.item, np.int64)
        if not field.is_tensor:
            padded[name] = Padded(rows.column(name).to_python(absent=None), bounds)
        elif name not in rows.spans:
            padded[name] = Padded(chunk.values[rows.rows].astype(dtype, copy=False), bounds)
        else:
            spans = rows.spans[name]
            # Tags that some examples lack must still be as wide as their tokens.
            follows = field.optional and main in rows.spans and is_aligned_name(name)
            if (key := (id(spans), follows)) not in grids:
                least = np.maximum(longest[id(spans)], longest[id(rows.spans[main or ""])] if follows else 0)
                grids[key] = _Grid(spans, sizes, widen(least, pad_to))
            padded[name] = grids[key].fill(chunk.values, dtype, field.pad, batch_first)
    return padded


class _Grid:
    """For each cell of some padded batches, the item that goes there."""

    def __init__(self, spans: Spans, sizes: Array, widths: Array) -> None:
        cells = widths.repeat(sizes)
        gaps = cells - spans.lengths
        self._items = ranges(spans.starts, cells)  # these run on past a row's end; `_gaps` are painted over
        self._gaps = ranges(cells.cumsum() - gaps, gaps)
        self._bounds = [0, *(sizes * widths).cumsum().tolist()]
        self._shapes = list(zip(sizes.tolist(), widths.tolist(), strict=True))

    def fill(self, values: Array, dtype: Any, pad: float, batch_first: bool) -> Padded:
        item = values.shape[1:]
        if len(values):
            data = values.take(self._items, axis=0, mode="clip").astype(dtype, copy=False)
        else:
            data = np.empty((len(self._items), *item), dtype)
        data[self._gaps] = pad
        shapes: list[tuple[int, ...]] = [shape + item for shape in self._shapes] if item else list(self._shapes)
        if not batch_first:
            for (start, stop), shape in zip(pairwise(self._bounds), shapes, strict=True):
                turned = data[start:stop].reshape(shape).swapaxes(0, 1)
                data[start:stop] = turned.reshape(prod(shape[:2]), *item)
            shapes = [(width, size, *item) for size, width in self._shapes]
        return Padded(data, self._bounds, shapes)

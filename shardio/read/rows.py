"""Decoded examples in order of delivery, still in their window's flat arrays."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardio.format.chunk import Array, Chunk, objects, ranges
from shardio.format.schema import JSON


class Spans(NamedTuple):
    """Where each row's items are in a column's values."""

    starts: Array
    lengths: Array


class Origins(NamedTuple):
    """Each row's stored position, its member of a mixture, and which of the epoch's copies of that example it is."""

    ids: Array
    sources: Array
    copies: Array

    def select(self, which: Array | slice) -> "Origins":
        return Origins(self.ids[which], self.sources[which], self.copies[which])


@dataclass
class Rows:
    """Some `rows` of `chunks`. Columns of equal lengths share their spans, and so the work of padding."""

    chunks: Mapping[str, Chunk]
    spans: dict[str, Spans]
    rows: Array
    origins: Origins
    filler: bool
    repeats: bool  # whether some row of the chunks comes more than once

    @classmethod
    def of(cls, chunks: Mapping[str, Chunk], rows: Array, origins: Origins, filler: bool) -> "Rows":
        lists = {name: chunk.lengths for name, chunk in chunks.items() if chunk.lengths is not None}
        spans: dict[str, Spans] = {}
        for name, lengths in lists.items():
            twin = next((other for other in spans if np.array_equal(lists[other], lengths)), None)
            spans[name] = Spans(chunks[name].starts().take(rows), lengths.take(rows)) if twin is None else spans[twin]
        return cls(chunks, spans, rows, origins, filler, bool(origins.copies.any()))

    def truncate(self, full: Array, limit: int) -> None:
        """Cut the rows whose `full` length is over the limit, in every column that is as long, so tags stay aligned."""
        for spans in self.spans.values():
            spans.lengths[(spans.lengths == full) & (full > limit)] = limit

    def cells(self, sizes: Array, packed: Array | None = None) -> Array:
        """About how many values each batch holds once it is padded, or packed into so many cells."""
        starts, cells = sizes.cumsum() - sizes, sizes * len(self.chunks)
        for name, spans in self.spans.items():
            area = sizes * np.maximum.reduceat(spans.lengths, starts) if packed is None else packed
            cells += area * max(self.chunks[name].type.width, 1)
        return cells

    def groups(self, sizes: Array, cells: Array, most: int) -> Iterator[tuple["Rows", Array]]:
        """Runs of whole batches, each with its batches' sizes, of about `most` cells."""
        bounds = np.append(0, sizes.cumsum())
        firsts = np.unique((cells.cumsum() - cells) // most, return_index=True)[1]
        for first, last in pairwise([*firsts.tolist(), len(sizes)]):
            yield self.select(slice(bounds[first], bounds[last])), sizes[first:last]

    def select(self, which: Array | slice) -> "Rows":
        cut = {id(spans): Spans(spans.starts[which], spans.lengths[which]) for spans in self.spans.values()}
        shared = {name: cut[id(spans)] for name, spans in self.spans.items()}
        return Rows(self.chunks, shared, self.rows[which], self.origins.select(which), self.filler, self.repeats)

    def column(self, name: str) -> Chunk:
        """One column of just these rows."""
        chunk = self.chunks[name]
        if name not in self.spans:
            chunk = chunk.take(self.rows)
            if self.repeats and chunk.type == JSON:  # a transform may change one copy in place
                chunk.values = objects(list(map(deepcopy, chunk.values)))
            return chunk
        missing = None if chunk.missing is None else chunk.missing[self.rows]
        spans = self.spans[name]
        return Chunk(chunk.type, chunk.values.take(ranges(*spans), axis=0), spans.lengths, missing)

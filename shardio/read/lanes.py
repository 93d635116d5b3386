"""A column as one long text, read at many places side by side."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardio.errors import UsageError
from shardio.format.chunk import Array, ranges
from shardio.format.schema import CODES, INTS, STRINGS
from shardio.format.vocab import Vocab
from shardio.read import ids
from shardio.read.fetch import BlockRequest, fetch_ahead
from shardio.read.fields import Conversion
from shardio.read.opened import OpenSubset
from shardio.read.vocabs import Vocabs

_STRETCH = 1024  # tokens of a lane that are cut at once
_DECODE = 32  # blocks to a call


class Text:
    """The ids of one column, example after example. Opening reads the index alone."""

    def __init__(self, data: OpenSubset, name: str | None, vocab: Mapping[str, Vocab] | None) -> None:
        store = data.store
        name = store.length_column() if name is None else name
        if name is None:
            raise UsageError(f"{store.folder.label} has no column of lists, so it has no tokens")
        (column,) = store.select([name])
        if column.type not in (CODES, INTS, STRINGS):
            raise UsageError(f"column {name!r} holds {column.type.describe()}, and tokens are lists of strings or ints")
        self.store, self._data, self.column = store, data, column
        self.given = ids.given_vocabs(store, [column], vocab, ())
        self.vocab = Vocabs(store, self.given)
        if column.type == STRINGS and not self.given:
            raise UsageError(f"column {name!r} has too many distinct strings for a vocabulary of its own: give vocab")
        self._conversion = Conversion.of(store, column, self.given.get(name), raw=False, ignore_unseen=False)
        counts = data.items(name)
        self.tokens = int(counts.sum())
        blocks = np.flatnonzero(counts)
        self._blocks = np.append(blocks, blocks[:1])  # the first token follows the last
        self._starts = np.append(0, counts[self._blocks].cumsum())

    def warn_of_other_ids(self) -> None:
        if self.column.type == CODES:
            ids.warn_of_other_ids(self.store, self.vocab, [self.column.name], self.given)

    def fingerprint(self) -> dict[str, Any]:
        """All that the ids depend on, in plain JSON."""
        name = self.column.name
        words = ids.digest(self.given[name]) if ids.changed(self.store, self.given) else None
        return {"dataset": self.store.manifest.digest, "subset": self._data.subset.key, "column": name, "vocab": words}

    def windows(self, firsts: Array, start: int, stop: int, width: int) -> Iterator[Array]:
        """Steps `start` to `stop` of the lanes that begin at the tokens `firsts`, as [lanes, width + 1] views.

        The extra token is the first of the next window. Only the blocks under the current stretch are held.
        """
        block = self.tokens // (len(self._blocks) - 1)
        stretch = max(min(block, _STRETCH) // width, 1) * width
        leg = max(block // stretch, 1) * stretch  # takes every lane about one block further

        def wants(at: int) -> list[BlockRequest]:
            blocks = np.unique(self._under(firsts + at, min(leg, stop - at) + 1)[0])
            if at > start:
                blocks = np.setdiff1d(blocks, self._under(firsts + at, 1)[0])
            return [BlockRequest(self.store, blocks, [self.column.name])]

        held: dict[int, Array] = {}
        for job, _ in fetch_ahead(range(start, stop, leg), wants):
            for at in range(job, min(job + leg, stop), stretch):
                steps = min(stretch, stop - at)
                tokens = self._cut(firsts + at, steps + 1, held)
                yield from (tokens[:, step : step + width + 1] for step in range(0, steps, width))

    def _under(self, firsts: Array, length: int) -> tuple[Array, Array, Array]:
        """The pieces that make up `length` tokens from each of `firsts`: their blocks, and start and stop in those."""
        lows = self._starts.searchsorted(firsts, "right") - 1
        counts = self._starts.searchsorted(firsts + length) - lows
        slots = ranges(lows, counts)
        offsets = firsts.repeat(counts) - self._starts[slots]
        return self._blocks[slots], np.maximum(offsets, 0), offsets + length

    def _cut(self, firsts: Array, length: int, held: dict[int, Array]) -> Array:
        """A row of ids from each of `firsts`. `held` has the decoded blocks of one call for the next."""
        blocks, starts, stops = (each.tolist() for each in self._under(firsts, length))
        for block in held.keys() - blocks:
            del held[block]
        new = sorted(set(blocks) - held.keys())
        for at in range(0, len(new), _DECODE):
            held.update(self._decode(np.array(new[at : at + _DECODE])))
        pieces = [held[block][start:stop] for block, start, stop in zip(blocks, starts, stops, strict=True)]
        return np.concatenate(pieces).reshape(len(firsts), length)

    def _decode(self, blocks: Array) -> Iterator[tuple[int, Array]]:
        store, name = self.store, self.column.name
        for block, chunk in zip(blocks.tolist(), store.chunks(blocks, name, store.pages(blocks, [name])), strict=True):
            kept = chunk if self._data.is_whole else chunk.take(self._data.rows(block))
            yield block, self._conversion.apply(store, kept).values

"""Reads a column as one long text, at many places side by side. `TokenStream` is built on it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shardio.errors import UsageError
from shardio.format.chunk import Array, bounds_of
from shardio.format.schema import CODES, INTS, STRINGS
from shardio.format.vocab import Vocab
from shardio.kernels import ranges
from shardio.read import ids
from shardio.read.columns import Conversion
from shardio.read.fetch import BlockRequest, fetch_ahead
from shardio.read.store import Vocabs
from shardio.read.subset import OpenSubset

_TOKENS_PER_COPY = 1024  # About this many tokens of each lane are copied out of their blocks at once.
_BLOCKS_PER_DECODE = 32


class _BlockSlices(NamedTuple):
    """Pieces of the text: the block that each is in, and its start and stop in that block's tokens."""

    blocks: Array
    starts: Array
    stops: Array


class TokenText:
    """The ids of one column, example after example. Opening it reads only the index.

    Attributes:
        tokens: The length of the text.
        given: The user's vocabulary for the column, if there is one.
        vocab: The vocabularies in use.
    """

    def __init__(self, data: OpenSubset, name: str | None, vocab: Mapping[str, Vocab] | None) -> None:
        self.data = data
        store = self.store = data.store
        if name is None:
            name = store.length_column()
        if name is None:
            raise UsageError(f"{store.folder.label} has no column of lists, so it has no tokens")
        (column,) = store.select([name])
        if column.type not in (CODES, INTS, STRINGS):
            raise UsageError(f"column {name!r} holds {column.type.describe()}, and tokens are lists of strings or ints")
        self.column = column
        self.given = ids.given_vocabs(store, [column], ids.check_vocabs(vocab), raw=())
        self.vocab = Vocabs(store, self.given)
        if column.type == STRINGS and not self.given:
            raise UsageError(f"column {name!r} has too many distinct strings for a vocabulary of its own: give vocab")
        self._conversion = Conversion.of(store, column, self.given.get(name), raw=False, ignore_unseen=False)

        block_tokens = data.items(name)
        self.tokens = int(block_tokens.sum())
        blocks = np.flatnonzero(block_tokens)
        self._blocks = np.append(blocks, blocks[:1])  # The text's first token follows its last.
        self._block_starts = bounds_of(block_tokens[self._blocks])

    def warn_of_other_ids(self) -> None:
        """Warn if the ids disagree with those of a dataset that was opened earlier."""
        if self.column.type == CODES:
            ids.warn_of_other_ids(self.store, self.vocab, [self.column.name], self.given)

    def read_lanes(self, lane_starts: Array, start: int, stop: int, width: int) -> Iterator[Array]:
        """Yield the tokens from `start` to `stop` of every lane, as views of shape [lanes, width + 1].

        The extra token is the first of the next view. Only the blocks that the lanes are in are held in memory.
        """
        mean_block = self.tokens // (len(self._blocks) - 1)
        copy_size = max(min(mean_block, _TOKENS_PER_COPY) // width, 1) * width
        fetch_size = max(mean_block // copy_size, 1) * copy_size  # Each fetch takes every lane about one block further.

        def requests(offset: int) -> list[BlockRequest]:
            blocks = np.unique(self._slices(lane_starts + offset, min(fetch_size, stop - offset) + 1).blocks)
            if offset > start:  # The blocks in which the previous fetch ended are decoded already.
                blocks = np.setdiff1d(blocks, self._slices(lane_starts + offset, 1).blocks)
            return [BlockRequest(self.store, blocks, [self.column.name])]

        decoded: dict[int, Array] = {}
        for fetched in fetch_ahead(range(start, stop, fetch_size), requests):
            for offset in range(fetched.item, min(fetched.item + fetch_size, stop), copy_size):
                length = min(copy_size, stop - offset)
                tokens = self._copy(lane_starts + offset, length + 1, decoded)
                for step in range(0, length, width):
                    yield tokens[:, step : step + width + 1]

    def _slices(self, starts: Array, length: int) -> _BlockSlices:
        """Return the pieces that make up `length` tokens from each of these places."""
        first_blocks = self._block_starts.searchsorted(starts, "right") - 1
        counts = self._block_starts.searchsorted(starts + length) - first_blocks
        places = ranges(first_blocks, counts)
        offsets = starts.repeat(counts) - self._block_starts[places]
        return _BlockSlices(self._blocks[places], np.maximum(offsets, 0), offsets + length)

    def _copy(self, starts: Array, length: int, decoded: dict[int, Array]) -> Array:
        """Return a row of ids from each place. `decoded` keeps the blocks of one call for the next."""
        slices = self._slices(starts, length)
        blocks = slices.blocks.tolist()
        for block in decoded.keys() - blocks:
            del decoded[block]
        new_blocks = sorted(set(blocks) - decoded.keys())
        for first in range(0, len(new_blocks), _BLOCKS_PER_DECODE):
            decoded.update(self._decode(np.array(new_blocks[first : first + _BLOCKS_PER_DECODE])))
        bounds = zip(blocks, slices.starts.tolist(), slices.stops.tolist(), strict=True)
        return np.concatenate([decoded[block][start:stop] for block, start, stop in bounds]).reshape(-1, length)

    def _decode(self, blocks: Array) -> Iterator[tuple[int, Array]]:
        store, name = self.store, self.column.name
        chunk = store.column(blocks, name, store.joined_pages(blocks, [name])[name])
        if not self.data.is_whole:
            chunk = chunk.take(self.data.rows(blocks))
        bounds = [0, *self.data.sizes(blocks).cumsum().tolist()]
        for block, own in zip(blocks.tolist(), self._conversion.apply(store, chunk).cut(bounds), strict=True):
            yield block, own.values.copy()  # A view would keep the other blocks alive.

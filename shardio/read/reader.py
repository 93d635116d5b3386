"""Reads the records of a dataset as they were written, in stored order or by position."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, SupportsIndex, overload

import numpy as np

from shardio.errors import UsageError
from shardio.format.chunk import Array, Chunk
from shardio.format.schema import JSON
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.store import Store, Vocabs
from shardio.read.subset import OpenSubset, Subset
from shardio.storage.interface import PathLike, StorageOptions

Record = dict[str, Any]
_BLOCKS_PER_FETCH = 32


class PositionError(UsageError, IndexError):
    """A position is outside the dataset. It is also an IndexError, as the users of a sequence expect."""


class ShardReader:
    """Gives the records of a dataset as they were written, by iteration or by position. It does not need torch.

    `reader[i]` returns one record as a dict, and `reader[10:20]` and `reader[[7, 2, 9]]` return a list of them.
    Reading a record decodes its whole block, so ask for many positions at once. Each record is a new object that
    shares nothing with any other, so you may change it.

    Args:
        path: The dataset's folder or URL, or a subset of it. Positions then count the subset's examples.
        columns: The fields to read. All by default.
        storage_options: Options for the file system of a URL.

    Attributes:
        columns: The names of the fields that are read.
        vocab: A mapping from each column that has a vocabulary to its `Vocab`.

    Example:
        >>> from shardio import ShardReader
        >>> reader = ShardReader("out/", columns=["token", "tag"])
        >>> sorted(reader[0])
        ['tag', 'token']
        >>> len(reader[[2, 0, -1]])
        3
    """

    def __init__(
        self,
        path: PathLike | Subset,
        *,
        columns: str | Iterable[str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._data = OpenSubset.of(path, storage_options)
        self._store = self._data.store
        self.columns = [column.name for column in self._store.select(columns)]
        self.vocab = Vocabs(self._store)
        self._decoder = RecordDecoder(self._store, self.columns)

    @cached_property
    def lengths(self) -> Array:
        """Each example's number of tokens, as an int64 array. It comes from the index, so no shard is read.

        The tokens are the token column among `columns`, or else the first list column.
        """
        name = self._store.length_column(self._store.select(self.columns))
        if name is None:
            raise UsageError(f"{self._store.folder.label} has no column of lists, so its examples have no lengths")
        return self._data.lengths(name)

    @cached_property
    def ids(self) -> Array:
        """Each example's position in the stored dataset, as an int64 array. These are the ids of `batch.ids`."""
        return self._data.all_ids()

    def __len__(self) -> int:
        """Returns the number of records."""
        return self._data.examples

    def __repr__(self) -> str:
        return f"<ShardReader {self._store.folder.label!r}: {len(self):,} examples of {self.columns}>"

    def __iter__(self) -> Iterator[Record]:
        """Yields every record, in stored order."""
        for block, rows in self._data.walk_blocks(self.columns):
            yield from self._decoder.in_block(block, rows)

    @overload
    def __getitem__(self, key: SupportsIndex) -> Record: ...
    @overload
    def __getitem__(self, key: slice | Iterable[int]) -> list[Record]: ...
    def __getitem__(self, key: Any) -> Record | list[Record]:
        """Reads records by their positions.

        Args:
            key: A position, a slice, or a list, array or tensor of positions. Negative ones count from the end.

        Returns:
            The record at a position, or else a list of records in the order that was asked for.
        """
        if isinstance(key, slice):
            return self._at(np.arange(*key.indices(len(self))))
        if hasattr(key, "tolist"):  # An array or a tensor may hold one position, or many.
            key = key.tolist()
        if isinstance(key, Iterable) and not isinstance(key, str):
            return self._at(np.array([self._position(item) for item in key], np.int64))
        return self._at(np.array([self._position(key)]))[0]

    def _at(self, positions: Array) -> list[Record]:
        return self._decoder.at(self._data.ids(positions))

    def _position(self, key: Any) -> int:
        """Checks a position, and returns it counted from the start."""
        if isinstance(key, bool | np.bool_) or not isinstance(key, SupportsIndex):
            raise UsageError(f"a reader takes a position, a slice or a list of positions, not {key!r}")
        position = operator.index(key)
        if not -len(self) <= position < len(self):
            raise PositionError(f"position {position} is outside {self._data.label}, of {len(self):,} examples")
        return position % len(self)


class RecordDecoder:
    """Decodes some columns of a store into records, no two of which share a mutable object."""

    def __init__(self, store: Store, columns: Sequence[str]) -> None:
        self._store = store
        self._columns = list(columns)
        self._frame_numbers = [store.frame_number(name) for name in columns]
        self._latest: tuple[int, dict[str, Chunk]] = (-1, {})  # A block's number, and its decoded columns.

    def at(self, positions: Array) -> list[Record]:
        """Returns the records at these positions. Each block is decoded once, whatever their order."""
        starts = self._store.table.starts
        order = np.argsort(positions, kind="stable")
        rising = positions[order]
        blocks, firsts = np.unique(starts.searchsorted(rising, "right") - 1, return_index=True)
        positions_by_block = np.split(rising, firsts)[1:]
        records: list[Record] = []
        for block, inside in zip(self._fetched(blocks), positions_by_block, strict=True):
            records += self.in_block(block, inside - starts[block])
        return [records[index] for index in np.argsort(order).tolist()]

    def in_block(self, block: int, rows: Array) -> list[Record]:
        """Returns the records in these rows of a block. The rows must be sorted, and may repeat."""
        records: list[Record] = [{} for _ in range(len(rows))]
        for name, whole in self._decode(block).items():
            chunk = whole.take(rows)
            if chunk.type == JSON:  # Only this type holds mutable objects. The other lists are built for each row.
                for repeat in (np.flatnonzero(rows[1:] == rows[:-1]) + 1).tolist():
                    chunk.values[repeat] = deepcopy(chunk.values[repeat])
            _fill(records, name, chunk, self._store.words(name))
        return records

    def _fetched(self, blocks: Array) -> Iterator[int]:
        """Yields these blocks, while the next ones are fetched."""
        if len(blocks) <= 1:  # A single block is often the one that is already decoded.
            yield from blocks.tolist()
            return
        groups = np.split(blocks, range(_BLOCKS_PER_FETCH, len(blocks), _BLOCKS_PER_FETCH))
        for group in fetch_blocks_ahead(self._store, self._columns, groups):
            yield from group.tolist()

    def _decode(self, block: int) -> dict[str, Chunk]:
        """Decodes those of the columns that any record of a block has, and keeps them for the next call."""
        latest_block, chunks = self._latest
        if block == latest_block:
            return chunks
        frame_sizes = self._store.table.size[block, self._frame_numbers]
        present = [self._columns[index] for index in np.flatnonzero(frame_sizes).tolist()]
        chunks = self._store.read(np.array([block]), present)
        # JSON values are handed out as they are, so the caller could change those of a kept block.
        if all(chunk.type != JSON for chunk in chunks.values()):
            self._latest = block, chunks
        return chunks


def _fill(records: Sequence[Record], name: str, chunk: Chunk, words: Array | None) -> None:
    """Set one field of each record from a chunk. Only the records that have the field cost any Python work."""
    if chunk.missing is not None:
        present = chunk.present_rows()
        records, chunk = [records[row] for row in present.tolist()], chunk.take(present)
    for record, value in zip(records, chunk.to_python(words), strict=True):
        record[name] = value

"""ShardReader: the records as they were written, by position."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex, overload

import numpy as np

from shardio.errors import UsageError
from shardio.format.chunk import Array, Chunk, fill
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.store import Store
from shardio.read.vocabs import Vocabs
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import PathLike

Record = dict[str, Any]
_AT_ONCE = 32  # blocks


class PositionError(UsageError, IndexError):
    """An IndexError too, as a sequence's users expect."""


class ShardReader:
    """Random access to a dataset's records. Needs no torch.

    Reading a record decodes its block, so ask for many positions at once: `reader[[7, 2, 9]]` or `reader[10:20]`.
    """

    def __init__(
        self, path: PathLike, *, columns: str | Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> None:
        self._store = Store(open_folder(path, storage_options))
        self.columns = [column.name for column in self._store.select(columns)]
        self.vocab = Vocabs(self._store)
        self._last: tuple[int, dict[str, Chunk]] = (-1, {})

    def __len__(self) -> int:
        return self._store.manifest.examples

    def __repr__(self) -> str:
        return f"<ShardReader {self._store.folder.label!r}: {len(self):,} examples>"

    def __iter__(self) -> Iterator[Record]:
        for blocks in fetch_blocks_ahead(self._store, self.columns, self._store.batches_of_blocks()):
            for block, size in zip(blocks.tolist(), self._store.table.examples[blocks].tolist(), strict=True):
                yield from self._records(block, np.arange(size))

    @overload
    def __getitem__(self, key: SupportsIndex) -> Record: ...
    @overload
    def __getitem__(self, key: slice | Iterable[int]) -> list[Record]: ...
    def __getitem__(self, key: Any) -> Record | list[Record]:
        if isinstance(key, slice):
            return self._gather(np.arange(*key.indices(len(self))))
        if hasattr(key, "tolist"):
            key = key.tolist()
        if isinstance(key, Iterable) and not isinstance(key, str):
            return self._gather(np.array([self._position(item) for item in key], np.int64))
        return self._gather(np.array([self._position(key)]))[0]

    def _position(self, key: Any) -> int:
        if isinstance(key, bool | np.bool_) or not isinstance(key, SupportsIndex):
            raise UsageError(f"a reader takes a position, a slice or a list of positions, not {key!r}")
        position = operator.index(key)
        if not -len(self) <= position < len(self):
            raise PositionError(f"position {position} is outside {self._store.folder.label}, of {len(self):,} examples")
        return position % len(self)

    def _gather(self, positions: Array) -> list[Record]:
        """Visit each block once, in whatever order the positions come."""
        starts = self._store.table.starts
        order = np.argsort(positions, kind="stable")
        blocks, firsts = np.unique(np.searchsorted(starts, positions[order], "right") - 1, return_index=True)
        found: list[Record] = []
        visits: Iterable[int] = blocks.tolist()
        if len(blocks) > 1:  # one block may well be the one that is decoded already
            batches = np.split(blocks, range(_AT_ONCE, len(blocks), _AT_ONCE))
            visits = (
                block for batch in fetch_blocks_ahead(self._store, self.columns, batches) for block in batch.tolist()
            )
        for block, inside in zip(visits, np.split(positions[order], firsts)[1:], strict=True):
            found += self._records(block, inside - starts[block])
        return [found[index] for index in np.argsort(order).tolist()]

    def _records(self, block: int, rows: Array) -> list[Record]:
        last, chunks = self._last
        if last != block:
            chunks = self._store.read(np.array([block]), self.columns)
            # Nested values are handed out as they are, so a cached one could come back changed by the caller.
            if all(chunk.type.item != "json" for chunk in chunks.values()):
                self._last = block, chunks
        return as_records(self._store, chunks, rows)


def as_records(store: Store, chunks: dict[str, Chunk], rows: Array) -> list[Record]:
    """Some rows of decoded columns, as they were written."""
    records: list[Record] = [{} for _ in range(len(rows))]
    for name, chunk in chunks.items():
        fill(records, name, chunk.take(rows), store.words(name))
    return records

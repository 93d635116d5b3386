"""A map-style view of a dataset, for samplers and for code that indexes its data."""

import operator
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from threading import Lock
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import torch
from torch.utils.data import Dataset

from shardio.errors import UsageError
from shardio.format.chunk import Array, Chunk, bounds_of, concat, objects
from shardio.format.schema import JSON
from shardio.read.reader import PositionError
from shardio.read.window import Origins, decode_rows, read_index
from shardio.torch.cursor import Cursor
from shardio.torch.example import Example
from shardio.torch.pipeline import BatchPipeline
from shardio.torch.transform import BatchTask, UnpaddedBatch

DEFAULT_CACHE_BYTES = 128 << 20
_OBJECT_BYTES = 64  # This is about what a Python object takes beyond the bytes that it is stored in.


class _DecodedBlock(NamedTuple):
    """The examples of one of the planner's blocks."""

    chunks: dict[str, Chunk]
    item_bounds: dict[str, Array]  # For each list column, where each example's items begin, and where the last end.
    origins: Origins
    size: int  # About how many bytes all this takes.


class IndexedDataset(Dataset[Example]):
    """The examples of a `ShardDataset` as a map-style dataset. `ShardDataset.indexed` returns one.

    It has `len()` and `dataset[i]`, and holds all the examples on every rank, in stored order. Shuffling and sharing
    them among ranks is left to a sampler. Reading an example decodes its block, and the latest blocks are kept.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from shardio import ShardDataset
        >>> indexed = ShardDataset("out/").indexed()
        >>> indexed[5].id
        5
        >>> next(iter(DataLoader(indexed, batch_size=24, shuffle=True))).size
        24
    """

    def __init__(self, pipeline: BatchPipeline, cursor: Cursor, cache_bytes: int) -> None:
        if pipeline.columns.source.leaves_examples_out:
            raise UsageError(
                "a mixture with a set number of examples gives other ones in each epoch, so they cannot be indexed: "
                "leave out examples"
            )
        self._pipeline = pipeline
        self._cursor = cursor
        self._cache_bytes = cache_bytes
        builder = pipeline.builder()
        self._builder = replace(builder, schema=replace(builder.schema, batch_size=None))
        index = pipeline.columns.length_index()
        self._block_starts = [0, *index.block_examples.cumsum().tolist()]
        self._stored_bytes = index.block_bytes
        self._blocks: OrderedDict[int, _DecodedBlock] = OrderedDict()  # The one that was used last comes last.
        self._bytes_used = 0
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedDataset, (self._pipeline, self._cursor, self._cache_bytes)

    def __len__(self) -> int:
        """Return the number of examples."""
        return int(self._block_starts[-1])

    def __repr__(self) -> str:
        columns = self._pipeline.columns
        return f"<IndexedDataset {columns.source.label!r}: {len(self):,} examples of {list(columns.fields)}>"

    def __getitem__(self, index: SupportsIndex) -> Example:
        """Return the example at this index. A negative one counts from the end."""
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Example]:
        """Return several examples. A DataLoader calls this once for each batch."""
        parts: dict[str, list[Chunk]] = {name: [] for name in self._pipeline.columns.fields}
        origins = []
        for position in map(self._position, indices):
            number = bisect_right(self._block_starts, position) - 1
            block, row = self._block(number), position - self._block_starts[number]
            rows = slice(row, row + 1)
            for name, chunk in block.chunks.items():
                bounds = block.item_bounds.get(name)
                items = rows if bounds is None else slice(bounds.item(row), bounds.item(row + 1))
                parts[name].append(chunk.select(rows, items))
            origins.append([array.item(row) for array in block.origins])
        if not origins:
            return []
        columns = {name: _unshared(concat(chunks)) for name, chunks in parts.items()}
        ids, sources, copies, is_filler = map(list, zip(*origins, strict=True))
        batch = UnpaddedBatch(columns, ids, sources, copies, is_filler)
        return self._builder.examples(BatchTask(batch, self._epoch(), (ids[0], sources[0], copies[0])))

    def _position(self, index: SupportsIndex) -> int:
        try:
            position = operator.index(index)
        except TypeError:
            raise UsageError(f"an indexed dataset takes the position of one example, not {index!r:.60}") from None
        count = len(self)
        if not -count <= position < count:
            label = self._pipeline.columns.source.label
            raise PositionError(f"position {position} is outside {label}, of {count:,} examples")
        return position % count

    def _epoch(self) -> int:
        """Return the epoch that a transform's random numbers depend on.

        A map-style dataset is not told when a pass begins. So unless `set_epoch` has fixed the epoch, a number from
        torch's generator stands for it, or else every epoch would get the same transforms.
        """
        if self._pipeline.transform is None:
            return 0
        epoch = self._cursor.fixed_epoch
        return int(torch.randint(2**62, (), device="cpu")) if epoch is None else epoch

    def _block(self, number: int) -> _DecodedBlock:
        with self._lock:
            if number in self._blocks:
                self._blocks.move_to_end(number)
                return self._blocks[number]
            block = self._blocks[number] = self._decode(number)
            self._bytes_used += block.size
            while self._bytes_used > self._cache_bytes and len(self._blocks) > 1:
                self._bytes_used -= self._blocks.popitem(last=False)[1].size
            return block

    def _decode(self, number: int) -> _DecodedBlock:
        columns = self._pipeline.columns
        index = read_index(columns, 0, np.array([number]))
        rows = decode_rows(columns, index, np.arange(len(index.lengths)), self._pipeline.options, is_filler=False)
        chunks = {name: rows.column(name) for name in columns.fields}
        item_bounds = {name: bounds_of(spans.lengths) for name, spans in rows.spans.items()}
        size = sum(array.nbytes for array in rows.origins) + sum(2 * bounds.nbytes for bounds in item_bounds.values())
        size += sum(chunk.values.nbytes for chunk in chunks.values())
        if object_count := sum(chunk.values.size for chunk in chunks.values() if chunk.type.is_object):
            size += object_count * _OBJECT_BYTES + int(self._stored_bytes[number])
        return _DecodedBlock(chunks, item_bounds, rows.origins, size)


def _unshared(chunk: Chunk) -> Chunk:
    """Copy JSON values, so that a change to an example reaches neither the cache nor another example."""
    if chunk.type != JSON:
        return chunk
    return replace(chunk, values=objects([deepcopy(value) for value in chunk.values]))

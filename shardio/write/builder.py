"""Lay encoded blocks into shards, and write the index and dictionaries that go with them."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardio.format.blocks import Block, encode_page
from shardio.format.chunk import Array
from shardio.format.frames import Frame
from shardio.format.index import Histogram, Table
from shardio.format.manifest import Column, FrameFile, Manifest, ShardFile, file_name
from shardio.format.vocab import Vocab, encode_dictionary
from shardio.read.store import Store
from shardio.storage.local import Folder

_BUFFER = 1 << 20
_COUNT_EVERY = 64  # blocks


class _DataFile:
    """A new file that will be named by its content."""

    def __init__(self, folder: Folder) -> None:
        self._file, self._digest, self._pending = folder.create(), hashlib.sha256(), bytearray()
        self.size = 0

    def write(self, data: bytes) -> None:
        self._pending += data
        self.size += len(data)
        if len(self._pending) >= _BUFFER:
            self._flush()

    def publish(self, number: int, suffix: str) -> tuple[str, int, str]:
        self._flush()
        name = file_name(number, self._digest.hexdigest(), suffix)
        self._file.publish(name)
        return name, self.size, self._digest.hexdigest()

    def end_with(self, frame: Frame, number: int, suffix: str) -> FrameFile:
        offset = self.size
        self.write(frame.data)
        return FrameFile(*self.publish(number, suffix), offset, frame.raw, frame.crc)

    def _flush(self) -> None:
        data, self._pending = bytes(self._pending), bytearray()
        self._digest.update(data)
        self._file.write(data)


class Builder:
    """Writes every file of a dataset but the manifest, which it returns."""

    def __init__(self, folder: Folder, columns: Sequence[Column], shard_size: int) -> None:
        self._folder, self._columns, self._shard_size = folder, list(columns), shard_size
        self._index = _DataFile(folder)
        self._shards: list[ShardFile] = []
        self._shard: _DataFile | None = None
        self._first = 0  # the open shard's first block
        self._examples, self._items = array("q"), array("q")
        self._frames = array("I")  # size, raw size and checksum of each frame
        self._histograms: dict[str, Counter[int]] = {c.name: Counter() for c in columns if c.type.is_list}
        self._uncounted: dict[str, list[Array]] = {name: [] for name in self._histograms}

    def extend(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._add(block)

    def adopt(self, old: Store) -> None:
        """Begin with the shards of a dataset in the same folder, whose columns are the first of ours."""
        table, added = old.table, [(0, 0, 0)] * (len(self._columns) - len(old.columns))
        for blocks in old.batches_of_blocks():
            for block, page in zip(blocks, old.pages(blocks, old.columns), strict=True):
                stored = zip(*(array[block, 1:].tolist() for array in (table.size, table.raw, table.crc)), strict=True)
                lengths = [page.get(column.name) for column in self._columns]
                self._index_block(int(table.examples[block]), lengths, [*stored, *added])
        self._shards += old.manifest.shards
        self._first = len(self._examples)

    def finish(self, vocabs: Mapping[str, Vocab]) -> Manifest:
        self._close_shard()
        self._count_lengths()
        columns = list(self._columns)
        for number, column in enumerate(columns):
            if (vocab := vocabs.get(column.name)) is not None:
                file = _DataFile(self._folder).end_with(encode_dictionary(vocab), number, "dict")
                columns[number] = replace(column, vocab_size=len(vocab), dictionary=file)
        index = self._index.end_with(self._table().encode(), 0, "index")
        return Manifest(sum(self._examples), tuple(columns), tuple(self._shards), index)

    def _add(self, block: Block) -> None:
        data = b"".join(frame.data for frame in block.frames)
        if self._shard and self._shard.size + len(data) > self._shard_size:
            self._close_shard()
        self._shard = self._shard or _DataFile(self._folder)
        self._shard.write(data)
        self._index_block(block.examples, block.lengths, [(len(f.data), f.raw, f.crc) for f in block.frames])

    def _index_block(self, examples: int, lengths: list[Array | None], frames: Sequence[tuple[int, ...]]) -> None:
        page = encode_page(lengths)
        self._index.write(page.data)
        self._examples.append(examples)
        for entry in ((len(page.data), page.raw, page.crc), *frames):
            self._frames.extend(entry)
        for column, values in zip(self._columns, lengths, strict=True):
            self._items.append(0 if values is None else int(values.sum()))
            if column.type.is_list:
                self._uncounted[column.name].append(np.zeros(examples, np.int64) if values is None else values)
        if len(self._examples) % _COUNT_EVERY == 0:
            self._count_lengths()

    def _count_lengths(self) -> None:
        for name, arrays in self._uncounted.items():
            if arrays:
                lengths, counts = np.unique(np.concatenate(arrays), return_counts=True)
                self._histograms[name].update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
                arrays.clear()

    def _close_shard(self) -> None:
        if self._shard:
            inside = self._examples[self._first :]
            self._shards.append(ShardFile(*self._shard.publish(len(self._shards), "shard"), sum(inside), len(inside)))
            self._shard, self._first = None, len(self._examples)

    def _table(self) -> Table:
        blocks, columns = len(self._examples), len(self._columns)
        size, raw, crc = np.array(self._frames).reshape(blocks, 1 + columns, 3).transpose(2, 0, 1)
        histograms = {
            name: Histogram(*np.array(sorted(counts.items()), np.int64).reshape(-1, 2).T)
            for name, counts in self._histograms.items()
        }
        shard = np.repeat(np.arange(len(self._shards)), [shard.blocks for shard in self._shards])
        items = np.array(self._items).reshape(blocks, columns)
        return Table(np.array(self._examples), shard, size, raw, crc, items, histograms)

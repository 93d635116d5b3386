"""The files of a dataset: shards named by their content, and the index and dictionaries that go with them."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shardio.format.blocks import Block, encode_page
from shardio.format.chunk import Array
from shardio.format.frames import Frame
from shardio.format.index import BlockTable, LengthHistogram
from shardio.format.manifest import Column, FrameFile, Manifest, ShardFile, file_name
from shardio.format.vocab import Vocab, encode_dictionary
from shardio.storage.local import Folder
from shardio.write.tasks import WRITE_BYTES

_COUNT_EVERY = 64  # blocks


class DataFile:
    """A new file that will be named by its content. `first` is added to the number in its name."""

    def __init__(self, folder: Folder, first: int = 0) -> None:
        self._file, self._digest, self._pending = folder.create(), hashlib.sha256(), list[bytes]()
        self._first, self._written, self.size = first, 0, 0

    def write(self, data: bytes) -> None:
        self._pending.append(data)
        self.size += len(data)
        if self.size - self._written >= WRITE_BYTES:
            self._flush()

    def publish(self, number: int, suffix: str) -> tuple[str, int, str]:
        self._flush()
        name = file_name(self._first + number, self._digest.hexdigest(), suffix)
        self._file.publish(name)
        return name, self.size, self._digest.hexdigest()

    def end_with(self, frame: Frame, number: int, suffix: str) -> FrameFile:
        offset = self.size
        self.write(frame.data)
        return FrameFile(*self.publish(number, suffix), offset, frame.raw, frame.crc)

    def _flush(self) -> None:
        data, self._pending, self._written = b"".join(self._pending), [], self.size
        self._digest.update(data)
        self._file.write(data)


@dataclass
class Entries:
    """What the index says of a run of blocks."""

    lists: dict[int, str]  # the list columns, by number
    pages: bytearray = field(default_factory=bytearray)
    examples: "array[int]" = field(default_factory=lambda: array("q"))
    items: "array[int]" = field(default_factory=lambda: array("q"))
    frames: "array[int]" = field(default_factory=lambda: array("I"))  # size, raw size and checksum of each frame
    histograms: dict[str, Counter[int]] = field(default_factory=dict)
    _uncounted: dict[str, list[Array]] = field(default_factory=dict)

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Entries":
        return cls({number: column.name for number, column in enumerate(columns) if column.type.is_list})

    def lay(self, block: Block) -> bytes:
        """Enter a block, and return it as it lies in a shard."""
        self.add(block.examples, block.lengths, [(len(frame.data), frame.raw, frame.crc) for frame in block.frames])
        return b"".join(frame.data for frame in block.frames)

    def add(self, examples: int, lengths: list[Array | None], frames: Sequence[tuple[int, ...]]) -> None:
        page = encode_page(lengths)
        self.pages += page.data
        self.examples.append(examples)
        for entry in ((len(page.data), page.raw, page.crc), *frames):
            self.frames.extend(entry)
        self.items.extend(0 if values is None else int(values.sum()) for values in lengths)
        for number, name in self.lists.items():
            values = lengths[number]
            self._uncounted.setdefault(name, []).append(np.zeros(examples, np.int64) if values is None else values)
        if len(self.examples) % _COUNT_EVERY == 0:
            self.counted()

    def counted(self) -> "Entries":
        """Bring the histograms up to date."""
        while self._uncounted:
            name, arrays = self._uncounted.popitem()
            lengths, counts = np.unique(np.concatenate(arrays), return_counts=True)
            found = dict(zip(lengths.tolist(), counts.tolist(), strict=True))
            self.histograms.setdefault(name, Counter()).update(found)
        return self


class Builder:
    """Writes the index and the dictionaries of a dataset, and returns its manifest."""

    def __init__(self, folder: Folder, columns: Sequence[Column], first: int = 0) -> None:
        self._folder, self._columns, self._first = folder, list(columns), first
        self._index, self._all = DataFile(folder, first), Entries.of(columns)
        self._all.histograms = {name: Counter() for name in self._all.lists.values()}

    def extend(self, entries: Entries) -> None:
        self._index.write(bytes(entries.pages))
        self._all.examples += entries.examples
        self._all.items += entries.items
        self._all.frames += entries.frames
        for name, counts in entries.counted().histograms.items():
            self._all.histograms[name].update(counts)

    def finish(self, shards: Sequence[ShardFile], vocabs: Mapping[str, Vocab]) -> Manifest:
        columns = list(self._columns)
        for number, column in enumerate(columns):
            if (vocab := vocabs.get(column.name)) is not None:
                frame = encode_dictionary(vocab, tight=self._folder.durable)  # a staged one is soon deleted
                file = DataFile(self._folder, self._first).end_with(frame, number, "dict")
                columns[number] = replace(column, vocab_size=len(vocab), dictionary=file)
        index = self._index.end_with(self._table(shards).encode(), 0, "index")
        return Manifest(sum(self._all.examples), tuple(columns), tuple(shards), index)

    def _table(self, shards: Sequence[ShardFile]) -> BlockTable:
        blocks, columns = len(self._all.examples), len(self._columns)
        size, raw, crc = np.array(self._all.frames).reshape(blocks, 1 + columns, 3).transpose(2, 0, 1)
        histograms = {
            name: LengthHistogram(*np.array(sorted(counts.items()), np.int64).reshape(-1, 2).T)
            for name, counts in self._all.histograms.items()
        }
        shard = np.repeat(np.arange(len(shards)), [shard.blocks for shard in shards])
        items = np.array(self._all.items).reshape(blocks, columns)
        return BlockTable(np.array(self._all.examples), shard, size, raw, crc, items, histograms)

"""Writes a dataset's data files from encoded blocks: the shards, the dictionaries and the index.

Where a shard ends depends on the sizes of all blocks before it, so shards are made in two rounds of tasks. The first
leaves blocks in scratch files, called segments, and reports their sizes. The second copies them into shards.
"""

import hashlib
import secrets
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, tee
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from shardio.errors import CorruptError
from shardio.format.blocks import Block, encode_page
from shardio.format.chunk import Array
from shardio.format.frames import Frame
from shardio.format.index import BlockTable, LengthHistogram
from shardio.format.manifest import Column, FrameFile, Manifest, ShardFile, file_name
from shardio.format.vocab import Vocab, encode_dictionary
from shardio.parallel import map_in_batches
from shardio.storage.interface import Folder
from shardio.write.executors import RunTasks
from shardio.write.table import MANY_COLUMNS

T = TypeVar("T")
_IO_BYTES = 1 << 20  # Files are read and written this much at a time, since each call opens the file.
_BLOCKS_PER_COUNT = 64  # Lengths are counted for this many blocks at once, which is much faster than for each.


def group_up_to(limit: int, items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group neighbouring items whose sizes add up to at most `limit`. A larger item is a group of its own."""
    group: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and total + size > limit:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


def write_scratch(work: Folder, pieces: Iterable[bytes]) -> int:
    """Write a file for later tasks, and return the number that is its name. It is random, as a task may run twice."""
    file, number = work.create(), secrets.randbits(63)
    for group in group_up_to(_IO_BYTES, pieces, len):
        file.write(b"".join(group))
    file.publish(str(number))
    return number


def discard_scratch(work: Folder, numbers: Iterable[int]) -> None:
    """Free the space of scratch files early, unless each would cost a round trip. The commit deletes the rest."""
    if not work.high_latency:
        for number in numbers:
            work.remove(str(number))


class DataFile:
    """A new shard, dictionary or index, which will be named by its content."""

    def __init__(self, folder: Folder) -> None:
        self._file = folder.create()
        self._digest = hashlib.sha256()
        self._size = 0

    def write(self, pieces: Iterable[bytes]) -> None:
        for group in group_up_to(_IO_BYTES, pieces, len):
            data = b"".join(group)
            self._digest.update(data)
            self._file.write(data)
            self._size += len(data)

    def publish_shard(self, number: int, examples: int, blocks: int) -> ShardFile:
        return ShardFile(self._publish(number, "shard"), self._size, self._digest.hexdigest(), examples, blocks)

    def publish_with(self, frame: Frame, number: int, suffix: str) -> FrameFile:
        """End the file with a frame, and publish it."""
        offset = self._size
        self.write([frame.data])
        name = self._publish(number, suffix)
        return FrameFile(name, self._size, self._digest.hexdigest(), offset, frame.raw, frame.crc)

    def _publish(self, number: int, suffix: str) -> str:
        name = file_name(number, self._digest.hexdigest(), suffix)
        self._file.publish(name)
        return name


class IndexEntries:
    """What the index will say of some consecutive blocks of a dataset that has this number of `columns`.

    Attributes:
        pages: The blocks' pages, end to end.
        examples: The number of examples in each block.
        rows: For each block, the size, raw size, CRC and list items of its page and of every column.
        length_counts: For each list column, how often each length occurs. The count for 0 may be too low.
    """

    def __init__(self, columns: int) -> None:
        self.columns = columns
        self.pages = bytearray()
        self.examples = array("q")
        self.rows = array("I")
        self.length_counts: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._uncounted: defaultdict[int, list[Array]] = defaultdict(list)

    def add_block(self, block: Block) -> bytes:
        """Enter a new block, and return its bytes for the shard."""
        frames = {number: (len(frame.data), frame.raw, frame.crc) for number, frame in block.frames.items()}
        self.add(block.examples, frames, block.lengths)
        return b"".join([frame.data for frame in block.frames.values()])

    def add(self, examples: int, frames: Mapping[int, Sequence[int]], lengths: Mapping[int, Array]) -> None:
        """Enter a block, given by column number the size, raw size and CRC of its frames, and its lists' lengths."""
        page = encode_page(lengths, self.columns)
        row = array("I", [0]) * (4 * (1 + self.columns))
        row[:3] = array("I", (len(page.data), page.raw, page.crc))
        for number, (size, raw, crc) in frames.items():  # A column without a frame has no items either.
            items = 0
            if number in lengths:
                # Most rows of a sparse column are empty, and are not worth keeping.
                kept = lengths[number] if len(frames) <= MANY_COLUMNS else lengths[number][lengths[number] > 0]
                self._uncounted[number].append(kept)
                items = int(kept.sum())
            row[4 * (1 + number) : 4 * (2 + number)] = array("I", (size, raw, crc, items))
        self.pages += page.data
        self.examples.append(examples)
        self.rows += row
        if len(self.examples) % _BLOCKS_PER_COUNT == 0:
            self.count_lengths()

    def count_lengths(self) -> None:
        """Bring `length_counts` up to date, which also makes the entries small enough to send to the driver."""
        while self._uncounted:
            number, arrays = self._uncounted.popitem()
            lengths, counts = np.unique(np.concatenate(arrays), return_counts=True)
            self.length_counts[number].update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))


class DatasetBuilder:
    """Writes a dataset's index and dictionaries. `first_number` is added to the number in each file's name."""

    def __init__(self, folder: Folder, columns: Sequence[Column], first_number: int = 0) -> None:
        self._folder = folder
        self._columns = columns
        self._first_number = first_number
        self._index = DataFile(folder)
        self._entries = IndexEntries(len(columns))

    def extend(self, entries: IndexEntries) -> None:
        """Add the next blocks to the index. Their pages are written at once, and the rest goes into the block table."""
        self._index.write([bytes(entries.pages)])
        self._entries.examples += entries.examples
        self._entries.rows += entries.rows
        entries.count_lengths()
        for number, counts in entries.length_counts.items():
            self._entries.length_counts[number].update(counts)

    def finish(self, shards: Sequence[ShardFile], vocabs: Mapping[str, Vocab]) -> Manifest:
        """Write the dictionaries and the block table, and return the manifest, which is not yet published."""
        columns = list(self._columns)
        for number, column in enumerate(columns):
            if (vocab := vocabs.get(column.name)) is not None:
                frame = encode_dictionary(vocab, high_compression=self._folder.durable)  # A staged one is soon deleted.
                file = DataFile(self._folder).publish_with(frame, self._first_number + number, "dict")
                columns[number] = replace(column, vocab_size=len(vocab), dictionary=file)
        index = self._index.publish_with(self._block_table(shards).encode(), self._first_number, "index")
        return Manifest(sum(self._entries.examples), tuple(columns), tuple(shards), index)

    def _block_table(self, shards: Sequence[ShardFile]) -> BlockTable:
        examples = np.asarray(self._entries.examples)
        rows = np.asarray(self._entries.rows).reshape(len(examples), 1 + len(self._columns), 4)
        size, raw, crc, items = rows.transpose(2, 0, 1)
        shard_numbers = np.repeat(np.arange(len(shards)), [shard.blocks for shard in shards])
        return BlockTable(examples, shard_numbers, size, raw, crc, items[:, 1:], self._histograms(int(examples.sum())))

    def _histograms(self, examples: int) -> dict[str, LengthHistogram]:
        histograms = {}
        for number, column in enumerate(self._columns):
            if column.type.is_list:
                counts = self._entries.length_counts[number]
                counts += Counter({0: examples - counts.total()})  # All lists that were not counted are empty.
                lengths = sorted(counts)
                histograms[column.name] = LengthHistogram(np.array(lengths), np.array([counts[n] for n in lengths]))
        return histograms


class ScratchBlock(NamedTuple):
    """Where an encoded block is in a scratch file."""

    file: int
    offset: int
    size: int
    crc: int
    examples: int


class Segment(NamedTuple):
    """The blocks that one task left in a scratch file, and their entries for the index."""

    blocks: list[ScratchBlock]
    entries: IndexEntries


def write_segment(blocks: Iterable[Block], columns: int, work: Folder) -> Segment:
    """Leave blocks in a scratch file. This ends every task of the first round."""
    entries = IndexEntries(columns)
    written: list[ScratchBlock] = []

    def contents() -> Iterator[bytes]:
        offset = 0
        for block in blocks:
            data = entries.add_block(block)
            written.append(ScratchBlock(0, offset, len(data), zlib.crc32(data), block.examples))
            offset += len(data)
            yield data

    file = write_scratch(work, contents())
    entries.count_lengths()
    return Segment([block._replace(file=file) for block in written], entries)


def write_shard_files(
    blocks: Iterable[ScratchBlock], shard_size: int, work: Folder, folder: Folder, first_number: int, run: RunTasks
) -> Iterator[ShardFile]:
    """Copy blocks into shards, which are numbered from `first_number`. This is the second round."""
    to_write, written = tee(group_up_to(shard_size, blocks, attrgetter("size")))
    tasks = ((group, work, folder, number) for number, group in enumerate(to_write, first_number))
    open_files: set[int] = set()
    for shard, group in zip(run(_write_shard, tasks), written, strict=True):
        yield shard
        last_file = group[-1].file  # The next shard may begin in this segment.
        discard_scratch(work, open_files.union(block.file for block in group) - {last_file})
        open_files = {last_file}


def _write_shard(blocks: list[ScratchBlock], work: Folder, folder: Folder, number: int) -> ShardFile:
    reads = (
        group
        for _, in_one_file in groupby(blocks, attrgetter("file"))
        for group in group_up_to(_IO_BYTES, in_one_file, attrgetter("size"))
    )
    file = None
    for pieces in map_in_batches(partial(_read_blocks, work), reads, work.concurrency):
        # The file is begun only after a read, so that a task which runs again after the write's end leaves nothing.
        file = file or DataFile(folder)
        file.write(pieces)
    assert file is not None
    return file.publish_shard(number, sum(block.examples for block in blocks), len(blocks))


def _read_blocks(work: Folder, blocks: list[ScratchBlock]) -> list[bytes]:
    name = str(blocks[0].file)
    pieces = work.read_ranges(name, [(block.offset, block.size) for block in blocks])
    if any(zlib.crc32(data) != block.crc for data, block in zip(pieces, blocks, strict=True)):
        raise CorruptError(f"{work.place(name)} is damaged: run the same write again")
    return pieces

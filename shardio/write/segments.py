"""From blocks to shards. Where a shard ends depends on the size of all blocks before it, so this takes two tasks.

The first leaves its blocks in a scratch file, a segment, and tells their sizes. The second copies ranges of
segments into a shard.
"""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from shardio.errors import CorruptError
from shardio.format.blocks import Block
from shardio.format.manifest import Column, ShardFile
from shardio.storage.local import Folder
from shardio.write.builder import DataFile, Entries
from shardio.write.tasks import Runner, discard, overlapped, put

_SPAN_BYTES = 1 << 20


class Segment(NamedTuple):
    file: int
    entries: Entries
    blocks: list[tuple[int, int]]  # the size and checksum of each


@dataclass
class _Span:
    """Neighbouring blocks of a segment."""

    file: int
    offset: int
    blocks: list[tuple[int, int]]
    size: int = 0
    examples: int = 0


def write_segment(blocks: Iterable[Block], columns: Sequence[Column], work: Folder) -> Segment:
    entries, laid = Entries.of(columns), []

    def lay(block: Block) -> bytes:
        data = entries.lay(block)
        laid.append((len(data), zlib.crc32(data)))
        return data

    return Segment(put(work, map(lay, blocks)), entries.counted(), laid)


def join_segments(
    segments: Iterable[Segment], shard_size: int, work: Folder, folder: Folder, first: int, runner: Runner
) -> Iterator[ShardFile]:
    """Shards of the segments' blocks, numbered from `first`."""
    used: deque[list[int]] = deque()

    def tasks() -> Iterator[tuple[object, ...]]:
        for number, spans in enumerate(_cut(segments, shard_size), first):
            used.append(list(dict.fromkeys(span.file for span in spans)))
            yield spans, work, folder, number

    last: list[int] = []
    for shard in runner.map(_assemble, tasks()):
        yield shard
        *done, unfinished = dict.fromkeys([*last, *used.popleft()])  # the next shard may begin in the last segment
        discard(work, done)
        last = [unfinished]


def _cut(segments: Iterable[Segment], shard_size: int) -> Iterator[list[_Span]]:
    spans: list[_Span] = []
    filled = 0
    for segment in segments:
        offset = 0
        for (size, crc), examples in zip(segment.blocks, segment.entries.examples, strict=True):
            if spans and filled + size > shard_size:
                yield spans
                spans, filled = [], 0
            if not spans or spans[-1].file != segment.file or spans[-1].size >= _SPAN_BYTES:
                spans.append(_Span(segment.file, offset, []))
            spans[-1].blocks.append((size, crc))
            spans[-1].size += size
            spans[-1].examples += examples
            offset, filled = offset + size, filled + size
    if spans:
        yield spans


def _assemble(spans: list[_Span], work: Folder, folder: Folder, number: int) -> ShardFile:
    file = None
    for data in overlapped(work.remote, partial(_read, work), spans):
        file = file or DataFile(folder)  # not sooner: a task that runs again after the write's end must leave nothing
        file.write(data)
    assert file is not None
    examples, blocks = sum(span.examples for span in spans), sum(len(span.blocks) for span in spans)
    return ShardFile(*file.publish(number, "shard"), examples, blocks)


def _read(work: Folder, span: _Span) -> bytes:
    (data,) = work.read_ranges(str(span.file), [(span.offset, span.size)])
    left = memoryview(data)
    for size, crc in span.blocks:
        if zlib.crc32(left[:size]) != crc:
            raise CorruptError(f"{work.place(str(span.file))} is damaged: run the same write again")
        left = left[size:]
    return data

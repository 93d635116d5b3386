"""Which ranges of a remote dataset's files hold which frames."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardio.format.chunk import Array
from shardio.format.index import PAGE, BlockTable
from shardio.format.manifest import FrameFile, Manifest
from shardio.storage.fetch import Fetcher, Request, Span
from shardio.storage.remote import RemoteFolder

# A page is under 1 KB, so one request for a small index is far cheaper than one for each page.
SMALL_INDEX, _LARGE_INDEX = 8 << 20, 256 << 20
_MANY_PAGES = 2048


class RemoteFrames:
    def __init__(self, folder: RemoteFolder, manifest: Manifest, cache: bool) -> None:
        self._manifest = manifest
        self._fetcher = Fetcher(folder.address, cache and folder.durable)
        self._fetcher.require_room(max(file.bytes for file in manifest.files()))
        self._holds_index, self._planned = manifest.index.bytes <= SMALL_INDEX, 0
        self._index: bytes | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_index": None}

    def planning(self, pages: int) -> None:
        """A planner that asks for many pages will ask for all."""
        self._planned += pages
        self._holds_index |= self._planned > _MANY_PAGES and self._manifest.index.bytes <= _LARGE_INDEX

    def last_frame(self, file: FrameFile) -> bytes:
        if file is self._manifest.index and self._holds_index:
            return self._whole_index()[file.offset :]
        return self._fetcher.read(file.name, file.sha256, [Span(file.offset, file.bytes - file.offset, file.crc)])[0]

    def read(self, table: BlockTable, blocks: Array, number: int) -> list[bytes]:
        """One frame of each block. Unless that is the page, the blocks are of one shard."""
        spans = _spans(table, blocks, number)
        if not spans or (number == PAGE and self._holds_index):
            return [self._whole_index()[offset : offset + size] for offset, size, _ in spans]
        file = self._manifest.index if number == PAGE else self._manifest.shards[table.shard[blocks[0]]]
        return self._fetcher.read(file.name, file.sha256, spans)

    def start(self, table: BlockTable, blocks: Mapping[int, Array]) -> set[Request]:
        """`blocks` are by frame number."""
        wanted: dict[int, list[Span]] = {}
        for number, some in blocks.items():
            if number != PAGE or not self._holds_index:
                shards = np.full(len(some), -1) if number == PAGE else table.shard[some]
                for shard, span in zip(shards.tolist(), _spans(table, some, number), strict=True):
                    wanted.setdefault(shard, []).append(span)
        requests: set[Request] = set()
        for shard, spans in wanted.items():
            file = self._manifest.index if shard < 0 else self._manifest.shards[shard]
            requests |= self._fetcher.start(file.name, file.sha256, spans)
        return requests

    def _whole_index(self) -> bytes:
        if self._index is None:
            file = self._manifest.index
            self._index = self._fetcher.read(file.name, file.sha256, [Span(0, file.bytes, file.sha256)])[0]
        return self._index


def _spans(table: BlockTable, blocks: Array, number: int) -> list[Span]:
    columns = table.offsets(blocks, number), table.size[blocks, number], table.crc[blocks, number]
    return list(map(Span, *(column.tolist() for column in columns)))

"""The files of one version of a dataset: its manifest, and where each frame lies in the others."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import numpy as np

from shardio.errors import CorruptError, InputError, ShardError, StorageError
from shardio.format import manifest
from shardio.format.chunk import Array, group_by_size
from shardio.format.frames import MAX_FRAME, Frame, decoding
from shardio.format.index import PAGE, BlockTable
from shardio.format.manifest import Column, File, FrameFile, Manifest
from shardio.format.vocab import Vocab, decode_dictionary
from shardio.storage.interface import Folder, MissingError
from shardio.storage.ranges import CheckedRange, Prefetch

# A page is under 1 KB, so one request for a whole index is often far cheaper than one for each page.
SMALL_INDEX, _LARGE_INDEX = 8 << 20, 256 << 20
_MANY_PAGES = 2048
_BATCH_BLOCKS, _BATCH_BYTES = 32, 2 << 20
_DECODE_RUN_BYTES = 4 << 20  # Each run has a fixed cost, and is copied a few times on its way.


class ReplacedError(StorageError):
    """A file of the version that was opened is gone, because the dataset has changed."""


def read_manifest(folder: Folder) -> Manifest:
    """Read a folder's current manifest, or explain why it has none."""
    with suppress(MissingError):
        with suppress(CorruptError, InputError):  # It may have been damaged on its way.
            return _read_manifest_once(folder)
        return _read_manifest_once(folder)
    raise _missing_manifest_error(folder)


def _read_manifest_once(folder: Folder) -> Manifest:
    place = folder.place(manifest.NAME)
    # Where asking for the size is cheap, it saves reading a huge file.
    if folder.high_latency or folder.size(manifest.NAME) <= manifest.MAX_BYTES:
        data = folder.read(manifest.NAME, manifest.MAX_BYTES + 1)
        if len(data) <= manifest.MAX_BYTES:
            return Manifest.decode(data, place)
    raise CorruptError(f"{place} is damaged: it is over the limit of {manifest.MAX_BYTES:,} bytes")


def _missing_manifest_error(folder: Folder) -> ShardError:
    if not folder.supports_listing:
        return StorageError(f"{folder.label}: no such dataset: the server has no {manifest.NAME} there")
    if folder.exists(manifest.STAGING) or folder.exists(manifest.LOCK):
        return StorageError(
            f"{folder.label} holds an unfinished write, not a dataset: "
            "wait for it if it is running, else run the same write again to continue it"
        )
    if not folder.exists():
        return StorageError(f"{folder.label}: no such dataset")
    if folder.is_folder() and any(re.fullmatch(manifest.DATA_FILE, name) for name in folder.names()):
        place = folder.place(manifest.NAME)
        return CorruptError(f"{place} is missing, and the shards beside it cannot be read without it")
    return StorageError(
        f"{folder.label} is not a dataset: a dataset is a folder with a {manifest.NAME}, made by shardio write"
    )


class DatasetFiles:
    """Reads the files that a folder's manifest named when this was opened. A copy holds none of their bytes.

    Frames come back compressed and unchecked. A frame's number is PAGE, or 1 plus the number of its column.
    """

    def __init__(self, folder: Folder, cache: bool) -> None:
        self.folder = folder
        self.cache = cache
        self.manifest = read_manifest(folder)
        self._reader = folder.range_reader(max(file.bytes for file in self.manifest.files()), cache)
        self.loaded_table: BlockTable | None = None
        self._expected_pages = 0
        index = self.manifest.index
        if index.bytes <= SMALL_INDEX:
            self._reader.expect_many_reads(index.name, index.bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": copy.copy(self._reader), "loaded_table": None}

    @property
    def table(self) -> BlockTable:
        if self.loaded_table is None:
            with decoding(self.folder.place(self.manifest.index.name)):
                self.loaded_table = BlockTable.decode(self._read_last_frame(self.manifest.index), self.manifest)
        return self.loaded_table

    def read_vocab(self, column: Column) -> Vocab:
        assert column.dictionary is not None
        with decoding(self.folder.place(column.dictionary.name)):
            vocab = decode_dictionary(self._read_last_frame(column.dictionary), column.kind)
            if len(vocab) != column.vocab_size:
                raise ValueError("the dictionary and the manifest disagree")
            return vocab

    def batches_of_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        share_of_batch = np.maximum(self.table.raw[start:stop].sum(axis=1) / _BATCH_BYTES, 1 / _BATCH_BLOCKS)
        for first, end in group_by_size(share_of_batch, 1):
            yield np.arange(start + first, start + end)

    def by_file(self, blocks: Array, number: int) -> Iterator[tuple[File, Array]]:
        """Split blocks into runs whose frames of this number are in one file."""
        if number == PAGE:
            yield self.manifest.index, blocks
            return
        start = 0
        for shard, run in groupby(self.table.shard[blocks].tolist()):
            stop = start + len(list(run))
            yield self.manifest.shards[shard], blocks[start:stop]
            start = stop

    def runs_to_decode(self, blocks: Array, number: int) -> Iterator[tuple[File, Array]]:
        """Like `by_file`, but each run is also small, so that decoding it needs little extra memory."""
        for file, run in self.by_file(blocks, number):
            for start, stop in group_by_size(self.table.raw[run, number].astype(np.int64), _DECODE_RUN_BYTES):
                yield file, run[start:stop]

    def read_frames(self, file: File, blocks: Array, number: int) -> list[Frame]:
        """Read the frame of this number from each block of a run that `by_file` gave."""
        return self._read(file, self._ranges(blocks, number), self.table.raw[blocks, number].tolist())

    def read_selected_frames(self, shard: File, blocks: Array, selected: Array) -> list[Frame]:
        """Read, in their stored order, the frames that a [blocks, columns] mask selects from a run in one shard."""
        table = self.table
        sizes, raws, crcs = table.size[blocks, 1:].astype(np.int64), table.raw[blocks, 1:], table.crc[blocks, 1:]
        offsets = table.offsets(blocks, 1)[:, None] + sizes.cumsum(axis=1) - sizes
        ranges = map(CheckedRange, offsets[selected].tolist(), sizes[selected].tolist(), crcs[selected].tolist())
        return self._read(shard, list(ranges), raws[selected].tolist())

    def prefetch(self, blocks_by_frame: Mapping[int, Array]) -> set[Prefetch]:
        by_file: dict[File, list[CheckedRange]] = {}
        for number, blocks in blocks_by_frame.items():
            for file, run in self.by_file(blocks, number):
                by_file.setdefault(file, []).extend(self._ranges(run, number))
        started = [self._reader.prefetch(file.name, file.sha256, ranges) for file, ranges in by_file.items()]
        return set().union(*started)

    def expect_pages(self, count: int) -> None:
        """Note that a planner is about to read pages. One that asks for many will ask for all."""
        self._expected_pages += count
        index = self.manifest.index
        if self._expected_pages > _MANY_PAGES and index.bytes <= _LARGE_INDEX:
            self._reader.expect_many_reads(index.name, index.bytes)

    @contextmanager
    def expecting(self, name: str) -> Iterator[None]:
        """If this file turns out to be gone, raise a CorruptError, or a ReplacedError if the manifest has changed."""
        try:
            yield
        except StorageError as error:
            # A network file system may report a file that was deleted elsewhere with some other error.
            if not isinstance(error, MissingError) and (self.folder.high_latency or self.folder.exists(name)):
                raise
            with suppress(StorageError):
                if read_manifest(self.folder) == self.manifest:
                    raise CorruptError(f"{self.folder.place(name)} is missing") from error
            raise self.replaced_error(name) from error

    def replaced_error(self, name: str) -> ReplacedError:
        return ReplacedError(
            f"{self.folder.label} was replaced or deleted while it was being read ({name} is gone): open it again. "
            "An append that widens the type of a column also replaces the dataset"
        )

    def _ranges(self, blocks: Array, number: int) -> list[CheckedRange]:
        table = self.table
        offsets, sizes, crcs = table.offsets(blocks, number), table.size[blocks, number], table.crc[blocks, number]
        return list(map(CheckedRange, offsets.tolist(), sizes.tolist(), crcs.tolist()))

    def _read(self, file: File, ranges: list[CheckedRange], raw_sizes: list[int]) -> list[Frame]:
        with self.expecting(file.name):
            found = self._reader.read(file.name, file.sha256, ranges)
        return list(map(Frame, found, raw_sizes, [int(wanted.checksum) for wanted in ranges]))

    def _read_last_frame(self, file: FrameFile) -> Frame:
        size = file.bytes - file.offset
        if not 0 < size <= 2 * MAX_FRAME or file.raw > MAX_FRAME:
            raise ValueError(f"{manifest.NAME} declares a frame that is empty or over {MAX_FRAME:,} bytes")
        return self._read(file, [CheckedRange(file.offset, size, file.crc)], [file.raw])[0]

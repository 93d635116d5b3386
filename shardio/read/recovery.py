"""Lets a reader finish on its version of a dataset after an append.

An append keeps the shards, but replaces the index and the dictionaries. The new ones begin with the contents of the
old ones, so those can be rebuilt from the successor, the version that is now in the folder.

An overwrite can leave the same shards too, for example with other words under the same codes. So whatever is rebuilt
must match the checksums of the reader's own version, or else the dataset counts as replaced.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shardio.errors import StorageError
from shardio.format import frames
from shardio.format.blocks import decode_pages
from shardio.format.chunk import Array, Chunk
from shardio.format.frames import Frame, decoding
from shardio.format.index import PAGE, BlockTable, LengthHistogram
from shardio.format.manifest import Column, Manifest
from shardio.format.vocab import Vocab, encode_dictionary
from shardio.read.files import DatasetFiles, ReplacedError

T = TypeVar("T")


class AppendRecovery:
    """Rebuilds the block table, the pages and the dictionaries of `own`, or raises a ReplacedError."""

    def __init__(self, own: DatasetFiles) -> None:
        self._own = own
        self._index = own.manifest.index
        self._block_count = sum(shard.blocks for shard in own.manifest.shards)
        self._list_columns = {
            column.name: number for number, column in enumerate(own.manifest.columns) if column.type.is_list
        }
        self._successor: DatasetFiles | None = None

    def table(self) -> BlockTable:
        table = self._with_successor(self._index.name, self._rebuild_table)
        if not self._may_have_new_page(table).any():
            frame = table.encode()
            if (frame.raw, frame.crc) != (self._index.raw, self._index.crc):
                raise self._own.replaced_error(self._index.name)
        return table

    def pages(self, blocks: Array) -> list[Frame]:
        table = self._own.table
        if len(table.examples) != self._block_count:  # A section of the table numbers its blocks differently.
            raise self._own.replaced_error(self._index.name)
        pages = self._with_successor(self._index.name, lambda successor: self._rebuild_pages(successor, blocks))
        matches = table.crc[blocks, PAGE] == [page.crc for page in pages]
        if not (matches | self._may_have_new_page(table, blocks)).all():
            raise self._own.replaced_error(self._index.name)
        return pages

    def vocab(self, column: Column) -> Vocab:
        stored = column.dictionary
        assert stored is not None
        vocab = self._with_successor(stored.name, lambda successor: self._rebuild_vocab(successor, column))
        candidates = [vocab]
        if column.type.item == "int":  # shardio 0.1.0 stored the names of int labels with counts of zero.
            candidates.append(Vocab(vocab.words, kind="labels"))
        for candidate in candidates:
            frame = encode_dictionary(candidate, high_compression=True)
            if (frame.raw, frame.crc) == (stored.raw, stored.crc):
                return candidate
        raise self._own.replaced_error(stored.name)

    def _with_successor(self, missing_file: str, rebuild: Callable[[DatasetFiles], T]) -> T:
        """Call `rebuild` with the successor, and with the next one if a further append deletes that one's files."""
        successor = self._successor or self._open_successor(missing_file)
        while True:
            try:
                return rebuild(successor)
            except ReplacedError:
                successor = self._open_successor(missing_file)

    def _open_successor(self, missing_file: str) -> DatasetFiles:
        try:
            files = DatasetFiles(self._own.folder, self._own.cache)
        except StorageError as error:
            raise self._own.replaced_error(missing_file) from error
        if not _extends(files.manifest, self._own.manifest):
            raise self._own.replaced_error(missing_file)
        self._successor = files
        return files

    def _may_have_new_page(self, table: BlockTable, blocks: Array | slice = slice(None)) -> Array:
        """Which blocks have a page that no checksum can confirm.

        If a list column has no items in a block, its lengths may be stored as nil or as zeros, and an append may
        change one into the other.
        """
        is_empty: Array = table.items[blocks][:, list(self._list_columns.values())] == 0
        return np.asarray(is_empty.any(axis=1))

    def _rebuild_pages(self, successor: DatasetFiles, blocks: Array) -> list[Frame]:
        """The successor's pages, without the entries of columns that were added."""
        pages = successor.read_frames(successor.manifest.index, blocks, PAGE)
        columns = len(self._own.manifest.columns)
        if len(successor.manifest.columns) == columns:
            return pages
        with decoding(successor.folder.place(successor.manifest.index.name)):
            return [frames.pack(page[:columns]) for page in frames.unpack(pages)]

    def _rebuild_table(self, successor: DatasetFiles) -> BlockTable:
        """The first rows and columns of the successor's table."""
        new, count, columns = successor.table, self._block_count, len(self._own.manifest.columns)
        size, raw, crc = (array[:count, : 1 + columns].astype(np.uint32) for array in (new.size, new.raw, new.crc))
        if len(successor.manifest.columns) > columns:
            successor.expect_pages(count)
            for blocks in successor.batches_of_blocks(0, count):
                for block, page in zip(blocks, self._rebuild_pages(successor, blocks), strict=True):
                    size[block, PAGE], raw[block, PAGE], crc[block, PAGE] = len(page.data), page.raw, page.crc
        histograms = self._rebuild_histograms(successor)
        return BlockTable(
            new.examples[:count], new.shard[:count], size, raw, crc, new.items[:count, :columns], histograms
        )

    def _rebuild_histograms(self, successor: DatasetFiles) -> dict[str, LengthHistogram]:
        """The successor's histograms, less the lengths in the appended blocks."""
        new = successor.table
        counts = {name: new.histograms[name].counts.copy() for name in self._list_columns}
        with decoding(successor.folder.place(successor.manifest.index.name)):
            for blocks in successor.batches_of_blocks(self._block_count):
                pages = frames.unpack(successor.read_frames(successor.manifest.index, blocks, PAGE))
                lengths = decode_pages(pages, new.examples[blocks].tolist(), list(self._list_columns.values()))
                for name, appended in zip(self._list_columns, lengths, strict=True):
                    np.subtract.at(counts[name], new.histograms[name].lengths.searchsorted(appended), 1)
        return {
            name: LengthHistogram(new.histograms[name].lengths[left > 0], left[left > 0])
            for name, left in counts.items()
        }

    def _rebuild_vocab(self, successor: DatasetFiles, column: Column) -> Vocab:
        """The first words of the successor's dictionary, with their counts less those in the appended blocks."""
        number = self._own.manifest.columns.index(column)
        new = successor.read_vocab(successor.manifest.columns[number])
        counts = np.array(new.counts, np.int64)
        for blocks in successor.batches_of_blocks(self._block_count):
            for shard, run in successor.by_file(blocks, 1 + number):
                with decoding(successor.folder.place(shard.name)):
                    for value in frames.unpack(successor.read_frames(shard, run, 1 + number)):
                        if value is not None:
                            np.subtract.at(counts, _ids_in_frame(value, column), 1)
        own = slice(new.first, column.vocab_size)
        return Vocab(new.words[own], kind=new.kind, counts=counts[own])


def _ids_in_frame(value: dict[str, Any], column: Column) -> Array:
    """The ids in a frame's msgpack value, without the placeholders of missing fields and without negative labels."""
    missing = frames.unpack_array(value["missing"]) if "missing" in value else None
    ids = Chunk(column.type, frames.unpack_array(value["values"]), missing=missing).filled_values()
    return np.asarray(ids[ids >= 0])


def _extends(new: Manifest, old: Manifest) -> bool:
    """Whether appends that kept the old shards could have made the new version."""
    has_grown = len(new.shards) > len(old.shards) or new.index == old.index  # An append may add only label names.
    return (
        has_grown
        and new.shards[: len(old.shards)] == old.shards
        and len(new.columns) >= len(old.columns)
        and all(
            (now.name, now.type) == (before.name, before.type) and (now.dictionary or not before.dictionary)
            for before, now in zip(old.columns, new.columns, strict=False)
        )
    )

"""Recoding: brings the blocks of staged parts or merged datasets under the new dataset's columns and dictionaries.

Each input is cut into sections, and one task recodes one section. Only tasks touch the examples.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shardio.format import frames
from shardio.format.blocks import Block, encode_column
from shardio.format.chunk import Array, Chunk, group_by_size
from shardio.format.frames import NO_FRAME, Frame
from shardio.format.index import BlockTable
from shardio.format.manifest import Column
from shardio.format.schema import CODE, CODES, JSON
from shardio.format.vocab import Vocab, has_ties, hashes
from shardio.parallel import map_in_batches
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.store import Store
from shardio.storage.interface import Folder
from shardio.write.shards import IndexEntries, Segment, write_scratch, write_segment
from shardio.write.table import MANY_COLUMNS, Cells, ExampleTable, is_oversize, is_sparse, split_block

SECTION_BYTES = 16 << 20  # Uncompressed.


@dataclass(frozen=True)
class Section:
    """Consecutive blocks of an input, with their rows of its block table, so that no task loads the whole table."""

    store: Store
    table: BlockTable

    def open(self) -> Store:
        """A store that has only these blocks."""
        return self.store.for_section(self.table)


class InputBlock(NamedTuple):
    """One block of an input: the frames that it has, and the lengths of its list columns, both by name."""

    number: int
    examples: int
    frames: Mapping[str, Frame]
    lengths: Mapping[str, Array]


def load_ahead(stores: Sequence[Store], *, tables: bool, dictionaries: bool) -> Iterator[Store]:
    """Copies of the stores, whose block tables and dictionaries are fetched before their use and freed after it."""

    def load(store: Store) -> Store:
        copy = store.for_section(store.unloaded().table) if tables else store.unloaded()
        if dictionaries and store.folder.high_latency:  # Otherwise each is loaded when it is needed.
            for name, column in store.columns.items():
                if column.type.item == "code":
                    copy.vocab(name)
        return copy

    return map_in_batches(load, stores, max((store.folder.concurrency for store in stores), default=1))


def cut_sections(store: Store) -> list[Section]:
    """Cut an input into sections. They are larger if its dictionaries are, since a task may have to load those."""
    dictionary_bytes = sum(column.dictionary.raw for column in store.columns.values() if column.dictionary)
    sizes = store.table.raw.sum(axis=1, dtype=np.int64)
    sections = group_by_size(sizes, max(SECTION_BYTES, 4 * dictionary_bytes))
    unloaded = store.unloaded()
    return [Section(unloaded, store.table.section(*bounds)) for bounds in sections]


def read_batches(store: Store, names: Sequence[str]) -> Iterator[list[InputBlock]]:
    """These columns of all blocks, checked but still compressed, a few blocks at a time."""
    for blocks in fetch_blocks_ahead(store, names, store.batches_of_blocks()):
        examples = store.table.examples[blocks].tolist()
        pages = store.pages(blocks, names)
        yield list(map(InputBlock, blocks.tolist(), examples, store.block_frames(blocks, names), pages))


def reindex_section(section: Section, columns: int) -> IndexEntries:
    """The index entries of blocks that stay in their shards during an append. Their columns keep their numbers."""
    store, entries = section.open(), IndexEntries(columns)
    table, numbers = store.table, {name: number for number, name in enumerate(store.columns)}
    for blocks in fetch_blocks_ahead(store, [], store.batches_of_blocks()):
        for block, page in zip(blocks, store.pages(blocks, store.columns), strict=True):
            stored = np.stack([table.size[block, 1:], table.raw[block, 1:], table.crc[block, 1:]], axis=1)
            present = np.flatnonzero(stored[:, 0])
            present_frames = dict(zip(present.tolist(), stored[present].tolist(), strict=True))
            entries.add(int(table.examples[block]), present_frames, {numbers[name]: page[name] for name in page})
    entries.count_lengths()
    return entries


@dataclass(frozen=True)
class RecodeTask:
    """All that a worker needs to recode one section. Of the dictionaries, that is the new code of each old code.

    Attributes:
        codes: A frame with those new codes by column, and with the classes of each column whose strings become codes.
        codes_file: The scratch file that holds the frame's data instead, if several tasks share it.
    """

    section: Section
    columns: Sequence[Column]
    work: Folder
    codes: Frame
    codes_file: str | None

    def open(self) -> "Recoder":
        codes, place = self.codes, "a task"
        if self.codes_file:
            codes, place = codes._replace(data=self.work.read(self.codes_file)), self.work.place(self.codes_file)
        with frames.decoding(place):
            ((packed, class_names),) = frames.unpack([codes])
            new_codes = {name: frames.unpack_array(array).astype(np.int32) for name, array in packed.items()}
        classes = {name: Vocab(words, kind="labels") for name, words in class_names.items()}
        return Recoder(self.section.open(), self.columns, new_codes, classes)


def plan_recoding(
    stores: Sequence[Store], columns: Sequence[Column], vocabs: Mapping[str, Vocab], work: Folder
) -> Iterator[RecodeTask]:
    """One task for each section of each input, in order."""
    lookups = {name: _lookup(vocab) for name, vocab in vocabs.items()}
    for store in load_ahead(stores, tables=True, dictionaries=True):
        coded = [name for name, column in store.columns.items() if column.type.item == "code" and name in lookups]
        plain = [name for name, column in store.columns.items() if column.type == JSON and name in lookups]
        new_codes = {name: frames.pack_array(lookups[name](store.vocab(name).words)) for name in coded}
        codes = frames.pack([new_codes, {name: vocabs[name].words for name in plain}])
        sections, codes_file = cut_sections(store), None
        if len(sections) > 1:
            codes_file = str(write_scratch(work, [codes.data]))
            codes = codes._replace(data=b"")
        for section in sections:
            yield RecodeTask(section, columns, work, codes, codes_file)


def recode_section(task: RecodeTask, shard_size: int) -> Segment:
    """Recode a section's blocks, in their own order, into a segment."""
    recoder = task.open()
    blocks = (new for batch in recoder.batches() for old in batch for new in recoder.encode(old, shard_size))
    return write_segment(blocks, len(task.columns), task.work)


class Recoder:
    """Converts the blocks of one store to the given columns.

    `new_codes` maps its codes to theirs, and `classes` gives codes to its columns of one plain string for each example.
    """

    def __init__(
        self, store: Store, columns: Sequence[Column], new_codes: Mapping[str, Array], classes: Mapping[str, Vocab]
    ) -> None:
        self._store = store
        self._columns = columns
        self._new_codes = new_codes
        self._classes = classes
        self._numbers = {column.name: number for number, column in enumerate(columns)}
        self._word_sizes = {  # These are the columns that give up their dictionary.
            name: 1 + np.fromiter(map(len, store.vocab(name).words), np.int64)
            for name, column in store.columns.items()
            if column.type == CODES and name not in new_codes
        }

    def batches(self) -> Iterator[list[InputBlock]]:
        return read_batches(self._store, list(self._store.columns))

    def encode(self, old: InputBlock, shard_size: int) -> Iterable[Block]:
        """The block under the new columns, split if it no longer fits a shard. Unchanged frames are only copied."""
        new = Block(old.examples, {}, {})
        for number in self._present_columns(old):
            column = self._columns[number]
            name, frame = column.name, old.frames[column.name]
            if name in self._new_codes or self._store.columns[name].type != column.type:
                frame = encode_column(self._convert(self._read(old, column), column))
            new.frames[number] = frame
        for name, lengths in old.lengths.items():
            if self._columns[self._numbers[name]].type.is_list:
                new.lengths[self._numbers[name]] = lengths
        if is_oversize(new, shard_size):
            return split_block(new, self.decode(old), self._columns, shard_size)
        return [new]

    def decode(self, old: InputBlock) -> ExampleTable:
        """The block's examples under the new columns. Their sizes decide where the blocks of a shuffle end."""
        count = len(self._columns)
        sizes = np.full(old.examples, 4.0 + 2 * count)
        dense, sparse = {}, []
        for number in self._present_columns(old) if count > MANY_COLUMNS else range(count):
            column = self._columns[number]
            chunk = self._read(old, column)
            sizes += self._shares(old, column.name, chunk)
            chunk = self._convert(chunk, column)
            if is_sparse(len(chunk.present_rows()), old.examples, count):
                sparse.append(Cells.of(number, chunk))
            else:
                dense[number] = chunk
        return ExampleTable.of(sizes.astype(np.int64), dense, sparse)

    def _present_columns(self, old: InputBlock) -> list[int]:
        return sorted(self._numbers[name] for name in old.frames)

    def _read(self, old: InputBlock, column: Column) -> Chunk:
        """One column of a block, as the input holds it."""
        name = column.name
        if name not in self._store.columns:
            return Chunk.absent(old.examples, column.type)
        return self._store.decode_frame(old.number, name, old.frames.get(name, NO_FRAME), old.lengths.get(name))

    def _convert(self, chunk: Chunk, column: Column) -> Chunk:
        if column.name in self._new_codes:
            chunk = chunk.with_filled_values(column.type, self._new_codes[column.name].take(chunk.filled_values()))
        elif column.name in self._classes:
            chunk = chunk.with_filled_values(CODE, self._classes[column.name].lookup(chunk.filled_values()))
        return chunk if chunk.type == column.type else chunk.cast(column.type, self._store.words(column.name))

    def _shares(self, old: InputBlock, name: str, chunk: Chunk) -> Array | float:
        """Each example's share of one column's uncompressed bytes."""
        size = old.frames.get(name, NO_FRAME).raw
        if name in self._word_sizes:
            size = self._word_sizes[name].take(chunk.values).sum()
        if chunk.lengths is None:
            return size / old.examples
        shares: Array = chunk.lengths * (size / max(chunk.lengths.sum(), 1))
        return shares


def _lookup(vocab: Vocab) -> Callable[[Sequence[str]], Array]:
    """A search among hashes that gives what `vocab.lookup` would, faster, and without a dict's 70 bytes for each word.

    Hashes suffice if no two are equal, because every word that is in use is in the vocabulary.
    """
    known = hashes(vocab.words)[vocab.first :]
    ids = known.argsort() + vocab.first
    known.sort()
    return vocab.lookup if has_ties(known) or not len(known) else partial(_search_hashes, known, ids, vocab.unknown)


def _search_hashes(known: Array, ids: Array, unknown: int, words: Sequence[str]) -> Array:
    wanted = hashes(words)
    order = wanted.argsort()  # A search in rising order is much faster.
    positions = np.empty_like(order)
    positions[order] = known[:-1].searchsorted(wanted[order])
    return np.where(known[positions] == wanted, ids[positions], unknown)

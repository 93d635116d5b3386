"""An open dataset: checked access to its index, its vocabularies and its blocks."""

import copy
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from shardio.errors import NoColumnError, ShardWarning, StorageError, UsageError, listing, name_list
from shardio.format import frames
from shardio.format.blocks import decode_columns, decode_pages
from shardio.format.chunk import Array, Chunk, concat_one_by_one
from shardio.format.frames import Frame, decoding
from shardio.format.index import PAGE, BlockTable, LengthHistogram
from shardio.format.manifest import Column, File
from shardio.format.schema import WORD_NAMES, pick_length_column
from shardio.format.vocab import Vocab, with_lazy_counts
from shardio.read.files import DatasetFiles, ReplacedError
from shardio.read.recovery import AppendRecovery
from shardio.storage.interface import Folder
from shardio.storage.ranges import Prefetch

_CACHE_ENTRY_BYTES = 250  # What a key and its place in the dict take.


class FrameCache:
    """Decompressed frames in memory, up to `limit` bytes. A pickle of it is empty.

    It fills up and then keeps what it has: an epoch visits every block once, so evicting would leave nothing to find.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._frames: dict[Hashable, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCache, (self._limit,)

    def get(self, key: Hashable) -> bytes | None:
        return self._frames.get(key)

    def offer(self, key: Hashable, data: Any) -> None:
        """Keep a copy of this buffer, if there is room."""
        size = len(data) + _CACHE_ENTRY_BYTES
        if self._used + size <= self._limit and key not in self._frames:
            self._used += size
            self._frames[key] = bytes(data)


class Store:
    """One version of a dataset, which stays readable when the dataset is appended to.

    Opening reads only the manifest. The block table and the vocabularies are loaded when they are first needed, and
    a pickle leaves them out. Where a method takes `blocks`, that is an array of block numbers.
    With `cache`, downloads go through the disk cache.
    """

    def __init__(self, folder: Folder, frame_cache: FrameCache | None = None, *, cache: bool = True) -> None:
        self._files = DatasetFiles(folder, cache)
        self.frame_cache = frame_cache
        self.folder = folder
        self.manifest = self._files.manifest
        self.columns = {column.name: column for column in self.manifest.columns}
        self._column_numbers = {name: number for number, name in enumerate(self.columns)}
        self._vocabs: dict[str, Vocab] = {}
        self._index_recovery: AppendRecovery | None = None  # Set once an append has deleted the index.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_files": copy.copy(self._files), "_vocabs": {}, "_index_recovery": None}

    def unloaded(self) -> "Store":
        """A copy whose block table and vocabularies are loaded separately, and so are freed with it."""
        return copy.copy(self)

    def for_section(self, table: BlockTable) -> "Store":
        """An unloaded copy that has only the blocks of this section of the block table."""
        store = self.unloaded()
        store._files.loaded_table = table
        return store

    def expecting(self, name: str) -> AbstractContextManager[None]:
        """A context in which the error for a missing file says whether the dataset is damaged or was replaced."""
        return self._files.expecting(name)

    # Columns and vocabularies

    def select(self, names: str | Iterable[str] | None) -> list[Column]:
        """The columns of these names, in this order, or all columns."""
        if names is None:
            return list(self.columns.values())
        names = name_list(names)
        if unknown := [name for name in names if name not in self.columns]:
            raise UsageError(
                f"{self.folder.label} has no column {listing(unknown)}; it has {listing(self.columns, 40)}"
            )
        if len(set(names)) < len(names):
            raise UsageError(f"a column is named twice in {names}")
        return [self.columns[name] for name in names]

    def length_column(self, among: Sequence[Column] = (), named: str | None = None) -> str | None:
        """The column that gives an example's length: the named one, else the best of `among`, else the best of all."""
        if named is not None:
            (column,) = self.select([named])
            if not column.type.is_list:
                raise UsageError(f"column {named!r} holds {column.type.describe()}, so it has no lengths to follow")
            return named
        for candidates in (among, self.manifest.columns):
            best = pick_length_column(column.name for column in candidates if column.type.is_list)
            if best is not None:
                return best
        return None

    def token_column(self, among: Iterable[Column]) -> str | None:
        """A list column with a usual name for tokens, else one that holds no labels, else the length column."""
        lists = [column for column in among if column.type.is_list and column.kind != "labels"]
        return self.length_column([column for column in lists if column.name in (*WORD_NAMES, "input_ids")] or lists)

    def frame_number(self, name: str) -> int:
        """The position of a column's frame in the block table's `size`, `raw` and `crc`."""
        return 1 + self._column_numbers[name]

    def vocab(self, name: str) -> Vocab:
        """The vocabulary of a column that has a dictionary."""
        if name not in self._vocabs:
            vocab = self.stored_vocab(name)
            if self.columns[name].type.item == "int" and not any(vocab.counts):  # shardio 0.1.0 stored zeros.
                vocab = with_lazy_counts(vocab, partial(self.unloaded()._count_int_labels, name))
            self._vocabs[name] = vocab
        return self._vocabs[name]

    def stored_vocab(self, name: str) -> Vocab:
        """Read a column's dictionary, with the counts that it holds."""
        try:
            return self._files.read_vocab(self.columns[name])
        except ReplacedError:
            return (self._index_recovery or AppendRecovery(self._files)).vocab(self.columns[name])

    def _count_int_labels(self, name: str) -> Array:
        """Read a column to count its labels. A vocabulary may outlive its dataset, and must then still be saved."""
        counts = np.zeros(self.columns[name].vocab_size, np.int64)
        try:
            for blocks in self.batches_of_blocks():
                counts += self.read(blocks, [name])[name].count_ids(len(counts))
        except StorageError as error:
            warnings.warn(f"the labels of {name!r} have counts of zero, since {error}", ShardWarning, stacklevel=4)
            counts[:] = 0
        return counts

    def words(self, name: str) -> Array | None:
        """The strings that a column's codes stand for, or None if it has no codes."""
        return self.vocab(name).array if self.columns[name].type.item == "code" else None

    # The index. Where a column's name may be None, that stands for a column whose lengths are all 0.

    @property
    def table(self) -> BlockTable:
        try:
            return self._files.table
        except ReplacedError:
            self._index_recovery = AppendRecovery(self._files)
            self._files.loaded_table = self._index_recovery.table()
            return self._files.table

    def histogram(self, name: str | None) -> LengthHistogram:
        """How many examples have each length in a column."""
        if name is None:
            return LengthHistogram(np.zeros(1, np.int64), np.array([self.manifest.examples]))
        return self.table.histograms[name]

    def items(self, name: str | None) -> Array:
        """How many list items each block holds in a column."""
        if name is None:
            return np.zeros_like(self.table.examples)
        return self.table.items[:, self._column_numbers[name]].astype(np.int64)

    def batches_of_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """A range of blocks in order, as many at a time as are worth one call and are small when decoded."""
        block_count = len(self.table.examples)  # Only this class can rebuild the table, if an append has deleted it.
        return self._files.batches_of_blocks(start, block_count if stop is None else stop)

    def lengths(self, blocks: Array, name: str | None) -> Array:
        """One column's lengths in these blocks, end to end, for planning. This reads only the index."""
        if name is None:
            return np.zeros(self.table.examples[blocks].sum(), np.int64)
        self._files.expect_pages(len(blocks))
        return self.joined_pages(blocks, [name])[name]

    def joined_pages(self, blocks: Array, names: Iterable[str]) -> dict[str, Array]:
        """For those of these columns that are lists, their lengths in these blocks, end to end."""
        (joined,) = self._decode_pages(blocks, names, [slice(None)])
        return joined

    def pages(self, blocks: Array, names: Iterable[str]) -> list[dict[str, Array]]:
        """Like `joined_pages`, for each block on its own."""
        return self._decode_pages(blocks, names, [slice(place, place + 1) for place in range(len(blocks))])

    def _decode_pages(self, blocks: Array, names: Iterable[str], runs: list[slice]) -> list[dict[str, Array]]:
        names = [name for name in names if self.columns[name].type.is_list]
        if not names:
            return [{} for _ in runs]
        numbers = [self._column_numbers[name] for name in names]
        index, sizes = self.manifest.index, self.table.examples[blocks].tolist()
        with decoding(self.folder.place(index.name)):
            pages = self._read_values(index, blocks, PAGE)
            return [dict(zip(names, decode_pages(pages[run], sizes[run], numbers), strict=True)) for run in runs]

    # Blocks

    def prefetch(self, blocks: Array, names: Iterable[str]) -> set[Prefetch]:
        """Begin to fetch these blocks' pages and columns, where that pays. Hold the result until they are read."""
        if not self.folder.high_latency:
            return set()
        _ = self.table  # Loading it shows whether an append has deleted the index.
        numbers = [self.frame_number(name) for name in names] + ([] if self._index_recovery else [PAGE])
        return self._files.prefetch({number: self._uncached(blocks, number) for number in numbers})

    def read(self, blocks: Array, names: Sequence[str]) -> dict[str, Chunk]:
        """Decode these columns of these blocks, end to end."""
        prefetches = self.prefetch(blocks, names)
        try:
            lengths = self.joined_pages(blocks, names)
            return {name: self.column(blocks, name, lengths.get(name)) for name in names}
        finally:
            prefetches.clear()  # A traceback would keep them running.

    def column(self, blocks: Array, name: str, lengths: Array | None) -> Chunk:
        """Decode one column of some blocks, end to end. `lengths` is the column's entry in their `joined_pages`."""
        column, number = self.columns[name], self.frame_number(name)
        runs = list(self._files.runs_to_decode(blocks, number))

        def decode_runs() -> Iterator[Chunk]:
            stop = 0
            for shard, run in runs:
                sizes = self.table.examples[run].tolist()
                start, stop = stop, stop + sum(sizes)
                own_lengths = None if lengths is None else lengths[start:stop]
                with self._decoding_column(shard, name):
                    chunk = _decode(self._read_values(shard, run, number), column, sizes, own_lengths)
                yield chunk

        if len(runs) == 1:
            (joined,) = decode_runs()
        elif lengths is None:
            joined = concat_one_by_one(decode_runs(), self.table.examples[blocks].sum())
        else:  # An item takes at least a byte, so a damaged page cannot make this allocate more than the frames do.
            joined = concat_one_by_one(decode_runs(), min(lengths.sum(), self.table.raw[blocks, number].sum()))
        joined.lengths = lengths  # Columns with equal lengths go on sharing one array.
        return joined

    def block_frames(self, blocks: Array, names: Iterable[str] | None = None) -> list[dict[str, Frame]]:
        """For each block, the checked but still compressed frames that it has in these columns, or in all."""
        table, all_names = self.table, list(self.columns)
        is_wanted = np.zeros(len(all_names), bool)
        is_wanted[[self._column_numbers[name] for name in (all_names if names is None else names)]] = True
        result = []
        for shard, run in self._files.by_file(blocks, 1):
            selected = (table.size[run, 1:] > 0) & is_wanted
            stored = iter(self._files.read_selected_frames(shard, run, selected))
            for row in selected:
                found = {all_names[number]: next(stored) for number in np.flatnonzero(row).tolist()}
                with decoding(self.folder.place(shard.name)):
                    frames.check(list(found.values()))
                result.append(found)
        return result

    def decode_frame(self, block: int, name: str, frame: Frame, lengths: Array | None) -> Chunk:
        """Decode one frame from `block_frames`. `lengths` are the column's in the block's page, if it is a list."""
        with self._decoding_column(self.manifest.shards[self.table.shard[block]], name):
            return _decode(frames.unpack([frame]), self.columns[name], [int(self.table.examples[block])], lengths)

    def _decoding_column(self, shard: File, name: str) -> AbstractContextManager[None]:
        return decoding(f"{self.folder.place(shard.name)} (column {name!r})")

    def _read_values(self, file: File, blocks: Array, number: int) -> list[Any]:
        """The msgpack value of one frame of each block, through the frame cache. Call it under `decoding`."""
        cache = self.frame_cache
        if cache is None:
            return frames.unpack(self._read_frames(file, blocks, number))
        keys = self._cache_keys(blocks, number)
        found = [cache.get(key) for key in keys]
        if missing := [index for index, raw in enumerate(found) if raw is None]:
            decompressed = frames.decompress(self._read_frames(file, blocks[missing], number))
            for index, raw in zip(missing, decompressed, strict=True):
                found[index] = raw
                cache.offer(keys[index], raw)
        return [frames.parse(raw) for raw in found]

    def _read_frames(self, file: File, blocks: Array, number: int) -> list[Frame]:
        if number != PAGE:
            return self._files.read_frames(file, blocks, number)
        if self._index_recovery is None:
            try:
                return self._files.read_frames(file, blocks, PAGE)
            except ReplacedError:
                self._index_recovery = AppendRecovery(self._files)
        return self._index_recovery.pages(blocks)

    def _cache_keys(self, blocks: Array, number: int) -> list[tuple[str, int, int]]:
        return [(self.manifest.digest, block, number) for block in blocks.tolist()]

    def _uncached(self, blocks: Array, number: int) -> Array:
        """Those blocks whose frame of this number is not in the frame cache."""
        if self.frame_cache is None:
            return blocks
        return blocks[[self.frame_cache.get(key) is None for key in self._cache_keys(blocks, number)]]


def _decode(values: list[Any], column: Column, examples: list[int], lengths: Array | None) -> Chunk:
    chunk = decode_columns(values, column.type, examples, lengths)
    if column.type.item == "code" and chunk.values.size and int(chunk.values.max()) >= column.vocab_size:
        raise ValueError("a code is not in the dictionary")
    return chunk


class Vocabs(Mapping[str, Vocab]):
    """A dataset's vocabularies, as a read-only mapping from column names. Each is loaded when it is first used.

    Args:
        store: The open dataset.
        given: Vocabularies that take the place of the stored ones.

    Example:
        >>> from shardio import ShardReader
        >>> vocabs = ShardReader("out/").vocab
        >>> "token" in vocabs
        True
    """

    def __init__(self, store: Store, given: Mapping[str, Vocab] | None = None) -> None:
        self._store = store
        self._given = dict(given or {})
        self._names = [name for name, column in store.columns.items() if column.dictionary or name in self._given]

    def __getitem__(self, name: str) -> Vocab:
        if name not in self._names:
            raise NoColumnError(f"{self._store.folder.label} has no vocabulary for {name!r}, only for {listing(self)}")
        return self._given[name] if name in self._given else self._store.vocab(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<vocabularies for {listing(self)}>"

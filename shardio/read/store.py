"""An open dataset: checked access to its index, dictionaries and blocks."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from shardio.errors import CorruptError, StorageError, UsageError, listing, name_list
from shardio.format import blocks as block_format
from shardio.format import frames, manifest
from shardio.format.chunk import Array, Chunk, concat
from shardio.format.frames import Frame, decoding
from shardio.format.index import PAGE, BlockTable, LengthHistogram
from shardio.format.manifest import Column, FrameFile
from shardio.format.schema import pick_length_column
from shardio.format.vocab import Vocab, decode_dictionary
from shardio.read.commits import read_manifest as read_manifest
from shardio.read.memory import FrameCache as FrameCache
from shardio.read.remoteframes import RemoteFrames
from shardio.storage.address import MissingError
from shardio.storage.fetch import Request
from shardio.storage.local import Folder
from shardio.storage.remote import RemoteFolder

_BATCH_BLOCKS, _BATCH_BYTES = 32, 2 << 20


class Store:
    """One version of a dataset. Opening reads the manifest alone; the rest is loaded when it is needed."""

    def __init__(self, folder: Folder, frame_cache: FrameCache | None = None, *, cache: bool = True) -> None:
        """Without `cache`, a remote dataset is read from its server alone."""
        self.folder, self._memory = folder, frame_cache
        self.manifest = read_manifest(folder)
        self._remote = RemoteFrames(folder, self.manifest, cache) if isinstance(folder, RemoteFolder) else None
        self.columns = {column.name: column for column in self.manifest.columns}
        self._numbers = {name: number for number, name in enumerate(self.columns)}
        self._vocabs: dict[str, Vocab] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what a worker can load for itself."""
        return {**{key: value for key, value in vars(self).items() if key != "table"}, "_vocabs": {}}

    def unloaded(self) -> "Store":
        """The same version of the dataset, with an index and dictionaries that are freed when the copy is."""
        store = copy.copy(self)
        store._remote = copy.copy(self._remote)
        return store

    def for_section(self, table: BlockTable) -> "Store":
        """An unloaded copy that has only the blocks of this section of the block table."""
        store = self.unloaded()
        store.table = table
        return store

    @cached_property
    def table(self) -> BlockTable:
        index = self.manifest.index
        with decoding(self.folder.place(index.name)):
            return BlockTable.decode(self._last_frame(index), self.manifest)

    def vocab(self, name: str) -> Vocab:
        if name not in self._vocabs:
            column = self.columns[name]
            assert column.dictionary is not None
            with decoding(self.folder.place(column.dictionary.name)):
                vocab = decode_dictionary(self._last_frame(column.dictionary), column.kind)
                if len(vocab) != column.vocab_size:
                    raise ValueError("the dictionary and the manifest disagree")
            self._vocabs[name] = vocab
        return self._vocabs[name]

    def words(self, name: str) -> Array | None:
        """What a column's codes stand for, if it has codes."""
        return self.vocab(name).array if self.columns[name].type.item == "code" else None

    def select(self, names: str | Iterable[str] | None) -> list[Column]:
        """The columns of these names, in this order, or all of them."""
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
        """The column to follow: the named one, else the best of `among`, else the best of all."""
        if named is None:
            choices = [pick_length_column(c.name for c in cs if c.type.is_list) for cs in (among, self.select(None))]
            return choices[0] if choices[0] is not None else choices[1]
        (column,) = self.select([named])
        if not column.type.is_list:
            raise UsageError(f"column {named!r} holds {column.type.describe()}, so it has no lengths to follow")
        return named

    def histogram(self, name: str | None) -> LengthHistogram:
        if name is None:
            return LengthHistogram(np.zeros(1, np.int64), np.array([self.manifest.examples]))
        return self.table.histograms[name]

    def items(self, name: str | None) -> Array:
        """How many list items each block holds in a column."""
        if name is None:
            return np.zeros_like(self.table.examples)
        return self.table.items[:, self._numbers[name]].astype(np.int64)

    def batches_of_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """The blocks in order, as many at a time as are worth one call and are small when decoded."""
        weight = np.maximum(self.table.raw[start:stop].sum(axis=1) / _BATCH_BYTES, 1 / _BATCH_BLOCKS)
        firsts = np.unique((weight.cumsum() - weight).astype(np.int64), return_index=True)[1]
        return (start + np.arange(*bounds) for bounds in pairwise([*firsts.tolist(), len(weight)]))

    def frame_number(self, name: str) -> int:
        return 1 + self._numbers[name]

    def lengths(self, blocks: Array, name: str | None) -> Array:
        """One column's lengths in these blocks, end to end. Reads the index alone."""
        if name is None:
            return np.zeros(self.table.examples[blocks].sum(), np.int64)
        if self._remote:
            self._remote.planning(len(blocks))
        return np.concatenate([page[name] for page in self.pages(blocks, [name])])

    def fetch(self, blocks: Array, names: Iterable[str]) -> set[Request]:
        """Begin to download these blocks' pages and columns. Hold the result until they have been read."""
        if self._remote is None:
            return set()
        wanted = dict.fromkeys([PAGE, *map(self.frame_number, names)], blocks)
        if memory := self._memory:
            for number in wanted:
                wanted[number] = blocks[[memory.get(key) is None for key in self._keys(blocks, number)]]
        return self._remote.start(self.table, wanted)

    def pages(self, blocks: Array, names: Iterable[str]) -> list[dict[str, Array]]:
        """For each block, the lengths of those of these columns that are lists."""
        names = [name for name in names if self.columns[name].type.is_list]
        if not names:
            return [{} for _ in blocks]
        numbers = [self._numbers[name] for name in names]
        with decoding(self.folder.place(self.manifest.index.name)):
            found = self._values(self.manifest.index.name, blocks, PAGE)
            return [
                dict(zip(names, block_format.decode_page(page, rows, numbers), strict=True))
                for page, rows in zip(found, self.table.examples[blocks].tolist(), strict=True)
            ]

    def read(self, blocks: Array, names: Sequence[str]) -> dict[str, Chunk]:
        """Decode these columns of these blocks, end to end."""
        requests = self.fetch(blocks, names)
        try:
            pages = self.pages(blocks, names)
            return {name: concat(self.chunks(blocks, name, pages)) for name in names}
        finally:
            requests.clear()

    def chunks(self, blocks: Array, name: str, pages: Sequence[Mapping[str, Array]]) -> list[Chunk]:
        """Decode one column of each block."""
        column = self.columns[name]
        sizes = self.table.examples[blocks].tolist()
        chunks: list[Chunk] = []
        for file, run in self._by_shard(blocks):
            with decoding(f"{self.folder.place(file)} (column {name!r})"):
                for value in self._values(file, run, self.frame_number(name)):
                    at = len(chunks)
                    chunk = block_format.decode_column(value, column.type, sizes[at], pages[at].get(name))
                    if column.type.item == "code" and not _are_codes(chunk.values, column.vocab_size):
                        raise ValueError("a code is not in the dictionary")
                    chunks.append(chunk)
        return chunks

    def copy_frames(self, blocks: Array, name: str) -> list[Frame]:
        """One column's frames, checked but still compressed."""
        copies: list[Frame] = []
        for file, run in self._by_shard(blocks):
            found = self._frames(file, run, self.frame_number(name))
            with decoding(f"{self.folder.place(file)} (column {name!r})"):
                for frame in found:
                    frames.check(frame)
            copies += found
        return copies

    def _by_shard(self, blocks: Array) -> Iterator[tuple[str, Array]]:
        done = 0
        for shard, run in groupby(self.table.shard[blocks].tolist()):
            count = len(list(run))
            yield self.manifest.shards[shard].name, blocks[done : done + count]
            done += count

    def _values(self, file: str, blocks: Array, number: int) -> list[Any]:
        """The msgpack value of one frame of each block. Call it under `decoding`."""
        if self._memory is None:
            return frames.unpack(self._frames(file, blocks, number))
        keys = self._keys(blocks, number)
        found = list(map(self._memory.get, keys))
        if missing := [index for index, raw in enumerate(found) if raw is None]:
            for index, raw in zip(missing, frames.decompress(self._frames(file, blocks[missing], number)), strict=True):
                found[index] = raw
                self._memory.offer(keys[index], raw)
        return list(map(frames.parse, found))

    def _keys(self, blocks: Array, number: int) -> list[tuple[str, int, int]]:
        return [(self.manifest.digest, block, number) for block in blocks.tolist()]

    def _frames(self, file: str, blocks: Array, number: int) -> list[Frame]:
        table = self.table
        with self.expecting(file):
            if self._remote:
                found = self._remote.read(table, blocks, number)
            else:
                ranges = zip(table.offsets(blocks, number).tolist(), table.size[blocks, number].tolist(), strict=True)
                found = self.folder.read_ranges(file, ranges)
        return list(map(Frame, found, table.raw[blocks, number].tolist(), table.crc[blocks, number].tolist()))

    def _last_frame(self, file: FrameFile) -> Frame:
        if not 0 < file.bytes - file.offset <= 2 * frames.MAX_FRAME or file.raw > frames.MAX_FRAME:
            raise ValueError(f"{manifest.NAME} declares a frame that is empty or over {frames.MAX_FRAME:,} bytes")
        with self.expecting(file.name):
            if self._remote:
                data = self._remote.last_frame(file)
            else:
                (data,) = self.folder.read_ranges(file.name, [(file.offset, file.bytes - file.offset)])
        return Frame(data, file.raw, file.crc)

    @contextmanager
    def expecting(self, file: str) -> Iterator[None]:
        """Explain why a file that the manifest names is gone."""
        try:
            yield
        except StorageError as error:
            if not isinstance(error, MissingError) and (self.folder.remote or self.folder.exists(file)):
                raise
            current = None
            with suppress(StorageError):
                current = read_manifest(self.folder)
            if current == self.manifest:
                raise CorruptError(f"{self.folder.place(file)} is missing") from error
            raise ReplacedError(
                f"{self.folder.label} was replaced or deleted while it was being read ({file} is gone): open it again"
            ) from error


class ReplacedError(StorageError):
    """The version of the dataset that was opened is gone."""


def _are_codes(values: Array, size: int) -> bool:
    return not values.size or int(values.max()) < size


class NoVocabError(UsageError, KeyError):
    """A KeyError too, as a mapping's users expect."""

    __str__ = UsageError.__str__


class Vocabs(Mapping[str, Vocab]):
    """A dataset's vocabularies by column, each loaded on first use. `given` ones stand in for the stored ones."""

    def __init__(self, store: Store, given: Mapping[str, Vocab] | None = None) -> None:
        self._store = store
        self._given = dict(given or {})
        self._names = [name for name, column in store.columns.items() if column.dictionary or name in self._given]

    def __getitem__(self, name: str) -> Vocab:
        if name not in self._names:
            raise NoVocabError(f"{self._store.folder.label} has no vocabulary for {name!r}, only for {listing(self)}")
        return self._given[name] if name in self._given else self._store.vocab(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<vocabularies for {listing(self)}>"

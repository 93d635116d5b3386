"""The blocks of one input, under the columns and dictionaries of the dataset that they go into."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardio.format import frames
from shardio.format.blocks import Block, encode_column
from shardio.format.chunk import Array, Chunk, concat
from shardio.format.manifest import Column
from shardio.format.schema import CODES
from shardio.format.vocab import Vocab, has_ties, hashes
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.cut import is_oversize, split_block
from shardio.write.sections import Section, loaded, sections
from shardio.write.tasks import put

_MANY_WORDS = 200_000


@dataclass(frozen=True)
class Recoding:
    """What one task needs to recode a section. Of the dictionaries, that is only the new code of each old one."""

    section: Section
    columns: Sequence[Column]
    codes: frames.Frame
    kept: tuple[Folder, str] | None = None  # where the data of `codes` is, if several tasks share it

    def open(self) -> "Recoder":
        codes, place = self.codes, "a task"
        if self.kept:
            work, name = self.kept
            codes, place = codes._replace(data=work.read(name)), work.place(name)
        with frames.decoding(place):
            arrays = {name: frames.unpack_array(array) for name, array in frames.unpack([codes])[0].items()}
        return Recoder(self.section.open(), self.columns, arrays)


def recodings(
    stores: Sequence[Store], columns: Sequence[Column], vocabs: Mapping[str, Vocab], work: Folder
) -> Iterator[Recoding]:
    finders = {column.name: _finder(vocabs[column.name]) for column in columns if column.type == CODES}
    for store in loaded(stores, tables=True, dictionaries=True):
        coded = [name for name in finders if name in store.columns and store.columns[name].type == CODES]
        codes = frames.pack({name: frames.pack_array(finders[name](store.vocab(name).words)) for name in coded})
        shares, kept = sections(store), None
        if len(shares) > 1:
            codes, kept = codes._replace(data=b""), (work, str(put(work, [codes.data])))
        yield from (Recoding(section, columns, codes, kept) for section in shares)


def _finder(vocab: Vocab) -> Callable[[Sequence[str]], Array]:
    """Like `vocab.lookup`, whose dict takes 70 bytes a word. Every word in use is there, so its hash will do."""
    if len(vocab) < _MANY_WORDS:
        return vocab.lookup
    known = hashes(vocab.words)[vocab.first :]
    ids = known.argsort() + vocab.first
    known.sort()

    def find(words: Sequence[str]) -> Array:
        wanted = hashes(words)
        at = known[:-1].searchsorted(wanted)
        return np.where(known[at] == wanted, ids[at], vocab.unknown)

    return vocab.lookup if has_ties(known) else find


class Recoder:
    def __init__(self, store: Store, columns: Sequence[Column], codes: Mapping[str, Array]) -> None:
        self.store, self._columns = store, columns
        self._codes = {name: array.astype(np.int32) for name, array in codes.items()}  # the new code of each old one
        self._spelt: dict[str, Array] = {}  # the size of each code's word, where the column gives up its dictionary
        for name, column in store.columns.items():
            if column.type == CODES and name not in codes:
                words = store.vocab(name).words
                self._spelt[name] = 1 + np.fromiter(map(len, words), np.int64, len(words))

    def batches(self) -> Iterator[Array]:
        """The blocks, a few at a time. A server is asked for all their columns at once, which lie end to end."""
        for blocks in self.store.batches_of_blocks():
            coming = self.store.fetch(blocks, self.store.columns)
            yield blocks
            del coming

    def encoded(self, blocks: Array, shard_size: int) -> list[Block]:
        """The blocks, ready for shards. Frames that need no change are copied without being decoded."""
        store = self.store
        pages = store.pages(blocks, store.columns)
        result = [Block(examples, [], []) for examples in store.table.examples[blocks].tolist()]
        for column in self._columns:
            name = column.name
            if name not in store.columns:
                found = [frames.NO_FRAME] * len(blocks)
            elif name not in self._codes and store.columns[name].type == column.type:
                found = store.copy_frames(blocks, name)
            else:
                found = list(map(encode_column, self._chunks(blocks, column, pages)))
            for block, frame, page in zip(result, found, pages, strict=True):
                block.frames.append(frame)
                block.lengths.append(page.get(name) if column.type.is_list else None)
        return list(self._fitted(blocks, result, shard_size))

    def decoded(self, blocks: Array) -> tuple[list[Chunk], Array]:
        """The blocks' columns end to end, and about how many bytes each example takes in them."""
        pages = self.store.pages(blocks, self.store.columns)
        chunks = [concat(self._chunks(blocks, column, pages)) for column in self._columns]
        # Even an example that holds nothing has a place in every decoded column.
        sizes = np.full(self.store.table.examples[blocks].sum(), 4 + 2 * len(self._columns), np.float64)
        for column in self._columns:
            if column.name in self.store.columns:
                sizes += self._sizes(blocks, column, pages)
        return chunks, sizes.astype(np.int64)

    def _sizes(self, blocks: Array, column: Column, pages: Sequence[Mapping[str, Array]]) -> Array:
        """Share out each frame's bytes among its examples."""
        store, name = self.store, column.name
        examples, raw = store.table.examples[blocks], store.table.raw[blocks, store.frame_number(name)]
        if name in self._spelt:
            raw = np.array([self._spelt[name].take(chunk.values).sum() for chunk in store.chunks(blocks, name, pages)])
        shares = [page.get(name, np.ones(rows)) for page, rows in zip(pages, examples, strict=True)]
        return np.concatenate([share * (size / max(share.sum(), 1)) for share, size in zip(shares, raw, strict=True)])

    def _fitted(self, numbers: Array, blocks: list[Block], shard_size: int) -> Iterator[Block]:
        for number, block in zip(numbers, blocks, strict=True):
            if is_oversize(block, shard_size):
                yield from split_block(block, self.decoded(np.array([number]))[0], shard_size)
            else:
                yield block

    def _chunks(self, blocks: Array, column: Column, pages: Sequence[Mapping[str, Array]]) -> list[Chunk]:
        store, name = self.store, column.name
        if name not in store.columns:
            return [Chunk.absent(rows, column.type) for rows in store.table.examples[blocks].tolist()]
        chunks = store.chunks(blocks, name, pages)
        if name in self._codes:
            return [replace(chunk, values=self._codes[name].take(chunk.values)) for chunk in chunks]
        return [chunk.cast(column.type, store.words(name)) for chunk in chunks]

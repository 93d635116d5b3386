"""An input of the second phase, cut into the shares of single tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from shardio.format.index import BlockTable
from shardio.format.schema import CODES
from shardio.read.store import Store
from shardio.write.tasks import overlapped

SECTION_BYTES = 16 << 20  # uncompressed


@dataclass(frozen=True)
class Section:
    """A run of blocks. It brings its rows of the block table, so that no task loads a large input's whole table."""

    store: Store
    table: BlockTable

    def open(self) -> Store:
        """A store that has these blocks alone."""
        return self.store.for_section(self.table)


def sections(store: Store) -> list[Section]:
    # A task may have to load the dictionaries, which must not be most of its work.
    dictionaries = sum(column.dictionary.raw for column in store.columns.values() if column.dictionary)
    sizes = store.table.raw.sum(axis=1, dtype=np.int64)
    firsts = np.unique((sizes.cumsum() - sizes) // max(SECTION_BYTES, 4 * dictionaries), return_index=True)[1]
    bare = store.unloaded()
    return [Section(bare, store.table.section(*bounds)) for bounds in pairwise([*firsts.tolist(), len(sizes)])]


def loaded(stores: Sequence[Store], *, tables: bool, dictionaries: bool) -> Iterable[Store]:
    """Copies of the stores, whose block tables and dictionaries are fetched ahead of their use and freed after it."""
    remote = any(store.folder.remote for store in stores)
    return overlapped(remote, partial(_load, tables, dictionaries), stores)


def _load(table: bool, dictionaries: bool, store: Store) -> Store:
    store = store.unloaded()
    if table:
        store = store.for_section(store.table)
    for name, column in store.columns.items():
        if dictionaries and column.type == CODES and store.folder.remote:  # else each is loaded if it is needed
            store.vocab(name)
    return store

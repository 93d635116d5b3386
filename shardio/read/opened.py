"""A dataset, or a part of one, once it is open: which rows of which blocks it holds."""

from collections.abc import Iterator

import numpy as np

from shardio.format.chunk import Array
from shardio.format.index import LengthHistogram
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.store import Store
from shardio.read.subset import Subset
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import PathLike

_SCAN_BLOCKS = 256


class OpenSubset:
    def __init__(self, store: Store, subset: Subset) -> None:
        self.store, self.subset = store, subset
        self.examples = int(subset.before(np.array([store.manifest.examples]))[0])
        self.is_whole = self.examples == store.manifest.examples
        self._histograms: dict[str | None, LengthHistogram] = {}

    @classmethod
    def of(cls, path: PathLike | Subset, storage_options: StorageOptions) -> "OpenSubset":
        subset = Subset.of(path)
        return cls(Store(open_folder(subset.path, storage_options)), subset)

    def sizes(self) -> Array:
        """How many of its examples each stored block holds."""
        return np.diff(self.subset.before(self.store.table.starts))

    def rows(self, block: int) -> Array:
        start, stop = self.store.table.starts[block : block + 2].tolist()
        return np.arange(stop - start) if self.is_whole else self.subset.rows(start, stop)

    def items(self, name: str) -> Array:
        """How many of its list items each stored block holds. Reads the lengths of those that it has a part of."""
        store, sizes = self.store, self.sizes()
        counts = store.items(name) * (sizes > 0)
        for run in self._in_runs(np.flatnonzero((counts > 0) & (sizes < store.table.examples))):
            for block, page in zip(run.tolist(), store.pages(run, [name]), strict=True):
                counts[block] = page[name][self.rows(block)].sum()
        return counts

    def histogram(self, name: str | None) -> LengthHistogram:
        """Of a part, it takes a pass over the index."""
        if self.is_whole:
            return self.store.histogram(name)
        if name not in self._histograms:
            known, blocks = self.store.histogram(name).lengths, np.flatnonzero(self.sizes())
            counts = np.zeros_like(known)
            for run in self._in_runs(blocks):
                sizes = self.store.table.examples[run]
                rows = [self.rows(block) + at for block, at in zip(run.tolist(), sizes.cumsum() - sizes, strict=True)]
                lengths = self.store.lengths(run, name).take(np.concatenate(rows))
                counts += np.bincount(known.searchsorted(lengths), minlength=len(known))
            self._histograms[name] = LengthHistogram(known[counts > 0], counts[counts > 0])
        return self._histograms[name]

    def _in_runs(self, blocks: Array) -> Iterator[Array]:
        runs = (blocks[first : first + _SCAN_BLOCKS] for first in range(0, len(blocks), _SCAN_BLOCKS))
        return fetch_blocks_ahead(self.store, [], runs)

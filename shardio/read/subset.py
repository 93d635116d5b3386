"""Subsets of a dataset. They are chosen by arithmetic on positions, so nothing is rewritten and no ids are kept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

import numpy as np

from shardio.errors import UsageError, whole_number
from shardio.format.chunk import Array
from shardio.format.index import LengthHistogram
from shardio.kernels import ranges
from shardio.plan.randomness import splitmix64
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.store import Store
from shardio.storage.folder import open_folder
from shardio.storage.interface import PathLike, StorageOptions
from shardio.storage.urls import path_text, redact

_BLOCKS_PER_READ = 256


@dataclass(frozen=True)
class _Head:
    """A filter that keeps the first `count` examples."""

    count: int

    @property
    def key(self) -> str:
        return str(self.count)

    def count_before(self, positions: Array) -> Array:
        kept: Array = np.minimum(positions, self.count)
        return kept


@dataclass(frozen=True)
class _Side:
    """A filter that keeps one side of a random split in two.

    The smaller side has the share `top / bottom`. If that is a tenth, it gets one example at random from every stretch
    of ten.
    """

    top: int
    bottom: int
    smaller: bool
    seed: int

    @property
    def key(self) -> str:
        return f"{self.top}:{self.bottom}:{int(self.smaller)}:{self.seed}"

    def count_before(self, positions: Array) -> Array:
        stretch = positions * self.top // self.bottom
        start = -(-stretch * self.bottom // self.top)
        stop = -(-(stretch + 1) * self.bottom // self.top)
        offset = splitmix64(stretch, ("split", self.seed, self.top, self.bottom)) % (stop - start).astype(np.uint64)
        in_smaller_side: Array = stretch + (start + offset.astype(np.int64) < positions)
        return in_smaller_side if self.smaller else positions - in_smaller_side


@dataclass(frozen=True)
class Subset:
    """Some of a dataset's examples, in stored order.

    `split` and `head` return one. Give it to `ShardDataset`, `TokenStream`, `mix` or `derive` in place of a path. It
    has no public members.

    Example:
        >>> from shardio import Subset, head
        >>> isinstance(head("out/", 10), Subset)
        True
    """

    path: str
    steps: tuple[_Head | _Side, ...] = ()

    def __repr__(self) -> str:
        return f"<{'part' if self.steps else 'all'} of {redact(self.path)!r}>"

    @classmethod
    def of(cls, path: "PathLike | Subset") -> "Subset":
        """Return a subset as it is, and for a path the subset that holds the whole dataset."""
        if isinstance(path, Subset):
            return path
        return cls(path_text(path, "the path of a folder, or a subset of one from split or head"))

    @property
    def key(self) -> str:
        """The text that stands for the choice of examples in checkpoints and caches. A whole dataset's is empty."""
        return " ".join(step.key for step in self.steps)

    def count_before(self, positions: Array) -> Array:
        """Return how many of the subset's examples are stored before each of these positions."""
        for step in self.steps:
            positions = step.count_before(positions)
        return positions


def head(path: PathLike | Subset, examples: int) -> Subset:
    """Take the first examples of a dataset, or all of them if it has fewer.

    Args:
        path: A folder, a URL or a subset.
        examples: How many examples to take.

    Returns:
        A subset, which goes where a path goes.

    Example:
        >>> from shardio import ShardDataset, head
        >>> len(ShardDataset(head("out/", 10)))
        10
    """
    whole = Subset.of(path)
    count = min(whole_number("the number of examples", examples, 0), 2**62)
    return Subset(whole.path, (*whole.steps, _Head(count)))


def split(path: PathLike | Subset, *shares: float, seed: int = 0) -> list[Subset]:
    """Divide a dataset's examples at random into disjoint subsets.

    An example's subset depends only on its position, the shares and the seed, so appending does not change it.

    Args:
        path: A folder, a URL or a subset.
        *shares: Two or more shares that add up to 1.
        seed: The seed of the random choice.

    Returns:
        One subset for each share. A subset goes where a path goes.

    Example:
        >>> from shardio import ShardDataset, split
        >>> train, dev = split("out/", 0.9, 0.1)
        >>> len(ShardDataset(train)) + len(ShardDataset(dev)) == len(ShardDataset("out/"))
        True
    """
    rest = Subset.of(path)
    seed = whole_number("seed", seed, None)
    are_shares = len(shares) > 1 and all(isinstance(share, Real) and 1e-8 <= share < 1 for share in shares)
    if not are_shares or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise UsageError(f"split takes two or more shares that add up to 1, as in split(path, 0.9, 0.1), not {shares}")
    subsets = []
    for number, share in enumerate(shares[:-1]):
        share_of_rest = Fraction(float(share) / math.fsum(shares[number:])).limit_denominator(10**8)
        top, bottom = min(share_of_rest, 1 - share_of_rest).as_integer_ratio()
        is_smaller = 2 * share_of_rest <= 1
        subsets.append(Subset(rest.path, (*rest.steps, _Side(top, bottom, is_smaller, seed))))
        rest = Subset(rest.path, (*rest.steps, _Side(top, bottom, not is_smaller, seed)))
    return [*subsets, rest]


class OpenSubset:
    """A subset together with its open dataset. It tells which rows of which blocks the subset holds."""

    def __init__(self, store: Store, subset: Subset) -> None:
        self.store = store
        self.subset = subset
        self.examples = int(subset.count_before(np.array([store.manifest.examples]))[0])
        self.is_whole = self.examples == store.manifest.examples
        self._histograms: dict[str | None, LengthHistogram] = {}

    @classmethod
    def of(cls, path: PathLike | Subset, storage_options: StorageOptions) -> "OpenSubset":
        """Open a dataset or a subset."""
        subset = Subset.of(path)
        return cls(Store(open_folder(subset.path, storage_options)), subset)

    def sizes(self, blocks: Array | slice = slice(None)) -> Array:
        """Return how many of the subset's examples each stored block holds, or each of these."""
        starts = self.store.table.starts
        sizes: Array = self.subset.count_before(starts[1:][blocks]) - self.subset.count_before(starts[:-1][blocks])
        return sizes

    def rows(self, blocks: Array) -> Array:
        """Return the rows that belong to the subset, in some stored blocks laid end to end."""
        sizes = self.store.table.examples[blocks]
        if self.is_whole:
            return np.arange(sizes.sum())
        # The count rises after each example of the subset. It is taken at every example, and at each block's end.
        counts = self.subset.count_before(ranges(self.store.table.starts[blocks], sizes + 1))
        rises = np.delete(counts[1:] != counts[:-1], (sizes + 1).cumsum()[:-1] - 1)
        return np.flatnonzero(rises)

    def items(self, name: str) -> Array:
        """Return how many list items of a column each stored block holds for the subset."""
        sizes = self.sizes()
        counts = self.store.items(name) * (sizes > 0)
        partly_held = np.flatnonzero((counts > 0) & (sizes < self.store.table.examples))
        for blocks in self._fetch_pages(partly_held):
            lengths = self.store.joined_pages(blocks, [name])[name].take(self.rows(blocks))
            counts[blocks] = np.add.reduceat(lengths, sizes[blocks].cumsum() - sizes[blocks])
        return counts

    def histogram(self, name: str | None) -> LengthHistogram:
        """Return how many examples have each length in a column. For a proper subset, this reads all the index."""
        if self.is_whole:
            return self.store.histogram(name)
        if name not in self._histograms:
            known = self.store.histogram(name).lengths
            counts = np.zeros_like(known)
            for blocks in self._fetch_pages(np.flatnonzero(self.sizes())):
                lengths = self.store.lengths(blocks, name).take(self.rows(blocks))
                counts += np.bincount(known.searchsorted(lengths), minlength=len(known))
            self._histograms[name] = LengthHistogram(known[counts > 0], counts[counts > 0])
        return self._histograms[name]

    def _fetch_pages(self, blocks: Array) -> Iterator[Array]:
        runs = (blocks[first : first + _BLOCKS_PER_READ] for first in range(0, len(blocks), _BLOCKS_PER_READ))
        return fetch_blocks_ahead(self.store, [], runs)

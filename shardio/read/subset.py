"""Subsets of a dataset. Each is a series of filters on positions, so nothing is rewritten."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from hashlib import sha256
from numbers import Real
from typing import Any

import numpy as np

from shardio.errors import UsageError, listing, whole_number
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

    def __str__(self) -> str:
        return f"the first {self.count:,}"

    @property
    def key(self) -> str:
        return str(self.count)

    def count_before(self, positions: Array) -> Array:
        kept: Array = np.minimum(positions, self.count)
        return kept


@dataclass(frozen=True)
class _SplitSide:
    """A filter that keeps one side of a random split in two.

    The smaller side has the share `numerator / denominator`. If that is a tenth, it gets one example at random from
    every stretch of ten.
    """

    numerator: int
    denominator: int
    is_smaller: bool
    seed: int

    def __str__(self) -> str:
        share = self.numerator / self.denominator
        return f"a share of {share if self.is_smaller else 1 - share:.4g} with seed {self.seed}"

    @property
    def key(self) -> str:
        return f"{self.numerator}:{self.denominator}:{int(self.is_smaller)}:{self.seed}"

    def count_before(self, positions: Array) -> Array:
        stretch = positions * self.numerator // self.denominator
        start = -(-stretch * self.denominator // self.numerator)
        stop = -(-(stretch + 1) * self.denominator // self.numerator)
        key = "split", self.seed, self.numerator, self.denominator
        offset = splitmix64(stretch, key) % (stop - start).astype(np.uint64)
        in_smaller_side: Array = stretch + (start + offset.astype(np.int64) < positions)
        return in_smaller_side if self.is_smaller else positions - in_smaller_side


@dataclass(frozen=True)
class _Selected:
    """A filter that keeps the examples at some positions, which are in rising order."""

    key: str
    positions: Array = field(compare=False)

    def __str__(self) -> str:
        return f"{len(self.positions):,} selected"

    @classmethod
    def of(cls, positions: Array) -> "_Selected":
        positions = positions.astype("<i8")
        return cls(f"ids:{sha256(positions.data).hexdigest()[:16]}", positions)

    def count_before(self, positions: Array) -> Array:
        return self.positions.searchsorted(positions)


@dataclass(frozen=True)
class Subset:
    """Some of a dataset's examples, in stored order.

    `split`, `head` and `select` return one. Give it in place of a path to whatever reads a dataset. It has `len()`, and
    no other public members.

    Example:
        >>> from shardio import head
        >>> len(head("out/", 10))
        10
    """

    path: str
    steps: tuple[_Head | _SplitSide | _Selected, ...] = ()

    def __repr__(self) -> str:
        filters = "".join(f", then {step}" for step in self.steps).replace(", then", ":", 1)
        return f"<Subset of {redact(self.path)!r}{filters}>"

    def __len__(self) -> int:
        """Return the number of examples. Unless they were selected, this reads the dataset's manifest."""
        if self.steps and isinstance(self.steps[-1], _Selected):
            return len(self.steps[-1].positions)
        return OpenSubset.of(self, None).examples

    def __bool__(self) -> bool:
        """Return True, as a path does, without opening the dataset."""
        return True

    @classmethod
    def of(cls, path: "PathLike | Subset") -> "Subset":
        """Return a subset as it is, and for a path the subset that holds the whole dataset."""
        if isinstance(path, Subset):
            return path
        return cls(path_text(path, "the path of a folder, or a subset of one from split, head or select"))

    @property
    def key(self) -> str:
        """The text that stands for the choice of examples in checkpoints and caches. A whole dataset's is empty."""
        return " ".join(step.key for step in self.steps)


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
        numerator, denominator = min(share_of_rest, 1 - share_of_rest).as_integer_ratio()
        is_smaller = 2 * share_of_rest <= 1
        subsets.append(Subset(rest.path, (*rest.steps, _SplitSide(numerator, denominator, is_smaller, seed))))
        rest = Subset(rest.path, (*rest.steps, _SplitSide(numerator, denominator, not is_smaller, seed)))
    return [*subsets, rest]


def select(source: PathLike | Subset, ids: Iterable[Any], *, storage_options: StorageOptions = None) -> Subset:
    """Take any examples of a dataset. They keep their stored order.

    Args:
        source: A folder, a URL or a subset.
        ids: The stored positions of the examples, as in `batch.ids`, or a mask with a bool for each example of
            `source`. It may be a list, a range, a set, an array or a tensor.
        storage_options: Options for the file system of a URL.

    Returns:
        A subset, which goes where a path goes.

    Example:
        >>> from shardio import ShardReader, select
        >>> len(select("out/", [0, 5, 7]))
        3
        >>> short = select("out/", ShardReader("out/").lengths <= 10)
        >>> int(ShardReader(short).lengths.max())
        10
    """
    data = OpenSubset.of(source, storage_options)
    given = _as_array(ids)
    if given.dtype == bool:
        if len(given) != data.examples:
            raise UsageError(f"the mask has {len(given):,} entries, but {data.label} has {data.examples:,} examples")
        positions = np.flatnonzero(given)
    else:
        positions = _find_ids(data, np.sort(given.astype(np.int64)))
    return Subset(data.subset.path, (*data.subset.steps, _Selected.of(positions)))


def _as_array(ids: Any) -> Array:
    """Return the `ids` of `select` as a flat array of ints or of bools."""
    expected = "ids must be a flat list of stored positions, or a mask of bools"
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise UsageError(f"{expected}, not {ids!r:.60}")
    try:
        array = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids if hasattr(ids, "__array__") else list(ids))
    except ValueError as error:
        raise UsageError(f"{expected}: {error}") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise UsageError(f"{expected}, not {array.dtype} of shape {list(array.shape)}")
    return array


def _find_ids(data: "OpenSubset", ids: Array) -> Array:
    """Return where the examples with these sorted ids are in a subset, or refuse ids that it does not have."""
    if (repeated := np.unique(ids[1:][ids[1:] == ids[:-1]])).size:
        raise UsageError(
            f"ids has {listing(repeated.tolist(), 5)} more than once, but a subset holds each example once. "
            "Give a mask as bools, and repeat examples with mix"
        )
    stored = data.store.manifest.examples
    positions = data.count_before(ids.clip(0, stored))
    is_absent = data.count_before((ids + 1).clip(0, stored)) == positions
    if is_absent.any():
        raise UsageError(
            f"{data.label} has no example with the id {listing(ids[is_absent].tolist(), 5)}. Ids are positions in "
            f"the stored dataset, which has {stored:,} examples; ShardReader(source).ids lists those of a subset"
        )
    return positions


class OpenSubset:
    """A subset together with its open dataset. It tells which rows of which blocks the subset holds."""

    def __init__(self, store: Store, subset: Subset) -> None:
        self.store = store
        self.subset = subset
        self.label = repr(subset) if subset.steps else store.folder.label
        self.examples = store.manifest.examples
        for step in subset.steps:
            if isinstance(step, _Selected) and step.positions.max(initial=-1) >= self.examples:
                raise UsageError(f"{store.folder.label} has lost examples since they were selected: select them again")
            self.examples = int(step.count_before(np.array([self.examples]))[0])
        self.is_whole = self.examples == store.manifest.examples
        self._histograms: dict[str | None, LengthHistogram] = {}

    @classmethod
    def of(cls, path: PathLike | Subset, storage_options: StorageOptions) -> "OpenSubset":
        """Open a dataset or a subset."""
        subset = Subset.of(path)
        return cls(Store(open_folder(subset.path, storage_options)), subset)

    def count_before(self, positions: Array) -> Array:
        """Return how many of the subset's examples are stored before each of these positions."""
        for step in self.subset.steps:
            positions = step.count_before(positions)
        return positions

    def sizes(self, blocks: Array | slice = slice(None)) -> Array:
        """Return how many of the subset's examples each stored block holds, or each of these."""
        starts = self.store.table.starts
        sizes: Array = self.count_before(starts[1:][blocks]) - self.count_before(starts[:-1][blocks])
        return sizes

    def rows(self, blocks: Array) -> Array:
        """Return the rows that belong to the subset, in some stored blocks laid end to end."""
        sizes = self.store.table.examples[blocks]
        if self.is_whole:
            return np.arange(sizes.sum())
        # The count rises after each example of the subset. It is taken at every example, and at each block's end.
        counts = self.count_before(ranges(self.store.table.starts[blocks], sizes + 1))
        rises = np.delete(counts[1:] != counts[:-1], (sizes + 1).cumsum()[:-1] - 1)
        return np.flatnonzero(rises)

    def walk_blocks(self, columns: Sequence[str]) -> Iterator[tuple[int, Array]]:
        """Yield each stored block that holds some of the subset, with those rows, while these columns are fetched."""
        has_examples = self.sizes() > 0
        runs = (blocks[has_examples[blocks]] for blocks in self.store.batches_of_blocks())
        for blocks in fetch_blocks_ahead(self.store, columns, filter(len, runs)):
            for block in blocks.tolist():
                yield block, self.rows(np.array([block]))

    def ids(self, positions: Array) -> Array:
        """Return the stored positions of the examples that are at these positions in the subset."""
        if self.is_whole:
            return positions
        # This is a binary search for each position at once. The id is the last one that has no more examples before it.
        ids = np.zeros(len(positions), np.int64)
        stored = self.store.manifest.examples
        for bit in reversed(range(stored.bit_length())):
            candidates = np.minimum(ids + (1 << bit), stored)
            ids = np.where(self.count_before(candidates) <= positions, candidates, ids)
        return ids

    def all_ids(self) -> Array:
        """Return the stored position of every example."""
        table = self.store.table
        runs = self._runs(np.flatnonzero(self.sizes()))
        return _join(ranges(table.starts[run], table.examples[run]).take(self.rows(run)) for run in runs)

    def lengths(self, name: str | None) -> Array:
        """Return every example's length in a column. This reads all the index."""
        return _join(self._lengths_in_runs(name))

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
            for lengths in self._lengths_in_runs(name):
                counts += np.bincount(known.searchsorted(lengths), minlength=len(known))
            self._histograms[name] = LengthHistogram(known[counts > 0], counts[counts > 0])
        return self._histograms[name]

    def _lengths_in_runs(self, name: str | None) -> Iterator[Array]:
        for blocks in self._fetch_pages(np.flatnonzero(self.sizes())):
            yield self.store.lengths(blocks, name).take(self.rows(blocks))

    def _fetch_pages(self, blocks: Array) -> Iterator[Array]:
        return fetch_blocks_ahead(self.store, [], self._runs(blocks))

    def _runs(self, blocks: Array) -> Iterator[Array]:
        return (blocks[first : first + _BLOCKS_PER_READ] for first in range(0, len(blocks), _BLOCKS_PER_READ))


def _join(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *arrays])

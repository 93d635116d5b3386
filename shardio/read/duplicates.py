"""Finds the examples whose tokens repeat, within a dataset or between two, by a 64-bit hash of each example.

That takes nine bytes an example. Two of a billion different examples have the same hash with a chance of 3%, which
would then put a count off by one.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from shardio.format.chunk import Array, Chunk
from shardio.format.schema import CODES, EMPTY, INTS, STRINGS
from shardio.plan.randomness import splitmix64
from shardio.read.store import Store

HASHABLE_TYPES = (CODES, STRINGS, INTS, EMPTY)


def hash_examples(store: Store, column: str, chunks: Iterable[Chunk]) -> Iterator[Array]:
    """Yields the hashes of the examples that have this column. Strings give the same hash whatever their codes."""
    words = store.words(column)
    word_hashes = None if words is None else _hash_strings(words)
    for chunk in chunks:
        assert chunk.lengths is not None
        if word_hashes is not None:
            tokens = word_hashes[chunk.values]
        else:
            tokens = _hash_strings(chunk.values) if chunk.type == STRINGS else splitmix64(chunk.values, ("token",))
        starts = chunk.starts()
        # An example's hash is the sum of a hash of each token together with its index.
        tokens += (np.arange(len(tokens)) - starts.repeat(chunk.lengths)).view(np.uint64)
        sums = np.append(np.uint64(0), splitmix64(tokens, ("example",)).cumsum())
        hashes = sums[starts + chunk.lengths] - sums[starts]
        yield hashes if chunk.missing is None else hashes[chunk.missing == 0]


def _hash_strings(strings: Array) -> Array:
    # Python hashes a string's internal bytes, which are the same for "ab" and for one Chinese character.
    return np.fromiter(map(hash, map(str.encode, strings)), np.int64, len(strings)).view(np.uint64)


class ExampleHashes:
    """The sorted hashes of a dataset's examples, of which there are at most `examples`."""

    def __init__(self, batches: Iterable[Array], examples: int) -> None:
        hashes, filled = np.empty(examples, np.uint64), 0
        for batch in batches:
            hashes[filled : filled + len(batch)] = batch
            filled += len(batch)
        self._hashes = hashes[:filled]
        self._hashes.sort()

    def count_duplicates(self) -> int:
        """Returns how many examples repeat an earlier one."""
        return int(np.count_nonzero(self._hashes[1:] == self._hashes[:-1]))

    def count_overlap(self, other_batches: Iterable[Array]) -> int:
        """Returns how many examples occur among the hashes of another dataset, which are not kept."""
        is_counted = np.zeros(len(self._hashes) + 1, bool)  # It is set for the first of each run of equal hashes.
        overlap = 0
        for batch in other_batches:
            others = np.unique(batch)
            starts, stops = self._hashes.searchsorted(others), self._hashes.searchsorted(others, "right")
            is_new = (stops > starts) & ~is_counted[starts]
            is_counted[starts[is_new]] = True
            overlap += int((stops - starts)[is_new].sum())
        return overlap

"""The examples of an epoch, whether they come from a dataset, a subset or a mixture.

The planner sees only a list of blocks. For a whole dataset those are the stored blocks. Otherwise they are planned
blocks (see mixture.py), and this module maps them back to the rows of stored ones.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import UsageError, listing
from shardio.format.chunk import Array
from shardio.plan.layout import LengthIndex
from shardio.plan.randomness import permutation
from shardio.read.mixture import Mixture, PlannedBlocks, is_weighted_by_tokens, plan_blocks, sample_by_length
from shardio.read.store import FrameCache, Store
from shardio.read.subset import OpenSubset, Subset
from shardio.storage.folder import open_folder
from shardio.storage.interface import PathLike, StorageOptions

# The reads of one block fall into different windows, so only a cache can spare a mixture from repeating them.
_REPEATED_FRAME_BYTES = 64 << 20
# Any random sample of a larger member has close to its share of the tokens, so that member's lengths are not read.
_MOST_EXAMPLES_SAMPLED_BY_LENGTH = 1 << 20


class StoredBlocks(NamedTuple):
    """Some stored blocks of one member of a mixture, in rising order."""

    member: int
    store: Store
    blocks: Array


class TokenMeasure(NamedTuple):
    """How the tokens of a mixture by tokens are counted: in which column of a dataset, and up to which length."""

    find_column: Callable[[Store], str | None] = Store.length_column
    truncate_at: int | None = None


class TokenShare(NamedTuple):
    """The share of a mixture's tokens that a member should have by its weight, and the one that it has."""

    label: str
    wanted: float
    actual: float


class OverlongCounts(NamedTuple):
    """The examples that are over some length: their number, their tokens beyond that length, and the longest."""

    examples: int
    excess: int
    longest: int


class _MixtureSample(NamedTuple):
    """The blocks of one sample of a mixture, and by member the examples that were chosen by their lengths."""

    number: int
    blocks: PlannedBlocks
    is_taken: dict[int, Array]


class DataSource:
    """An open mixture. A single dataset or subset counts as a mixture with one member.

    Attributes:
        stores: The dataset of each member.
        used_members: The members, less those with a weight of 0.
        used_stores: The datasets of those, each once.
        quotas: How many examples each member gives to an epoch.
        examples: The sum of the quotas.
        label: The name of the data in messages.
    """

    def __init__(self, members: list[OpenSubset], mixture: Mixture, measure: TokenMeasure | None = None) -> None:
        self.members = members
        self.stores = [member.store for member in members]
        labels = [store.folder.label for store in self.stores]
        self.label = labels[0] if len(labels) == 1 else f"the mixture of {listing(labels)}"
        self._is_used = [True] * len(members) if mixture.weights is None else list(map(bool, mixture.weights))
        self.used_members = list(compress(members, self._is_used))
        self.used_stores = list(dict.fromkeys(member.store for member in self.used_members))
        for member in self.used_members:
            if (mixture.weights or mixture.examples) and not member.examples:
                raise UsageError(f"{member.label} gives the mixture no examples, so it cannot have its share")

        self._token_column = None  # This is set if the weights are shares of the tokens.
        measure = measure or TokenMeasure()
        self._truncate_at = measure.truncate_at
        self._weights = mixture.weights or ()
        mean_lengths = []
        if is_weighted_by_tokens(mixture):
            self._token_column = measure.find_column(self.used_stores[0])
            mean_lengths = self._mean_lengths(self._token_column, measure.truncate_at)
        self.quotas = mixture.quotas([member.examples for member in members], mean_lengths)
        self.examples = sum(self.quotas)
        for label, member, quota, is_used in zip(labels, members, self.quotas, self._is_used, strict=True):
            if is_used and member.examples and not quota:
                raise UsageError(f"{label} has so small a share that none of {self.examples:,} examples would be its")
        self._is_one_whole_dataset = len(members) == 1 and members[0].is_whole and self.examples == members[0].examples
        self._latest_sample: _MixtureSample | None = None

    @classmethod
    def open(
        cls,
        data: PathLike | Subset | Mixture,
        storage_options: StorageOptions = None,
        frame_cache: FrameCache | None = None,
        measure: TokenMeasure | None = None,
    ) -> "DataSource":
        """Open the data. This reads only the manifests, and for a mixture by tokens the indexes."""
        mixture = data if isinstance(data, Mixture) else Mixture((Subset.of(data),))
        paths = dict.fromkeys(subset.path for subset in mixture.members)
        stores = {path: Store(open_folder(path, storage_options), frame_cache) for path in paths}
        source = cls([OpenSubset(stores[subset.path], subset) for subset in mixture.members], mixture, measure)
        if frame_cache is None:
            repeated_frames = FrameCache(_REPEATED_FRAME_BYTES)
            for store in source._stores_read_repeatedly():
                store.frame_cache = repeated_frames
        return source

    @classmethod
    def from_store(cls, store: Store) -> "DataSource":
        """Return the source that reads all of an open dataset."""
        subset = Subset(store.folder.label)
        return cls([OpenSubset(store, subset)], Mixture((subset,)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest_sample": None}

    @property
    def key(self) -> str:
        """The text that stands for these examples in checkpoints."""
        if self._is_one_whole_dataset:
            return self.stores[0].manifest.digest
        members = " + ".join(
            f"{quota} of {member.store.manifest.digest} {member.subset.key}".strip()
            for member, quota in zip(self.members, self.quotas, strict=True)
        )
        return members if self._token_column is None else f"{members} by tokens"

    @property
    def has_several_datasets(self) -> bool:
        """Whether the members are not all subsets of the same dataset, so that their vocabularies must be joined."""
        return len({store.manifest.digest for store in self.used_stores}) > 1

    @property
    def leaves_examples_out(self) -> bool:
        """Whether some member gives an epoch fewer examples than it has."""
        return any(0 < quota < member.examples for member, quota in self._used_quotas())

    @property
    def repeats_examples(self) -> bool:
        """Whether some member gives an epoch more examples than it has."""
        return any(quota > member.examples for member, quota in self._used_quotas())

    def count_tokens(self, column: str | None, truncate_at: int | None) -> float:
        """Return the tokens in an epoch. Where a member gives a sample, that counts at the member's mean length."""
        total = 0.0
        for member, quota in self._used_quotas():
            total += _count_tokens(member, column, truncate_at) * quota / max(member.examples, 1)
        return total

    def find_overlong(self, column: str | None, limit: int) -> OverlongCounts:
        """Count the examples that are longer than the limit. One that an epoch repeats counts once."""
        examples = excess = longest = 0
        for member in self.used_members:
            if member.store.histogram(column).longest > limit:  # Only then is a subset's histogram worth its cost.
                lengths, counts = histogram = member.histogram(column)
                examples += int(counts[lengths > limit].sum())
                excess += int(np.maximum(lengths - limit, 0) @ counts)
                longest = max(longest, histogram.longest if histogram.longest > limit else 0)
        return OverlongCounts(examples, excess, longest)

    def length_index(self, columns: Sequence[str], block_bytes: list[Array], sample: int = 0) -> LengthIndex:
        """Describe the data to the planner.

        Args:
            columns: An example's length is that of the longest of these columns.
            block_bytes: The decoded size of each member's stored blocks.
            sample: Which sample of a mixture to describe.
        """
        tokens = max(map(self._estimate_tokens, columns), default=0)
        read_lengths = partial(self._read_lengths, columns, sample)
        if self._is_one_whole_dataset:
            return LengthIndex(self.stores[0].table.examples, block_bytes[0], tokens, read_lengths)
        planned = self._sample(sample).blocks
        # These are the numbers of the stored blocks, when those of all members are listed end to end.
        stored = np.cumsum([0, *map(len, block_bytes)])[planned.member] + planned.block
        stored_examples = np.concatenate([member.sizes() for member in self.members])[stored]
        planned_bytes = np.concatenate(block_bytes)[stored] * np.maximum(planned.examples // stored_examples, 1)
        has_sample = any(quota % max(member.examples, 1) for member, quota in self._used_quotas())
        resample = partial(self.length_index, columns, block_bytes) if has_sample else None
        return LengthIndex(planned.examples, planned_bytes, tokens, read_lengths, resample)

    def stored_blocks(self, sample: int, blocks: Array) -> list[StoredBlocks]:
        """Return the stored blocks behind some of the planner's blocks, member by member."""
        if self._is_one_whole_dataset:
            return [StoredBlocks(0, self.stores[0], blocks)]
        planned = self._sample(sample).blocks
        members, stored = planned.member[blocks], planned.block[blocks]
        return [
            StoredBlocks(member, self.stores[member], np.unique(stored[members == member]))
            for member in np.unique(members).tolist()
        ]

    def stored_rows(self, sample: int, blocks: Array) -> tuple[Array, Array] | tuple[None, None]:
        """Find the examples of some of the planner's blocks.

        Returns:
            Each example's row in the `stored_blocks` laid end to end, and which of the epoch's copies of it this is.
            Both are None if the examples are just those of the stored blocks.
        """
        if self._is_one_whole_dataset:
            return None, None
        rows_of: dict[tuple[int, int], Array] = {}
        start = 0
        for member, store, stored in self.stored_blocks(sample, blocks):
            subset = self.members[member]
            by_block = np.split(subset.rows(stored) + start, subset.sizes(stored).cumsum()[:-1])
            rows_of.update(((member, block), own) for block, own in zip(stored.tolist(), by_block, strict=True))
            start += store.table.examples[stored].sum()
        rows: list[Array] = []  # This has an entry for each copy of a block, or sample of one.
        copies: list[int] = []
        _, planned_blocks, is_taken = self._sample(sample)
        planned = (field[blocks].tolist() for field in planned_blocks)
        for member, block, examples, first_copy, sample_start in zip(*planned, strict=True):
            own = rows_of[member, block]
            if examples < len(own) and member in is_taken:
                own = own[is_taken[member][sample_start : sample_start + len(own)]]
            elif examples < len(own):
                shuffled = permutation(len(own), ("sample", member, block))
                own = own[np.sort(shuffled[(sample_start + np.arange(examples)) % len(own)])]
            repeats = examples // len(own)
            rows += [own] * repeats
            copies += range(first_copy, first_copy + repeats)
        return np.concatenate(rows), np.repeat(copies, list(map(len, rows)))

    def token_shares(self) -> list[TokenShare]:
        """For a mixture by tokens, return the share of the first epoch's tokens that each used member has and wants."""
        if self._token_column is None:
            return []
        is_taken, column, limit = self._sample(0).is_taken, self._token_column, self._truncate_at
        wanted, actual = [], []
        for number in compress(range(len(self.members)), self._is_used):
            member, quota = self.members[number], self.quotas[number]
            tokens = _count_tokens(member, column, limit)
            wanted.append(float(self._weights[number]))
            if number in is_taken:
                sampled = member.lengths(column)[is_taken[number]].clip(0, limit).sum()
                actual.append(tokens * (quota // member.examples) + float(sampled))
            else:
                actual.append(tokens * quota / member.examples)
        return [
            TokenShare(member.label, weight / sum(wanted), tokens / max(sum(actual), 1))
            for member, weight, tokens in zip(self.used_members, wanted, actual, strict=True)
        ]

    def _used_quotas(self) -> Iterator[tuple[OpenSubset, int]]:
        """Return each used member with its quota. That of any other member is 0."""
        return compress(zip(self.members, self.quotas, strict=True), self._is_used)

    def _stores_read_repeatedly(self) -> list[Store]:
        """Return the datasets whose blocks an epoch reads more than once, for several members or several copies."""
        reads: Counter[Store] = Counter()
        for member, quota in self._used_quotas():
            reads[member.store] += -(-quota // max(member.examples, 1))
        return [store for store, count in reads.items() if count > 1]

    def _estimate_tokens(self, column: str | None) -> int:
        """Return about how many tokens an epoch has, from the block tables alone."""
        total = 0.0
        for member, quota in self._used_quotas():
            shares = member.sizes() / member.store.table.examples
            total += round(float(member.store.items(column) @ shares)) * quota / max(member.examples, 1)
        return round(total)

    def _mean_lengths(self, column: str | None, truncate_at: int | None) -> list[Fraction]:
        """Return each member's tokens for an example, or refuse a member that has none to give its share with."""
        means = []
        for member, is_used in zip(self.members, self._is_used, strict=True):
            tokens = 0
            if is_used and column is not None:
                tokens = _count_tokens(member, member.store.length_column(named=column), truncate_at)
            if is_used and not tokens:
                raise UsageError(f"{member.label} has no tokens, so it cannot have its share of a mixture by tokens")
            means.append(Fraction(tokens, max(member.examples, 1)))
        return means

    def _read_lengths(self, columns: Sequence[str], sample: int, blocks: Array) -> Array:
        stored = self.stored_blocks(sample, blocks)
        names: Sequence[str | None] = columns or [None]
        by_column = (np.concatenate([run.store.lengths(run.blocks, name) for run in stored]) for name in names)
        lengths = reduce(np.maximum, by_column)
        rows, _ = self.stored_rows(sample, blocks)
        return lengths if rows is None else lengths.take(rows)

    def _sample(self, number: int) -> _MixtureSample:
        latest = self._latest_sample  # Another thread may replace it meanwhile.
        if latest is None or latest.number != number:
            blocks, is_taken = [], {}
            for index, (member, quota) in enumerate(zip(self.members, self.quotas, strict=True)):
                rest = quota % max(member.examples, 1)
                if rest and self._token_column and member.examples <= _MOST_EXAMPLES_SAMPLED_BY_LENGTH:
                    is_taken[index] = sample_by_length(member.lengths(self._token_column), rest, number)
                blocks.append(plan_blocks(index, member.sizes(), quota, number, is_taken.get(index)))
            latest = self._latest_sample = _MixtureSample(number, PlannedBlocks.join(blocks), is_taken)
        return latest


def _count_tokens(member: OpenSubset, column: str | None, truncate_at: int | None) -> int:
    lengths, counts = member.histogram(column)
    return int((np.minimum(lengths, truncate_at) if truncate_at else lengths) @ counts)

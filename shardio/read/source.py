"""The examples of an epoch, whether they come from a dataset, a subset or a mixture.

The planner sees only a list of blocks. For a whole dataset those are the stored blocks. Otherwise they are planned
blocks (see mixture.py), and this module maps them back to the rows of stored ones.
"""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import UsageError, listing
from shardio.format.chunk import Array
from shardio.plan.layout import LengthIndex
from shardio.plan.randomness import permutation
from shardio.read.mixture import Mixture, PlannedBlocks, plan_blocks
from shardio.read.store import FrameCache, Store
from shardio.read.subset import OpenSubset, Subset
from shardio.storage.folder import open_folder
from shardio.storage.interface import PathLike, StorageOptions

# The reads of one block fall into different windows, so only a cache can spare a mixture from repeating them.
_REPEATED_FRAME_BYTES = 64 << 20


class StoredBlocks(NamedTuple):
    """Some stored blocks of one member of a mixture, in rising order."""

    member: int
    store: Store
    blocks: Array


class DataSource:
    """An open mixture. A single dataset or subset counts as a mixture with one member.

    Attributes:
        quotas: How many examples each member gives to an epoch.
        examples: The sum of the quotas.
        label: The name of the data in messages.
    """

    def __init__(self, members: list[OpenSubset], mixture: Mixture) -> None:
        self.members = members
        self.stores = [member.store for member in members]
        self.quotas = mixture.quotas([member.examples for member in members])
        self.examples = sum(self.quotas)
        labels = [store.folder.label for store in self.stores]
        self.label = labels[0] if len(labels) == 1 else f"the mixture of {listing(labels)}"
        for label, member, quota in zip(labels, members, self.quotas, strict=True):
            if (mixture.weights or mixture.examples) and not member.examples:
                raise UsageError(f"{label} gives the mixture no examples, so it cannot have its share")
            if member.examples and not quota:
                raise UsageError(f"{label} has so small a share that none of {self.examples:,} examples would be its")
        self._is_one_whole_dataset = len(members) == 1 and members[0].is_whole and self.examples == members[0].examples
        self._latest_sample: tuple[int, PlannedBlocks] | None = None

    @classmethod
    def open(
        cls,
        data: PathLike | Subset | Mixture,
        storage_options: StorageOptions = None,
        frame_cache: FrameCache | None = None,
    ) -> "DataSource":
        """Open the data. This reads the manifests and nothing else."""
        mixture = data if isinstance(data, Mixture) else Mixture((Subset.of(data),))
        paths = dict.fromkeys(subset.path for subset in mixture.members)
        stores = {path: Store(open_folder(path, storage_options), frame_cache) for path in paths}
        source = cls([OpenSubset(stores[subset.path], subset) for subset in mixture.members], mixture)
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
        return " + ".join(
            f"{quota} of {member.store.manifest.digest} {member.subset.key}".strip()
            for member, quota in zip(self.members, self.quotas, strict=True)
        )

    @property
    def has_several_datasets(self) -> bool:
        """Whether the members are not all subsets of the same dataset, so that their vocabularies must be joined."""
        return len({store.manifest.digest for store in self.stores}) > 1

    @property
    def leaves_examples_out(self) -> bool:
        """Whether some member gives an epoch fewer examples than it has."""
        return any(quota < member.examples for member, quota in zip(self.members, self.quotas, strict=True))

    def count_tokens(self, column: str | None, truncate_at: int | None) -> float:
        """Return the tokens in an epoch. Where a member gives a sample, that counts at the member's mean length."""
        total = 0.0
        for member, quota in zip(self.members, self.quotas, strict=True):
            lengths, counts = member.histogram(column)
            if truncate_at:
                lengths = np.minimum(lengths, truncate_at)
            total += int(lengths @ counts) * quota / max(member.examples, 1)
        return total

    def find_overlong(self, column: str | None, limit: int) -> tuple[int, int]:
        """Return how many examples are longer than the limit, and the length of the longest of them."""
        count = longest = 0
        for member in self.members:
            if member.store.histogram(column).longest > limit:  # Only then is a subset's histogram worth its cost.
                histogram = member.histogram(column)
                count += int(histogram.counts[histogram.lengths > limit].sum())
                longest = max(longest, histogram.longest)
        return count, longest

    def length_index(self, column: str | None, block_bytes: list[Array], sample: int = 0) -> LengthIndex:
        """Describe the data to the planner. `block_bytes` has the decoded size of each member's stored blocks."""
        tokens = self._estimate_tokens(column)
        read_lengths = partial(self._read_lengths, column, sample)
        if self._is_one_whole_dataset:
            return LengthIndex(self.stores[0].table.examples, block_bytes[0], tokens, read_lengths)
        planned = self._planned_blocks(sample)
        # These are the numbers of the stored blocks, when those of all members are listed end to end.
        stored = np.cumsum([0, *map(len, block_bytes)])[planned.member] + planned.block
        stored_examples = np.concatenate([member.sizes() for member in self.members])[stored]
        planned_bytes = np.concatenate(block_bytes)[stored] * np.maximum(planned.examples // stored_examples, 1)
        has_sample = any(quota % max(m.examples, 1) for m, quota in zip(self.members, self.quotas, strict=True))
        resample = partial(self.length_index, column, block_bytes) if has_sample else None
        return LengthIndex(planned.examples, planned_bytes, tokens, read_lengths, resample)

    def stored_blocks(self, sample: int, blocks: Array) -> list[StoredBlocks]:
        """Return the stored blocks behind some of the planner's blocks, member by member."""
        if self._is_one_whole_dataset:
            return [StoredBlocks(0, self.stores[0], blocks)]
        planned = self._planned_blocks(sample)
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
        planned = (field[blocks].tolist() for field in self._planned_blocks(sample))
        for member, block, examples, first_copy, sample_start in zip(*planned, strict=True):
            own = rows_of[member, block]
            if examples < len(own):
                shuffled = permutation(len(own), ("sample", member, block))
                own = own[np.sort(shuffled[(sample_start + np.arange(examples)) % len(own)])]
            repeats = examples // len(own)
            rows += [own] * repeats
            copies += range(first_copy, first_copy + repeats)
        return np.concatenate(rows), np.repeat(copies, list(map(len, rows)))

    def _stores_read_repeatedly(self) -> list[Store]:
        """Return the datasets whose blocks an epoch reads more than once, for several members or several copies."""
        reads: Counter[Store] = Counter()
        for member, quota in zip(self.members, self.quotas, strict=True):
            reads[member.store] += -(-quota // max(member.examples, 1))
        return [store for store, count in reads.items() if count > 1]

    def _estimate_tokens(self, column: str | None) -> int:
        """Return about how many tokens an epoch has, from the block tables alone."""
        total = 0.0
        for member, quota in zip(self.members, self.quotas, strict=True):
            shares = member.sizes() / member.store.table.examples
            total += round(float(member.store.items(column) @ shares)) * quota / max(member.examples, 1)
        return round(total)

    def _read_lengths(self, column: str | None, sample: int, blocks: Array) -> Array:
        stored = self.stored_blocks(sample, blocks)
        lengths = np.concatenate([run.store.lengths(run.blocks, column) for run in stored])
        rows, _ = self.stored_rows(sample, blocks)
        return lengths if rows is None else lengths.take(rows)

    def _planned_blocks(self, sample: int) -> PlannedBlocks:
        latest = self._latest_sample  # Another thread may replace it meanwhile.
        if latest is None or latest[0] != sample:
            planned = PlannedBlocks.join(
                plan_blocks(number, member.sizes(), self.quotas[number], sample)
                for number, member in enumerate(self.members)
            )
            latest = self._latest_sample = sample, planned
        return latest[1]

"""The examples that an epoch is planned over: those of a dataset, of a part of one, or of a mixture."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import UsageError, listing
from shardio.format.chunk import Array
from shardio.plan.layout import Corpus
from shardio.plan.randomness import permutation
from shardio.read.memory import FrameCache
from shardio.read.mixture import Draw, Mixture, draw
from shardio.read.opened import OpenSubset
from shardio.read.store import Store
from shardio.read.subset import Subset
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import PathLike

Data = PathLike | Subset | Mixture


class Stored(NamedTuple):
    """Stored blocks, in rising order of member and block."""

    member: Array
    block: Array

    def runs(self) -> Iterator[tuple[int, slice]]:
        """Each member, and where its blocks are in the list."""
        members, firsts = np.unique(self.member, return_index=True)
        return zip(members.tolist(), (slice(*ends) for ends in pairwise([*firsts, len(self.member)])), strict=True)


class Supply:
    def __init__(self, members: list[OpenSubset], mixture: Mixture) -> None:
        self.members, self.stores = members, [member.store for member in members]
        self.quotas = mixture.quotas([member.examples for member in members])
        self.examples = sum(self.quotas)
        labels = [store.folder.label for store in self.stores]
        self.label = labels[0] if len(labels) == 1 else f"the mixture of {listing(labels)}"
        for label, member, quota in zip(labels, members, self.quotas, strict=True):
            if (mixture.weights or mixture.examples) and not member.examples:
                raise UsageError(f"{label} gives the mixture no examples, so it cannot have its share")
            if member.examples and not quota:
                raise UsageError(f"{label} has so small a share that none of {self.examples:,} examples would be its")
        self._draws: tuple[int, Draw] | None = None

    @classmethod
    def open(cls, data: Data, storage_options: StorageOptions = None, memory: FrameCache | None = None) -> "Supply":
        mixture = data if isinstance(data, Mixture) else Mixture((Subset.of(data),))
        paths = dict.fromkeys(subset.path for subset in mixture.members)
        stores = {path: Store(open_folder(path, storage_options), memory) for path in paths}
        return cls([OpenSubset(stores[subset.path], subset) for subset in mixture.members], mixture)

    @classmethod
    def whole(cls, store: Store) -> "Supply":
        subset = Subset(store.folder.label)
        return cls([OpenSubset(store, subset)], Mixture((subset,)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_draws": None}

    @cached_property
    def is_plain(self) -> bool:
        """Whether the planner's blocks are just the stored ones."""
        return len(self.members) == 1 and self.members[0].is_whole and self.examples == self.members[0].examples

    @property
    def key(self) -> str:
        """Identifies the examples in checkpoints."""
        if self.is_plain:
            return self.stores[0].manifest.digest
        parts = zip(self.members, self.quotas, strict=True)
        return " + ".join(f"{quota} of {m.store.manifest.digest} {m.subset.key}".strip() for m, quota in parts)

    def tokens(self, name: str | None, limit: int | None) -> float:
        """In an epoch, with examples cut to `limit`. Where a member gives a sample, that counts at its mean length."""
        total = 0.0
        for member, quota in zip(self.members, self.quotas, strict=True):
            lengths, counts = member.histogram(name)
            total += int(np.minimum(lengths, limit or lengths) @ counts) * quota / max(member.examples, 1)
        return total

    def longer_than(self, limit: int, name: str | None) -> tuple[int, int]:
        """How many examples are, and the length of the longest of those."""
        found = [m.histogram(name) for m in self.members if m.store.histogram(name).longest > limit]
        count = sum(int(counts[lengths > limit].sum()) for lengths, counts in found)
        return count, max((histogram.longest for histogram in found), default=0)

    def corpus(self, name: str | None, block_bytes: list[Array], nth: int = 0) -> Corpus:
        """`block_bytes` has the decoded size of each member's stored blocks."""
        if self.is_plain:
            (store,) = self.stores
            return Corpus(store.table.examples, partial(store.lengths, name=name), self._items(name), block_bytes[0])
        drawn = self._draw(nth)
        at = np.cumsum([0, *map(len, block_bytes)])[drawn.member] + drawn.block
        copies = np.maximum(drawn.examples // np.concatenate([member.sizes() for member in self.members])[at], 1)
        samples = any(quota % max(m.examples, 1) for m, quota in zip(self.members, self.quotas, strict=True))
        return Corpus(
            drawn.examples,
            partial(self._lengths, name, nth),
            self._items(name),
            np.concatenate(block_bytes)[at] * copies,
            partial(self.corpus, name, block_bytes) if samples else None,
        )

    def stored(self, nth: int, blocks: Array) -> Stored:
        """The stored blocks behind some of the planner's."""
        if self.is_plain:
            return Stored(np.zeros_like(blocks), blocks)
        drawn = self._draw(nth)
        return Stored(*np.divmod(np.unique(drawn.member[blocks] << 40 | drawn.block[blocks]), 1 << 40))

    def extents(self, stored: Stored) -> tuple[Array, Array]:
        """The position of each block's first example, and how many it holds."""
        tables = [(self.stores[member].table, stored.block[run]) for member, run in stored.runs()]
        starts, sizes = zip(*((table.starts[blocks], table.examples[blocks]) for table, blocks in tables), strict=True)
        return np.concatenate(starts), np.concatenate(sizes)

    def rows(self, nth: int, blocks: Array) -> tuple[Array, Array]:
        """Where the examples of the planner's blocks are in the `stored` ones, end to end, and which copy each is."""
        stored = self.stored(nth, blocks)
        sizes = self.extents(stored)[1]
        places = zip(stored.member.tolist(), stored.block.tolist(), (sizes.cumsum() - sizes).tolist(), strict=True)
        kept = {(member, block): self.members[member].rows(block) + at for member, block, at in places}
        rows, copies = [], []
        for member, block, examples, copy, skip in zip(*(a[blocks].tolist() for a in self._draw(nth)), strict=True):
            own = kept[member, block]
            if examples < len(own):
                sample = permutation(len(own), ("sample", member, block))[(skip + np.arange(examples)) % len(own)]
                own = own[np.sort(sample)]
            rows.append(np.tile(own, examples // len(own)))
            copies.append(copy + np.arange(examples // len(own)).repeat(len(own)))
        return np.concatenate(rows), np.concatenate(copies)

    def _items(self, name: str | None) -> int:
        """About how many tokens an epoch has, from the block tables alone."""
        total = 0.0
        for member, quota in zip(self.members, self.quotas, strict=True):
            shares = member.sizes() / member.store.table.examples
            total += round(float(member.store.items(name) @ shares)) * quota / max(member.examples, 1)
        return round(total)

    def _lengths(self, name: str | None, nth: int, blocks: Array) -> Array:
        stored = self.stored(nth, blocks)
        lengths = [self.stores[member].lengths(stored.block[run], name) for member, run in stored.runs()]
        return np.concatenate(lengths).take(self.rows(nth, blocks)[0])

    def _draw(self, nth: int) -> Draw:
        latest = self._draws
        if latest is None or latest[0] != nth:
            each = (draw(n, member.sizes(), self.quotas[n], nth) for n, member in enumerate(self.members))
            latest = self._draws = nth, Draw(*map(np.concatenate, zip(*each, strict=True)))
        return latest[1]

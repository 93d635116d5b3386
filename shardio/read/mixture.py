"""Mixtures of datasets: how many examples each member gives to an epoch, and which ones."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import NamedTuple

import numpy as np

from shardio.errors import UsageError, whole_number
from shardio.format.chunk import Array
from shardio.plan.randomness import permutation
from shardio.read.subset import Subset
from shardio.storage.interface import PathLike

# The copies of a member that is smaller than this are joined, so that the planner does not get countless tiny blocks.
_MIN_BLOCK_EXAMPLES = 1024


@dataclass(frozen=True)
class Mixture:
    """Several datasets or subsets that are read as one.

    `mix` returns one. Give it to `ShardDataset` in place of a path. It has no public members.

    Example:
        >>> from shardio import Mixture, head, mix
        >>> isinstance(mix(["out/", head("out/", 10)]), Mixture)
        True
    """

    members: tuple[Subset, ...]
    weights: tuple[Fraction, ...] | None = None
    examples: int | None = None

    def quotas(self, sizes: list[int]) -> list[int]:
        """Return how many examples of an epoch come from each member, given how many each has."""
        weights = self.weights or tuple(map(Fraction, sizes))
        if self.examples is None:
            scale = max((size / weight for size, weight in zip(sizes, weights, strict=True) if weight), default=0)
            return [round(weight * scale) for weight in weights]
        stops = [round(self.examples * weight / (sum(weights) or 1)) for weight in accumulate(weights)]
        return [stop - start for start, stop in pairwise([0, *stops])]


def mix(
    datasets: Iterable[PathLike | Subset], weights: Iterable[float] | None = None, *, examples: int | None = None
) -> Mixture:
    """Join datasets, or subsets of them, to be read as one.

    Args:
        datasets: Folders, URLs or subsets.
        weights: Each dataset's share of the examples. By default, each example comes once in an epoch.
        examples: The length of an epoch. By default it is just long enough for every example to come at least once.

    Returns:
        A mixture, which goes to `ShardDataset` in place of a path.

    Example:
        >>> from shardio import ShardDataset, head, mix
        >>> len(ShardDataset(mix([head("out/", 30), head("out/", 5)], weights=[0.75, 0.25])))
        40
    """
    if isinstance(datasets, str | Mapping | set | frozenset) or not isinstance(datasets, Iterable):
        raise UsageError("mix takes a list of datasets and a list of weights, as in mix([a, b], [0.7, 0.3])")
    members = tuple(map(Subset.of, datasets))
    if not members:
        raise UsageError("mix needs at least one dataset")
    shares = None
    if weights is not None:
        given = list(weights) if isinstance(weights, Iterable) else []
        if len(given) != len(members) or not all(isinstance(w, Real) and 0 < float(w) < math.inf for w in given):
            raise UsageError(f"mix needs a weight above 0 for each of its {len(members)} datasets, not {weights!r}")
        shares = tuple(Fraction(float(weight)) for weight in given)
    return Mixture(members, shares, None if examples is None else whole_number("examples", examples))


class PlannedBlocks(NamedTuple):
    """The blocks of a mixture as the planner sees them. Each is whole copies of a stored block, or a sample of one."""

    member: Array  # The member of the mixture.
    block: Array  # The stored block in that member.
    examples: Array  # How many examples the planned block has.
    first_copy: Array  # Which of the epoch's copies of the stored block it begins with.
    sample_start: Array  # For a sample, where it begins in a fixed shuffle of the stored block.

    @classmethod
    def join(cls, parts: Iterable["PlannedBlocks"]) -> "PlannedBlocks":
        """Return several lists of blocks as one."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def plan_blocks(member: int, block_sizes: Array, quota: int, sample: int) -> PlannedBlocks:
    """Take `quota` examples from a member: as many whole copies as fit, and the nth sample for the rest."""
    blocks = np.flatnonzero(block_sizes)
    sizes = block_sizes[blocks]
    total = max(int(sizes.sum()), 1)
    copies, rest = divmod(quota, total)

    copies_per_block = max(1, _MIN_BLOCK_EXAMPLES // total)
    first_copies = np.arange(0, copies, copies_per_block)
    examples = np.outer(np.minimum(copies - first_copies, copies_per_block), sizes).ravel()
    whole = PlannedBlocks(
        member=np.full_like(examples, member),
        block=np.tile(blocks, len(first_copies)),
        examples=examples,
        first_copy=first_copies.repeat(len(blocks)),
        sample_start=np.zeros_like(examples),
    )
    if not rest:
        return whole
    if copies:
        starts, taken = _sample_all_blocks(sizes, rest, sample)
    else:
        starts, taken = _sample_few_blocks(sizes, rest, sample, member)
    used = taken > 0
    sampled = PlannedBlocks(
        member=np.full(used.sum(), member),
        block=blocks[used],
        examples=taken[used],
        first_copy=np.full(used.sum(), copies),
        sample_start=starts[used],
    )
    return PlannedBlocks.join([whole, sampled])


def _sample_all_blocks(sizes: Array, count: int, sample: int) -> tuple[Array, Array]:
    """Take a like share of every block, since all are decoded anyway. Return each share's start and size."""
    taken = np.diff(np.round(sizes.cumsum() * (count / sizes.sum())).astype(np.int64), prepend=0)
    return sample % sizes * taken, taken


def _sample_few_blocks(sizes: Array, count: int, sample: int, member: int) -> tuple[Array, Array]:
    """Take the next examples of an endless cycle through the blocks, so that few are decoded and all get their turn."""
    order = permutation(len(sizes), ("trip", member))
    block_starts = np.empty_like(sizes)
    block_starts[order] = sizes[order].cumsum() - sizes[order]
    total = int(sizes.sum())

    def taken_before(position: int) -> Array:
        cycles, rest = divmod(position, total)
        taken: Array = cycles * sizes + np.clip(rest - block_starts, 0, sizes)
        return taken

    first = sample * count % total
    return taken_before(first), taken_before(first + count) - taken_before(first)

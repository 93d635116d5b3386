"""Mixtures of datasets: how many examples each member gives to an epoch, and which ones."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Literal, NamedTuple, get_args

import numpy as np

from shardio.errors import UsageError, whole_number
from shardio.format.chunk import Array
from shardio.plan.randomness import permutation
from shardio.read.subset import Subset
from shardio.storage.interface import PathLike

# The copies of a member that is smaller than this are joined, so that the planner does not get countless tiny blocks.
_MIN_BLOCK_EXAMPLES = 1024

MixBy = Literal["examples", "tokens"]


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
    _by: MixBy = "examples"

    def __repr__(self) -> str:
        weights = "" if self.weights is None else f", weights={list(map(float, self.weights))} by {self._by}"
        examples = "" if self.examples is None else f", examples={self.examples:,}"
        return f"<Mixture of {list(self.members)}{weights}{examples}>"

    def quotas(self, sizes: list[int], mean_lengths: Sequence[Fraction]) -> list[int]:
        """Return how many examples of an epoch come from each member.

        Args:
            sizes: How many examples each member has.
            mean_lengths: Their mean number of tokens. It is empty unless the weights are shares of the tokens.
        """
        weights = self.weights or tuple(map(Fraction, sizes))
        if mean_lengths:
            weights = tuple(weight and weight / length for weight, length in zip(weights, mean_lengths, strict=True))
        if self.examples is None:
            scale = max((size / weight for size, weight in zip(sizes, weights, strict=True) if weight), default=0)
            return [round(weight * scale) for weight in weights]
        stops = [round(self.examples * weight / (sum(weights) or 1)) for weight in accumulate(weights)]
        return [stop - start for start, stop in pairwise([0, *stops])]


def mix(
    datasets: Iterable[PathLike | Subset],
    weights: Iterable[float] | None = None,
    *,
    examples: int | None = None,
    by: MixBy = "examples",
) -> Mixture:
    """Join datasets, or subsets of them, to be read as one.

    Args:
        datasets: Folders, URLs or subsets.
        weights: Each dataset's share. A weight of 0 leaves a dataset out. By default, each example comes once.
        examples: The length of an epoch. By default it is just long enough for every example to come at least once.
        by: Whether the weights are shares of the "examples" or of the "tokens".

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
    if by not in get_args(MixBy):
        raise UsageError(f"by must be 'examples' or 'tokens', not {by!r}")
    shares = None
    if weights is not None:
        given = list(weights) if isinstance(weights, Iterable) else []
        are_numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in given)
        if len(given) != len(members) or not are_numbers or not any(given):
            raise UsageError(
                f"mix needs a weight of at least 0 for each of its {len(members)} datasets, and one above 0, "
                f"not {weights!r}"
            )
        shares = tuple(Fraction(float(weight)) for weight in given)
    return Mixture(members, shares, None if examples is None else whole_number("examples", examples), by)


def is_weighted_by_tokens(mixture: Mixture) -> bool:
    """Return whether a mixture has weights, and they are shares of the tokens."""
    return mixture._by == "tokens" and bool(mixture.weights)


class PlannedBlocks(NamedTuple):
    """The blocks of a mixture as the planner sees them. Each is whole copies of a stored block, or a sample of one."""

    member: Array  # The member of the mixture.
    block: Array  # The stored block in that member.
    examples: Array  # How many examples the planned block has.
    first_copy: Array  # Which of the epoch's copies of the stored block it begins with.
    # For a sample, this is where it begins in a fixed shuffle of the stored block. If its examples are marked in a
    # mask, it is where the block begins in that mask.
    sample_start: Array

    @classmethod
    def join(cls, parts: Iterable["PlannedBlocks"]) -> "PlannedBlocks":
        """Return several lists of blocks as one."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def sample_by_length(lengths: Array, count: int, sample: int) -> Array:
    """Return a mask of `count` examples, which are spread evenly over the order of their lengths.

    That order is cut into `count` stretches, and one example is taken from each. So they have close to their share of
    the tokens. Each sample takes the neighbours of the one before it, so that all examples get their turn. It takes the
    longer neighbour in every other stretch and the shorter one in the rest, which keeps that share.
    """
    bounds = np.arange(count + 1) * len(lengths) // count
    sizes = np.diff(bounds)
    places = bounds[:-1] + (sizes // 2 + np.where(np.arange(count) % 2, sample, -sample)) % sizes
    is_taken = np.zeros(len(lengths), bool)
    is_taken[np.argsort(lengths, kind="stable")[places]] = True
    return is_taken


def plan_blocks(member: int, block_sizes: Array, quota: int, sample: int, is_taken: Array | None) -> PlannedBlocks:
    """Take `quota` examples from a member: as many whole copies as fit, and the nth sample for the rest.

    `is_taken` marks the examples of that sample, if they have been chosen already.
    """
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
    if is_taken is not None:
        starts = sizes.cumsum() - sizes
        taken = np.add.reduceat(is_taken, starts, dtype=np.int64)
    elif copies:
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

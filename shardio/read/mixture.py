"""Several datasets as one: how many examples each gives to an epoch, and which."""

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
from shardio.storage.local import PathLike

_BLOCK = 1024  # examples; the copies of a smaller dataset are bundled up to this


@dataclass(frozen=True)
class Mixture:
    """What `mix` makes."""

    members: tuple[Subset, ...]
    weights: tuple[Fraction, ...] | None = None
    examples: int | None = None

    def quotas(self, sizes: list[int]) -> list[int]:
        """How many examples of an epoch come from each member, given how many each has."""
        weights = self.weights or tuple(map(Fraction, sizes))
        if self.examples is None:
            scale = max((size / weight for size, weight in zip(sizes, weights, strict=True) if weight), default=0)
            return [round(weight * scale) for weight in weights]
        ends = [round(self.examples * part / (sum(weights) or 1)) for part in accumulate(weights)]
        return [stop - start for start, stop in pairwise([0, *ends])]


def mix(
    datasets: Iterable[PathLike | Subset], weights: Iterable[float] | None = None, *, examples: int | None = None
) -> Mixture:
    """Datasets, or parts of them, to be read as one. `weights` are their shares of the examples.

    An epoch is just long enough for every example to come once, unless `examples` sets its length.
    """
    if isinstance(datasets, str | Mapping | set | frozenset) or not isinstance(datasets, Iterable):
        raise UsageError("mix takes a list of datasets and a list of weights, as in mix([a, b], [0.7, 0.3])")
    if not (members := tuple(map(Subset.of, datasets))):
        raise UsageError("mix needs at least one dataset")
    shares = None
    if weights is not None:
        given = list(weights) if isinstance(weights, Iterable) else []
        if len(given) != len(members) or not all(isinstance(w, Real) and 0 < float(w) < math.inf for w in given):
            raise UsageError(f"mix needs a weight above 0 for each of its {len(members)} datasets, not {weights!r}")
        shares = tuple(Fraction(float(weight)) for weight in given)
    return Mixture(members, shares, None if examples is None else whole_number("examples", examples))


class Draw(NamedTuple):
    """Blocks as the planner sees them: entry i stands for `examples[i]` examples of a member's stored block.

    That is one or more whole copies of it, numbered from `copy`, or else a sample that begins at `skip`.
    """

    member: Array
    block: Array
    examples: Array
    copy: Array
    skip: Array


def draw(member: int, sizes: Array, quota: int, nth: int) -> Draw:
    """`quota` examples from blocks of these sizes: whole copies, and then a sample that moves on with each draw."""
    blocks, total = np.flatnonzero(sizes), max(int(sizes.sum()), 1)
    sizes, (copies, extra), bundle = sizes[blocks], divmod(quota, total), max(1, _BLOCK // total)
    copy = np.arange(0, copies, bundle)
    examples = np.outer(np.minimum(copies - copy, bundle), sizes).ravel()
    whole = [np.tile(blocks, len(copy)), examples, copy.repeat(len(blocks)), np.zeros_like(examples)]
    if extra:
        skip, taken = _spread(sizes, extra, nth) if copies else _stretch(sizes, extra, nth, member)
        sample = np.array([blocks, taken, np.full_like(blocks, copies), skip])[:, taken > 0]
        whole = list(np.concatenate([whole, sample], axis=1))
    return Draw(np.broadcast_to(member, len(whole[0])), *whole)


def _spread(sizes: Array, count: int, nth: int) -> tuple[Array, Array]:
    """A like share of every block. They are all decoded anyway."""
    taken = np.diff(np.round(sizes.cumsum() * (count / sizes.sum())).astype(np.int64), prepend=0)
    return nth % sizes * taken, taken


def _stretch(sizes: Array, count: int, nth: int, member: int) -> tuple[Array, Array]:
    """The next examples on a round trip through the blocks, so that few are decoded and all get their turn."""
    order, starts, total = permutation(len(sizes), ("trip", member)), np.empty_like(sizes), int(sizes.sum())
    starts[order] = sizes[order].cumsum() - sizes[order]
    first = nth * count % total
    skip, stop = (at // total * sizes + np.clip(at % total - starts, 0, sizes) for at in (first, first + count))
    return skip, stop - skip

"""Parts of a dataset, chosen by arithmetic on positions: nothing is rewritten, and no list of examples is kept."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Real

import numpy as np

from shardio.errors import UsageError, whole_number
from shardio.format.chunk import Array
from shardio.plan.randomness import splitmix64
from shardio.storage.local import PathLike
from shardio.storage.urls import path_text, redact


@dataclass(frozen=True)
class _Head:
    count: int

    def before(self, positions: Array) -> Array:
        kept: Array = np.minimum(positions, self.count)
        return kept


@dataclass(frozen=True)
class _Side:
    """One side of a cut. A side with a tenth of the examples gets one of every ten, drawn at random."""

    top: int
    bottom: int  # the smaller side's share is top / bottom
    smaller: bool
    seed: int

    def before(self, positions: Array) -> Array:
        stretch = positions * self.top // self.bottom
        start, stop = (-(-each * self.bottom // self.top) for each in (stretch, stretch + 1))
        draw = splitmix64(stretch, ("split", self.seed, self.top, self.bottom)) % (stop - start).astype(np.uint64)
        drawn: Array = stretch + (start + draw.astype(np.int64) < positions)
        return drawn if self.smaller else positions - drawn


@dataclass(frozen=True)
class Subset:
    """Some examples of the dataset at `path`, in stored order. `split` and `head` make one."""

    path: str
    steps: tuple[_Head | _Side, ...] = ()

    @classmethod
    def of(cls, path: "PathLike | Subset") -> "Subset":
        if isinstance(path, Subset):
            return path
        return cls(path_text(path, "the path of a folder, or a part of one from split or head"))

    def __repr__(self) -> str:
        return f"<{'part' if self.steps else 'all'} of {redact(self.path)!r}>"

    @property
    def key(self) -> str:
        """Stands for the choice in checkpoints and caches. Empty for a whole dataset."""
        return " ".join(":".join(str(int(value)) for value in vars(step).values()) for step in self.steps)

    def before(self, positions: Array) -> Array:
        """How many of its examples are stored before each of these positions."""
        for step in self.steps:
            positions = step.before(positions)
        return positions

    def rows(self, start: int, stop: int) -> Array:
        """Which of the examples from `start` to `stop` it holds, counted from `start`."""
        return np.flatnonzero(np.diff(self.before(np.arange(start, stop + 1))))

    def _then(self, step: _Head | _Side) -> "Subset":
        return replace(self, steps=(*self.steps, step))


def head(path: PathLike | Subset, examples: int) -> Subset:
    """The first examples of a dataset, or all if it has fewer."""
    return Subset.of(path)._then(_Head(min(whole_number("the number of examples", examples, 0), 2**62)))


def split(path: PathLike | Subset, *shares: float, seed: int = 0) -> list[Subset]:
    """Deal a dataset's examples at random to parts of these shares, such as 0.9 and 0.1.

    An example's part depends only on its position, the shares and the seed, so it stays when the dataset grows.
    """
    rest, seed = Subset.of(path), whole_number("seed", seed, None)
    valid = len(shares) > 1 and all(isinstance(share, Real) and 1e-8 <= share < 1 for share in shares)
    if not valid or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise UsageError(f"split takes two or more shares that add up to 1, as in split(path, 0.9, 0.1), not {shares}")
    parts = []
    for index, share in enumerate(shares[:-1]):
        mine = Fraction(float(share) / math.fsum(shares[index:])).limit_denominator(10**8)
        top, bottom = min(mine, 1 - mine).as_integer_ratio()
        parts.append(rest._then(_Side(top, bottom, 2 * mine <= 1, seed)))
        rest = rest._then(_Side(top, bottom, 2 * mine > 1, seed))
    return [*parts, rest]

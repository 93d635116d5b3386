"""The options that decide an epoch's batches, and the rule that rounds their widths up."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np

from shardio.errors import UsageError, whole_number
from shardio.format.chunk import Array

# An epoch is planned with this batch size if only the DataLoader knows the real one. Most usual sizes divide it.
DEFAULT_BATCH_SIZE = 96

Overlong = Literal["error", "truncate", "alone", "split"]
PadTo = int | tuple[int, ...] | None


class Batching(NamedTuple):
    """Those of the `PlanOptions` that may change when an epoch is resumed."""

    batch_size: int | None
    max_tokens: int | None
    overlong: Overlong
    pad_to: PadTo


@dataclass(frozen=True)
class PlanOptions:
    """The arguments of `ShardDataset` that the planner needs, and the `pad_to` that a token budget must count."""

    batch_size: int | None = None
    max_tokens: int | None = None
    overlong: Overlong = "error"
    shuffle: bool = True
    bucket: bool = True
    window: int | None = None
    lanes: int | None = None
    seed: int = 0
    drop_last: bool = False
    pack_to: int | None = None
    pad_to: PadTo = None

    def __post_init__(self) -> None:
        # The numbers go into random keys and into JSON, so they must be plain ints and not numpy's.
        for name in ("batch_size", "max_tokens", "window", "lanes", "pack_to"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, None))
        if self.batch_size and self.max_tokens:
            raise UsageError("give batch_size or max_tokens, not both")
        if self.overlong not in get_args(Overlong):
            raise UsageError(f"overlong must be 'error', 'truncate', 'alone' or 'split', not {self.overlong!r}")
        if self.pack_to and not self.batch_size:
            raise UsageError("pack_to needs batch_size, the number of rows in a batch")
        if self.overlong != "error" and not self.budget:
            raise UsageError("overlong says what to do with an example over max_tokens or pack_to, so it needs one")
        if self.overlong == "alone" and self.pack_to:
            raise UsageError("packed rows have one length, so overlong must be 'error', 'truncate' or 'split'")
        if self.overlong == "split" and not self.pack_to:
            raise UsageError("overlong='split' continues an example in further packed rows, so it needs pack_to")
        if self.drop_last and not self.defines_batches:
            raise UsageError("drop_last needs batch_size or max_tokens: the dataset must know what a batch is")

    @property
    def defines_batches(self) -> bool:
        """Whether the user said how large a batch is."""
        return bool(self.batch_size or self.max_tokens)

    @property
    def budget(self) -> int | None:
        """The most cells in a batch, if its number of examples follows from their lengths."""
        return self.planned_batch_size * self.pack_to if self.pack_to else self.max_tokens

    @property
    def planned_batch_size(self) -> int:
        """The rows of a planned batch. It does not apply under `max_tokens`."""
        return self.batch_size or DEFAULT_BATCH_SIZE

    @property
    def sorts_rows(self) -> bool:
        """Whether a batch has its longest row first.

        If a DataLoader cuts the planned batches into smaller ones, sorting them would amount to bucketing.
        """
        return self.shuffle and (self.bucket or self.defines_batches) and not self.pack_to

    @property
    def longest_allowed(self) -> int | None:
        """The longest example that fits a packed row, or that fits the token budget once it is padded."""
        if self.max_tokens is None or self.pad_to is None:
            return self.pack_to or self.max_tokens
        if isinstance(self.pad_to, int):
            return self.max_tokens - self.max_tokens % self.pad_to
        return max((width for width in self.pad_to if width <= self.max_tokens), default=0)

    @property
    def truncate_at(self) -> int | None:
        """The length to which longer examples are cut, if they are."""
        return self.longest_allowed if self.overlong == "truncate" else None

    @property
    def split_at(self) -> int | None:
        """The length of the pieces into which longer examples are cut, if they are."""
        return self.pack_to if self.overlong == "split" else None

    def with_batching(self, batching: Batching | None) -> "PlanOptions":
        """Return these options with another size of batches, or as they are for None."""
        return self if batching is None else replace(self, **batching._asdict())

    def count_steps(self, batches: int, world_size: int) -> int:
        """Return the steps that every rank takes to deliver this many batches in all."""
        return batches // world_size if self.drop_last else -(-batches // world_size)


def parse_pad_to(pad_to: int | Iterable[int] | None) -> PadTo:
    """Check the user's `pad_to`, and sort it if it is a list of widths."""
    if pad_to is None:
        return None
    if not isinstance(pad_to, Iterable):
        return whole_number("pad_to", pad_to)
    widths = sorted({whole_number("each width of pad_to", width) for width in pad_to})
    if not widths:
        raise UsageError("pad_to must be a number or a list of at least one width")
    return tuple(widths)


def padded_widths(lengths: Array, pad_to: PadTo) -> Array:
    """Return the width that each length is padded to. A length over every listed width stays as it is."""
    if pad_to is None:
        return lengths
    if isinstance(pad_to, int):
        widths: Array = lengths + -lengths % pad_to
    else:
        widths = np.maximum(np.take(pad_to, np.searchsorted(pad_to, lengths), mode="clip"), lengths)
    return widths

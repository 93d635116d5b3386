"""The options that shape an epoch, and the padded widths that follow from them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from shardio.errors import UsageError, whole_number
from shardio.format.chunk import Array

RUN = 96  # stands in for an unknown batch size: 1, 2, 3, 4, 6, 8, 12, 16, 24, 32 and 48 all divide it
PadTo = int | tuple[int, ...] | None


@dataclass(frozen=True)
class PlanOptions:
    batch_size: int | None = None
    max_tokens: int | None = None
    overlong: str = "error"
    shuffle: bool = True
    bucket: bool = True
    window: int | None = None
    lanes: int | None = None
    seed: int = 0
    drop_last: bool = False
    pack_to: int | None = None
    pad_to: PadTo = None

    def __post_init__(self) -> None:
        # Plain ints, since the options go into random keys and into JSON.
        for name in ("batch_size", "max_tokens", "window", "lanes", "pack_to"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, None))
        if self.batch_size and self.max_tokens:
            raise UsageError("give batch_size or max_tokens, not both")
        if self.overlong not in ("error", "truncate", "alone"):
            raise UsageError(f"overlong must be 'error', 'truncate' or 'alone', not {self.overlong!r}")
        if self.pack_to and not self.batch_size:
            raise UsageError("pack_to needs batch_size, the number of rows in a batch")
        if self.overlong != "error" and not self.budget:
            raise UsageError("overlong says what to do with an example over max_tokens or pack_to, so it needs one")
        if self.overlong == "alone" and self.pack_to:
            raise UsageError("packed rows have one length, so overlong must be 'error' or 'truncate'")
        if self.drop_last and not self.knows_batches:
            raise UsageError("drop_last needs batch_size or max_tokens: the dataset must know what a batch is")

    @property
    def knows_batches(self) -> bool:
        return bool(self.batch_size or self.max_tokens)

    @property
    def budget(self) -> int | None:
        """The cells of a batch, where its number of examples follows from their lengths."""
        return self.run * self.pack_to if self.pack_to else self.max_tokens

    @property
    def run(self) -> int:
        """Examples in a batch, where there is no token budget."""
        return self.batch_size or RUN

    @property
    def sorts_rows(self) -> bool:
        """Whether a batch comes longest first. Sorting a run that a DataLoader cuts up again would bucket it."""
        return self.shuffle and (self.bucket or self.knows_batches) and not self.pack_to

    def steps(self, batches: int, world: int) -> int:
        return batches // world if self.drop_last else -(-batches // world)

    @property
    def longest_allowed(self) -> int | None:
        """The longest example that fits a packed row, or the token budget once it is padded."""
        if self.max_tokens is None or self.pad_to is None:
            return self.pack_to or self.max_tokens
        if isinstance(self.pad_to, int):
            return self.max_tokens - self.max_tokens % self.pad_to
        return max((width for width in self.pad_to if width <= self.max_tokens), default=0)

    @property
    def truncate_at(self) -> int | None:
        return self.longest_allowed if self.overlong == "truncate" else None


def check_pad_to(pad_to: int | Iterable[int] | None) -> PadTo:
    if not isinstance(pad_to, Iterable):
        return None if pad_to is None else whole_number("pad_to", pad_to)
    if not (widths := sorted({whole_number("each width of pad_to", width) for width in pad_to})):
        raise UsageError("pad_to must be a number or a list of at least one width")
    return tuple(widths)


def widen(lengths: Array, pad_to: PadTo) -> Array:
    """The widths that these lengths are padded to. A length past every listed width stays as it is."""
    if pad_to is None:
        return lengths
    if isinstance(pad_to, int):
        widths: Array = lengths + -lengths % pad_to
    else:
        widths = np.maximum(np.take(pad_to, np.searchsorted(pad_to, lengths), mode="clip"), lengths)
    return widths

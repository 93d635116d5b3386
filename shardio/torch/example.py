"""An example: a dict that remembers where it came from, so that it can be collated with no further instructions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardio.errors import UsageError
from shardio.format.vocab import Vocab
from shardio.read.padding import Field


@dataclass(frozen=True)
class Schema:
    """What the examples of one dataset have in common."""

    fields: Mapping[str, Field]
    main: str | None = None  # the column that lengths follow
    batch_size: int | None = None  # what a batch of these must hold; None where it may be short
    max_tokens: int | None = None
    packing: tuple[int, int] | None = None  # the most rows of a packed batch, and their length
    sends_alone: bool = False  # whether a batch of one may be over `max_tokens`
    masks_fillers: bool = False
    vocabs: Mapping[str, Vocab] = field(default_factory=dict)  # that gave the ids
    listed: tuple[str, ...] = ()  # columns that come as lists even in a batch whose values would fit a tensor

    def __getstate__(self) -> dict[str, Any]:
        """An example that leaves a worker must not take the vocabularies along."""
        return {**vars(self), "vocabs": {}}

    def check_budget(self, rows: int, width: int, example: int) -> None:
        if self.max_tokens and rows * width > self.max_tokens and not (rows == 1 and self.sends_alone):
            raise UsageError(
                f"the batch with example {example} takes {rows * width} tokens with its padding, over "
                f"max_tokens={self.max_tokens}. Batches are planned from the stored lengths and the pad_to of the "
                "Collate that is given as collate, so nothing else may make them longer"
            )


class Example(dict[str, Any]):
    """Plain lists and scalars by column."""

    __slots__ = ("origin",)
    origin: tuple[int, bool, int, Schema]

    @property
    def id(self) -> int:
        """Its stored position."""
        return self.origin[0]

    @property
    def filler(self) -> bool:
        """Whether it is a repeat that keeps the ranks in step. A metric should leave it out."""
        return self.origin[1]

    @property
    def source(self) -> int:
        """Which dataset of a mixture it is from, counted from 0."""
        return self.origin[2]

    def copy(self) -> "Example":
        copy = Example(self)
        if hasattr(self, "origin"):
            copy.origin = self.origin
        return copy

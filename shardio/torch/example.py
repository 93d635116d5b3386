"""Examples: dicts that remember where they came from, so that they can be collated without further instructions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from inspect import Signature
from typing import Any

from shardio.format.schema import INTS
from shardio.format.vocab import Vocab
from shardio.plan.options import PlanOptions
from shardio.read.columns import Field


@dataclass(frozen=True)
class ExampleSchema:
    """What the examples of one dataset have in common. The defaults describe plain dicts."""

    fields: Mapping[str, Field] = field(default_factory=dict)  # The columns that the dataset delivers.
    length_column: str | None = None  # The column that lengths follow.
    plan: PlanOptions = field(default_factory=PlanOptions)  # The dataset's options, whose limits a batch must keep.
    batch_size: int | None = None  # How many examples a batch of these must hold, or None if any number will do.
    vocabs: Mapping[str, Vocab] = field(default_factory=dict)  # The vocabularies that gave the ids.
    list_only: tuple[str, ...] = ()  # Columns that a batch holds as a list, even if its own values would fit a tensor.
    length_columns: tuple[str, ...] = ()  # All the columns that buckets and a token budget follow.
    largest_batch: int = 0  # The most examples in any batch, if the rows are packed.

    @cached_property
    def pads_need_no_choices(self) -> bool:
        """Whether there is no budget to keep, and the list columns are plain lists of ints that every example has."""
        lists = [field for field in self.fields.values() if field.type.is_list]
        return (
            bool(lists) and not self.plan.budget and all(field.type == INTS and not field.optional for field in lists)
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave the vocabularies out, or every example that leaves a worker would take them along."""
        return {**vars(self), "vocabs": {}}


class Example(dict[str, Any]):
    """One example: a dict of plain lists and numbers, by column.

    Iterating over a `ShardDataset` gives these, and transforms and collate functions receive them.

    Example:
        >>> from shardio import ShardDataset
        >>> example = next(iter(ShardDataset("out/", columns=["token", "tag"], shuffle=False)))
        >>> list(example), example.id
        (['token', 'tag'], 0)
    """

    __signature__ = Signature()  # Without this, inspect.signature raises for a subclass of dict.
    __slots__ = ("origin",)
    # This is (id, filler, source, schema). A plain tuple is much quicker to make than a named one.
    origin: tuple[int, bool, int, ExampleSchema]

    @property
    def id(self) -> int:
        """The example's stored position."""
        return self.origin[0]

    @property
    def filler(self) -> bool:
        """Whether the example is a repeat that only keeps the ranks in step. A metric should leave it out."""
        return self.origin[1]

    @property
    def source(self) -> int:
        """Which dataset of a mixture the example is from, counted from 0."""
        return self.origin[2]

    def copy(self) -> "Example":
        """Return a shallow copy with the same `id`, `filler` and `source`."""
        duplicate = Example(self)
        if hasattr(self, "origin"):
            duplicate.origin = self.origin
        return duplicate

"""What a caller gives to a write besides its input: the options, and an observer of its progress."""

import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardio.errors import ShardWarning, name_list, parse_size
from shardio.format.manifest import Column, TokenizerRecord
from shardio.format.schema import is_label_name
from shardio.format.vocab import Vocab
from shardio.read.store import Store
from shardio.sources.parts import Layout, Occurrence, Place

SHARD_SIZE = "64MB"
Labels = str | Iterable[str] | Mapping[str, Sequence[str] | None]
LabelOrder = tuple[str, ...]


@dataclass(frozen=True)
class WriteOptions:
    """The options that decide a dataset's bytes.

    Attributes:
        shard_size: The most bytes in a shard.
        labels: The columns that the user named as labels, each with the order of its labels if that was given.
            An entry such as "upos,deprel" stands for several columns, unless a column turns out to have that name.
        skip_bad: Whether bad records are left out. Otherwise the first one ends the write.
        pads: The padding of each of these columns, if it turns out to hold numbers.
        inherited: Label columns of another dataset, with their labels. A new column of the same name and item type
            begins with their ids.
        tokenizer: The tokenizer that made the records, which the dataset is to record.
        string_tags: Columns that hold a string for each of a tokenizer's pieces, and are stored as the ids of those
            labels. `NO_TAG` becomes -100. The parts hold strings, since the ids are known only when all are staged.
        has_chosen_fields: Whether the user chose which fields of the input to keep. This only shapes messages.
        renumbered: The source's labels for each column that does not inherit them. This only shapes messages too.
    """

    shard_size: int
    labels: Mapping[str, LabelOrder | None] = field(default_factory=dict)
    skip_bad: bool = False
    pads: Mapping[str, int] = field(default_factory=dict)
    inherited: Mapping[str, tuple[Column, LabelOrder | None]] = field(default_factory=dict)
    tokenizer: TokenizerRecord | None = None
    string_tags: tuple[str, ...] = ()
    has_chosen_fields: bool = False
    renumbered: Mapping[str, LabelOrder] = field(default_factory=dict)

    @classmethod
    def of(cls, shard_size: int | str = SHARD_SIZE, labels: Labels = (), skip_bad: bool = False) -> "WriteOptions":
        """Check and convert the options as a user gives them."""
        orders = labels if isinstance(labels, Mapping) else dict.fromkeys(name_list(labels))
        checked = {name: None if order is None else Vocab(order, kind="labels").words for name, order in orders.items()}
        return cls(parse_size(shard_size), checked, skip_bad)

    def inheriting(self, source: Store, names: Mapping[str, str]) -> "WriteOptions":
        """Options under which columns of `source` keep their label ids and padding. `names` has their new names."""
        inherited, pads = {}, {}
        for column in source.select(names):
            if column.kind == "labels":
                inherited[names[column.name]] = column, source.vocab(column.name).words if column.dictionary else None
            elif column.kind == "numbers" and column.pad:
                pads[names[column.name]] = column.pad
        return replace(self, inherited=inherited, pads=pads)

    def is_labels(self, name: str) -> bool:
        """Whether the column of this name is to hold labels, as far as can be told before all columns are known."""
        return name in self.named_labels or self.implies_labels(name)

    def implies_labels(self, name: str) -> bool:
        """Whether the column of this name holds labels without being named in `labels`."""
        return name in self.inherited or is_label_name(name)

    @cached_property
    def named_labels(self) -> tuple[str, ...]:
        """All columns that `labels` may stand for."""
        return tuple({**self.for_columns(()).labels, **self.labels})

    def for_columns(self, columns: Container[str]) -> "WriteOptions":
        """The options for a dataset with these columns, with an entry of its own for each column in `labels`."""
        labels: dict[str, LabelOrder | None] = {}
        for entry, order in self.labels.items():
            names = [entry] if entry in columns or order is not None else map(str.strip, entry.split(","))
            labels |= {name: self.labels.get(name) for name in names}
        return replace(self, labels=labels)

    def __repr__(self) -> str:
        """This text is hashed to recognise an interrupted write, also one of an earlier release, so it is fixed."""
        tokenizer = f", tokenizer={self.tokenizer.digest!r}" if self.tokenizer else ""
        return (
            f"Options(shard_size={self.shard_size!r}, labels={self.labels!r}, skip_bad={self.skip_bad!r}, "
            f"pads={self.pads!r}, inherited={self.inherited!r}{tokenizer})"
        )


class Observer:
    """Receives progress events from a write. The default ignores them, except for warnings."""

    def __init__(self) -> None:
        self._demoted_columns: set[str] = set()

    def expect(self, total_bytes: int | None) -> None:
        """The input has this size, if that is known."""

    def left_out(self, why: str) -> None:
        """An input file is not read."""

    def reading(self, source: str, layout: Layout) -> None:
        """This file is the first to be read in this way."""

    def first_example(self, record: Mapping[str, Any], span_field: str | None) -> None:
        """This is the start of the first example. If it has character spans, they are in `span_field`."""

    def looks_like_classes(self, column: str) -> None:
        """A column that was not named as labels begins with a few short strings, one for each example."""

    def counted(self, occurrence: Occurrence, first_place: Place) -> None:
        """This is the total of something in the input. It becomes a `note` if it is doubtful, or else is `omitted`."""
        text = f"{occurrence.what} ({occurrence.count:,} in all)"
        if occurrence.is_doubtful:
            self.note(f"{first_place}: {text}")
        else:
            self.omitted(text)

    def omitted(self, what: str) -> None:
        """Rows were left out that the format never stores."""

    def note(self, text: str) -> None:
        """A doubtful choice was made about how to read the input."""

    def parsed(self, size: int, examples: int) -> None:
        """One more part is staged, or one more dataset to merge is open."""

    def skipped(self, place: Place, reason: str) -> None:
        """A bad record was left out."""

    def resumed(self, parts: int, examples: int) -> None:
        """This much of what was reported as parsed had been staged by an earlier run."""

    def demoted(self, column: str, why: str) -> None:
        """A column gets no typed array, or no dictionary. The first report of each column becomes a `note`."""
        if column not in self._demoted_columns:
            self._demoted_columns.add(column)
            self.note(f"field {column!r} {why}")

    def encoded(self, examples: int) -> None:
        """More examples are encoded for their shards."""

    def risk(self, text: str) -> None:
        """The write goes on without one of its guarantees."""
        warnings.warn(text, ShardWarning, stacklevel=2)

    def already_committed(self) -> None:
        """An earlier run of this write was stopped after its commit, so only its clean-up was left."""

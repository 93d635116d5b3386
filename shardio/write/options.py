"""The options that decide a dataset's bytes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardio.errors import name_list, parse_size
from shardio.format.manifest import Column
from shardio.format.schema import is_label_name
from shardio.format.vocab import Vocab

SHARD_SIZE = "64MB"
Labels = str | Iterable[str] | Mapping[str, Sequence[str] | None]


@dataclass(frozen=True)
class WriteOptions:
    shard_size: int
    labels: Mapping[str, tuple[str, ...] | None] = field(default_factory=dict)  # the user's, with their order if set
    skip_bad: bool = False
    pads: Mapping[str, int] = field(default_factory=dict)  # for those of these columns that hold numbers
    # Label columns of another dataset, with their names. A column of the same name and items begins with their ids.
    inherited: Mapping[str, tuple[Column, tuple[str, ...] | None]] = field(default_factory=dict)

    @classmethod
    def of(cls, shard_size: int | str = SHARD_SIZE, labels: Labels = (), skip_bad: bool = False) -> "WriteOptions":
        orders = labels if isinstance(labels, Mapping) else dict.fromkeys(name_list(labels))
        checked = {name: None if order is None else Vocab(order, kind="labels").words for name, order in orders.items()}
        return cls(parse_size(shard_size), checked, skip_bad)

    def is_labels(self, name: str) -> bool:
        return name in self.labels or name in self.inherited or is_label_name(name)

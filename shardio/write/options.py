"""The options that decide a dataset's bytes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardio.errors import UsageError, name_list, whole_number
from shardio.format.schema import is_label_name
from shardio.format.vocab import Vocab

SHARD_SIZE = "64MB"
Labels = str | Iterable[str] | Mapping[str, Sequence[str] | None]


@dataclass(frozen=True)
class Options:
    shard_size: int
    labels: Mapping[str, tuple[str, ...] | None] = field(default_factory=dict)  # the user's, with their order if set
    skip_bad: bool = False

    @classmethod
    def of(cls, shard_size: int | str = SHARD_SIZE, labels: Labels = (), skip_bad: bool = False) -> "Options":
        orders = labels if isinstance(labels, Mapping) else dict.fromkeys(name_list(labels))
        checked = {name: None if order is None else Vocab(order, kind="labels").words for name, order in orders.items()}
        return cls(parse_size(shard_size), checked, skip_bad)

    def is_labels(self, name: str) -> bool:
        return name in self.labels or is_label_name(name)


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as 100KB (decimal) or 64MiB (binary)."""
    if not isinstance(size, str):
        return whole_number("a size", size)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", size.strip().lower())
    value = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not value:
        raise UsageError(f"{size!r} is not a size such as 500KB, 64MB or 1GiB")
    return value

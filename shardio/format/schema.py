"""Column types, and what a column's name implies."""

import re
from collections.abc import Iterable
from typing import NamedTuple

LABEL_PAD = -100  # what torch's losses ignore
TOKEN_NAMES = ("token", "tokens", "token_idx")
_TYPE = r"(int|float|bool)(\[\](\[[1-9][0-9]{0,8}\])?)?|(none|code|str)\[\]|none|json"


class ColumnType(NamedTuple):
    """What a column holds.

    `item` is int, float, bool, code (a string in the dictionary), str or json; or none while only nulls and empty
    lists have been seen. A list with a `width` holds vectors of that many items.
    """

    item: str
    is_list: bool = False
    width: int = 0

    def __str__(self) -> str:
        return self.item + "[]" * self.is_list + (f"[{self.width}]" if self.width else "")

    @classmethod
    def parse(cls, text: str) -> "ColumnType":
        if not re.fullmatch(_TYPE, text):
            raise ValueError(f"unknown column type {text!r:.40}")
        item, is_list, width = text.partition("[]")
        return cls(item, bool(is_list), int(width.strip("[]") or 0))

    @property
    def is_text(self) -> bool:
        return self.item in ("code", "str")

    @property
    def is_object(self) -> bool:
        """Whether the values are Python objects, not numbers in an array."""
        return self.item in ("str", "json")

    def describe(self) -> str:
        if self.item == "json":
            return "other JSON"
        if self.item == "none":
            return "empty lists" if self.is_list else "nulls"
        items = "strings" if self.is_text else self.item + "s"
        if self.width:
            return f"lists of {self.width}-{self.item} vectors"
        return f"lists of {items}" if self.is_list else items


NULL = ColumnType("none")
EMPTY = ColumnType("none", True)
JSON = ColumnType("json")
INTS = ColumnType("int", True)
CODES = ColumnType("code", True)
STRINGS = ColumnType("str", True)


def join(a: ColumnType, b: ColumnType) -> ColumnType:
    """The narrowest type that holds both. Order never matters, so neither does the order of the rows."""
    if a == b or b == NULL or (b == EMPTY and a.is_list):
        return a
    if a == NULL or (a == EMPTY and b.is_list):
        return b
    if (a.is_list, a.width) == (b.is_list, b.width):
        if {a.item, b.item} == {"int", "float"}:
            return a._replace(item="float")
        if a.is_text and b.is_text:
            return STRINGS
    return JSON


def is_label_name(name: str) -> bool:
    return name in ("tag", "tags", "label", "labels") or name.endswith("_tags")


def is_aligned_name(name: str) -> bool:
    """Whether a list of this name must have one item for each token."""
    return name in TOKEN_NAMES or name in ("tag", "tags", "tag_idx") or name.endswith("_tags")


def pick_length_column(list_columns: Iterable[str]) -> str | None:
    """The column that lengths and buckets follow: the tokens, else the first list."""
    names = list(list_columns)
    return next((name for name in (*TOKEN_NAMES, *names) if name in names), None)

"""The types of columns, and what a column's name says about its meaning."""

import re
from collections.abc import Iterable
from typing import NamedTuple

LABEL_PAD = -100  # This is the target that torch's losses ignore.
NO_TAG = str(LABEL_PAD)  # This stands for that target among tags that are still strings.
MAX_EXACT_INT = 2**53  # A float holds every int up to this size exactly.
TOKEN_NAMES = ("token", "tokens", "token_idx")
WORD_NAMES = (*TOKEN_NAMES, "word", "words")
_TYPE = r"(int|float|bool)(\[\](\[[1-9][0-9]{0,8}\])?)?|(none|code|str)\[\]|none|code|json"


class ColumnType(NamedTuple):
    """What a column holds.

    Attributes:
        item: "int", "float", "bool", "code" (a string in the dictionary), "str" or "json". It is "none" if the column
            holds only nulls and empty lists.
        is_list: Whether each example holds a list of such items.
        width: If not 0, the list holds vectors of this many items.
    """

    item: str
    is_list: bool = False
    width: int = 0

    def __str__(self) -> str:
        """The type as it is stored, such as "int", "code[]" or "float[][3]"."""
        if self.width:
            return f"{self.item}[][{self.width}]"
        return f"{self.item}[]" if self.is_list else self.item

    @classmethod
    def parse(cls, text: str) -> "ColumnType":
        """The type that `str()` turns into this text."""
        if not re.fullmatch(_TYPE, text):
            raise ValueError(f"unknown column type {text!r:.40}")
        item, is_list, width = text.partition("[]")
        return cls(item, bool(is_list), int(width.strip("[]") or 0))

    @property
    def is_text(self) -> bool:
        """Whether the column holds lists of strings, with a dictionary or without."""
        return self.is_list and self.item in ("code", "str")

    @property
    def is_object(self) -> bool:
        """Whether the values are Python objects, not numbers in an array."""
        return self.item in ("str", "json")

    def describe(self) -> str:
        """The type in words, for messages."""
        if self.item == "json":
            return "other JSON"
        if self.item == "none":
            return "empty lists" if self.is_list else "nulls"
        items = "strings" if self.item in ("code", "str") else self.item + "s"
        if self.width:
            return f"lists of {self.width}-{self.item} vectors"
        return f"lists of {items}" if self.is_list else items


NULL = ColumnType("none")
EMPTY = ColumnType("none", True)
JSON = ColumnType("json")
INTS = ColumnType("int", True)
CODE = ColumnType("code")  # One class for each example. Any other single string is JSON.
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
    """Whether a column of this name holds labels without the user saying so."""
    return name in ("tag", "tags", "label", "labels") or name.endswith("_tags")


def is_aligned_name(name: str) -> bool:
    """Whether a list of this name must have one item for each token."""
    return name in TOKEN_NAMES or name in ("tag", "tags", "tag_idx") or name.endswith("_tags")


def pick_length_column(list_columns: Iterable[str]) -> str | None:
    """The column that lengths and buckets follow: the tokens if there are any, or else the first list column."""
    names = list(list_columns)
    return next((name for name in (*TOKEN_NAMES, *names) if name in names), None)

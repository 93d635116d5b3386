"""The types of a table's columns. Every cell is text, and a column becomes numbers or lists only as a whole."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

from shardio.format.tags import are_span_tags, fraction
from shardio.sources.formats.json import parse_finite_float

T = TypeVar("T")

_SAMPLE_CELLS = 100
# Only plain numbers count. 007, +5 and 1e5 are more likely to be ids or codes, and stay text.
_INT = r"0|-?[1-9][0-9]{0,17}"
_FLOAT = r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})"
is_number = re.compile(f"{_INT}|{_FLOAT}").fullmatch
_is_int = re.compile(_INT).fullmatch
_has_decimal_comma = re.compile(r"-?(?:0|[1-9][0-9]{0,17}),[0-9]+").fullmatch
_may_have_thousands = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}").fullmatch

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_VALUE = rf"{_STRING}|-?[0-9]+\.?[0-9]*(?:e[-+][0-9]+)?|True|False|None"
_ITEM = re.compile(rf"(?:np\.\w+\()?({_VALUE})\)?")  # numpy 2 writes an item of a Python list as np.int64(1).
_FLAT_LIST = re.compile(rf"\[\s*+(?:{_ITEM.pattern}(?:\s*+,\s*+|\s++|(?=\])))*\]")
_looks_like_list = re.compile(r"""\[\s*(?:['"].*['"]|-?[0-9][^]]*\s[^]]*[0-9.])\s*\]""", re.DOTALL).fullmatch
_STRINGS_WITH_NO_COMMA = re.compile(rf"(?:{_STRING})(\s*['\"])?")
_WORDS_IN_ITEMS = {"True": True, "False": False, "None": None}


class CellType(Enum):
    """What the cells of a column become. The value is for the summary of a write."""

    TEXT = "text"
    WORD = "words"  # It is text too, but spaces around it mean nothing.
    NUMBER = "numbers"
    COMMA_NUMBER = "numbers with a decimal comma"
    LIST = "lists"
    SPACED = "lists with spaces between their items"

    def convert(self, cell: str) -> Any:
        """The value of a cell. An empty one is null unless it is text. Raises a ValueError for a broken list."""
        if self is CellType.TEXT:
            return cell
        cell = cell.strip(" \t")
        if self is CellType.WORD:
            return cell
        if not cell:
            return None
        if self is CellType.SPACED:
            return cell.split()
        if self is not CellType.LIST:
            return int(cell) if _is_int(cell) else float(cell.replace(",", "."))
        items = parse_list(cell)
        if items is None:
            why = "numpy has shortened this one" if " ... " in cell else "this cell is not a whole list"
            raise ValueError(f"holds lists, but {why}: {cell[:60]!r}")
        return items


@dataclass
class ColumnSurvey:
    """Is shown all the cells of a column, so that its type does not depend on the order of the rows."""

    allows_decimal_comma: bool
    sample: list[str] = field(default_factory=list)  # The first cells that are not empty.
    numbers: int = 0
    comma_numbers: int = 0
    others: int = 0
    first_other: str = ""
    has_plain_decimals: bool = False  # Whether a number has a comma or a point that cannot divide thousands.
    has_point: bool = False

    def add(self, cells: Sequence[str]) -> None:
        if self.others > _SAMPLE_CELLS + self.numbers:  # The column is plainly not one of numbers.
            return
        filled = list(filter(None, map(str.strip, cells)))
        self.sample += filled[: _SAMPLE_CELLS - len(self.sample)]
        others = [cell for cell in filled if not is_number(cell)]
        self.numbers += len(filled) - len(others)
        self.has_point = self.has_point or "." in "".join(filled)
        if self.allows_decimal_comma:
            with_commas = list(filter(_has_decimal_comma, others))
            self.comma_numbers += len(with_commas)
            self.has_plain_decimals |= not all(_is_int(cell) or _may_have_thousands(cell) for cell in filled)
            others = [cell for cell in others if not _has_decimal_comma(cell)]
        self.others += len(others)
        self.first_other = self.first_other or "".join(others[:1])

    def choose_type(self) -> tuple[CellType, str]:
        """The column's type, and if it is nearly one of numbers, why it is not."""
        if fraction(lambda cell: _looks_like_list(cell) or parse_list(cell) is not None, self.sample) > 0.5:
            return CellType.LIST, ""
        if self.others or not self.sample:
            is_nearly_numbers = self.numbers + self.comma_numbers >= 2 * self.others > 0
            why = f"{self.first_other[:40]!r} is not a plain number" if is_nearly_numbers else ""
            is_prose = fraction(lambda cell: len(cell) > 30 or " " in cell, self.sample) > 0.2
            return CellType.TEXT if is_prose else CellType.WORD, why
        has_marks = self.comma_numbers or self.has_point
        is_unclear = (self.comma_numbers and self.has_point) or not self.has_plain_decimals
        if self.allows_decimal_comma and has_marks and is_unclear:
            return CellType.WORD, "its commas or points may divide thousands or decimals"
        return CellType.COMMA_NUMBER if self.comma_numbers else CellType.NUMBER, ""


def find_spaced_tags(samples: Mapping[T, Sequence[str]]) -> set[T]:
    """The columns with cells such as "B-PER O O", and a column whose words they mostly match in number."""
    words = {column: [cell.split() for cell in cells] for column, cells in samples.items()}
    tag_columns = [
        column
        for column, cells in words.items()
        if any(len(tags) > 1 for tags in cells) and are_span_tags([tag for tags in cells for tag in tags])
    ]
    for column, cells in words.items() if tag_columns else ():
        pairs = list(zip(cells, words[tag_columns[0]], strict=False))
        if column not in tag_columns and fraction(lambda pair: len(pair[0]) == len(pair[1]), pairs) >= 0.5:
            return {column, *tag_columns}
    return set()


def parse_list(cell: str) -> list[Any] | None:
    """The items of a list as JSON, Python or numpy writes it, or None if the cell is not one."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        items: list[Any] = json.loads(cell, parse_float=parse_finite_float)
        return items
    except (ValueError, RecursionError):
        pass
    try:
        if _FLAT_LIST.fullmatch(cell):  # numpy puts no commas between the items.
            return list(map(_parse_item, _ITEM.findall(cell)))
        if any(_STRINGS_WITH_NO_COMMA.findall(cell)):  # Python would join these.
            return None
        items = json.loads(json.dumps(_evaluate(cell)))  # This turns tuples into lists, and refuses numpy's "...".
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return items if isinstance(items, list) else None


def _parse_item(text: str) -> Any:
    if text[0] in "'\"":
        return _evaluate(text) if "\\" in text else text[1:-1]
    if text in _WORDS_IN_ITEMS:
        return _WORDS_IN_ITEMS[text]
    return int(text) if text.lstrip("-").isdecimal() else parse_finite_float(text)


def _evaluate(literal: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it as it is.
        return ast.literal_eval(literal)

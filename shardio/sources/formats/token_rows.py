"""Tables with one token to a row: which columns hold the tokens, the tags and the sentences, and how rows are joined.

This serves CSV files and tables in memory alike.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from shardio.errors import listing
from shardio.format.tags import are_known_tags, are_span_tags, fraction
from shardio.sources.formats.csv_rows import TableRow
from shardio.sources.formats.roles import TAG_HEADING, TOKEN_HEADING, ColumnRoles, prefer_outer_layer
from shardio.sources.formats.sentences import find_columns, wanted_fields
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord

_ID_ENDING = "(?:_?(?:id|idx|index|no|nr|num|number))"
SENTENCE_HEADING = re.compile(f"(?:sent|sentence|seq|sequence)s?{_ID_ENDING}?|s_?id")
_DOCUMENT_HEADING = re.compile(f"(?:doc|document|file|filename|article|essay|paragraph|par|para){_ID_ENDING}?")
_ID_HEADING = re.compile(f".*{_ID_ENDING}")

Columns = Sequence[Sequence[str]]


def plain_heading(name: str) -> str:
    """A heading in lower case, with underscores between its words: "sentence" for "Sentence #"."""
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def match_names(wanted: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """The column of each wanted name that the header has, in any letter case."""
    columns = {name.lower(): column for column, name in enumerate(names)}
    columns |= {name: column for column, name in enumerate(names)}
    return {name: columns.get(name, columns.get(name.lower(), -1)) for name in wanted if name.lower() in columns}


@dataclass(frozen=True)
class TokenColumns:
    """The columns of a table with one token to a row.

    Attributes:
        keys: The columns in which a new value begins a new example. With none, an empty row does.
        is_marked_once: Whether only the first row of an example has a value in the first of those.
        error: Says why the rows cannot be joined until the user chooses.
    """

    token: int
    tag: int | None
    keys: tuple[int, ...]
    is_marked_once: bool = False
    notice: str = ""
    error: str = ""

    @classmethod
    def find(cls, names: Sequence[str], rows: Sequence[Sequence[str]], group_by: str | None) -> "TokenColumns | None":
        """Judge a table by its first rows, of which an empty one has no cells. None if it has an example to a row."""
        filled = [row for row in rows if row]
        columns = [[row[column].strip() for row in filled] for column in range(len(names))]
        headings = [plain_heading(name) for name in names]
        if group_by is not None:
            key = match_names([group_by], names).get(group_by)
            if key is None:
                return cls(0, None, (), error=f"there is no column {group_by!r} to group by, only {listing(names, 40)}")
            roles = _find_roles(names, columns, key, is_required=True)
            if roles is None:
                return cls(0, None, (), error=f"there is no column of single words to group by {group_by!r}")
            return cls._with_keys(roles, [key], columns)

        key = next((column for column, heading in enumerate(headings) if SENTENCE_HEADING.fullmatch(heading)), None)
        if key is not None and len(names) > 1 and _has_runs(columns[key], may_recur=True):
            roles = _find_roles(names, columns, key, is_required=False)
            # A whole sentence beside each of a few words of it is one example to a row.
            if roles and (fraction(lambda cell: cell.count(" ") > 2, columns[key]) < 0.5 or _has_tags(roles, columns)):
                documents = [column for column, heading in enumerate(headings) if _DOCUMENT_HEADING.fullmatch(heading)]
                return cls._with_keys(roles, [key, *documents], columns)
        roles = _find_roles(names, columns, None, is_required=False)
        return cls._without_sentence_heading(roles, names, rows, columns) if roles else None

    @classmethod
    def _with_keys(cls, roles: ColumnRoles, keys: list[int], columns: Columns, notice: str = "") -> "TokenColumns":
        is_marked_once = fraction(bool, columns[keys[0]]) <= 0.5
        return cls(roles.token, roles.tag, tuple(keys), is_marked_once, ". ".join(filter(None, [roles.notice, notice])))

    @classmethod
    def _without_sentence_heading(
        cls, roles: ColumnRoles, names: Sequence[str], rows: Sequence[Sequence[str]], columns: Columns
    ) -> "TokenColumns | None":
        if roles.tag is None:
            return None
        has_tags = _has_tags(roles, columns)
        blocks = sum(is_filled for is_filled, _ in groupby(rows, bool))
        keys = [column for column in run_columns(columns) if column not in (roles.token, roles.tag)]
        ids = [column for column in keys if _ID_HEADING.fullmatch(plain_heading(names[column]))]
        if blocks >= (2 if has_tags and not keys else 3) and 1.5 * blocks <= len(columns[0]) <= 200 * blocks:
            return cls(roles.token, roles.tag, (), notice=roles.notice)
        keys = ids or (keys if has_tags else [])
        if len(keys) == 1:
            notice = f"a new {names[keys[0]]!r} begins a new example; --group-by takes another column"
            return cls._with_keys(roles, keys, columns, notice)
        if keys:
            choices = " or ".join(f"--group-by {names[column]!r}" for column in keys)
            return cls(roles.token, roles.tag, (), error=f"say which column tells the sentences apart: give {choices}")
        if not are_span_tags(columns[roles.tag]):
            return None
        notice = "nothing marks where sentences end, so many are read as one example; --group-by names such a column"
        return cls(roles.token, roles.tag, (), notice=notice)

    def field_columns(self, names: Sequence[str], options: SourceOptions, source: str) -> dict[str, int]:
        """The column of each wanted field: `token`, `tag` if there are tags, and on request any by its name."""
        wanted = [name for name in wanted_fields(options) if name != "tag" or self.tag is not None]
        known = {name: column for column, name in enumerate(names) if name} | match_names(wanted, names)
        known |= {"token": self.token} if self.tag is None else {"token": self.token, "tag": self.tag}
        return find_columns(wanted, known, source)

    def group(self, rows: Iterable[TableRow]) -> Iterator[list[TableRow]]:
        """Join the rows of each example. A row that could not be split may belong to either, so it joins two."""
        group: list[TableRow] = []
        current: dict[int, Any] = {}
        for row in rows:
            if not (row.cells or row.fault):
                begins_example = not self.keys
            else:
                begins_example = False
                for column in self.keys:
                    value = row.cells[column] if column < len(row.cells) else ""
                    value = value.strip() if isinstance(value, str) else value
                    if value not in ("", None):
                        is_mark = self.is_marked_once and column == self.keys[0]
                        begins_example |= is_mark or current.get(column, value) != value
                        current[column] = value
            if begins_example and group and (group[-1].cells or not self.keys):
                yield group
                group = []
            if row.cells or row.fault:
                group.append(row)
        if group:
            yield group

    def join(self, group: list[TableRow], columns: dict[str, int]) -> dict[str, Any] | BadRecord:
        """The cells of an example's rows, by field. A column that tells examples apart gives only its first."""
        roles = {self.token: "token", self.tag: "tag"}
        checked = [(roles[column], column) for column in columns.values() if column in roles]
        for row in group:
            if row.fault:
                return BadRecord(row.fault, row.line - group[0].line)
            for what, column in checked:
                cell = row.cells[column]
                if cell in ("", None):
                    return BadRecord(f"the {what} is empty", row.line - group[0].line)
                if isinstance(cell, str) and "\n" in cell.strip():
                    return BadRecord(f"the {what} runs over several lines: a quote is lost", row.line - group[0].line)
        return {
            field: group[0].cells[column] if column in self.keys else [row.cells[column] for row in group]
            for field, column in columns.items()
        }


def run_columns(columns: Columns) -> list[int]:
    """The columns that could tell sentences apart, because each of their values fills one run of rows."""
    return [column for column, cells in enumerate(columns) if len(set(cells)) > 1 and _has_runs(cells, may_recur=False)]


def _has_runs(cells: Sequence[str], may_recur: bool) -> bool:
    """Whether values stand in runs, where an empty cell continues a run. They recur if each document counts anew."""
    runs = [value for value, _ in groupby(filter(None, cells))]
    is_long = 1.5 * len(runs) <= len(cells) or (may_recur and len(runs) < max(len(cells), 2))
    return bool(runs and cells[0]) and is_long and (may_recur or len(set(runs)) == len(runs))


def _has_tags(roles: ColumnRoles, columns: Columns) -> bool:
    return roles.tag is not None and are_known_tags(columns[roles.tag])


def _find_roles(names: Sequence[str], columns: Columns, key: int | None, is_required: bool) -> ColumnRoles | None:
    """The columns of the tokens and tags, by their headings or else by their cells. None if nothing shows tokens."""
    words = [
        column
        for column, cells in enumerate(columns)
        if column != key and fraction(lambda cell: cell and _is_one_word(cell), cells) >= 0.7
    ]
    tokens = [column for column in words if TOKEN_HEADING.fullmatch(plain_heading(names[column]))]
    named_tags = [column for column in words if TAG_HEADING.fullmatch(plain_heading(names[column]))]
    spans = [column for column in words if column not in tokens and are_span_tags(columns[column])]
    others = [column for column in words if column not in tokens and fraction(str.isdecimal, columns[column]) < 0.9]
    is_evident = is_required or bool(spans) or (key is not None and bool(tokens))
    tags = [column for column in spans if column in named_tags] or spans or named_tags
    if not tags and is_evident:
        tags = [column for column in others if are_known_tags(columns[column])] or others[0 if tokens else 1 :]
    tag = tags[-1] if tags else None
    if not tokens and is_evident:  # The tokens are the most varied of the other columns.
        rest = [column for column in others if column not in spans and column != tag]
        tokens = sorted(rest, key=lambda column: -len(set(columns[column])))
    if not tokens:
        return None

    roles = ColumnRoles(tokens[0], tag)
    outer = prefer_outer_layer(roles, columns).tag
    if outer is not None and (outer != tag or not (outer in named_tags or spans == [outer])):
        return ColumnRoles(
            roles.token, outer, f"tags are from {names[outer]!r}; --rename NAME=tag takes another column"
        )
    return roles


def _is_one_word(cell: str) -> bool:
    return " " not in cell and len(cell) <= 60 and not (len(cell) > 2 and cell[0] == "[" and cell[-1] == "]")

"""Tables with one token to a row: which columns hold the tokens, the tags and the sentences, and how rows are joined.

This serves CSV files and tables in memory alike.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from shardio.errors import listing
from shardio.format.tags import are_known_tags, are_span_tags, fraction
from shardio.sources.formats.csv_rows import TableRow
from shardio.sources.formats.roles import TAG_HEADING, TOKEN_HEADING, ColumnRoles, prefer_outer_layer
from shardio.sources.formats.sentences import find_tagged_columns, wanted_fields
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord

_ID_ENDING = "(?:_?(?:id|idx|index|no|nr|num|number))"
SENTENCE_HEADING = re.compile(f"(?:sent|sentence|seq|sequence)s?{_ID_ENDING}?|s_?id")
_DOCUMENT_HEADING = re.compile(f"(?:doc|document|file|filename|article|essay|paragraph|par|para){_ID_ENDING}?")
ID_HEADING = re.compile(r"(?:.*_)?(?:id|idx|index|no|nr|num|number)|\w*[tcs]id")
# These bound the mean number of rows in a sentence.
_LEAST_MEAN_LENGTH = 1.5
_MOST_MEAN_LENGTH = 200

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
        first_number: A column that numbers the tokens and its first value, if that is what begins a new example.
    """

    token: int
    tag: int | None
    keys: tuple[int, ...]
    is_marked_once: bool = False
    notice: str = ""
    error: str = ""
    first_number: tuple[int, str] | None = None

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
        roles = _find_roles(names, columns, key, is_required=False)
        if key is not None and roles and _tells_sentences_apart(key, columns, _has_tags(roles, columns)):
            documents = [
                column
                for column, heading in enumerate(headings)
                if _DOCUMENT_HEADING.fullmatch(heading) and _has_long_runs(columns[column])
            ]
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
        keys = [column for column in _run_columns(columns) if column not in (roles.token, roles.tag)]
        # One empty row may be a stray, unless the tags are plain and nothing else could divide the sentences.
        if _has_blocks_like_sentences(rows, least=2 if has_tags and not keys else 3):
            doubt = (
                "" if has_tags else "empty rows are taken to divide sentences; if each row is an example, delete them"
            )
            return cls(roles.token, roles.tag, (), notice=roles.notice or doubt)
        ids = [column for column in keys if ID_HEADING.fullmatch(plain_heading(names[column]))]
        keys = ids or (keys if has_tags else [])
        if len(keys) == 1:
            notice = f"a new {names[keys[0]]!r} begins a new example; --group-by takes another column"
            return cls._with_keys(roles, keys, columns, notice)
        if keys:
            choices = " or ".join(f"--group-by {names[column]!r}" for column in keys)
            return cls(roles.token, roles.tag, (), error=f"say which column tells the sentences apart: give {choices}")
        counters = [column for column, cells in enumerate(columns) if column != roles.tag and _counts_tokens(cells)]
        if has_tags and counters:
            notice = f"a new example begins where {names[counters[0]]!r} begins to count anew"
            return cls(roles.token, roles.tag, (), notice=notice, first_number=(counters[0], columns[counters[0]][0]))
        has_full_stops = "." in columns[roles.token]  # A list of words with their parts of speech has none.
        if not (are_span_tags(columns[roles.tag]) or (has_tags and has_full_stops)):
            return None
        notice = "nothing marks where sentences end, so many are read as one example; --group-by names such a column"
        return cls(roles.token, roles.tag, (), notice=notice)

    def field_columns(self, names: Sequence[str], options: SourceOptions, source: str) -> dict[str, int]:
        """The column of each wanted field: `token`, `tag` if there are tags, and on request any by its name."""
        wanted = wanted_fields(options)
        named = {name: column for column, name in enumerate(names) if name} | match_names(wanted, names)
        return find_tagged_columns(wanted, self.token, self.tag, named, source)

    def group(self, rows: Iterable[TableRow]) -> Iterator[list[TableRow]]:
        """Join the rows of each example. A row that could not be split may belong to either, so it joins two."""
        group: list[TableRow] = []
        current: dict[int, Any] = {}
        for row in rows:
            if not (row.cells or row.fault):
                begins_example = not (self.keys or self.first_number)
            elif self.first_number:
                column, number = self.first_number
                begins_example = column < len(row.cells) and str(row.cells[column]).strip() == number
            else:
                begins_example = False
                for column in self.keys:
                    value = row.cells[column] if column < len(row.cells) else ""
                    value = value.strip() if isinstance(value, str) else value
                    if value not in ("", None):
                        is_mark = self.is_marked_once and column == self.keys[0]
                        begins_example |= is_mark or current.get(column, value) != value
                        current[column] = value
            if begins_example and group and (group[-1].cells or not (row.cells or row.fault)):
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


# Finding what divides the sentences


def _runs(cells: Sequence[str]) -> list[str]:
    """The value of each run of equal cells. An empty cell continues a run, but cannot begin the first."""
    return [value for value, _ in groupby(filter(None, cells))] if cells and cells[0] else []


def _has_long_runs(cells: Sequence[str]) -> bool:
    return 0 < len(_runs(cells)) <= len(cells) / _LEAST_MEAN_LENGTH


def _run_columns(columns: Columns) -> list[int]:
    """The columns that could tell sentences apart, because each of their values fills one run of rows."""
    return [
        column
        for column, cells in enumerate(columns)
        if _has_long_runs(cells) and 1 < len(_runs(cells)) == len(set(filter(None, cells)))
    ]


def _tells_sentences_apart(key: int, columns: Columns, has_tags: bool) -> bool:
    """Judge a column with a heading such as "sentence". Beside a whole sentence, each word may be an example."""
    if has_tags:
        return 0 < len(_runs(columns[key])) < max(len(columns[key]), 2)
    has_prose = any(fraction(lambda cell: cell.count(" ") > 2, cells) >= 0.5 for cells in columns)
    return _has_long_runs(columns[key]) and not has_prose


def _counts_tokens(cells: Sequence[str]) -> bool:
    """Whether the cells count up by one, and begin anew now and then."""
    if not all(map(str.isdecimal, cells)) or cells.count(cells[0]) < 2 or len(set(cells)) < 2:
        return False
    return all(cell == cells[0] or int(cell) == int(above) + 1 for above, cell in pairwise(cells))


def _has_blocks_like_sentences(rows: Sequence[Sequence[str]], least: int) -> bool:
    sizes = [len(list(block)) for is_filled, block in groupby(rows, bool) if is_filled]
    return len(sizes) >= least and _LEAST_MEAN_LENGTH <= sum(sizes) / len(sizes) <= _MOST_MEAN_LENGTH


# Finding the tokens and the tags


def _has_tags(roles: ColumnRoles, columns: Columns) -> bool:
    return roles.tag is not None and are_known_tags(columns[roles.tag])


def _find_roles(names: Sequence[str], columns: Columns, key: int | None, is_required: bool) -> ColumnRoles | None:
    """The columns of the tokens and tags, by their headings or else by their cells. None if nothing shows tokens."""
    headings = {
        column: plain_heading(names[column])
        for column, cells in enumerate(columns)
        if column != key and fraction(_is_one_word, cells) >= 0.7
    }
    token_headed = [column for column, heading in headings.items() if TOKEN_HEADING.fullmatch(heading)]
    tag_headed = [column for column, heading in headings.items() if TAG_HEADING.fullmatch(heading)]
    others = [column for column in headings if column not in token_headed]
    spans = [column for column in others if are_span_tags(columns[column])]
    strings = [column for column in others if fraction(str.isdecimal, columns[column]) < 0.9]

    # In scripts with no spaces, a whole text looks like one word, so the heading "text" is not enough.
    plain_tokens = [column for column in token_headed if not headings[column].startswith("text")]
    if plain_tokens:
        token = plain_tokens[0]
    elif not (is_required or spans or (token_headed and any(are_known_tags(columns[column]) for column in tag_headed))):
        return None
    else:  # The tokens are the most varied column.
        unclaimed = token_headed or [column for column in strings if column not in spans + tag_headed]
        if not unclaimed:
            return None
        token = max(unclaimed, key=lambda column: len(set(columns[column])))

    rest = [column for column in strings if column != token] if is_required or key is not None else []
    choices = [
        [column for column in tag_headed if headings[column] == "tag"],
        [column for column in tag_headed if column in spans],
        spans,
        tag_headed,
        [column for column in rest if are_known_tags(columns[column])],
        rest,
    ]
    best = next(filter(None, choices), None)
    if best is None:
        return ColumnRoles(token, None)
    tag = best[-1] if len(best) == 1 else prefer_outer_layer(ColumnRoles(token, best[-1]), columns).tag
    if tag is not None and (spans == [tag] or (not spans and tag_headed == [tag])):
        return ColumnRoles(token, tag)
    return ColumnRoles(token, tag, f"tags are from {names[tag or 0]!r}; --rename NAME=tag takes another column")


def _is_one_word(cell: str) -> bool:
    is_list = len(cell) > 2 and cell[0] == "[" and cell[-1] == "]"
    return 0 < len(cell) <= 60 and " " not in cell and not is_list

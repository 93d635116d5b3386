"""Learns the layout of a CSV or TSV file from its first lines: the delimiter, the header, and what stands above it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from operator import methodcaller

from shardio.format.tags import are_span_tags, fraction, is_entity_tag, is_pos_tag
from shardio.sources.content import Content, cache_last_file, suffix
from shardio.sources.formats.csv_cells import is_number, parse_list
from shardio.sources.formats.csv_rows import CsvDialect, TableRow
from shardio.sources.formats.roles import TOKEN_HEADING
from shardio.sources.formats.token_rows import SENTENCE_HEADING, plain_heading

CSV_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = "\t;,|"  # Of two that fit equally well, the earlier is less likely to be part of the text.
_SAMPLE_LINES = 1000
_MOST_ROWS_ABOVE_HEADER = 10
_KNOWN_HEADING = re.compile(
    r"(?:[^\W_]+_)?(?:id|idx|index|text|sentence|token|word|tag|label|name|class|category|score|title)s?[0-9]?"
    r"|form|lemma|ner|[ux]?pos|source|target|src|tgt|intent|sentiment|question|answer|premise|hypothesis"
    r"|utterance|content|review|tweet|prompt|response|input|output|lang|language"
)
_NAME = re.compile(r"[^\s.!?,]+(?:\.\w+)*(?: [^\s.!?,]+){0,3}")
_COMMA_OF_PROSE = re.compile(r",(?:$|[\u2019\u201d])|[ $]\d{1,3}(?:,\d{3})+\b")  # As in "Dear Ed," and "about 1,200".
_COMMA_IN_THAI_OR_CJK = re.compile("[\u0e00-\u0eff\u3000-\u9fff][,;][\u0e00-\u0eff\u3000-\u9fff]")


class HeaderEvidence(IntEnum):
    """How plainly the first row of a table is a header."""

    IS_DATA = auto()
    NONE = auto()
    ABOVE_CLASSES = auto()  # A name stands above a few values that repeat, and is none of them.
    ABOVE_VALUES = auto()  # A name stands above numbers or lists.
    KNOWN = auto()  # It has well-known names, or names above tags.


@dataclass(frozen=True)
class CsvLayout:
    """A table's dialect and header, with the first rows below that."""

    dialect: CsvDialect
    header: TableRow
    rows: Sequence[TableRow]
    title_rows: Sequence[TableRow]  # Those above the header.

    @classmethod
    def of(cls, lines: Sequence[str], delimiter: str) -> "CsvLayout":
        """The layout of a file's first lines, if they have this delimiter."""
        dialect = CsvDialect.learn(lines, delimiter)
        rows = list(dialect.rows(lines))
        filled = [row for row in rows if row.cells]
        if not filled:
            return cls(dialect, TableRow(0, ()), (), ())
        position = _find_header(filled)
        header = filled[position]
        above = [row for row in rows if row.line < header.line and (row.cells or row.fault)]
        return cls(dialect, header, [row for row in rows if row.line > header.line], above)

    @cached_property
    def names(self) -> list[str]:
        """The header's cells, without the empty ones that a delimiter at the end of each line makes."""
        names = [cell.strip() for cell in self.header.cells]
        while len(names) > 1 and not names[-1] and not any(self._cells_at(len(names) - 1)):
            names.pop()
        return names

    @cached_property
    def checked_rows(self) -> list[TableRow]:
        """The rows, with a fault for each that does not fit the header."""
        return list(check_rows(self.rows, self.names))

    @cached_property
    def regular_rows(self) -> list[Sequence[str]]:
        """The cells of the rows that fit the header."""
        return [row.cells for row in self.checked_rows if row.cells and not row.fault]

    @cached_property
    def evenness(self) -> float:
        """The fraction of the rows, the header included, that have the header's width."""
        return (1 + len(self.regular_rows)) / (1 + sum(bool(row.cells or row.fault) for row in self.checked_rows))

    @cached_property
    def evidence(self) -> HeaderEvidence:
        names = [name for name in self.names if name]
        columns = dict(zip(self.names, zip(*self.regular_rows, strict=True), strict=False))
        unknown = [name for name in names if not _is_known(name)]
        if not names or any(name == "O" or is_entity_tag(name) or name.startswith("<") for name in names):
            return HeaderEvidence.IS_DATA
        if any(is_pos_tag(name) or name in columns.get(name, ()) for name in unknown):  # As in "names name NOUN".
            return HeaderEvidence.IS_DATA
        if 2 * len(unknown) < len(names):
            return HeaderEvidence.KNOWN
        if any(_is_like_data(name, columns.get(name, ())) for name in names):
            return HeaderEvidence.IS_DATA
        has_known_name, are_all_short = len(unknown) < len(names), all(map(_NAME.fullmatch, unknown))
        if has_known_name and are_all_short:
            return HeaderEvidence.KNOWN
        if not has_known_name and not are_all_short:
            return HeaderEvidence.IS_DATA
        if any(len(cells) > 2 and are_span_tags(cells) for cells in columns.values()):
            return HeaderEvidence.KNOWN
        named = [[cell for cell in cells if cell] for name, cells in columns.items() if name]
        if any(fraction(lambda cell: is_number(cell) or cell.startswith("["), cells) > 0.9 for cells in named):
            return HeaderEvidence.ABOVE_VALUES
        has_classes = any(len(cells) >= 4 and 2 * len(set(cells)) <= len(cells) for cells in named)
        if has_classes:
            return HeaderEvidence.ABOVE_CLASSES
        has_phrase = any(name.count(" ") > 1 for name in names)
        return HeaderEvidence.IS_DATA if has_phrase and not has_known_name else HeaderEvidence.NONE

    @property
    def has_only_known_names(self) -> bool:
        return _has_only_known_names(self.names)

    @property
    def has_known_header(self) -> bool:
        """Whether the names themselves show the header, and not only the tags below them."""
        return self.evidence is HeaderEvidence.KNOWN and any(map(_is_known, self.names))

    def is_table(self, content: Content) -> bool:
        """Whether the file is a table, with a header or without one, and not prose that has commas."""
        is_markdown = (
            bool(self.regular_rows) and "---" in "".join(self.regular_rows[0]) and self.dialect.delimiter == "|"
        )
        if not self.names or is_markdown:
            return False
        may_be_prose = self.dialect.skips_spaces and self.evenness < 0.9
        if self.has_only_known_names and any(row.cells or row.fault for row in self.rows) and not may_be_prose:
            return True
        if suffix(content.name) in CSV_SUFFIXES or content.separator:
            return len(self.names) > 1 or suffix(content.name) == ".csv" or self.evidence is HeaderEvidence.KNOWN
        lines = [line.strip() for line in content.sample_lines[self.header.line :] if line.strip()][:200]
        delimiter = self.dialect.delimiter
        if delimiter == "\t":
            return 2 * sum("\t" in line for line in lines) > len(lines)
        if len(self.names) < 2 or len(lines) < 2 or self.evenness < 0.9:
            return False
        if delimiter == "|" or self.title_rows:  # Such lines may well be text, so only a header makes them a table.
            return self.evidence is HeaderEvidence.KNOWN
        return not (self.dialect.skips_spaces or _has_commas_of_prose(lines, delimiter))

    def _cells_at(self, column: int) -> Iterator[str]:
        return (row.cells[column].strip() for row in self.rows if column < len(row.cells))


@cache_last_file
def learn_layout(content: Content) -> CsvLayout:
    """The layout with the delimiter that gives the most even rows."""

    def rank(layout: CsvLayout) -> tuple[bool, bool, bool, float]:
        is_known = layout.has_only_known_names or (layout.evidence is HeaderEvidence.KNOWN and layout.evenness >= 0.5)
        return layout.is_table(content), is_known, len(layout.names) > 1, layout.evenness

    lines = content.sample_lines[:_SAMPLE_LINES]
    delimiters = content.separator or _common_delimiters(lines) or ","
    return max((CsvLayout.of(lines, delimiter) for delimiter in delimiters), key=rank)


def may_be_table(content: Content) -> bool:
    """A quick test that spares most other files the work of `learn_layout`."""
    if content.separator or suffix(content.name) in CSV_SUFFIXES:
        return True
    if content.named_as:  # Only a header of well-known names outweighs the suffix of another format.
        cells = re.split(f"[{_DELIMITERS}]", "\t".join(content.sample_lines[:3]))
        return any(map(_is_known, cells))
    return bool(_common_delimiters(content.sample_lines))


def _common_delimiters(lines: Sequence[str]) -> list[str]:
    """Those that are in the header or in many lines. Cells of several lines may make the latter few."""
    filled = [line for line in lines[:200] if line.strip()]
    return [
        mark
        for mark in _DELIMITERS
        if mark in "".join(filled[:3]) or fraction(methodcaller("count", mark), filled) >= 0.2
    ]


def check_rows(rows: Iterable[TableRow], names: Sequence[str]) -> Iterator[TableRow]:
    """The rows, each with as many cells as there are names or else with a fault. A repeated header is an empty row."""
    width, first_name = len(names), names[0] if names else ""
    for row in rows:
        cells = row.cells
        if len(cells) > width and not "".join(cells[width:]).strip():
            cells = cells[:width]
            row = row._replace(cells=cells)
        if cells and len(cells) != width:
            yield row._replace(fault=f"expected {width} cells, as in the header, found {len(cells)}")
        elif cells and width > 1 and cells[0].strip() == first_name and [cell.strip() for cell in cells] == list(names):
            yield TableRow(row.line, ())
        else:
            yield row


def _find_header(rows: Sequence[TableRow]) -> int:
    """The position of the header among rows that are not empty. Titles and comments above it fill fewer columns."""
    uses = Counter(column for row in rows[1:] for column, cell in enumerate(row.cells) if cell.strip())
    usual_columns = [column for column, count in uses.items() if 2 * count >= len(rows) - 1]
    starts = [[cell.strip() for cell in row.cells] for row in rows[: _MOST_ROWS_ABOVE_HEADER + 1]]
    for position, cells in enumerate(starts):
        if any(map(_is_known, cells)) and (sum(map(bool, cells)) > 1 or len(cells) == 1 == len(usual_columns)):
            return position
        # pandas leaves the name of its index empty.
        is_full = all(column < len(cells) and (cells[column] or column == 0) for column in usual_columns)
        if is_full and not any(map(_has_only_known_names, starts[position + 1 : position + 4])):
            return position
    return 0


def _has_only_known_names(cells: Sequence[str]) -> bool:
    names = [cell.lower() for cell in cells if cell]
    return len(set(names)) == len(names) > 1 and all(map(_is_known, names))


def _is_known(name: str) -> bool:
    if len(name) > 30 or name.endswith((".", "!", "?")):
        return False
    return bool(_KNOWN_HEADING.fullmatch(plain_heading(name)) or SENTENCE_HEADING.fullmatch(plain_heading(name)))


def _is_like_data(name: str, cells: Sequence[str]) -> bool:
    recurs = name in cells and not TOKEN_HEADING.fullmatch(name)  # "Word" may well be among the words.
    return bool(recurs or is_number(name) or parse_list(name) is not None)


def _has_commas_of_prose(lines: list[str], delimiter: str) -> bool:
    """Prose has a space after its commas, and some at the ends of lines and in numbers."""
    if delimiter + " " in re.sub('"[^"]*"', "", lines[0]) or delimiter not in _COMMA_OF_PROSE.sub("", lines[0]):
        return True
    if 2 * sum(bool(_COMMA_IN_THAI_OR_CJK.search(line)) for line in lines) <= len(lines):
        return False
    # These scripts put no space after a comma. A table in them has many columns, or an outer one that repeats.
    distinct = [line.split(delimiter) for line in set(lines)]
    repeats = any(2 * len({row[column] for row in distinct}) <= len(distinct) for column in (0, -1))
    return lines[0].count(delimiter) < 3 and not (repeats and len(distinct) > 3)

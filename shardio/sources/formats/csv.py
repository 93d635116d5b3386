"""CSV and TSV with a header, with one example or one token to a row.

A table is read twice. The first pass finds the types of its columns and the lines where it may be cut, which only
reading from its start can tell, since a quoted cell may hold line ends. The second pass makes the parts.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, pairwise
from typing import IO, Any

from shardio.errors import InputError, listing
from shardio.format.schema import WORD_NAMES, is_aligned_name, is_label_name
from shardio.sources.content import Content, decode_lines, read_chunks, suffix
from shardio.sources.cuts import cut_stream, stream_lines
from shardio.sources.formats.base import Fit, InputFormat, NearMiss, ReadContext, data_parts
from shardio.sources.formats.csv_cells import CellType, ColumnSurvey, find_spaced_tags
from shardio.sources.formats.csv_layout import (
    CSV_SUFFIXES,
    CsvLayout,
    HeaderEvidence,
    check_rows,
    learn_layout,
    may_be_table,
)
from shardio.sources.formats.csv_rows import CsvDialect, TableRow
from shardio.sources.formats.roles import TOKEN_HEADING
from shardio.sources.formats.token_rows import ID_HEADING, TokenColumns, match_names, plain_heading
from shardio.sources.options import SourceOptions
from shardio.sources.parts import (
    LINE_END,
    MAX_RECORD_BYTES,
    PART_BYTES,
    TOO_LARGE,
    BadRecord,
    DataPart,
    Layout,
    Occurrence,
    Parser,
    Place,
    Records,
    group_into_runs,
)

_SURVEY_ROWS = 256
_ADD_HEADER = "put a row above it that names the columns"


def _fits(content: Content) -> Fit | NearMiss:
    layout = learn_layout(content) if may_be_table(content) else None
    if layout is None or not layout.is_table(content):
        return Fit.NO
    kind = f"a {_format_name(layout.dialect)} table"
    if layout.evenness < 0.5 and not layout.has_only_known_names:
        return NearMiss(
            f"looks like {kind}, but most of its rows are not as wide as the first: mend those, or add a header"
        )
    if layout.evidence is HeaderEvidence.IS_DATA:
        return NearMiss(f"looks like {kind} with no header: {_ADD_HEADER}")
    if layout.dialect.delimiter == "\t" and _has_sentences_of_conll(layout):
        return Fit.NO
    if layout.evidence is HeaderEvidence.KNOWN:
        return Fit.CERTAIN
    if layout.evidence > HeaderEvidence.NONE or _is_named_table_of_words(content, layout):
        return Fit.YES
    return NearMiss(f"looks like {kind}: give --format csv if its first row names the columns, or else {_ADD_HEADER}")


def _is_named_table_of_words(content: Content, layout: CsvLayout) -> bool:
    return suffix(content.name) in CSV_SUFFIXES and not any(" " in name for name in layout.names)


def _has_sentences_of_conll(layout: CsvLayout) -> bool:
    """Whether blank lines divide rows of single words, and no sentence column divides them otherwise."""
    rows = [row for row in layout.checked_rows if not row.fault]
    blocks = [list(block) for is_filled, block in groupby(rows, lambda row: bool(row.cells)) if is_filled]
    if len(blocks) < 2:
        return False
    token_columns = _token_columns(layout, None)
    if token_columns is None:
        return (
            layout.evidence < HeaderEvidence.KNOWN
            and len(blocks) > 2
            and not any(" " in cell for row in layout.regular_rows for cell in row)
        )
    return list(token_columns.group(rows)) == blocks


def _token_columns(layout: CsvLayout, group_by: str | None) -> TokenColumns | None:
    rows = [row.cells for row in layout.checked_rows if not row.fault]
    return TokenColumns.find(layout.names, rows, group_by)


def _format_name(dialect: CsvDialect) -> str:
    return "TSV" if dialect.delimiter == "\t" else "CSV"


def _split(content: Content, context: ReadContext) -> Iterator[DataPart]:
    layout = learn_layout(content)
    if not layout.names:
        return
    parser = _untyped_parser(content, layout, context.options)
    first_line = layout.rows[0].line if layout.rows else len(content.sample_lines)
    with ExitStack() as stack:
        file: IO[bytes] = content.stream
        pieces = cut_stream(content.chunks(), LINE_END, content.name)
        if not content.is_plain or content.file.high_latency:
            file = stack.enter_context(tempfile.SpooledTemporaryFile(PART_BYTES))
            pieces = _copied_to(file, pieces)
        parser, cuts = _first_pass(parser, pieces, first_line, content.name, context.options.is_dry_run)
        file.seek(0)
        lines = stream_lines(read_chunks(file), content.name)
        yield from data_parts(content, _cut_at_lines(lines, first_line, cuts), parser)


def _copied_to(file: IO[bytes], pieces: Iterator[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        file.write(piece)
        yield piece


def _cut_at_lines(lines: Iterator[bytes], first_line: int, cuts: list[int]) -> Iterator[bytes]:
    """The pieces between the cuts. The header and the title become blank lines, so that lines keep their numbers."""
    blank_start = b"\n" * len(list(islice(lines, first_line)))
    for start, stop in pairwise([first_line, *cuts]):
        yield (blank_start if start == first_line else b"") + b"".join(islice(lines, stop - start))


def _untyped_parser(content: Content, layout: CsvLayout, options: SourceOptions) -> "CsvParser":
    """A parser that has all but the types of the columns."""
    names = layout.names
    _, faults = decode_lines(content.sample)
    if layout.header.line in faults:
        raise InputError(f"{content.name}, line {layout.header.line + 1}: {faults[layout.header.line].reason}")
    if len(set(filter(None, names))) < sum(map(bool, names)):
        raise InputError(f"{content.name} has two columns of one name, among {listing(names, 40)}")
    notices = []
    if layout.evidence is not HeaderEvidence.ABOVE_VALUES and not layout.has_known_header:
        notices.append(f"the first row, {listing(names, 4)}, is taken for the header; if it is data, {_ADD_HEADER}")
    if any(row.fault or sum(map(bool, row.cells)) > 1 for row in layout.title_rows):
        notices.append(
            f"the header is taken to be on line {layout.header.line + 1}, and the rows above it are left out"
        )
    token_columns = None if options.spans else _token_columns(layout, options.group_by)
    if token_columns is None:
        columns = _example_columns(layout, options)
    elif token_columns.error:
        raise InputError(f"{content.name}: {token_columns.error}")
    else:
        columns = token_columns.field_columns(names, options, content.name)
        notices += filter(None, [token_columns.notice])
    fields = tuple(_CsvField(name, column) for name, column in columns.items())
    return CsvParser(layout.dialect, tuple(names), fields, token_columns, len(layout.title_rows), tuple(notices))


def _example_columns(layout: CsvLayout, options: SourceOptions) -> dict[str, int]:
    """The column of each field of a table with one example to a row, which keeps the names of its header."""
    spelt = match_names([*options.required_fields, *filter(None, [options.spans])], layout.names)
    fields = {column: name for name, column in spelt.items()}
    for column, name in enumerate(layout.names):
        is_index = column == 0 and not name and all(row[0].isdecimal() for row in layout.regular_rows)  # Of pandas.
        if column in fields or is_index:
            continue
        # These names mean something to shardio, so "Tags" must be read as "tags" is.
        lower = name.lower()
        is_special = lower in ("text", *WORD_NAMES) or is_aligned_name(lower) or is_label_name(lower)
        is_free = lower not in layout.names and lower not in fields.values()
        fields[column] = lower if is_special and is_free else name or f"col{column + 1}"
    return {fields[column]: column for column in sorted(fields)}


class _PartCutter:
    """Chooses the lines at which parts end: before the first example that begins in each later piece of the file."""

    def __init__(self, source: str, first_line: int) -> None:
        self.cuts: list[int] = []
        self.line_count = 0
        self._source = source
        self._first_line = self._latest_start = first_line
        self._piece_ends: list[int] = []  # Of the pieces that were read since the last cut.

    def lines(self, pieces: Iterable[bytes]) -> Iterator[str]:
        """The lines of the pieces, with blank ones in the place of the header and what is above it."""
        for piece in filter(None, pieces):
            lines, _ = decode_lines(piece)
            blank = min(max(self._first_line - self.line_count, 0), len(lines))
            self.line_count += len(lines)
            self._piece_ends.append(self.line_count)
            if len(self._piece_ends) > MAX_RECORD_BYTES // PART_BYTES + 2:
                raise InputError(f"{self._source}, line {self._latest_start + 1}: {TOO_LARGE}")
            yield from chain([""] * blank, islice(lines, blank, None))

    def note_example(self, line: int) -> None:
        """An example begins on this line."""
        self._latest_start = line
        if line >= self._piece_ends[0]:
            self.cuts.append(line)
            self._piece_ends = [end for end in self._piece_ends if end > line]


def _first_pass(
    parser: "CsvParser", pieces: Iterator[bytes], first_line: int, source: str, is_dry_run: bool
) -> tuple["CsvParser", list[int]]:
    """The parser with the types of its fields, and the line at which each part ends."""
    cutter = _PartCutter(source, first_line)

    def good_rows() -> Iterator[Sequence[str]]:
        for group in parser.examples(cutter.lines(pieces)):
            cutter.note_example(group[0].line)
            if is_dry_run and len(cutter.cuts) > 1:  # A dry run reads one part, and looks whether another follows.
                return
            yield from (row.cells for row in group if not row.fault)
        cutter.cuts.append(max(first_line, cutter.line_count))

    surveys = {field: ColumnSurvey(parser.dialect.delimiter == ";") for field in parser.fields}
    rows = good_rows()
    while some_rows := list(islice(rows, _SURVEY_ROWS)):
        for field, survey in surveys.items():
            survey.add([cells[field.column] for cells in some_rows])
    return parser.with_types(surveys), cutter.cuts


@dataclass(frozen=True)
class _CsvField:
    """A field of the records, and the column that it comes from."""

    name: str
    column: int
    type: CellType = CellType.TEXT


@dataclass(frozen=True)
class CsvParser(Parser):
    """Parses rows below the header. Each is an example, unless there are `token_columns`."""

    dialect: CsvDialect
    names: tuple[str, ...]
    fields: tuple[_CsvField, ...]
    token_columns: TokenColumns | None
    title_rows: int
    notices: tuple[str, ...]

    def with_types(self, surveys: dict[_CsvField, ColumnSurvey]) -> "CsvParser":
        fields, notices = [], list(self.notices)
        spaced = set() if self.token_columns else find_spaced_tags({field: surveys[field].sample for field in surveys})
        for field, survey in surveys.items():
            if not (self.names[field.column] or survey.sample):
                continue  # The column has no name and no values.
            cell_type, why_text = survey.choose_type()
            is_token = self.token_columns is not None and field.column == self.token_columns.token
            heading = plain_heading(self.names[field.column])
            is_text = bool(TOKEN_HEADING.fullmatch(heading))
            if is_token or (is_text and cell_type is not CellType.LIST):  # Words stay words, even if all are numbers.
                cell_type, why_text = CellType.TEXT, ""
            if survey.has_point and cell_type is CellType.NUMBER and ID_HEADING.fullmatch(heading):
                cell_type = CellType.WORD  # The ids 1.1 and 1.10 are not the same.
            if field in spaced:
                cell_type = CellType.SPACED
            if why_text:
                notices.append(f"column {self.names[field.column]!r} stays text, because {why_text}")
            fields.append(replace(field, type=cell_type))
        return replace(self, fields=tuple(fields), notices=tuple(notices))

    def layout(self) -> Layout:
        format = _format_name(self.dialect)
        if self.dialect.delimiter not in ",\t":
            format += f" with {self.dialect.delimiter!r} between cells"
        keys = self.token_columns.keys if self.token_columns else ()
        if self.token_columns is None:
            format += ", with one example to a row"
        else:
            divider = " and ".join(repr(self.names[column]) for column in keys)
            divider = divider or ("the numbers of the tokens" if self.token_columns.first_number else "empty rows")
            format += f", with one token to a row, grouped by {divider}"
        labels = [f"column {name!r}" if name else f"column {column + 1}" for column, name in enumerate(self.names)]
        fields = []
        for field in self.fields:
            is_text = field.type in (CellType.TEXT, CellType.WORD)
            fields.append((field.name, labels[field.column] + ("" if is_text else f", as {field.type.value}")))
        used = {*keys, *(field.column for field in self.fields)}
        left_out = [label for column, label in enumerate(labels) if column not in used]
        if self.title_rows:
            left_out.append("the row above the header" if self.title_rows == 1 else "the rows above the header")
        return Layout(format, tuple(fields), tuple(left_out), ". ".join(self.notices))

    def examples(self, lines: Iterable[str], faults: dict[int, BadRecord] | None = None) -> Iterator[list[TableRow]]:
        """The rows of each example. `faults` are those of `decode_lines`."""
        rows = check_rows(self.dialect.rows(lines), self.names)
        if faults:
            rows = _with_faults(rows, faults)
        if self.token_columns:
            return self.token_columns.group(rows)
        return ([row] for row in rows if row.cells or row.fault)

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = decode_lines(data)
        return group_into_runs(self._entries(lines, faults, source), len(lines))

    def _entries(self, lines: list[str], faults: dict[int, BadRecord], source: str) -> Iterator[tuple[Any, int, Place]]:
        keys = self.token_columns.keys if self.token_columns and not self.token_columns.is_marked_once else ()
        id_checker = _SentenceIdChecker(keys)
        for group in self.examples(lines, faults):
            record = self._record(group)
            place = Place(source, group[0].line + 1 + (record.below if isinstance(record, BadRecord) else 0))
            if keys and not isinstance(record, BadRecord):
                yield from ((doubt, 0, place) for doubt in id_checker.doubts(group))
            yield record, sum(len(cell) + 1 for row in group for cell in row.cells), place

    def _record(self, group: list[TableRow]) -> dict[str, Any] | BadRecord:
        cells: dict[str, Any] | BadRecord
        if self.token_columns:
            cells = self.token_columns.join(group, {field.name: field.column for field in self.fields})
        elif group[0].fault:
            cells = BadRecord(group[0].fault)
        else:
            cells = {field.name: group[0].cells[field.column] for field in self.fields}
        if isinstance(cells, BadRecord):
            return cells
        for field in self.fields:
            value = cells[field.name]
            try:
                if isinstance(value, str):
                    cells[field.name] = field.type.convert(value)
                elif field.type in (CellType.TEXT, CellType.WORD):
                    cells[field.name] = [cell.strip(" ") or cell for cell in value]
                else:
                    cells[field.name] = list(map(field.type.convert, value))
            except ValueError as error:
                return BadRecord(f"column {self.names[field.column]!r} {error}")
        return cells


class _SentenceIdChecker:
    """Finds the ids that may have joined or divided sentences wrongly, in a table that has one on every row."""

    def __init__(self, keys: tuple[int, ...]) -> None:
        self._keys = keys
        self._seen: set[tuple[str, ...]] = set()
        self._was_number: bool | None = None

    def doubts(self, group: list[TableRow]) -> Iterator[Occurrence]:
        key = tuple(group[0].cells[column].strip() for column in self._keys)
        is_number = key[0].isascii() and key[0].isdecimal()
        if key in self._seen and all(key):
            yield Occurrence("sentence ids come back after other rows, and each run of rows is read as its own example")
        if self._was_number not in (None, is_number):
            yield Occurrence("sentence ids change between numbers and other text, and each change begins an example")
        if not all(row.cells[self._keys[0]].strip() for row in group):
            yield Occurrence("examples have rows with no sentence id, which are joined to the row above")
        self._seen.add(key)
        self._was_number = is_number


def _with_faults(rows: Iterator[TableRow], faults: dict[int, BadRecord]) -> Iterator[TableRow]:
    """Give each row the fault of any of its lines that is not text."""
    for row in rows:
        lines = range(row.line, row.line + 1 + sum(cell.count("\n") for cell in row.cells))
        reason = next((faults[line].reason for line in lines if line in faults), "")
        yield row._replace(fault=reason) if reason else row


CSV = InputFormat(
    name="csv",
    family="csv",
    suffixes=(),  # CoNLL is often saved as .tsv or .csv, so `fits` weighs those suffixes itself.
    fits=_fits,
    example="a row of a table with a header, or some rows of it",
    options=("group_by", "separator"),
    split=_split,
)

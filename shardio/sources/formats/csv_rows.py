"""Splits the lines of a CSV or TSV file into rows of cells, with the standard library's `csv`."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import median_low
from typing import Any, NamedTuple

from shardio.sources.parts import MAX_RECORD_BYTES

_is_quoted = re.compile(r'"(?:[^"]|"")*"').fullmatch


class TableRow(NamedTuple):
    """A row of a table. An empty row has no cells, and neither has one that could not be split."""

    line: int  # The index of its first line.
    cells: Sequence[Any]
    fault: str = ""


class Quoting(Enum):
    """What a quote at the start of a cell means. In many TSV files it is only text."""

    CSV = auto()  # It encloses the cell.
    NONE = auto()  # It is part of the cell.
    UNSEEN = auto()  # The sample had no quote. A cell is unquoted if it has doubled quotes, as only CSV writers give.


@dataclass(frozen=True)
class CsvDialect:
    """How the cells of a table are written."""

    delimiter: str
    quoting: Quoting
    skips_spaces: bool  # Whether a space follows each delimiter.

    @classmethod
    def learn(cls, lines: Sequence[str], delimiter: str) -> "CsvDialect":
        """The dialect of the first lines of a table with this delimiter."""
        lines = [line for line in lines if delimiter in line or '"' in line]
        skips_spaces = bool(lines) and all(delimiter + " " in line for line in lines if delimiter in line)
        return cls(delimiter, _learn_quoting(lines, delimiter), skips_spaces)

    def rows(self, lines: Iterable[str]) -> Iterator[TableRow]:
        """Split lines that have no line ends."""
        if self.quoting is not Quoting.CSV:
            return (TableRow(index, self._split_unquoted(line)) for index, line in enumerate(lines))
        return self._quoted_rows(lines)

    def _quoted_rows(self, lines: Iterable[str]) -> Iterator[TableRow]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        start = 0

        def ended_lines() -> Iterator[str]:
            """The strict reader would refuse spaces after the quote that closes a row."""
            quotes = 0
            for index, line in enumerate(lines):
                quotes = line.count('"') + (quotes if index > start else 0)
                is_closed = quotes and quotes % 2 == 0 and line.rstrip(" ").endswith('"')
                yield (line.rstrip(" ") if is_closed else line) + "\n"

        reader = csv.reader(ended_lines(), delimiter=self.delimiter, skipinitialspace=self.skips_spaces, strict=True)
        while True:
            try:
                for cells in reader:
                    yield TableRow(start, cells if "".join(cells).strip(" \t") else ())
                    start = reader.line_num
                return
            except csv.Error as error:  # The reader goes on with the next line.
                stretch = f", in a stretch of {reader.line_num - start:,} lines" if reader.line_num > start + 1 else ""
                fault = f"broken CSV ({str(error).partition(' - ')[0]}){stretch}: a quote may be lost, or not doubled"
                yield TableRow(start, (), fault)
                start = reader.line_num

    def _split_unquoted(self, line: str) -> Sequence[str]:
        cells = line.rstrip("\r").split(self.delimiter + " " * self.skips_spaces)
        if self.quoting is Quoting.UNSEEN and '""' in line:
            return [cell[1:-1].replace('""', '"') if _is_quoted(cell) and '"' in cell[1:-1] else cell for cell in cells]
        return cells if "".join(cells).strip(" \t") else ()


def _learn_quoting(lines: Sequence[str], delimiter: str) -> Quoting:
    """Quotes are only text if the lines are whole rows without them, and no CSV writer would have put them so."""
    quoted_lines = [line for line in lines if '"' in line]
    if not quoted_lines:
        return Quoting.UNSEEN if delimiter == "\t" else Quoting.CSV
    usual_count = median_low(line.count(delimiter) for line in lines)
    are_whole = all(line.count(delimiter) == usual_count for line in quoted_lines)
    cells = [cell.strip() for line in quoted_lines for cell in line.split(delimiter) if '"' in cell]
    if not are_whole:  # Quoted cells hold delimiters or line ends.
        return Quoting.CSV
    if delimiter != "\t":
        return Quoting.NONE if set(cells) == {'"'} else Quoting.CSV
    # A writer quotes each cell that holds a quote. It quotes others for a comma, or if it quotes the header too.
    are_needed = all(re.search('[",;]', cell[1:-1]) for cell in cells)
    is_written_so = all(map(_is_quoted, cells)) and (are_needed or '"' in lines[0])
    return Quoting.CSV if is_written_so else Quoting.NONE

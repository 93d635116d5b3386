"""Tables in memory: a pandas DataFrame, or a pyarrow Table or RecordBatch. Neither library is imported here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from shardio.errors import InputError, listing
from shardio.sources.formats.csv_rows import TableRow
from shardio.sources.formats.token_rows import TokenColumns
from shardio.sources.options import SourceOptions
from shardio.sources.parts import BadRecord

_SLICE_ROWS = 4096
_SAMPLE_ROWS = 2000


def is_data_frame(source: Any) -> bool:
    return hasattr(source, "iloc") and hasattr(source, "columns")


def is_arrow_table(source: Any) -> bool:
    return hasattr(source, "to_pylist") and hasattr(source, "schema")


def data_frame_rows(frame: Any, source: str) -> Iterator[dict[str, Any]]:
    """The rows of a DataFrame. A missing value is null, dates are text, and the index is kept if it has a name."""
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise InputError(f"{source} has two columns of one name, among {listing(names, 40)}")
    for start in range(0, len(frame), _SLICE_ROWS):
        columns = [_plain_values(values) for _, values in frame.iloc[start : start + _SLICE_ROWS].items()]
        yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def arrow_rows(table: Any) -> Iterator[dict[str, Any]]:
    return chain.from_iterable(
        table.slice(start, _SLICE_ROWS).to_pylist() for start in range(0, len(table), _SLICE_ROWS)
    )


def _plain_values(values: Any) -> list[Any]:
    is_time = values.dtype.kind in "Mm"
    items = values.astype(object).tolist()
    return [
        None if is_missing else str(item) if is_time else item
        for item, is_missing in zip(items, values.isna(), strict=True)
    ]


def join_token_rows(
    rows: Iterable[Any], options: SourceOptions, source: str, note: Callable[[str], None]
) -> Iterator[Any] | None:
    """The sentences of rows that each hold one token, as CSV would give them. None if each row is an example."""
    rows = iter(rows)
    first = list(islice(rows, _SAMPLE_ROWS))
    names = list(first[0]) if first and isinstance(first[0], Mapping) else []

    def table_row(number: int, row: Any) -> TableRow:
        if not isinstance(row, Mapping):
            return TableRow(number, (), f"a row must be a dict, not {type(row).__name__}")
        return TableRow(number, [row.get(name) for name in names])

    sample = [_as_text(table_row(0, row).cells) for row in first]
    columns = TokenColumns.find(names, sample, options.group_by) if names or options.group_by else None
    if columns is None:
        return None
    if columns.error:
        raise InputError(f"{source}: {columns.error}")
    if columns.notice:
        note(f"{source}: {columns.notice}")
    fields = columns.field_columns(names, options, source)

    def join(group: list[TableRow]) -> Any:
        record = columns.join(group, fields)
        if isinstance(record, BadRecord):
            is_null = group[record.below].cells and group[record.below].cells[columns.token] is None
            advice = "; pandas reads words such as NA as missing, unless keep_default_na=False" if is_null else ""
            return BadRecord(f"{record.reason}, in row {group[0].line + record.below}{advice}")
        return record

    return map(join, columns.group(table_row(*numbered) for numbered in enumerate(chain(first, rows))))


def _as_text(cells: Sequence[Any]) -> list[str]:
    """The cells as a CSV file would have them, which is how the layout of a table is judged."""
    return ["" if cell is None else str(cell) if isinstance(cell, str | int | float) else "[...]" for cell in cells]

"""Records as CoNLL: a line for each token with tabs between its columns, and a blank line after each example."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardio.errors import ShardWarning, UsageError, listing
from shardio.exports.table import ExportTable
from shardio.format.manifest import Column
from shardio.read.reader import Record
from shardio.sources.formats.roles import roles_from_header
from shardio.sources.formats.sentences import is_boundary

# Scorers split a line at any whitespace. Readers refuse NUL, and drop a final Ctrl-Z.
_UNWRITABLE = re.compile(r"[\s\x00\x1a]")
_BYTE_ORDER_MARK = "\ufeff"
_ADVICE = "JSONL and Parquet can hold it"


def encode_conll(table: ExportTable) -> Iterator[bytes]:
    """Chooses the columns and warns of what the user may not expect. Returns an iterator over the file's bytes."""
    columns = table.columns if table.are_columns_named else _default_columns(table)
    for column in columns:
        if not _can_be_cells(column):
            raise UsageError(
                f"CoNLL holds one word or number for each token, and {column.name!r} holds "
                f"{column.type.describe()}: leave it out of columns. {_ADVICE}"
            )
    _warn_of_ids_beside_names(table, columns)
    return _encode(table, columns)


def _can_be_cells(column: Column) -> bool:
    return column.type.is_list and not column.type.width


def _default_columns(table: ExportTable) -> list[Column]:
    """Returns the tokens and the columns that follow them. Labels come last, where scorers look for them."""
    store, tokens = table.store, table.token_column
    if tokens is None and table.examples:
        raise UsageError(f"{store.folder.label} has no lists of tokens, which CoNLL needs. {_ADVICE}")
    columns = [
        column
        for column in table.columns
        if _can_be_cells(column) and np.array_equal(store.items(column.name), store.items(tokens))
    ]
    if left_out := [column.name for column in table.columns if column not in columns]:
        warnings.warn(
            f"CoNLL holds one word or number for each token, so the export leaves out {listing(left_out)}. "
            "If that is meant, name the columns to export; otherwise export to JSONL or Parquet",
            ShardWarning,
            stacklevel=4,
        )
    return sorted(columns, key=lambda column: (column.name != tokens, column.kind == "labels"))


def _warn_of_ids_beside_names(table: ExportTable, columns: list[Column]) -> None:
    """Ids are never decoded here: a model's ids are those of its training data, which may number labels otherwise."""
    if not (table.added and columns and columns[-1].kind == "labels" and columns[-1].dictionary):
        return
    gold, predicted = columns[-1].name, next(iter(table.added))  # Scorers compare these two neighbours.
    first = next(iter(table.added[predicted].values()), None)
    if isinstance(first, list) and first and type(first[0]) is int:
        warnings.warn(
            f"add[{predicted!r}] is written as numbers, and {gold!r} as names. If these are ids of labels, give "
            f"vocab[{gold!r}].decode(ids), with the vocabulary that the model was trained with",
            ShardWarning,
            stacklevel=4,
        )


def _encode(table: ExportTable, columns: list[Column]) -> Iterator[bytes]:
    names = [*(column.name for column in columns), *table.added]
    label_names = {
        column.name: dict(enumerate(table.store.vocab(column.name).words))
        for column in columns
        if column.type.item == "int" and column.dictionary
    }
    for number, records in enumerate(table.blocks(names)):
        sentences: list[str] = []
        for position, record in records.items():
            try:
                lines = _lines(record, names, label_names)
                if number == 0 and not sentences:
                    _refuse_header(lines)
            except ValueError as error:
                raise table.refusal(position, f"{error}. CoNLL cannot hold that, but JSONL and Parquet can") from None
            sentences.append("\n".join(lines) + "\n\n")
        yield "".join(sentences).encode()


def _lines(record: Record, names: list[str], label_names: dict[str, dict[int, str]]) -> list[str]:
    """Returns the lines of an example, or raises a ValueError that says why they would not read back."""
    columns = [_cells(name, record.get(name), label_names.get(name)) for name in names]
    for name, cells in zip(names, columns, strict=True):
        if len(cells) != len(columns[0]):
            raise ValueError(f"{name!r} has length {len(cells):,} and {names[0]!r} has length {len(columns[0]):,}")
    lines = list(map("\t".join, zip(*columns, strict=True)))
    if not lines:
        raise ValueError("the example has no tokens")
    for index, line in enumerate(lines):
        if is_boundary(line) or line[0] == _BYTE_ORDER_MARK:
            raise ValueError(
                f"token {index} of {names[0]!r} is {columns[0][index]!r:.60}, which marks a document's start"
            )
    return lines


def _cells(name: str, values: Any, label_names: dict[int, str] | None) -> list[str]:
    if not isinstance(values, list):
        raise ValueError(f"{name!r} is {values!r:.60} in place of a value for each token")
    if not {list, dict}.isdisjoint(map(type, values)):
        raise ValueError(f"{name!r} has several values for one token")
    # An int that has no name, such as -100, stays as it is.
    cells = list(map(str, map(label_names.get, values, values) if label_names else values))
    if "" in cells or _UNWRITABLE.search("".join(cells)):
        index = next(index for index, cell in enumerate(cells) if not cell or _UNWRITABLE.search(cell))
        fault = f"{cells[index]!r:.60}, with whitespace or a control code" if cells[index] else "an empty string"
        raise ValueError(f"token {index} of {name!r} is {fault}")
    return cells


def _refuse_header(lines: list[str]) -> None:
    first, *others = (line.split("\t") for line in lines)
    if roles_from_header(first, others):
        raise ValueError(f"token 0 gives the file the first line {lines[0]!r:.60}, which would be read as a header")

"""The records of an export: the chosen columns of a dataset or a subset, and the columns that the user adds."""

from collections.abc import Iterable, Iterator, Mapping
from types import NoneType
from typing import Any

import numpy as np
import orjson

from shardio.errors import InputError, UsageError, listing
from shardio.format.chunk import Array
from shardio.read.reader import Record, RecordDecoder
from shardio.read.subset import OpenSubset

AddedColumns = Mapping[str, Mapping[Any, Any]]
_PLAIN_TYPES = {str, int, float, bool, NoneType}


class ExportTable:
    """The records to export. The added columns are checked at once, from the index alone.

    Attributes:
        columns: The stored columns that were asked for, or all.
        are_columns_named: Whether the user chose them.
        token_column: The list column that an added list must be as long as, if there is one.
        added: For each added column, its plain Python values by stored position.
    """

    def __init__(self, source: OpenSubset, columns: str | Iterable[str] | None, add: AddedColumns | None) -> None:
        self._source = source
        self.store = source.store
        self.examples = source.examples
        self.columns = self.store.select(columns)
        self.are_columns_named = columns is not None
        self.token_column = self.store.token_column(self.columns)
        if not isinstance(add, Mapping | None):
            raise UsageError(f"add must be a dict such as {{'pred': {{position: tags}}}}, not a {type(add).__name__}")
        self.added = {name: self._check_added(name, values) for name, values in (add or {}).items()}
        if self.are_columns_named and not self.columns and not self.added:
            raise UsageError("columns is empty: name at least one, or leave it out for all")

    def blocks(self, names: list[str]) -> Iterator[dict[int, Record]]:
        """Yields each block's records by stored position, with these of the stored and the added columns."""
        stored = [name for name in names if name not in self.added]
        added = {name: self.added[name] for name in names if name in self.added}
        decoder = RecordDecoder(self.store, stored)
        for block, rows, positions in self._walk(stored):
            records = dict(zip(positions, decoder.in_block(block, rows), strict=True))
            for name, values in added.items():
                for position, record in records.items():
                    record[name] = values[position]
            yield records

    @property
    def names(self) -> list[str]:
        """The names of the stored columns, and then those of the added ones."""
        return [*(column.name for column in self.columns), *self.added]

    def refusal(self, position: int, reason: str) -> InputError:
        """Returns the error for an example that cannot be exported."""
        return InputError(f"{self.store.folder.label}, position {position}: {reason}")

    def _walk(self, names: list[str]) -> Iterator[tuple[int, Array, list[int]]]:
        """Yields each block that has examples to export, with their rows and positions, and fetches these columns."""
        for block, rows in self._source.walk_blocks(names):
            yield block, rows, (self.store.table.starts[block] + rows).tolist()

    def _check_added(self, name: str, given: Mapping[Any, Any]) -> dict[int, Any]:
        """Returns an added column's values, if there is just one for each example and each list is of its length."""
        label = f"add[{name!r}]"
        if not isinstance(name, str) or not isinstance(given, Mapping):
            raise UsageError(f"{label} must have a string as its name, and be a dict by position, as in batch.ids")
        if any(column.name == name for column in self.columns):
            raise UsageError(f"{label} has the name of a stored column: rename it, or leave that one out of columns")
        unchecked: dict[int, Any] = {}
        for key, value in given.items():
            position = _as_position(label, key)
            if position in unchecked:  # Tensors that are equal are still different keys.
                raise UsageError(f"{label} has position {position} twice")
            unchecked[position] = value

        checked, missing = {}, []
        for block, rows, positions in self._walk([]):
            lengths = self.store.lengths(np.array([block]), self.token_column)[rows].tolist()
            for position, length in zip(positions, lengths, strict=True):
                if position in unchecked:
                    checked[position] = self._check_value(label, position, unchecked.pop(position), length)
                else:
                    missing.append(position)
        if unchecked:
            raise UsageError(
                f"{label} has positions that are not among the {self.examples:,} examples to export: "
                f"{listing(sorted(unchecked), 5)}. Its keys must be stored positions, as in batch.ids"
            )
        if missing:
            raise UsageError(
                f"{label} lacks {len(missing):,} of the {self.examples:,} positions: {listing(missing, 5)}. "
                "To export only those that it has, give select(source, positions)"
            )
        return checked

    def _check_value(self, label: str, position: int, given: Any, length: int) -> Any:
        value = _as_plain(given)
        if value is None or (isinstance(value, list) and None in value):
            place = "" if value is None else f" for token {value.index(None)}"
            raise UsageError(
                f"{label} has None at position {position}{place}: replace it, for example with 'O'. "
                "to_words gives None for a word that has no piece, unless it is given default='O'"
            )
        if isinstance(value, list) and self.token_column and len(value) != length:
            raise UsageError(
                f"{label} has {len(value):,} values at position {position}, where {self.token_column!r} has "
                f"{length:,}. Batch.unpad removes padding, and to_words turns pieces into words. "
                "Give a list that does not follow the tokens as one string, or inside a dict"
            )
        try:
            orjson.dumps(value)
        except TypeError as error:
            raise UsageError(f"{label} cannot be written at position {position}: {error}") from error
        return value


def _as_position(label: str, key: Any) -> int:
    plain = _as_plain(key)
    if isinstance(plain, bool) or not isinstance(plain, int):
        raise UsageError(f"{label} has the key {key!r:.40}, which is not a position as in batch.ids")
    return plain


def _as_plain(value: Any) -> Any:
    """Returns a value with lists and numbers in the place of its tuples, arrays and tensors."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(value if _PLAIN_TYPES.issuperset(map(type, value)) else map(_as_plain, value))
    if isinstance(value, Mapping):
        return {key: _as_plain(item) for key, item in value.items()}
    return value

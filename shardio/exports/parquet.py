"""Records as a Parquet table. A field that a record lacks is null there."""

import io
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardio.errors import ShardError, ShardWarning, UsageError, listing
from shardio.exports.table import ExportTable
from shardio.format.schema import JSON, MAX_EXACT_INT, ColumnType

_ROW_GROUP_BYTES = 16 << 20
_MOST_DEPTH = 20  # Readers of Parquet limit the depth of a schema.
_ITEM_TYPES = {"none": "null", "bool": "bool", "int": "int64", "float": "float64", "code": "string", "str": "string"}


@dataclass
class _ValueTypes:
    """The types of all the values that occur at one place in a column of JSON, and those of the values inside them."""

    kinds: set[str] = field(default_factory=set)
    inner: dict[str, "_ValueTypes"] = field(default_factory=dict)  # By key. The items of lists have the empty key.

    def add(self, value: Any, depth: int = 0) -> None:
        if value is None or "irregular" in self.kinds:
            return
        if isinstance(value, list) and depth < _MOST_DEPTH:
            self.kinds.add("list")
            items = self.inner.setdefault("", _ValueTypes())
            for item in value:
                items.add(item, depth + 1)
        elif isinstance(value, dict) and depth < _MOST_DEPTH and value and self._has_keys_of(value):
            self.kinds.add("struct")
            for key, item in value.items():
                self.inner.setdefault(key, _ValueTypes()).add(item, depth + 1)
        elif type(value) is int and -(2**63) <= value < 2**63:
            self.kinds.add("int" if abs(value) <= MAX_EXACT_INT else "large int")
        else:
            self.kinds.add(type(value).__name__ if type(value) in (bool, float, str) else "irregular")

    def _has_keys_of(self, value: dict[str, Any]) -> bool:
        return not self.inner or self.inner.keys() == value.keys()

    def arrow_type(self, pa: Any) -> Any:
        """Returns the Arrow type that gives all the values back, or None if there is none."""
        inner = {key: types.arrow_type(pa) for key, types in self.inner.items()}
        if any(type is None for type in inner.values()):
            return None
        if self.kinds == {"list"}:
            return pa.list_(inner[""])
        if self.kinds == {"struct"}:
            return pa.struct(inner)
        holds = {
            "none": set(),
            "bool": {"bool"},
            "str": {"str"},
            "int": {"int", "large int"},
            "float": {"int", "float"},
        }
        return next((pa.type_for_alias(_ITEM_TYPES[item]) for item in holds if self.kinds <= holds[item]), None)


def encode_parquet(table: ExportTable) -> Iterator[bytes]:
    """Finds the table's schema, which takes a pass over any columns of JSON. Returns an iterator over its bytes."""
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError as error:
        raise ShardError("an export to Parquet needs pyarrow: run `pip install pyarrow`") from error
    if table.examples and not table.names:
        raise UsageError(f"{table.store.folder.label} has no columns, so Parquet cannot hold its examples")

    types = {column.name: _stored_type(pa, column.type) for column in table.columns if column.type != JSON}
    found = {name: _ValueTypes() for name in table.names if name not in types}
    for records in table.blocks(list(found)) if found else ():
        for record in records.values():
            for name, value in record.items():
                found[name].add(value)
    types |= {name: value_types.arrow_type(pa) for name, value_types in found.items()}
    if as_text := [name for name in found if types[name] is None]:
        warnings.warn(
            f"no Parquet type holds all the values of {listing(as_text)}, so each is written as JSON text. "
            "An export to JSONL keeps them as they are",
            ShardWarning,
            stacklevel=3,
        )
    fields = [(name, pa.string() if name in as_text else types[name]) for name in table.names]
    return _encode(pa, table, pa.schema(fields, _label_metadata(table)), as_text)


def _stored_type(pa: Any, type: ColumnType) -> Any:
    item = pa.type_for_alias(_ITEM_TYPES[type.item])
    if type.width:
        item = pa.list_(item)
    return pa.list_(item) if type.is_list else item


def _label_metadata(table: ExportTable) -> dict[str, str] | None:
    """Returns the names of int labels in the form that Hugging Face datasets stores, and `shardio write` reads."""
    features = {}
    for column in table.columns:
        if column.type.item == "int" and column.dictionary:
            label = {"names": table.store.vocab(column.name).words, "_type": "ClassLabel"}
            features[column.name] = {"feature": label, "_type": "Sequence"} if column.type.is_list else label
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else None


def _encode(pa: Any, table: ExportTable, schema: Any, as_text: list[str]) -> Iterator[bytes]:
    sink = io.BytesIO()  # It is emptied after each row group. pyarrow keeps its own count of the file's bytes.
    with pa.parquet.ParquetWriter(sink, schema, compression="zstd") as writer:
        for batches in _row_groups(pa, table, schema, as_text):
            writer.write_table(pa.Table.from_batches(batches))
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()
    yield sink.getvalue()


def _row_groups(pa: Any, table: ExportTable, schema: Any, as_text: list[str]) -> Iterator[list[Any]]:
    batches, size = [], 0
    for records in table.blocks(table.names):
        for name in as_text:
            for record in records.values():
                if record.get(name) is not None:
                    record[name] = json.dumps(record[name], ensure_ascii=False)
        batches.append(pa.RecordBatch.from_pylist(list(records.values()), schema))
        size += batches[-1].nbytes + len(records)
        if size >= _ROW_GROUP_BYTES:
            yield batches
            batches, size = [], 0
    if batches:
        yield batches

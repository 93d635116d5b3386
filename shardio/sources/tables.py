"""Batches of Parquet and Arrow as parts. The workers do the slow step of making Python values of them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardio.errors import InputError, ShardError, listing
from shardio.sources.parts import MAX_RECORD, PART_BYTES, TOO_LARGE, Place, Records, group_into_runs

LabelNames = Mapping[str, tuple[str, ...]]
BATCH_BYTES, BATCH_ROWS = 1 << 20, 1024


@dataclass(frozen=True)
class Rows:
    """Parses an Arrow stream."""

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        with arrow(source) as pa:
            batches = list(pa.ipc.open_stream(data))
            yield from group_into_runs(_entries(batches, source), sum(map(len, batches)))


def _entries(batches: list[Any], source: str) -> Iterator[tuple[Any, int, Place]]:
    done = 0
    for batch in batches:
        batch.validate(full=True)  # Arrow files have no checksums, and bad offsets would be followed
        size = batch.nbytes // len(batch)
        yield from ((row, size, Place(source, n, "row")) for n, row in enumerate(batch.to_pylist(), done + 1))
        done += len(batch)


def label_names(features: Mapping[str, Any]) -> LabelNames:
    """The names of the ClassLabel columns, and lists of them, among Hugging Face features or their JSON form."""
    found = {}
    for name, feature in features.items():
        feature = feature[0] if isinstance(feature, list) and feature else feature
        outer = feature if isinstance(feature, dict) else getattr(feature, "__dict__", {})
        inner = outer.get("feature", outer)
        names = inner.get("names") if isinstance(inner, dict) else getattr(inner, "names", None)
        if isinstance(names, list) and set(map(type, names)) == {str}:
            first = {label: number for number, label in reversed(list(enumerate(names)))}
            found[name] = tuple(label if first[label] == n else f"{label} ({n})" for n, label in enumerate(names))
    return found


def cut_batches(
    batches: Iterable[Any], name: str, fields: Sequence[str] | None, earlier: Callable[[], int] = int
) -> Iterator[bytes]:
    """Arrow streams of about PART_BYTES. `earlier` counts the rows before these, for a message."""
    with arrow(name) as pa:
        held: list[Any] = []
        size = rows = 0
        for whole in batches:
            for batch in _slices(_storable(pa, whole, name, fields)):
                if batch.nbytes > MAX_RECORD:
                    raise InputError(f"{name}, row {earlier() + rows + 1}: {TOO_LARGE}")
                held.append(batch)
                size, rows = size + batch.nbytes + len(batch), rows + len(batch)
                if size >= PART_BYTES:
                    yield _stream(pa, held)
                    held, size = [], 0
        if held:
            yield _stream(pa, held)


def _slices(batch: Any) -> Iterator[Any]:
    if len(batch) > 1 and (batch.nbytes > 2 * BATCH_BYTES or len(batch) > 4 * BATCH_ROWS):
        yield from _slices(batch.slice(0, len(batch) // 2))
        yield from _slices(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch


def _stream(pa: Any, batches: list[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())


def _storable(pa: Any, batch: Any, name: str, fields: Sequence[str] | None) -> Any:
    """The chosen columns, with dates and decimals as text."""
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise InputError(f"{name} has two columns of one name, among {listing(names, 40)}")
    columns = {}
    for column in names if fields is None else [column for column in fields if column in names]:
        values = batch.column(column)
        if pa.types.is_dictionary(values.type):  # or every slice would carry the whole dictionary
            values = values.dictionary_decode()
        if (textual := _with_text(pa, values.type)) != values.type:
            values = values.cast(textual)
        if not _is_json(pa, values.type):
            raise InputError(
                f"{name}: field {column!r} holds {values.type}, which cannot be stored: leave it out with --fields"
            )
        columns[column] = values
    if not columns and fields:
        raise InputError(f"{name} has no field {listing(fields)}; its fields are {listing(names, 40)}")
    return pa.RecordBatch.from_pydict(columns)


def _with_text(pa: Any, type: Any) -> Any:
    """The type with strings for its dates, times and decimals, at any depth."""
    if pa.types.is_temporal(type) or pa.types.is_decimal(type):
        return pa.string()
    inner = [type.field(number) for number in range(type.num_fields)]
    fields = [field.with_type(_with_text(pa, field.type)) for field in inner]
    if fields == inner or pa.types.is_union(type):
        return type
    if pa.types.is_map(type):
        return pa.map_(*fields[0].type)
    return pa.struct(fields) if pa.types.is_struct(type) else pa.large_list(fields[0])


def _is_json(pa: Any, type: Any) -> bool:
    type = getattr(type, "storage_type", type)
    if pa.types.is_dictionary(type):
        return _is_json(pa, type.value_type)
    if pa.types.is_nested(type):
        return all(_is_json(pa, type.field(number).type) for number in range(type.num_fields))
    plain = ("null", "bool", "string", "large_string", "string_view")
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type) or str(type) in plain)


def schema_labels(schema: Any) -> LabelNames:
    try:
        found = label_names(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError, AttributeError):  # not written by Hugging Face
        return {}
    # Other tools carry the metadata along when they drop a column or turn its ids into strings.
    return {name: names for name, names in found.items() if name in schema.names and _is_int(schema.field(name).type)}


def _is_int(type: Any) -> bool:
    return str(getattr(type, "value_type", type)).startswith(("int", "uint"))


@contextmanager
def arrow(name: str) -> Iterator[Any]:
    """pyarrow, with its errors as ours."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ShardError(
            f"{name}: Parquet and Arrow need the arrow extra: run `pip install '.[arrow]'` in shardio's source folder, "
            "or `pip install pyarrow`"
        ) from error
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the table's
            raise
        raise InputError(f"{name}: the table is damaged or cut short: {str(error).strip()}") from error

"""Parquet and Arrow. Batches are read in order, and the workers do the slow step of making Python values of them."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import IOBase
from typing import Any, BinaryIO

from shardio.errors import InputError, ShardError, listing
from shardio.sources import files
from shardio.sources.base import MAX_RECORD, PART_BYTES, TOO_LARGE, Place, Records, in_runs

LabelNames = Mapping[str, tuple[str, ...]]
_BATCH_BYTES, _BATCH_ROWS = 1 << 20, 1024
_STREAM_END, _LEAST_FOOTER = b"\xff\xff\xff\xff\0\0\0\0", 24
_JOINED = "holds more after the end of a table, as when files are joined with cat: give each table as its own file"


@dataclass(frozen=True)
class Rows:
    """Parses an Arrow stream."""

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        with _arrow(source) as pa:
            batches = list(pa.ipc.open_stream(data))
            yield from in_runs(_entries(batches, source), sum(map(len, batches)))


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


def file_labels(source: BinaryIO | Iterator[bytes], format: str, name: str) -> LabelNames:
    with _opened(source, format, name, None) as (schema, _):
        return _schema_labels(schema)


def cut_file(
    source: BinaryIO | Iterator[bytes], format: str, name: str, fields: Sequence[str] | None, labels: LabelNames
) -> Iterator[bytes]:
    """`labels` are the names that the dataset will give to ints, so the file must not have others."""
    with _opened(source, format, name, fields) as (schema, batches):
        for column, names in _schema_labels(schema).items():
            if (fields is None or column in fields) and labels.get(column, None if labels else names) != names:
                raise InputError(
                    f"{name} names the labels of {column!r} {listing(names)}, "
                    f"but the first table has {listing(labels.get(column, ()))}"
                )
        yield from cut_batches(batches, name, fields)


def cut_batches(batches: Iterable[Any], name: str, fields: Sequence[str] | None) -> Iterator[bytes]:
    """Arrow streams of about PART_BYTES."""
    with _arrow(name) as pa:
        held: list[Any] = []
        size = rows = 0
        for whole in batches:
            for batch in _slices(_storable(pa, whole, name, fields)):
                if batch.nbytes > MAX_RECORD:
                    raise InputError(f"{name}, row {rows + 1}: {TOO_LARGE}")
                held.append(batch)
                size, rows = size + batch.nbytes + len(batch), rows + len(batch)
                if size >= PART_BYTES:
                    yield _stream(pa, held)
                    held, size = [], 0
        if held:
            yield _stream(pa, held)


def _slices(batch: Any) -> Iterator[Any]:
    if len(batch) > 1 and (batch.nbytes > 2 * _BATCH_BYTES or len(batch) > 4 * _BATCH_ROWS):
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


def _schema_labels(schema: Any) -> LabelNames:
    try:
        found = label_names(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError, AttributeError):  # not written by Hugging Face
        return {}
    # Other tools carry the metadata along when they drop a column or turn its ids into strings.
    return {name: names for name, names in found.items() if name in schema.names and _is_int(schema.field(name).type)}


def _is_int(type: Any) -> bool:
    return str(getattr(type, "value_type", type)).startswith(("int", "uint"))


@contextmanager
def _opened(
    source: BinaryIO | Iterator[bytes], format: str, name: str, fields: Sequence[str] | None
) -> Iterator[tuple[Any, Iterable[Any]]]:
    """A table's schema and batches. Threads are off because workers are forked from this process."""
    with _arrow(name) as pa, ExitStack() as stack:
        file: Any = source
        if not isinstance(source, IOBase):  # a table's index is at its end, so a stream goes to disk first
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(source)
        file.seek(0)
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if format == "parquet":
            table = pa.parquet.ParquetFile(
                file, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            yield table.schema_arrow, _unless_joined(_parquet_batches(table, fields), file, b"PAR1PAR1\x15", name)
        elif is_stream:
            reader = pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield reader.schema, _stream_batches(reader, file, name)
        else:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            batches = map(reader.get_batch, range(reader.num_record_batches))
            yield reader.schema, _unless_joined(batches, file, b"ARROW1ARROW1\0\0", name)


def _stream_batches(reader: Any, file: BinaryIO, name: str) -> Iterator[Any]:
    """pyarrow ends quietly at a cut between batches, and at the first end marker."""
    done = file.tell()
    for batch in reader:
        done = file.tell()
        yield batch
    file.seek(max(done, file.tell() - len(_STREAM_END)))
    if file.read(len(_STREAM_END)) != _STREAM_END:
        raise InputError(f"{name}: the table is damaged or cut short: the Arrow stream has no end marker")
    if any(chunk.strip(b"\0") for chunk in files.chunks(file)):
        raise InputError(f"{name} {_JOINED}")


def _unless_joined(batches: Iterable[Any], file: BinaryIO, seam: bytes, name: str) -> Iterator[Any]:
    """pyarrow would read only one of several joined files. Where two meet, a footer's size comes before `seam`."""
    file.seek(0)
    data = b""
    for chunk in files.chunks(file):
        data, at = data[-len(seam) - 4 :] + chunk, 3
        while (at := data.find(seam, at + 1)) > 0:
            if _LEAST_FOOTER <= int.from_bytes(data[at - 4 : at], "little") < file.tell():
                raise InputError(f"{name} {_JOINED}")
    yield from batches


def _parquet_batches(table: Any, fields: Sequence[str] | None) -> Iterator[Any]:
    columns = [name for name in fields or () if name in table.schema_arrow.names] or None
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 8 * values, 1)
        yield from table.iter_batches(min(max(rows, 1), _BATCH_ROWS), [number], columns, use_threads=False)


@contextmanager
def _arrow(name: str) -> Iterator[Any]:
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

"""Parquet and Arrow, from files, a pyarrow table or a Hugging Face dataset.

A file is read in sections, each of which can be read without the others. Its record batches are packed into parts as
Arrow streams, so that the slow step of making Python values is left to the workers.
"""

import json
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

from shardio.errors import InputError, ShardError, listing
from shardio.sources.content import Content, read_chunks
from shardio.sources.formats.base import Fit, InputFormat, ReadContext
from shardio.sources.parts import (
    MAX_RECORD_BYTES,
    PART_BYTES,
    TOO_LARGE,
    DataPart,
    LabelNames,
    Layout,
    LazyPart,
    Parser,
    Place,
    Records,
    group_into_runs,
)
from shardio.storage.listing import SourceFile

_BATCH_BYTES = 1 << 20
BATCH_ROWS = 1024
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"
_MIN_FOOTER_BYTES = 24
_JOINED = "holds more after the end of a table, as when files are joined with cat: give each table as its own file"


class _RowRange(NamedTuple):
    """Neighbouring row groups of Parquet, or record batches of Arrow, and their size as stored."""

    groups: range
    size: int


class _Table:
    """An open Parquet file, Arrow file or Arrow stream. It uses no threads, because this process forks workers."""

    def __init__(self, pa: Any, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        file.seek(0)
        start = file.read(6)
        file.seek(0)
        self._kind = "parquet" if start.startswith(b"PAR1") else "arrow" if start == b"ARROW1" else "stream"
        if self._kind == "parquet":
            self._reader = pa.parquet.ParquetFile(
                file, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        else:
            open_reader = pa.ipc.open_file if self._kind == "arrow" else pa.ipc.open_stream
            self._reader = open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False))

    @property
    def schema(self) -> Any:
        return self._reader.schema_arrow if self._kind == "parquet" else self._reader.schema

    def check_labels(self, context: ReadContext) -> None:
        """The dataset will name its int labels as the first table does, so this one must not name them otherwise."""
        fields = context.options.fields
        for column, names in stored_label_names(self.schema).items():
            if context.labels and (fields is None or column in fields) and context.labels.get(column) != names:
                raise InputError(
                    f"{self._name} names the labels of {column!r} {listing(names)}, "
                    f"but the first table has {listing(context.labels.get(column, ()))}"
                )

    def sections(self) -> list[_RowRange]:
        """Sections of about PART_BYTES, or of one larger group. A stream has no footer, so it is one section."""
        if self._kind == "stream":
            position = self._file.tell()
            size = self._file.seek(0, 2)
            self._file.seek(position)
            return [_RowRange(range(1), size)]
        start_mark, end_mark = (b"PAR1\x15", b"PAR1") if self._kind == "parquet" else (b"ARROW1\0\0", b"ARROW1")
        footer_end = self._file.seek(-4 - len(end_mark), 2)
        footer_start = self._file.seek(footer_end - int.from_bytes(self._file.read(4), "little"))
        groups = list(_row_groups(self._reader) if self._kind == "parquet" else _record_batches(self._file.read()))
        # Of joined files, pyarrow sees only the last footer. That leaves as many bytes unexplained as came before.
        self._refuse_joined(end_mark + start_mark, footer_start - max((end for end, _, _ in groups), default=0))
        sections = []
        start = stored_size = unpacked_size = 0
        for stop, (_, stored, unpacked) in enumerate(groups, 1):
            stored_size += stored
            unpacked_size += unpacked
            if unpacked_size >= PART_BYTES or stop == len(groups):
                sections.append(_RowRange(range(start, stop), stored_size))
                start, stored_size, unpacked_size = stop, 0, 0
        return sections

    def parts(self, section: _RowRange, fields: Sequence[str] | None) -> Iterator[DataPart]:
        def count_earlier_rows() -> int:
            return sum(map(len, self._batches(range(section.groups.start), fields)))

        remaining = section.size
        parser = ArrowParser("Parquet" if self._kind == "parquet" else "Arrow", tuple(self.schema.names))
        pieces = _pack_batches(self._batches(section.groups, fields), self._name, fields, count_earlier_rows)
        for number, data in enumerate(pieces):
            size = min(len(data) // (8 if self._kind == "parquet" else 1), remaining)  # A guess, for the progress bar.
            remaining -= size
            yield DataPart(self._name, data, size, number > 0 or section.groups.start > 0, parser)

    def _batches(self, groups: range, fields: Sequence[str] | None) -> Iterator[Any]:
        for number in groups:
            if self._kind == "parquet":
                yield from _parquet_batches(self._reader, number, fields)
            elif self._kind == "arrow":
                yield self._reader.get_batch(number)
            else:
                yield from _stream_batches(self._reader, self._file, self._name)

    def _refuse_joined(self, marks: bytes, within: int) -> None:
        """Search the first bytes for a footer's size, followed by the marks of one file's end and another's start."""
        self._file.seek(0)
        window, done = b"", 0
        for chunk in read_chunks(self._file):
            window = window[-len(marks) - 4 :] + chunk
            done += len(chunk)
            for match in re.compile(marks).finditer(window, 4):
                if _MIN_FOOTER_BYTES <= int.from_bytes(window[match.start() - 4 : match.start()], "little") < done:
                    raise InputError(f"{self._name} {_JOINED}")
            if done > within + len(marks):
                break


def _row_groups(reader: Any) -> Iterator[tuple[int, int, int]]:
    """For each row group: about where it ends, and never past that; its size as stored; and its size unpacked."""
    end = 0
    for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
        size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        end += size
        yield end, size, group.total_byte_size


def _record_batches(footer: bytes) -> Iterator[tuple[int, int, int]]:
    """The same for an Arrow file, from its footer. pyarrow has checked that flatbuffer, but does not show this list."""
    (root,) = struct.unpack_from("<I", footer)
    vtable = root - struct.unpack_from("<i", footer, root)[0]
    vtable_size, batches_field = struct.unpack_from("<H8xH", footer, vtable)
    if vtable_size > 10 and batches_field:
        vector = root + batches_field + struct.unpack_from("<I", footer, root + batches_field)[0]
        (count,) = struct.unpack_from("<I", footer, vector)
        for offset, header, body in struct.iter_unpack("<qi4xq", footer[vector + 4 : vector + 4 + 24 * count]):
            yield offset + header + body, header + body, header + body


def _parquet_batches(reader: Any, number: int, fields: Sequence[str] | None) -> Iterator[Any]:
    """One row group, in batches of about _BATCH_BYTES."""
    columns = [name for name in fields or () if name in reader.schema_arrow.names] or None
    group = reader.metadata.row_group(number)
    values = sum(group.column(column).num_values for column in range(group.num_columns))
    rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 8 * values, 1)
    yield from reader.iter_batches(min(max(rows, 1), BATCH_ROWS), [number], columns, use_threads=False)


def _stream_batches(reader: Any, file: IO[bytes], name: str) -> Iterator[Any]:
    batch_end = file.tell()
    for batch in reader:
        batch_end = file.tell()
        yield batch
    # pyarrow ends quietly at a cut between two batches, and at the first end marker.
    file.seek(max(batch_end, file.tell() - len(_STREAM_END)))
    if file.read(len(_STREAM_END)) != _STREAM_END:
        raise InputError(f"{name}: the table is damaged or cut short: the Arrow stream has no end marker")
    if any(chunk.strip(b"\0") for chunk in read_chunks(file)):
        raise InputError(f"{name} {_JOINED}")


@contextmanager
def _open_table(content: Content) -> Iterator[_Table]:
    with _using_pyarrow(content.name) as pa, ExitStack() as stack:
        file = content.stream
        if not content.is_plain:  # The footer is at the end, so a stream goes to disk first.
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(content.chunks())
        yield _Table(pa, file, content.name)


def _label_names(content: Content) -> LabelNames:
    with _open_table(content) as table:
        return stored_label_names(table.schema)


def _split(content: Content, context: ReadContext) -> Iterator[DataPart]:
    with _open_table(content) as table:
        table.check_labels(context)
        for section in table.sections():
            yield from table.parts(section, context.options.fields)


def _split_unread(content: Content, context: ReadContext) -> Iterator[LazyPart]:
    with _open_table(content) as table:
        table.check_labels(context)
        sections = table.sections()
    for section in sections:
        split = partial(_split_section, content.file, section, context.options.fields)
        yield LazyPart(section.size, split, continues=section.groups.start > 0)


def _split_section(file: SourceFile, section: _RowRange, fields: Sequence[str] | None) -> Iterator[DataPart]:
    with file.open() as stream, _using_pyarrow(file.path) as pa:
        yield from _Table(pa, stream, file.path).parts(section, fields)


PARQUET = InputFormat(
    name="parquet",
    family="parquet",
    suffixes=(".parquet", ".pq"),
    fits=lambda content: Fit.certain_if(content.sample.startswith((b"PAR1\x15", b"PAR1\x00"))),
    split=_split,
    split_unread=_split_unread,
    is_binary=True,
    needs_survey=True,
    label_names=_label_names,
)
ARROW = replace(
    PARQUET,
    name="arrow",
    suffixes=(".arrow", ".arrows", ".feather"),
    fits=lambda content: Fit.certain_if(content.sample.startswith((b"ARROW1\0", b"\xff\xff\xff\xff"))),
)


# Packing record batches into parts, and parsing those


@contextmanager
def _using_pyarrow(source: str) -> Iterator[Any]:
    """Yield the pyarrow module, which is optional, and turn its errors into InputErrors that name `source`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ShardError(
            f"{source}: Parquet and Arrow need the arrow extra: run `pip install '.[arrow]'` in shardio's source "
            "folder, or `pip install pyarrow`"
        ) from error
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # The fault is the disk's, not the table's.
            raise
        raise InputError(f"{source}: the table is damaged or cut short: {str(error).strip()}") from error


@dataclass(frozen=True)
class ArrowParser(Parser):
    """Gives each row of an Arrow stream as a record. `columns` are all those of the table that it came from."""

    format: str
    columns: tuple[str, ...]

    def layout(self) -> Layout:
        return Layout(self.format, tuple((name, repr(name)) for name in self.columns))

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        with _using_pyarrow(source) as pa:
            batches = list(pa.ipc.open_stream(data))
            yield from group_into_runs(self._entries(batches, source), sum(map(len, batches)))

    def _entries(self, batches: list[Any], source: str) -> Iterator[tuple[Any, int, Place]]:
        number = 0
        for batch in batches:
            batch.validate(full=True)  # Arrow files have no checksums, and pyarrow would follow damaged offsets.
            size = batch.nbytes // len(batch)
            for row in batch.to_pylist():
                number += 1
                yield row, size, Place(source, number, "row")


def in_memory_parts(tables: Iterable[Any], source: str, fields: Sequence[str] | None) -> Iterator[DataPart]:
    """The parts of pyarrow tables or record batches. Taking batches is far faster than iterating over the rows."""
    batches = chain.from_iterable(table.to_batches() if hasattr(table, "to_batches") else [table] for table in tables)
    for number, data in enumerate(_pack_batches(batches, source, fields, count_earlier_rows=lambda: 0)):
        yield DataPart(source, data, len(data), number > 0, ArrowParser("Arrow", ()))


def _pack_batches(
    batches: Iterable[Any], source: str, fields: Sequence[str] | None, count_earlier_rows: Callable[[], int]
) -> Iterator[bytes]:
    """Pack these fields of the batches into Arrow streams of about PART_BYTES, for `ArrowParser`."""
    with _using_pyarrow(source) as pa:
        held: list[Any] = []
        size = rows = 0
        for whole in batches:
            for batch in _small_slices(_storable_columns(pa, whole, source, fields)):
                if batch.nbytes > MAX_RECORD_BYTES:
                    raise InputError(f"{source}, row {count_earlier_rows() + rows + 1}: {TOO_LARGE}")
                held.append(batch)
                size += batch.nbytes + len(batch)
                rows += len(batch)
                if size >= PART_BYTES:
                    yield _serialize(pa, held)
                    held, size = [], 0
        if held:
            yield _serialize(pa, held)


def _small_slices(batch: Any) -> Iterator[Any]:
    """Halve a batch until each slice is small, or a single row."""
    if len(batch) > 1 and (batch.nbytes > 2 * _BATCH_BYTES or len(batch) > 4 * BATCH_ROWS):
        yield from _small_slices(batch.slice(0, len(batch) // 2))
        yield from _small_slices(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch


def _serialize(pa: Any, batches: list[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())


def _storable_columns(pa: Any, batch: Any, source: str, fields: Sequence[str] | None) -> Any:
    """A batch of the wanted columns, with dates and decimals as text. Refuses what JSON could not hold."""
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise InputError(f"{source} has two columns of one name, among {listing(names, 40)}")
    wanted = names if fields is None else [name for name in fields if name in names]
    if fields and not wanted:
        raise InputError(f"{source} has no field {listing(fields)}; its fields are {listing(names, 40)}")
    columns = {}
    for name in wanted:
        values = batch.column(name)
        if pa.types.is_dictionary(values.type):  # Otherwise every slice would carry the whole dictionary.
            values = values.dictionary_decode()
        stored_type = _with_dates_as_text(pa, values.type)
        if not _is_json_type(pa, stored_type):
            raise InputError(
                f"{source}: field {name!r} holds {stored_type}, which cannot be stored: leave it out with --fields"
            )
        columns[name] = values if stored_type == values.type else values.cast(stored_type)
    return pa.RecordBatch.from_pydict(columns)


def _with_dates_as_text(pa: Any, arrow_type: Any) -> Any:
    """The type with strings in the place of its dates, times and decimals, at any depth."""
    if pa.types.is_temporal(arrow_type) or pa.types.is_decimal(arrow_type):
        return pa.string()
    old_fields = [arrow_type.field(number) for number in range(arrow_type.num_fields)]
    fields = [field.with_type(_with_dates_as_text(pa, field.type)) for field in old_fields]
    if fields == old_fields or pa.types.is_union(arrow_type):
        return arrow_type
    if pa.types.is_map(arrow_type):
        return pa.map_(*fields[0].type)
    return pa.struct(fields) if pa.types.is_struct(arrow_type) else pa.large_list(fields[0])


def _is_json_type(pa: Any, arrow_type: Any) -> bool:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if pa.types.is_dictionary(arrow_type):
        return _is_json_type(pa, arrow_type.value_type)
    if pa.types.is_nested(arrow_type):
        return all(_is_json_type(pa, arrow_type.field(number).type) for number in range(arrow_type.num_fields))
    is_number = pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)
    return is_number or str(arrow_type) in ("null", "bool", "string", "large_string", "string_view")


def stored_label_names(schema: Any) -> LabelNames:
    """The names that Hugging Face stored in a table's schema for its int labels."""
    try:
        found = class_label_names(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError, AttributeError):  # Another tool wrote the table.
        return {}
    # Other tools carry the metadata along when they drop a column or turn its ids into strings.
    item_types = {field.name: str(getattr(field.type, "value_type", field.type)) for field in schema}
    return {name: found[name] for name in found if item_types.get(name, "").startswith(("int", "uint"))}


def class_label_names(features: Mapping[str, Any]) -> LabelNames:
    """The names of each ClassLabel, or list of them, among Hugging Face features or their JSON form."""
    found = {}
    for column, feature in features.items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        item = _attribute(feature, "feature") or feature
        names = _attribute(item, "names")
        if isinstance(names, list) and set(map(type, names)) == {str}:
            unique: dict[str, int] = {}  # A name that is repeated gets its id added.
            found[column] = tuple(
                name if unique.setdefault(name, number) == number else f"{name} ({number})"
                for number, name in enumerate(names)
            )
    return found


def _attribute(feature: Any, name: str) -> Any:
    return feature.get(name) if isinstance(feature, dict) else getattr(feature, name, None)

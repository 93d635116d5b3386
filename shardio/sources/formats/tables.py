"""Parquet and Arrow, from files or from a Hugging Face dataset.

A file is read in sections, each of which can be read without the others. Its record batches are packed into parts as
Arrow streams, so that the slow step of making Python values is left to the workers.
"""

import json
import struct
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, ClassVar, NamedTuple

from shardio.errors import InputError, ShardError, listing
from shardio.sources.content import Content, read_chunks
from shardio.sources.formats.base import Fit, InputFormat, ReadContext
from shardio.sources.parts import (
    MAX_RECORD_BYTES,
    PART_BYTES,
    TOO_LARGE,
    DataPart,
    LabelNames,
    LazyPart,
    Parser,
    Place,
    Records,
    group_into_runs,
)
from shardio.storage.listing import SourceFile

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 1024
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"
_MIN_FOOTER_BYTES = 24
_JOINED = "holds more after the end of a table, as when files are joined with cat: give each table as its own file"


class _TableFormat(InputFormat):
    """What Parquet and Arrow have in common."""

    family = "parquet"
    is_binary = True
    needs_survey = True
    signatures: ClassVar[tuple[bytes, ...]]

    def fits(self, content: Content) -> Fit:
        return Fit.of(content.sample.startswith(self.signatures))

    def parser(self, content: Content, context: ReadContext) -> Parser:
        return ArrowParser()

    def label_names(self, content: Content) -> LabelNames:
        with _open_table(content) as table:
            return table.label_names()

    def split(self, content: Content, context: ReadContext) -> Iterator[DataPart]:
        with _open_table(content) as table:
            _check_label_names(table, context)
            for section in table.sections():
                yield from table.parts(section, context.options.fields)

    def split_unread(self, content: Content, context: ReadContext) -> Iterator[LazyPart]:
        with _open_table(content) as table:
            _check_label_names(table, context)
            sections = table.sections()
        for section in sections:
            split = partial(_split_section, content.file, section, context.options.fields)
            yield LazyPart(section.size, split, continues=section.groups.start > 0)


class ParquetFormat(_TableFormat):
    """Parquet files."""

    name = "parquet"
    title = "Parquet"
    suffixes = (".parquet", ".pq")
    signatures = (b"PAR1\x15", b"PAR1\x00")


class ArrowFormat(_TableFormat):
    """Arrow files and Arrow streams."""

    name = "arrow"
    title = "Arrow"
    suffixes = (".arrow", ".arrows", ".feather")
    signatures = (b"ARROW1\0", b"\xff\xff\xff\xff")


# Reading a file a section at a time


class _RowRange(NamedTuple):
    """Neighbouring row groups of Parquet, or record batches of Arrow, and their size as stored."""

    groups: range
    size: int


class _Group(NamedTuple):
    """What a footer tells of one row group or record batch."""

    end: int  # About where it ends in the file, and never past that.
    stored_size: int
    unpacked_size: int


class _Table(ABC):
    """An open table. It uses no threads, because workers are forked from this process."""

    compression_ratio = 1  # A guess, for the progress bar.

    def __init__(self, file: IO[bytes], name: str, reader: Any, schema: Any) -> None:
        self.file, self.name, self.reader, self.schema = file, name, reader, schema

    @abstractmethod
    def sections(self) -> list[_RowRange]:
        """Sections of about PART_BYTES, or of one group that is larger."""

    @abstractmethod
    def batches(self, groups: range, fields: Sequence[str] | None) -> Iterator[Any]:
        """The record batches of these groups. They may have more columns than `fields`."""

    def parts(self, section: _RowRange, fields: Sequence[str] | None) -> Iterator[DataPart]:
        """Read a section, and pack it into parts."""

        def count_earlier_rows() -> int:
            return sum(map(len, self.batches(range(section.groups.start), fields)))

        remaining = section.size
        pieces = _pack_batches(self.batches(section.groups, fields), self.name, fields, count_earlier_rows)
        for number, data in enumerate(pieces):
            size = min(len(data) // self.compression_ratio, remaining)
            remaining -= size
            yield DataPart(self.name, data, size, number > 0 or section.groups.start > 0, ArrowParser())

    def label_names(self) -> LabelNames:
        """The names that Hugging Face stored for the table's int labels."""
        try:
            found = class_label_names(json.loads(self.schema.metadata[b"huggingface"])["info"]["features"])
        except (TypeError, LookupError, ValueError, AttributeError):  # Another tool wrote the table.
            return {}
        # Other tools carry the metadata along when they drop a column or turn its ids into strings.
        item_types = {field.name: str(getattr(field.type, "value_type", field.type)) for field in self.schema}
        return {name: found[name] for name in found if item_types.get(name, "").startswith(("int", "uint"))}


class _TableWithFooter(_Table):
    """A table that ends in a footer, the footer's size in 4 bytes, and `end_mark`."""

    start_mark: bytes
    end_mark: bytes

    @abstractmethod
    def groups(self) -> Iterable[_Group]:
        """List the groups. The file's position is at the start of the footer."""

    def sections(self) -> list[_RowRange]:
        footer_end = self.file.seek(-4 - len(self.end_mark), 2)
        footer_start = self.file.seek(footer_end - int.from_bytes(self.file.read(4), "little"))
        groups = list(self.groups())
        # Of joined files, pyarrow sees only the last footer. That leaves as many bytes unexplained as came before.
        self._refuse_joined_files(within=footer_start - max((group.end for group in groups), default=0))
        sections = []
        start = stored_size = unpacked_size = 0
        for stop, group in enumerate(groups, 1):
            stored_size += group.stored_size
            unpacked_size += group.unpacked_size
            if unpacked_size >= PART_BYTES or stop == len(groups):
                sections.append(_RowRange(range(start, stop), stored_size))
                start, stored_size, unpacked_size = stop, 0, 0
        return sections

    def _refuse_joined_files(self, within: int) -> None:
        """Search the first bytes for the size of a footer, an end mark and a start mark, in a row."""
        marks = self.end_mark + self.start_mark
        self.file.seek(0)
        window, done = b"", 0
        for chunk in read_chunks(self.file):
            window = window[-len(marks) - 4 :] + chunk
            done += len(chunk)
            at = window.find(marks, 4)
            while at > 0:
                if _MIN_FOOTER_BYTES <= int.from_bytes(window[at - 4 : at], "little") < done:
                    raise InputError(f"{self.name} {_JOINED}")
                at = window.find(marks, at + 1)
            if done > within + len(marks):
                break


class _ParquetFile(_TableWithFooter):
    """A Parquet file, read in batches of about _BATCH_BYTES."""

    start_mark, end_mark = b"PAR1\x15", b"PAR1"
    compression_ratio = 8

    def groups(self) -> Iterator[_Group]:
        end = 0
        for group in map(self.reader.metadata.row_group, range(self.reader.num_row_groups)):
            size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
            end += size
            yield _Group(end, size, group.total_byte_size)

    def batches(self, groups: range, fields: Sequence[str] | None) -> Iterator[Any]:
        columns = [name for name in fields or () if name in self.schema.names] or None
        for number in groups:
            group = self.reader.metadata.row_group(number)
            values = sum(group.column(column).num_values for column in range(group.num_columns))
            rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 8 * values, 1)
            yield from self.reader.iter_batches(min(max(rows, 1), _BATCH_ROWS), [number], columns, use_threads=False)


class _ArrowFile(_TableWithFooter):
    """An Arrow file, also known as Feather."""

    start_mark, end_mark = b"ARROW1\0\0", b"ARROW1"

    def groups(self) -> Iterator[_Group]:
        """Read the list of batches from the footer's flatbuffer, which pyarrow has checked but does not show."""
        footer = self.file.read()
        (root,) = struct.unpack_from("<I", footer)
        vtable = root - struct.unpack_from("<i", footer, root)[0]
        vtable_size, batches_field = struct.unpack_from("<H8xH", footer, vtable)
        if vtable_size <= 10 or not batches_field:
            return
        vector = root + batches_field + struct.unpack_from("<I", footer, root + batches_field)[0]
        (count,) = struct.unpack_from("<I", footer, vector)
        for offset, header, body in struct.iter_unpack("<qi4xq", footer[vector + 4 : vector + 4 + 24 * count]):
            yield _Group(offset + header + body, header + body, header + body)

    def batches(self, groups: range, fields: Sequence[str] | None) -> Iterator[Any]:
        return map(self.reader.get_batch, groups)


class _ArrowStream(_Table):
    """An Arrow stream. It has no footer, so it is one section of one group."""

    def sections(self) -> list[_RowRange]:
        position = self.file.tell()
        size = self.file.seek(0, 2)
        self.file.seek(position)
        return [_RowRange(range(1), size)]

    def batches(self, groups: range, fields: Sequence[str] | None) -> Iterator[Any]:
        if not groups:
            return
        batch_end = self.file.tell()
        for batch in self.reader:
            batch_end = self.file.tell()
            yield batch
        # pyarrow ends quietly at a cut between two batches, and at the first end marker.
        self.file.seek(max(batch_end, self.file.tell() - len(_STREAM_END)))
        if self.file.read(len(_STREAM_END)) != _STREAM_END:
            raise InputError(f"{self.name}: the table is damaged or cut short: the Arrow stream has no end marker")
        if any(chunk.strip(b"\0") for chunk in read_chunks(self.file)):
            raise InputError(f"{self.name} {_JOINED}")


@contextmanager
def _open_table(content: Content) -> Iterator[_Table]:
    with _using_pyarrow(content.name) as pa, ExitStack() as stack:
        file: IO[bytes] = content.stream
        if not content.is_plain:  # The footer is at the end, so a stream goes to disk first.
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(content.chunks())
        yield _read_table(pa, file, content.name)


def _read_table(pa: Any, file: IO[bytes], name: str) -> _Table:
    """Open a seekable file as the kind of table that its first bytes show."""
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    if start.startswith(b"PAR1"):
        reader = pa.parquet.ParquetFile(
            file, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        return _ParquetFile(file, name, reader, reader.schema_arrow)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if start == b"ARROW1":
        reader = pa.ipc.open_file(file, options=options)
        return _ArrowFile(file, name, reader, reader.schema)
    reader = pa.ipc.open_stream(file, options=options)
    return _ArrowStream(file, name, reader, reader.schema)


def _split_section(file: SourceFile, section: _RowRange, fields: Sequence[str] | None) -> Iterator[DataPart]:
    with file.open() as stream, _using_pyarrow(file.path) as pa:
        yield from _read_table(pa, stream, file.path).parts(section, fields)


def _check_label_names(table: _Table, context: ReadContext) -> None:
    """The dataset will name its int labels as the first table does, so this one must not name them otherwise."""
    fields = context.options.fields
    for column, names in table.label_names().items():
        if context.labels and (fields is None or column in fields) and context.labels.get(column) != names:
            raise InputError(
                f"{table.name} names the labels of {column!r} {listing(names)}, "
                f"but the first table has {listing(context.labels.get(column, ()))}"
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
    """Gives each row of an Arrow stream as a record."""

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


def hugging_face_parts(dataset: Any, source: str, fields: Sequence[str] | None) -> Iterator[DataPart]:
    """The parts of a `datasets.Dataset`. Taking its Arrow batches is far faster than iterating over it."""
    tables = dataset.with_format("arrow").iter(_BATCH_ROWS)
    batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
    for number, data in enumerate(_pack_batches(batches, source, fields, count_earlier_rows=lambda: 0)):
        yield DataPart(source, data, len(data), number > 0, ArrowParser())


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
    if len(batch) > 1 and (batch.nbytes > 2 * _BATCH_BYTES or len(batch) > 4 * _BATCH_ROWS):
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

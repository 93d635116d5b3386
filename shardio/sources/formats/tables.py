"""Parquet and Arrow files. They are split into sections that can each be read without the others."""

import json
import struct
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, ClassVar, NamedTuple

from shardio.errors import InputError, listing
from shardio.sources.arrow_rows import (
    BATCH_BYTES,
    BATCH_ROWS,
    ArrowParser,
    class_label_names,
    pack_batches,
    using_pyarrow,
)
from shardio.sources.content import Content, read_chunks
from shardio.sources.formats.base import Fit, InputFormat, ReadContext
from shardio.sources.parts import PART_BYTES, DataPart, LabelNames, LazyPart, Parser
from shardio.storage.listing import SourceFile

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


class _Section(NamedTuple):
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
    def sections(self) -> list[_Section]:
        """Sections of about PART_BYTES, or of one group that is larger."""

    @abstractmethod
    def batches(self, groups: range, fields: Sequence[str] | None) -> Iterator[Any]:
        """The record batches of these groups. They may have more columns than `fields`."""

    def parts(self, section: _Section, fields: Sequence[str] | None) -> Iterator[DataPart]:
        def count_earlier_rows() -> int:
            return sum(map(len, self.batches(range(section.groups.start), fields)))

        remaining = section.size
        pieces = pack_batches(self.batches(section.groups, fields), self.name, fields, count_earlier_rows)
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

    def sections(self) -> list[_Section]:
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
                sections.append(_Section(range(start, stop), stored_size))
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
    """A Parquet file, read in batches of about BATCH_BYTES."""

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
            rows = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 8 * values, 1)
            yield from self.reader.iter_batches(min(max(rows, 1), BATCH_ROWS), [number], columns, use_threads=False)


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

    def sections(self) -> list[_Section]:
        position = self.file.tell()
        size = self.file.seek(0, 2)
        self.file.seek(position)
        return [_Section(range(1), size)]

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
    with using_pyarrow(content.name) as pa, ExitStack() as stack:
        file: IO[bytes] = content.stream
        if not content.is_plain:  # The footer is at the end, so a stream goes to disk first.
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(content.chunks())
        yield _read_table(pa, file, content.name)


def _read_table(pa: Any, file: IO[bytes], name: str) -> _Table:
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    if start.startswith(b"PAR1"):
        reader = pa.parquet.ParquetFile(
            file, buffer_size=BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        return _ParquetFile(file, name, reader, reader.schema_arrow)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if start == b"ARROW1":
        reader = pa.ipc.open_file(file, options=options)
        return _ArrowFile(file, name, reader, reader.schema)
    reader = pa.ipc.open_stream(file, options=options)
    return _ArrowStream(file, name, reader, reader.schema)


def _split_section(file: SourceFile, section: _Section, fields: Sequence[str] | None) -> Iterator[DataPart]:
    with file.open() as stream, using_pyarrow(file.path) as pa:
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

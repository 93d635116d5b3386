"""Parquet and Arrow files, as sections that can each be read without the others."""

import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import IOBase
from typing import Any, BinaryIO, NamedTuple

from shardio.errors import InputError, listing
from shardio.sources import files
from shardio.sources.parts import PART_BYTES
from shardio.sources.tables import BATCH_BYTES, BATCH_ROWS, LabelNames, arrow, cut_batches, schema_labels

_STREAM_END, _LEAST_FOOTER = b"\xff\xff\xff\xff\0\0\0\0", 24
_JOINED = "holds more after the end of a table, as when files are joined with cat: give each table as its own file"


class Section(NamedTuple):
    groups: range  # row groups of Parquet, or record batches of Arrow
    size: int  # as stored


class Table:
    """Threads are off because workers are forked from this process."""

    def __init__(self, pa: Any, file: BinaryIO, format: str, name: str) -> None:
        self._file, self._name = file, name
        file.seek(0)
        self._kind = format if format == "parquet" or file.read(6) == b"ARROW1" else "stream"
        file.seek(0)
        if format == "parquet":
            self._reader = pa.parquet.ParquetFile(
                file, buffer_size=BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        else:
            start = pa.ipc.open_stream if self._kind == "stream" else pa.ipc.open_file
            self._reader = start(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        self.labels = schema_labels(self._reader.schema_arrow if format == "parquet" else self._reader.schema)

    def sections(self) -> list[Section]:
        """Of about PART_BYTES or one group, told from the footer. An Arrow stream has none, and is one section."""
        if self._kind == "stream":
            here = self._file.tell()
            size = self._file.seek(0, 2)
            self._file.seek(here)
            return [Section(range(1), size)]
        magic = b"PAR1" if self._kind == "parquet" else b"ARROW1"
        end = self._file.seek(-4 - len(magic), 2)
        footer = self._file.seek(end - int.from_bytes(self._file.read(4), "little"))
        groups = list(_row_groups(self._reader.metadata) if magic == b"PAR1" else _blocks(self._file.read()))
        # Of joined files pyarrow sees the last footer, whose offsets leave as many bytes unexplained as came before.
        self._refuse_seam(magic, footer - max((stop for stop, _, _ in groups), default=0))
        found = []
        start = size = weight = 0
        for number, (_, stored, unpacked) in enumerate(groups, 1):
            size, weight = size + stored, weight + unpacked
            if weight >= PART_BYTES or number == len(groups):
                found.append(Section(range(start, number), size))
                start, size, weight = number, 0, 0
        return found

    def check_labels(self, fields: Sequence[str] | None, labels: LabelNames) -> None:
        """`labels` are the names that the dataset will give to ints, so the file must not have others."""
        for column, names in self.labels.items():
            if (fields is None or column in fields) and labels.get(column, None if labels else names) != names:
                raise InputError(
                    f"{self._name} names the labels of {column!r} {listing(names)}, "
                    f"but the first table has {listing(labels.get(column, ()))}"
                )

    def cut(self, groups: range, fields: Sequence[str] | None) -> Iterator[bytes]:
        earlier = map(len, self._batches(range(groups.start), fields))
        return cut_batches(self._batches(groups, fields), self._name, fields, lambda: sum(earlier))

    def _batches(self, groups: range, fields: Sequence[str] | None) -> Iterator[Any]:
        for number in groups:
            if self._kind == "parquet":
                yield from _parquet_batches(self._reader, number, fields)
            elif self._kind == "stream":
                yield from _stream_batches(self._reader, self._file, self._name)
            else:
                yield self._reader.get_batch(number)

    def _refuse_seam(self, magic: bytes, within: int) -> None:
        """Where two files meet, the size of a footer comes before the marks of an end and of a start."""
        seam = 2 * magic + (b"\x15" if magic == b"PAR1" else b"\0\0")
        self._file.seek(0)
        data, done = b"", 0
        for chunk in files.chunks(self._file):
            data, at, done = data[-len(seam) - 4 :] + chunk, 3, done + len(chunk)
            while (at := data.find(seam, at + 1)) > 0:
                if _LEAST_FOOTER <= int.from_bytes(data[at - 4 : at], "little") < done:
                    raise InputError(f"{self._name} {_JOINED}")
            if done > within + len(seam):
                break


@contextmanager
def opened(source: BinaryIO | Iterable[bytes], format: str, name: str) -> Iterator[Table]:
    with arrow(name) as pa, ExitStack() as stack:
        file: Any = source
        if not isinstance(source, IOBase):  # a table's index is at its end, so a stream goes to disk first
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(source)
        yield Table(pa, file, format, name)


def _row_groups(metadata: Any) -> Iterator[tuple[int, int, int]]:
    """About where each ends, and never past it; its bytes as stored; and its bytes decompressed."""
    end = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        stored = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        end += stored
        yield end, stored, group.total_byte_size


def _blocks(footer: bytes) -> Iterator[tuple[int, int, int]]:
    """The same for an Arrow file. pyarrow has checked this flatbuffer, but does not show its list of batches."""
    (root,) = struct.unpack_from("<I", footer)
    fields = root - struct.unpack_from("<i", footer, root)[0]
    length, slot = struct.unpack_from("<H8xH", footer, fields)
    if length > 10 and slot:
        start = root + slot + struct.unpack_from("<I", footer, root + slot)[0]
        (count,) = struct.unpack_from("<I", footer, start)
        for offset, header, body in struct.iter_unpack("<qi4xq", footer[start + 4 : start + 4 + 24 * count]):
            yield offset + header + body, header + body, header + body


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


def _parquet_batches(table: Any, number: int, fields: Sequence[str] | None) -> Iterator[Any]:
    columns = [name for name in fields or () if name in table.schema_arrow.names] or None
    group = table.metadata.row_group(number)
    values = sum(group.column(column).num_values for column in range(group.num_columns))
    rows = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 8 * values, 1)
    yield from table.iter_batches(min(max(rows, 1), BATCH_ROWS), [number], columns, use_threads=False)

"""Cut one input file into parts of whole records."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from shardio.errors import InputError
from shardio.sources import conll, detect, files, tables
from shardio.sources.base import MAX_RECORD, PART_BYTES, TOO_LARGE, Records, in_runs
from shardio.sources.compression import decompressed
from shardio.sources.encoding import recoded
from shardio.sources.files import File
from shardio.sources.jsondocs import JsonDocuments
from shardio.sources.jsonl import JsonLines
from shardio.sources.options import SourceOptions
from shardio.sources.text import Text

_OVERLAP = 100  # bytes: more than any record's end takes


class Parser(Protocol):
    """A frozen dataclass, whose repr holds all that decides its records."""

    def parse(self, data: bytes, source: str) -> Iterator[Records]: ...


@dataclass(frozen=True)
class FileRange:
    """Whole records of a plain file, which the worker reads for itself."""

    file: File
    start: int
    size: int
    parser: Parser

    @property
    def continues(self) -> bool:
        return self.start > 0

    def key(self) -> str:
        return repr(self)

    def read(self) -> Iterator[Records]:
        return _parse(self.parser, self.file.read(self.start, self.size), self.file.name)


@dataclass(frozen=True)
class Piece:
    """Whole records of a stream, which can be read only from its start."""

    name: str
    data: bytes
    size: int
    continues: bool
    parser: Parser

    def key(self) -> str:
        return repr((self.name, self.continues, self.parser, hashlib.sha256(self.data).hexdigest()))

    def read(self) -> Iterator[Records]:
        return _parse(self.parser, self.data, self.name)


@dataclass(frozen=True)
class Content:
    """A file under its compression and encoding."""

    format: str
    head: bytes
    chunks: Iterator[bytes]
    plain: bool  # whether offsets in the content are offsets in the file

    @classmethod
    def of(cls, file: File, stream: BinaryIO, options: SourceOptions) -> "Content":
        head, chunks, plain = decompressed(files.chunks(stream), file.name)
        plain &= file.size is not None
        if table := detect.binary_format(head, file.name):
            if options.format not in (None, *detect.TABLES):
                raise detect.Foreign(f"{file.name} is {table}, not {options.format}: leave out --format")
            return cls(table, head, chunks, plain)
        if options.format in detect.TABLES:
            raise detect.Foreign(f"{file.name} is not {options.format}: leave out --format")
        head, chunks, same = recoded(head, chunks, file.name, options.encoding)
        return cls(detect.text_format(head, file.name, options.format), head, chunks, plain and same)


def split(file: File, options: SourceOptions, labels: tables.LabelNames) -> Iterator[FileRange | Piece]:
    """Files and streams are cut at the same places, so both give the same dataset."""
    with file.open() as stream:
        content = Content.of(file, stream, options)
        if options.eos is not None and content.format != "text":
            raise InputError(f"{file.name} is read as {content.format}, and --eos is only for --format text")
        parser: Parser
        if content.format in detect.TABLES:
            source = stream if content.plain else content.chunks
            parser, cut = tables.Rows(), tables.cut_file(source, content.format, file.name, options.fields, labels)
        elif content.format == "json":
            start = content.head.strip()
            parser = JsonDocuments("record" if b"[" in start[:4] and b"\n" not in start else "line")
            cut = _checked(parser.cut(content.chunks), file.name)
        else:
            parser = lines = _line_parser(content, options)
            if content.plain:
                yield from (FileRange(file, *span, parser) for span in _spans(file, stream, lines.record_end))
                return
            cut = _checked(_cut(content.chunks, lines.record_end), file.name)
        done = 0
        for number, data in enumerate(cut):
            size = len(data) if file.size is None else max(stream.tell() - done, 0)
            if content.format == "parquet" and file.size:  # it is read from its end first
                size = min(len(data) // 8, file.size - done)
            done += size
            yield Piece(file.name, data, size, number > 0, parser)


def _parse(parser: Parser, data: bytes, name: str) -> Iterator[Records]:
    """A tiny compressed file can hold a billion blank lines, which must not be visited one by one."""
    return in_runs([], data.count(b"\n")) if data.isspace() else parser.parse(data, name)


def _line_parser(content: Content, options: SourceOptions) -> JsonLines | Text | conll.Conll | conll.Conllu:
    if content.format == "jsonl":
        return JsonLines()
    if content.format == "text":
        return Text(options.eos)
    usual = [name for name in ("token", "tag") if name not in options.rename.values()]
    fields = options.fields or tuple(dict.fromkeys([*usual, *options.rename]))
    return (conll.Conll if content.format == "conll" else conll.Conllu).learn(detect.head_lines(content.head), fields)


def _cut(chunks: Iterator[bytes], record_end: re.Pattern[bytes]) -> Iterator[bytes | int]:
    """Pieces of whole records. An int instead is the line in the next piece of a record over the limit."""
    held = bytearray()
    for chunk in chunks:
        searched = len(held)
        held += chunk
        while match := record_end.search(held, max(PART_BYTES, searched - _OVERLAP)):
            stop, searched = match.end(), 0
            yield bytes(held[:stop])
            del held[:stop]
        if len(held) > PART_BYTES + MAX_RECORD:
            yield 1 + held.count(b"\n", 0, PART_BYTES)
            return
    yield bytes(held)


def _checked(cut: Iterator[bytes | int], name: str) -> Iterator[bytes]:
    lines = 0
    for data in cut:
        if isinstance(data, int):
            raise InputError(f"{name}, line {lines + data}: {TOO_LARGE}")
        lines += data.count(b"\n")
        if data:
            yield data


def _spans(file: File, stream: BinaryIO, record_end: re.Pattern[bytes]) -> Iterator[tuple[int, int]]:
    """The start and size of each piece that `_cut` would give, found by reading only around the cuts."""
    start, size = 0, file.size or 0
    while start < size:
        stop, tail = stream.seek(start + PART_BYTES), b""
        for chunk in files.chunks(stream):
            stop, tail = stop + len(chunk), tail[-_OVERLAP:] + chunk
            if match := record_end.search(tail):
                stop -= len(tail) - match.end()
                break
            if stop - start > PART_BYTES + MAX_RECORD:
                before = (file.read(offset, min(PART_BYTES, start - offset)) for offset in range(0, start, PART_BYTES))
                line = 1 + sum(data.count(b"\n") for data in before) + file.read(start, PART_BYTES).count(b"\n")
                raise InputError(f"{file.name}, line {line}: {TOO_LARGE}")
        yield start, min(stop, size) - start
        start = stop

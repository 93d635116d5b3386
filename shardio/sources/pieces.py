"""Cut one input file into parts of whole records."""

import codecs
import hashlib
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO, Protocol

from shardio.errors import InputError
from shardio.sources import conll, detect, files, tables
from shardio.sources.base import MAX_RECORD, PART_BYTES, TOO_LARGE, Records, in_runs
from shardio.sources.compression import HEAD, decompressed
from shardio.sources.encoding import recoded
from shardio.sources.files import File
from shardio.sources.jsondocs import JsonDocuments
from shardio.sources.jsonl import JsonLines
from shardio.sources.options import SourceOptions
from shardio.sources.text import Text

_OVERLAP = 100  # bytes: more than any record's end takes
_LONG_LINE = 32 << 20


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
        format = detect.text_format(head, file.name, options.format)
        if format == "json" and head.removeprefix(codecs.BOM_UTF8).lstrip()[:1] == b"{" and b"\n" not in head.strip():
            format, chunks = _by_first_line(chunks)
        return cls(format, head, chunks, plain and same)


def _by_first_line(chunks: Iterator[bytes]) -> tuple[str, Iterator[bytes]]:
    """JSON or JSONL, for a file whose first line outruns its head, and the chunks as they were."""
    taken: list[bytes] = []
    size, ended = 0, False
    for chunk in chunks:
        taken.append(chunk)
        if ended or (size := size + len(chunk)) > _LONG_LINE:
            break
        ended = b"\n" in (chunk if len(taken) > 1 else chunk.lstrip())
    first, _, rest = b"".join(taken).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    return "jsonl" if rest.strip() and detect.is_object(first) else "json", chain(taken, chunks)


def split(
    file: File, options: SourceOptions, labels: tables.LabelNames, usual: conll.Conll | None = None
) -> Iterator[FileRange | Piece]:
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
            parser = lines = line_parser(content, options, usual)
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


def line_parser(
    content: Content, options: SourceOptions, usual: conll.Conll | None
) -> JsonLines | Text | conll.Conll | conll.Conllu:
    if content.format == "jsonl":
        return JsonLines()
    if content.format == "text":
        return Text(options.eos)
    given = [name for name in ("token", "tag") if name not in options.rename.values()]
    fields = options.fields or tuple(dict.fromkeys([*given, *options.rename]))
    lines = detect.head_lines(content.head)
    if content.format == "conllu":
        return conll.Conllu.learn(lines, fields)
    return conll.Conll.learn(lines, fields).among(usual if len(content.head) < HEAD else None, lines)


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
            yield _last_record_line(bytes(held[: PART_BYTES + _OVERLAP]), record_end)
            return
    yield bytes(held)


def _last_record_line(data: bytes, record_end: re.Pattern[bytes]) -> int:
    ends = deque(record_end.finditer(data), maxlen=1)
    record = data[ends[0].end() if ends else 0 :].lstrip()
    return 1 + data.count(b"\n", 0, len(data) - len(record))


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
                line = sum(data.count(b"\n") for data in before)
                line += _last_record_line(file.read(start, PART_BYTES + _OVERLAP), record_end)
                raise InputError(f"{file.name}, line {line}: {TOO_LARGE}")
        yield start, min(stop, size) - start
        start = stop

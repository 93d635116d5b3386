"""Cut one input file into parts of whole records."""

import codecs
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import BinaryIO, Protocol

from shardio.errors import InputError
from shardio.sources import cuts, detect, files, tablefiles, tables
from shardio.sources.compression import HEAD, SUFFIXES, decompressed
from shardio.sources.conll import Conll
from shardio.sources.conllu import Conllu
from shardio.sources.encoding import recoded
from shardio.sources.files import File
from shardio.sources.jsondocs import JsonDocuments
from shardio.sources.jsonl import JsonLines
from shardio.sources.options import SourceOptions
from shardio.sources.parts import PART_BYTES, Records, Uncut, group_into_runs
from shardio.sources.text import Text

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
class Context:
    """What decides a file's records, apart from its own bytes."""

    options: SourceOptions
    labels: tables.LabelNames  # the names that the first table has for its int labels
    usual: Conll | None = None  # the dialect of the CoNLL files around it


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


def split(file: File, context: Context) -> Iterator[FileRange | Piece]:
    """Files and streams are cut at the same places, so both give the same dataset."""
    with file.open() as stream:
        yield from _split(file, stream, Content.of(file, stream, context.options), context)


def described(file: File, context: Context) -> Iterator[FileRange | Piece | Uncut]:
    """Tasks that give the parts of `split` between them, found with no more than a head, a footer and probes."""
    options = context.options
    if (file.size or 0) > PART_BYTES and not file.path.lower().endswith(SUFFIXES):
        with file.open() as stream:
            content = Content.of(file, stream, options)
            if content.plain and content.format in detect.TABLES and options.eos is None:
                with tablefiles.opened(stream, content.format, file.name) as table:
                    table.check_labels(options.fields, context.labels)
                    sections = table.sections()
                for section in sections:
                    cut = partial(_read_section, file, content.format, section, options.fields)
                    yield Uncut(section.size, cut, section.groups.start > 0)
                return
            if content.plain and content.format != "json":
                yield from _split(file, stream, content, context)
                return
    yield Uncut(file.size or 0, partial(split, file, context))


def _split(file: File, stream: BinaryIO, content: Content, context: Context) -> Iterator[FileRange | Piece]:
    options = context.options
    if options.eos is not None and content.format != "text":
        raise InputError(f"{file.name} is read as {content.format}, and --eos is only for --format text")
    parser: Parser
    cut: Iterator[bytes]
    if content.format in detect.TABLES:
        with tablefiles.opened(stream if content.plain else content.chunks, content.format, file.name) as table:
            table.check_labels(options.fields, context.labels)
            for section in table.sections():
                yield from _section(file, table, content.format, section, options.fields)
        return
    if content.format == "json":
        start = content.head.strip()
        parser = JsonDocuments("record" if b"[" in start[:4] and b"\n" not in start else "line")
        cut = cuts.checked(parser.cut(content.chunks), file.name)
    else:
        parser = lines = line_parser(content, options, context.usual)
        if content.plain:
            yield from (FileRange(file, *span, parser) for span in cuts.spans(file, stream, lines.record_end))
            return
        cut = cuts.checked(cuts.cut(content.chunks, lines.record_end), file.name)
    done = 0
    for number, data in enumerate(cut):
        size = len(data) if file.size is None else max(stream.tell() - done, 0)
        done += size
        yield Piece(file.name, data, size, number > 0, parser)


def _read_section(
    file: File, format: str, section: tablefiles.Section, fields: Sequence[str] | None
) -> Iterator[Piece]:
    with file.open() as stream, tablefiles.opened(stream, format, file.name) as table:
        yield from _section(file, table, format, section, fields)


def _section(
    file: File, table: tablefiles.Table, format: str, section: tablefiles.Section, fields: Sequence[str] | None
) -> Iterator[Piece]:
    left = section.size
    for number, data in enumerate(table.cut(section.groups, fields), section.groups.start):
        size = min(len(data) // (8 if format == "parquet" else 1), left)  # a guess, for the progress bar
        left -= size
        yield Piece(file.name, data, size, number > 0, tables.Rows())


def _parse(parser: Parser, data: bytes, name: str) -> Iterator[Records]:
    """A tiny compressed file can hold a billion blank lines, which must not be visited one by one."""
    return group_into_runs([], data.count(b"\n")) if data.isspace() else parser.parse(data, name)


def line_parser(content: Content, options: SourceOptions, usual: Conll | None) -> JsonLines | Text | Conll | Conllu:
    if content.format == "jsonl":
        return JsonLines()
    if content.format == "text":
        return Text(options.eos)
    given = [name for name in ("token", "tag") if name not in options.rename.values()]
    fields = options.fields or tuple(dict.fromkeys([*given, *options.rename]))
    lines = detect.head_lines(content.head)
    if content.format == "conllu":
        return Conllu.learn(lines, fields)
    return Conll.learn(lines, fields).among(usual if len(content.head) < HEAD else None, lines)

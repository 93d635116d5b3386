"""The interface of an input format, and the splitting that all formats made of lines share."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from typing import Any, ClassVar

from shardio.errors import InputError
from shardio.sources.content import Content, read_chunks, suffix
from shardio.sources.options import SourceOptions
from shardio.sources.parts import (
    MAX_RECORD_BYTES,
    PART_BYTES,
    TOO_LARGE,
    DataPart,
    LabelNames,
    Parser,
    Part,
    Records,
)
from shardio.storage.listing import SourceFile

EXPORT_ADVICE = "export it as JSONL or Parquet"
_PROBE_BYTES = 16 << 10
_OVERLAP = 100  # No match of a `record_end` is longer than this many bytes.


class UnsupportedFormatError(InputError):
    """A file is in a format that shardio does not read. The message begins with the file's name."""


class AmbiguousFormatError(InputError):
    """Only --format can settle what a file is. The message begins with the file's name."""


def refusal_of_text(content: Content, finding: str, advice: str = EXPORT_ADVICE) -> InputError:
    """The error for text in a layout that shardio does not read. A .txt file may be data even so."""
    error = AmbiguousFormatError if suffix(content.name) == ".txt" else UnsupportedFormatError
    return error(f"{content.name} {finding}, which shardio does not read: {advice}")


class Fit(Enum):
    """How well a sample fits a format."""

    NO = auto()
    MAYBE = auto()  # If no format fits clearly and several may, the user is asked.
    YES = auto()

    @classmethod
    def of(cls, fits: object) -> "Fit":
        """YES or NO."""
        return cls.YES if fits else cls.NO


@dataclass(frozen=True)
class ReadContext:
    """All that decides a file's records, apart from its own bytes."""

    options: SourceOptions
    labels: LabelNames = field(default_factory=dict)  # Those of the first file that has any.
    common_layouts: Mapping[str, Any] = field(default_factory=dict)  # Each format's `common_layout`, by its name.


@dataclass(frozen=True)
class FileRange:
    """A part that is a range of a plain file, which the worker reads for itself."""

    file: SourceFile
    start: int
    size: int
    parser: Parser

    @property
    def continues(self) -> bool:
        return self.start > 0

    def key(self) -> str:
        return repr((self.file.key(), self.start, self.size, self.parser))

    def read(self) -> Iterator[Records]:
        return self.parser.read(self.file.read(self.start, self.size), self.file.path)


class InputFormat(ABC):
    """One input format: how to recognise a file, how to split it into parts, and how to parse those.

    Attributes:
        name: Its name in the registry, and for --format.
        title: Its name in messages.
        suffixes: The suffixes that stand for it. They settle only what the content leaves open.
        family: The name of the format that it is grouped with. With --format, a folder gives all files of that family.
        is_binary: Whether it is recognised and read without being decoded as text.
        reads_any_text: Whether --format may name it for text that does not fit it.
        needs_survey: Whether the first files are opened ahead for `label_names`, `common_layout` and notices.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    family: ClassVar[str]
    is_binary: ClassVar[bool] = False
    reads_any_text: ClassVar[bool] = False
    needs_survey: ClassVar[bool] = False

    @abstractmethod
    def fits(self, content: Content) -> Fit:
        """Judge the content's sample. May refuse a layout that resembles this format and would be misread as it."""

    @abstractmethod
    def parser(self, content: Content, context: ReadContext) -> Parser:
        """The parser for this file's parts, with whatever it learns from the sample."""

    @abstractmethod
    def split(self, content: Content, context: ReadContext) -> Iterator[FileRange | DataPart]:
        """Split the file into parts of whole records, of about PART_BYTES each."""

    def split_unread(self, content: Content, context: ReadContext) -> Iterator[Part] | None:
        """Split a plain file for a cluster, reading next to none of it. None if the format does not allow that."""
        return None

    def variant(self, content: Content) -> "InputFormat":
        """The format to use when --format names this one. It may be a special case that fits the file."""
        return self

    def label_names(self, content: Content) -> LabelNames:
        """The names that the file has for its int labels."""
        return {}

    def common_layout(self, contents: Sequence[Content]) -> object:
        """What several files have in common, for the `parser` of a file that is too short to show its own layout."""
        return None


class LineFormat(InputFormat):
    """A text format whose records end where `record_end` matches.

    A file is cut at the first end of a record after each multiple of PART_BYTES. So no cut depends on the one before,
    and a plain file, which is only probed there, gets the same cuts as a stream of it.
    """

    record_end: ClassVar[re.Pattern[bytes]] = re.compile(b"\n")

    def split(self, content: Content, context: ReadContext) -> Iterator[FileRange | DataPart]:
        parser = self.parser(content, context)
        if content.is_plain:
            return (FileRange(content.file, start, size, parser) for start, size in self._find_ranges(content))
        return data_parts(content, self._cut_stream(content), parser)

    def split_unread(self, content: Content, context: ReadContext) -> Iterator[Part]:
        return self.split(content, context)

    def _cut_stream(self, content: Content) -> Iterator[bytes]:
        held = bytearray()
        target = PART_BYTES  # The next multiple of PART_BYTES, counted from the start of `held`.
        lines = 0
        for chunk in content.chunks():
            searched = len(held)
            held += chunk
            while match := self.record_end.search(held, max(target, searched - _OVERLAP)):
                stop, searched = match.end(), 0
                lines += held.count(b"\n", 0, stop)
                yield bytes(held[:stop])
                del held[:stop]
                target = (target - stop) % PART_BYTES
            if len(held) > target + MAX_RECORD_BYTES:
                raise self._too_large(content, lines, bytes(held[: target + _OVERLAP]))
        yield bytes(held)

    def _find_ranges(self, content: Content) -> Iterator[tuple[int, int]]:
        """The start and size of each piece that `_cut_stream` would give."""
        file, start = content.file, 0
        size = file.size or 0
        targets = range(PART_BYTES, size, PART_BYTES)
        for target, probe in zip(targets, file.probe(targets, _PROBE_BYTES), strict=True):
            if target < start:
                continue
            stop, window = target, b""
            content.stream.seek(target + len(probe))
            for chunk in chain([probe], read_chunks(content.stream)):
                stop += len(chunk)
                window = window[-_OVERLAP:] + chunk
                if match := self.record_end.search(window):
                    stop -= len(window) - match.end()
                    break
                if stop - target > MAX_RECORD_BYTES:
                    earlier = (file.read(at, min(PART_BYTES, start - at)) for at in range(0, start, PART_BYTES))
                    lines = sum(data.count(b"\n") for data in earlier)
                    raise self._too_large(content, lines, file.read(start, target - start + _OVERLAP))
            yield start, stop - start
            start = stop
        if start < size:
            yield start, size - start

    def _too_large(self, content: Content, earlier_lines: int, data: bytes) -> InputError:
        """The error for the record in which `data` ends."""
        last_end = deque(self.record_end.finditer(data), maxlen=1)
        record = data[last_end[0].end() :] if last_end else data
        line = earlier_lines + data.count(b"\n", 0, len(data) - len(record.lstrip())) + 1
        return InputError(f"{content.name}, line {line}: {TOO_LARGE}")


def data_parts(content: Content, pieces: Iterable[bytes], parser: Parser) -> Iterator[DataPart]:
    """Make parts of the successive pieces of a file's content. Each has the size that it took of the file itself."""
    done = 0
    for number, data in enumerate(filter(None, pieces)):
        size = len(data) if content.file.size is None else max(content.stream.tell() - done, 0)
        done += size
        yield DataPart(content.name, data, size, number > 0, parser)

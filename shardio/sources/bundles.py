"""Many small files as one part."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from shardio.errors import InputError
from shardio.sources import detect, tables
from shardio.sources.base import MAX_RECORD, PART_BYTES, Bad, Part, Place, Records, in_runs
from shardio.sources.compression import SUFFIXES
from shardio.sources.conll import FEW_LINES, Conll, Conllu
from shardio.sources.files import File
from shardio.sources.jsonl import parse_value
from shardio.sources.options import SourceOptions
from shardio.sources.pieces import Content, FileRange, Piece, line_parser, split

_SMALL = 1 << 20
_SAMPLE = 100  # files
_LEAST_WEIGHT = 2 << 10  # opening a file takes as long as parsing this much
_Member = File | FileRange | Piece  # a whole file: not yet opened, or already cut into its one piece


@dataclass(frozen=True)
class Bundle:
    members: list[_Member]
    options: SourceOptions
    labels: tables.LabelNames
    usual: Conll | None
    continues = False

    @property
    def size(self) -> int:
        return sum(member.size or 0 for member in self.members)

    def key(self) -> str:
        keys = [member if isinstance(member, File) else member.key() for member in self.members]
        return hashlib.sha256(ascii((keys, self.options, self.labels, self.usual)).encode()).hexdigest()

    def read(self) -> Iterator[Records]:
        return in_runs(self._entries())

    def _entries(self) -> Iterator[tuple[Any, int, Place]]:
        expanded = 0
        for member in self.members:
            if isinstance(member, File) and (entry := self._one_record(member)):
                yield entry
                continue
            first_line = 0
            try:
                parts = split(member, self.options, self.labels, self.usual) if isinstance(member, File) else [member]
                for part in parts:
                    if isinstance(member, File) and (expanded := expanded + _weight(part)) > MAX_RECORD:
                        raise InputError(f"{member.name} is compressed: end its name with .gz, .zst, .bz2 or .xz")
                    lines = 0
                    for run in part.read():
                        places = (run.place(index).after(first_line) for index in range(len(run.records)))
                        yield from zip(run.records, run.sizes, places, strict=True)
                        lines += run.lines
                    first_line += lines
            except detect.Foreign as error:
                if len(self.members) == 1 or not isinstance(member, File):
                    raise
                yield Bad(str(error).removeprefix(member.name).strip()), 0, Place(member.name)  # one of many: skippable

    def _one_record(self, file: File) -> tuple[Any, int, Place] | None:
        """The short way for a file that is one example."""
        options = self.options
        if detect.hint(file.path) != "json" or options.encoding or options.eos or options.format not in (None, "json"):
            return None
        data = file.read()
        if not data.strip():
            return Bad("the file is empty"), 0, Place(file.name)
        if data.startswith(b"{") and isinstance(record := parse_value(data), dict):
            return record, len(data), Place(file.name, 1)
        return None


def bundled(
    found: Iterable[File],
    options: SourceOptions,
    labels: tables.LabelNames,
    note: Callable[[str], None],
) -> Iterator[Part]:
    """The parts of some files: a large file's own, and bundles of the small ones between."""
    said = {""}

    def announce(file: File, parser: object) -> None:
        if isinstance(parser, Conll | Conllu) and parser.notice not in said:
            said.add(parser.notice)
            note(f"{file.name}: {parser.notice}")

    found = iter(found)
    first = list(islice(found, _SAMPLE))
    heads = _conll_heads(first, options)
    usual = _usual_dialect(heads.values())
    for file, content in heads.items():  # here, because workers open the small ones
        announce(file, line_parser(content, options, usual))
    members: list[_Member] = []
    weight = 0
    for file in chain(first, found):
        for member, whole in _members(file, options, labels, usual):
            if not isinstance(member, File):
                announce(file, member.parser)
            if members and (not whole or weight >= PART_BYTES):
                yield _part(members, options, labels, usual)
                members, weight = [], 0
            if whole:
                members.append(member)
                weight += max(_weight(member), _LEAST_WEIGHT)
            else:
                yield _part([member], options, labels, usual)
    if members:
        yield _part(members, options, labels, usual)


def _conll_heads(found: list[File], options: SourceOptions) -> dict[File, Content]:
    heads = {}
    for file in found:
        if file.size and detect.hint(file.path) in (None, "conll", "conllu"):
            with suppress(InputError), file.open() as stream:  # a fault is reported when the file's turn comes
                if (content := Content.of(file, stream, options)).format in ("conll", "conllu"):
                    heads[file] = replace(content, chunks=iter(()))
    return heads


def _usual_dialect(heads: Iterable[Content]) -> Conll | None:
    """That of some CoNLL files taken as one."""
    starts = [detect.head_lines(content.head)[:FEW_LINES] for content in heads if content.format == "conll"]
    starts = [lines for lines in starts if not Conll.learn(lines, ()).header]
    return Conll.learn([line for lines in starts for line in (*lines, "")], ()) if len(starts) > 1 else None


def _members(
    file: File, options: SourceOptions, labels: tables.LabelNames, usual: Conll | None
) -> Iterator[tuple[_Member, bool]]:
    """Each with whether it is a whole small file."""
    is_text = detect.hint(file.path) not in (None, *detect.TABLES) and not file.path.lower().endswith(SUFFIXES)
    if is_text and file.size is not None and file.size < _SMALL:  # its size is known, so the worker can open it
        yield file, True
        return
    for part in split(file, options, labels, usual):
        yield part, not part.continues and _weight(part) < _SMALL


def _part(members: list[_Member], options: SourceOptions, labels: tables.LabelNames, usual: Conll | None) -> Part:
    if len(members) == 1 and not isinstance(members[0], File):
        return members[0]
    return Bundle(members, options, labels, usual)


def _weight(member: _Member) -> int:
    return len(member.data) if isinstance(member, Piece) else member.size or 0

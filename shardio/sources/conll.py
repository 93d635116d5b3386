"""One token to a line, and a blank line after each sentence: CoNLL in its dialects, and CoNLL-U."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

from shardio.errors import InputError, listing
from shardio.sources.base import Bad, Place, Records, in_runs
from shardio.sources.encoding import text_lines

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
SPAN_TAG = re.compile(r"O|[BIESLUM][-_]\S+|[BI]")
_BLANK = " \t\r\f\v"  # other whitespace, such as a no-break space, can be a token
_SENTENCE_END = re.compile(rb"\n[ \t\r]{0,64}\n")
_SPACES = re.compile(r"[ \t]+")
_DOCSTART = re.compile(r"-DOCSTART-(?:[ \t]|$)")
_COMMENT = re.compile(r"#(?:[ \t]|begin |end |[\w.]+ = |#+ |#*$)")
_METADATA = re.compile(r"# ?([\w.:-]+(?: \w+)?) =(?: (.*)|$)")
_TOKEN_NAME = re.compile(r"(?i)(?:token|word|form|text)s?")
_TAG_NAME = re.compile(r"(?i)(?:(?:\w+_)?tag|label|ner|u?pos)s?")
_EXTRA_ID = re.compile(r"[0-9]+[-.][0-9]+")  # a range of words, or an empty node


def blocks(lines: Sequence[str]) -> Iterator[range]:
    """The indices of each sentence's lines, comments included."""
    start = 0
    for index, line in enumerate([*lines, ""]):
        if not line.strip(_BLANK) or (line[0] == "-" and _DOCSTART.match(line)):
            if start < index:
                yield range(start, index)
            start = index + 1


def cells(line: str, tabs: bool) -> list[str]:
    if not tabs:
        found = line.strip(_BLANK).split(" ")
        return _SPACES.split(line.strip(_BLANK)) if "" in found or "\t" in line else found
    found = line.rstrip(_BLANK).split("\t")
    return [cell.strip(" ") or cell for cell in found] if " " in line else found


@dataclass(frozen=True)
class Conll:
    tabs: bool  # or else spaces
    width: int
    token: int  # its column: the second, where the first numbers the tokens
    tag: int
    header: str | None  # a first row that names the columns
    fields: tuple[str, ...]
    record_end: ClassVar = _SENTENCE_END

    @classmethod
    def learn(cls, lines: Sequence[str], fields: tuple[str, ...]) -> "Conll":
        """The dialect that most of these lines are in."""
        sentences = sample(lines)
        rows = [line for sentence in sentences for line in sentence]
        tabs = 2 * sum("\t" in line.strip(_BLANK) or line[0] == "\t" for line in rows) >= len(rows)
        widths = Counter(len(cells(line, tabs)) for line in rows)
        width = max(widths, key=lambda width: (widths[width], width > 1, -width), default=2)
        names = cells(rows[0], tabs) if rows else []
        token = [column for column, name in enumerate(names) if _TOKEN_NAME.fullmatch(name)]
        tag = [column for column, name in enumerate(names) if _TAG_NAME.fullmatch(name)]
        if token and tag and len(names) >= width:  # rows may end in empty cells, which are not counted
            return cls(tabs, max(width, token[0] + 1, tag[-1] + 1), token[0], tag[-1], rows[0], fields)
        firsts = [[cells(line, tabs)[0] for line in sentence] for sentence in sentences]
        counting = sum(found in (_count(0, len(found)), _count(1, len(found))) for found in firsts)
        numbered = width > 2 and 2 * counting > len(firsts) and len(rows) > len(firsts)
        return cls(tabs, width, int(numbered), width - 1, None, fields)

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        known = {"token": self.token} | ({"tag": self.tag} if self.width > 1 else {})
        known |= {f"col{number + 1}": number for number in range(self.width)}
        columns = _choose([name for name in self.fields if name != "tag" or self.width > 1], known, source)
        lines, faults = text_lines(data)
        if self.header:  # joined files repeat it
            lines = ["" if line == self.header else line for line in lines]
        tags = cache(partial(self._tags, lines))  # only odd lines need them
        return _records(lines, faults, source, partial(self._sentence, columns, tags))

    def _sentence(self, columns: dict[str, int], tags: Callable[[], set[str]], lines: list[str]) -> Any:
        rows: list[list[str]] = []
        for below, line in enumerate(lines):
            row = cells(line, self.tabs)
            if line[0] == "#" and self._is_comment(line, row, tags, first=not rows):
                continue
            if len(row) != self.width and not (row := self._mended(line, tags)):
                found, between = len(cells(line, self.tabs)), "tabs" if self.tabs else "spaces"
                return Bad(f"expected {self.width} columns with {between} between, found {found}: {line[:60]!r}", below)
            rows.append(row)
        return {name: [row[column] for row in rows] for name, column in columns.items()} if rows else None

    def _is_comment(self, line: str, row: list[str], tags: Callable[[], set[str]], first: bool) -> bool:
        """Tokens begin with # too, so a comment is what cannot be a row."""
        if not (first or line.startswith("#end ")) or not _COMMENT.match(line) or self.width == 1:
            return False
        if self.token or _METADATA.match(line):
            return True
        if len(row) != self.width:
            return not (self.tabs and self._mended(line, tags))
        if self.tabs and " " not in row[0]:
            return False
        return not (row[-1] in tags() or row[-1] == row[-1].upper() or _is_span(row[-1]))

    def _mended(self, line: str, tags: Callable[[], set[str]]) -> list[str]:
        """The cells of a line that has too many or too few, if there is only one way to read it."""
        row = cells(line, tabs=False)
        extra = len(row) - self.width
        if self.width == 1 or not (row[-1] in tags() or _is_span(row[-1])):
            return []
        if extra == 0 and "\t" not in line:  # spaces were typed for tabs
            return row
        if extra > 0 and "\t" not in line and not self.tabs and not any(map(_is_span, row[1 : extra + 1])):
            stop = self.token + extra + 1  # the token holds spaces
            return [*row[: self.token], " ".join(row[self.token : stop]), *row[stop:]]
        if extra == -1 and line[0] == " " and not self.tabs:  # the token is a space
            return [" ", *row]
        return row if extra == 0 and "\t\t" in line else []  # tabs were doubled to line the columns up

    def _tags(self, lines: list[str]) -> set[str]:
        rows = (cells(line, self.tabs) for line in lines if not line.startswith("#"))
        return {row[-1] for row in rows if len(row) == self.width}


@dataclass(frozen=True)
class Conllu:
    columns: tuple[str, ...]
    fields: tuple[str, ...]
    record_end: ClassVar = _SENTENCE_END

    @classmethod
    def learn(cls, lines: Sequence[str], fields: tuple[str, ...]) -> "Conllu":
        """CoNLL-U Plus names its own columns on its first line."""
        declared = lines[0].partition("# global.columns =")[2].lower().split() if lines else []
        return cls(tuple(declared) or CONLLU_COLUMNS, fields)

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        known = {name: number for number, name in enumerate(self.columns)}
        known |= {name: known[column] for name, column in (("token", "form"), ("tag", "upos")) if column in known}
        columns = _choose(self.fields, known | {"sent_id": -1, "text": -1}, source)
        return _records(*text_lines(data), source, partial(self._sentence, columns))

    def _sentence(self, columns: dict[str, int], lines: list[str]) -> Any:
        rows: list[list[str]] = []
        notes = {}
        width, numbered = len(self.columns), self.columns[0] == "id"
        for below, line in enumerate(lines):
            line = line.strip(_BLANK)
            if line[0] == "#" and (numbered or line.count("\t") != width - 1):
                if match := _METADATA.match(line):
                    notes[match[1]] = match[2]
                continue
            row = line.split("\t") if "\t" in line else cells(line, tabs=False)
            if len(row) != width:
                return Bad(f"expected {width} columns with tabs between, found {len(row)}: {line[:60]!r}", below)
            if not numbered or row[0] == str(len(rows) + 1):
                rows.append(row)
            elif not _EXTRA_ID.fullmatch(row[0]):
                return Bad(f"expected word {len(rows) + 1}, found {row[0][:20]!r}: is a line missing?", below)
        record: dict[str, Any] = {
            name: notes.get(name) if column < 0 else [row[column] for row in rows] for name, column in columns.items()
        }
        for name in record.keys() & {"id", "head"}:  # an unparsed sentence has _ for its heads
            whole = all(cell.isdecimal() and len(cell) < 19 for cell in record[name])
            record[name] = list(map(int, record[name])) if whole else None
        return record if rows else None


def sample(lines: Sequence[str]) -> list[list[str]]:
    """Sentences to judge a file by, without the lines that may be comments."""
    found = ([lines[index] for index in block if not _COMMENT.match(lines[index])] for block in blocks(lines))
    return list(filter(None, found))


def _records(
    lines: list[str], faults: dict[int, Bad], source: str, parse: Callable[[list[str]], Any]
) -> Iterator[Records]:
    def entries() -> Iterator[tuple[Any, int, Place]]:
        for block in blocks(lines):
            inside = lines[block.start : block.stop]
            odd = next((index for index in block if index in faults), None) if faults else None
            record = parse(inside) if odd is None else faults[odd]._replace(below=odd - block.start)
            if record is not None:
                below = record.below if isinstance(record, Bad) else 0
                yield record, sum(map(len, inside)), Place(source, block.start + below + 1)

    return in_runs(entries(), len(lines))


def _choose(fields: Sequence[str], known: dict[str, int], source: str) -> dict[str, int]:
    if unknown := [name for name in fields if name not in known]:
        raise InputError(f"{source} has no field {listing(unknown)}; its fields are {listing(known, 40)}")
    return {name: known[name] for name in fields}


def _is_span(tag: str) -> bool:
    return bool(SPAN_TAG.fullmatch(tag))


def _count(first: int, length: int) -> list[str]:
    return list(map(str, range(first, first + length)))

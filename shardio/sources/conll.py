"""CoNLL, whose columns and separators differ from file to file, and are learnt from its first lines."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import dropwhile
from typing import Any, ClassVar

from shardio.errors import InputError
from shardio.sources.columns import Roles, guessed, is_capitals, is_pos, is_row_number, is_span, is_tag, named, share
from shardio.sources.encoding import text_lines
from shardio.sources.parts import BadRecord, Records
from shardio.sources.sentences import BLANK, COMMENT, METADATA, SENTENCE_END, blocks, cells, choose, records_of, sample

FEW_LINES = 200  # a file of fewer may not show its dialect


@dataclass(frozen=True)
class Conll:
    tabs: bool  # or else spaces
    width: int
    roles: Roles
    header: str | None  # a first row that names the columns
    indented: bool
    fields: tuple[str, ...]
    record_end: ClassVar = SENTENCE_END

    @classmethod
    def learn(cls, lines: Sequence[str], fields: tuple[str, ...]) -> "Conll":
        """The dialect that most of these lines are in."""
        sentences = sample(lines)
        every = [line for sentence in sentences for line in sentence]
        tabs = 2 * sum("\t" in line.strip(BLANK) or line[0] == "\t" for line in every) >= len(every)
        split = [[cells(line, tabs) for line in sentence] for sentence in sentences]
        rows = [row for sentence in split for row in sentence]
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: (widths[width], width > 1, -width), default=2)
        indented = any(line[0] == " " and len(row) == width for line, row in zip(every, rows, strict=True))
        if rows and len(rows[0]) >= width:  # rows may end in empty cells, which are not counted
            below = [row for row in rows if len(row) == width and row != rows[0]]
            if roles := named(rows[0], below):
                return cls(tabs, max(width, roles.token + 1, (roles.tag or 0) + 1), roles, every[0], indented, fields)
        whole = [kept for sentence in split if (kept := [row for row in sentence if len(row) == width])]
        return cls(tabs, width, guessed(whole, width), None, indented, fields)

    def among(self, usual: "Conll | None", lines: list[str]) -> "Conll":
        """The dialect of the files around a short one, unless its own lines speak against it."""
        if usual is None or self.header or len(lines) >= FEW_LINES:
            return self
        rows = [cells(line, self.tabs) for sentence in sample(lines) for line in sentence]
        firsts = [row[0] for row in rows]
        if usual.roles.token < self.roles.token and len(rows) > 1:
            return self
        if (
            usual.roles.token > self.roles.token
            and share(is_row_number if usual.roles.tag != 0 else is_span, firsts) < 1
        ):
            return self
        theirs, own = usual._tags_read(lines), self._tags_read(lines)
        plain = own and all(is_tag(tag) and tag[:1].isalpha() for tag in own)
        if theirs is None or (plain and theirs != own):
            return self
        return replace(usual, fields=self.fields)

    @property
    def notice(self) -> str:
        return self.roles.notice if "tag" in self.fields else ""

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        token, tag, _, doubt = self.roles
        if doubt and "tag" in self.fields:
            raise InputError(f"{source}: {doubt}")
        known = {"token": token} | ({} if tag is None else {"tag": tag})
        known |= {f"col{number + 1}": number for number in range(self.width)}
        columns = choose([name for name in self.fields if name != "tag" or tag is not None], known, source)
        lines, faults = text_lines(data)
        if self.header:  # joined files repeat it
            lines = ["" if line == self.header else line for line in lines]
        tags = cache(partial(self._tags, lines))  # only odd lines need them
        return records_of(lines, faults, source, partial(self._sentence, columns, tags))

    def _sentence(self, columns: dict[str, int], tags: Callable[[], set[str]], lines: list[str]) -> Any:
        rows: list[list[str]] = []
        wide = []
        for below, line in enumerate(lines):
            row = cells(line, self.tabs)
            if line[0] == "#" and self._is_comment(line, row, tags, first=not rows):
                continue
            if len(row) > self.width and not self.tabs:
                wide.append(below)
            if len(row) != self.width and not (row := self._mended(line, tags)):
                return self._misfit(line, below)
            rows.append(row)
        if len(wide) == len(rows) > 1:  # another column, and not a space in every token
            return self._misfit(lines[wide[0]], wide[0])
        return {name: [row[column] for row in rows] for name, column in columns.items()} if rows else None

    def _misfit(self, line: str, below: int) -> BadRecord:
        found, between = len(cells(line, self.tabs)), "tabs" if self.tabs else "spaces"
        return BadRecord(f"expected {self.width} columns with {between} between, found {found}: {line[:60]!r}", below)

    def _is_comment(self, line: str, row: list[str], tags: Callable[[], set[str]], first: bool) -> bool:
        """Tokens begin with # too, so a comment is what cannot be a row."""
        if self.width == 1:
            return False
        if not first and not line.startswith("#end "):
            return self.tabs and len(row) == 1 and bool(METADATA.match(line)) and not self._mended(line, tags)
        marked = bool(COMMENT.match(line))  # or else a word follows the #, as in a hashtag
        if marked and (self.roles.token or METADATA.match(line)):
            return True
        if len(row) != self.width:
            if marked:
                return not (self.tabs and self._mended(line, tags))
            words = cells(line, tabs=False)
            return "\t" not in line and len(words) > 1 and not (words[-1] in tags() or is_tag(words[-1]))
        tag = row[self.roles.tag or -1]
        if (self.tabs and " " not in row[0]) or is_span(tag) or is_tag(tag) or tag in tags():
            return False
        if "O" in tags() and all(map(is_span, tags())):
            return True
        if not marked:
            return tag.isdecimal() and bool(tags()) and not any(map(str.isdecimal, tags()))
        return row[1].endswith(":") or (any(map(str.isalnum, tag)) and not is_capitals(tag))

    def _mended(self, line: str, tags: Callable[[], set[str]]) -> list[str]:
        """The cells of a line that has too many or too few, if there is only one way to read it."""
        row, (token, tag, _, _) = cells(line, tabs=False), self.roles
        extra = len(row) - self.width
        if tag is None or extra < -1:
            return []
        if not (is_span(cell := row[tag + extra if tag > token else min(tag, len(row) - 1)]) or cell in tags()):
            return []
        if extra == 0 and "\t" not in line:  # spaces were typed for tabs
            return row
        if extra > 0 and "\t" not in line and not self.tabs:  # the token holds spaces
            stop = token + extra + 1
            if any(is_span(word) or is_pos(word) for word in row[token + 1 : stop]):
                return []
            return [*row[:token], " ".join(row[token:stop]), *row[stop:]]
        if extra == -1 and not (self.tabs or self.indented or token):  # the token is a space
            return [" ", *row] if line.startswith("  " if self.width > 2 else " ") else []
        return row if extra == 0 and "\t\t" in line else []  # tabs were doubled to line the columns up

    def _tags(self, lines: list[str]) -> set[str]:
        """Those of the lines that cannot be comments."""
        inside = (dropwhile(lambda line: line[0] == "#", lines[block.start : block.stop]) for block in blocks(lines))
        rows = (cells(line, self.tabs) for sentence in inside for line in sentence if not COMMENT.match(line))
        return {row[-1 if self.roles.tag is None else self.roles.tag] for row in rows if len(row) == self.width}

    def _tags_read(self, lines: list[str]) -> list[str] | None:
        """The tag of every token, or None if a line does not fit."""
        columns = {} if self.roles.tag is None else {"tag": self.roles.tag}
        tags = cache(partial(self._tags, lines))
        records = [self._sentence(columns, tags, lines[block.start : block.stop]) for block in blocks(lines)]
        if any(isinstance(record, BadRecord) for record in records):
            return None
        return [tag for record in records if record for tag in record["tag"]]

"""Text with its tags inside: one sentence to a line, written as word/TAG, word|POS|TAG or word:TAG."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardio.errors import InputError
from shardio.format.tags import are_known_tags, fraction
from shardio.sources.content import Content, cache_last_file, decode_lines
from shardio.sources.formats.base import Fit, InputFormat, NearMiss, ReadContext
from shardio.sources.formats.roles import ColumnRoles, choose_tag_column
from shardio.sources.formats.sentences import BLANK, split_cells, split_joined, wanted_fields
from shardio.sources.parts import BadRecord, Layout, Parser, Place, Records, group_into_runs

_SEPARATORS = "/|:_\\#"
_MAX_WIDTH = 8
_SAMPLE_WORDS = 2000
_CLASS_MARK = " <=> "  # Corpora for slot filling put the intent of a line after this.
_may_be_tag = re.compile(r"[^\W\d][^\s=]{0,39}").fullmatch


@dataclass(frozen=True)
class _Sample:
    """The first words of a file, each split into `width` cells if it has so many."""

    separator: str
    width: int
    has_span_tags: bool
    rows: list[list[str]]
    share: float  # Of the words that could be split.

    @classmethod
    def of(cls, words: list[str], separator: str) -> "_Sample":
        joined = [word for word in words if separator in word[1:-1]]
        counts = sorted(word.count(separator) for word in joined) or [1]
        width = min(counts[len(counts) // 20] + 1, _MAX_WIDTH)  # Nearly all words have at least so many cells.
        has_span_tags = width == 2 and fraction(lambda word: word.endswith(separator + "O"), joined) > 0.1
        rows = [cells for word in joined if len(cells := _split_word(word, separator, width, has_span_tags)) == width]
        return cls(separator, width, has_span_tags, rows, len(rows) / max(len(words), 1))

    @property
    def columns(self) -> list[list[str]]:
        return [[row[column] for row in self.rows] for column in range(self.width)]

    @property
    def has_known_tags(self) -> bool:
        return any(map(are_known_tags, self.columns[1:]))


def _split_word(word: str, separator: str, width: int, has_span_tags: bool) -> list[str]:
    if has_span_tags and word.count(separator) > 1:  # The tag may hold it too, as in "Oslo_B_LOC".
        match = re.fullmatch(rf"(.+){re.escape(separator)}(O|[BIESLU][-_].+)", word)
        if match:
            return list(match.groups())
    return split_joined(word, separator, width)


@cache_last_file
def _best_sample(content: Content) -> _Sample:
    """The sample under the separator that most words have. In "a|NN|B_X", two do, and the tags tell which it is."""
    words = [word for line in content.sample_lines for word in line.partition(_CLASS_MARK)[0].split()]
    separators = content.separator or [mark for mark in _SEPARATORS if mark.encode() in content.sample] or "/"
    samples = [_Sample.of(words[:_SAMPLE_WORDS], separator) for separator in separators]
    return max(samples, key=lambda sample: (sample.share > 0.5 and sample.has_known_tags, sample.share))


def _fits(content: Content) -> Fit | NearMiss:
    """Nearly every word has a tag. Paths, dates and "key:value" pairs have separators too, but not tags after them."""
    lines = [line.strip(BLANK) for line in content.sample_lines[:200] if line.strip()]
    if len(lines) > 1 and fraction(lambda line: " " in line and "\t" not in line, lines) < 0.2:
        return Fit.NO  # One token to a line is CoNLL.
    sample = _best_sample(content)
    if sample.share <= 0.5:
        return Fit.NO
    if sample.has_known_tags and sample.share < 0.85 and len(sample.rows) > 10:
        return NearMiss(
            "has tags inside its text, but many words have none, as the brackets of chunks do: remove those"
        )
    if sample.has_known_tags or content.separator:
        return Fit.YES
    words, *_, tags = sample.columns
    if sample.share < 0.9 or len(tags) < 4 or fraction(_may_be_tag, tags) < 0.6 or len(set(tags)) >= len(set(words)):
        return Fit.NO
    return Fit.YES if len(set(words)) >= 50 and 2 * len(set(tags)) <= len(set(words)) else Fit.MAYBE


def _parser(content: Content, context: ReadContext) -> Parser:
    sample = _best_sample(content)
    roles = choose_tag_column(sample.columns, 0) if sample.width > 2 else ColumnRoles(0, 1)
    lines = [line for line in content.sample_lines if line.strip()]
    has_classes = fraction(lambda line: _CLASS_MARK in line, lines) > 0.5
    fields = wanted_fields(context.options)
    if has_classes and not context.options.fields and "label" not in fields:
        fields += ("label",)
    return TaggedParser(sample.separator, sample.width, roles, fields, sample.has_span_tags, has_classes)


@dataclass(frozen=True)
class TaggedParser(Parser):
    """Gives the wanted `fields` of each line: `token`, `tag`, any cell of a word as `col1` and so on, and `label`."""

    separator: str
    width: int
    roles: ColumnRoles
    fields: tuple[str, ...]
    has_span_tags: bool
    has_classes: bool

    def layout(self) -> Layout:
        names = [f"part {column + 1} of each word" for column in range(self.width)]
        columns = self._field_columns("")
        if self.has_classes:
            names.append(f"the class after {_CLASS_MARK.strip()}")
            columns |= {"label": self.width} if "label" in self.fields else {}
        notice = self.roles.notice if "tag" in self.fields else ""
        return self.roles.describe(f"tagged text, with {self.separator!r} before each tag", names, columns, notice)

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        if self.roles.error and "tag" in self.fields:
            raise InputError(f"{source}: {self.roles.error}")
        columns = self._field_columns(source)
        lines, faults = decode_lines(data)
        entries = (
            (faults.get(index) or self._parse_line(line, columns), len(line), Place(source, index + 1))
            for index, line in enumerate(lines)
            if line.strip(BLANK) and not line.startswith("-DOCSTART-")
        )
        return group_into_runs(entries, len(lines))

    def _field_columns(self, source: str) -> dict[str, int]:
        fields = [name for name in self.fields if name != "label" or not self.has_classes]
        return self.roles.field_columns(fields, self.width, source)

    def _parse_line(self, line: str, columns: dict[str, int]) -> Any:
        line, mark, label = line.rpartition(_CLASS_MARK) if self.has_classes else (line, "", "")
        if self.has_classes and not mark:
            return BadRecord(f"the line has no class after {_CLASS_MARK.strip()}")
        rows = [
            _split_word(word, self.separator, self.width, self.has_span_tags) for word in split_cells(line, tabs=False)
        ]
        for row in rows:
            if len(row) != self.width:
                shape = self.separator.join(["word", *["TAG"] * (self.width - 1)])
                return BadRecord(f"expected {shape}, found {row[0][:60]!r}")
        record = self.roles.record(rows, columns)
        if self.has_classes and "label" in self.fields:
            record["label"] = label.strip()
        return record


TAGGED = InputFormat(
    name="tagged",
    family="tagged",
    suffixes=(),
    fits=_fits,
    parser=_parser,
    example="a line of words with tags, as in dog/NOUN",
    options=("separator",),
    reads_any_text=True,
)

"""CoNLL, whose separator and columns differ from file to file, and are learnt from a file's first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile
from typing import Any

from shardio.errors import InputError
from shardio.format.tags import (
    are_known_tags,
    are_span_tags,
    fraction,
    is_entity_tag,
    is_in_capitals,
    is_pos_tag,
    is_span_tag,
    is_tag,
)
from shardio.sources.content import Content, cache_last_file, decode_lines
from shardio.sources.formats.base import Fit, InputFormat, NearMiss, ReadContext, UnsupportedFormatError
from shardio.sources.formats.conll2012 import CONLL_2012
from shardio.sources.formats.conllu import CONLLU
from shardio.sources.formats.csv import CSV
from shardio.sources.formats.roles import ColumnRoles, Row, guess_roles, is_row_number, roles_from_header
from shardio.sources.formats.sentences import (
    BLANK,
    COMMENT,
    METADATA,
    NO_BREAKS,
    SENTENCE_END,
    find_sentences,
    is_boundary,
    parse_sentences,
    sample_rows,
    sample_sentences,
    split_cells,
    split_joined,
    wanted_fields,
)
from shardio.sources.formats.tagged import TAGGED
from shardio.sources.parts import BadRecord, Layout, Parser, Records

_FEW_LINES = 200  # A file of fewer lines may not show its dialect.
_LONG_SENTENCE = 100  # A file that is one sentence of more tokens probably lacks its blank lines.
_SEPARATOR_NAMES = {"\t": "tabs", " ": "spaces"}
_OTHER_SEPARATORS = (", ", "; ", ",", ";", "|", "/", ":")
_EMPTY_CELL = re.compile(r"\t *(?=\t|$)")
_is_full_stop = re.compile("[.!?\u3002\uff01\uff1f\u0964\u06d4\u061f]").fullmatch
_SENTENCE_WITH_TAGS = NearMiss(
    "has a sentence and its tags on each line (ATIS-style TSV): put the words and the tags in two files, "
    "with one tag for each word, and write those as parallel files"
)


@dataclass(frozen=True)
class ConllDialect:
    """The layout of a CoNLL file."""

    separator: str  # A space stands for any run of spaces and tabs.
    width: int
    roles: ColumnRoles
    header: str | None  # The line that names the columns, if there is one.
    indented: bool
    omits_outside: bool = False  # Whether an empty cell stands for the tag O.

    @classmethod
    def learn(cls, lines: list[str], separator: str | None) -> "ConllDialect":
        """The dialect that most of these lines are in. `separator` is the one that the user gave, if any."""
        filled = sample_rows(lines)
        if _omits_outside_tags(filled):
            return replace(cls.learn(_with_outside_tags(lines), "\t"), omits_outside=True)
        separator = separator or _find_separator(filled)
        if separator in _SEPARATOR_NAMES:
            counts = Counter(len(split_cells(line, separator == "\t")) for line in filled)
        else:
            counts = Counter(line.count(separator) + 1 for line in filled)
        width = max(counts, key=lambda width: (counts[width], width > 1, -width), default=2)

        sentences = sample_sentences(_blank_out_empty_rows(lines, separator, width))
        lines = [line for sentence in sentences for line in sentence]
        split = [[_split_row(line, separator, width) for line in sentence] for sentence in sentences]
        rows = [row for sentence in split for row in sentence]
        indented = any(line[0] == " " and len(row) == width for line, row in zip(lines, rows, strict=True))
        if rows and len(rows[0]) >= width:  # A header may be wider, since empty cells at a row's end are not counted.
            roles = roles_from_header(rows[0], [row for row in rows if len(row) == width and row != rows[0]])
            if roles:
                return cls(separator, max(width, roles.token + 1, (roles.tag or 0) + 1), roles, lines[0], indented)
        regular = [[row for row in sentence if len(row) == width] for sentence in split]
        return cls(separator, width, guess_roles([rows for rows in regular if rows], width), None, indented)

    @property
    def tabs(self) -> bool:
        return self.separator == "\t"

    @property
    def has_other_separator(self) -> bool:
        return self.separator not in _SEPARATOR_NAMES

    def split(self, line: str) -> Row:
        return _split_row(line, self.separator, self.width)

    def normalize(self, lines: list[str]) -> list[str]:
        """The lines with all their tags, and blank ones for empty rows and the header, which joined files repeat."""
        if self.omits_outside:
            lines = _with_outside_tags(lines)
        if self.header:
            lines = ["" if line == self.header else line for line in lines]
        return _blank_out_empty_rows(lines, self.separator, self.width)

    def describe(self) -> str:
        if self.width == 1:
            return "1 column"
        return f"{self.width} columns with {_SEPARATOR_NAMES.get(self.separator, repr(self.separator))} between"


def _find_separator(lines: list[str]) -> str:
    """Tabs if half of the lines have them. Another character only where spaces divide nothing else."""
    if 2 * sum("\t" in line.strip(BLANK) or line[0] == "\t" for line in lines) >= len(lines):
        return "\t"
    lines = [line.strip(BLANK) for line in lines]
    for separator in _OTHER_SEPARATORS:
        joined = [line for line in lines if separator in line and " " not in line.replace(separator, "")]
        if len(joined) > 1 and len(joined) >= 0.7 * len(lines):
            return separator
    return " "


def _omits_outside_tags(lines: list[str]) -> bool:
    """Whether most rows have only empty cells after their token, and the others have entities there."""
    tails = [line.partition("\t")[2].split() for line in lines if "\t" in line]
    tags = [tag for tail in tails for tag in tail]
    may_be_tags = are_span_tags(tags) or 0 < 2 * len(set(tags)) <= len(tags)
    return 2 * tails.count([]) >= len(lines) and "O" not in tags and may_be_tags


def _with_outside_tags(lines: list[str]) -> list[str]:
    return [_EMPTY_CELL.sub("\tO", line) if not is_boundary(line) else line for line in lines]


def _split_row(line: str, separator: str, width: int) -> Row:
    if separator in _SEPARATOR_NAMES:
        return split_cells(line, separator == "\t")
    line = line.strip(BLANK)
    if '"' in line:  # A spreadsheet quotes the tokens , and " but a script may not.
        with suppress(csv.Error):
            (cells,) = csv.reader([line], delimiter=separator[0], skipinitialspace=True, strict=True)
            if len(cells) == width:
                return cells
    return [cell.strip(" ") or cell for cell in split_joined(line, separator, width)]


def _blank_out_empty_rows(lines: list[str], separator: str, width: int) -> list[str]:
    """A spreadsheet saves the blank line after a sentence as a row of bare separators."""
    if separator in _SEPARATOR_NAMES:
        return lines
    empty_row = separator * (width - 1)
    return ["" if line == empty_row else line for line in lines]


@cache_last_file
def _own_dialect(content: Content) -> ConllDialect:
    return ConllDialect.learn(content.sample_lines, content.separator)


def _fits(content: Content) -> Fit | NearMiss:
    if _has_sentences_with_tags(content):
        return _SENTENCE_WITH_TAGS
    dialect = _own_dialect(content)
    if content.named_as == CONLLU.name and dialect.width > 5:
        return Fit.NO  # It is damaged CoNLL-U, whose last column holds no tags.
    if any(line.startswith("-DOCSTART-") for line in content.sample_lines):
        return Fit.of(TAGGED.fits(content) is not Fit.YES)
    sentences = sample_sentences(dialect.normalize(content.sample_lines))
    if dialect.width == 1:
        return _judge_tokens(sentences)
    fit = _judge_rows(content, dialect, sentences)
    return Fit.NO if fit is not Fit.NO and TAGGED.fits(content) is Fit.YES else fit


def _variant(content: Content) -> InputFormat:
    """People say CoNLL for all of these, and the plain reading would spoil each of them."""
    for variant in (CONLLU, CONLL_2012, CSV):
        if variant.fits(content) is Fit.CERTAIN:
            return variant
    if _has_sentences_with_tags(content):
        raise UnsupportedFormatError(f"{content.name} {_SENTENCE_WITH_TAGS.message}")
    return TAGGED if TAGGED.fits(content) is Fit.YES else CONLL


def _common_dialect(contents: Sequence[Content]) -> ConllDialect | None:
    """The dialect of the first lines of all files that have no header, taken as one file."""
    separator = contents[0].separator
    starts = [content.sample_lines[:_FEW_LINES] for content in contents]
    starts = [lines for lines in starts if not ConllDialect.learn(lines, separator).header]
    joined = [line for lines in starts for line in (*lines, "")]
    return ConllDialect.learn(joined, separator) if len(starts) > 1 else None


def _parser(content: Content, context: ReadContext) -> Parser:
    lines = content.sample_lines
    dialect, common = _own_dialect(content), context.common_layouts.get("conll")
    if common and content.is_short and len(lines) < _FEW_LINES and _can_adopt(common, dialect, lines):
        dialect = common
    return ConllParser(dialect, wanted_fields(context.options), _lacks_sentence_breaks(dialect, lines))


def _lacks_sentence_breaks(dialect: ConllDialect, lines: list[str]) -> bool:
    """Whether the lines have no blank one between them, though they seem to be more than one sentence."""
    sentences = sample_sentences(dialect.normalize(lines))
    if len(sentences) != 1:
        return False
    rows = [dialect.split(line) for line in sentences[0][:-2]]
    tokens = [row[dialect.roles.token] for row in rows if len(row) == dialect.width]
    return len(tokens) > _LONG_SENTENCE or any(map(_is_full_stop, tokens))


# Telling CoNLL from prose and from tables


def _has_sentences_with_tags(content: Content) -> bool:
    """Whether the lines are words, a tab and tags. Each would be read as one long token with one long tag."""

    def is_tagged_sentence(line: str) -> bool:
        words, _, tags = (half.split() for half in line.partition("\t"))
        return line.count("\t") == 1 and len(words) > 1 and len(tags) > 1 and fraction(is_span_tag, tags) >= 0.5

    return fraction(is_tagged_sentence, [line for line in content.sample_lines[:200] if line.strip()]) > 0.5


def _judge_tokens(sentences: list[list[str]]) -> Fit:
    """Tokens with no tags stand one to a line, in sentences. So may a list of words, or prose that has no spaces."""
    lines = [line.strip(BLANK) for sentence in sentences for line in sentence]
    if len(sentences) < 2 or len(lines) < 2.5 * len(sentences) or fraction(lambda line: " " in line, lines) > 0.02:
        return Fit.NO
    if fraction(lambda line: len(line) > 24 or (len(line) > 1 and line[-1] in "\u3002\uff0c"), lines) > 0.2:
        return Fit.NO
    marks = [line for line in lines if len(line) == 1 and not line.isalnum()]
    words_repeat = len(lines) > _LONG_SENTENCE and len(set(lines)) < 0.8 * len(lines)
    return Fit.YES if words_repeat or len(marks) >= 0.03 * len(lines) else Fit.MAYBE


def _judge_rows(content: Content, dialect: ConllDialect, sentences: list[list[str]]) -> Fit:
    """CoNLL has rows of one width, with a column whose cells look like tags or repeat as tags do."""
    all_rows = [dialect.split(line) for sentence in sentences for line in sentence]
    rows = [row for row in all_rows if len(row) == dialect.width]
    token = dialect.roles.token
    tag = -1 if dialect.roles.tag is None else dialect.roles.tag
    tags = [row[tag] for row in rows]

    # A table has a header and no blank lines, or quoted cells, or whole phrases in its cells.
    are_quoted = all(len(cell) > 2 and cell[0] == cell[-1] == '"' for cell in tags)
    phrases = sum(" " in row[token].strip() or " " in row[tag] for row in rows)
    if (dialect.header and len(sentences) == 1) or are_quoted or 2 * phrases > len(rows) > 2:
        return Fit.NO
    if not rows or (dialect.has_other_separator and len(sentences) == 1 and not are_known_tags(tags)):
        return Fit.NO

    has_span_tags = 2 * sum(bool(is_span_tag(cell)) for cell in tags) >= len(all_rows)
    if content.named_as in ("json", "jsonl"):  # Such a file is more likely to be broken than misnamed.
        return Fit.of(has_span_tags and len(rows) > 1)
    if not dialect.tabs:
        if len(all_rows) == 1:
            return Fit.of(_is_tagged_word(rows[0][token:]))
        # Lines of prose may begin with "O" or end with "I".
        has_span_tags &= any(map(is_entity_tag, tags)) or (tag != 0 and ("O" in tags or len(set(tags)) > 1))
    if has_span_tags:
        return Fit.YES

    if len(rows) < (0.9 if len(all_rows) > 20 else 0.66) * len(all_rows):
        return Fit.NO
    if fraction(is_pos_tag, tags) >= 0.4:
        return Fit.YES
    words = {cell for row in rows for cell in row[token:tag]}
    if not dialect.tabs and fraction(words.__contains__, tags) > 0.8:  # The last words are like the others: A C G T.
        return Fit.NO
    if fraction(is_in_capitals, tags) > 0.5 and (dialect.tabs or _capitals_set_tags_apart(rows, token)):
        return Fit.YES

    # The tags are of no known kind, so only blank lines between sentences, and few distinct tags, speak for CoNLL.
    if len(sentences) == 1 or len(rows) < 1.5 * len(sentences):
        return Fit.NO
    if dialect.tabs or (len(rows) >= 50 and 1 < len(set(tags)) <= len(rows) // 5 and dialect.width <= 4):
        return Fit.YES
    return Fit.MAYBE if len(rows) >= 0.9 * len(all_rows) else Fit.NO


def _is_tagged_word(row: Row) -> bool:
    """Whether the only line of a file is a word and its tags, and not a sentence."""
    if len(row) <= 4 and re.fullmatch(r"B-[A-Z]{3,}", row[-1]):
        return True
    ends_in_tag = row[-1] == "O" or is_pos_tag(row[-1]) or is_entity_tag(row[-1])
    return len(row) > 1 and bool(ends_in_tag) and all(map(is_tag, row[1:]))


def _capitals_set_tags_apart(rows: list[Row], token: int) -> bool:
    """Whether the cells after the tokens are mostly in capitals, while the tokens are not."""
    after_tokens = [cell for row in rows for cell in row[token + 1 :]]
    return (
        fraction(str.isupper, [row[token] for row in rows]) <= 0.5
        and fraction(lambda cell: is_in_capitals(cell) or is_tag(cell), after_tokens) > 0.5
    )


def _can_adopt(common: ConllDialect, own: ConllDialect, lines: list[str]) -> bool:
    """Whether a short file can be read in the dialect of the files around it, or its own lines speak against that."""
    if common == own:
        return True
    first_cells = [own.split(line)[0] for line in sample_rows(lines)]
    if own.header or (common.roles.token < own.roles.token and len(first_cells) > 1):
        return False
    precedes_token = is_span_tag if common.roles.tag == 0 else is_row_number
    if common.roles.token > own.roles.token and fraction(precedes_token, first_cells) < 1:
        return False
    common_tags, own_tags = _read_tags(common, lines), _read_tags(own, lines)
    own_are_clear = own_tags and all(is_tag(tag) and tag[:1].isalpha() for tag in own_tags)
    return common_tags is not None and (common_tags == own_tags or not own_are_clear)


def _read_tags(dialect: ConllDialect, lines: list[str]) -> list[str] | None:
    """The tag of every token, or None if a line does not fit the dialect."""
    lines = dialect.normalize(lines)
    reader = _SentenceReader(dialect, {} if dialect.roles.tag is None else {"tag": dialect.roles.tag}, lines)
    records = [reader.read(sentence) for _, sentence in find_sentences(lines)]
    if any(isinstance(record, BadRecord) for record in records):
        return None
    return [tag for record in records if record for tag in record["tag"]]


# Parsing


@dataclass(frozen=True)
class ConllParser(Parser):
    """Gives the wanted `fields` of each sentence: `token`, `tag`, or any column as `col1`, `col2` and so on."""

    dialect: ConllDialect
    fields: tuple[str, ...]
    lacks_breaks: bool

    def layout(self) -> Layout:
        dialect = self.dialect
        names = [f"column {column + 1}" for column in range(dialect.width)]
        notices = [dialect.roles.notice] if dialect.roles.notice and "tag" in self.fields else []
        if dialect.omits_outside and "tag" in self.fields:
            notices.append("only entities have tags, so an empty cell is read as O")
        if self.lacks_breaks:
            notices.append(NO_BREAKS)
        return dialect.roles.describe(
            f"CoNLL, in {dialect.describe()}", names, self._field_columns(""), ". ".join(notices)
        )

    def record_end(self) -> re.Pattern[bytes]:
        if not self.dialect.has_other_separator:
            return SENTENCE_END
        empty_row = re.escape((self.dialect.separator * (self.dialect.width - 1)).encode())
        return re.compile(SENTENCE_END.pattern + rb"|\n" + empty_row + rb"\r?\n")

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        if self.dialect.roles.error and "tag" in self.fields:
            raise InputError(f"{source}: {self.dialect.roles.error}")
        lines, faults = decode_lines(data)
        lines = self.dialect.normalize(lines)
        reader = _SentenceReader(self.dialect, self._field_columns(source), lines)
        return parse_sentences(lines, faults, source, reader.read)

    def _field_columns(self, source: str) -> dict[str, int]:
        return self.dialect.roles.field_columns(self.fields, self.dialect.width, source)


class _SentenceReader:
    """Reads the sentences of one part. An irregular line is judged by the tags that the part's regular lines have."""

    def __init__(self, dialect: ConllDialect, columns: dict[str, int], all_lines: list[str]) -> None:
        self._dialect, self._columns, self._all_lines = dialect, columns, all_lines

    def read(self, lines: list[str]) -> Any:
        """The record of a sentence, or a `BadRecord`, or None if it holds only comments."""
        dialect, width = self._dialect, self._dialect.width
        rows: list[Row] = []
        too_wide = []
        for below, line in enumerate(lines):
            row = dialect.split(line)
            if line[0] == "#" and self._is_comment(line, row, before_rows=not rows):
                continue
            if dialect.has_other_separator and dialect.separator in row[0] and self._hides_a_column(row[0]):
                return self._wrong_width(line, below)
            if len(row) != width:
                if len(row) > width and not dialect.tabs:
                    too_wide.append(below)
                row = self._repair(line)
                if not row:
                    return self._wrong_width(line, below)
            rows.append(row)
        if len(too_wide) == len(rows) > 1:  # Another column is more likely than a space in every token.
            return self._wrong_width(lines[too_wide[0]], too_wide[0])
        return dialect.roles.record(rows, self._columns) if rows else None

    @cached_property
    def _seen_tags(self) -> set[str]:
        """The tags of the rows that cannot be comments."""
        dialect = self._dialect
        column = -1 if dialect.roles.tag is None else dialect.roles.tag
        tags = set()
        for _, sentence in find_sentences(self._all_lines):
            for line in dropwhile(lambda line: line[0] == "#", sentence):
                row = dialect.split(line)
                if len(row) == dialect.width and not COMMENT.match(line):
                    tags.add(row[column])
        return tags

    def _wrong_width(self, line: str, below: int) -> BadRecord:
        dialect = self._dialect
        found = (
            list(filter(None, line.split(dialect.separator))) if dialect.has_other_separator else dialect.split(line)
        )
        return BadRecord(f"expected {dialect.describe()}, found {len(found)}: {line[:60]!r}", below)

    def _hides_a_column(self, first_cell: str) -> bool:
        """Whether a separator in the first cell shows that the row is too wide, and is not part of a token."""
        tail = first_cell.rpartition(self._dialect.separator)[2]
        return self._dialect.roles.token > 0 or bool(tail == "O" or is_pos_tag(tail) or is_entity_tag(tail))

    def _is_comment(self, line: str, row: Row, before_rows: bool) -> bool:
        """Whether a line that begins with "#" is a comment. Tokens begin so too, so it is one if it cannot be a row."""
        dialect = self._dialect
        if dialect.width == 1:
            return before_rows and bool(METADATA.match(line))
        if not before_rows and not line.startswith("#end "):
            return dialect.tabs and len(row) == 1 and bool(METADATA.match(line)) and not self._repair(line)
        is_hashtag = not COMMENT.match(line)
        if not is_hashtag and (dialect.roles.token > 0 or METADATA.match(line)):
            return True
        if len(row) != dialect.width:
            if not is_hashtag:
                return not (dialect.tabs and self._repair(line))
            words = split_cells(line, tabs=False)
            return "\t" not in line and len(words) > 1 and not (words[-1] in self._seen_tags or is_tag(words[-1]))

        # The line is as wide as a row, so it depends on the cell where its tag would be.
        cell = row[dialect.roles.tag or -1]
        if (dialect.tabs and " " not in row[0]) or is_span_tag(cell) or is_tag(cell) or cell in self._seen_tags:
            return False
        if "O" in self._seen_tags and all(map(is_span_tag, self._seen_tags)):
            return True
        if is_hashtag:  # As in "#doc 1", in a file whose tags are not numbers.
            return cell.isdecimal() and bool(self._seen_tags) and not any(map(str.isdecimal, self._seen_tags))
        return row[1].endswith(":") or (any(map(str.isalnum, cell)) and not is_in_capitals(cell))

    def _repair(self, line: str) -> Row:
        """The cells of a line that has too many or too few. Empty unless there is just one way to read it."""
        dialect = self._dialect
        token, tag = dialect.roles.token, dialect.roles.tag
        words = split_cells(line, tabs=False)
        extra = len(words) - dialect.width
        if tag is None or extra < -1 or dialect.has_other_separator:
            return []
        cell = words[tag + extra if tag > token else min(tag, len(words) - 1)]
        if not (is_span_tag(cell) or cell in self._seen_tags):
            return []
        if extra == 0:  # Spaces were typed for tabs, or tabs were doubled to line the columns up.
            return words if "\t" not in line or "\t\t" in line else []
        if dialect.tabs:
            return []
        if extra == -1:  # The token may be a space.
            starts_with_space = line.startswith("  " if dialect.width > 2 else " ")
            return [" ", *words] if starts_with_space and token == 0 and not dialect.indented else []
        stop = token + extra + 1  # The token may hold spaces.
        if "\t" in line or any(is_span_tag(word) or is_pos_tag(word) for word in words[token + 1 : stop]):
            return []
        return [*words[:token], " ".join(words[token:stop]), *words[stop:]]


CONLL: InputFormat = InputFormat(
    name="conll",
    family="conll",
    suffixes=(".conll", ".conll03", ".conll2003", ".iob", ".iob2", ".bio", ".bioes", ".bmes"),
    fits=_fits,
    parser=_parser,
    example="the lines up to a blank one, with a token on each",
    options=("separator",),
    reads_any_text=True,
    variant=_variant,
    needs_survey=True,
    common_layout=_common_dialect,
)

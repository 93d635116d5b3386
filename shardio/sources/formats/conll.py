"""CoNLL, whose separator and columns differ from file to file, and are learnt from a file's first lines."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

from shardio.errors import InputError
from shardio.sources.content import Content, decode_lines
from shardio.sources.formats.base import (
    EXPORT_ADVICE,
    Fit,
    InputFormat,
    ReadContext,
    UnsupportedFormatError,
    refusal_of_text,
)
from shardio.sources.formats.conllu import CONLLU
from shardio.sources.formats.sentences import (
    BLANK,
    COMMENT,
    METADATA,
    SENTENCE_END,
    find_columns,
    find_sentences,
    fraction,
    is_entity_tag,
    is_in_capitals,
    is_placeholder,
    is_pos_tag,
    is_span_tag,
    is_tag,
    parse_sentences,
    sample_sentences,
    split_cells,
    wanted_fields,
)
from shardio.sources.parts import BadRecord, Parser, Records

Row = list[str]
_is_row_number = re.compile(r"(?:[0-9]+[-._:])*([0-9]{1,18})").fullmatch  # As in "7" and "12-7".
_TOKEN_HEADING = re.compile(r"(?i)(?:token|word|form|text)s?")
_TAG_HEADING = re.compile(r"(?i)(?:(?:\w+_)?tag|label|ner|u?pos)s?")
_HOW_TO_CHOOSE = "--rename colN=tag takes column N"
_FEW_LINES = 200  # A file of fewer lines may not show its dialect.


class ColumnRoles(NamedTuple):
    """The columns of the tokens and the tags, counted from 0."""

    token: int
    tag: int | None
    notice: str = ""  # Tells of a choice that the user may not expect.
    error: str = ""  # Says why no tags can be read until the user chooses.


@dataclass(frozen=True)
class ConllDialect:
    """The layout of a CoNLL file."""

    tabs: bool  # Whether tabs separate the cells. Otherwise spaces do.
    width: int
    roles: ColumnRoles
    header: str | None  # The line that names the columns, if there is one.
    indented: bool

    @classmethod
    def learn(cls, lines: list[str]) -> "ConllDialect":
        """The dialect that most of these lines are in."""
        sentences = sample_sentences(lines)
        lines = [line for sentence in sentences for line in sentence]
        tabs = 2 * sum("\t" in line.strip(BLANK) or line[0] == "\t" for line in lines) >= len(lines)
        split = [[split_cells(line, tabs) for line in sentence] for sentence in sentences]
        rows = [row for sentence in split for row in sentence]
        counts = Counter(map(len, rows))
        width = max(counts, key=lambda width: (counts[width], width > 1, -width), default=2)
        indented = any(line[0] == " " and len(row) == width for line, row in zip(lines, rows, strict=True))
        if rows and len(rows[0]) >= width:  # A header may be wider, since empty cells at a row's end are not counted.
            roles = _roles_from_header(rows[0], [row for row in rows if len(row) == width and row != rows[0]])
            if roles:
                return cls(tabs, max(width, roles.token + 1, (roles.tag or 0) + 1), roles, lines[0], indented)
        regular = [[row for row in sentence if len(row) == width] for sentence in split]
        return cls(tabs, width, _guess_roles([rows for rows in regular if rows], width), None, indented)


def _fits(content: Content) -> Fit:
    _refuse_tagged_sentences(content)
    if content.stripped_sample.startswith(b"#begin document"):
        raise UnsupportedFormatError(
            f"{content.name} is CoNLL-2012, whose columns vary, and shardio does not read it: {EXPORT_ADVICE}"
        )
    dialect = ConllDialect.learn(content.sample_lines)
    if content.named_as == CONLLU.name and dialect.width > 5:
        return Fit.NO  # It is damaged CoNLL-U, whose last column holds no tags.
    if any(line.startswith("-DOCSTART-") for line in content.sample_lines):
        return Fit.YES
    return _judge_rows(content, dialect) if dialect.width > 1 else Fit.NO


def _variant(content: Content) -> InputFormat:
    if CONLLU.fits(content) is Fit.YES:
        return CONLLU
    _refuse_tagged_sentences(content)
    return CONLL


def _common_dialect(contents: Sequence[Content]) -> ConllDialect | None:
    """The dialect of the first lines of all files that have no header, taken as one file."""
    starts = [content.sample_lines[:_FEW_LINES] for content in contents]
    starts = [lines for lines in starts if not ConllDialect.learn(lines).header]
    return ConllDialect.learn([line for lines in starts for line in (*lines, "")]) if len(starts) > 1 else None


def _parser(content: Content, context: ReadContext) -> Parser:
    lines = content.sample_lines
    dialect, common = ConllDialect.learn(lines), context.common_layouts.get("conll")
    if common and content.is_short and len(lines) < _FEW_LINES and _can_adopt(common, dialect, lines):
        dialect = common
    return ConllParser(dialect, wanted_fields(context.options))


# Finding the columns of the tokens and the tags


def _roles_from_header(first_row: Row, other_rows: Sequence[Row]) -> ColumnRoles | None:
    """The roles that the first row gives to the columns, or None if it is not a header."""
    tokens = [column for column, name in enumerate(first_row) if _TOKEN_HEADING.fullmatch(name)]
    tags = [column for column, name in enumerate(first_row) if _TAG_HEADING.fullmatch(name)]
    if tokens and tags:
        return ColumnRoles(tokens[0], tags[-1])
    # A row with only one known heading is a header if it stands above span tags and holds no tag itself.
    spans = [column for column, cells in enumerate(zip(*other_rows, strict=True)) if _are_span_tags(cells)]
    if not spans or any(map(is_tag, first_row)) or any(is_span_tag(first_row[column]) for column in spans):
        return None
    if tokens:
        tag = spans[0]
        return ColumnRoles(tokens[0], tag, f"tags are from column {tag + 1}, {first_row[tag]}; {_HOW_TO_CHOOSE}")
    return ColumnRoles(0, 1) if tags == spans == [1] and len(first_row) == 2 else None


def _guess_roles(sentences: Sequence[Sequence[Row]], width: int) -> ColumnRoles:
    """Tokens come first, after any numbering, and tags come last, unless the cells plainly say otherwise."""
    last = width - 1
    if width == 1 or not sentences:
        return ColumnRoles(0, last or None)
    columns = [[row[column] for rows in sentences for row in rows] for column in range(width)]
    token = 0
    while token < last and fraction(is_tag, columns[token + 1]) <= 0.5 and _is_numbering(sentences, columns, token):
        token += 1
    if token == last:
        return ColumnRoles(token, None, f"column {token} numbers the rows, so there are tokens and no tags")
    if token > 0 and len(sentences) == 1 and _are_sentence_ids(columns[0]):
        error = "column 1 tells the sentences apart: put a blank line after each instead"
        return ColumnRoles(token, last, error=error)
    spans = [column for column in range(width) if _are_span_tags(columns[column])]
    if spans == [0] and fraction(is_tag, columns[last]) < 0.5:
        return ColumnRoles(1, 0, "tags are from column 1 and tokens from column 2")
    return _choose_tag_column(columns, token, [column for column in spans if column > token])


def _choose_tag_column(columns: list[list[str]], token: int, spans: list[int]) -> ColumnRoles:
    """Choose among the columns after the tokens. `spans` are those of them that hold span tags."""
    last = len(columns) - 1
    filled = [column for column in range(token + 1, last + 1) if fraction(is_placeholder, columns[column]) < 1]
    if not filled:
        return ColumnRoles(token, last, "the last column holds no tags; --fields token leaves it out")

    def has_pos_tags(column: int) -> bool:
        return fraction(is_pos_tag, columns[column]) > 0.3

    if last in filled and (not spans or has_pos_tags(last) or fraction(is_span_tag, columns[last]) > 0.1):
        has_rival = len(filled) > 1 and (token > 0 or (spans and last not in spans))
        notice = f"tags are from the last column, {last + 1}; {_HOW_TO_CHOOSE}" if has_rival else ""
        return ColumnRoles(token, last, notice)
    likely = spans or list(filter(has_pos_tags, filled))
    if not likely and len(filled) > 1:
        error = f"the last column holds no tags, and several others may: {_HOW_TO_CHOOSE}"
        return ColumnRoles(token, last, error=error)
    tag = (likely or filled)[-1]
    notice = f"the last column holds no tags, so they are from column {tag + 1}; {_HOW_TO_CHOOSE}"
    return ColumnRoles(token, tag, notice)


def _are_span_tags(cells: Sequence[str]) -> bool:
    return fraction(is_span_tag, cells) >= 0.9 and any(cell == "O" or is_entity_tag(cell) for cell in cells)


def _are_sentence_ids(cells: Sequence[str]) -> bool:
    """Whether the cells differ, but most of them repeat the one above."""
    repeats = sum(above == cell for above, cell in pairwise(cells))
    return len(set(cells)) > 1 and 2 * repeats >= len(cells) - 1


def _is_numbering(sentences: Sequence[Sequence[Row]], columns: list[list[str]], column: int) -> bool:
    """Whether a column counts the tokens, from any start, or names their sentence."""
    neighbours = [pair for rows in sentences for pair in pairwise(rows)]
    are_numbers = fraction(_is_row_number, columns[column]) >= 0.9
    if not neighbours:
        return are_numbers and columns[column][0] in ("0", "1")
    if column + 2 == len(columns):
        # The one column that follows would have to hold the words, so it must not look like tags.
        if len(set(columns[-1])) == 1 or fraction(is_span_tag, columns[-1]) > 0.5:
            return False
    elif are_numbers or len(neighbours) > 1:
        # The name of a sentence stays the same while the next column changes.
        same = sum(above[column] == row[column] and above[column + 1] != row[column + 1] for above, row in neighbours)
        if same >= (0.5 if are_numbers else 0.9) * len(neighbours):
            return True
    rising = sum(_is_next_number(above[column], row[column]) for above, row in neighbours)
    return are_numbers and rising >= 0.6 * len(neighbours)


def _is_next_number(above: str, cell: str) -> bool:
    first, second = _is_row_number(above), _is_row_number(cell)
    return bool(first and second and int(first[1]) + 1 == int(second[1]))


# Telling CoNLL from prose and from tables


def _refuse_tagged_sentences(content: Content) -> None:
    """Refuse lines of words, a tab and tags. Each would be read as one long token with one long tag."""

    def is_tagged_sentence(line: str) -> bool:
        words, _, tags = (half.split() for half in line.partition("\t"))
        return line.count("\t") == 1 and len(words) > 1 and len(tags) > 1 and fraction(is_span_tag, tags) >= 0.5

    if fraction(is_tagged_sentence, [line for line in content.sample_lines[:200] if line.strip()]) > 0.5:
        raise refusal_of_text(content, "has a sentence and its tags on each line (ATIS-style TSV)")


def _judge_rows(content: Content, dialect: ConllDialect) -> Fit:
    """CoNLL has rows of one width, with a column whose cells look like tags or repeat as tags do."""
    sentences = sample_sentences([line for line in content.sample_lines if line != dialect.header])
    all_rows = [split_cells(line, dialect.tabs) for sentence in sentences for line in sentence]
    rows = [row for row in all_rows if len(row) == dialect.width]
    token = dialect.roles.token
    tag = -1 if dialect.roles.tag is None else dialect.roles.tag
    tags = [row[tag] for row in rows]

    # A table has a header and no blank lines, or quoted cells, or whole phrases in its cells.
    are_quoted = all(len(cell) > 2 and cell[0] == cell[-1] == '"' for cell in tags)
    phrases = sum(" " in row[token].strip() or " " in row[tag] for row in rows)
    if (dialect.header and len(sentences) == 1) or are_quoted or 2 * phrases > len(rows) > 2:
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
    first_cells = [split_cells(line, own.tabs)[0] for sentence in sample_sentences(lines) for line in sentence]
    if own.header or (common.roles.token < own.roles.token and len(first_cells) > 1):
        return False
    precedes_token = is_span_tag if common.roles.tag == 0 else _is_row_number
    if common.roles.token > own.roles.token and fraction(precedes_token, first_cells) < 1:
        return False
    common_tags, own_tags = _read_tags(common, lines), _read_tags(own, lines)
    own_are_clear = own_tags and all(is_tag(tag) and tag[:1].isalpha() for tag in own_tags)
    return common_tags is not None and (common_tags == own_tags or not own_are_clear)


def _read_tags(dialect: ConllDialect, lines: list[str]) -> list[str] | None:
    """The tag of every token, or None if a line does not fit the dialect."""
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

    @property
    def notice(self) -> str:
        return self.dialect.roles.notice if "tag" in self.fields else ""

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        dialect, roles = self.dialect, self.dialect.roles
        if roles.error and "tag" in self.fields:
            raise InputError(f"{source}: {roles.error}")
        known = {"token": roles.token} if roles.tag is None else {"token": roles.token, "tag": roles.tag}
        known |= {f"col{column + 1}": column for column in range(dialect.width)}
        columns = find_columns([name for name in self.fields if name != "tag" or "tag" in known], known, source)
        lines, faults = decode_lines(data)
        if dialect.header:  # Joined files repeat it.
            lines = ["" if line == dialect.header else line for line in lines]
        return parse_sentences(lines, faults, source, _SentenceReader(dialect, columns, lines).read)


class _SentenceReader:
    """Reads the sentences of one part. An irregular line is judged by the tags that the part's regular lines have."""

    def __init__(self, dialect: ConllDialect, columns: dict[str, int], all_lines: list[str]) -> None:
        self._dialect, self._columns, self._all_lines = dialect, columns, all_lines

    def read(self, lines: list[str]) -> Any:
        """The record of a sentence, or a `BadRecord`, or None if it holds only comments."""
        tabs, width = self._dialect.tabs, self._dialect.width
        rows: list[Row] = []
        too_wide = []
        for below, line in enumerate(lines):
            row = split_cells(line, tabs)
            if line[0] == "#" and self._is_comment(line, row, before_rows=not rows):
                continue
            if len(row) != width:
                if len(row) > width and not tabs:
                    too_wide.append(below)
                row = self._repair(line)
                if not row:
                    return self._wrong_width(line, below)
            rows.append(row)
        if len(too_wide) == len(rows) > 1:  # Another column is more likely than a space in every token.
            return self._wrong_width(lines[too_wide[0]], too_wide[0])
        return {name: [row[column] for row in rows] for name, column in self._columns.items()} if rows else None

    @cached_property
    def _seen_tags(self) -> set[str]:
        """The tags of the rows that cannot be comments."""
        dialect = self._dialect
        column = -1 if dialect.roles.tag is None else dialect.roles.tag
        tags = set()
        for _, sentence in find_sentences(self._all_lines):
            for line in dropwhile(lambda line: line[0] == "#", sentence):
                row = split_cells(line, dialect.tabs)
                if len(row) == dialect.width and not COMMENT.match(line):
                    tags.add(row[column])
        return tags

    def _wrong_width(self, line: str, below: int) -> BadRecord:
        expected = f"{self._dialect.width} columns with {'tabs' if self._dialect.tabs else 'spaces'} between"
        found = len(split_cells(line, self._dialect.tabs))
        return BadRecord(f"expected {expected}, found {found}: {line[:60]!r}", below)

    def _is_comment(self, line: str, row: Row, before_rows: bool) -> bool:
        """Whether a line that begins with "#" is a comment. Tokens begin so too, so it is one if it cannot be a row."""
        dialect = self._dialect
        if dialect.width == 1:
            return False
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
        if tag is None or extra < -1:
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
    record_end=SENTENCE_END,
    reads_any_text=True,
    variant=_variant,
    needs_survey=True,
    common_layout=_common_dialect,
)

"""Tell which column of a CoNLL file holds the tokens, and which the tags."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
Sentences = Sequence[Sequence[list[str]]]  # of rows of one width

is_span = re.compile(r"O|[BIESLUM][-_]\S+|[BI]").fullmatch
is_named_span = re.compile(r"[BI][-_][^\W\d]\S*|[SU]-[A-Z]{2}\S*").fullmatch  # unlike I, E-mail or B-52
is_capitals = re.compile(r"[A-Z][A-Z\d$+|_-]*").fullmatch
is_pos = re.compile(  # the Penn and Universal tags that are not common words
    r"CC|CD|DT|EX|FW|JJ[RS]?|LS|MD|NNP?S?|PDT|PRP\$?|RB[RS]?|RP|UH|VB[DGNPZ]?|WDT|WP\$?|WRB"
    r"|ADJ|ADP|ADV|AUX|[CS]CONJ|DET|INTJ|NOUN|NUM|PRON|PROPN|PUNCT|SYM|VERB"
).fullmatch
_is_blank = re.compile(r"[_-]?").fullmatch
_TOKEN_NAME = re.compile(r"(?i)(?:token|word|form|text)s?")
_TAG_NAME = re.compile(r"(?i)(?:(?:\w+_)?tag|label|ner|u?pos)s?")
_ROW_NUMBER = re.compile(r"(?:[0-9]+[-._:])*([0-9]{1,18})")
PICK = "--rename colN=tag takes column N"


class Roles(NamedTuple):
    token: int
    tag: int | None
    notice: str = ""  # of a choice that the user may not expect
    doubt: str = ""  # why the file cannot be read as it is


def is_tag(cell: str) -> bool:
    """Whether a cell is known for a tag, or for the lack of one, without seeing its file."""
    return bool(is_pos(cell) or _is_blank(cell) or (is_span(cell) and len(cell) > 1) or cell == "O")


def share(test: Callable[[_T], object], cells: Sequence[_T]) -> float:
    return sum(map(bool, map(test, cells))) / max(len(cells), 1)


def named(names: list[str], rows: Sequence[list[str]]) -> Roles | None:
    """The roles that a first row gives, if it is a header above these rows."""
    token = [column for column, name in enumerate(names) if _TOKEN_NAME.fullmatch(name)]
    tag = [column for column, name in enumerate(names) if _TAG_NAME.fullmatch(name)]
    if token and tag:
        return Roles(token[0], tag[-1])
    spans = [column for column, cells in enumerate(zip(*rows, strict=True)) if _are_spans(cells)]
    if not spans or any(map(is_tag, names)) or any(is_span(names[column]) for column in spans):
        return None
    if token:
        return Roles(token[0], spans[0], f"tags are from column {spans[0] + 1}, {names[spans[0]]}; {PICK}")
    return Roles(0, 1) if tag == spans == [1] and len(names) == 2 else None


def guessed(sentences: Sentences, width: int) -> Roles:
    """Tokens come first, after any numbering, and tags last, unless the cells plainly say otherwise."""
    columns = [[row[column] for rows in sentences for row in rows] for column in range(width)]
    token, last = 0, width - 1
    if width == 1 or not sentences:
        return Roles(0, last or None)
    while token < last and share(is_tag, columns[token + 1]) <= 0.5 and _numbers_rows(sentences, token, width):
        token += 1
    if token == last:
        return Roles(token, None, f"column {token} numbers the rows, so there are tokens and no tags")
    if token and len(sentences) == 1 and len(set(columns[0])) > 1 and _repeats(columns[0]):
        return Roles(token, last, doubt="column 1 tells the sentences apart: put a blank line after each instead")
    spans = [column for column in range(width) if _are_spans(columns[column])]
    if spans == [0] and share(is_tag, columns[last]) < 0.5:
        return Roles(1, 0, "tags are from column 1 and tokens from column 2")
    spans = [column for column in spans if column > token]
    filled = [column for column in range(token + 1, width) if share(_is_blank, columns[column]) < 1]
    if not filled:
        return Roles(token, last, "the last column holds no tags; --fields token leaves it out")
    can_be_tags = last in filled and (
        not spans or share(is_span, columns[last]) > 0.1 or share(is_pos, columns[last]) > 0.3
    )
    if can_be_tags:
        several = len(filled) > 1 and (token > 0 or (spans and last not in spans))
        return Roles(token, last, f"tags are from the last column, {width}; {PICK}" if several else "")
    likely = spans or [column for column in filled if share(is_pos, columns[column]) > 0.3]
    if not likely and len(filled) > 1:
        return Roles(token, last, doubt=f"the last column holds no tags, and several others may: {PICK}")
    tag = (likely or filled)[-1]
    return Roles(token, tag, f"the last column holds no tags, so they are from column {tag + 1}; {PICK}")


def is_row_number(cell: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch(cell))


def _are_spans(cells: Sequence[str]) -> bool:
    return share(is_span, cells) >= 0.9 and any(cell == "O" or is_named_span(cell) for cell in cells)


def _numbers_rows(sentences: Sentences, column: int, width: int) -> bool:
    """Whether a column counts the tokens, from any start, or names their sentence."""
    cells = [row[column] for rows in sentences for row in rows]
    pairs = [pair for rows in sentences for pair in pairwise(rows)]
    numbers = share(is_row_number, cells) >= 0.9
    if not pairs:
        return numbers and cells[0] in ("0", "1")
    if column + 2 == width:  # only words can follow, and they do not repeat like tags
        words = [row[-1] for rows in sentences for row in rows]
        if len(set(words)) == 1 or share(is_span, words) > 0.5:
            return False
    elif numbers or len(pairs) > 1:
        same = sum(above[column] == row[column] and above[column + 1] != row[column + 1] for above, row in pairs)
        if same >= (0.5 if numbers else 0.9) * len(pairs):
            return True
    return numbers and sum(_follows(above[column], row[column]) for above, row in pairs) >= 0.6 * len(pairs)


def _follows(above: str, cell: str) -> bool:
    first, second = _ROW_NUMBER.fullmatch(above), _ROW_NUMBER.fullmatch(cell)
    return bool(first and second and int(first[1]) + 1 == int(second[1]))


def _repeats(cells: Sequence[str]) -> bool:
    return 2 * sum(above == cell for above, cell in pairwise(cells)) >= len(cells) - 1

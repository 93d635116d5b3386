"""Tells which column of a CoNLL file holds the tokens, and which the tags."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardio.sources.formats.sentences import fraction, is_entity_tag, is_placeholder, is_pos_tag, is_span_tag, is_tag

Row = list[str]
is_row_number = re.compile(r"(?:[0-9]+[-._:])*([0-9]{1,18})").fullmatch  # As in "7" and "12-7".
_TOKEN_HEADING = re.compile(r"(?i)(?:token|word|form|text)s?")
_TAG_HEADING = re.compile(r"(?i)(?:(?:\w+_)?tag|label|ner|u?pos)s?")
_HOW_TO_CHOOSE = "--rename colN=tag takes column N"


class ColumnRoles(NamedTuple):
    """The columns of the tokens and the tags, counted from 0."""

    token: int
    tag: int | None
    notice: str = ""  # Tells of a choice that the user may not expect.
    error: str = ""  # Says why no tags can be read until the user chooses.


def roles_from_header(first_row: Row, other_rows: Sequence[Row]) -> ColumnRoles | None:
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


def guess_roles(sentences: Sequence[Sequence[Row]], width: int) -> ColumnRoles:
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
    parts_of_speech = [column for column in filled if fraction(is_pos_tag, columns[column]) > 0.3]
    if last in filled and (not spans or last in parts_of_speech or fraction(is_span_tag, columns[last]) > 0.1):
        has_rival = len(filled) > 1 and (token > 0 or (spans and last not in spans))
        notice = f"tags are from the last column, {last + 1}; {_HOW_TO_CHOOSE}" if has_rival else ""
        return ColumnRoles(token, last, notice)
    likely = spans or parts_of_speech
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
    are_numbers = fraction(is_row_number, columns[column]) >= 0.9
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
    first, second = is_row_number(above), is_row_number(cell)
    return bool(first and second and int(first[1]) + 1 == int(second[1]))

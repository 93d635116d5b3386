"""Finds the columns of the tokens and the tags among rows of cells, from a header or from the cells themselves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from shardio.format.tags import are_span_tags, fraction, is_outside, is_placeholder, is_pos_tag, is_span_tag, is_tag
from shardio.sources.formats.csv_cells import is_number
from shardio.sources.formats.sentences import describe_columns, find_tagged_columns
from shardio.sources.parts import Layout

Row = list[str]
TOKEN_HEADING = re.compile(r"(?i)(?:token|word|form|text)s?")
TAG_HEADING = re.compile(r"(?i)(?:(?:\w+_)?tag|label|ner|u?pos)s?")
is_row_number = re.compile(r"(?:[0-9]+[-._:])*([0-9]{1,18})").fullmatch  # As in "7" and "12-7".
_HOW_TO_CHOOSE = "--rename colN=tag takes column N"


class ColumnRoles(NamedTuple):
    """The columns of the tokens and the tags, counted from 0."""

    token: int
    tag: int | None
    notice: str = ""  # Tells of a choice that the user may not expect.
    error: str = ""  # Says why no tags can be read until the user chooses.
    layers: tuple[int, ...] = ()  # If there are any, the tags are the `outermost_entities` of these columns.

    def field_columns(self, fields: Sequence[str], width: int, source: str) -> dict[str, int]:
        """The column of each field: `token`, `tag` if there are tags, or any as `col1`, `col2` and so on."""
        named = {f"col{column + 1}": column for column in range(width)}
        return find_tagged_columns(fields, self.token, self.tag, named, source)

    def record(self, rows: Sequence[Row], columns: Mapping[str, int]) -> dict[str, Any]:
        """The record of a sentence's rows, with the fields that `field_columns` gave."""
        record = {name: [row[column] for row in rows] for name, column in columns.items()}
        if self.layers and "tag" in record:
            record["tag"] = outermost_entities([[row[column] or "O" for row in rows] for column in self.layers])
        return record

    def describe(self, format: str, names: Sequence[str], columns: Mapping[str, int], notice: str) -> Layout:
        """The layout of columns with these `names`, and with the fields that `field_columns` gave."""
        layout = describe_columns(format, names, columns, notice)
        if not self.layers or "tag" not in columns:
            return layout
        layers = [names[column] for column in self.layers]
        fields = dict(layout.fields) | {"tag": " and ".join(layers)}
        left_out = tuple(name for name in layout.left_out if name not in layers)
        return replace(layout, fields=tuple(fields.items()), left_out=left_out)


def roles_from_header(first_row: Row, other_rows: Sequence[Row]) -> ColumnRoles | None:
    """The roles that the first row gives to the columns, or None if it is not a header."""
    tokens = [column for column, name in enumerate(first_row) if TOKEN_HEADING.fullmatch(name)]
    tags = [column for column, name in enumerate(first_row) if TAG_HEADING.fullmatch(name)]
    if tokens and tags:
        roles = ColumnRoles(tokens[0], tags[-1])
        return prefer_outer_layer(roles, list(zip(*other_rows, strict=True))) if len(tags) > 1 else roles
    # A row with only one known heading is a header if it stands above span tags and holds no tag itself.
    spans = [column for column, cells in enumerate(zip(*other_rows, strict=True)) if are_span_tags(cells)]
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
        error = "column 1 tells the sentences apart: put a blank line after each, or a header above the columns"
        return ColumnRoles(token, last, error=error)
    spans = [column for column in range(width) if are_span_tags(columns[column])]
    if spans == [0] and fraction(is_tag, columns[last]) < 0.5:
        return ColumnRoles(1, 0, "tags are from column 1 and tokens from column 2")
    return choose_tag_column(columns, token)


def choose_tag_column(columns: Sequence[Sequence[str]], token: int) -> ColumnRoles:
    """Choose among the columns after the tokens. The last one is usual."""
    last = len(columns) - 1
    filled = [column for column in range(token + 1, last + 1) if fraction(is_placeholder, columns[column]) < 1]
    if not filled:
        return ColumnRoles(token, last, "the last column holds no tags; --fields token leaves it out")
    candidates = [column for column in filled if _may_be_tags(columns[column], columns[token])]
    if not candidates:
        notice = f"column {filled[-1] + 1} is taken for the tags, though it holds numbers or words"
        return ColumnRoles(token, filled[-1], f"{notice}; --fields token leaves it out")
    spans = [column for column in candidates if are_span_tags(columns[column])]

    def has_pos_tags(column: int) -> bool:
        return fraction(is_pos_tag, columns[column]) > 0.3

    if last in candidates and (not spans or has_pos_tags(last) or fraction(is_span_tag, columns[last]) > 0.1):
        roles = ColumnRoles(token, last)
        layers = [column for column in spans if not _are_chunk_tags(columns[column])]
        if len(candidates) > 1 and (token > 0 or len(layers) > 1 or (spans and last not in spans)):
            roles = roles._replace(notice=f"tags are from the last column, {last + 1}; {_HOW_TO_CHOOSE}")
    else:
        likely = spans or list(filter(has_pos_tags, candidates))
        if not likely and len(candidates) > 1:
            error = f"the last column holds no tags, and several others may: {_HOW_TO_CHOOSE}"
            return ColumnRoles(token, last, error=error)
        tag = (likely or candidates)[-1]
        holds = "numbers or words and not tags" if last in filled and last not in candidates else "no tags"
        notice = f"the last column holds {holds}, so they are from column {tag + 1}; {_HOW_TO_CHOOSE}"
        roles = ColumnRoles(token, tag, notice)
    return prefer_outer_layer(roles, columns)


def prefer_outer_layer(roles: ColumnRoles, columns: Sequence[Sequence[str]]) -> ColumnRoles:
    """If the chosen tags are an inner layer of nested entities, take the outermost entities instead."""
    layers = {
        column: {row: cell[2:] for row, cell in enumerate(cells) if is_span_tag(cell) and not is_outside(cell)}
        for column, cells in enumerate(columns)
        if column != roles.token and are_span_tags(cells) and not _are_chunk_tags(cells)
    }
    if roles.tag not in layers:
        return roles
    widest = max(layers, key=lambda column: len(layers[column]))
    inner, outer = layers[roles.tag], layers[widest]
    # Predicted tags beside the true ones are of the same types too, but they cover about as many tokens.
    is_related = inner.keys() <= outer.keys() or not set(inner.values()).isdisjoint(outer.values())
    if not (outer and is_related and 2 * len(inner) <= len(outer)):
        return roles
    uncovered = {row for layer in layers.values() for row in layer} - outer.keys()
    if len(uncovered) > len(outer) // 50:  # The innermost entities come first, so no one layer has the outer ones.
        notice = f"the entities are in layers, so tags are the outermost entities of them all; {_HOW_TO_CHOOSE}"
        return ColumnRoles(roles.token, widest, notice, layers=tuple(layers))
    notice = f"the entities are in layers, so tags are from the outer one, column {widest + 1}; {_HOW_TO_CHOOSE}"
    return ColumnRoles(roles.token, widest, notice)


def outermost_entities(layers: Sequence[Sequence[str]]) -> list[str]:
    """One sentence's tags for the longest entities of these layers that do not overlap."""
    entities: list[tuple[int, list[str]]] = []
    for tags in layers:
        for position, (above, tag) in enumerate(pairwise(["O", *tags])):
            if tag[0] in "IMEL" and above[0] in "BIM" and tag[1:] == above[1:]:
                entities[-1][1].append(tag)
            elif not is_outside(tag):
                entities.append((position, [tag]))
    merged = ["O"] * len(layers[0])
    for start, tags in sorted(entities, key=lambda entity: -len(entity[1])):
        if set(merged[start : start + len(tags)]) == {"O"}:
            merged[start : start + len(tags)] = tags
    return merged


def _may_be_tags(cells: Sequence[str], tokens: Sequence[str]) -> bool:
    """Numbers, such as heads and scores, are not tags. Nor are lemmas, which mostly repeat their tokens."""
    filled = [cell for cell in cells if not is_placeholder(cell)]
    words = [(cell, token) for cell, token in zip(cells, tokens, strict=True) if token.isalpha() and not is_tag(cell)]
    repeats = sum(cell[:3].lower() == token[:3].lower() for cell, token in words)
    return fraction(is_number, filled) < 0.9 and 2 * repeats <= len(cells)


def _are_chunk_tags(cells: Sequence[str]) -> bool:
    """Whether span tags mark phrases or segments, as in CoNLL-2003. They cover entities, but are no layer of them."""
    cover_nearly_all = len(cells) > 10 and fraction("O".__eq__, cells) < 0.2
    return cover_nearly_all or any(cell[2:] in ("NP", "VP", "PP") for cell in cells)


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

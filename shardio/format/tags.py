"""Recognises well-known tags by their spelling: span tags such as B-LOC, and parts of speech."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

is_span_tag = re.compile(r"O(?:\^\S+)?|[BIESLUM][-_]\S+|[BI]").fullmatch  # "^" joins the tags of a word's parts.
is_outside = re.compile(r"O(?:\^O)*").fullmatch
is_entity_tag = re.compile(r"[BI][-_][^\W\d]\S*|[SU]-[A-Z]{2}\S*").fullmatch  # B-LOC is, but not I, E-mail or B-52.
is_in_capitals = re.compile(r"[A-Z][A-Z\d$+|_-]*").fullmatch
is_placeholder = re.compile(r"[_-]?").fullmatch
is_pos_tag = re.compile(  # These are the Penn and Universal parts of speech that are not also common words.
    r"CC|CD|DT|EX|FW|JJ[RS]?|LS|MD|NNP?S?|PDT|PRP\$?|RB[RS]?|RP|UH|VB[DGNPZ]?|WDT|WP\$?|WRB"
    r"|ADJ|ADP|ADV|AUX|[CS]CONJ|DET|INTJ|NOUN|NUM|PRON|PROPN|PUNCT|SYM|VERB"
).fullmatch


def is_tag(cell: str) -> bool:
    """Whether a cell is a well-known tag, or a placeholder for one. The words "B" and "I" are not."""
    return bool(is_pos_tag(cell) or is_placeholder(cell) or (is_span_tag(cell) and cell not in ("B", "I")))


def fraction(test: Callable[[T], object], items: Sequence[T]) -> float:
    """The fraction of the items that pass a test, or 0 if there are none."""
    return sum(map(bool, map(test, items))) / max(len(items), 1)


def are_span_tags(cells: Sequence[str]) -> bool:
    """Whether nearly all cells are span tags, and not only the words "B" and "I"."""
    return fraction(is_span_tag, cells) >= 0.9 and any(cell == "O" or is_entity_tag(cell) for cell in cells)


def are_pos_tags(cells: Sequence[str]) -> bool:
    """Whether enough cells are known parts of speech, in either letter case, to take the others for such too."""
    return fraction(lambda cell: is_pos_tag(cell.upper()), cells) > 0.3


def are_known_tags(cells: Sequence[str]) -> bool:
    return are_span_tags(cells) or are_pos_tags(cells)

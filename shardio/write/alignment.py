"""Finds tags that do not match their words in number.

Where a list plainly holds a tag for each word, such a record is bad. Elsewhere the list may be a translation or a few
classes, so the records are only counted, and the user is told if the lengths agree in most of them but not in all.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import numpy as np

from shardio.format.chunk import Array, Chunk
from shardio.format.schema import JSON, WORD_NAMES, is_aligned_name
from shardio.format.tags import fraction, is_entity_tag, is_pos_tag, is_span_tag
from shardio.sources.parts import Place

_TAG_NAMES = ("tag", "tag_idx", "ner_tags", "pos_tags", "chunk_tags")  # Whatever these hold, it is one for each word.
_POSSIBLE_TAG_NAMES = ("ner", "pos", "upos", "xpos", "slots")  # These count as tags only if their values are tags.
_WORD_LIST_NAMES = (*WORD_NAMES, "input_ids")

IsLabels = Callable[[str], bool]  # Says whether the column of a name holds labels.


def misaligned_tags(record: Mapping[str, Any], is_labels: IsLabels) -> str | None:
    """Why the record is bad, if it has a list of tags that is as long as none of its lists of words."""
    lengths = {name: len(record[name]) for name in _WORD_LIST_NAMES if isinstance(record.get(name), list)}
    words = next((name for name in lengths if name in WORD_NAMES), None)
    if words is None:
        return None
    for name, value in record.items():
        is_misaligned = isinstance(value, list) and len(value) not in lengths.values()
        if is_misaligned and (name in _TAG_NAMES or (_may_hold_tags(name, is_labels) and _are_plainly_tags(value))):
            return explain_unequal_lengths(record, name, words)
    return None


def explain_unequal_lengths(record: Mapping[str, Any], name: str, other: str) -> str:
    """The fault of a record in which two lists should be equally long."""
    return f"field {name!r} has length {len(record[name])}, but {other!r} has length {len(record[other])}"


def may_have_misaligned_tags(chunks: Mapping[str, Chunk], is_labels: IsLabels, has_tags: Callable[[str], bool]) -> bool:
    """False only if `misaligned_tags` would pass all these records. `has_tags` says if a column has any known tag."""
    words = [chunk for name, chunk in chunks.items() if name in WORD_NAMES]
    if not words:
        return False
    for name, chunk in chunks.items():
        if (name in _TAG_NAMES or _may_hold_tags(name, is_labels)) and not lengths_agree([chunk, *words]):
            if chunk.type == JSON:
                is_suspect = list in map(type, chunk.values)
            else:
                is_suspect = chunk.type.is_list and (name in _TAG_NAMES or (chunk.type.is_text and has_tags(name)))
            if is_suspect:
                return True
    return False


def lengths_agree(chunks: list[Chunk]) -> bool:
    """Whether, in each row, all of these lists that are not missing are equally long. JSON may hold any lists."""
    if any(chunk.type == JSON for chunk in chunks):
        return False
    lists = [(chunk.lengths, chunk.missing) for chunk in chunks if chunk.lengths is not None]
    if len({lengths.tobytes() for lengths, _ in lists}) <= 1:  # This is usual, and far cheaper than calls to numpy.
        return True
    longest = np.max([lengths for lengths, _ in lists], axis=0)
    for lengths, missing in lists:
        differs = lengths != longest
        if np.any(differs if missing is None else differs & (missing == 0)):
            return False
    return True


def is_known_tag(word: str) -> bool:
    return bool(word == "O" or is_entity_tag(word) or is_pos_tag(word))


def _may_hold_tags(name: str, is_labels: IsLabels) -> bool:
    return name not in WORD_NAMES and (is_labels(name) or is_aligned_name(name) or name in _POSSIBLE_TAG_NAMES)


def _are_plainly_tags(items: list[Any]) -> bool:
    """A lone "B-movie" or "NUM" may be a class."""
    if set(map(type, items)) != {str}:
        return False
    if all(map(is_span_tag, items)):
        return "O" in items or (len(items) > 1 and any(map(is_entity_tag, items)))
    return len(items) > 1 and fraction(is_pos_tag, items) > 0.5


@dataclass
class LengthAgreement:
    """In how many records a list column is as long as the `words`, and the first in which it is not."""

    words: str
    equal: int = 0
    unequal: int = 0
    first_unequal: Place | None = None

    def add(self, other: "LengthAgreement", earlier_lines: int) -> None:
        """Add the counts of a later part."""
        self.equal += other.equal
        self.unequal += other.unequal
        self.first_unequal = self.first_unequal or (other.first_unequal and other.first_unequal.after(earlier_lines))

    def notice(self, name: str, is_labels: bool) -> str:
        """What to tell the user, if anything. For labels, half of the records are enough."""
        mostly_agree = self.equal >= self.unequal if is_labels else self.equal > self.unequal
        if not (self.unequal and mostly_agree):
            return ""
        return (
            f"{self.first_unequal}: {name!r} and {self.words!r} differ in length, as they do in {self.unequal:,} of "
            f"{self.equal + self.unequal:,} records; if {name!r} has an item for each of {self.words!r}, mend those"
        )


def count_agreement(
    chunks: Mapping[str, Chunk], is_labels: IsLabels, place: Callable[[int], Place], counts: dict[str, LengthAgreement]
) -> None:
    """Compare the list columns of a run with its words, or if none is named so, with the likeliest column."""
    lists = {name: chunk for name, chunk in chunks.items() if chunk.lengths is not None}
    references = [name for name in lists if name in _WORD_LIST_NAMES]
    if not references:
        references = sorted(filterfalse(is_labels, lists), key=lambda name: not lists[name].type.is_text)[:1]
    if not references:
        return
    for name, chunk in lists.items():
        if name in references:
            continue
        agreement = counts.setdefault(name, LengthAgreement(references[0]))
        lengths, word_lengths = chunk.lengths, lists[references[0]].lengths
        assert lengths is not None and word_lengths is not None
        if chunk.missing is None and lengths.tobytes() == word_lengths.tobytes():  # This is usual, and cheap to see.
            agreement.equal += int(np.count_nonzero(lengths))
            continue
        is_equal, is_compared = _compare(chunk, (lists[reference] for reference in references))
        agreement.equal += int(np.count_nonzero(is_equal & is_compared))
        unequal = np.flatnonzero(is_compared > is_equal)
        agreement.unequal += len(unequal)
        if len(unequal) and agreement.first_unequal is None:
            agreement.first_unequal = place(int(unequal[0]))


def _compare(chunk: Chunk, references: Iterable[Chunk]) -> tuple[Array, Array]:
    """For each row, whether it is as long as in some reference, and whether both it and some words are there."""
    is_equal = has_words = np.zeros(len(chunk), bool)
    for reference in references:
        assert reference.lengths is not None
        is_equal = is_equal | (chunk.lengths == reference.lengths)
        has_words = has_words | (reference.lengths > 0)
    return is_equal, has_words if chunk.missing is None else has_words & (chunk.missing == 0)

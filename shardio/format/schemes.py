"""The schemes of span tags, such as BIO: which tag may follow which, and where an entity ends.

All of that depends only on two neighbouring tags, so a corpus is described by how often each such transition occurs.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shardio.format.tags import is_outside

# The prefixes of each scheme. Of the schemes that fit a corpus equally well, the first is taken.
_PREFIXES = {"IO": "IO", "BIO": "BIO", "IOB1": "BIO", "BIOES": "BIOES", "BMES": "BMESO", "BILOU": "BILOU"}
_AS_BIOES = {"M": "I", "L": "E", "U": "S"}
_PREFIXED = re.compile(r"([BIESMLU])(?:[-_](.+))?")
_SUFFIXED = re.compile(r"(.+)[-_]([BIESMLU])")
_NO_TYPE = "_"  # This is what seqeval calls the type of a bare B or I.


class SpanTag(NamedTuple):
    """A tag's prefix and its entity's type. A tag that no scheme has gets the prefix "?", and is in no entity."""

    prefix: str
    type: str | None = None

    @property
    def role(self) -> str:
        """The prefix that BIOES has for the same place in an entity."""
        return _AS_BIOES.get(self.prefix, self.prefix)


class Transition(NamedTuple):
    """Two neighbouring tags. Before an example's first token and after its last stands `OUTSIDE`."""

    first: SpanTag
    second: SpanTag

    @property
    def continues_entity(self) -> bool:
        """Whether both tags are in one entity. As in conlleval, an I that continues none begins one."""
        return self.first.role in "BI" and self.second.role in "IE" and self.first.type == self.second.type

    def is_valid(self, scheme: str) -> bool:
        """Whether a scheme allows the second tag after the first."""
        if self.second.prefix not in _PREFIXES[scheme]:
            return False
        if scheme == "IO":
            return True
        if scheme == "IOB1":  # A B only separates two entities of one type.
            return self.second.prefix != "B" or self.first.type == self.second.type
        if scheme == "BIO":
            return self.second.prefix != "I" or self.continues_entity
        return self.continues_entity or (self.first.role not in "BI" and self.second.role not in "IE")


OUTSIDE = SpanTag("O")


def parse_span_tags(counts: Mapping[str, int]) -> dict[str, SpanTag] | None:
    """Parses the distinct tags of a column, given with their counts. Returns None if they are not span tags."""
    tags = {name: _parse(name) for name in counts}
    # Some corpora put the type first, as in PER-B. A column is read so if most of its entity tags fit only that way.
    suffixed = {name: SpanTag(match[2], match[1]) for name in counts if (match := _SUFFIXED.fullmatch(name))}
    only_suffixed = sum(counts[name] for name in suffixed if tags[name].prefix == "?")
    if 2 * only_suffixed > sum(counts[name] for name, tag in tags.items() if tag != OUTSIDE):
        tags |= suffixed
    by_prefix: Counter[str] = Counter()
    for name, tag in tags.items():
        by_prefix[tag.prefix] += counts[name]
    total = by_prefix.total()
    if not total:
        return None
    is_mostly_outside = 2 * by_prefix["O"] >= total
    if any(tag.prefix in "BI" or tag.type not in (None, _NO_TYPE) for tag in tags.values()):
        return tags if by_prefix["?"] <= 0.1 * total or is_mostly_outside else None
    if is_mostly_outside:  # IO is also written without prefixes, as in PER PER O.
        return {name: tag if tag == OUTSIDE else SpanTag("I", name) for name, tag in tags.items()}
    return None


def _parse(name: str) -> SpanTag:
    if match := _PREFIXED.fullmatch(name):
        return SpanTag(match[1], match[2] or _NO_TYPE)
    return OUTSIDE if is_outside(name) else SpanTag("?")


def find_scheme(counts: Mapping[Transition, int]) -> str:
    """Returns the scheme with the fewest invalid transitions, and among those with the fewest tags that it lacks."""

    def faults(scheme: str) -> tuple[int, int]:
        invalid = sum(count for transition, count in counts.items() if not transition.is_valid(scheme))
        foreign = sum(count for (_, tag), count in counts.items() if tag.prefix not in _PREFIXES[scheme])
        return invalid, foreign

    return min(_PREFIXES, key=faults)


def count_entities(counts: Mapping[Transition, int]) -> dict[str, int]:
    """Returns the number of entities of each type, the commonest first."""
    entities: Counter[str] = Counter()
    for transition, count in counts.items():
        if transition.second.type is not None and not transition.continues_entity:
            entities[transition.second.type] += count
    return dict(entities.most_common())

"""Scans a column of span tags for its scheme, its entities and its invalid transitions."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardio.format.chunk import Array, Chunk
from shardio.format.schemes import OUTSIDE, SpanTag, Transition, count_entities, find_scheme
from shardio.read.reader import Record, RecordDecoder
from shardio.read.store import Store

_CONTEXT = 3  # An example of a transition shows this many tokens on each side.


class _TransitionCounter:
    """Counts the pairs of neighbouring tag ids. The id `edge` stands for an example's start or end.

    Ids that have no name, such as the -100 of a word's later pieces, are passed over.

    Attributes:
        counts: How often each pair occurs.
        first_places: Where it first does: the example's position, and the index of the pair's second token.
    """

    def __init__(self, edge: int) -> None:
        self.counts: Counter[tuple[int, int]] = Counter()
        self.first_places: dict[tuple[int, int], tuple[int, int]] = {}
        self._edge = edge
        self._examples = 0

    def add(self, chunk: Chunk) -> None:
        """Counts the tags of the next examples."""
        assert chunk.lengths is not None
        edge, ends = self._edge, chunk.lengths.cumsum()
        ids = chunk.values.astype(np.int64)
        ids = np.insert(np.where(ids < edge, ids, -1), ends, edge)  # Each example is followed by an edge.
        kept = np.flatnonzero(ids >= 0)
        seconds = ids[kept]
        keys: Array = np.append(edge, seconds[:-1]) * (edge + 1) + seconds
        distinct, counts = np.unique(keys, return_counts=True)
        pairs = [divmod(key, edge + 1) for key in distinct.tolist()]
        self.counts.update(dict(zip(pairs, counts.tolist(), strict=True)))
        if len(self.counts) > len(self.first_places):  # Finding the places is slower, and seldom needed.
            firsts = kept[np.unique(keys, return_index=True)[1]]
            starts = chunk.starts() + np.arange(len(chunk))
            rows = starts.searchsorted(firsts, "right") - 1
            for pair, row, index in zip(pairs, rows.tolist(), (firsts - starts[rows]).tolist(), strict=True):
                self.first_places.setdefault(pair, (self._examples + row, index))
        self._examples += len(chunk)


def describe_entities(
    store: Store, column: str, tags: Mapping[str, SpanTag], chunks: Iterable[Chunk], token_column: str | None
) -> dict[str, Any]:
    """Describes a column of span tags, as plain JSON.

    Args:
        store: The dataset.
        column: The column's name.
        tags: What each tag that occurs in it means.
        chunks: The whole column, in order.
        token_column: The column whose tokens the examples of invalid transitions show.
    """
    names: list[str | None] = [*store.vocab(column).words, None]
    counter = _TransitionCounter(edge=len(names) - 1)
    for chunk in chunks:
        counter.add(chunk)
    parsed = [OUTSIDE if name is None else tags.get(name, OUTSIDE) for name in names]
    transitions = {(first, second): Transition(parsed[first], parsed[second]) for first, second in counter.counts}
    counts: Counter[Transition] = Counter()
    for pair, transition in transitions.items():
        counts[transition] += counter.counts[pair]

    scheme = find_scheme(counts)
    invalid = [pair for pair, _ in counter.counts.most_common() if not transitions[pair].is_valid(scheme)]
    decoder = RecordDecoder(store, [column] if token_column in (None, column) else [column, str(token_column)])
    examples = {}
    for pair in sorted(invalid, key=counter.first_places.__getitem__):  # In this order, no block is decoded twice.
        position, index = counter.first_places[pair]
        (record,) = decoder.at(np.array([position]))
        excerpt = _excerpt(record | name_labels(store, record), column, token_column, index)
        examples[pair] = {"position": position, "index": index, **excerpt}
    return {
        "scheme": scheme,
        "entities": count_entities(counts),
        "invalid": sum(counter.counts[pair] for pair in invalid),
        "invalid_transitions": [
            {"from": names[pair[0]], "to": names[pair[1]], "count": counter.counts[pair], "example": examples[pair]}
            for pair in invalid
        ],
    }


def _excerpt(record: Record, column: str, token_column: str | None, index: int) -> dict[str, Any]:
    """Returns the tags around an index, and their tokens if the record has one for each tag."""
    around = slice(max(index - _CONTEXT, 0), index + _CONTEXT)
    tags, tokens = record[column], record.get(token_column or "") or []
    return {"tokens": tokens[around] if len(tokens) == len(tags) else None, "tags": tags[around]}


def name_labels(store: Store, record: Record) -> Record:
    """Returns the record's int labels that have names, as those names. An int without one, such as -100, stays."""
    named = {}
    for name, value in record.items():
        column = store.columns[name]
        if column.type.item == "int" and column.dictionary and value is not None:
            names = dict(enumerate(store.vocab(name).words))
            named[name] = list(map(names.get, value, value)) if column.type.is_list else names.get(value, value)
    return named

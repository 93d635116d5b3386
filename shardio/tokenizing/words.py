"""Cuts words into pieces, and puts each word's tags on its first piece."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from shardio.errors import listing
from shardio.format.schema import LABEL_PAD
from shardio.sources.parts import BadRecord, Occurrence, Place
from shardio.tokenizing.encoder import DROPPED_WORDS, Encoder, Fields, Pieces, explain_wrong_type

NO_WORD = -1  # This is the word id of a special piece, such as [CLS].
WORD_COLUMNS = ("example", "words", "word_ids", "no_piece")  # These lead from a row back to its words.
NO_PIECE = "words, such as empty or invisible ones, get no piece from the tokenizer, and so no label"


class LabelMapping(NamedTuple):
    """How the labels in a `column` of the records become those of an `output` column.

    Attributes:
        new_labels: The new value of each label. With None, the labels stay as they are.
        no_label: What a piece without a label gets. Labels that stay as they are must be of its type.
    """

    column: str
    output: str
    new_labels: Mapping[Any, Any] | None = None
    no_label: int | str = LABEL_PAD

    def translate(self, labels: list[Any]) -> list[Any] | BadRecord:
        """Returns the new value of each label. A negative int stands for no label."""
        distinct = dict.fromkeys(labels)
        known = [label for label in distinct if isinstance(label, str) or label >= 0]
        new_labels = dict(zip(known, known, strict=True)) if self.new_labels is None else self.new_labels
        if unseen := [label for label in known if label not in new_labels]:
            return BadRecord(f"{self.column!r} has labels that vocab does not: {listing(unseen)}")
        return [new_labels.get(label, self.no_label) for label in labels]


class _Sentence(NamedTuple):
    """The words of an example, and for each output column of tags a label for each word."""

    words: list[str]
    labels: dict[str, list[Any]]


@dataclass(frozen=True, kw_only=True)
class WordEncoder(Encoder):
    """Gives a model's inputs and a column for each of `tags`. Its rows have the `WORD_COLUMNS` too."""

    tags: tuple[LabelMapping, ...] = ()

    @property
    def inputs(self) -> list[str]:
        return [self.column, *(tags.column for tags in self.tags)]

    @property
    def outputs(self) -> list[str]:
        return [*self.settings.pads, "attention_mask", *self.label_columns]

    @property
    def label_columns(self) -> list[str]:
        return [tags.output for tags in self.tags]

    def _prepare(self, record: Fields) -> _Sentence | BadRecord:
        words = record.get(self.column) or []
        if not isinstance(words, list) or not set(map(type, words)) <= {str}:
            return explain_wrong_type(self.column, record, "a list of strings")
        "".join(words).encode()  # This raises for a lone surrogate, which `_prepare_safely` reports.
        labels = {}
        for tags in self.tags:
            found = self._word_labels(tags, record, len(words))
            if isinstance(found, BadRecord):
                return found
            labels[tags.output] = found
        if prefix := self.settings.word_prefix:
            words = [prefix + word for word in words]
        return _Sentence(words, labels)

    def _word_labels(self, tags: LabelMapping, record: Fields, word_count: int) -> list[Any] | BadRecord:
        """Returns a label for each word. If the list of tags is missing, no word has one."""
        values = record.get(tags.column)
        if values is None:
            return [tags.no_label] * word_count
        kind = type(tags.no_label)
        if tags.new_labels is None and not (isinstance(values, list) and set(map(type, values)) <= {kind}):
            return explain_wrong_type(tags.column, record, f"a list of {'strings' if kind is str else 'ints'}")
        if len(values) != word_count:
            return BadRecord(f"{tags.column!r} has length {len(values)}, but {self.column!r} has length {word_count}")
        return tags.translate(values)

    def _run(self, backend: Any, prepared: list[_Sentence]) -> list[Any]:
        sentences = [sentence.words for sentence in prepared]
        return list(backend.encode_batch(sentences, is_pretokenized=True))

    def _rows(self, prepared: _Sentence, encoding: Any, place: Place) -> Iterator[dict[str, Any] | Occurrence]:
        word_ids = [NO_WORD if word is None else word for word in encoding.word_ids]
        pieces = {"input_ids": encoding.ids}
        if "token_type_ids" in self.settings.pads:
            pieces["token_type_ids"] = encoding.type_ids
        pieces["attention_mask"] = encoding.attention_mask
        for tags in self.tags:
            labels, no_label = prepared.labels[tags.output], tags.no_label
            pieces[tags.output] = [
                no_label if word in (previous, NO_WORD) else labels[word]
                for previous, word in pairwise([NO_WORD, *word_ids])
            ]
        pieces["word_ids"] = word_ids

        word_count = len(prepared.words)
        without_piece = sorted(set(range(word_count)).difference(word_ids))
        if without_piece:
            yield Occurrence(NO_PIECE, len(without_piece))
        for row in self._fit(pieces, place):
            if isinstance(row, Occurrence):
                yield row
                continue
            yield {**row, "example": place.number, "words": word_count, "no_piece": without_piece}
            without_piece = []  # Only an example's first row lists them.

    def _cuts(self, pieces: Pieces, first: int, end: int, room: int) -> list[int]:
        """Cuts between words. Only a word that is longer than a row is cut itself."""
        word_ids, cuts = pieces["word_ids"], [first]
        while cuts[-1] + room < end:
            start, stop = cuts[-1], cuts[-1] + room
            if word_ids[stop] != word_ids[start]:
                stop = word_ids.index(word_ids[stop], start)
            cuts.append(stop)
        return [*cuts, end]

    def _count_losses(self, pieces: Pieces, cut: int) -> Iterator[Occurrence]:
        yield from super()._count_losses(pieces, cut)
        word_ids = pieces["word_ids"]
        yield Occurrence(DROPPED_WORDS, len(set(word_ids[cut:]).difference(word_ids[:cut], [NO_WORD])))

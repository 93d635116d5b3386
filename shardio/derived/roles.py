"""Decides what `tokenize` does with each column of its source, and which ids the labels get."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardio.errors import ShardWarning, UsageError, listing
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, JSON, is_aligned_name, is_label_name, pick_length_column
from shardio.format.vocab import Vocab
from shardio.read import ids
from shardio.read.store import Store
from shardio.tokenizing.words import LabelMapping
from shardio.write.options import LabelOrder

LabelOrders = dict[str, LabelOrder | None]  # For each label column of the result, its labels by id, if they have names.


@dataclass(frozen=True)
class ChosenColumns:
    """The columns of one dataset that `tokenize` reads, by what it does with them.

    Attributes:
        content: The column of words, text or messages.
        tags: The columns that have a tag for each word, by their names in the result.
        kept: The columns that are copied, by their names in the result.
    """

    store: Store
    content: str
    tags: dict[str, Column]
    kept: dict[str, Column]

    @classmethod
    def for_words(
        cls, store: Store, words: str | None, tags: str | Iterable[str] | None, keep: Mapping[str, str]
    ) -> "ChosenColumns":
        """Chooses words and their tags. Those that are not named are found."""
        words = _find_words_column(store, words)
        names = {"labels": tags} if tags is None or isinstance(tags, str) else {name: name for name in tags}
        found = {output: column for output, name in names.items() if (column := _find_tags_column(store, name, keep))}
        roles = cls(store, words, found, _find_kept_columns(store, keep))
        for column in roles.kept.values():
            if roles.follows_words(column):
                raise UsageError(
                    f"keep is for columns with one value for each example, but {column.name!r} has one for each word, "
                    "which would not line up with the pieces: name it in tags=[...] if it holds tags"
                )
        return roles

    @classmethod
    def for_content(cls, store: Store, option: str, name: str, keep: Mapping[str, str]) -> "ChosenColumns":
        """Chooses a column of texts or of chats, which the argument `option` has named."""
        if store.select(name)[0].type != JSON:
            wanted = "strings" if option == "text" else "lists of messages"
            raise UsageError(f"{option} must name a column of {wanted}; {_describe_columns(store)}")
        return cls(store, name, {}, _find_kept_columns(store, keep))

    def follows_words(self, column: Column) -> bool:
        """Whether a column is a list with an item for each word, as far as its name and the index show."""
        if not (column.type.is_list and self.store.columns[self.content].type.is_list):
            return False
        same_counts = np.array_equal(self.store.items(column.name), self.store.items(self.content))
        return same_counts or is_aligned_name(column.name)

    def dropped_labels(self) -> list[Column]:
        """Returns the label columns that the result would lack."""
        used = {self.content, *(column.name for column in (*self.tags.values(), *self.kept.values()))}
        unused = (column for name, column in self.store.columns.items() if name not in used)
        return [column for column in unused if column.kind == "labels" or is_label_name(column.name)]

    def label_columns(self, vocabs: Mapping[str, Vocab]) -> dict[str, Column]:
        """Returns the columns that give labels, by their names in the result. A vocabulary makes strings labels."""
        kept = {
            output: column
            for output, column in self.kept.items()
            if column.kind == "labels" or (column.type == JSON and (column.name in vocabs or output in vocabs))
        }
        return self.tags | kept

    def mapping(self, column: Column, output: str, order: LabelOrder | None) -> LabelMapping:
        """Returns how a column's values become the ids of labels in this order."""
        if not column.dictionary or order is None:
            return LabelMapping(column.name, output)
        id_of_label = {label: label_id for label_id, label in enumerate(order)}
        own = _as_labels(self.store.vocab(column.name)).words
        # Records hold the labels themselves, or else ints that the column's vocabulary names.
        values: Iterable[object] = range(len(own)) if column.type.item == "int" else own
        new_ids = {value: id_of_label[label] for value, label in zip(values, own, strict=True) if label in id_of_label}
        return LabelMapping(column.name, output, new_ids)


def number_labels(members: Sequence[ChosenColumns], vocab: Mapping[str, Vocab] | Vocab | None) -> LabelOrders:
    """Returns one numbering for all members: that of the user's vocabularies, or else that of their own, joined."""
    vocabs = {} if isinstance(vocab, Vocab) else ids.check_vocabs(vocab)
    sources: dict[str, list[tuple[Store, Column]]] = {}
    for roles in members:
        for output, column in roles.label_columns(vocabs).items():
            sources.setdefault(output, []).append((roles.store, column))
    for roles in members:  # Plain ints are labels too, if another member has labels in their column.
        for output, column in roles.kept.items():
            if output in sources and column.type.item == "int" and column.kind != "labels":
                sources[output].append((roles.store, column))
    if isinstance(vocab, Vocab):
        outputs = list(members[0].tags or sources)
        if len(outputs) > 1:
            raise UsageError(f"vocab must be a dict by column, since there are labels in {listing(outputs)}")
        vocabs = dict.fromkeys(outputs, vocab)
        plain = [column.name for column in members[0].kept.values() if column.type == JSON]
        if plain and not outputs:  # These may be ids or notes as well as classes, so the user must say which.
            warnings.warn(
                f"vocab is not used, since no column holds labels. If {listing(plain)} holds classes, give vocab as "
                "a dict by column",
                ShardWarning,
                stacklevel=3,
            )

    given, wanted = {}, []
    for output, found in sources.items():
        # The name in the source is tried before that in the result, unless the result has another column of that name.
        names = sorted([output, *(column.name for _, column in found)], key=lambda name: name in sources)
        if isinstance(vocab, Vocab):  # It has been assigned to its column of the result.
            names = [output]
        given[output] = next((vocabs[name] for name in names if name in vocabs), None)
        wanted += names
    if wanted and isinstance(vocab, Mapping) and vocabs.keys().isdisjoint(wanted):
        choices = " or ".join(map(repr, dict.fromkeys(wanted)))
        raise UsageError(f"vocab is for {listing(vocabs)}, but must have {choices}")
    return {output: _choose_order(found, given[output]) for output, found in sources.items()}


def _choose_order(sources: list[tuple[Store, Column]], given: Vocab | None) -> LabelOrder | None:
    """Returns the labels of one column of the result, and warns if other data in this process has them otherwise."""
    named = [(store, column) for store, column in sources if column.dictionary]
    if not named:
        return None if given is None else _as_labels(given).words
    store, name = named[0][0], named[0][1].name
    vocab, label = store.vocab(name), ""
    if given is not None:
        vocab = given
    elif len(sources) > 1:
        for other, column in sources:
            if not column.dictionary and column.type.item != "none":
                raise UsageError(
                    f"the labels of {name!r} have names in {store.folder.label}, but not in {other.folder.label}, so "
                    "they cannot be numbered jointly: give vocab="
                )
        vocab = ids.join_vocabs([_as_labels(member.vocab(column.name)) for member, column in named])
        label = f"the mixture of {listing(member.folder.label for member, _ in sources)}"
    ids.warn_of_other_ids(store, {name: vocab}, [name], () if given is None else [name], label)
    return _as_labels(vocab).words


def _as_labels(vocab: Vocab) -> Vocab:
    """Returns a vocabulary of words without <pad>, and without <unk> unless that occurs. Those are no classes."""
    if vocab.kind == "labels":
        return vocab
    first = vocab.first if vocab.counts[vocab.first] else vocab.first + 1
    return Vocab(vocab.words[first:], kind="labels", counts=vocab.counts[first:])


def _find_words_column(store: Store, name: str | None) -> str:
    candidates = [c.name for c in store.select(name) if c.type.is_text and (name or c.kind != "labels")]
    found = pick_length_column(candidates)
    if found is None:
        raise UsageError(
            "words must name a column of lists of strings, or else text or messages one of raw texts or of chats; "
            + _describe_columns(store)
        )
    return found


def _find_kept_columns(store: Store, keep: Mapping[str, str]) -> dict[str, Column]:
    kept = {keep[column.name]: column for column in store.select(list(keep))}
    if len(kept) < len(keep) or not all(isinstance(name, str) for name in kept):
        raise UsageError(f"keep must give each column a name of its own, not {keep!r:.100}")
    return kept


def _find_tags_column(store: Store, name: str | None, keep: Mapping[str, str]) -> Column | None:
    """Returns the column of this name, or else the only list of labels, or none."""
    lists = [column for column in store.select(name) if column.type in (CODES, INTS)]
    candidates = lists if name else [c for c in lists if c.kind == "labels" and c.name not in keep]
    if len(candidates) > 1 or (name and not candidates):
        raise UsageError(
            f"tags must name one column with a tag for each word, or a list of those; {_describe_columns(store)}"
        )
    return candidates[0] if candidates else None


def _describe_columns(store: Store) -> str:
    columns = ", ".join(f"{name!r} ({column.type.describe()})" for name, column in store.columns.items())
    return f"{store.folder.label} has {columns}"

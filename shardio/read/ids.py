"""Translates a dataset's stored codes into the ids of the vocabulary in use, and warns where ids would disagree."""

import warnings
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from hashlib import sha256
from itertools import compress
from typing import NamedTuple

import numpy as np

from shardio.errors import InputError, ShardError, ShardWarning, UsageError, listing
from shardio.format.chunk import Array, Chunk
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, JSON
from shardio.format.vocab import Vocab, by_count, with_lazy_counts
from shardio.read.store import Store, Vocabs


class _OpenedColumn(NamedTuple):
    """A dataset that was opened with some column, and whether the user gave the vocabulary for that column."""

    key: str
    label: str
    vocabs: Mapping[str, Vocab]
    was_given: bool


# For each column name, this holds the first dataset that the process opened with it. Later ones are compared with it.
_first_opened: dict[str, _OpenedColumn] = {}
_compared: set[tuple[str, str, str]] = set()


def check_vocabs(vocab: Mapping[str, Vocab] | None) -> Mapping[str, Vocab]:
    """Return the user's `vocab` argument as a mapping, or refuse it."""
    if isinstance(vocab, Vocabs):  # Looking at its values would load them all.
        return vocab
    if vocab is not None and not (isinstance(vocab, Mapping) and all(isinstance(v, Vocab) for v in vocab.values())):
        raise UsageError("vocab must map column names to Vocab objects, as another dataset's .vocab does")
    return vocab or {}


def given_vocabs(
    store: Store, columns: list[Column], vocab: Mapping[str, Vocab], raw: Container[str]
) -> dict[str, Vocab]:
    """Return those of the user's vocabularies that apply to these columns."""
    if vocab and not any(name in store.columns for name in vocab):
        raise UsageError(f"vocab is for {listing(vocab)}, but {store.folder.label} has {listing(store.columns, 40)}")
    uncovered = [c.name for c in columns if c.type.item == "code" and c.name not in vocab and c.name not in raw]
    is_from_another_dataset = isinstance(vocab, Vocabs) or any(name not in store.columns for name in vocab)
    if uncovered and is_from_another_dataset:
        warnings.warn(
            f"vocab is for {listing(vocab)}, so {listing(uncovered)} of {store.folder.label} would keep ids of its "
            "own. Give each column a vocabulary under its name here, or leave it out of columns",
            ShardWarning,
            stacklevel=4,
        )
    given = {}
    for column in columns:
        if column.name in vocab:
            may_hold_strings = column.type.is_text or column.type == JSON or column.type.item == "none"
            if not may_hold_strings and column.kind != "labels":
                raise UsageError(f"vocab is given for {column.name!r}, which holds {column.type.describe()}")
            given[column.name] = vocab[column.name]
    return given


def changed_vocabs(store: Store, given: Mapping[str, Vocab]) -> dict[str, Vocab]:
    """Return those of the user's vocabularies that differ from the dataset's own."""
    own = Vocabs(store)
    return {name: vocab for name, vocab in given.items() if name not in own or vocab != own[name]}


def vocab_digest(vocab: Vocab) -> str:
    """Return the text that stands for a vocabulary's ids in checkpoints."""
    return sha256(ascii(vocab.identity).encode()).hexdigest()[:16]


def code_to_id(store: Store, column: Column, vocab: Vocab, ignore_unseen: bool) -> Array | None:
    """Return the id in `vocab` of each of a column's codes, or None if the stored values need no translation."""
    if not column.dictionary:
        return None
    own = store.vocab(column.name)
    is_named_ints = column.type.item != "code"
    if is_named_ints and own.words == vocab.words[: len(own)]:
        return None
    if own.kind == "labels" and vocab.kind != "labels":
        raise UsageError(f"{column.name!r} holds labels, so its vocabulary must be Vocab([...], kind='labels')")
    ids = vocab.lookup(own.words)
    may_occur = is_named_ints or np.array(own.counts) > 0  # Counting int labels could read every shard.
    unseen = own.array[(ids < 0) & may_occur].tolist()
    if unseen and not ignore_unseen:
        raise _unseen_labels_error(store, column.name, unseen)
    return ids.astype(np.int32)


def class_ids(store: Store, name: str, chunk: Chunk, vocab: Vocab, ignore_unseen: bool) -> Array:
    """Return the ids of a column that has one string for each example and no dictionary. A missing one gets any id."""
    present = np.arange(len(chunk)) if chunk.missing is None else np.flatnonzero(chunk.missing == 0)
    strings = chunk.values[present]
    if not set(map(type, strings)) <= {str}:
        other = next(value for value in strings if not isinstance(value, str))
        raise InputError(f"{store.folder.label}: vocab is given for {name!r}, which holds {other!r:.60}, not a string")
    found = vocab.lookup(strings)
    if not ignore_unseen and (found < 0).any():
        raise _unseen_labels_error(store, name, dict.fromkeys(strings[found < 0]))
    ids = np.zeros(len(chunk), np.int64)
    ids[present] = found
    return ids


def _unseen_labels_error(store: Store, name: str, unseen: Iterable[str]) -> InputError:
    return InputError(
        f"{store.folder.label}: column {name!r} has labels that vocab does not: {listing(unseen)}. "
        "With unseen_labels='ignore' they become -100, which losses skip"
    )


def join_vocabs(vocabs: list[Vocab]) -> Vocab:
    """Return one vocabulary for a mixture. Words go by their joint counts, and labels by their first occurrence."""
    first = vocabs[0]
    if len(vocabs) == 1:
        return first
    if all(vocab == first for vocab in vocabs):  # The ids can stay as they are.
        if first.kind == "labels":  # Counting int labels may take a read of the shards.
            return with_lazy_counts(first, lambda: np.sum([vocab.counts for vocab in vocabs], axis=0))
        counts = np.sum([vocab.counts for vocab in vocabs], axis=0)
        return Vocab(first.words[first.first :], counts=counts[first.first :])
    totals: Counter[str] = Counter()
    for vocab in vocabs:
        totals.update(dict(zip(vocab.words[vocab.first :], vocab.counts[vocab.first :], strict=True)))
    if vocabs[0].kind == "words":
        return by_count(totals)
    return Vocab(list(totals), kind="labels", counts=totals.values())


def character_vocab(words: Vocab) -> Vocab:
    """Return a vocabulary of the characters in these words, ordered by how often they occur in the text."""
    used_words = list(compress(words.words, words.counts))
    word_counts = np.array([count for count in words.counts if count], float)
    code_points = np.frombuffer("".join(used_words).encode("utf-32-le"), "<u4")
    totals = np.bincount(code_points, word_counts.repeat(list(map(len, used_words))))
    return by_count(Counter({chr(point): int(totals[point]) for point in np.flatnonzero(totals).tolist()}))


def warn_of_other_ids(
    store: Store, vocabs: Mapping[str, Vocab], names: Iterable[str], given: Container[str], mixture_label: str = ""
) -> None:
    """Warn if these columns get other ids than in a dataset opened earlier, as dev data without `vocab=` would."""
    key = store.manifest.digest + mixture_label
    label = mixture_label or store.folder.label
    clashes: dict[str, str] = {}
    for name in names:
        first = _first_opened.setdefault(name, _OpenedColumn(key, label, vocabs, name in given))
        is_same_data = first.key == key and not first.was_given
        if name in given or is_same_data or (name, first.key, key) in _compared:
            continue
        _compared.add((name, first.key, key))
        if not _ids_agree(first, vocabs, name):
            clashes[name] = first.label
    if clashes:
        warnings.warn(
            f"{label} and {next(iter(clashes.values()))} give different ids to {listing(clashes)}. "
            "To use both with one model, open this one with vocab=other.vocab",
            ShardWarning,
            stacklevel=4,
        )


def _ids_agree(first: _OpenedColumn, vocabs: Mapping[str, Vocab], name: str) -> bool:
    try:
        earlier, later = first.vocabs[name], vocabs[name]
    except ShardError:  # The earlier dataset is gone, and its dictionary with it.
        return False
    exceeds_trimmed_vocab = first.was_given and len(earlier) < len(later)
    return all(map(str.__eq__, earlier, later)) and not exceeds_trimmed_vocab


def warn_of_other_numbering(stores: list[Store], names: Container[str]) -> None:
    """Warn if the members of a mixture store the same word under different ints.

    Stored ints cannot be reconciled. But where their words are stored beside them, the first blocks show a difference.
    """
    for numbers, words in (("token_idx", "token"), ("tag_idx", "tag")):
        if numbers not in names:
            continue
        known: dict[str, int] = {}
        for store in stores:
            numbering = _first_block_numbering(store, numbers, words)
            if any(known.setdefault(word, number) != number for word, number in numbering.items()):
                warnings.warn(
                    f"{numbers!r} of {store.folder.label} numbers its words differently from the rest of the mixture. "
                    f"Leave it out of columns and use {words!r}, which gets joint ids",
                    ShardWarning,
                    stacklevel=4,
                )
                break


def _first_block_numbering(store: Store, numbers: str, words: str) -> dict[str, int]:
    """Return the number of each word in the first block. It is empty unless each word has just one number there."""
    types = [store.columns[name].type for name in (numbers, words) if name in store.columns]
    if types != [INTS, CODES] or not store.manifest.examples:
        return {}
    block = store.read(np.array([0]), [numbers, words])
    pairs = set(zip(store.vocab(words).array[block[words].values], block[numbers].values.tolist(), strict=False))
    numbering = dict(pairs)
    return numbering if len(numbering) == len(pairs) else {}

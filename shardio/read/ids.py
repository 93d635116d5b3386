"""From a dataset's own codes to the ids of the vocabulary in use."""

import warnings
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from hashlib import sha256
from itertools import compress

import numpy as np

from shardio.errors import InputError, ShardError, ShardWarning, UsageError, listing
from shardio.format.chunk import Array
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS
from shardio.format.vocab import Vocab, by_count
from shardio.read.store import Store
from shardio.read.vocabs import Vocabs

# For each column name: the first dataset that this process opened with it, and that dataset's vocabularies.
_first_opened: dict[str, tuple[str, str, Mapping[str, Vocab], bool]] = {}
_compared: set[tuple[str, str, str]] = set()


def check_vocabs(vocab: Mapping[str, Vocab] | None) -> Mapping[str, Vocab]:
    if isinstance(vocab, Vocabs):  # looking at the values would load them all
        return vocab
    if vocab is not None and not (isinstance(vocab, Mapping) and all(isinstance(v, Vocab) for v in vocab.values())):
        raise UsageError("vocab must map column names to Vocab objects, as another dataset's .vocab does")
    return vocab or {}


def given_vocabs(
    store: Store, columns: list[Column], vocab: Mapping[str, Vocab] | None, raw: Container[str]
) -> dict[str, Vocab]:
    """Those of the user's vocabularies that apply to these columns."""
    vocab = check_vocabs(vocab)
    if vocab and not any(name in store.columns for name in vocab):
        raise UsageError(f"vocab is for {listing(vocab)}, but {store.folder.label} has {listing(store.columns, 40)}")
    given = {}
    left = [
        column.name
        for column in columns
        if column.type == CODES and column.name not in vocab and column.name not in raw
    ]
    if left and (isinstance(vocab, Vocabs) or any(name not in store.columns for name in vocab)):
        warnings.warn(
            f"vocab is for {listing(vocab)}, so {listing(left)} of {store.folder.label} would keep ids of its own. "
            "Give each column a vocabulary under its name here, or leave it out of columns",
            ShardWarning,
            stacklevel=4,
        )
    for column in columns:
        if column.name in vocab:
            if not (column.type.is_text or column.kind == "labels" or column.type.item == "none"):
                raise UsageError(f"vocab is given for {column.name!r}, which holds {column.type.describe()}")
            given[column.name] = vocab[column.name]
    return given


def changed(store: Store, given: Mapping[str, Vocab]) -> dict[str, Vocab]:
    """Those of the user's vocabularies that are not what the dataset has anyway."""
    own = Vocabs(store)
    return {name: vocab for name, vocab in given.items() if name not in own or vocab != own[name]}


def translation(store: Store, column: Column, vocab: Vocab, ignore_unseen: bool) -> Array | None:
    """The id of each of a column's codes. None where there is nothing to translate."""
    if not column.dictionary:
        return None
    own = store.vocab(column.name)
    is_named = column.type.item != "code"  # int labels, which are not counted
    if is_named and own.words == vocab.words[: len(own)]:
        return None
    if own.kind == "labels" and vocab.kind != "labels":
        raise UsageError(f"{column.name!r} holds labels, so its vocabulary must be Vocab([...], kind='labels')")
    ids = vocab.lookup(own.words)
    unseen = own.array[(ids < 0) & (is_named | (np.array(own.counts) > 0))].tolist()
    if unseen and not ignore_unseen:
        raise InputError(
            f"{store.folder.label}: column {column.name!r} has labels that vocab does not: {listing(unseen)}. "
            "With unseen_labels='ignore' they become -100, which losses skip"
        )
    return ids


def digest(vocab: Vocab) -> str:
    """Stands for a vocabulary's ids in checkpoints."""
    return sha256(ascii(vocab.identity).encode()).hexdigest()[:16]


def joint(vocabs: list[Vocab]) -> Vocab:
    """One vocabulary for a mixture: words by their joint counts, and labels in the order in which they are met."""
    if all(vocab == vocabs[0] for vocab in vocabs):
        return vocabs[0]
    totals: Counter[str] = Counter()
    for vocab in vocabs:
        totals.update(dict(zip(vocab.words[vocab.first :], vocab.counts[vocab.first :], strict=True)))
    return by_count(totals) if vocabs[0].kind == "words" else Vocab(list(totals), kind="labels", counts=totals.values())


def warn_of_other_numbers(stores: list[Store], names: Container[str]) -> None:
    """Ints cannot be reconciled. But where their words are stored beside them, the first blocks show if they differ."""
    for numbers, words in (("token_idx", "token"), ("tag_idx", "tag")):
        seen: dict[str, int] = {}
        for store in stores if numbers in names else ():
            types = [store.columns[name].type for name in (numbers, words) if name in store.columns]
            if types != [INTS, CODES] or not store.manifest.examples:
                continue
            block = store.read(np.array([0]), [numbers, words])
            pairs = set(
                zip(store.vocab(words).array[block[words].values], block[numbers].values.tolist(), strict=False)
            )
            if len(own := dict(pairs)) == len(pairs) and any(seen.setdefault(w, n) != n for w, n in own.items()):
                warnings.warn(
                    f"{numbers!r} of {store.folder.label} numbers its words differently from the rest of the mixture. "
                    f"Leave it out of columns and use {words!r}, which gets joint ids",
                    ShardWarning,
                    stacklevel=4,
                )
                break


def characters(words: Vocab) -> Vocab:
    """The characters of a vocabulary's words, by how often they occur in the text."""
    seen = list(compress(words.words, words.counts))
    points = np.frombuffer("".join(seen).encode("utf-32-le"), "<u4")
    counts = np.array(list(filter(None, words.counts)), float)
    totals = np.bincount(points, counts.repeat(list(map(len, seen))))
    return by_count(Counter({chr(point): int(totals[point]) for point in np.flatnonzero(totals).tolist()}))


def warn_of_other_ids(
    store: Store, vocabs: Mapping[str, Vocab], names: Iterable[str], given: Container[str], mixed_with: str = ""
) -> None:
    """Catch dev data that is read with its own ids and not with those of the training data."""
    clashes: dict[str, str] = {}
    digest, label = store.manifest.digest + mixed_with, mixed_with or store.folder.label
    for name in names:
        other_digest, other, theirs, was_given = _first_opened.setdefault(name, (digest, label, vocabs, name in given))
        pair = (name, other_digest, digest)
        if name in given or pair in _compared or (pair[1] == pair[2] and not was_given):
            continue
        _compared.add(pair)
        try:
            agree = all(map(str.__eq__, theirs[name], vocabs[name])) and not (
                was_given and len(theirs[name]) < len(vocabs[name])  # trimmed: these ids run past the model's
            )
        except ShardError:  # the other dataset is gone, and its dictionary with it
            agree = False
        if not agree:
            clashes[name] = other
    if clashes:
        warnings.warn(
            f"{label} and {next(iter(clashes.values()))} give different ids to {listing(clashes)}. "
            "To use both with one model, open this one with vocab=other.vocab",
            ShardWarning,
            stacklevel=4,
        )

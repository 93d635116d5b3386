"""tokenize: words and tags as a Hugging Face model takes them, and the way back."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

from shardio.derived.align import NO_WORD, Aligner, Pieces
from shardio.derived.derive import each_record, like_source
from shardio.derived.fingerprint import fingerprint
from shardio.derived.parts import Work
from shardio.derived.results import Results, extended
from shardio.errors import ShardWarning, UsageError, listing, whole_number
from shardio.format import manifest
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, pick_length_column
from shardio.format.vocab import Vocab
from shardio.read import ids
from shardio.read.opened import OpenSubset
from shardio.read.reader import ShardReader
from shardio.read.store import Store
from shardio.read.subset import Subset
from shardio.read.vocabs import Vocabs
from shardio.storage.folders import StorageOptions, open_folder
from shardio.storage.local import PathLike
from shardio.write import WriteOptions

_WORDS = ".words"  # ends the name of the dataset that has the way back too, which no model would take
_WAY_BACK = ("example", "words", "word_ids", "no_piece")


def tokenize(
    source: PathLike | Subset,
    tokenizer: Any,
    *,
    words: str | None = None,
    tags: str | None = None,
    vocab: Mapping[str, Vocab] | Vocab | None = None,
    max_length: int | None = None,
    overlong: str = "error",
    cache_dir: PathLike | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> str:
    """The path of a derived dataset of a model's inputs, with each tag on its word's first piece in `labels`.

    Args:
        tokenizer: A fast Hugging Face tokenizer, or its name or folder.
        words, tags: The source's columns, if they are not the usual ones.
        vocab: The labels' ids, such as the training set's `.vocab`, in place of the source's own.
        max_length: The most pieces in a row, special ones included. By default the tokenizer's `model_max_length`.
        overlong: For a longer example: "error", "truncate", or "split" into several rows between words.
    """
    if overlong not in ("error", "truncate", "split"):
        raise UsageError(f"overlong must be 'error', 'truncate' or 'split', not {overlong!r}")
    results, data = Results.of(cache_dir, workers, executor, storage_options), OpenSubset.of(source, storage_options)
    store = data.store
    words, column = _words_column(store, words), _tags_column(store, tags)
    tags = column.name if column else None
    names, tag_ids = _labels(store, column, vocab)
    pieces = Pieces.of(tokenizer)
    limit = pieces.max_length if max_length is None else whole_number("max_length", max_length, pieces.specials + 1)
    aligner = Aligner(replace(pieces, max_length=limit), words, tags, tag_ids, overlong)
    work = Work(data, [words] if tags is None else [words, tags], aligner)
    options = WriteOptions.of(labels={} if tags is None else {"labels": names})
    options = replace(options, pads={**pieces.pads, "word_ids": NO_WORD})
    name = results.name("tokenize", work, options, fingerprint([vars(aligner.pieces), tags, tag_ids, overlong]))
    wrote = results.make(name + _WORDS, work, options)

    full = OpenSubset.of(results.path(name + _WORDS), storage_options)
    inputs = [each for each in full.store.columns if each not in _WAY_BACK]
    work = Work(full, inputs, partial(each_record, dict))
    results.make(name, work, like_source(work, WriteOptions.of()))
    if wrote and (lost := int(full.items("no_piece").sum())):
        warnings.warn(
            f"the tokenizer gives no piece for {lost:,} of the words in {store.folder.label}, such as empty or "
            "invisible ones, so they have no label and get no prediction",
            ShardWarning,
            stacklevel=2,
        )
    return results.path(name)


def to_words(
    path: PathLike | Subset, predictions: Mapping[int, Sequence[Any]], *, storage_options: StorageOptions = None
) -> dict[int, list[Any]]:
    """From a value for each piece of some rows of a result of `tokenize`, to a value for each word of their examples.

    Rows and examples go by stored position. A word takes the value of its first piece, or None if it has none.
    """
    if not isinstance(predictions, Mapping):
        raise UsageError("predictions must be a dict by row, as from zip(batch.ids.tolist(), values)")
    path = extended(Subset.of(path).path, _WORDS)
    if not (folder := open_folder(path, storage_options)).exists(manifest.NAME):
        raise UsageError(f"to_words takes a path from tokenize, and needs {folder.label} beside it")
    rows = {int(row): values for row, values in predictions.items()}
    order = sorted(rows)
    reader = ShardReader(path, columns=_WAY_BACK, storage_options=storage_options)
    found: dict[int, dict[int, Any]] = {}
    sizes = {}
    for row, record in zip(order, reader[order], strict=True):
        values: Any = rows[row]
        if len(values) < len(record["word_ids"]):
            raise UsageError(f"row {row} has {len(record['word_ids'])} pieces, but {len(values)} predictions")
        firsts, sizes[record["example"]] = found.setdefault(record["example"], {}), record["words"]
        for word, value in zip(
            record["word_ids"], values.tolist() if hasattr(values, "tolist") else values, strict=False
        ):
            firsts.setdefault(word, value)
    return {example: list(map(firsts.get, range(sizes[example]))) for example, firsts in found.items()}


def _words_column(store: Store, name: str | None) -> str:
    texts = [column.name for column in store.select(name) if column.type.is_text and (name or column.kind != "labels")]
    if (found := pick_length_column(texts)) is None:
        raise UsageError(f"words must name a column of lists of strings; {store.folder.label} has {_columns(store)}")
    return found


def _tags_column(store: Store, name: str | None) -> Column | None:
    lists = [c for c in store.select(name) if c.type in (CODES, INTS) and (name or c.kind == "labels")]
    if len(lists) > 1 or (name and not lists):
        raise UsageError(
            f"tags must name one column with a tag for each word; {store.folder.label} has {_columns(store)}"
        )
    return lists[0] if lists else None


def _columns(store: Store) -> str:
    return ", ".join(f"{name!r} ({column.type.describe()})" for name, column in store.columns.items())


def _labels(
    store: Store, column: Column | None, vocab: Mapping[str, Vocab] | Vocab | None
) -> tuple[tuple[str, ...] | None, dict[Any, int] | None]:
    """The labels' names, and the id of each stored tag. None for ints without names, which stay as they are."""
    if column is None:
        return None, None
    if vocab is not None and not isinstance(vocab, Vocab):
        vocabs = ids.check_vocabs(vocab)
        if (vocab := vocabs.get(column.name, vocabs.get("labels"))) is None:
            raise UsageError(f"vocab is for {listing(vocabs)}, but must have {column.name!r} or 'labels'")
    if not column.dictionary:
        return None if vocab is None else vocab.words, None
    given = {} if vocab is None else {column.name: vocab}
    ids.warn_of_other_ids(store, Vocabs(store, given), [column.name], given)
    own = store.vocab(column.name).words
    names = own if vocab is None else vocab.words
    id_of = {name: id for id, name in enumerate(names)}
    stored: Iterable[Any] = own if column.type == CODES else range(len(own))
    return names, {tag: id_of[name] for tag, name in zip(stored, own, strict=True) if name in id_of}

"""`tokenize`, which turns words and tags into the inputs of a Hugging Face model, and `to_words`, the way back.

A piece is one token of the model's tokenizer. `tokenize` derives two datasets with the same rows. The first also tells
which word each piece belongs to, for `to_words`. The second is a copy of it with only the columns that a model takes.
"""

import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

import orjson

from shardio.derived.cache import ResultCache
from shardio.derived.derive import Derivation, DerivationWriter, inherit_options, map_records
from shardio.derived.fingerprint import fingerprint
from shardio.errors import InputError, ShardWarning, StorageError, UsageError, listing, whole_number
from shardio.format import manifest
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, LABEL_PAD, pick_length_column
from shardio.format.vocab import Vocab
from shardio.read import ids
from shardio.read.reader import Record, ShardReader
from shardio.read.store import Store, Vocabs
from shardio.read.subset import OpenSubset, Subset
from shardio.sources.parts import Place
from shardio.storage.folder import open_folder
from shardio.storage.interface import PathLike, StorageOptions
from shardio.storage.urls import add_suffix
from shardio.write.options import WriteOptions

OverlongExample = Literal["error", "truncate", "split"]

_NO_WORD = -1  # This is the word id of a special piece, such as [CLS].
_WORDS_SUFFIX = ".words"  # This ends the name of the first dataset, which has the following columns too.
_WORD_COLUMNS = ("example", "words", "word_ids", "no_piece")


def tokenize(
    source: PathLike | Subset,
    tokenizer: Any,
    *,
    words: str | None = None,
    tags: str | None = None,
    vocab: Mapping[str, Vocab] | Vocab | None = None,
    max_length: int | None = None,
    overlong: OverlongExample = "error",
    cache_dir: PathLike | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> str:
    """Cuts the words of a dataset into a tokenizer's pieces, and stores the model's inputs as a new dataset.

    The result has `input_ids`, `attention_mask`, `token_type_ids` if the model takes them, and `labels` if the source
    has tags. A word's tag is on its first piece, and all other pieces have -100. It is cached as that of `derive` is.

    Args:
        source: A dataset's folder or URL, or a subset of one from `split` or `head`.
        tokenizer: A fast tokenizer from transformers, or its name or folder.
        words: The source's column of words. By default it is the tokens.
        tags: The source's column with a tag for each word. By default it is the only list of labels, if there is one.
        vocab: The labels' ids, such as the training set's `.vocab`, in place of the source's own.
        max_length: The most pieces in a row, special ones included. By default the tokenizer's `model_max_length`.
        overlong: What to do with a longer example: raise an "error", "truncate" it, or "split" it into several rows.
        cache_dir: The folder or URL that holds results. By default it is `derived` in the folder `SHARDIO_CACHE`.
        workers: How many local processes run the tokenizer. By default there is one for each core.
        executor: Runs the tokenizer in place of local processes, for example on a Dask cluster.
        storage_options: Options for the file system of every URL.

    Returns:
        The path or URL of the new dataset.

    Example:
        >>> from shardio import ShardDataset, tokenize
        >>> path = tokenize("out/", "FacebookAI/roberta-base", cache_dir="derived/")
        >>> ShardDataset(path, batch_size=8).columns
        ['input_ids', 'attention_mask', 'labels']
    """
    if overlong not in get_args(OverlongExample):
        raise UsageError(f"overlong must be 'error', 'truncate' or 'split', not {overlong!r}")
    writer = DerivationWriter(workers, executor, storage_options)
    cache = ResultCache(cache_dir, storage_options)
    data = OpenSubset.of(source, storage_options)
    words = _find_words_column(data.store, words)
    tags_column = _find_tags_column(data.store, tags)
    tagging = None if tags_column is None else _number_tags(data.store, tags_column, vocab)
    settings = _TokenizerSettings.of(tokenizer, max_length)
    aligner = _Aligner(settings, words, tagging, overlong)

    columns = [words, tagging.column] if tagging else [words]
    options = WriteOptions.of(labels={"labels": tagging.labels} if tagging else {})
    options = replace(options, pads={**settings.pads, "word_ids": _NO_WORD})
    name = cache.name("tokenize", data, columns, options, recipe=aligner.fingerprint())
    words_name = name + _WORDS_SUFFIX
    alignment = Derivation(data, columns, aligner, options, key=words_name)
    is_new = cache.write_once(words_name, partial(writer.write, alignment))

    aligned = OpenSubset.of(cache.path(words_name), storage_options)
    inputs = [column for column in aligned.store.columns if column not in _WORD_COLUMNS]
    options = inherit_options(WriteOptions.of(), aligned.store, inputs)
    copy = Derivation(aligned, inputs, partial(map_records, dict), options, key=name)
    cache.write_once(name, partial(writer.write, copy))

    lost_words = int(aligned.items("no_piece").sum()) if is_new else 0
    if lost_words:
        warnings.warn(
            f"the tokenizer gives no piece for {lost_words:,} of the words in {data.store.folder.label}, such as empty "
            "or invisible ones, so they have no label and get no prediction",
            ShardWarning,
            stacklevel=2,
        )
    return cache.path(name)


def to_words(
    path: PathLike | Subset, predictions: Mapping[int, Sequence[Any]], *, storage_options: StorageOptions = None
) -> dict[int, list[Any]]:
    """Turns predictions for the pieces of a result of `tokenize` into predictions for the words of its source.

    Args:
        path: What `tokenize` returned, or a subset of that.
        predictions: A dict from the stored position of a row, as in `batch.ids`, to a list, array or tensor with a
            value for each of its pieces. Values for padding are ignored.
        storage_options: Options for the file system of a URL.

    Returns:
        A dict from an example's position in the source to a list with the value of each word's first piece. The rows
        of a split example are joined. A word that has no piece in the given rows gets None.

    Example:
        >>> from shardio import ShardReader, to_words, tokenize
        >>> path = tokenize("out/", "FacebookAI/roberta-base", cache_dir="derived/")
        >>> rows = ShardReader(path)
        >>> predictions = {0: rows[0]["labels"]}  # These would come from a model.
        >>> label_ids = to_words(path, predictions)[0]
        >>> rows.vocab["labels"].decode(label_ids) == ShardReader("out/")[0]["tag"]
        True
    """
    if not isinstance(predictions, Mapping):
        raise UsageError("predictions must be a dict by row, as from zip(batch.ids.tolist(), values)")
    words_path = add_suffix(Subset.of(path).path, _WORDS_SUFFIX)
    folder = open_folder(words_path, storage_options)
    if not folder.exists(manifest.NAME):
        raise UsageError(f"to_words takes a path from tokenize, and needs {folder.label} beside it")
    values_by_row: dict[int, Any] = {int(row): values for row, values in predictions.items()}
    rows = sorted(values_by_row)
    records = ShardReader(words_path, columns=_WORD_COLUMNS, storage_options=storage_options)[rows]

    word_counts: dict[int, int] = {}
    first_values: dict[int, dict[int, Any]] = {}  # For each example, the value of each word's first piece.
    for row, record in zip(rows, records, strict=True):
        values, word_ids = values_by_row[row], record["word_ids"]
        if len(values) < len(word_ids):
            raise UsageError(f"row {row} has {len(word_ids)} pieces, but {len(values)} predictions")
        if hasattr(values, "tolist"):
            values = values.tolist()
        word_counts[record["example"]] = record["words"]
        by_word = first_values.setdefault(record["example"], {})
        for word, value in zip(word_ids, values, strict=False):
            by_word.setdefault(word, value)
    return {
        example: [by_word.get(word) for word in range(word_counts[example])]
        for example, by_word in first_values.items()
    }


# The source's words and tags


class _Tagging(NamedTuple):
    """How the tags in a column of the source become label ids."""

    column: str
    labels: tuple[str, ...] | None  # The labels in the order of their ids, if they have names.
    id_of_tag: dict[Any, int] | None  # None for ints without names, which stay as they are.


def _find_words_column(store: Store, name: str | None) -> str:
    candidates = [c.name for c in store.select(name) if c.type.is_text and (name or c.kind != "labels")]
    found = pick_length_column(candidates)
    if found is None:
        raise UsageError(f"words must name a column of lists of strings; {_describe_columns(store)}")
    return found


def _find_tags_column(store: Store, name: str | None) -> Column | None:
    candidates = [c for c in store.select(name) if c.type in (CODES, INTS) and (name or c.kind == "labels")]
    if len(candidates) > 1 or (name and not candidates):
        raise UsageError(f"tags must name one column with a tag for each word; {_describe_columns(store)}")
    return candidates[0] if candidates else None


def _describe_columns(store: Store) -> str:
    columns = ", ".join(f"{name!r} ({column.type.describe()})" for name, column in store.columns.items())
    return f"{store.folder.label} has {columns}"


def _number_tags(store: Store, column: Column, vocab: Mapping[str, Vocab] | Vocab | None) -> _Tagging:
    """Gives each tag its id in the user's vocabulary, or else in the column's own."""
    if vocab is not None and not isinstance(vocab, Vocab):
        vocabs = ids.check_vocabs(vocab)
        vocab = vocabs.get(column.name, vocabs.get("labels"))
        if vocab is None:
            raise UsageError(f"vocab is for {listing(vocabs)}, but must have {column.name!r} or 'labels'")
    if not column.dictionary:
        return _Tagging(column.name, None if vocab is None else vocab.words, None)

    given = {} if vocab is None else {column.name: vocab}
    ids.warn_of_other_ids(store, Vocabs(store, given), [column.name], given)
    own_labels = store.vocab(column.name).words
    labels = own_labels if vocab is None else vocab.words
    id_of_label = {label: label_id for label_id, label in enumerate(labels)}
    # Records hold the labels themselves, or else ints that the column's vocabulary names.
    tags: Iterable[Any] = own_labels if column.type == CODES else range(len(own_labels))
    id_of_tag = {tag: id_of_label[label] for tag, label in zip(tags, own_labels, strict=True) if label in id_of_label}
    return _Tagging(column.name, labels, id_of_tag)


# The tokenizer


@dataclass(frozen=True)
class _TokenizerSettings:
    """A copy of all that shapes the output of the user's tokenizer, so that the original is never changed."""

    json: str
    splits_special_tokens: bool
    word_prefix: str
    special_pieces: int  # How many the tokenizer adds to each row.
    max_length: int
    pads: Mapping[str, int]  # The pad value of each input of the model that needs one.

    @classmethod
    def of(cls, tokenizer: Any, max_length: int | None) -> "_TokenizerSettings":
        tokenizer = _load_tokenizer(tokenizer)
        # Each call of a tokenizer leaves its truncation and padding behind in it.
        definition = {**orjson.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}

        # A byte-level tokenizer knows the start of a word by the space before it, which split words have lost.
        pre_tokenizer = definition["pre_tokenizer"] or {}
        if pre_tokenizer.get("type") == "ByteLevel":
            pre_tokenizer["add_prefix_space"] = True
        # Within a sequence of pre-tokenizers, that setting would put spaces inside words too, so a prefix is used.
        steps = pre_tokenizer.get("pretokenizers", ())
        needs_prefix = any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in steps)

        pads = {"input_ids": tokenizer.pad_token_id}
        if "token_type_ids" in tokenizer.model_input_names:
            pads["token_type_ids"] = tokenizer.pad_token_type_id
        special_pieces = tokenizer.num_special_tokens_to_add()
        if max_length is None:
            max_length = int(tokenizer.model_max_length)
        else:
            max_length = whole_number("max_length", max_length, special_pieces + 1)
        return cls(
            json=orjson.dumps(definition, option=orjson.OPT_SORT_KEYS).decode(),
            splits_special_tokens=bool(tokenizer.split_special_tokens),
            word_prefix=" " if needs_prefix else "",
            special_pieces=special_pieces,
            max_length=max_length,
            pads=pads,
        )


def _load_tokenizer(tokenizer: Any) -> Any:
    """Loads a tokenizer if it is given by name, and checks that it can be used."""
    if isinstance(tokenizer, str | os.PathLike):
        name = os.fspath(tokenizer)
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise UsageError('tokenize needs transformers: pip install ".[subwords]"') from error
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise StorageError(f"cannot load the tokenizer {name!r}: {error}") from error
    if not getattr(tokenizer, "is_fast", False):
        raise UsageError(f"tokenizer must be a fast one from transformers, or its name, not {tokenizer!r:.60}")
    if tokenizer.pad_token_id is None:
        raise UsageError("the tokenizer has no pad token: set one, as with tokenizer.pad_token = tokenizer.eos_token")
    if tokenizer.padding_side != "right":
        raise UsageError('batches are padded on the right: set tokenizer.padding_side = "right"')
    return tokenizer


@dataclass
class _Aligner:
    """The `BlockFunction` of `tokenize`. It cuts words into pieces, and puts each tag on its word's first piece."""

    settings: _TokenizerSettings
    words_column: str
    tagging: _Tagging | None
    overlong: OverlongExample

    def fingerprint(self) -> str:
        """Returns a hash of what this does. It is part of the names of cached results, so its keys must not change."""
        settings = {
            "json": self.settings.json,
            "splits_specials": self.settings.splits_special_tokens,
            "prefix": self.settings.word_prefix,
            "specials": self.settings.special_pieces,
            "max_length": self.settings.max_length,
            "pads": self.settings.pads,
        }
        if self.tagging is None:
            return fingerprint([settings, None, None, self.overlong])
        return fingerprint([settings, self.tagging.column, self.tagging.id_of_tag, self.overlong])

    def __call__(self, records: list[Record], places: list[Place]) -> Iterator[tuple[Record, Place]]:
        sentences = [record.get(self.words_column) or [] for record in records]
        if self.settings.word_prefix:
            sentences = [[self.settings.word_prefix + word for word in words] for words in sentences]
        encodings = self._tokenizer.encode_batch(sentences, is_pretokenized=True)
        for record, words, encoding, place in zip(records, sentences, encodings, places, strict=True):
            word_ids = [_NO_WORD if word is None else word for word in encoding.word_ids]
            columns = {"input_ids": encoding.ids}
            if "token_type_ids" in self.settings.pads:
                columns["token_type_ids"] = encoding.type_ids
            columns["attention_mask"] = encoding.attention_mask
            if self.tagging:
                labels = self._label_ids(self.tagging, record, len(words), place)
                columns["labels"] = [
                    LABEL_PAD if word in (previous, _NO_WORD) else labels[word]
                    for previous, word in pairwise([_NO_WORD, *word_ids])
                ]
            columns["word_ids"] = word_ids

            without_piece = sorted(set(range(len(words))).difference(word_ids))
            for row in self._fit_into_rows(columns, place):
                yield {**row, "example": place.number, "words": len(words), "no_piece": without_piece}, place
                without_piece = []  # Only an example's first row lists them, so that each is counted once.

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        if multiprocessing.parent_process():  # Its threads do not survive a fork, and the workers fill the cores.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        tokenizer = Tokenizer.from_str(self.settings.json)
        tokenizer.encode_special_tokens = self.settings.splits_special_tokens
        return tokenizer

    def _label_ids(self, tagging: _Tagging, record: Record, word_count: int, place: Place) -> list[int]:
        """Returns a label id for each word. A missing list of tags, or a negative int, stands for no label."""
        tags, id_of_tag = record.get(tagging.column), tagging.id_of_tag
        if tags is None:
            return [LABEL_PAD] * word_count
        if len(tags) != word_count:
            raise InputError(
                f"{place}: {tagging.column!r} has length {len(tags)}, but {self.words_column!r} has length {word_count}"
            )
        if id_of_tag is None:
            return [tag if tag >= 0 else LABEL_PAD for tag in tags]
        unseen = [tag for tag in dict.fromkeys(tags) if tag not in id_of_tag and (isinstance(tag, str) or tag >= 0)]
        if unseen:
            raise InputError(f"{place}: {tagging.column!r} has labels that vocab does not: {listing(unseen)}")
        return [id_of_tag.get(tag, LABEL_PAD) for tag in tags]

    def _fit_into_rows(self, columns: dict[str, list[int]], place: Place) -> list[dict[str, list[int]]]:
        """Returns an example as rows of at most `max_length` pieces, each with the special pieces around it."""
        word_ids, max_length = columns["word_ids"], self.settings.max_length
        if len(word_ids) <= max_length:
            return [columns]
        if self.overlong == "error":
            raise InputError(
                f"{place} has {len(word_ids):,} pieces, over max_length={max_length}: "
                "choose overlong='split', which keeps every word, or overlong='truncate'"
            )
        # The pieces of the words run from `first` to `end`, and the special pieces are before and after them.
        first = next(index for index, word in enumerate(word_ids) if word != _NO_WORD)
        end = first + len(word_ids) - self.settings.special_pieces
        room = max_length - self.settings.special_pieces
        cuts = [first, first + room] if self.overlong == "truncate" else _cuts_between_words(word_ids, first, end, room)
        return [
            {name: values[:first] + values[start:stop] + values[end:] for name, values in columns.items()}
            for start, stop in pairwise(cuts)
        ]


def _cuts_between_words(word_ids: list[int], first: int, end: int, room: int) -> list[int]:
    """Returns bounds from `first` to `end`, at most `room` apart. Only a word that is longer than that is cut."""
    cuts = [first]
    while cuts[-1] + room < end:
        start, stop = cuts[-1], cuts[-1] + room
        if word_ids[stop] != word_ids[start]:
            stop = word_ids.index(word_ids[stop], start)
        cuts.append(stop)
    return [*cuts, end]

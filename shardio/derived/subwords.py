"""`tokenize`, which turns a dataset into the inputs of a Hugging Face model, and `to_words`, the way back.

A piece is one token of the model's tokenizer. From words, `tokenize` derives two datasets with the same rows. The first
also tells which word each piece belongs to, for `to_words`. The second is a copy of it without those columns. Texts and
chats give one dataset.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from shardio.derived.cache import ResultCache
from shardio.derived.derive import Derivation, DerivationWriter, inherit_options, map_records
from shardio.derived.fingerprint import fingerprint
from shardio.derived.roles import ChosenColumns, LabelOrders, number_labels
from shardio.errors import ShardWarning, UsageError, listing, name_list, whole_number
from shardio.format import manifest
from shardio.format.vocab import Vocab
from shardio.read.mixture import Mixture
from shardio.read.reader import Record, ShardReader
from shardio.read.store import Store
from shardio.read.subset import OpenSubset, Subset
from shardio.sources.parts import BadRecord, Place
from shardio.storage.folder import open_folder
from shardio.storage.interface import PathLike, StorageOptions
from shardio.storage.urls import add_suffix
from shardio.tokenizing.chats import CALLS_LEFT_OUT, NO_ASSISTANT, NO_END_TOKEN, NO_LABELLED_TURN, ChatEncoder
from shardio.tokenizing.encoder import (
    DROPPED_PIECES,
    DROPPED_WORDS,
    LEFT_UNLABELLED,
    TRUNCATED,
    Encoder,
    OverlongExample,
    TextEncoder,
)
from shardio.tokenizing.messages import COMPLETION, PROMPT
from shardio.tokenizing.tokenizer import TokenizerSettings, load_tokenizer
from shardio.tokenizing.words import NO_PIECE, NO_WORD, WORD_COLUMNS, LabelMapping, WordEncoder
from shardio.write.options import WriteOptions

_WORDS_SUFFIX = ".words"  # This ends the name of the first dataset.


def tokenize(
    source: PathLike | Subset | Mixture,
    tokenizer: Any,
    *,
    words: str | None = None,
    tags: str | Iterable[str] | None = None,
    text: str | None = None,
    messages: str | None = None,
    keep: str | Iterable[str] | Mapping[str, str] | None = None,
    vocab: Mapping[str, Vocab] | Vocab | None = None,
    max_length: int | None = None,
    overlong: OverlongExample = "error",
    cache_dir: PathLike | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Cuts the words, texts or chats of a dataset into a tokenizer's pieces, and stores them as a new dataset.

    Words give `input_ids`, `attention_mask`, `token_type_ids` if the model takes them, and `labels` if the source has
    tags. A word's tag is on its first piece, and all other pieces have -100. Texts give `input_ids`. Chats give
    `input_ids`, and `labels` that are -100 outside the assistant's turns. The result is cached as that of `derive` is.

    Args:
        source: A dataset's folder or URL, a subset of one, or a mixture.
        tokenizer: A fast tokenizer from transformers, or its name or folder.
        words: The source's column of words. By default it is the tokens, unless `text` or `messages` is given.
        tags: The source's column with a tag for each word, which becomes `labels`. By default it is the only list of
            labels, if there is one. With a list of columns, each keeps its name.
        text: The source's column of raw texts. Each gets the tokenizer's special tokens, and an EOS at its end if the
            tokenizer puts nothing there.
        messages: The source's column of chats, each a list of dicts with `role` and `content`. They go through the
            tokenizer's chat template, along with the column `tools` if there is one. A column "completion" is joined to
            the column `prompt` if there is one, and only the completion gets labels. Those two may also hold strings.
        keep: Columns with one value for each example to copy, such as a class. A dict also gives their new names, as
            in `{"intent": "labels"}`. If this is not given, a warning names the label columns that are dropped.
        vocab: The labels' ids, such as the training set's `.vocab`, in place of the source's own.
        max_length: The most pieces in a row, special ones included. By default it is the tokenizer's
            `model_max_length` for words, and texts and chats have no limit.
        overlong: What to do with a longer example: raise an "error", "truncate" it, or "split" it into several rows.
        cache_dir: The folder or URL that holds results. By default it is `derived` in the folder `SHARDIO_CACHE`.
        workers: How many local processes run the tokenizer. By default there is one for each core.
        executor: Runs the tokenizer in place of local processes, for example on a Dask cluster.
        storage_options: Options for the file system of every URL.

    Returns:
        The path or URL of the new dataset. For a mixture, a mixture of its tokenized members, with the same weights
        and with one numbering of the labels.

    Example:
        >>> from shardio import ShardDataset, tokenize
        >>> path = tokenize("out/", "FacebookAI/roberta-base", cache_dir="derived/")
        >>> ShardDataset(path, batch_size=8).columns
        ['input_ids', 'attention_mask', 'labels']
    """
    if overlong not in get_args(OverlongExample):
        raise UsageError(f"overlong must be 'error', 'truncate' or 'split', not {overlong!r}")
    if (words is not None or tags is not None) + (text is not None) + (messages is not None) > 1:
        raise UsageError("give either words and tags, or text, or messages")
    writer = DerivationWriter(workers, executor, storage_options)
    cache = ResultCache(cache_dir, storage_options)
    subsets = source.members if isinstance(source, Mixture) else [source]
    members = [OpenSubset.of(subset, storage_options) for subset in subsets]

    kept = dict(keep) if isinstance(keep, Mapping) else {name: name for name in name_list(keep or ())}
    if text is not None:
        roles = [ChosenColumns.for_content(member.store, "text", text, kept) for member in members]
    elif messages is not None:
        roles = [ChosenColumns.for_content(member.store, "messages", messages, kept) for member in members]
    else:
        tags = tags if tags is None or isinstance(tags, str) else list(tags)
        roles = [ChosenColumns.for_words(member.store, words, tags, kept) for member in members]
    orders = number_labels(roles, vocab)

    encoder = _make_encoder(load_tokenizer(tokenizer), text, messages, max_length, overlong)
    functions = [_RowMaker.of(encoder, member_roles, orders) for member_roles in roles]
    if keep is None:
        for member_roles in roles:
            _warn_of_dropped_labels(member_roles)
    paths = []
    for member, function in zip(members, functions, strict=True):
        path, losses = _write_result(member, function, writer, cache, storage_options)
        paths.append(path)
        for loss in _describe_losses(losses, member.store.folder.label, function.encoder):
            warnings.warn(loss, ShardWarning, stacklevel=2)
    return replace(source, members=tuple(map(Subset.of, paths))) if isinstance(source, Mixture) else paths[0]


def to_words(
    path: PathLike | Subset,
    predictions: Mapping[int, Sequence[Any]] | Collection[Any],
    *,
    default: Any = None,
    storage_options: StorageOptions = None,
) -> dict[int, list[Any]]:
    """Turns predictions for the pieces of a result of `tokenize` into predictions for the words of its source.

    Args:
        path: What `tokenize` returned, or a subset of that.
        predictions: For each row, a list, array or tensor with a value for each of its pieces. Values for padding are
            ignored. Give all rows of `path` in stored order, as `Trainer.predict` does, or else a dict by the stored
            position of a row, as in `batch.ids`.
        default: The value for a word that has no piece in the given rows, such as "O".
        storage_options: Options for the file system of a URL.

    Returns:
        A dict from an example's position in the source to a list with the value of each word's first piece. The rows
        of a split example are joined.

    Example:
        >>> from shardio import ShardReader, to_words, tokenize
        >>> path = tokenize("out/", "FacebookAI/roberta-base", cache_dir="derived/")
        >>> rows = ShardReader(path)
        >>> predictions = {0: rows[0]["labels"]}  # These would come from a model.
        >>> label_ids = to_words(path, predictions)[0]
        >>> rows.vocab["labels"].decode(label_ids) == ShardReader("out/")[0]["tag"]
        True
    """
    subset = Subset.of(path)
    words_path = add_suffix(subset.path, _WORDS_SUFFIX)
    folder = open_folder(words_path, storage_options)
    if not folder.exists(manifest.NAME):
        raise UsageError(f"to_words takes a path from tokenize, and needs {folder.label} beside it")
    values_by_row = _by_stored_position(predictions, OpenSubset(Store(folder), subset))
    rows = sorted(values_by_row)
    records = ShardReader(words_path, columns=WORD_COLUMNS, storage_options=storage_options)[rows]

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
        example: [by_word.get(word, default) for word in range(word_counts[example])]
        for example, by_word in first_values.items()
    }


def _by_stored_position(predictions: Any, data: OpenSubset) -> dict[int, Any]:
    """Returns the predictions of `to_words` as a dict, if they fit the rows that it was given."""
    if isinstance(predictions, Mapping):
        by_row = {int(row): values for row, values in predictions.items()}
        if data.subset.steps and (outside := by_row.keys() - data.all_ids().tolist()):
            raise UsageError(
                f"predictions has the keys {listing(sorted(outside), 5)}, which are not in {data.label}. Keys are "
                "stored positions, as in batch.ids. Give the rows as a list if they are in the subset's order"
            )
        return by_row
    if not isinstance(predictions, Collection):
        raise UsageError("predictions must be a list of rows, or a dict as from zip(batch.ids.tolist(), values)")
    if len(predictions) != data.examples:
        raise UsageError(
            f"predictions has {len(predictions):,} rows, but the data has {data.examples:,}: give the subset that was "
            "predicted, or a dict by batch.ids"
        )
    return dict(zip(data.all_ids().tolist(), predictions, strict=True))


def _make_encoder(
    tokenizer: Any, text: str | None, messages: str | None, max_length: int | None, overlong: OverlongExample
) -> Encoder:
    """Returns the encoder of a call. One for words has no columns yet, since each member has its own."""
    settings = TokenizerSettings.of(tokenizer, for_words=text is None and messages is None)
    if max_length is not None:
        max_length = whole_number("max_length", max_length, settings.special_pieces + 1)
    if text is not None:
        return TextEncoder(settings=settings, column=text, max_length=max_length, overlong=overlong)
    if messages is not None:
        return ChatEncoder.of(tokenizer, settings=settings, column=messages, max_length=max_length, overlong=overlong)
    max_length = max_length or settings.model_max_length
    return WordEncoder(settings=settings, column="", max_length=max_length, overlong=overlong)


def _warn_of_dropped_labels(roles: ChosenColumns) -> None:
    dropped = roles.dropped_labels()
    if not dropped:
        return
    tags = [column.name for column in dropped if roles.follows_words(column)]
    others = [column.name for column in dropped if column.name not in tags]
    remedies = [f"tags={[*(column.name for column in roles.tags.values()), *tags]!r}"] if tags else []
    remedies += [f"keep={others!r}"] if others else []
    warnings.warn(
        f"tokenize drops the labels in {listing(column.name for column in dropped)} of {roles.store.folder.label}. "
        f"Give {' and '.join(remedies)} to have them, or keep=[] to do without",
        ShardWarning,
        stacklevel=3,
    )


@dataclass(frozen=True)
class _RowMaker:
    """The `BlockFunction` of `tokenize`. It puts an example's kept columns on each of the rows that it gives.

    Attributes:
        kept: The new name of each kept column.
        renumbered: The kept columns of int labels that have names, which may have other ids in the result.
        orders: The labels of the result's columns.
    """

    encoder: Encoder
    kept: dict[str, str]
    renumbered: list[LabelMapping]
    orders: LabelOrders

    @classmethod
    def of(cls, encoder: Encoder, roles: ChosenColumns, orders: LabelOrders) -> "_RowMaker":
        names = Counter([*encoder.outputs, *roles.tags, *roles.kept])
        if isinstance(encoder, WordEncoder):
            names.update(WORD_COLUMNS)
            tags = tuple(roles.mapping(column, output, orders[output]) for output, column in roles.tags.items())
            encoder = replace(encoder, column=roles.content, tags=tags)
        elif isinstance(encoder, ChatEncoder):
            encoder = replace(encoder, has_prompts=roles.content == COMPLETION and PROMPT in roles.store.columns)
        if clashes := [name for name, count in names.items() if count > 1]:
            raise UsageError(f"tokenize makes a column {listing(clashes)} of its own: give keep a dict with a new name")
        kept = {column.name: output for output, column in roles.kept.items()}
        renumbered = [
            roles.mapping(column, output, orders[output])
            for output, column in roles.kept.items()
            if column.dictionary and column.type.item == "int"
        ]
        own_orders = {name: order for name, order in orders.items() if name in roles.tags or name in roles.kept}
        return cls(encoder, kept, renumbered, own_orders)

    def recipe(self) -> str:
        """Returns what stands for this in the names of cached results. For words, its keys are those of the release."""
        encoder, settings = self.encoder, self.encoder.settings
        if not isinstance(encoder, WordEncoder):
            return repr((encoder, self.kept))
        definition = {
            "json": settings.json,
            "splits_specials": settings.splits_special_tokens,
            "prefix": settings.word_prefix,
            "specials": settings.special_pieces,
            "max_length": encoder.max_length,
            "pads": settings.pads,
        }
        tags = [part for tags in encoder.tags for part in (tags.column, tags.new_labels)]
        renamed = [[old, new] for old, new in self.kept.items() if old != new]
        return fingerprint([definition, *(tags or [None, None]), encoder.overlong, *renamed])

    def __call__(self, records: list[Record], places: list[Place]) -> Iterator[tuple[Any, Place]]:
        kept = list(map(self._kept_values, records))
        for index, row in self.encoder.encode(records, places):
            if isinstance(row, dict):
                values = kept[index]
                row = values if isinstance(values, BadRecord) else row | values
            yield row, places[index]

    def _kept_values(self, record: Record) -> Record | BadRecord:
        values = {output: record[name] for name, output in self.kept.items() if name in record}
        for name, output in self.kept.items():
            label, order = record.get(name), self.orders.get(output)
            if isinstance(label, str) and order is not None and label not in order:
                return BadRecord(f"{name!r} has labels that vocab does not: {label!r}")
        for mapping in self.renumbered:
            if (labels := values.get(mapping.output)) is not None:
                new_labels = mapping.translate(labels if isinstance(labels, list) else [labels])
                if isinstance(new_labels, BadRecord):
                    return new_labels
                values[mapping.output] = new_labels if isinstance(labels, list) else new_labels[0]
        return values


def _write_result(
    data: OpenSubset, function: _RowMaker, writer: DerivationWriter, cache: ResultCache, storage_options: StorageOptions
) -> tuple[str, Counter[str]]:
    """Tokenizes one dataset or subset, unless that is cached. Returns the result's path, and what it has lost."""
    encoder = function.encoder
    has_words = isinstance(encoder, WordEncoder)
    columns = [name for name in dict.fromkeys([*encoder.inputs, *function.kept]) if name in data.store.columns]
    options = WriteOptions.of(labels=function.orders).inheriting(data.store, function.kept)
    pads = {**encoder.settings.pads, **({"word_ids": NO_WORD} if has_words else {}), **options.pads}
    options = replace(options, pads=pads, tokenizer=encoder.record)

    name = cache.name("tokenize", data, columns, options, recipe=function.recipe())
    first_name = name + _WORDS_SUFFIX if has_words else name
    cache.write_once(first_name, partial(writer.write, Derivation(data, columns, function, options, key=first_name)))
    if has_words:
        aligned = OpenSubset.of(cache.path(first_name), storage_options)
        inputs = [column for column in aligned.store.columns if column not in WORD_COLUMNS]
        options = inherit_options(WriteOptions.of(), aligned.store, inputs)
        copy = Derivation(aligned, inputs, partial(map_records, dict), options, key=name)
        cache.write_once(name, partial(writer.write, copy))
    return cache.path(name), cache.counts(first_name)


def _describe_losses(counts: Counter[str], label: str, encoder: Encoder) -> Iterator[str]:
    """Yields a warning for each way in which some of the source, at `label`, will not be trained on."""
    if counts[TRUNCATED]:
        words = f" and {counts[DROPPED_WORDS]:,} words" if isinstance(encoder, WordEncoder) else ""
        unlabelled = f", and leaves {counts[LEFT_UNLABELLED]:,} with no label" if encoder.label_columns else ""
        yield (
            f"overlong='truncate' drops {counts[DROPPED_PIECES]:,} pieces{words} from {counts[TRUNCATED]:,} examples "
            f"of {label}{unlabelled}. Raise max_length={encoder.max_length}, or choose overlong='split'"
        )
    if counts[NO_PIECE]:
        yield (
            f"the tokenizer gives no piece for {counts[NO_PIECE]:,} of the words in {label}, such as empty or "
            "invisible ones, so they have no label and get no prediction"
        )
    for what in (NO_ASSISTANT, NO_LABELLED_TURN, CALLS_LEFT_OUT, NO_END_TOKEN):
        if counts[what]:
            yield f"in {label}, {counts[what]:,} {what}"

"""Opens the source of a write, and adds to the options what the source says of its labels, padding and tokenizer."""

from dataclasses import replace
from typing import Any

from shardio.errors import InputError, UsageError, listing
from shardio.read.reader import ShardReader
from shardio.read.subset import Subset
from shardio.sources.options import SourceOptions
from shardio.sources.source import InputSource
from shardio.storage.interface import Folder
from shardio.tokenizing.conversion import RecordTokenizer, tokenize_parts
from shardio.tokenizing.tokenizer import load_tokenizer
from shardio.write.options import Observer, WriteOptions


def open_source(
    source: Any,
    out: Folder,
    reading: SourceOptions,
    options: WriteOptions,
    tokenizer: Any,
    workers: int,
    observer: Observer,
) -> tuple[InputSource, WriteOptions]:
    """The input as parts, tokenized if there is a tokenizer, and the options with all that the input adds to them."""
    if tokenizer is not None:
        if reading.eos is not None:
            raise UsageError("eos adds a word to each line, and goes with no tokenizer, which has its own end token")
        tokenizer = load_tokenizer(tokenizer)
    reading = replace(reading, labels=options.named_labels, keeps_lines=tokenizer is not None)
    options = replace(options, has_chosen_fields=reading.fields is not None)
    if isinstance(source, Subset):
        source = ShardReader(source, storage_options=reading.storage_options)
        options = _inheriting_from(source, reading, options)
    elif type(source) is ShardReader:  # A subclass may give other records than the stored ones.
        options = _inheriting_from(source, reading, options)
        # shardio 0.1.0 numbered a reader's string tags anew, and a program must get the ids that it got then.
        inherited = {name: labels for name, labels in options.inherited.items() if not labels[0].type.is_text}
        renumbered = {name: order for name, (_, order) in options.inherited.items() if order and name not in inherited}
        options = replace(options, inherited=inherited, renumbered=renumbered)
    found = InputSource.of(source, reading, out.path, observer.left_out, observer.note)
    options = _with_label_names(options, found)
    if tokenizer is None:
        return found, options
    parts, conversion = tokenize_parts(found.parts, tokenizer, reading, workers)
    return replace(found, parts=parts), _for_tokenized_records(options, conversion)


def _for_tokenized_records(options: WriteOptions, conversion: RecordTokenizer) -> WriteOptions:
    """The options for the records that a tokenizer makes. What was said of a column of tags goes to its new name."""
    choice, encoder = conversion.choice, conversion.encoder
    gone = {*choice.tags, *choice.redundant, *choice.large}
    named = options.for_columns(choice.kept).labels
    labels = {name: order for name, order in named.items() if name not in gone}
    renumbered = dict(options.renumbered)
    for tags in conversion.tags:
        _, inherited_order = options.inherited.get(tags.column, (None, None))
        labels[tags.output] = named.get(tags.column) or labels.get(tags.output) or inherited_order
        if tags.column in renumbered:
            renumbered[tags.output] = renumbered.pop(tags.column)
    return replace(
        options,
        labels=labels,
        pads={**options.pads, **encoder.settings.pads},
        inherited={name: source for name, source in options.inherited.items() if name not in gone},
        renumbered=renumbered,
        tokenizer=encoder.record,
        string_tags=tuple(tags.output for tags in conversion.tags if choice.tags[tags.column]),
    )


def _inheriting_from(reader: ShardReader, reading: SourceOptions, options: WriteOptions) -> WriteOptions:
    """The options under which a reader's records keep their label ids, padding and tokenizer."""
    store = reader._store
    kept = [name for name in reader.columns if reading.fields is None or name in reading.fields]
    options = options.inheriting(store, {name: reading.rename.get(name, name) for name in kept})
    return replace(options, tokenizer=store.manifest.tokenizer) if "input_ids" in kept else options


def _with_label_names(options: WriteOptions, source: InputSource) -> WriteOptions:
    """Give int labels the names that the source has for them. The user may give other names, but not move these."""
    for name, own in source.labels.items():
        ids = {label: number for number, label in enumerate(own)}
        if any(ids.get(label, number) != number for number, label in enumerate(options.labels.get(name) or ())):
            raise InputError(
                f"field {name!r} holds ints that the input names {listing(own)}, and another order would change "
                "their meaning: give that order, or leave out --labels"
            )
    names = {name: order for name, order in source.labels.items() if options.labels.get(name) is None}
    return replace(options, labels={**options.labels, **WriteOptions.of(labels=names).labels})

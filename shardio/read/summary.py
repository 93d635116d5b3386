"""Computes what `shardio inspect` tells of a dataset, as plain JSON: sizes, lengths, values, faults and batches."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, pairwise
from math import log2
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import CorruptError, ShardError, UsageError
from shardio.format.chunk import Chunk, bounds_of
from shardio.format.index import LengthHistogram
from shardio.format.manifest import Column, require_same_tokenizer
from shardio.format.schema import CODE, CODES, EMPTY, INTS, JSON, STRINGS, is_label_name
from shardio.format.schemes import parse_span_tags
from shardio.plan.layout import EpochLayout
from shardio.plan.options import PlanOptions
from shardio.plan.schedule import EpochSchedule
from shardio.read.columns import ColumnSet
from shardio.read.duplicates import HASHABLE_TYPES, ExampleHashes, hash_examples
from shardio.read.entities import describe_entities, name_labels
from shardio.read.fetch import fetch_blocks_ahead
from shardio.read.reader import RecordDecoder
from shardio.read.source import DataSource
from shardio.read.store import Store, Vocabs

Summary = dict[str, Any]
# Takes some steps, their number and a title, and yields the steps. It may show a progress bar meanwhile.
Track = Callable[[Iterable[Any], int, str], Iterable[Any]]

_MOST_BINS = 12  # The histogram of lengths has up to this many, and one more for the longest 1%.
_MOST_WORDS = 20
_MOST_LABELS = 60
_MOST_SPAN_TAGS = 2000  # A column of more distinct strings is searched for span tags only if it holds labels.
_QUICK_DICTIONARY_BYTES = 2 << 20  # These hold about 200,000 words, which load in less time than Python starts in.
_USUAL_BATCH_SIZES = (8, 32, 128)
_PLANNED_EXAMPLES = 300_000  # Beyond this many, the padding is an estimate.


def summarize(
    store: Store,
    *,
    length_column: str | None,
    batch_size: int | None,
    max_tokens: int | None,
    vocab_store: Store | None,
    samples: int,
    scan: bool,
    track: Track,
) -> Summary:
    """Describes a dataset. Its shards are read only for `samples` and for a `scan`.

    Args:
        store: The dataset.
        length_column: The list column to count, or None for the tokens.
        batch_size: If given, adds what an epoch in batches of this size would cost.
        max_tokens: The same, for a token budget.
        vocab_store: If given, adds how much of the dataset is unknown to this one's vocabularies, and in a scan
            how many examples occur in it.
        samples: How many records to include.
        scan: Whether to count all values, entities and duplicates, and to compare some batch sizes and budgets.
        track: Shows the progress of a scan.
    """
    token_column = length_column or store.token_column(store.columns.values())
    length_column = store.length_column(named=length_column)
    histogram = store.histogram(length_column)
    has_lengths = length_column is not None and store.manifest.examples > 0
    counted, uncounted = _count_values(store, scan, track)
    tokenizer = store.manifest.tokenizer
    summary: Summary = {
        "path": store.folder.label,
        "format_version": store.manifest.version,
        "tokenizer": tokenizer.to_json() if tokenizer else None,
        "examples": store.manifest.examples,
        "tokens": histogram.tokens,
        "bytes": store.manifest.size,
        "index_bytes": store.manifest.index.bytes,
        "length_column": length_column,
        "lengths": _describe_lengths(histogram) if has_lengths else None,
        "columns": {name: _describe_column(store, name) for name in store.columns},
        "shards": _describe_shards(store, length_column),
        "counts": {name: _commonest(store, name, counted[name]) for name in store.columns if name in counted},
        "uncounted": uncounted,
    }
    if samples:
        summary["samples"] = _sample_records(store, samples)
    if scan:
        summary["spans"] = _describe_spans(store, counted, token_column, track)
        summary |= _describe_repeats(store, token_column, vocab_store, track)
        limits = _usual_limits(histogram)
        summary["batch_table"] = [
            _describe_batches(store, length_column, limit) for limit in track(limits, len(limits), "Planning batches")
        ]
    if batch_size:
        summary["batches"] = _describe_batches(store, length_column, {"batch_size": batch_size})
    elif max_tokens:
        summary["batches"] = _describe_batches(store, length_column, {"max_tokens": max_tokens})
    if vocab_store is not None:
        summary |= _describe_unknown(store, vocab_store, counted, scan, track)
        if not summary["unknown"] and summary.get("overlap") is None:
            raise UsageError(
                f"{vocab_store.folder.label} has no vocabulary for any column of strings in {store.folder.label}; "
                + summary.get("overlap_uncounted", "--scan counts the examples that both have")
            )
    return summary


# Sizes and lengths, which the index holds


def _describe_sizes(stored: int, raw: int) -> Summary:
    return {"bytes": stored, "raw_bytes": raw, "compression": round(raw / stored, 3) if stored else 1.0}


def _describe_column(store: Store, name: str) -> Summary:
    column, frame = store.columns[name], store.frame_number(name)
    return {
        "type": column.type.describe(),
        "kind": column.kind,
        "pad": column.pad,
        "optional": column.optional,
        "tokens": store.histogram(name).tokens if column.type.is_list else None,
        "vocab_size": column.vocab_size if column.dictionary else None,
        "vocab_bytes": column.dictionary.bytes if column.dictionary else 0,
        **_describe_sizes(int(store.table.size[:, frame].sum()), int(store.table.raw[:, frame].sum())),
    }


def _describe_shards(store: Store, length_column: str | None) -> list[Summary]:
    table = store.table
    tokens = np.bincount(table.shard, store.items(length_column))
    raw_bytes = np.bincount(table.shard, table.raw[:, 1:].sum(axis=1))  # Frame 0 is the block's page, in the index.
    return [
        {
            "file": shard.name,
            "examples": shard.examples,
            "tokens": int(tokens[number]),
            "blocks": shard.blocks,
            **_describe_sizes(shard.bytes, int(raw_bytes[number])),
        }
        for number, shard in enumerate(store.manifest.shards)
    ]


def _describe_lengths(histogram: LengthHistogram) -> Summary:
    lengths, counts = histogram
    total = int(counts.sum())
    shortest = int(lengths[0])
    median, p99 = lengths[counts.cumsum().searchsorted([total / 2, total * 0.99])].tolist()
    edges = _bin_edges(shortest, p99, histogram.longest)
    shorter_than_edge = bounds_of(counts)[lengths.searchsorted(edges)]
    bins = zip(pairwise(edges), np.diff(shorter_than_edge).tolist(), strict=True)
    return {
        "min": shortest,
        "mean": histogram.tokens / total,
        "median": median,
        "p99": p99,
        "max": histogram.longest,
        "histogram": [{"from": start, "to": stop - 1, "examples": examples} for (start, stop), examples in bins],
    }


def _bin_edges(shortest: int, p99: int, longest: int) -> list[int]:
    """Returns the edges of even bins of a round width up to `p99`, and of one more bin for the longer examples."""
    round_widths = (digit * 10**power for power in range(12) for digit in (1, 2, 5))
    width = next(width for width in round_widths if p99 // width - shortest // width < _MOST_BINS)
    inner_edges = range((shortest // width + 1) * width, min(p99 + width, longest) + 1, width)
    return [shortest, *inner_edges, longest + 1]


# Words and labels


class _ValueCounts(NamedTuple):
    """The distinct values of a column, and how often each occurs."""

    values: Sequence[Any]
    counts: Sequence[int]


def _count_values(store: Store, scan: bool, track: Track) -> tuple[dict[str, _ValueCounts], dict[str, str]]:
    """Counts words and labels, and says why any are not counted. Without `scan`, it reads only small dictionaries."""
    columns = [column for column in store.columns.values() if _has_labels(store, column) or _has_words(store, column)]
    # A scan reads int labels from the shards, to count those that have no name too.
    dictionary_bytes = {
        c.name: c.dictionary.raw for c in columns if c.dictionary and (c.type.item == "code" or not scan)
    }
    counted: dict[str, _ValueCounts] = {}
    damage: dict[str, str] = {}

    bytes_read = 0
    for name in sorted(dictionary_bytes, key=lambda name: dictionary_bytes[name]):
        bytes_read += dictionary_bytes[name]
        if bytes_read > _QUICK_DICTIONARY_BYTES and not scan:
            break
        try:
            vocab = store.stored_vocab(name)
            if store.columns[name].type.item == "code" or any(vocab.counts):  # Older datasets have no counts of ints.
                counted[name] = _ValueCounts(vocab.words, vocab.counts)
        except CorruptError as error:
            if scan:
                raise
            damage[name] = str(error)  # What the index tells is still worth showing.
    if scan:
        counted |= {c.name: _scan_values(store, c.name, track) for c in columns if c.name not in dictionary_bytes}
    return counted, {c.name: damage.get(c.name, "needs --scan") for c in columns if c.name not in counted}


def _has_labels(store: Store, column: Column) -> bool:
    if column.type.item in ("none", "float") or column.type.width:
        return False
    return column.kind == "labels" or is_label_name(column.name) or _replaces(store, column, "tag")


def _has_words(store: Store, column: Column) -> bool:
    return column.kind == "words" or _replaces(store, column, "token")


def _replaces(store: Store, column: Column, name: str) -> bool:
    """Returns whether a column holds the ids of one that the dataset lacks, as `tag_idx` does for `tag`."""
    return column.name == f"{name}_idx" and column.type == INTS and name not in store.columns


def _read_column(store: Store, name: str, track: Track, title: str) -> Iterator[Chunk]:
    """Yields a whole column, a few blocks at a time."""
    groups = list(store.batches_of_blocks())
    for blocks in track(fetch_blocks_ahead(store, [name], groups), len(groups), title):
        yield store.read(blocks, [name])[name]


def _scan_values(store: Store, name: str, track: Track) -> _ValueCounts:
    """Counts the values of a column by reading them from the shards."""
    counter: Counter[Any] = Counter()
    for chunk in _read_column(store, name, track, "Counting values"):
        counter.update(_count_chunk(chunk))
    # Labels that are stored as ints are shown by their names, if they have any.
    label_names = dict(enumerate(store.vocab(name).words)) if store.columns[name].dictionary else {}
    return _ValueCounts([label_names.get(value, value) for value in counter], list(counter.values()))


def _count_chunk(chunk: Chunk) -> dict[Any, int]:
    values = chunk.filled_values()
    if chunk.type.is_object:
        return Counter(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values)
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _commonest(store: Store, name: str, counted: _ValueCounts) -> Summary:
    most = _MOST_LABELS if _has_labels(store, store.columns[name]) else _MOST_WORDS
    counts = np.array(counted.counts, np.int64)
    distinct = int(np.count_nonzero(counts))
    top = np.argsort(-counts, kind="stable")[: min(distinct, most)]
    commonest = [{"value": counted.values[index], "count": counted.counts[index]} for index in top.tolist()]
    return {"total": int(counts.sum()), "distinct": distinct, "commonest": commonest}


def _named_counts(counted: _ValueCounts) -> dict[str, int]:
    """Returns the counts of the strings that occur. That leaves out the int labels that have no name."""
    return {value: count for value, count in zip(*counted, strict=True) if count and isinstance(value, str)}


def _describe_unknown(
    store: Store, other: Store, counted: dict[str, _ValueCounts], scan: bool, track: Track
) -> Summary:
    """Counts the words and labels of `store` that the vocabularies of `other` lack, and names those labels."""
    unknown, labels = {}, {}
    for name in filter(store.columns.__contains__, Vocabs(other)):
        column = store.columns[name]
        if column.type.item == "code":
            own = _named_counts(_ValueCounts(store.vocab(name).words, store.vocab(name).counts))
        elif column.dictionary and name in counted:
            own = _named_counts(counted[name])
        elif scan and column.type == JSON and other.columns[name].type == CODE:  # It was written without --labels.
            own = _named_counts(counted.get(name) or _scan_values(store, name, track))
        else:
            continue
        theirs = other.vocab(name)
        lacking = list(compress(own, theirs.lookup(own) == theirs.unknown))
        tokens = sum(map(own.__getitem__, lacking))
        unknown[name] = {"distinct": len(lacking), "tokens": tokens, "share": tokens / max(sum(own.values()), 1)}
        if lacking and theirs.kind == "labels":
            labels[name] = lacking
    return {"unknown": unknown, "unknown_labels": labels}


def _sample_records(store: Store, wanted: int) -> list[Summary]:
    """Returns records that are evenly spaced from the first to the last."""
    examples = store.manifest.examples
    positions = np.linspace(0, examples - 1, min(wanted, examples)).round().astype(np.int64)
    records = RecordDecoder(store, list(store.columns)).at(positions)
    samples = []
    for position, record in zip(positions.tolist(), records, strict=True):
        named = name_labels(store, record)
        samples.append({"position": position, "record": record, **({"label_names": named} if named else {})})
    return samples


# Span tags and repeated examples, which take a scan


def _describe_spans(store: Store, counted: dict[str, _ValueCounts], token_column: str | None, track: Track) -> Summary:
    spans = {}
    for name, column in store.columns.items():
        may_be_tags = column.kind == "labels" or (name != token_column and column.vocab_size <= _MOST_SPAN_TAGS)
        if column.type in (CODES, INTS) and column.dictionary and may_be_tags:
            tags = parse_span_tags(_named_counts(counted[name]))
            if tags is not None:
                chunks = _read_column(store, name, track, "Counting entities")
                spans[name] = describe_entities(store, name, tags, chunks, token_column)
    return spans


def _describe_repeats(store: Store, column: str | None, other: Store | None, track: Track) -> Summary:
    """Counts the examples whose tokens repeat an earlier one's, and those whose tokens occur in `other`."""
    if column is None or store.columns[column].type not in HASHABLE_TYPES:
        no_overlap = {"overlap": None, "overlap_uncounted": f"{store.folder.label} has no lists of strings or ints"}
        return {"token_column": None, "duplicates": None, **(no_overlap if other else {})}
    chunks = _read_column(store, column, track, "Finding duplicates")
    hashes = ExampleHashes(hash_examples(store, column, chunks), store.manifest.examples)
    repeats: Summary = {"token_column": column, "duplicates": hashes.count_duplicates()}
    if other is None:
        return repeats
    try:
        theirs = _comparable_column(store, column, other)
    except ShardError as error:  # The rest of the comparison is still worth showing.
        return repeats | {"overlap": None, "overlap_uncounted": str(error)}
    chunks = _read_column(other, theirs, track, "Finding the overlap")
    return repeats | {"overlap": hashes.count_overlap(hash_examples(other, theirs, chunks))}


def _comparable_column(store: Store, name: str, other: Store) -> str:
    """Returns the column of `other` whose tokens can equal this column's, or raises an error that says why not."""
    own = store.columns[name].type
    theirs = name if name in other.columns else other.token_column(other.columns.values())
    if theirs is None or other.columns[theirs].type not in ((CODES, STRINGS) if own.is_text else (INTS, EMPTY)):
        raise UsageError(f"the tokens of {other.folder.label} are not {own.describe()}, as {name!r} is here")
    if own == INTS:
        require_same_tokenizer((each.folder.label, each.manifest.tokenizer) for each in (store, other))
    return theirs


# The cost of batches. A limit is {"batch_size": n} or {"max_tokens": n}.


def _usual_limits(histogram: LengthHistogram) -> list[dict[str, int]]:
    """Returns some batch sizes, and for each the power of two that is nearest to the tokens of such a batch."""
    if not histogram.tokens:
        return []
    mean_length = max(histogram.tokens / int(histogram.counts.sum()), 1)
    round_length = 2 ** round(log2(mean_length))
    batch_sizes = [{"batch_size": size} for size in _USUAL_BATCH_SIZES]
    budgets = [{"max_tokens": size * round_length} for size in _USUAL_BATCH_SIZES]
    return batch_sizes + budgets


def _describe_batches(store: Store, length_column: str | None, limit: dict[str, int]) -> Summary:
    description: Summary = dict(limit)
    if "max_tokens" in limit:
        lengths, counts = store.histogram(length_column)
        description["overlong"] = int(counts[lengths > limit["max_tokens"]].sum())
    description["bucketed"] = _plan_epoch(store, length_column, limit, bucket=True)
    description["unbucketed"] = _plan_epoch(store, length_column, limit, bucket=False)
    return description


def _plan_epoch(store: Store, length_column: str | None, limit: dict[str, int], bucket: bool) -> Summary:
    """Returns the steps and padding of epoch 0 on one rank. Of a large dataset, only the first windows are planned."""
    options = PlanOptions(
        batch_size=limit.get("batch_size"),
        max_tokens=limit.get("max_tokens"),
        overlong="alone" if "max_tokens" in limit else "error",
        bucket=bucket,
    )
    columns = ColumnSet(DataSource.from_store(store), length_column=length_column)
    layout = EpochLayout(columns.length_index(), options, world_size=1)
    schedule = EpochSchedule(layout, epoch=0, world_size=1)
    examples = tokens = cells = 0
    for task in schedule.tasks(rank=0):
        lengths, batch_sizes = schedule.select(task, schedule.read_lengths(task)).lengths, task.sizes
        widths = np.maximum.reduceat(lengths, batch_sizes.cumsum() - batch_sizes)
        examples += len(lengths)
        tokens += int(lengths.sum())
        cells += int(batch_sizes @ widths)
        if examples >= _PLANNED_EXAMPLES:
            break
    return {
        "steps": schedule.steps,
        "padding": 1 - tokens / cells if cells else 0.0,
        "exact": examples == layout.examples,
    }

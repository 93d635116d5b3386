"""Computes what `shardio inspect` tells of a dataset, as plain JSON: sizes, lengths, values and the cost of batches."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import log2
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import CorruptError, UsageError
from shardio.format import manifest
from shardio.format.chunk import Chunk
from shardio.format.index import LengthHistogram
from shardio.format.manifest import Column
from shardio.format.schema import CODES, INTS, is_label_name
from shardio.plan.layout import EpochLayout
from shardio.plan.options import PlanOptions
from shardio.plan.schedule import EpochSchedule
from shardio.read.columns import ColumnSet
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
        vocab_store: If given, adds how much of the dataset is unknown to this one's vocabularies.
        samples: How many records to include.
        scan: Whether to count all values, and to compare some batch sizes and budgets.
        track: Shows the progress of a scan.
    """
    length_column = store.length_column(named=length_column)
    histogram = store.histogram(length_column)
    has_lengths = length_column is not None and store.manifest.examples > 0
    summary = {
        "path": store.folder.label,
        "format_version": manifest.VERSION,
        "examples": store.manifest.examples,
        "tokens": histogram.tokens,
        "bytes": store.manifest.size,
        "index_bytes": store.manifest.index.bytes,
        "length_column": length_column,
        "lengths": _describe_lengths(histogram) if has_lengths else None,
        "columns": {name: _describe_column(store, name) for name in store.columns},
        "shards": _describe_shards(store, length_column),
        **_describe_values(store, scan, track),
    }
    if samples:
        summary["samples"] = _sample_records(store, samples)
    if scan:
        limits = _usual_limits(histogram)
        summary["batch_table"] = [
            _describe_batches(store, length_column, limit) for limit in track(limits, len(limits), "Planning batches")
        ]
    if batch_size:
        summary["batches"] = _describe_batches(store, length_column, {"batch_size": batch_size})
    elif max_tokens:
        summary["batches"] = _describe_batches(store, length_column, {"max_tokens": max_tokens})
    if vocab_store is not None:
        summary["unknown"] = _count_unknown(store, vocab_store)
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
    shorter_than_edge = np.append(0, counts.cumsum())[lengths.searchsorted(edges)]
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


def _describe_values(store: Store, scan: bool, track: Track) -> Summary:
    """Counts words and labels, and says why any are not counted. Without `scan`, it reads only small dictionaries."""
    columns = [column for column in store.columns.values() if _has_labels(store, column) or _has_words(store, column)]
    dictionary_bytes = {c.name: c.dictionary.raw for c in columns if c.dictionary and c.type == CODES}
    counted: dict[str, _ValueCounts] = {}
    damage: dict[str, str] = {}

    bytes_read = 0
    for name in sorted(dictionary_bytes, key=lambda name: dictionary_bytes[name]):
        bytes_read += dictionary_bytes[name]
        if bytes_read > _QUICK_DICTIONARY_BYTES and not scan:
            break
        try:
            vocab = store.vocab(name)
            counted[name] = _ValueCounts(vocab.words, vocab.counts)
        except CorruptError as error:
            if scan:
                raise
            damage[name] = str(error)  # What the index tells is still worth showing.
    needs_scan = [column.name for column in columns if column.name not in dictionary_bytes]
    if scan and needs_scan:
        counted |= _scan_values(store, needs_scan, track)

    counts, uncounted = {}, {}
    for column in columns:
        if column.name in counted:
            most = _MOST_LABELS if _has_labels(store, column) else _MOST_WORDS
            counts[column.name] = _commonest(counted[column.name], most)
        else:
            uncounted[column.name] = damage.get(column.name, "needs --scan")
    return {"counts": counts, "uncounted": uncounted}


def _has_labels(store: Store, column: Column) -> bool:
    if column.type.item in ("none", "float") or column.type.width:
        return False
    return column.kind == "labels" or is_label_name(column.name) or _replaces(store, column, "tag")


def _has_words(store: Store, column: Column) -> bool:
    return column.kind == "words" or _replaces(store, column, "token")


def _replaces(store: Store, column: Column, name: str) -> bool:
    """Returns whether a column holds the ids of one that the dataset lacks, as `tag_idx` does for `tag`."""
    return column.name == f"{name}_idx" and column.type == INTS and name not in store.columns


def _scan_values(store: Store, names: list[str], track: Track) -> dict[str, _ValueCounts]:
    """Counts the values of these columns by reading them from the shards."""
    counters: dict[str, Counter[Any]] = {name: Counter() for name in names}
    groups = list(store.batches_of_blocks())
    for blocks in track(fetch_blocks_ahead(store, names, groups), len(groups), "Counting values"):
        for name, chunk in store.read(blocks, names).items():
            counters[name].update(_count_chunk(chunk))
    counted = {}
    for name, counter in counters.items():
        # Labels that are stored as ints are shown by their names, if they have any.
        label_names = dict(enumerate(store.vocab(name).words)) if store.columns[name].dictionary else {}
        counted[name] = _ValueCounts([label_names.get(value, value) for value in counter], list(counter.values()))
    return counted


def _count_chunk(chunk: Chunk) -> dict[Any, int]:
    values = chunk.values
    if chunk.missing is not None and not chunk.type.is_list:
        values = values[chunk.missing == 0]  # A missing scalar has a placeholder, and a missing list has no items.
    if chunk.type.is_object:
        return Counter(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values)
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _commonest(counted: _ValueCounts, most: int) -> Summary:
    counts = np.array(counted.counts, np.int64)
    distinct = int(np.count_nonzero(counts))
    top = np.argsort(-counts, kind="stable")[: min(distinct, most)]
    commonest = [{"value": counted.values[index], "count": counted.counts[index]} for index in top.tolist()]
    return {"total": int(counts.sum()), "distinct": distinct, "commonest": commonest}


def _count_unknown(store: Store, other: Store) -> Summary:
    """Counts the words and labels of `store` that the vocabularies of `other` lack."""
    names = [name for name in Vocabs(other) if name in store.columns and store.columns[name].type == CODES]
    if not names:
        raise UsageError(f"{other.folder.label} has no vocabulary for any column of strings in {store.folder.label}")
    unknown = {}
    for name in names:
        own, theirs = store.vocab(name), other.vocab(name)
        counts = np.array(own.counts)
        unknown_counts = counts[(theirs.lookup(own.words) == theirs.unknown) & (counts > 0)]
        unknown[name] = {
            "distinct": len(unknown_counts),
            "tokens": int(unknown_counts.sum()),
            "share": unknown_counts.sum() / max(counts.sum(), 1),
        }
    return unknown


def _sample_records(store: Store, wanted: int) -> list[Summary]:
    """Returns records that are evenly spaced from the first to the last."""
    examples = store.manifest.examples
    positions = np.linspace(0, examples - 1, min(wanted, examples)).round().astype(np.int64)
    records = RecordDecoder(store, list(store.columns)).at(positions)
    return [{"position": at, "record": record} for at, record in zip(positions.tolist(), records, strict=True)]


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

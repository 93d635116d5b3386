"""What `shardio inspect` tells of a dataset: its sizes and lengths, and what batches of it would cost."""

from dataclasses import replace
from math import log2
from typing import Any

import numpy as np

from shardio.format import manifest
from shardio.format.index import LengthHistogram
from shardio.plan.epoch import Epoch
from shardio.plan.layout import Layout
from shardio.plan.options import PlanOptions
from shardio.read import contents
from shardio.read.store import Store
from shardio.read.supply import Supply
from shardio.read.view import View

_SAMPLE = 300_000  # examples to plan for an estimate of the padding
_BINS = 12
_BATCH_SIZES = (8, 32, 128)


def summarise(
    store: Store,
    options: PlanOptions | None = None,
    length_column: str | None = None,
    other: Store | None = None,
    *,
    samples: int = 0,
    scan: bool = False,
    track: contents.Track,
) -> dict[str, Any]:
    """Plain JSON, from the manifest, the index and small dictionaries unless `samples` or a `scan` is asked for.

    With `options`, also what such batches would cost. With `other`, also how much its vocabularies leave unknown.
    """
    view = View(Supply.whole(store), length_column=length_column)
    histogram = store.histogram(view.length_column)
    summary = {
        "path": store.folder.label,
        "format_version": manifest.VERSION,
        "examples": store.manifest.examples,
        "tokens": histogram.tokens,
        "bytes": store.manifest.size,
        "index_bytes": store.manifest.index.bytes,
        "length_column": view.length_column,
        "lengths": _lengths(histogram) if view.length_column is not None and store.manifest.examples else None,
        "columns": {name: _column(store, name) for name in store.columns},
        "shards": _shards(store, view.length_column),
        **contents.count_values(store, scan, track),
    }
    if samples:
        summary["samples"] = contents.sample(store, samples)
    if scan:
        usual = _usual_options(histogram)
        summary["batch_table"] = [_batches(view, each) for each in track(usual, len(usual), "Planning batches")]
    if options is not None:
        summary["batches"] = _batches(view, options)
    if other is not None:
        summary["unknown"] = contents.count_unknown(store, other)
    return summary


def _sizes(stored: int, raw: int) -> dict[str, Any]:
    return {"bytes": stored, "raw_bytes": raw, "compression": round(raw / stored, 3) if stored else 1.0}


def _column(store: Store, name: str) -> dict[str, Any]:
    column, frame = store.columns[name], store.frame_number(name)
    return {
        "type": column.type.describe(),
        "kind": column.kind,
        "pad": column.pad,
        "optional": column.optional,
        "tokens": store.histogram(name).tokens if column.type.is_list else None,
        "vocab_size": column.vocab_size if column.dictionary else None,
        "vocab_bytes": column.dictionary.bytes if column.dictionary else 0,
        **_sizes(int(store.table.size[:, frame].sum()), int(store.table.raw[:, frame].sum())),
    }


def _shards(store: Store, length_column: str | None) -> list[dict[str, Any]]:
    table = store.table
    tokens = np.bincount(table.shard, store.items(length_column))
    raw = np.bincount(table.shard, table.raw[:, 1:].sum(axis=1))
    return [
        {"file": shard.name, "examples": shard.examples, "tokens": int(tokens[number]), "blocks": shard.blocks}
        | _sizes(shard.bytes, int(raw[number]))
        for number, shard in enumerate(store.manifest.shards)
    ]


def _lengths(histogram: LengthHistogram) -> dict[str, Any]:
    lengths, counts = histogram
    total = int(counts.sum())
    median, high = lengths[counts.cumsum().searchsorted([total / 2, total * 0.99])].tolist()
    # Even bins of a round width for the bulk, and one for the long tail.
    shortest = int(lengths[0])
    width = next(w for p in range(12) for w in (10**p, 2 * 10**p, 5 * 10**p) if high // w - shortest // w < _BINS)
    edges = [shortest, *range(shortest - shortest % width + width, high + width + 1, width)]
    edges = [*(edge for edge in edges if edge <= histogram.longest), histogram.longest + 1]
    inside = np.diff(np.append(0, counts.cumsum())[lengths.searchsorted(edges)]).tolist()
    return {
        "min": shortest,
        "mean": histogram.tokens / total,
        "median": median,
        "p99": high,
        "max": histogram.longest,
        "histogram": [{"from": edges[i], "to": edges[i + 1] - 1, "examples": n} for i, n in enumerate(inside)],
    }


def _usual_options(histogram: LengthHistogram) -> list[PlanOptions]:
    """Some batch sizes, and for each the power of two that is nearest to the tokens of such a batch."""
    if not histogram.tokens:
        return []
    mean = max(histogram.tokens / int(histogram.counts.sum()), 1)
    budgets = [PlanOptions(max_tokens=size * 2 ** round(log2(mean)), overlong="alone") for size in _BATCH_SIZES]
    return [*map(PlanOptions, _BATCH_SIZES), *budgets]


def _batches(view: View, options: PlanOptions) -> dict[str, Any]:
    asked = {"batch_size": options.batch_size} if options.batch_size else {"max_tokens": options.max_tokens}
    lengths, counts = view.supply.members[0].histogram(view.length_column)
    overlong = {"overlong": int(counts[lengths > options.max_tokens].sum())} if options.max_tokens else {}
    costs = {
        name: _cost(Layout(view.corpus(), replace(options, bucket=bucket), 1))
        for name, bucket in (("bucketed", True), ("unbucketed", False))
    }
    return asked | overlong | costs


def _cost(layout: Layout) -> dict[str, Any]:
    """Plan epoch 0 on one rank; of a large dataset, only the first windows."""
    epoch = Epoch(layout, 0, 1)
    examples = tokens = cells = 0
    for job in epoch.jobs(0):
        selection = epoch.select(job)
        lengths, sizes = selection.lengths, selection.sizes
        examples, tokens = examples + len(lengths), tokens + int(lengths.sum())
        cells += int(sizes @ np.maximum.reduceat(lengths, sizes.cumsum() - sizes))
        if examples >= _SAMPLE:
            break
    return {"steps": epoch.steps, "padding": 1 - tokens / cells if cells else 0.0, "exact": examples == layout.examples}

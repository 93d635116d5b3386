"""Forms the batches of one window: the order of its examples, and the places where that order is cut.

With a fixed batch size, the order is simply cut at every multiple of it. Under a token budget or with packing, the cuts
are found once and must hold in every epoch, so that `len()` is exact. Only examples of like length then trade places
from one epoch to the next.
"""

import numpy as np

from shardio.format.chunk import Array
from shardio.kernels import shuffle_keys
from shardio.plan.options import PlanOptions, padded_widths
from shardio.plan.randomness import Key, hash_key, permutation, splitmix64

# A bucket holds the lengths that agree in their leading 6 bits. Lengths within 3% thus count as equal, so that long
# examples also get new batch mates in each epoch. Each length below 64 has a bucket of its own.
_BUCKET_BITS = 6
_EXACT_BELOW = 2**_BUCKET_BITS


def order_examples(lengths: Array, options: PlanOptions, window: int, epoch: int) -> Array:
    """Return the order in which a window's examples are cut into batches in this epoch."""
    if not options.shuffle:
        return np.arange(len(lengths))
    key: Key = ("rows", options.seed, epoch, window)
    if options.pack_to:
        return _order_for_packing(lengths, options, window, key)
    if options.max_tokens:
        order = _shuffle_within_buckets(_buckets(lengths), key)
        return order if options.bucket else order[_fixed_shuffle(len(order), options, window)]
    return _order_for_batch_size(lengths, options, key)


def cut_by_budget(lengths: Array, options: PlanOptions, window: int) -> Array:
    """Return the bounds of a window's batches under `max_tokens` or `pack_to`. They fit every epoch's order."""
    if options.pack_to:
        return _cut_packed(lengths, options, window, options.pack_to)
    assert options.max_tokens is not None
    return _cut_by_max_tokens(lengths, options, window, options.max_tokens)


def split_largest(bounds: Array, batches: int) -> Array:
    """Halve the largest batches until there are this many, or until each is a single example."""
    while (missing := min(batches, bounds[-1]) - (len(bounds) - 1)) > 0:
        sizes = np.diff(bounds)
        largest = np.argsort(-sizes, kind="stable")[:missing]
        bounds = np.union1d(bounds, bounds[largest] + sizes[largest] // 2)
    return bounds


def longest_first(lengths: Array, sizes: Array) -> Array:
    """Return the stable order that sorts the rows of each batch by falling length."""
    keys = np.repeat(np.arange(len(sizes)) << 32, sizes) - lengths
    return np.argsort(keys, kind="stable")


def sort_batches(rows: Array, lengths: Array, sizes: Array, *, bucketed: bool) -> None:
    """Put the longest row first in each batch, in place.

    In a bucketed batch the short examples are in order already, and come after any long ones.
    """
    unsorted = np.flatnonzero(lengths >= (_EXACT_BELOW if bucketed else 0))
    unsorted_per_batch = np.diff(unsorted.searchsorted(sizes.cumsum()), prepend=0)
    order = unsorted[longest_first(lengths[unsorted], unsorted_per_batch)]
    rows[unsorted] = rows[order]
    lengths[unsorted] = lengths[order]


def pack_rows(lengths: Array, sizes: Array, width: int) -> tuple[Array, Array]:
    """Lay out batches of `sizes` examples in rows of `width` cells.

    A row takes examples in their order for as long as they fit. No other cut of that order has fewer rows, so a planned
    batch, or any part of one, never needs more rows than were planned.

    Returns:
        The cell of its batch at which each example begins, and the number of rows in each batch.
    """
    begins_row = _begins_row(lengths, sizes, width)
    row = begins_row.cumsum() - 1
    first_rows = row[sizes.cumsum() - sizes]
    tokens_before = lengths.cumsum() - lengths
    column = tokens_before - tokens_before[begins_row][row]
    return (row - first_rows.repeat(sizes)) * width + column, np.diff(first_rows, append=row[-1] + 1)


def _order_for_batch_size(lengths: Array, options: PlanOptions, key: Key) -> Array:
    count, batch_size = len(lengths), options.planned_batch_size
    buckets = _buckets(lengths) if options.bucket else np.ones(count, np.int64)
    full_batches, rest = divmod(count, batch_size)
    if rest and options.drop_last:
        # The examples that are dropped are a random sample of any length. Bucket 0 puts them last.
        dropped = np.argpartition(splitmix64(np.arange(count), ("short", *key)), rest - 1)[:rest]
        buckets[dropped] = 0
    order = _shuffle_within_buckets(buckets, key)
    if rest and not options.drop_last:
        # The short batch comes last, but is taken from a random place among the lengths.
        start = batch_size * (hash_key(("short", *key)) % (full_batches + 1))
        order[start:] = np.roll(order[start:], -rest)
    return order


def _buckets(lengths: Array) -> Array:
    """Return each length's bucket. Buckets count from 1 and rise with the length."""
    buckets: Array = lengths + 1
    long = np.flatnonzero(lengths >= _EXACT_BELOW)
    dropped_bits = np.frexp(lengths[long])[1] - _BUCKET_BITS
    buckets[long] = (dropped_bits << (_BUCKET_BITS - 1)) + (lengths[long] >> dropped_bits) + 1
    return buckets


def _shuffle_within_buckets(buckets: Array, key: Key) -> Array:
    """Return the order with the highest bucket first and each bucket shuffled."""
    keys = shuffle_keys(buckets, hash_key(key) % 2**64)
    keys.sort()
    keys &= 2 ** len(buckets).bit_length() - 1  # This leaves the position that ends each key.
    return keys


def _fixed_shuffle(count: int, options: PlanOptions, window: int) -> Array:
    """Return a shuffle that is the same in every epoch. It mixes the lengths and leaves a budget's cuts valid."""
    return permutation(count, ("template", options.seed, window))


def _cut_by_max_tokens(lengths: Array, options: PlanOptions, window: int, max_tokens: int) -> Array:
    if options.shuffle:
        # Any example of a bucket may come at any of its places, so each counts as the longest of its bucket.
        falling = np.sort(lengths)[::-1]
        rising_keys = -_buckets(falling)
        lengths = falling[np.searchsorted(rising_keys, rising_keys)]
        if not options.bucket:
            lengths = lengths[_fixed_shuffle(len(lengths), options, window)]
    widths = np.maximum(padded_widths(lengths, options.pad_to), 1)
    widths_fall = options.shuffle and options.bucket
    bounds = [0]
    while (start := bounds[-1]) < len(widths):
        size = max_tokens // widths.item(start)
        if not widths_fall:  # A later example may be wider than the first, and then fewer fit.
            candidates = widths[start : start + size]
            cells = np.maximum.accumulate(candidates) * np.arange(1, len(candidates) + 1)
            size = int(cells.searchsorted(max_tokens, "right"))
        bounds.append(start + max(size, 1))
    return np.minimum(bounds, len(widths))


def _order_for_packing(lengths: Array, options: PlanOptions, window: int, key: Key) -> Array:
    """Return the examples row after row. Each epoch has other rows, but the nth always holds equally many examples."""
    assert options.pack_to is not None
    order = permutation(len(lengths), key)
    order = order[np.argsort(-lengths[order], kind="stable")]
    if not options.bucket:
        return order.take(_fixed_shuffle(len(order), options, window))
    rows = _first_fit(lengths[order], options.pack_to)
    row_sizes = np.bincount(rows)
    planned_sizes = row_sizes[_fixed_shuffle(len(row_sizes), options, window)]
    # Each row goes to a random one of the places that are planned for rows of its size.
    shuffled = permutation(len(row_sizes), ("packed", *key))
    places = np.empty_like(row_sizes)
    places[shuffled[np.argsort(row_sizes[shuffled], kind="stable")]] = np.argsort(planned_sizes, kind="stable")
    return order.take(np.argsort(places[rows], kind="stable"))


def _cut_packed(lengths: Array, options: PlanOptions, window: int, width: int) -> Array:
    if options.shuffle and options.bucket:
        row_sizes = np.bincount(_first_fit(np.sort(lengths)[::-1], width))
        row_sizes = row_sizes[_fixed_shuffle(len(row_sizes), options, window)]
        row_starts = row_sizes.cumsum() - row_sizes
    else:
        if options.shuffle:
            lengths = np.sort(lengths)[::-1][_fixed_shuffle(len(lengths), options, window)]
        row_starts = np.flatnonzero(_begins_row(lengths, np.array([len(lengths)]), width))
    return np.append(row_starts[:: options.batch_size], len(lengths))


def _begins_row(lengths: Array, sizes: Array, width: int) -> Array:
    """Return whether each example is the first of a packed row. Each turn of the loop fills one row of every batch."""
    ends = lengths.cumsum()
    begins_row = np.zeros(len(lengths), bool)
    stops = sizes.cumsum()
    firsts = stops - sizes
    while len(firsts):
        begins_row[firsts] = True
        firsts = ends.searchsorted(ends[firsts] - lengths[firsts] + width, "right")
        unfinished = firsts < stops
        firsts, stops = firsts[unfinished], stops[unfinished]
    return begins_row


def _first_fit(falling_lengths: Array, width: int) -> Array:
    """Return each example's row, if each in turn takes the first row with room. Equal lengths are placed at once."""
    rows = np.zeros(len(falling_lengths), np.int64)
    room = np.full(len(falling_lengths), width)
    # No two examples that are over half a row long can share one, so each of those takes the next row.
    placed = rows_used = int(np.count_nonzero(2 * falling_lengths > width))
    rows[:placed] = np.arange(placed)
    room[:placed] -= falling_lengths[:placed]
    rest = falling_lengths[placed:]
    lengths, counts = np.unique(rest[rest > 0], return_counts=True)
    for length, count in zip(lengths[::-1].tolist(), counts[::-1].tolist(), strict=True):
        most_new_rows = count // (width // length) + 1
        candidates = (room[: rows_used + most_new_rows] >= length).nonzero()[0][:count]
        own_rows = candidates.repeat(np.minimum(room[candidates] // length, count))[:count]
        np.subtract.at(room, own_rows, length)
        rows[placed : placed + count] = own_rows
        placed += count
        rows_used = max(rows_used, own_rows.item(-1) + 1)
    return rows

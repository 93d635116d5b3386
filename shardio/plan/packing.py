"""Whole examples into rows of one length."""

import numpy as np

from shardio.format.chunk import Array
from shardio.plan.options import PlanOptions
from shardio.plan.randomness import Key, permutation
from shardio.plan.window import template


def arrange_packed(lengths: Array, options: PlanOptions, window: int, epoch: int) -> Array:
    """A window's examples, row after row. Each epoch has other rows, but as many examples in each place."""
    key: Key = ("rows", options.seed, epoch, window)
    order = permutation(len(lengths), key)
    order = order[np.argsort(-lengths[order], kind="stable")]  # only examples of one length trade places
    if not options.bucket:
        return order.take(template(len(order), options, window))
    rows = _first_fit(lengths[order], options)
    sizes = np.bincount(rows)
    shuffled, places = permutation(len(sizes), ("packed", *key)), np.empty_like(sizes)
    in_template = sizes[template(len(sizes), options, window)]
    places[shuffled[np.argsort(sizes[shuffled], kind="stable")]] = np.argsort(in_template, kind="stable")
    return order.take(np.argsort(places[rows], kind="stable"))


def cut_packed(lengths: Array, options: PlanOptions, window: int) -> Array:
    """Batch bounds that hold for the window's arrangement in every epoch."""
    assert options.pack_to is not None
    if options.shuffle and options.bucket:
        sizes = np.bincount(_first_fit(np.sort(lengths)[::-1], options))
        sizes = sizes[template(len(sizes), options, window)]
        starts = sizes.cumsum() - sizes
    else:
        if options.shuffle:
            lengths = np.sort(lengths)[::-1][template(len(lengths), options, window)]
        starts = np.flatnonzero(_begins_row(lengths, np.array([len(lengths)]), options.pack_to))
    return np.append(starts[:: options.batch_size], len(lengths))


def place(lengths: Array, sizes: Array, width: int) -> tuple[Array, Array]:
    """For batches of `sizes` examples: the cell of its batch at which each example begins, and each batch's rows.

    A row takes examples in their order while they fit. No other cut of that order has fewer rows, so a planned batch,
    or any piece of one, never needs more rows than were planned.
    """
    begins, before, firsts = _begins_row(lengths, sizes, width), lengths.cumsum() - lengths, sizes.cumsum() - sizes
    row = begins.cumsum() - 1
    cells = (row - row[firsts].repeat(sizes)) * width + before - before[begins][row]
    return cells, np.diff(row[firsts], append=row[-1] + 1)


def _begins_row(lengths: Array, sizes: Array, width: int) -> Array:
    ends = lengths.cumsum()
    begins, stops = np.zeros(len(lengths), bool), sizes.cumsum()
    at = stops - sizes
    while len(at):  # the next row of every batch at once
        begins[at] = True
        at = ends.searchsorted(ends[at] - lengths[at] + width, "right")
        at, stops = at[at < stops], stops[at < stops]
    return begins


def _first_fit(falling: Array, options: PlanOptions) -> Array:
    """Each example's row, if each in turn takes the first that has room. All of one length are placed at once."""
    width = options.pack_to or 0
    rows, room, used = np.zeros(len(falling), np.int64), np.full(len(falling), width), 0
    lengths, counts = (each[::-1].tolist() for each in np.unique(falling[falling > 0], return_counts=True))
    done = 0
    for length, count in zip(lengths, counts, strict=True):
        roomy = np.flatnonzero(room[: used + count // (width // length) + 1] >= length)
        taken = np.diff(np.minimum((room[roomy] // length).cumsum(), count), prepend=0)
        room[roomy] -= taken * length
        rows[done : done + count] = roomy.repeat(taken)
        done += count
        used = max(used, int(rows[done - 1]) + 1)
    return rows

"""Inside one window: the order of its examples, and the cuts of a token budget."""

import numpy as np

from shardio.format.chunk import Array
from shardio.plan.options import PlanOptions, widen
from shardio.plan.randomness import Key, digest, permutation, splitmix64

_CLASS_BITS = 6  # lengths within 3% count as equal, so that long examples get new batch mates each epoch
EXACT_BELOW = 2**_CLASS_BITS
_TOP_CLASS = 2**11 - 1


def arrange(lengths: Array, options: PlanOptions, window: int, epoch: int) -> Array:
    """The order in which a window's examples are cut into batches."""
    count = len(lengths)
    if not options.shuffle:
        return np.arange(count)
    key: Key = ("rows", options.seed, epoch, window)
    if options.max_tokens:
        order = _by_class(_classes(lengths), key)
        return order if options.bucket else order[template(count, options, window)]
    classes = _classes(lengths) if options.bucket else np.ones(count, np.int64)
    whole, short = divmod(count, options.run)
    if short and options.drop_last:  # what is dropped is a random sample, of any length
        classes[np.argpartition(splitmix64(np.arange(count), ("short", *key)), short - 1)[:short]] = 0
    order = _by_class(classes, key)
    if short and not options.drop_last:  # the short batch comes last, from a random place among the widths
        start = options.run * (digest(("short", *key)) % (whole + 1))
        order[start:] = np.roll(order[start:], -short)
    return order


def cut_budget(lengths: Array, options: PlanOptions, window: int) -> Array:
    """Batch bounds that hold for the window's `arrange` in every epoch: only examples of one class trade places."""
    assert options.max_tokens is not None
    if options.shuffle:
        ordered = np.sort(lengths)[::-1]
        falling = -_classes(ordered)
        lengths = ordered[np.searchsorted(falling, falling)]  # the longest of each one's class
        if not options.bucket:
            lengths = lengths[template(len(lengths), options, window)]
    widths, budget = np.maximum(widen(lengths, options.pad_to), 1), options.max_tokens
    bounds = [0]
    if options.shuffle and options.bucket:  # widths fall, so a batch's first example decides its size
        while (start := bounds[-1]) < len(widths):
            bounds.append(start + (budget // widths.item(start) or 1))
        return np.minimum(bounds, len(widths))
    rows = np.arange(1, len(widths) + 1)
    while (start := bounds[-1]) < len(widths):
        ahead = widths[start : start + budget // int(widths[start])]
        cost = np.maximum.accumulate(ahead) * rows[: len(ahead)]
        bounds.append(start + max(1, int(cost.searchsorted(budget, "right"))))
    return np.array(bounds)


def halve_until(bounds: Array, batches: int) -> Array:
    """Halve the largest batches until there are this many, or each is one example."""
    while (wanted := min(batches, bounds[-1]) - (len(bounds) - 1)) > 0:
        sizes = np.diff(bounds)
        largest = np.argsort(-sizes, kind="stable")[:wanted]
        bounds = np.union1d(bounds, bounds[largest] + sizes[largest] // 2)
    return bounds


def longest_first(lengths: Array, sizes: Array) -> Array:
    """The stable order that sorts each batch's rows by falling length."""
    keys = np.repeat(np.arange(len(sizes)) << 32, sizes) - lengths
    return np.argsort(keys, kind="stable")


def _classes(lengths: Array) -> Array:
    """From 1, rising with the length: its leading bits and how many follow them."""
    classes: Array = lengths + 1
    long = np.flatnonzero(lengths >= EXACT_BELOW)
    dropped = np.frexp(lengths[long])[1] - _CLASS_BITS
    classes[long] = (dropped << (_CLASS_BITS - 1)) + (lengths[long] >> dropped) + 1
    return classes


def _by_class(classes: Array, key: Key) -> Array:
    """Falling classes, each shuffled. One sort of [class, noise, position], which can have no ties."""
    positions = np.arange(len(classes), dtype=np.uint64)
    low = np.uint64(2 ** len(classes).bit_length() - 1)
    keys = splitmix64(positions, key) >> np.uint64(11) & ~low | positions
    keys |= (_TOP_CLASS - classes).astype(np.uint64) << np.uint64(53)
    keys.sort()
    order: Array = (keys & low).view(np.int64)
    return order


def template(count: int, options: PlanOptions, window: int) -> Array:
    """Without buckets a budget still needs one order of lengths for all epochs, or the number of batches would vary."""
    return permutation(count, ("template", options.seed, window))

"""The loops of loading in numpy and plain Python. They define what the compiled functions of the same names do.

The compiled ones also check every size and offset, and take only contiguous arrays of the types that a dataset stores.
Starts, lengths and widths are int64.
"""

import os
import zlib
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import iadd
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Record = TypeVar("Record", bound=dict[str, Any])

# `gather_rows` copies about this many items at a time. It needs an int64 index for each, and indexing all of them at
# once would take many times the memory of the items themselves.
_ITEMS_AT_ONCE = 1 << 15


# Frames: frames.c


def read_ranges(descriptor: int, ranges: Sequence[tuple[int, int]], /) -> list[bytes]:
    """Read each (offset, size) from an open file. A range that passes the end of the file comes back short."""
    return [os.pread(descriptor, size, offset) for offset, size in ranges]


def checksums(frames: Sequence[bytes], /) -> list[int]:
    """Return the CRC-32 of each frame."""
    return list(map(zlib.crc32, frames))


# Order: order.c


def ranges(starts: Array, lengths: Array, /) -> Array:
    """Return the concatenation of range(start, start + length) over all pairs of start and length."""
    ends = lengths.cumsum()
    positions: Array = (starts + lengths - ends).repeat(lengths)
    positions += np.arange(len(positions))
    return positions


def splitmix64(positions: Array, seed: int, /) -> Array:
    """Return the uint64 that the SplitMix64 generator gives at each position."""
    # The kernel has no function of this name, and computes the same numbers within `shuffle_keys`.
    state: Array = positions.astype(np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state


def shuffle_keys(buckets: Array, seed: int, /) -> Array:
    """Return a key for each position, such that sorting them puts the highest bucket first and shuffles each bucket.

    Buckets are from 0 to 2,047. A key's top 11 bits hold 1,023 minus the bucket, as a signed number. Random bits
    follow, and then the position, in as many bits as the number of positions has. So no two keys tie.
    """
    positions = np.arange(len(buckets), dtype=np.uint64)
    position_bits = np.uint64(2 ** len(buckets).bit_length() - 1)
    low_bits = splitmix64(positions, seed) >> np.uint64(11) & ~position_bits | positions
    keys: Array = (2**10 - 1 - buckets) << 53 | low_bits.view(np.int64)
    return keys


# Rows: rows.c


def gather_rows(values: Array, starts: Array, lengths: Array, out: Array, /) -> None:
    """Fill `out` with rows, end to end. Row i is the `lengths[i]` entries of `values` from `starts[i]`."""
    bounds = np.append(0, lengths.cumsum())
    first_rows = bounds.searchsorted(np.arange(0, len(out), _ITEMS_AT_ONCE))
    for first, stop in pairwise([*first_rows.tolist(), len(lengths)]):
        out[bounds[first] : bounds[stop]] = _take_rows(values, starts[first:stop], lengths[first:stop])


def pad_rows(values: Array, starts: Array | None, lengths: Array, widths: Array, pad: float, out: Array, /) -> None:
    """Like `gather_rows`, but follow row i with as many `pad` values as make it `widths[i]` long.

    Without `starts`, the rows lie end to end in `values`. `out` is int64 for ints, float32 for floats, or bool.
    """
    items = values[: lengths.sum()] if starts is None else _take_rows(values, starts, lengths)
    run_lengths = np.stack([lengths, widths - lengths], axis=1).ravel()
    is_item = (np.arange(len(run_lengths)) % 2 == 0).repeat(run_lengths)
    out[...] = pad
    out[is_item] = items


def _take_rows(values: Array, starts: Array, lengths: Array) -> Array:
    stops = starts + lengths
    if len(starts) and (starts[1:] == stops[:-1]).all():  # The rows lie end to end already.
        return values[starts[0] : stops[-1]]
    return values.take(ranges(starts, lengths), axis=0)


# Views: views.c


def cut_into_views(array: Array, shapes: Array, /) -> list[Any]:
    """Cut an array's items into views that lie end to end, one for each row of `shapes`. They are DLPack capsules."""
    sizes = shapes.prod(axis=1)
    offsets = (sizes.cumsum() - sizes) * array.itemsize
    pairs = zip(shapes.tolist(), offsets.tolist(), strict=True)
    return [np.ndarray(shape, array.dtype, array, offset).__dlpack__() for shape, offset in pairs]


# Examples: examples.c


def make_lists(values: Array, lengths: Array, /) -> list[list[Any]]:
    """Cut an array into lists of these lengths."""
    items = values.tolist()
    return [items[start:stop] for start, stop in pairwise(accumulate(lengths.tolist(), initial=0))]


def make_examples(
    example_type: type[Record], origins: Iterable[Any], columns: dict[str, list[Any]], absent: object, /
) -> list[Record]:
    """Make a dict of this type for each `origin` attribute. It has its value in each column, unless that is absent."""
    examples = []
    for origin in origins:
        example: Any = example_type()
        example.origin = origin
        examples.append(example)
    for name, values in columns.items():
        for example, value in zip(examples, values, strict=True):
            if value is not absent:
                example[name] = value
    return examples


def flatten_ints(rows: Sequence[Any], /) -> tuple[Array, Array] | None:
    """Return the items of all rows and the rows' lengths, or None unless they are plain lists of ints within int64."""
    if not set(map(type, rows)) <= {list}:
        return None
    items: list[Any] = reduce(iadd, rows, [])
    if not set(map(type, items)) <= {int}:
        return None
    try:
        return np.fromiter(items, np.int64, len(items)), np.fromiter(map(len, rows), np.int64, len(rows))
    except OverflowError:
        return None


def pad_ints(rows: Sequence[Any], pad: int, /) -> tuple[Array, Array] | None:
    """Like `flatten_ints`, but the items come as a table whose rows are padded to the longest."""
    if (flat := flatten_ints(rows)) is None:
        return None
    items, lengths = flat
    table = np.full((len(rows), lengths.max(initial=0)), pad, np.int64)
    table[np.arange(table.shape[1]) < lengths[:, None]] = items
    return table, lengths


def read_origins(examples: Sequence[Any], /) -> Array:
    """Return the first three numbers of each example's `origin`, as int64 of shape [3, examples]."""
    return np.array([example.origin[:3] for example in examples], np.int64).reshape(-1, 3).T


# Seeds: seeds.c


def seed_state(entropy: bytes, /) -> bytes:
    """Return the four uint64 that a SeedSequence with these 16 bytes of entropy gives a PCG64 generator."""
    return np.random.SeedSequence(np.frombuffer(entropy, "<u4")).generate_state(4, np.uint64).tobytes()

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


# Frames: frames.c


def read_ranges(descriptor: int, ranges: Sequence[tuple[int, int]], /) -> list[bytes]:
    """Read each (offset, size) from an open file. A range that passes the end of the file comes back short."""
    return [os.pread(descriptor, size, offset) for offset, size in ranges]


def checksums(frames: Sequence[bytes], /) -> list[int]:
    """Return the CRC-32 of each frame."""
    return list(map(zlib.crc32, frames))


# Rows: rows.c


def gather_rows(values: Array, starts: Array, lengths: Array, out: Array, /) -> None:
    """Fill `out` with rows, end to end. Row i is the `lengths[i]` entries of `values` from `starts[i]`."""
    out[...] = values.take(ranges(starts, lengths), axis=0)


def pad_rows(values: Array, starts: Array | None, lengths: Array, widths: Array, pad: float, out: Array, /) -> None:
    """Like `gather_rows`, but follow row i with as many `pad` values as make it `widths[i]` long.

    Without `starts`, the rows lie end to end in `values`. `out` is int64 for ints, float32 for floats, or bool.
    """
    items = values[: lengths.sum()] if starts is None else values.take(ranges(starts, lengths), axis=0)
    run_lengths = np.stack([lengths, widths - lengths], axis=1).ravel()
    is_item = (np.arange(len(run_lengths)) % 2 == 0).repeat(run_lengths)
    out[...] = pad
    out[is_item] = items


def ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of range(start, start + length) over all pairs of start and length."""
    ends = lengths.cumsum()
    positions: Array = (starts + lengths - ends).repeat(lengths)
    positions += np.arange(len(positions))
    return positions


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

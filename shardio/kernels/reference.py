"""The innermost loops of padding. They take and return plain arrays and numbers, and make no decisions."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LONG_ROW = 32


def longest_in_batches(lengths: NDArray[Any], sizes: Sequence[int]) -> list[int]:
    """Return the greatest length in each batch, for batches of these sizes that lie end to end."""
    if len(sizes) == 1:  # For one batch, numpy's overhead would be most of the cost.
        return [max(lengths.tolist())]
    longest: list[int] = np.maximum.reduceat(lengths, [0, *accumulate(sizes[:-1])]).tolist()
    return longest


def pad_batch(values: NDArray[Any], lengths: NDArray[Any], width: int, pad: float, dtype: Any) -> NDArray[Any]:
    """Pad rows that lie end to end in `values` to one width. The padded rows lie end to end too."""
    cells = len(lengths) * width
    if len(values) == cells:  # Most batches from buckets need no padding.
        return values.astype(dtype)
    padded = np.full((cells, *values.shape[1:]), pad, dtype)
    padded[(np.arange(width) < lengths[:, None]).ravel()] = values
    return padded


def copy_rows(
    sources: Sequence[NDArray[Any]],
    targets: Sequence[NDArray[Any]],
    source_starts: NDArray[Any],
    target_starts: NDArray[Any],
    lengths: NDArray[Any],
) -> None:
    """Copy the same rows from each source to its target, which must have the same dtype.

    Row i is `lengths[i]` items from `source_starts[i]`, and goes to `target_starts[i]`. numpy can copy all the rows of
    one length in one step. To keep the steps few, a long row is copied as two overlapping halves whose length is a
    power of two.
    """
    long = np.flatnonzero(lengths >= _LONG_ROW)
    exponents = np.frexp(lengths[long])[1].astype(np.int64) - 1
    second_halves = lengths[long] - (1 << exponents)
    # A short row's step is its length, and a half's step is _LONG_ROW plus its exponent. Bytes sort fastest.
    steps = np.append(lengths.astype(np.uint8), (_LONG_ROW + exponents).astype(np.uint8))
    steps[long] = _LONG_ROW + exponents
    order = np.argsort(steps, kind="stable")
    source_starts = np.append(source_starts, source_starts[long] + second_halves).take(order)
    target_starts = np.append(target_starts, target_starts[long] + second_halves).take(order)
    step_bounds = np.bincount(steps).cumsum().tolist()
    for source, target in zip(sources, targets, strict=True):
        for step, (first, last) in enumerate(pairwise(step_bounds), 1):
            if first < last:
                length = step if step < _LONG_ROW else 1 << (step - _LONG_ROW)
                rows = _sliding_items(source, length)[source_starts[first:last]]
                _sliding_items(target, length)[target_starts[first:last]] = rows


def transpose_batches(cells: NDArray[Any], heights: Sequence[int], widths: Sequence[int]) -> None:
    """Turn batches that lie end to end from [height, width] into [width, height], in place."""
    start = 0
    for height, width in zip(heights, widths, strict=True):
        batch = cells[start : start + height * width]
        batch[:] = batch.reshape(height, width, *cells.shape[1:]).swapaxes(0, 1).reshape(batch.shape)
        start += height * width


def _sliding_items(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Return a view whose item i is all of `array[i : i + length]`, as one opaque value."""
    return np.ndarray(len(array) - length + 1, f"V{length * array.strides[0]}", array, 0, array.strides[:1])

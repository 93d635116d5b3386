"""Pad columns with no Python step for each example: many batches straight from a window, or one from its values."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardio.errors import UsageError
from shardio.format.chunk import Array, Chunk
from shardio.format.schema import ColumnType, is_aligned_name
from shardio.plan.options import PadTo, widen
from shardio.plan.packing import place
from shardio.read.rows import Rows, Spans

_SHORT = 32
_DTYPES = {"float": np.float32, "bool": np.bool_}


class Field(NamedTuple):
    """A column as it is delivered."""

    type: ColumnType
    pad: float = 0
    optional: bool = False

    @property
    def is_tensor(self) -> bool:
        """A single number that may be missing has no place in a tensor; a missing list is an empty one."""
        return not self.type.is_object and (self.type.is_list or not (self.optional or self.type.item == "none"))

    @property
    def dtype(self) -> Any:
        return _DTYPES.get(self.type.item, np.int64)

    def follows_tokens(self, name: str) -> bool:
        """Tags that some examples lack must still be as wide as their tokens."""
        return self.optional and is_aligned_name(name)


class Padded(NamedTuple):
    """One column of several batches. Batch i is `data[bounds[i]:bounds[i + 1]]`, sized by the i-th of each `shape`.

    An array is still in a narrow type, and is widened to `dtype` a little at a time, just before its use.
    """

    data: Any  # an array, a tensor or a list
    dtype: Any
    bounds: Array
    shape: list[list[int]]  # by axis: a tuple kept for each batch would keep the garbage collector busy


def pad_one(chunk: Chunk, field: Field, width: int, batch_first: bool) -> Any:
    """One column of one batch: an array, or a list if it can be no tensor."""
    if not field.is_tensor:
        return chunk.to_python(absent=None)
    if chunk.lengths is None:
        return chunk.values.astype(field.dtype)
    shape = (len(chunk.lengths), width, *chunk.values.shape[1:])
    if len(chunk.values) == shape[0] * width:  # no padding, as in most batches from buckets
        data = chunk.values.astype(field.dtype).reshape(shape)
    else:
        data = np.full(shape, field.pad, field.dtype)
        data[np.arange(width) < chunk.lengths[:, None]] = chunk.values
    return data if batch_first else data.swapaxes(0, 1).copy()


def pad_many(
    rows: Rows, sizes: Array, fields: Mapping[str, Field], main: str | None, pad_to: PadTo, batch_first: bool
) -> dict[str, Padded]:
    """What `pad_one` would give for batches of these sizes, with a few copies for each column."""
    starts = sizes.cumsum() - sizes

    def grid(spans: Spans, follows: bool) -> _Grid:
        lengths = np.maximum(spans.lengths, rows.spans[main].lengths) if follows and main else spans.lengths
        widths = widen(np.maximum.reduceat(lengths, starts), pad_to)
        cells = widths.repeat(sizes)
        return _Grid(spans, cells.cumsum() - cells, sizes, widths)

    return _filled(rows, sizes, fields, grid, batch_first)


def pack_many(
    rows: Rows, sizes: Array, fields: Mapping[str, Field], main: str, most: tuple[int, int], batch_first: bool
) -> tuple[dict[str, Padded], Array]:
    """Like `pad_many`, with examples side by side in rows of one width. Also the cell at which each begins."""
    lengths, (height, width) = rows.spans[main].lengths, most
    for name, spans in rows.spans.items():
        if fields[name].is_tensor and (odd := np.flatnonzero((spans.lengths != lengths) & (spans.lengths > 0))).size:
            raise UsageError(
                f"example {rows.origins.ids[odd[0]]} has {lengths[odd[0]]} items in {main!r} and "
                f"{spans.lengths[odd[0]]} in {name!r}, so the two cannot be packed together: leave {name!r} out, "
                "or have the transform change both"
            )
    cells, heights = place(np.minimum(lengths, width), sizes, width)
    if lengths.max() > width or heights.max() > height:
        raise UsageError(
            f"the batch with example {rows.origins.ids[lengths.argmax()]} does not fit in {height} rows of "
            f"pack_to={width}. Rows are planned from the stored lengths, so a transform may not make examples longer"
        )
    target = cells + ((heights.cumsum() - heights) * width).repeat(sizes)
    widths = np.full_like(heights, width)
    return _filled(rows, sizes, fields, lambda spans, _: _Grid(spans, target, heights, widths), batch_first), cells


def _filled(
    rows: Rows, sizes: Array, fields: Mapping[str, Field], grid: Callable[[Spans, bool], "_Grid"], batch_first: bool
) -> dict[str, Padded]:
    grids: dict[tuple[int, bool], _Grid] = {}
    padded = {}
    for name, field in fields.items():
        if not field.is_tensor or name not in rows.spans:
            data = pad_one(rows.column(name), field, 0, batch_first)
            padded[name] = Padded(data, field.dtype, np.append(0, sizes.cumsum()), [sizes.tolist()])
            continue
        spans, follows = rows.spans[name], field.follows_tokens(name)
        if (id(spans), follows) not in grids:
            grids[id(spans), follows] = grid(spans, follows)
        padded[name] = grids[id(spans), follows].fill(_with_room_for_pad(rows.chunks[name], field), field, batch_first)
    return padded


class _Grid:
    """How to copy rows into padded batches. Rows of one length go in one step, each as a single opaque item.

    So that there are few steps, a row of `_SHORT` or more goes as two overlapping halves whose length is a power of 2.
    """

    def __init__(self, spans: Spans, target: Array, heights: Array, widths: Array) -> None:
        source, lengths = spans
        long = np.flatnonzero(lengths >= _SHORT)
        power = np.frexp(lengths[long])[1].astype(np.int64) - 1
        rest = lengths[long] - (1 << power)
        steps = np.append(lengths.astype(np.uint8), (_SHORT + power).astype(np.uint8))
        steps[long] = _SHORT + power
        order = np.argsort(steps, kind="stable")
        source, target = (np.append(at, at[long] + rest).take(order) for at in (source, target))
        self._copies = [
            (step if step < _SHORT else 1 << (step - _SHORT), source[first:last], target[first:last])
            for step, (first, last) in enumerate(pairwise(np.bincount(steps).cumsum().tolist()), 1)
            if first < last
        ]
        self._bounds = np.append(0, (heights * widths).cumsum())
        self._shape = [heights.tolist(), widths.tolist()]

    def fill(self, values: Array, field: Field, batch_first: bool) -> Padded:
        item = values.shape[1:]
        data = np.full((self._bounds[-1], *item), field.pad, values.dtype)
        for length, source, target in self._copies:
            _runs(data, length)[target] = _runs(values, length)[source]
        if not batch_first:
            for (start, stop), *shape in zip(pairwise(self._bounds.tolist()), *self._shape, strict=True):
                data[start:stop] = data[start:stop].reshape(*shape, *item).swapaxes(0, 1).reshape(stop - start, *item)
        vector = [[size] * len(self._shape[0]) for size in item]
        return Padded(data, field.dtype, self._bounds, [*self._shape[:: 1 if batch_first else -1], *vector])


def _runs(array: Array, length: int) -> Array:
    """A view whose item i is all of `array[i : i + length]`."""
    return np.ndarray(len(array) - length + 1, f"V{length * array.strides[0]}", array, 0, array.strides[:1])


def _with_room_for_pad(chunk: Chunk, field: Field) -> Array:
    """A column's values in a narrow type that holds its pad value too. The chunk keeps them for the next group."""
    dtype = field.dtype
    if dtype is np.int64:
        types = (chunk.values.dtype, *(np.promote_types(chunk.values.dtype, wider) for wider in ("i1", "i4")))
        dtype = next((each for each in types if np.iinfo(each).min <= field.pad <= np.iinfo(each).max), dtype)
    chunk.values = chunk.values.astype(dtype, copy=False)
    return chunk.values

"""The pad stage: from rows to padded batches, with no Python step for each example.

`pad_batches` is the only place where batches are padded. `Collate` calls it for one batch of examples, and the pipeline
calls it for thousands of batches at a time, straight from a decoded window.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from shardio import kernels
from shardio.errors import UsageError, listing
from shardio.format.chunk import Array, Chunk
from shardio.format.schema import is_aligned_name, pick_length_column
from shardio.plan.batching import longest_first, pack_rows
from shardio.plan.options import PadTo, PlanOptions, padded_widths
from shardio.read.columns import Field
from shardio.read.window import Origins, Rows, Spans


@dataclass(slots=True)
class PadOptions:
    """The arguments of `Collate` that decide how batches are padded."""

    batch_first: bool = True
    pad: float | Mapping[str, float] | None = None
    sort: bool = False
    pad_to: PadTo = None


@dataclass(slots=True)
class PaddedColumn:
    """One column of several batches."""

    # The batches end to end. It is a list for values that cannot be a tensor. An array may still be in a narrower type
    # than `dtype`, so that it can be widened a little at a time, just before it is used.
    cells: Any
    dtype: Any  # The type in which the batches are delivered.
    bounds: list[int]  # Where each batch begins in `cells`, and where the last one ends.
    axes: list[list[int]]  # For each axis, its size in each batch.


@dataclass(slots=True)
class RowMetadata:
    """What is known of each example of some batches, besides its values."""

    origins: Origins  # Where the examples come from.
    lengths: dict[str, Array]  # The examples' lengths in each list column.
    packed_cells: Array | None  # In packed batches, the cell of its batch at which each example begins.


@dataclass(slots=True)
class PaddedBatches:
    """Several padded batches, stored column by column. Batch i has `sizes[i]` examples."""

    columns: dict[str, PaddedColumn]
    length_column: str | None
    sizes: list[int]
    metadata: RowMetadata


@dataclass(slots=True)
class _Grid:
    """The rows and the width of each batch, and for packed batches the cell at which each example begins."""

    heights: list[int]
    widths: list[int]
    packed_cells: Array | None = None


def pad_batches(
    rows: Rows,
    sizes: list[int],
    fields: Mapping[str, Field],
    length_column: str | None,
    plan: PlanOptions,
    options: PadOptions,
) -> PaddedBatches:
    """Cut the rows into batches of these sizes, and pad or pack each. `plan` has the limits that they must keep."""
    fields = _with_pad_values(fields, options.pad)
    if length_column not in rows.spans:
        length_column = pick_length_column(rows.spans)

    packed = None
    if plan.pack_to:
        packed = _pack(rows, sizes, fields, length_column, plan, options)
    elif length_column is not None:
        _check_widths(rows, sizes, length_column, plan, options.pad_to)
        if options.sort:
            rows = rows.select(longest_first(rows.spans[length_column].lengths, np.array(sizes)))

    # List columns that have the same spans and the same widths are padded together.
    columns: dict[str, Any] = dict.fromkeys(fields)
    alike: dict[tuple[int, bool], list[str]] = {}
    for name, field in fields.items():
        if name in rows.spans and field.is_tensor:
            # Tags that some examples lack must still be as wide as their tokens.
            follows_tokens = field.optional and is_aligned_name(name)
            alike.setdefault((id(rows.spans[name]), follows_tokens), []).append(name)
        else:
            columns[name] = _unpadded_column(rows.column(name), field, sizes)
    for (_, follows_tokens), names in alike.items():
        spans = rows.spans[names[0]]
        lengths = spans.lengths
        if follows_tokens and length_column is not None:
            lengths = np.maximum(lengths, rows.spans[length_column].lengths)
        grid = packed or _Grid(sizes, batch_widths(lengths, sizes, options.pad_to))
        filled = _fill(rows, names, fields, spans, sizes, grid, options.batch_first)
        columns.update(zip(names, filled, strict=True))

    all_lengths = {name: spans.lengths for name, spans in rows.spans.items()}
    metadata = RowMetadata(rows.origins, all_lengths, packed.packed_cells if packed else None)
    return PaddedBatches(columns, length_column, sizes, metadata)


def batch_widths(lengths: Array, sizes: list[int], pad_to: PadTo) -> list[int]:
    """Return the width to which each batch is padded."""
    longest = kernels.longest_in_batches(lengths, sizes)
    return longest if pad_to is None else list(padded_widths(np.array(longest), pad_to).tolist())


def check_max_tokens(height: int, width: int, plan: PlanOptions, first_id: int) -> None:
    """Refuse a batch of this shape if it breaks the token budget."""
    if plan.max_tokens and height * width > plan.max_tokens and not (height == 1 and plan.overlong == "alone"):
        raise UsageError(
            f"the batch with example {first_id} takes {height * width} tokens with its padding, over "
            f"max_tokens={plan.max_tokens}. Batches are planned from the stored lengths and the pad_to of the "
            "Collate that is given as collate, so nothing else may make them longer"
        )


def _with_pad_values(fields: Mapping[str, Field], pad: float | Mapping[str, float] | None) -> Mapping[str, Field]:
    """Return the fields with the user's pad values in place of their own."""
    if pad is None:
        return fields
    if not isinstance(pad, Mapping):  # One value for all leaves the bools out, since -100 would be True.
        pad = {name: pad for name, field in fields.items() if field.type.item != "bool"}
    if unknown := [name for name in pad if name not in fields]:
        raise UsageError(f"pad names {listing(unknown)}, but the batch's columns are {listing(fields, 40)}")
    for name, value in pad.items():
        if fields[name].type.is_list and fields[name].type.item == "int" and not float(value).is_integer():
            raise UsageError(f"column {name!r} holds ints and cannot be padded with {value}")
    return {name: field._replace(pad=pad.get(name, field.pad)) for name, field in fields.items()}


def _check_widths(rows: Rows, sizes: list[int], length_column: str, plan: PlanOptions, pad_to: PadTo) -> None:
    """Refuse batches that are wider than every listed width, or that break the token budget."""
    if not plan.max_tokens and not isinstance(pad_to, tuple):
        return
    widths = batch_widths(rows.spans[length_column].lengths, sizes, pad_to)
    heights = np.array(sizes)
    is_bounded = (heights > 1) | (plan.overlong != "alone")
    bounded_widths = np.where(is_bounded, widths, 0)
    if isinstance(pad_to, tuple) and bounded_widths.max() > pad_to[-1]:
        raise UsageError(f"an example has {bounded_widths.max()} tokens, but the widest of pad_to is {pad_to[-1]}")
    largest = int(np.argmax(heights * bounded_widths))
    check_max_tokens(sizes[largest], widths[largest], plan, rows.origins.ids[heights[:largest].sum()])


def _pack(
    rows: Rows,
    sizes: list[int],
    fields: Mapping[str, Field],
    length_column: str | None,
    plan: PlanOptions,
    options: PadOptions,
) -> _Grid:
    """Lay the examples of each batch side by side in rows of `pack_to` cells. All columns share this layout."""
    if options.sort or options.pad_to is not None:
        raise UsageError("packed rows have one length and a planned order: leave out Collate's sort and pad_to")
    if length_column is None or not fields[length_column].is_tensor:
        raise UsageError(f"pack_to needs the tokens as ids or numbers, and the batch has {listing(fields, 40)}")
    lengths = rows.spans[length_column].lengths
    for name, spans in rows.spans.items():
        differing = np.flatnonzero((spans.lengths != lengths) & (spans.lengths > 0))
        if fields[name].is_tensor and differing.size:
            row = differing[0]
            raise UsageError(
                f"example {rows.origins.ids[row]} has {lengths[row]} items in {length_column!r} and "
                f"{spans.lengths[row]} in {name!r}, so the two cannot be packed together: leave {name!r} out, "
                "or have the transform change both"
            )
    assert plan.pack_to is not None
    cells, heights = pack_rows(np.minimum(lengths, plan.pack_to), np.array(sizes), plan.pack_to)
    if lengths.max() > plan.pack_to or heights.max() > plan.planned_batch_size:
        raise UsageError(
            f"the batch with example {rows.origins.ids[lengths.argmax()]} does not fit in {plan.batch_size} rows of "
            f"pack_to={plan.pack_to}. Rows are planned from the stored lengths, so a transform may not make examples "
            "longer"
        )
    return _Grid(heights.tolist(), [plan.pack_to] * len(sizes), cells)


def _unpadded_column(chunk: Chunk, field: Field, sizes: list[int]) -> PaddedColumn:
    """Return a column with one value for each example."""
    values = chunk.values.astype(field.dtype) if field.is_tensor else chunk.to_python(absent=None)
    return PaddedColumn(values, field.dtype, [0, *accumulate(sizes)], [sizes])


def _fill(
    rows: Rows,
    names: list[str],
    fields: Mapping[str, Field],
    spans: Spans,
    sizes: list[int],
    grid: _Grid,
    batch_first: bool,
) -> list[PaddedColumn]:
    """Copy the rows of some list columns, which share their spans, into the cells of the grid."""
    bounds = [0, *accumulate(map(mul, grid.heights, grid.widths))]
    if spans.starts is None and len(sizes) == 1 and grid.packed_cells is None:  # This is one batch from Collate.
        filled = [
            kernels.pad_batch(
                rows.chunks[name].values, spans.lengths, grid.widths[0], fields[name].pad, fields[name].dtype
            )
            for name in names
        ]
    else:
        if grid.packed_cells is None:
            row_widths = np.repeat(grid.widths, sizes)
            target_starts = row_widths.cumsum() - row_widths
        else:
            target_starts = grid.packed_cells + np.repeat(bounds[:-1], sizes)
        sources = [_values_that_hold_pad(rows.chunks[name], fields[name]) for name in names]
        filled = [
            np.full((bounds[-1], *values.shape[1:]), fields[name].pad, values.dtype)
            for name, values in zip(names, sources, strict=True)
        ]
        kernels.copy_rows(sources, filled, spans.resolve_starts(), target_starts, spans.lengths)

    columns = []
    for name, cells in zip(names, filled, strict=True):
        axes = [grid.heights, grid.widths]
        if not batch_first:
            kernels.transpose_batches(cells, grid.heights, grid.widths)
            axes.reverse()
        for vector_size in cells.shape[1:]:
            axes.append([vector_size] * len(sizes))
        columns.append(PaddedColumn(cells, fields[name].dtype, bounds, axes))
    return columns


def _values_that_hold_pad(chunk: Chunk, field: Field) -> Array:
    """Return a column's values in a narrow type that can hold its pad value too.

    The chunk keeps the converted values, so that the next batches from the same window need not convert them again.
    """
    dtype = field.dtype
    if dtype is np.int64:
        stored = chunk.values.dtype
        for candidate in (stored, np.promote_types(stored, np.int8), np.promote_types(stored, np.int32)):
            if np.iinfo(candidate).min <= field.pad <= np.iinfo(candidate).max:
                dtype = candidate
                break
    chunk.values = chunk.values.astype(dtype, copy=False)
    return chunk.values

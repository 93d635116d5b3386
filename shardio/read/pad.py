"""The pad stage: from rows to padded batches, with no Python step for each example.

`pad_batches` makes every choice about padding. The pipeline calls it for thousands of batches at a time, straight from
a decoded window, and `Collate` calls it for one batch unless there is nothing to choose. It copies no lists.
`PaddedColumn.cells` does that for a few batches at a time, just before their use, so that they stay in the CPU's cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from typing import Any, NamedTuple

import numpy as np

from shardio import kernels
from shardio.errors import UsageError, listing
from shardio.format.chunk import Array, bounds_of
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
    flatten: bool = False  # Whether all the examples of a batch lie in one row, with no padding.
    fills_batches: bool = False  # Whether a packed batch with too few rows gets more, which hold only padding.


@dataclass(slots=True)
class _Grid:
    """How the rows of some list columns are laid out in their batches, which lie end to end in one array of cells."""

    spans: Spans
    row_bounds: Array  # The first example of each batch, and the number of examples last.
    heights: Array
    widths: Array
    row_cells: Array  # The cells that each example takes, with the padding that follows it.
    batch_first: bool


@dataclass(slots=True)
class PaddedColumn:
    """One column of several batches."""

    values: Any  # The values without padding. They are a list if they cannot be a tensor.
    field: Field
    bounds: Array  # Where each batch begins among the cells of all batches, and where the last one ends.
    shapes: Array  # The shape of each batch, as [batches, axes].
    grid: _Grid | None = None  # This is None if each example has one value.
    pads_first_item: bool = False  # Whether each example's first item is replaced by the pad value.

    def cells(self, first: int, last: int, out: Array | None = None) -> Any:
        """Return the batches from `first` up to `last`, padded and end to end, in the type of their tensors.

        They are written to `out`, if that is given.
        """
        values, field, grid = self.values, self.field, self.grid
        start, stop = self.bounds[first], self.bounds[last]
        if isinstance(values, list):
            return values[start:stop]
        cells = np.empty((stop - start, *values.shape[1:]), field.dtype) if out is None else out
        if grid is None:
            cells[...] = values[start:stop]
            return cells
        rows = slice(grid.row_bounds[first], grid.row_bounds[last])
        starts = None if first == 0 and grid.spans.starts is None else grid.spans.resolve_starts()[rows]
        kernels.pad_rows(values, starts, grid.spans.lengths[rows], grid.row_cells[rows], field.pad, cells)
        if self.pads_first_item:
            row_cells = grid.row_cells[rows]
            cells[(row_cells.cumsum() - row_cells)[row_cells > 0]] = field.pad
        if not grid.batch_first:
            _transpose_batches(cells, grid.heights[first:last], grid.widths[first:last])
        return cells


@dataclass(slots=True)
class RowMetadata:
    """What is known of each example of some batches, besides its values."""

    bounds: Array | tuple[int, int]  # The first example of each batch, and the number of examples last.
    origins: Origins  # Where the examples come from.
    lengths: dict[str, Array]  # The examples' lengths in each list column.
    packed_cells: Array | None  # In packed batches, the cell of its batch at which each example begins.


@dataclass(slots=True)
class PaddedBatches:
    """Several padded batches, stored column by column. Batch i has `sizes[i]` examples."""

    columns: dict[str, PaddedColumn]
    length_column: str | None
    sizes: Array
    metadata: RowMetadata
    # These follow the columns in a batch. Each has one plain value for a whole batch.
    arguments: dict[str, list[Any]] = dataclass_field(default_factory=dict)


class _Packing(NamedTuple):
    """The shape of each packed batch, and the cell of its batch at which each example begins."""

    heights: Array
    widths: Array
    cells: Array


def pad_batches(
    rows: Rows,
    sizes: Array,
    fields: Mapping[str, Field],
    length_column: str | None,
    plan: PlanOptions,
    options: PadOptions,
) -> PaddedBatches:
    """Cut the rows into batches of these sizes, and pad or pack each. `plan` has the limits that they must keep."""
    label_names = [name for name, field in fields.items() if field.holds_labels]
    fields = with_pad_values(fields, options.pad)
    if length_column not in rows.spans:
        length_column = pick_length_column(rows.spans)

    packing = None
    if plan.pack_to or options.flatten:
        packing = _pack(rows, sizes, fields, length_column, plan, options)
    elif length_column is not None:
        _check_widths(rows, sizes, length_column, plan, options.pad_to)
        if options.sort:
            rows = rows.select(longest_first(rows.spans[length_column].lengths, sizes))

    # In evaluation a filler has no labels, so that no metric counts it a second time.
    is_filler = rows.origins.is_filler
    hidden_names = label_names if not plan.shuffle and is_filler.any() else ()

    row_bounds = bounds_of(sizes)
    columns = {}
    grids: dict[tuple[int, bool], _Grid] = {}  # List columns that have the same spans and widths share their grid.
    for name, field in fields.items():
        spans = rows.spans.get(name)
        if spans is None or not field.is_tensor:
            chunk = rows.column(name)
            values = chunk.values if field.is_tensor else chunk.to_python(absent=None)
            if name in hidden_names and field.is_tensor:
                values = np.where(is_filler, int(field.pad), chunk.values.astype(np.int64))
            columns[name] = PaddedColumn(values, field, row_bounds, sizes[:, None])
            continue
        # Tags that some examples lack must still be as wide as their tokens.
        follows_tokens = field.optional and is_aligned_name(name)
        grid = grids.get((id(spans), follows_tokens))
        if grid is None:
            if packing:
                heights, widths, row_cells = packing.heights, packing.widths, _packed_row_cells(packing, sizes)
            else:
                lengths = spans.lengths
                if follows_tokens and length_column is not None:
                    lengths = np.maximum(lengths, rows.spans[length_column].lengths)
                heights, widths = sizes, batch_widths(lengths, sizes, options.pad_to)
                row_cells = widths.repeat(sizes)
            grid = _Grid(spans, row_bounds, heights, widths, row_cells, options.batch_first)
            grids[id(spans), follows_tokens] = grid
        if name in hidden_names:
            grid = replace(grid, spans=Spans(spans.resolve_starts(), np.where(is_filler, 0, spans.lengths)))
        columns[name] = _list_column(rows.chunks[name].values, field, grid)

    all_lengths = {name: spans.lengths for name, spans in rows.spans.items()}
    metadata = RowMetadata(row_bounds, rows.origins, all_lengths, packing.cells if packing else None)
    return PaddedBatches(columns, length_column, sizes, metadata)


def batch_widths(lengths: Array, sizes: Array, pad_to: PadTo) -> Array:
    """Return the width to which each batch is padded."""
    return padded_widths(np.maximum.reduceat(lengths, bounds_of(sizes)[:-1]), pad_to)


def check_max_tokens(height: int, width: int, plan: PlanOptions, first_id: int) -> None:
    """Refuse a batch of this shape if it breaks the token budget."""
    if plan.max_tokens and height * width > plan.max_tokens and not (height == 1 and plan.overlong == "alone"):
        raise UsageError(
            f"the batch with example {first_id} takes {height * width} tokens with its padding, over "
            f"max_tokens={plan.max_tokens}. Batches are planned from the stored lengths and the pad_to of the "
            "Collate that is given as collate, so nothing else may make them longer"
        )


def with_pad_values(fields: Mapping[str, Field], pad: float | Mapping[str, float] | None) -> Mapping[str, Field]:
    """Return the fields with the user's pad values in place of their own."""
    if pad is None:
        return fields
    if not isinstance(pad, Mapping):  # One value for all leaves the bools out, since -100 would be True.
        pad = {name: pad for name, field in fields.items() if field.type.item != "bool"}
    if unknown := [name for name in pad if name not in fields]:
        raise UsageError(f"pad names {listing(unknown)}, but the batch's columns are {listing(fields, 40)}")
    for name, value in pad.items():
        field = fields[name]
        is_int64 = -(2**63) <= value < 2**63 and float(value).is_integer()
        if field.type.is_list and field.type.item == "int" and not is_int64:
            raise UsageError(f"column {name!r} holds ints and cannot be padded with {value}")
        if field.type.item == "none" and not is_int64:  # The column has no values of its own that could call for it.
            pad = {**pad, name: field.pad}
    return {name: field._replace(pad=pad.get(name, field.pad)) for name, field in fields.items()}


def _check_widths(rows: Rows, sizes: Array, length_column: str, plan: PlanOptions, pad_to: PadTo) -> None:
    """Refuse batches that are wider than every listed width, or that break the token budget."""
    if not plan.max_tokens and not isinstance(pad_to, tuple):
        return
    widths = batch_widths(rows.spans[length_column].lengths, sizes, pad_to)
    is_bounded = (sizes > 1) | (plan.overlong != "alone")
    bounded_widths = np.where(is_bounded, widths, 0)
    if isinstance(pad_to, tuple) and bounded_widths.max() > pad_to[-1]:
        raise UsageError(f"an example has {bounded_widths.max()} tokens, but the widest of pad_to is {pad_to[-1]}")
    largest = int(np.argmax(sizes * bounded_widths))
    check_max_tokens(sizes[largest], widths[largest], plan, rows.origins.ids[sizes[:largest].sum()])


def _pack(
    rows: Rows,
    sizes: Array,
    fields: Mapping[str, Field],
    length_column: str | None,
    plan: PlanOptions,
    options: PadOptions,
) -> _Packing:
    """Lay the examples of each batch side by side in rows of `pack_to` cells, or in one row. All columns do so."""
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
    if options.flatten:
        return _flatten(lengths, sizes, plan, rows.origins.ids)
    assert plan.pack_to is not None
    cells, heights = pack_rows(np.minimum(lengths, plan.pack_to), sizes, plan.pack_to)
    if lengths.max() > plan.pack_to or heights.max() > plan.planned_batch_size:
        raise UsageError(
            f"the batch with example {rows.origins.ids[lengths.argmax()]} does not fit in {plan.batch_size} rows of "
            f"pack_to={plan.pack_to}. Rows are planned from the stored lengths, so a transform may not make examples "
            "longer"
        )
    if options.fills_batches:
        heights[:] = plan.planned_batch_size
    return _Packing(heights, np.full_like(sizes, plan.pack_to), cells)


def _flatten(lengths: Array, sizes: Array, plan: PlanOptions, ids: Array) -> _Packing:
    firsts, tokens_before = bounds_of(sizes)[:-1], bounds_of(lengths)[:-1]
    widths = np.add.reduceat(lengths, firsts)
    if plan.budget:
        is_over = (widths > plan.budget) & ((sizes > 1) | (plan.overlong != "alone"))
        if is_over.any():
            raise UsageError(
                f"the batch with example {ids[firsts[is_over.argmax()]]} has more than the {plan.budget} tokens that "
                "were planned from the stored lengths, so a transform may not make examples longer"
            )
    return _Packing(np.ones_like(sizes), widths, tokens_before - tokens_before[firsts].repeat(sizes))


def _packed_row_cells(packing: _Packing, sizes: Array) -> Array:
    """Return the `row_cells` of a grid. An example's cells reach up to the next example."""
    bounds = bounds_of(packing.heights * packing.widths)
    row_cells: Array = np.diff(packing.cells + bounds[:-1].repeat(sizes), append=bounds[-1])
    return row_cells


def _list_column(values: Array, field: Field, grid: _Grid) -> PaddedColumn:
    shapes = np.empty((len(grid.heights), 1 + values.ndim), np.int64)
    shapes[:, 0], shapes[:, 1] = (grid.heights, grid.widths) if grid.batch_first else (grid.widths, grid.heights)
    shapes[:, 2:] = values.shape[1:]
    return PaddedColumn(values, field, bounds_of(grid.heights * grid.widths), shapes, grid)


def _transpose_batches(cells: Array, heights: Array, widths: Array) -> None:
    """Turn batches that lie end to end from [height, width] into [width, height], in place."""
    start = 0
    for height, width in zip(heights.tolist(), widths.tolist(), strict=True):
        batch = cells[start : start + height * width]
        batch[:] = batch.reshape(height, width, *cells.shape[1:]).swapaxes(0, 1).reshape(batch.shape)
        start += height * width

"""Makes the inputs of a causal language model of transformers, in padded, packed or flattened rows.

Such a model shifts the labels itself, so the label of a document's first token would be predicted from the last token
of the document before it. That label is therefore ignored.

Where documents share a row, the batch says in several ways where each begins, because each kind of layer reads another:

    position_ids     The eager, SDPA and flex attention masks begin a document wherever the positions start again. They
                     do so only if there is no attention_mask and no cache, so the batch has use_cache=False.
    cu_seq_lens_q    With cu_seq_lens_k, max_length_q and max_length_k, this is what FlashAttention reads.
    seq_idx          Convolutions and state-space layers read this.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardio.errors import UsageError, listing
from shardio.format.chunk import Array, Chunk, bounds_of
from shardio.format.schema import INTS, LABEL_PAD, ColumnType, pick_length_column
from shardio.plan.options import PlanOptions
from shardio.read.columns import Field
from shardio.read.pad import PaddedBatches, PaddedColumn, PadOptions, pad_batches, with_pad_values
from shardio.read.window import Rows, Spans

_TOKENS, _LABELS, _MASK, _POSITIONS = "input_ids", "labels", "attention_mask", "position_ids"
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # Other libraries mark the answers with these.
_INT32 = Field(ColumnType("int32"))


def pad_causal_batches(
    rows: Rows,
    sizes: Array,
    fields: Mapping[str, Field],
    length_column: str | None,
    plan: PlanOptions,
    options: PadOptions,
    largest_batch: int,
) -> PaddedBatches:
    """Like `pad_batches`, with the columns that a model needs. `largest_batch` is the most examples in any batch."""
    tokens = _TOKENS if _TOKENS in fields else length_column or pick_length_column(rows.spans)
    _check_columns(rows, fields, tokens)
    assert tokens is not None
    fields = with_pad_values(fields, options.pad)
    labels = _LABELS if _LABELS in fields else tokens
    shares_rows = bool(plan.pack_to) or options.flatten

    # Each example's positions and mask are the start of one array that is as long as the longest example.
    lengths = rows.spans[tokens].lengths
    from_start = Spans(np.zeros_like(lengths), lengths)
    positions = np.arange(lengths.max())
    inputs = {
        _TOKENS: (rows.chunks[tokens], rows.spans[tokens], Field(INTS, fields[tokens].pad)),
        _LABELS: (rows.chunks[labels], rows.spans[labels], Field(INTS, LABEL_PAD)),
        _POSITIONS: (Chunk(INTS, positions), from_start, Field(INTS)),
    }
    if not shares_rows:
        inputs[_MASK] = Chunk(INTS, np.ones_like(positions)), from_start, Field(INTS)
    others = [name for name in fields if name not in (tokens, _LABELS, _POSITIONS, _MASK)]
    chunks = {name: chunk for name, (chunk, _, _) in inputs.items()} | {name: rows.chunks[name] for name in others}
    spans = {name: own for name, (_, own, _) in inputs.items()}
    spans |= {name: rows.spans[name] for name in others if name in rows.spans}
    fields = {name: field for name, (_, _, field) in inputs.items()} | {name: fields[name] for name in others}

    has_one_shape = bool(plan.pack_to) and plan.drop_last and not options.flatten
    options = replace(options, pad=None, fills_batches=has_one_shape)
    padded = pad_batches(replace(rows, chunks=chunks, spans=spans), sizes, fields, _TOKENS, plan, options)
    padded.columns[_LABELS].pads_first_item = True
    if shares_rows:  # A batch has at most a bound for each document, one for each row's padding, and one at its end.
        _add_document_bounds(padded, largest_batch + plan.planned_batch_size + 1 if has_one_shape else None)
    return padded


def _check_columns(rows: Rows, fields: Mapping[str, Field], tokens: str | None) -> None:
    if tokens is None or tokens not in fields or not _holds_ids(fields[tokens]):
        raise UsageError(f"Collate(causal=True) needs lists of ids in {_TOKENS!r}; the batch has {listing(fields, 40)}")
    if _LABELS in fields:
        if not _holds_ids(fields[_LABELS]):
            held = fields[_LABELS].type.describe()
            raise UsageError(f"Collate(causal=True) takes {_LABELS!r} for the tokens to predict, but it holds {held}")
        lengths, label_lengths = rows.spans[tokens].lengths, rows.spans[_LABELS].lengths
        if (differing := np.flatnonzero(lengths != label_lengths)).size:
            row = differing[0]
            raise UsageError(
                f"example {rows.origins.ids[row]} has {lengths[row]} items in {tokens!r} and {label_lengths[row]} in "
                f"{_LABELS!r}, but a causal model needs a label for each token, and {LABEL_PAD} for those to ignore"
            )
    for name in _LOSS_MASKS:
        if name in fields and _LABELS not in fields:
            raise UsageError(
                f"the batch has {name!r} but no {_LABELS!r}, so the model would learn the prompts too. "
                f"Make {_LABELS!r} from it, with {LABEL_PAD} where it is 0, or leave it out of columns"
            )
    if _MASK in fields and not rows.column(_MASK).values.all():
        raise UsageError(
            f"{_MASK!r} has zeros, so the examples were padded when they were tokenized, and the model would learn "
            "to predict that padding: tokenize them without padding"
        )


def _holds_ids(field: Field) -> bool:
    return field.type.is_list and field.type.item in ("int", "none") and not field.type.width


def _add_document_bounds(padded: PaddedBatches, fixed_count: int | None) -> None:
    """Add where the documents of each batch begin, with its rows laid end to end. A row's padding counts as one.

    With `fixed_count`, every batch has that many bounds, and the last one is repeated to make up the number.
    """
    tokens, metadata = padded.columns[_TOKENS], padded.metadata
    assert metadata.packed_cells is not None
    heights, widths = tokens.shapes.T
    batches = np.arange(len(heights))

    # A key has the batch in its high bits and the cell in its low ones, so one sort orders the bounds of all batches.
    starts = (batches << 32).repeat(padded.sizes) + metadata.packed_cells
    row_starts = (batches[:, None] << 32) + np.minimum(np.arange(heights.max() + 1), heights[:, None]) * widths[:, None]
    keys = np.unique(np.concatenate([starts, starts + metadata.lengths[_TOKENS], row_starts.ravel()]))
    bounds = (keys & (2**32 - 1)).astype(np.int32)
    firsts = keys.searchsorted(batches << 32)
    counts = np.diff(firsts, append=len(keys))
    lengths = np.diff(bounds, append=0).clip(min=0)  # A batch's last bound begins no document, and gets 0.
    numbers = (np.arange(len(keys)) - firsts.repeat(counts)).astype(np.int32)
    longest = np.maximum.reduceat(lengths, firsts)
    if fixed_count is not None:
        bounds = bounds[firsts[:, None] + np.minimum(np.arange(fixed_count), counts[:, None] - 1)].ravel()
        counts, longest = np.full_like(counts, fixed_count), widths

    cu_seq_lens = PaddedColumn(bounds, _INT32, bounds_of(counts), counts[:, None])
    seq_idx = PaddedColumn(numbers.repeat(lengths), _INT32, tokens.bounds, tokens.shapes)
    padded.columns |= {"seq_idx": seq_idx, "cu_seq_lens_q": cu_seq_lens, "cu_seq_lens_k": cu_seq_lens}
    padded.arguments = {
        "max_length_q": longest.tolist(),
        "max_length_k": longest.tolist(),
        "use_cache": [False] * len(batches),
    }

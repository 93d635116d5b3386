"""Checks data against a token budget or packed rows before any batch is made, and says what truncation would lose."""

import warnings

import numpy as np

from shardio.errors import InputError, ShardWarning, UsageError, listing
from shardio.format.schema import INTS, LABEL_PAD
from shardio.kernels import ranges
from shardio.plan.options import PlanOptions
from shardio.read.columns import ColumnSet
from shardio.read.probing import probe_blocks
from shardio.read.store import Store
from shardio.read.subset import OpenSubset


def check_budget(columns: ColumnSet, options: PlanOptions) -> None:
    """Refuse data that cannot be cut into batches by this token budget, or packed into these rows."""
    source, name = columns.source, columns.length_column
    option, size = ("pack_to", options.pack_to) if options.pack_to else ("max_tokens", options.max_tokens)
    if name is None:
        raise UsageError(f"{option} needs a list column, and {source.label} has none")
    if not options.longest_allowed:
        raise UsageError(f"no width of pad_to={options.pad_to} fits in max_tokens={options.max_tokens}")
    if source.leaves_examples_out:
        raise UsageError(
            f"batches under {option} are planned once, so a mixture with a set number of examples would give the "
            "same ones in every epoch and never the rest: leave out examples, and stop after a number of steps"
        )
    if options.pack_to:
        _check_packing(columns)
    if options.overlong != "error":
        return
    for name in columns.length_columns:
        overlong = source.find_overlong(name, options.longest_allowed)
        if overlong.examples:
            padding = "" if options.pad_to is None else f" with pad_to={options.pad_to}"
            lossless = "split" if options.pack_to else "alone"
            raise InputError(
                f"{source.label}: {overlong.examples:,} example(s) do not fit in {option}={size}{padding}; the longest "
                f"has {overlong.longest} tokens in {name!r}. Raise {option}, or choose overlong='truncate' or "
                f"overlong={lossless!r}"
            )


def warn_of_truncation(columns: ColumnSet, limit: int) -> None:
    """Say how many tokens are dropped if examples are cut to this length, and how many examples lose all labels."""
    source, losses = columns.source, []
    for name in columns.length_columns:
        overlong = source.find_overlong(name, limit)
        if overlong.examples:
            tokens = sum(member.histogram(name).tokens for member in source.used_members)
            losses.append(
                f"{overlong.excess:,} of the {tokens:,} tokens in {name!r} ({100 * overlong.excess / tokens:.3g}%), "
                f"from {overlong.examples:,} example(s)"
            )
    if not losses:
        return
    message = f"{source.label}: overlong='truncate' cuts examples to {limit:,} tokens and drops {', and '.join(losses)}"
    for name in columns.fields:
        if name in columns.aligned_fields and (count := _describe_unlabelled(columns, name, limit)):
            message += f". It leaves {count} example(s) with no label in {name!r}"
    advice = "Under pack_to, overlong='split' keeps every token, and under max_tokens, overlong='alone' does"
    warnings.warn(f"{message}. {advice}", ShardWarning, stacklevel=3)


def warn_of_split_prompts(columns: ColumnSet, size: int) -> None:
    """Warn if examples would be split before their first label, as a chat is whose prompt fills a row."""
    if "labels" in columns.fields and (count := _describe_unlabelled(columns, "labels", size)):
        warnings.warn(
            f"{columns.source.label}: overlong='split' cuts {count} example(s) before their first "
            "label, so their answers are learnt without their prompts, and a batch with no label has a loss of NaN. "
            f"Raise pack_to, or leave them out with select(path, ShardReader(path).lengths <= {size})",
            ShardWarning,
            stacklevel=3,
        )


def warn_of_unbounded_columns(columns: ColumnSet, options: PlanOptions) -> None:
    """Warn of columns of tokens that are longer than those which `max_tokens` counts, such as a translation's."""
    found = {}  # For each such column, this describes one example.
    for name, field in columns.fields.items():
        if field.type == INTS and name not in columns.aligned_fields:
            for store in columns.source.used_stores:
                if example := _find_longer(store, name, columns, options):
                    found[name] = example
                    break
    if unbounded := list(found):
        is_cut = "" if options.truncate_at is None else " and is not truncated"
        warnings.warn(
            f"max_tokens={options.max_tokens} counts only {listing(columns.length_columns)}, but some examples are "
            f"longer in {listing(unbounded)}, so their batches can be far over the budget. {found[unbounded[0]]}. "
            f"Such a column does not follow the tokens{is_cut}: "
            f"give length_column={[*columns.length_columns, *unbounded]}",
            ShardWarning,
            stacklevel=3,
        )


def _check_packing(columns: ColumnSet) -> None:
    if len(columns.length_columns) > 1:
        raise UsageError("all columns of a packed row have one layout, so pack_to takes only one length_column")
    if columns.length_column not in columns.fields:
        raise UsageError(f"pack_to packs by the lengths of {columns.length_column!r}, which columns leaves out")
    if "attention_mask" in columns.fields:
        raise UsageError(
            "packed, the stored attention_mask would let the examples of a row attend to each other: leave it out "
            "of columns, and use Collate(causal=True) for a decoder, or else batch.attention_bias(causal=False)"
        )


def _describe_unlabelled(columns: ColumnSet, name: str, limit: int) -> str:
    """Say how many examples have a field's labels only beyond the limit, as in "about 1,200". With none, return ""."""
    field = columns.fields[name]
    if field.type != INTS or not field.holds_labels:
        return ""
    counts = [_count_unlabelled(member, name, limit) for member in columns.source.used_members]
    total = sum(count for count, _ in counts)
    about = "" if all(is_exact for _, is_exact in counts) else "about "
    return f"{about}{total:,}" if total else ""


def _count_unlabelled(member: OpenSubset, name: str, limit: int) -> tuple[int, bool]:
    """Return how many examples have labels only beyond the limit, and whether that is exact or an estimate."""
    store = member.store
    if name not in store.columns or store.columns[name].type != INTS:  # Such labels are on every token.
        return 0, True
    if store.histogram(name).longest <= limit:
        return 0, True
    overlong_seen = unlabelled = 0
    for block in probe_blocks(np.flatnonzero(member.sizes()))[:, None]:
        rows = member.rows(block)
        lengths = store.joined_pages(block, [name])[name]
        rows = rows[lengths[rows] > limit]
        if rows.size:
            chunk = store.column(block, name, lengths)
            labels_before = np.append(0, np.cumsum(chunk.values != LABEL_PAD))
            starts = chunk.starts()[rows]
            first, kept, last = (labels_before[at] for at in (starts, starts + limit, starts + lengths[rows]))
            overlong_seen += len(rows)
            unlabelled += int(((first == kept) & (kept < last)).sum())
    histogram = member.histogram(name)
    overlong = int(histogram.counts[histogram.lengths > limit].sum())
    return round(unlabelled * overlong / max(overlong_seen, 1)), overlong_seen == overlong


def _find_longer(store: Store, name: str, columns: ColumnSet, options: PlanOptions) -> str:
    """If a column of tokens is longer somewhere than was planned, describe an example in which its length differs."""
    column = store.columns.get(name)
    if column is None or not column.type.is_list:
        return ""
    has_one_length = np.count_nonzero(store.histogram(name).lengths) <= 1
    if has_one_length and not (column.type.is_text or columns.fields[name].holds_labels):
        return ""  # Numbers that are equally many in every example are features, and not tokens.
    blocks = probe_blocks(np.arange(len(store.table.examples)))
    pages = store.joined_pages(blocks, [name, *columns.length_columns])
    lengths, planned = pages[name], np.maximum.reduce([pages[counted] for counted in columns.length_columns])
    if not (lengths > planned.clip(0, options.truncate_at)).any():
        return ""
    row = int(np.argmax((lengths != planned) & (lengths > 0)))
    position = ranges(store.table.starts[blocks], store.table.examples[blocks])[row]
    return f"Example {position} of {store.folder.label} has {lengths[row]} items in {name!r} for {planned[row]} tokens"

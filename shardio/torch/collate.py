"""Collate: examples in, a padded Batch out."""

import pickle
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from shardio.errors import ShardWarning, UsageError, listing
from shardio.format.chunk import Array
from shardio.format.schema import JSON, pick_length_column
from shardio.format.vocab import Vocab
from shardio.plan.options import check_pad_to, widen
from shardio.plan.window import longest_first
from shardio.read.ids import check_vocabs
from shardio.read.padding import Field, Rows, pad
from shardio.torch.batch import FILLER, IDS, Batch, Form
from shardio.torch.example import Example, Schema
from shardio.torch.gather import gather
from shardio.torch.group import Group


class Collate:
    """Pads examples on the right, and keeps their order unless `sort` puts the longest first.

    `pad` replaces the columns' own pad values: one for all, or a dict by column. `pad_to` rounds widths up to a
    multiple, or to the next of a list of widths. `vocab` gives ids to columns of plain strings.
    """

    def __init__(
        self,
        *,
        batch_first: bool = True,
        pad: float | Mapping[str, float] | None = None,
        sort: bool = False,
        pad_to: int | Iterable[int] | None = None,
        vocab: Mapping[str, Vocab] | None = None,
    ) -> None:
        if pad is not None and not all(
            isinstance(v, Real) for v in (pad.values() if isinstance(pad, Mapping) else [pad])
        ):
            raise UsageError(f"pad must be a number, or a dict of numbers by column, not {pad!r}")
        self.batch_first = bool(batch_first)
        self.pad = pad
        self.sort = sort
        self.pad_to = check_pad_to(pad_to)
        self.vocab = check_vocabs(vocab)

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        return self.group_examples(examples)[0]

    def group_examples(self, examples: Sequence[Mapping[str, Any]]) -> Group:
        rows, schema = gather(examples, self.vocab)
        if schema.batch_size not in (None, len(examples)):
            warnings.warn(
                f"the dataset was made for batch_size={schema.batch_size}, but Collate got {len(examples)} examples, "
                "which spoils the buckets and len(): give the DataLoader the same batch_size",
                ShardWarning,
                stacklevel=3,
            )
        if get_worker_info():
            _require_picklable(rows)
        return self.group_rows(rows, np.array([len(examples)]), schema)

    def group_rows(self, rows: Rows, sizes: Array, schema: Schema) -> Group:
        """Pad rows in batches of these sizes."""
        main = schema.main if schema.main in rows.spans else pick_length_column(rows.spans)
        if main is not None:
            if self.sort:
                rows = rows.select(longest_first(rows.spans[main].lengths, sizes))
            if schema.max_tokens or isinstance(self.pad_to, tuple):
                self._check_widths(rows, rows.spans[main].lengths, sizes, schema)
        columns = pad(rows, sizes, self._with_pads(schema.fields), main, self.pad_to, self.batch_first)

        facts = np.empty((2 + len(rows.spans), len(rows.rows)), np.int64)
        facts[IDS], facts[FILLER] = -1 if rows.ids is None else rows.ids, rows.filler
        length_rows = dict(zip(rows.spans, range(2, len(facts)), strict=True))
        for name, row in length_rows.items():
            facts[row] = rows.spans[name].lengths
        form = Form(length_rows, main, self.batch_first, self.pad_to, rows.ids is not None, schema.masks_fillers)
        return Group(columns, facts, sizes, form)

    def _with_pads(self, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        if self.pad is None:
            return fields
        pads = self.pad if isinstance(self.pad, Mapping) else dict.fromkeys(fields, self.pad)
        if unknown := [name for name in pads if name not in fields]:
            raise UsageError(f"pad names {listing(unknown)}, but the batch's columns are {listing(fields, 40)}")
        for name, value in pads.items():
            if fields[name].type.is_list and fields[name].type.item == "int" and not float(value).is_integer():
                raise UsageError(f"column {name!r} holds ints and cannot be padded with {value}")
        return {name: field._replace(pad=pads.get(name, field.pad)) for name, field in fields.items()}

    def _check_widths(self, rows: Rows, lengths: Array, sizes: Array, schema: Schema) -> None:
        starts = sizes.cumsum() - sizes
        longest = np.maximum.reduceat(lengths, starts)
        alone = (sizes == 1) & schema.sends_alone
        if isinstance(self.pad_to, tuple) and ((longest > self.pad_to[-1]) & ~alone).any():
            raise UsageError(f"an example has {longest.max()} tokens, but the widest of pad_to is {self.pad_to[-1]}")
        cells = sizes * widen(longest, self.pad_to)
        if schema.max_tokens and (over := np.flatnonzero((cells > schema.max_tokens) & ~alone)).size:
            first = over[0]
            which = "" if rows.ids is None else f" (the one with example {rows.ids[starts[first]]})"
            raise UsageError(
                f"a batch{which} takes {cells[first]} tokens with its padding, over max_tokens={schema.max_tokens}. "
                "Batches are planned from the stored lengths, so a transform must not make examples longer"
            )


def _require_picklable(rows: Rows) -> None:
    """A worker pickles later, in a thread whose errors are only printed, and the batch would be lost."""
    for name, chunk in rows.chunks.items():
        if chunk.type == JSON:
            try:
                pickle.dumps(chunk.values)
            except Exception as error:
                raise UsageError(f"field {name!r} cannot be sent from a worker process: {error}") from error


def _default_collate(examples: Sequence[Example], *, collate_fn_map: object = None) -> Batch:
    return _DEFAULT(examples)


_DEFAULT = Collate()
default_collate_fn_map[Example] = _default_collate

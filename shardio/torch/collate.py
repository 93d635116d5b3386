"""Collate: examples in, a padded Batch out."""

import pickle
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from shardio.errors import ShardWarning, UsageError, listing
from shardio.format.chunk import Array, Chunk
from shardio.format.schema import INTS, JSON, pick_length_column
from shardio.format.vocab import Vocab
from shardio.plan.options import check_pad_to, widen
from shardio.plan.window import longest_first
from shardio.read.ids import check_vocabs
from shardio.read.padding import Field, pack_many, pad_many, pad_one
from shardio.read.rows import Origins, Rows
from shardio.torch.batch import Batch, Form, stack_facts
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
        self._checked: object = None

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        chunks, fields, ids, filler, sources, schema = gather(examples, self.vocab)
        size = len(examples)
        if schema.batch_size not in (None, size):
            warnings.warn(
                f"the dataset was made for batch_size={schema.batch_size}, but Collate got {size} examples, "
                "which spoils the buckets and len(): give the DataLoader the same batch_size",
                ShardWarning,
                stacklevel=2,
            )
        if get_worker_info():
            _require_picklable(chunks)
        if schema.packing:
            origins = Origins(np.array(ids), np.broadcast_to(sources, size), np.zeros(size, int))
            rows = Rows.of(chunks, np.arange(size), origins, bool(filler))
            return next(iter(self._group(rows, np.array([size]), replace(schema, fields=fields))))
        lengths = {name: chunk.lengths for name, chunk in chunks.items() if chunk.lengths is not None}
        form = self._form(fields, lengths, schema, has_ids=ids is not None)
        facts = stack_facts(size, ids or -1, filler, sources, lengths.values())
        longest = {name: max(values.tolist()) for name, values in lengths.items()}
        if form.main is not None:
            self._check_widths(lengths[form.main], [size], ids, schema)
            if self.sort:
                order = longest_first(lengths[form.main], np.array([size]))
                chunks, facts = {name: chunk.take(order) for name, chunk in chunks.items()}, facts.take(order, axis=1)
        values = []
        for name, field in self._with_pads(fields).items():
            width = longest.get(name, 0)
            if form.main is not None and field.follows_tokens(name):
                width = max(width, longest[form.main])
            if self.pad_to is not None:
                width = int(widen(np.array(width), self.pad_to))
            value = pad_one(chunks[name], field, width, self.batch_first)
            values.append(value if isinstance(value, list) else torch.from_numpy(value))
        return Batch(tuple(values), form, facts, slice(0, size))

    def _group(self, rows: Rows, sizes: Array, schema: Schema) -> Group:
        """The batches that calling would give for these rows, made together and without making examples."""
        form = self._form(schema.fields, rows.spans, schema, has_ids=True)
        fields, cells = self._with_pads(schema.fields), []
        if schema.packing:
            if self.sort or self.pad_to is not None:
                raise UsageError("packed rows have one length and a planned order: leave out Collate's sort and pad_to")
            if form.main is None or not fields[form.main].is_tensor:
                raise UsageError(f"pack_to needs the tokens as ids or numbers, and the batch has {listing(fields, 40)}")
            columns, placed = pack_many(rows, sizes, fields, form.main, schema.packing, self.batch_first)
            cells.append(placed)
        else:
            if form.main is not None:
                self._check_widths(rows.spans[form.main].lengths, sizes, rows.origins.ids, schema)
                if self.sort:
                    rows = rows.select(longest_first(rows.spans[form.main].lengths, sizes))
            columns = pad_many(rows, sizes, fields, form.main, self.pad_to, self.batch_first)
        (ids, sources, _), lengths = rows.origins, [spans.lengths for spans in rows.spans.values()]
        facts = stack_facts(len(ids), ids, rows.filler, sources, lengths + cells)
        return Group(list(columns.values()), facts, sizes, form)

    def _form(self, names: Iterable[str], lists: Collection[str], schema: Schema, has_ids: bool) -> Form:
        self._check_ids(schema)
        main = schema.main if schema.main in lists else pick_length_column(lists)
        pack_to = schema.packing and schema.packing[1]
        return Form(
            tuple(names), tuple(lists), main, self.batch_first, self.pad_to, has_ids, schema.masks_fillers, pack_to
        )

    def _with_pads(self, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        if self.pad is None:
            return fields
        numbers = (name for name, field in fields.items() if field.type.item != "bool")  # to a bool, -100 is True
        pads = self.pad if isinstance(self.pad, Mapping) else dict.fromkeys(numbers, self.pad)
        if unknown := [name for name in pads if name not in fields]:
            raise UsageError(f"pad names {listing(unknown)}, but the batch's columns are {listing(fields, 40)}")
        for name, value in pads.items():
            if fields[name].type.is_list and fields[name].type.item == "int" and not float(value).is_integer():
                raise UsageError(f"column {name!r} holds ints and cannot be padded with {value}")
        return {name: field._replace(pad=pads.get(name, field.pad)) for name, field in fields.items()}

    def _check_widths(self, lengths: Array, sizes: Array | list[int], ids: Any, schema: Schema) -> None:
        if not schema.max_tokens and not isinstance(self.pad_to, tuple):
            return
        sizes = np.asarray(sizes)
        starts = sizes.cumsum() - sizes
        longest = np.maximum.reduceat(lengths, starts)
        alone = (sizes == 1) & schema.sends_alone
        if isinstance(self.pad_to, tuple) and ((longest > self.pad_to[-1]) & ~alone).any():
            raise UsageError(f"an example has {longest.max()} tokens, but the widest of pad_to is {self.pad_to[-1]}")
        if schema.max_tokens:
            widths = widen(longest, self.pad_to)
            worst = int(np.argmax(sizes * widths * ~alone))
            schema.check_budget(int(sizes[worst]), int(widths[worst]), int(ids[starts[worst]]))

    def _check_ids(self, schema: Schema) -> None:
        """Ids that a dataset has given cannot be given again, so they must be those of `vocab`."""
        if self.vocab and schema.vocabs is not self._checked:
            coded = (name for name, field in schema.fields.items() if field.type == INTS and name in schema.vocabs)
            if other := [name for name in coded if name in self.vocab and self.vocab[name] != schema.vocabs[name]]:
                raise UsageError(
                    f"{listing(other)} came from the dataset as ids of another vocabulary than Collate's: "
                    "give vocab= to the ShardDataset"
                )
            self._checked = schema.vocabs


def _require_picklable(chunks: Mapping[str, Chunk]) -> None:
    """A worker pickles later, in a thread whose errors are only printed, and the batch would be lost."""
    for name, chunk in chunks.items():
        if chunk.type == JSON:
            try:
                pickle.dumps(chunk.values)
            except Exception as error:
                raise UsageError(f"field {name!r} cannot be sent from a worker process: {error}") from error


def _default_collate(examples: Sequence[Any], *, collate_fn_map: object = None) -> Batch:
    return _DEFAULT(examples)


_DEFAULT = Collate()
default_collate_fn_map[Example] = _default_collate
default_collate_fn_map[Batch] = _default_collate  # which refuses them, and says what was meant

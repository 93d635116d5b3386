"""Collate: turns a list of examples back into columns, and pads them into a Batch."""

import pickle
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from shardio import kernels
from shardio.errors import ShardWarning, UsageError, listing
from shardio.format.chunk import Array, Chunk, marks_ignored_items, objects
from shardio.format.infer import infer
from shardio.format.schema import EMPTY, INTS, JSON, LABEL_PAD, STRINGS, ColumnType, is_label_name, pick_length_column
from shardio.format.vocab import Vocab
from shardio.plan.options import parse_pad_to
from shardio.read.causal import pad_causal_batches
from shardio.read.columns import Field
from shardio.read.ids import check_vocabs
from shardio.read.pad import PaddedBatches, PadOptions, RowMetadata, pad_batches
from shardio.read.window import Origins, Rows, Spans
from shardio.torch.batch import Batch, BatchSpec, only_batch
from shardio.torch.example import Example, ExampleSchema

_PLAIN_DICTS = ExampleSchema()
_ITEM_TYPES = {"i": "int", "u": "int", "f": "float", "b": "bool"}  # The keys are numpy's kinds.


class Collate:
    """A function that pads a list of examples on the right and returns a `Batch`.

    It also takes plain dicts. Their label columns are known by name, and their batches have no `ids`.

    Args:
        batch_first: False gives [time, batch] in place of [batch, time].
        pad: The pad value for all columns, or a dict of them by column. By default each column has its own.
        sort: Whether to put the longest row first. Otherwise the examples keep their order.
        pad_to: Round each width up to a multiple of this number, or to the next of a list of widths.
        vocab: Vocabularies by column, for examples that hold strings. To change a dataset's ids, give the dataset its
            own `vocab` instead.
        causal: True makes batches for which `model(**batch).loss` of a transformers decoder is right, padded or packed.
            They have `input_ids`, `labels`, `position_ids` and whatever keeps the examples of a row apart. False says
            that the model is not causal, which ends the warning about packed `input_ids` and `labels`.
        flatten: With `causal`, lay all the examples of a batch in one row, with no padding.

    Example:
        >>> from shardio import Collate
        >>> batch = Collate()([{"token": [5, 6], "tag": [1, 0]}, {"token": [7], "tag": [1]}])
        >>> batch["token"].tolist(), batch["tag"].tolist()
        ([[5, 6], [7, 0]], [[1, 0], [1, -100]])
    """

    _checked_vocabs: object = None  # These are the dataset's vocabularies that were last compared with `vocab`.
    # A Collate that shardio 0.1.0 pickled has neither of these.
    causal: bool | None = None
    flatten = False

    def __init__(
        self,
        *,
        batch_first: bool = True,
        pad: float | Mapping[str, float] | None = None,
        sort: bool = False,
        pad_to: int | Iterable[int] | None = None,
        vocab: Mapping[str, Vocab] | None = None,
        causal: bool | None = None,
        flatten: bool = False,
    ) -> None:
        if flatten and not causal:
            raise UsageError("flatten=True is a layout for causal models, so it needs causal=True")
        if flatten and (sort or pad_to is not None):
            raise UsageError("a flattened batch is one row with no padding: leave out sort and pad_to")
        if causal and not batch_first:
            raise UsageError("a causal model takes [batch, time], so causal=True cannot go with batch_first=False")
        pad_values = pad.values() if isinstance(pad, Mapping) else [pad]
        if pad is not None and not all(isinstance(value, Real) for value in pad_values):
            raise UsageError(f"pad must be a number, or a dict of numbers by column, not {pad!r}")
        self.batch_first = bool(batch_first)
        self.pad = pad
        self.sort = sort
        self.pad_to = parse_pad_to(pad_to)
        self.vocab = check_vocabs(vocab)
        self.causal = None if causal is None else bool(causal)
        self.flatten = bool(flatten)

    def __repr__(self) -> str:
        defaults = vars(_DEFAULT_COLLATE)
        changed = (name for name in defaults if getattr(self, name) != defaults[name])
        return f"Collate({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        """Return the padded batch of these `examples`."""
        examples, origins, schema = _read_origins(examples)
        size = len(examples)
        if schema.batch_size not in (None, size):
            warnings.warn(
                f"the dataset was made for batch_size={schema.batch_size}, but Collate got {size} examples, "
                "which spoils the buckets and len(): give the DataLoader the same batch_size",
                ShardWarning,
                stacklevel=2,
            )
        values_by_name = _values_by_name(examples, schema)
        if schema.pads_need_no_choices and self._has_default_options():
            batch = _pad_directly(values_by_name, origins, schema)
            if batch is not None:
                return batch

        chunks, fields, spans = {}, {}, {}
        spans_by_lengths: dict[bytes, Spans] = {}
        for name, values in values_by_name.items():
            chunk, fields[name] = _make_column(name, values, schema, self.vocab)
            chunks[name] = chunk
            if name not in schema.fields and fields[name] == Field(INTS):
                self._warn_of_ignored_items(name, chunk)
            if chunk.lengths is not None:
                spans[name] = spans_by_lengths.setdefault(chunk.lengths.tobytes(), Spans(None, chunk.lengths))
        rows = Rows(chunks, np.arange(size), spans, origins)
        return only_batch(*pad_with_options(self, rows, np.array([size]), fields, schema))

    def _warn_of_ignored_items(self, name: str, chunk: Chunk) -> None:
        """Warn of ints that no dataset describes, and that look like labels. One batch cannot decide for the others."""
        has_pad = name in self.pad if isinstance(self.pad, Mapping) else self.pad is not None
        if not has_pad and marks_ignored_items(chunk.values):
            warnings.warn(
                f"{name!r} holds {LABEL_PAD} as labels do, but is padded with 0, which a loss counts as a class: "
                f"give Collate(pad={{{name!r}: {LABEL_PAD}}}), or end its name in '_labels'",
                ShardWarning,
                stacklevel=3,
            )

    def _has_default_options(self) -> bool:
        pads_plainly = self.batch_first and self.pad is None and self.pad_to is None
        return pads_plainly and not (self.sort or self.vocab or self.causal)


def _pad_directly(values_by_name: dict[str, list[Any]], origins: Origins, schema: ExampleSchema) -> Batch | None:
    """Pad each list column to its longest row with one call to the kernel, as `pad_batches` would in twice the time.

    This is what a bare DataLoader runs. It returns None if the examples are no longer as their schema says.
    """
    if values_by_name.keys() != schema.fields.keys():
        return None
    columns: list[Any] = []
    lengths = {}
    for name, field in schema.fields.items():
        if field.type.is_list:
            padded = kernels.pad_ints(values_by_name[name], int(field.pad))
            if padded is None:
                return None
            columns.append(torch.from_numpy(padded[0]))
            lengths[name] = padded[1]
        else:
            chunk, found = _make_column(name, values_by_name[name], schema, {})
            if chunk.lengths is not None:
                return None
            if found.is_tensor:
                columns.append(torch.from_numpy(chunk.values.astype(found.dtype)))
            else:
                columns.append(chunk.to_python(absent=None))
    length_column = schema.length_column if schema.length_column in lengths else pick_length_column(lengths)
    spec = BatchSpec(  # Keywords would make this slower.
        tuple(schema.fields),
        length_column,
        True,  # batch_first
        None,  # pad_to
        None,  # pack_to
        True,  # has_ids
        not schema.plan.shuffle,  # masks_fillers
        len(schema.length_columns) > 1,  # has_several_lengths
    )
    return Batch(tuple(columns), spec, RowMetadata((0, len(origins.ids)), origins, lengths, None), 0)


def pad_with_options(
    collate: Collate, rows: Rows, sizes: Array, fields: Mapping[str, Field], schema: ExampleSchema
) -> tuple[PaddedBatches, BatchSpec]:
    """Pad rows into batches of these sizes with the options of a `Collate`."""
    if collate.vocab and schema.vocabs is not collate._checked_vocabs:
        _require_same_ids(collate.vocab, schema)
        collate._checked_vocabs = schema.vocabs  # Comparing large vocabularies is too slow to do for each batch.
    plan = schema.plan
    options = PadOptions(collate.batch_first, collate.pad, collate.sort, collate.pad_to, collate.flatten)
    if collate.causal:
        padded = pad_causal_batches(rows, sizes, fields, schema.length_column, plan, options, schema.largest_batch)
    else:
        padded = pad_batches(rows, sizes, fields, schema.length_column, plan, options)
    spec = BatchSpec(
        names=(*padded.columns, *padded.arguments),
        length_column=padded.length_column,
        batch_first=options.batch_first,
        pad_to=options.pad_to,
        pack_to=None if options.flatten else plan.pack_to,
        has_ids=schema is not _PLAIN_DICTS,
        masks_fillers=not plan.shuffle,
        has_several_lengths=len(schema.length_columns) > 1,
    )
    return padded, spec


def _require_same_ids(vocab: Mapping[str, Vocab], schema: ExampleSchema) -> None:
    """Refuse ids that the dataset took from another vocabulary than Collate's, since they cannot be given again."""
    coded = (name for name, field in schema.fields.items() if field.type.item == "int" and name in schema.vocabs)
    if differing := [name for name in coded if name in vocab and vocab[name] != schema.vocabs[name]]:
        raise UsageError(
            f"{listing(differing)} came from the dataset as ids of another vocabulary than Collate's: "
            "give vocab= to the ShardDataset"
        )


def _read_origins(examples: Sequence[Any]) -> tuple[Sequence[Any], Origins, ExampleSchema]:
    """Return the examples as dicts, where they come from, and their schema."""
    if not isinstance(examples, list | tuple) or not examples:
        raise UsageError("Collate takes a list of examples; with ds.batches(), give the DataLoader batch_size=None")
    zeros = np.zeros(len(examples), np.uint8)
    try:
        numbers = kernels.read_origins(examples)
    except AttributeError:
        if other_types := {type(example).__name__ for example in examples if not isinstance(example, Mapping)}:
            hint = "; with ds.batches(), give the DataLoader batch_size=None" if "Batch" in other_types else ""
            raise UsageError(f"Collate takes examples that are dicts, not {other_types.pop()}{hint}") from None
        return [dict(example) for example in examples], Origins(zeros, zeros, zeros, zeros), _PLAIN_DICTS
    return examples, Origins(numbers[0], numbers[2], zeros, numbers[1]), examples[-1].origin[3]


def _values_by_name(examples: Sequence[Any], schema: ExampleSchema) -> dict[str, list[Any]]:
    """Return each field's values, with None where an example lacks the field."""
    if sum(map(len, examples)) == len(examples) * len(schema.fields):
        try:  # Usually all examples have just the dataset's fields.
            return {name: list(map(itemgetter(name), examples)) for name in schema.fields}
        except KeyError:
            pass
    present = set[str]().union(*examples)
    names = [name for name, field in schema.fields.items() if name in present or field.optional]
    if not present.issubset(names):
        names = list(dict.fromkeys(chain(names, *examples)))
    return {name: list(map(dict.get, examples, repeat(name))) for name in names}


def _make_column(
    name: str, values: list[Any], schema: ExampleSchema, vocab: Mapping[str, Vocab]
) -> tuple[Chunk, Field]:
    """Turn one field's values into a column.

    A transform may have changed them, so the values decide the type. The schema settles only what they leave open.
    """
    if name in vocab and (classes := _class_column(values, vocab[name])):
        return classes
    if name in schema.list_only:
        _require_picklable(name, values)
        return Chunk(JSON, objects(values)), Field(JSON)
    known = schema.fields.get(name)
    if known and known.type == INTS and name not in vocab and (flat := kernels.flatten_ints(values)):
        return Chunk(INTS, *flat), known
    chunk = infer(values)
    if chunk.type == JSON:
        chunk = _from_arrays(values) or chunk
    if chunk.type == JSON:
        _require_picklable(name, values)
    if known and chunk.type == known.type and chunk.missing is None and name not in vocab:
        return chunk, known
    if chunk.type.item == "none" and known and known.type.is_list:
        chunk = chunk.cast(known.type)

    pad: float = 0
    if name in vocab and chunk.type in (STRINGS, EMPTY):
        chunk = replace(chunk, type=INTS, values=np.array(vocab[name].encode(chunk.values), np.int64))
        pad = vocab[name].pad
    elif known and known.is_tensor:
        pad = known.pad
    elif (
        chunk.type.item in ("int", "none")
        and not chunk.type.width
        and (is_label_name(name) or name.endswith("_labels"))
    ):
        pad = LABEL_PAD
    optional = chunk.missing is not None or bool(known and known.optional and chunk.type.is_list)
    return chunk, Field(chunk.type, pad, optional)


def _class_column(values: list[Any], vocab: Vocab) -> tuple[Chunk, Field] | None:
    """Give ids to a field that has one string or None for each example. Return None for any other field."""
    strings = [value for value in values if value is not None]
    if not strings or not all(isinstance(value, str) for value in strings):
        return None
    class_ids = np.full(len(values), vocab.pad)
    class_ids[[value is not None for value in values]] = vocab.encode(strings)
    return Chunk(ColumnType("int"), class_ids), Field(ColumnType("int"), vocab.pad)


def _from_arrays(values: list[Any]) -> Chunk | None:
    """Make a column from numpy arrays, tensors or lists of numpy numbers. Return None if they make no tensor."""
    if not any(map(_holds_arrays, values)):
        return None
    try:
        arrays = [value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value) for value in values]
        if arrays[0].ndim == 0:
            flat, lengths = np.stack(arrays), None
        else:
            flat = np.concatenate([array for array in arrays if len(array)] or arrays)  # An empty row has no true type.
            lengths = np.array([len(array) for array in arrays])
    except (TypeError, ValueError):
        return None
    if flat.dtype.kind not in _ITEM_TYPES:
        return None
    width = int(np.prod(flat.shape[1:])) if flat.ndim > 1 else 0
    column_type = ColumnType(_ITEM_TYPES[flat.dtype.kind], lengths is not None, width)
    return Chunk(column_type, np.ascontiguousarray(flat, Field(column_type).dtype), lengths)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return isinstance(value, np.ndarray | np.generic | Tensor)


def _require_picklable(name: str, values: list[Any]) -> None:
    """Fail now if a batch cannot leave its worker. The DataLoader would only print the error, and lose the batch."""
    if get_worker_info():
        try:
            pickle.dumps(values)
        except Exception as error:
            raise UsageError(f"field {name!r} cannot be sent from a worker process: {error}") from error


def _default_collate(examples: Sequence[Any], *, collate_fn_map: object = None) -> Batch:
    return _DEFAULT_COLLATE(examples)


# This makes a bare DataLoader pad our examples. It also gets ready batches here, to refuse them with advice.
_DEFAULT_COLLATE = Collate()
default_collate_fn_map[Example] = _default_collate
default_collate_fn_map[Batch] = _default_collate

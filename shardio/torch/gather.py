"""From a list of examples, which a transform or the user may have changed, back to columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shardio.errors import UsageError
from shardio.format.chunk import Chunk, objects
from shardio.format.infer import infer
from shardio.format.schema import EMPTY, INTS, JSON, LABEL_PAD, STRINGS, ColumnType, is_label_name
from shardio.format.vocab import Vocab
from shardio.read.padding import Field
from shardio.torch.example import Schema

_PLAIN = Schema({})
_ITEMS = {"i": "int", "u": "int", "f": "float", "b": "bool"}


class Gathered(NamedTuple):
    chunks: dict[str, Chunk]
    fields: dict[str, Field]  # as the examples really have them, whatever the schema says
    ids: Sequence[int] | None
    filler: Sequence[bool] | bool
    sources: Sequence[int] | int
    schema: Schema


def gather(examples: Sequence[Mapping[str, Any]], vocab: Mapping[str, Vocab]) -> Gathered:
    if not isinstance(examples, list | tuple) or not examples:
        raise UsageError("Collate takes a list of examples; with ds.batches(), give the DataLoader batch_size=None")
    ids: Any
    filler: Any
    sources: Any
    try:
        ids, filler, sources, schemas = zip(*map(attrgetter("origin"), examples), strict=True)
        schema, filler, sources = schemas[-1], any(filler) and filler, sources if any(sources) else 0
    except AttributeError:
        if odd := {type(example).__name__ for example in examples if not isinstance(example, Mapping)}:
            hint = "; with ds.batches(), give the DataLoader batch_size=None" * ("Batch" in odd)
            raise UsageError(f"Collate takes examples that are dicts, not {odd.pop()}{hint}") from None
        examples, ids, filler, sources, schema = list(map(dict, examples)), None, False, 0, _PLAIN

    chunks, fields = {}, {}
    for name, values in _by_name(examples, schema).items():
        if name in schema.listed:
            chunks[name], fields[name] = Chunk(JSON, objects(values)), Field(JSON)
        else:
            chunks[name], fields[name] = _column(name, values, schema.fields.get(name), vocab)
    return Gathered(chunks, fields, ids, filler, sources, schema)


def _by_name(examples: Sequence[Any], schema: Schema) -> dict[str, list[Any]]:
    """Each field's values, with None where an example lacks it."""
    if sum(map(len, examples)) == len(examples) * len(schema.fields):
        try:  # the usual case: all have just the dataset's fields
            return {name: list(map(itemgetter(name), examples)) for name in schema.fields}
        except KeyError:
            pass
    present = set[str]().union(*examples)
    names = [name for name, field in schema.fields.items() if name in present or field.optional]
    if not present.issubset(names):
        names = list(dict.fromkeys(chain(names, *examples)))
    return {name: list(map(dict.get, examples, repeat(name))) for name in names}


def _column(name: str, values: list[Any], known: Field | None, vocab: Mapping[str, Vocab]) -> tuple[Chunk, Field]:
    """The values decide the type. What is known of the column settles what they leave open."""
    chunk = infer(values)
    if known and chunk.type == known.type and chunk.missing is None and name not in vocab:
        return chunk, known
    if chunk.type == JSON:
        chunk = _from_arrays(values) or chunk
    if chunk.type.item == "none" and known:
        chunk = chunk.cast(known.type) if known.type.is_list else chunk
    if name in vocab and chunk.type in (STRINGS, EMPTY):
        ids = np.array(vocab[name].encode(chunk.values), np.int64)
        chunk, pad = replace(chunk, type=INTS, values=ids), float(vocab[name].pad)
    elif known and known.is_tensor:
        pad = known.pad
    else:
        pad = LABEL_PAD if is_label_name(name) and chunk.type.item in ("int", "none") and not chunk.type.width else 0
    optional = chunk.missing is not None or bool(known and known.optional and chunk.type.is_list)
    return chunk, Field(chunk.type, pad, optional)


def _from_arrays(values: list[Any]) -> Chunk | None:
    """Numbers in numpy arrays or tensors, or in lists of numpy numbers. None if they make no tensor."""
    if not any(map(_holds_arrays, values)):
        return None
    try:
        arrays = [value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value) for value in values]
        if arrays[0].ndim == 0:
            flat, lengths = np.stack(arrays), None
        else:  # an empty row has no say in the type
            flat, lengths = np.concatenate([a for a in arrays if len(a)] or arrays), np.array(list(map(len, arrays)))
    except (TypeError, ValueError):
        return None
    if flat.dtype.kind not in _ITEMS:
        return None
    width = int(np.prod(flat.shape[1:])) if flat.ndim > 1 else 0
    return Chunk(ColumnType(_ITEMS[flat.dtype.kind], lengths is not None, width), flat, lengths)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return isinstance(value, np.ndarray | np.generic | Tensor)

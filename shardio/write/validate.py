"""Validation: the rules that make a record bad.

`find_fault` applies them to one record. `columns_are_valid` is a quick test of many records at once, which spares
good input that work.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from shardio.errors import InputError
from shardio.format.chunk import Chunk
from shardio.format.schema import JSON, is_aligned_name
from shardio.sources.parts import BadRecord, Place, Records
from shardio.sources.spans import find_span_field
from shardio.write.alignment import IsLabels, explain_unequal_lengths, lengths_agree, misaligned_tags

MAX_COLUMNS = 2_000

# The shapes that a token or tag field can have. It must have the same one in all records.
_STRINGS = "a list of strings"
_NUMBERS = "a list of numbers"
_OTHER_LIST = "a list of other values"
_NOT_A_LIST = "not a list"

_JSON_NAMES = {
    type(None): "null",
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class BadRecordError(InputError):
    """A fault that `skip_bad` would pass over."""


class KnownShape(NamedTuple):
    """The shape of a token or tag field, and the first record that had it."""

    shape: str
    place: Place


class ShapeClash(NamedTuple):
    """A field has this shape, and is known to have another."""

    name: str
    shape: str


Shapes = dict[str, KnownShape]
Fault = str | ShapeClash


def find_fault(record: Any, shapes: Shapes, is_labels: IsLabels) -> Fault | None:
    """Why a record is bad, or None if it is good."""
    if reason := _own_fault(record) or misaligned_tags(record, is_labels):
        return reason
    for name, value in record.items():
        if name in shapes and (shape := _shape(value)) and shape != shapes[name].shape:
            return ShapeClash(name, shape)
    return None


def explain(fault: Fault, shapes: Shapes) -> str:
    """A fault in words. A clash is put into words only now, since a worker does not know the true line numbers."""
    if isinstance(fault, str):
        return fault
    name, shape = fault
    return f"field {name!r} is {shape}, but {shapes[name].shape} at {shapes[name].place}"


def learn_shapes(run: Records, shapes: Shapes) -> None:
    """Add the shapes of new token and tag fields. The majority of the run decides, so that the odd record is blamed."""
    votes: dict[str, list[tuple[str, int]]] = {}
    for index, record in enumerate(run.records):
        if not isinstance(record, dict):
            continue
        new_names = [name for name in record if is_aligned_name(name) and name not in shapes]
        if new_names and _own_fault(record) is None:
            for name in new_names:
                if shape := _shape(record[name]):
                    votes.setdefault(name, []).append((shape, index))
    for name, found in votes.items():
        winner, _ = Counter(shape for shape, _ in found).most_common(1)[0]
        first = next(index for shape, index in found if shape == winner)
        shapes[name] = KnownShape(winner, run.place(first))


def columns_are_valid(chunks: Mapping[str, Chunk], rare: Mapping[str, list[Any]], run: Records, shapes: Shapes) -> bool:
    """True only if `find_fault` would pass every record, given aligned tags. In that case, new shapes are added too.

    The records' fields are given as `chunks`, or for those that few records have, as lists of their `rare` values.
    """
    if _why_unstorable([list(chunks), rare]) or any(map(is_aligned_name, rare)):
        return False
    if any(chunk.type == JSON and _why_unstorable(chunk.values.tolist()) for chunk in chunks.values()):
        return False
    aligned = {name: chunk for name, chunk in chunks.items() if is_aligned_name(name)}
    if not lengths_agree(list(aligned.values())):
        return False
    found = {name: _chunk_shape(chunk) for name, chunk in aligned.items() if chunk.type.item != "none"}
    if any(name in shapes and shapes[name].shape != shape for name, shape in found.items()):
        return False
    for name, shape in found.items():
        if name not in shapes:
            shapes[name] = KnownShape(shape, run.place(_first_row_with_shape(aligned[name])))
    return True


def limit_columns(count: int, name: str, where: object) -> None:
    """Refuse the field `name` if it makes `count` columns, and those are too many."""
    if count > MAX_COLUMNS:
        raise InputError(
            f"{where}: field {name!r} is past the limit of {MAX_COLUMNS:,} columns; "
            "put fields whose names vary inside one object"
        )


def _own_fault(record: Any) -> str | None:
    """Why a record is bad whatever the other records hold."""
    if isinstance(record, BadRecord):
        return record.reason
    if isinstance(record, list) and (field := find_span_field(record)):
        return f"a record must be an object; for a text with spans, give --spans {field}"
    if not isinstance(record, dict):
        return f"a record must be an object with named fields, not {_json_name(record)}"
    if _why_unstorable([[name, value] for name, value in record.items()]):
        for name, value in record.items():
            if reason := _why_unstorable([name, value]):
                return f"field {name!r} cannot be stored: {reason}"
    lists = {name: value for name, value in record.items() if isinstance(value, list) and is_aligned_name(name)}
    first = next(iter(lists), "")
    for name, items in lists.items():
        if len(items) != len(lists[first]):
            reason = explain_unequal_lengths(record, name, first)
            if "tags" in (name, first):  # This is also a common name for keywords.
                reason += "; if 'tags' is not one for each token, use --rename tags=keywords"
            return reason
        if _shape(items) == _OTHER_LIST:
            kinds = sorted({_json_name(item) for item in items})
            if "a string" in kinds or "a number" in kinds:
                return f"field {name!r} mixes {' with '.join(kinds)} in one list"
    return None


def _why_unstorable(values: list[Any]) -> str | None:
    """None if orjson can write the values. Then msgpack can store them too, and `shardio cat` can print them."""
    try:
        orjson.dumps(values)
    except orjson.JSONEncodeError as error:
        return "it is nested more than 250 deep" if "Recursion" in str(error) else str(error)
    return None


def _shape(value: Any) -> str | None:
    """None for null and for an empty list, which fit every shape."""
    if value is None or value == []:
        return None
    if not isinstance(value, list):
        return _NOT_A_LIST
    kinds = set(map(type, value))
    if kinds == {str}:
        return _STRINGS
    return _NUMBERS if kinds <= {int, float} else _OTHER_LIST


def _chunk_shape(chunk: Chunk) -> str:
    if not chunk.type.is_list:
        return _NOT_A_LIST
    if chunk.type.is_text:
        return _STRINGS
    return _OTHER_LIST if chunk.type.width or chunk.type.item == "bool" else _NUMBERS


def _first_row_with_shape(chunk: Chunk) -> int:
    """The position of the first value that is neither null nor an empty list. There must be one."""
    if chunk.lengths is not None:
        return int(np.argmax(chunk.lengths > 0))
    return 0 if chunk.missing is None else int(np.argmax(chunk.missing == 0))


def _json_name(value: Any) -> str:
    return _JSON_NAMES.get(type(value), type(value).__name__)

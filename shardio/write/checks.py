"""What makes a record bad. Each rule is stated for one record, and has a quick test for a whole run of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import orjson

from shardio.errors import InputError
from shardio.format.chunk import Chunk
from shardio.format.schema import JSON, is_aligned_name
from shardio.sources.parts import BadRecord, Place, Records

MAX_COLUMNS = 2_000
_STRINGS, _NUMBERS, _OTHER_LIST, _SINGLE = (
    "a list of strings",
    "a list of numbers",
    "a list of other values",
    "not a list",
)
_JSON_NAMES = {str: "a string", int: "a number", float: "a number", bool: "true or false", list: "a list"}

Shapes = dict[str, tuple[str, Place]]  # what each token or tag column holds, and where that was first seen
Fault = str | tuple[str, str]  # a reason, or the name and shape of a field that clashes with the known shapes


def explain(fault: Fault, shapes: Shapes) -> str:
    if isinstance(fault, str):
        return fault
    name, shape = fault
    known, where = shapes[name]
    return f"field {name!r} is {shape}, but {known} at {where}"


def limit_columns(count: int, name: str, where: object) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{where}: field {name!r} is past the limit of {MAX_COLUMNS:,} columns; "
            "put fields whose names vary inside one object"
        )


def looks_sound(chunks: Mapping[str, Chunk], runs: Sequence[Records], shapes: Shapes) -> bool:
    """True only if `fault` would pass every record of the runs. Then the shapes of new columns are learnt too."""
    if _unstorable(list(chunks)) or any(c.type == JSON and _unstorable(c.values.tolist()) for c in chunks.values()):
        return False
    aligned = {name: chunk for name, chunk in chunks.items() if is_aligned_name(name)}
    lists = [(chunk.lengths, chunk.missing) for chunk in aligned.values() if chunk.lengths is not None]
    longest = reduce(np.maximum, (lengths for lengths, _ in lists)) if lists else 0
    if not all(((lengths == longest) | (missing is not None and missing > 0)).all() for lengths, missing in lists):
        return False
    found = {name: _chunk_shape(chunk) for name, chunk in aligned.items() if chunk.type.item != "none"}
    if any(aligned[name].type == JSON or shapes.get(name, [shape])[0] != shape for name, shape in found.items()):
        return False
    for name in (name for name in found if name not in shapes):
        places = (run.place(at) for run in runs for at, record in enumerate(run.records) if _shape(record.get(name)))
        shapes[name] = found[name], next(places)
    return True


def learn_shapes(run: Records, shapes: Shapes) -> None:
    """Let the majority of a run say what a new column holds, so that the odd record is the one blamed."""
    found: dict[str, list[tuple[str, int]]] = {}
    for index, record in enumerate(run.records):
        if isinstance(record, dict) and (new := [n for n in record if is_aligned_name(n) and n not in shapes]):
            for name in new if _own_fault(record) is None else ():
                if shape := _shape(record[name]):
                    found.setdefault(name, []).append((shape, index))
    for name, votes in found.items():
        winner = Counter(shape for shape, _ in votes).most_common(1)[0][0]
        shapes[name] = winner, run.place(next(index for shape, index in votes if shape == winner))


def fault(record: Any, shapes: Shapes) -> Fault | None:
    """Why a record is bad, or None if it is good."""
    if reason := _own_fault(record):
        return reason
    for name, (known, _) in shapes.items():
        if (shape := _shape(record.get(name))) and shape != known:
            return name, shape
    return None


def _own_fault(record: Any) -> str | None:
    if isinstance(record, BadRecord):
        return record.reason
    if not isinstance(record, dict):
        return f"a record must be an object with named fields, not {_json_name(record)}"
    if _unstorable([[name, value] for name, value in record.items()]):
        for name, value in record.items():
            if reason := _unstorable([name, value]):
                return f"field {name!r} cannot be stored: {reason}"
    lists = {name: value for name, value in record.items() if isinstance(value, list) and is_aligned_name(name)}
    first = next(iter(lists), "")
    for name, items in lists.items():
        if len(items) != len(lists[first]):
            lengths = f"field {name!r} has length {len(items)}, but {first!r} has length {len(lists[first])}"
            if "tags" not in (name, first):  # which is also a common name for keywords
                return lengths
            return f"{lengths}; if 'tags' is not one for each token, use --rename tags=keywords"
        if _shape(items) == _OTHER_LIST:
            names = sorted({_json_name(item) for item in items})
            if "a string" in names or "a number" in names:
                return f"field {name!r} mixes {' with '.join(names)} in one list"
    return None


def _unstorable(values: list[Any]) -> str | None:
    """Whatever orjson can write, msgpack can store and `shardio cat` can print."""
    try:
        orjson.dumps(values)
    except orjson.JSONEncodeError as error:
        return "it is nested more than 250 deep" if "Recursion" in str(error) else str(error)
    return None


def _shape(value: Any) -> str | None:
    if value is None or value == []:
        return None
    if not isinstance(value, list):
        return _SINGLE
    kinds = set(map(type, value))
    return _STRINGS if kinds == {str} else _NUMBERS if kinds <= {int, float} else _OTHER_LIST


def _chunk_shape(chunk: Chunk) -> str:
    if not chunk.type.is_list:
        return _SINGLE
    if chunk.type.is_text:
        return _STRINGS
    return _OTHER_LIST if chunk.type.width or chunk.type.item == "bool" else _NUMBERS


def _json_name(value: Any) -> str:
    if value is None:
        return "null"
    return "an object" if isinstance(value, dict) else _JSON_NAMES.get(type(value), type(value).__name__)

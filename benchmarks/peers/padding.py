"""What the peers share, so that none is slowed by parsing or padding that a careful user would avoid."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import json

COLUMNS = ["token_idx", "tag_idx"]
WORKERS = [{"workers": 0}, {"workers": 2}]
Arrays = list[NDArray[np.int64]]


def records(corpus: Path, part: int = 0, parts: int = 1) -> Iterator[bytes]:
    """Each example as int32 pairs: one field with nothing to decode is the best case of a store of records."""
    with corpus.open("rb") as lines:
        for example in map(orjson.loads, islice(lines, part, None, parts)):
            yield np.array([example[name] for name in COLUMNS], np.int32).T.tobytes()


def pad(columns: Iterable[NDArray[Any]], lengths: NDArray[Any]) -> Arrays:
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = []
    for values in columns:
        grid = np.zeros(mask.shape, np.int64)
        grid[mask] = values
        padded.append(grid)
    return padded


def pad_records(rows: Sequence[bytes]) -> Arrays:
    pairs = np.frombuffer(b"".join(rows), np.int32).reshape(-1, 2)
    return pad(pairs.T, np.array([len(row) // 8 for row in rows]))


def pad_table(table: Any, size: int) -> Iterator[Arrays]:
    """Batches from an Arrow table or record batch, which is turned into numpy only once."""
    lists = [table[name] for name in COLUMNS]
    lists = [column.combine_chunks() if hasattr(column, "chunks") else column for column in lists]
    columns, offsets = [column.values.to_numpy() for column in lists], [column.offsets.to_numpy() for column in lists]
    lengths = np.diff(offsets[0])
    for start in range(0, len(lengths), size):
        stop = min(start + size, len(lengths))
        yield pad(
            [values[at[start] : at[stop]] for values, at in zip(columns, offsets, strict=True)], lengths[start:stop]
        )


def read_table(corpus: Path) -> Any:
    schema = pa.schema({name: pa.list_(pa.int32()) for name in COLUMNS})
    return json.read_json(corpus, parse_options=json.ParseOptions(explicit_schema=schema))


def tensors(batches: Iterable[Arrays]) -> Iterator[Any]:
    """Workers send arrays, because small ones cross a pipe faster than tensors cross shared memory."""
    for token, tag in batches:
        yield torch.from_numpy(token), torch.from_numpy(tag)

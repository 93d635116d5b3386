"""Flat int32 arrays in mapped files, with one vectorised gather for each batch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.padding import COLUMNS, read_table, tensors

SHUFFLE = "fully"
SETTINGS: list[dict[str, Any]] = [{}]


def write(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    table = read_table(corpus)
    for name in COLUMNS:
        column = table[name].combine_chunks()
        np.save(folder / f"{name}.npy", np.append(column.values.to_numpy(), np.int32(0)))  # the last is the padding
    np.save(folder / "offsets.npy", column.offsets.to_numpy().astype(np.int64))


def gather(folder: Path, size: int) -> Iterator[Any]:
    # Plain views, because indexing the memmap subclass is slower.
    offsets, *columns = (np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in ["offsets", *COLUMNS])
    lengths = np.diff(offsets)
    order = np.random.default_rng(0).permutation(len(lengths))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        widths = lengths[rows]
        time = np.arange(widths.max())
        items = np.where(time < widths[:, None], offsets[rows, None] + time, -1)
        yield [values.take(items).astype(np.int64) for values in columns]


def batches(folder: Path, size: int) -> Iterator[Any]:
    return tensors(gather(folder, size))

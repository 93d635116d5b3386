"""Parquet with zstd, read by pyarrow a row group at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.peers.padding import pad_table, read_table, tensors

SHUFFLE = "row groups, then within one"
SETTINGS: list[dict[str, Any]] = [{}]
GROUP = 12_288  # rows; a multiple of both batch sizes


def write(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    pq.write_table(read_table(corpus), folder / "data.parquet", compression="zstd", row_group_size=GROUP)


def batches(folder: Path, size: int) -> Iterator[Any]:
    file, rng = pq.ParquetFile(folder / "data.parquet"), np.random.default_rng(0)
    for group in rng.permutation(file.num_row_groups).tolist():
        table = file.read_row_group(group)
        yield from tensors(pad_table(table.take(rng.permutation(len(table))), size))

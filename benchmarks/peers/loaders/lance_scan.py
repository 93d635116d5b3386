# mypy: disable-error-code="import-not-found, import-untyped"
"""Lance: a scan in stored order, either a batch at a time or in longer reads that are then cut up."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lance

from benchmarks.peers.padding import COLUMNS, pad_table, read_table, tensors

SHUFFLE = "no"
SETTINGS = [{"batches_per_read": 1}, {"batches_per_read": 32}]


def write(corpus: Path, folder: Path) -> None:
    lance.write_dataset(read_table(corpus), str(folder))


def batches(folder: Path, size: int, batches_per_read: int) -> Iterator[Any]:
    scan = lance.dataset(str(folder)).to_batches(columns=COLUMNS, batch_size=size * batches_per_read)
    return tensors(batch for table in scan for batch in pad_table(table, size))

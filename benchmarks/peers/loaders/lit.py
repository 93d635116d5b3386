# mypy: disable-error-code="import-not-found, import-untyped"
"""litdata: uncompressed chunks of the recommended 64 MB, which it maps in place."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import litdata

from benchmarks.peers.padding import WORKERS, pad_records, records, tensors
from shardio.parallel import cores

SHUFFLE = "chunks, then runs of 256 within one"
SETTINGS = WORKERS


def write(corpus: Path, folder: Path) -> None:
    litdata.optimize(
        partial(records, corpus, parts=cores()),
        list(range(cores())),
        str(folder),
        chunk_bytes="64MB",
        num_workers=cores(),
        start_method="fork",
        verbose=False,
    )


def batches(folder: Path, size: int, workers: int) -> Iterator[Any]:
    dataset = litdata.StreamingDataset(str(folder), shuffle=True, drop_last=False)
    return tensors(litdata.StreamingDataLoader(dataset, batch_size=size, num_workers=workers, collate_fn=pad_records))

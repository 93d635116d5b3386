# mypy: disable-error-code="import-not-found, import-untyped"
"""webdataset: uncompressed tar files with one member for each example, batched inside the workers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webdataset
from torch.utils.data import DataLoader

from benchmarks.peers.padding import WORKERS, Arrays, pad_records, records, tensors

SHUFFLE = "shards, then a buffer of 1,000"
SETTINGS = WORKERS
SHARDS = 8  # of equal size, so that every worker has the same share


def write(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    # A fixed whole mtime spares each member an extended header.
    writers = [webdataset.TarWriter(str(folder / f"{n}.tar"), encoder=False, mtime=1) for n in range(SHARDS)]
    for index, record in enumerate(records(corpus)):
        writers[index % SHARDS].write({"__key__": str(index), "pairs": record})
    for writer in writers:
        writer.close()


def collate(examples: list[dict[str, bytes]]) -> Arrays:
    return pad_records([example["pairs"] for example in examples])


def batches(folder: Path, size: int, workers: int) -> Iterator[Any]:
    shards = sorted(map(str, folder.iterdir()))
    dataset = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(1000).batched(size, collation_fn=collate)
    return tensors(DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=list))

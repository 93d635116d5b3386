"""mosaicml-streaming: uncompressed local MDS shards."""

import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.peers.padding import WORKERS, Arrays, pad_records, records, tensors

# Its ready-made image datasets import torchvision, which would bring another torch. Nothing here uses them.
sys.modules["streaming.vision"] = ModuleType("streaming.vision")
streaming = import_module("streaming")

SHUFFLE = "shards, then a window; as a LocalDataset, fully"
SETTINGS = [{"way": way, **workers} for way in ("streaming", "local") for workers in WORKERS]


def write(corpus: Path, folder: Path) -> None:
    with streaming.MDSWriter(out=str(folder), columns={"pairs": "bytes"}) as writer:
        for record in records(corpus):
            writer.write({"pairs": record})


def collate(examples: list[dict[str, bytes]]) -> Arrays:
    return pad_records([example["pairs"] for example in examples])


def batches(folder: Path, size: int, way: str, workers: int) -> Iterator[Any]:
    if way == "local":
        dataset = streaming.LocalDataset(str(folder))
    else:  # reading further ahead than the default of 8 batches is a little faster
        dataset = streaming.StreamingDataset(local=str(folder), shuffle=True, batch_size=size, predownload=8192)
    return tensors(DataLoader(dataset, size, shuffle=way == "local", num_workers=workers, collate_fn=collate))

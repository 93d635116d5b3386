# mypy: disable-error-code="import-not-found, import-untyped"
"""Hugging Face datasets: mapped Arrow files, read as Arrow so that no row becomes Python objects."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks.peers.padding import COLUMNS, Arrays, pad_table, tensors

SHUFFLE = "fully; as an iterable, shards and then a buffer of 1,000"
SETTINGS = [
    {"way": "indexed", "workers": 0},
    {"way": "indexed", "workers": 2},
    {"way": "iterable", "workers": 0},
    {"way": "flattened", "workers": 0},
]


def write(corpus: Path, folder: Path) -> None:
    features = datasets.Features({name: datasets.List(datasets.Value("int32")) for name in COLUMNS})
    with tempfile.TemporaryDirectory() as cache:  # a new one, or a repeat would skip the parsing
        datasets.Dataset.from_json(str(corpus), features=features, cache_dir=cache).save_to_disk(str(folder))


def collate(table: Any) -> Arrays:
    return next(pad_table(table, len(table)))


def batches(folder: Path, size: int, way: str, workers: int) -> Iterator[Any]:
    dataset = datasets.load_from_disk(str(folder))
    if way == "indexed":
        rows = BatchSampler(RandomSampler(dataset), size, drop_last=False)
        arrow = dataset.with_format("arrow")
        return tensors(DataLoader(arrow, batch_size=None, sampler=rows, num_workers=workers, collate_fn=collate))
    if way == "iterable":
        shuffled = dataset.to_iterable_dataset(num_shards=min(64, len(dataset))).with_format("arrow").shuffle(seed=0)
    else:
        shuffled = (
            dataset.with_format("arrow").shuffle(seed=0, keep_in_memory=True).flatten_indices(keep_in_memory=True)
        )
    return tensors(map(collate, shuffled.with_format("arrow").iter(size)))

"""Whole shuffled, padded epochs of token_idx and tag_idx, start-up included, against two common ways to load them."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ujson
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from benchmarks.common import arguments, medians, verdict, workspace, write
from shardio import Collate, Loader, ShardDataset

COLUMNS = ["token_idx", "tag_idx"]


class JsonFiles(Dataset[dict[str, Any]]):
    """One JSON file for each example."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self.count = str(folder), count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        with open(f"{self.folder}/{index}.json", "rb") as file:
            return ujson.loads(file.read())


def pad_lists(examples: list[dict[str, Any]]) -> list[torch.Tensor]:
    return [pad_sequence([torch.tensor(x[name]) for x in examples], batch_first=True) for name in COLUMNS]


class FlatArrays:
    """Uncompressed arrays already in memory, with one vectorised gather for each batch."""

    def __init__(self, columns: list[list[int]], lengths: list[int]) -> None:
        self.columns = [np.array([*values, 0]) for values in columns]  # the last item is the padding
        self.lengths = np.array(lengths)
        self.starts = self.lengths.cumsum() - self.lengths

    def batches(self, batch_size: int) -> Iterator[list[torch.Tensor]]:
        order = np.random.default_rng(0).permutation(len(self.lengths))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            lengths = self.lengths[rows]
            time = np.arange(lengths.max())
            items = np.where(time < lengths[:, None], self.starts[rows, None] + time, -1)
            yield [torch.from_numpy(values[items]) for values in self.columns]


def read_flat(corpus: Path) -> FlatArrays:
    columns: list[list[int]] = [[] for _ in COLUMNS]
    lengths = []
    with corpus.open("rb") as lines:
        for record in map(ujson.loads, lines):
            lengths.append(len(record[COLUMNS[0]]))
            for values, name in zip(columns, COLUMNS, strict=True):
                values += record[name]
    return FlatArrays(columns, lengths)


def write_files(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    with corpus.open("rb") as lines:
        for index, line in enumerate(lines):
            (folder / f"{index}.json").write_bytes(line)
    os.sync()  # or the kernel would still be writing them during the first epoch


def epoch(start: Callable[[], Iterable[Any]], examples: int) -> None:
    seen = 0
    for token, _tag in start():
        seen += token.shape[0]
    if seen != examples:
        raise SystemExit(f"an epoch gave {seen} of {examples} examples")


def main() -> None:
    args = arguments(__doc__).parse_args()
    with workspace(args) as (scratch, corpus):
        shards, flat = write(corpus, scratch / "shards"), read_flat(corpus)
        examples = len(flat.lengths)
        dataset = partial(ShardDataset, shards, columns=COLUMNS)
        files = partial(DataLoader, JsonFiles(scratch / "files", examples), 24, shuffle=True, collate_fn=pad_lists)
        quick: dict[str, Callable[[], Iterable[Any]]] = {
            "Loader, batch 24": lambda: Loader(dataset(batch_size=24)),
            "Loader, batch 256": lambda: Loader(dataset(batch_size=256)),
            "DataLoader + Collate, batch 24": lambda: DataLoader(dataset(batch_size=24), 24, collate_fn=Collate()),
            "flat arrays, batch 24": lambda: flat.batches(24),
            "flat arrays, batch 256": lambda: flat.batches(256),
        }
        slow = {f"JSON files, {workers} workers": partial(files, num_workers=workers) for workers in (0, 2)}
        took = medians({name: partial(epoch, start, examples) for name, start in quick.items()}, args.repeats)
        write_files(corpus, scratch / "files")
        took |= medians({name: partial(epoch, start, examples) for name, start in slow.items()}, 1)

    print()
    for name, time in took.items():
        print(f"{name:<48} {examples / time:12,.0f} examples a second")
    print()
    took["JSON files"] = min(took[name] for name in slow)
    targets = [
        ("Loader, batch 24", "JSON files", 100),
        ("DataLoader + Collate, batch 24", "JSON files", 12),
        ("Loader, batch 24", "flat arrays, batch 24", 2.5),
        ("Loader, batch 256", "flat arrays, batch 256", 1.5),
    ]
    met = [verdict(f"{ours} against {other}", took[other] / took[ours], least=least) for ours, other, least in targets]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()

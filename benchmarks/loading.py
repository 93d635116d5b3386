"""Whole shuffled, padded epochs of token_idx and tag_idx, start-up included, against two common ways to load them."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import ujson
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from benchmarks.common import arguments, in_turns, paired_ratio, verdict, workspace, write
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


class Numbers(Dataset[int]):
    """Examples that cost nothing to load, which shows what a DataLoader's workers cost by themselves."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        return index


def as_empty_batch(examples: list[int]) -> list[Any]:
    return [np.empty((len(examples), 0)), None]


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


def open_loader(shards: Path, batch_size: int) -> Loader:
    return Loader(ShardDataset(shards, columns=COLUMNS, batch_size=batch_size))


def main() -> None:
    args = arguments(__doc__).parse_args()
    with workspace(args) as (scratch, corpus):
        shards, flat = write(corpus, scratch / "shards"), read_flat(corpus)
        examples = len(flat.lengths)
        dataset = partial(ShardDataset, shards, columns=COLUMNS)
        files = partial(DataLoader, JsonFiles(scratch / "files", examples), 24, shuffle=True, collate_fn=pad_lists)

        def timed(paths: dict[str, Callable[[], Iterable[Any]]], repeats: int) -> dict[str, list[float]]:
            return in_turns({name: partial(epoch, start, examples) for name, start in paths.items()}, repeats)

        took: dict[str, list[float]] = {}
        for size in (24, 256):  # each beside its rival, so that both meet the machine in the same state
            loader, arrays = partial(open_loader, shards, size), partial(flat.batches, size)
            took |= timed({f"Loader, batch {size}": loader, f"flat arrays, batch {size}": arrays}, 4 * args.repeats)
        write_files(corpus, scratch / "files")
        # This trial finds the better number of workers, and brings all the files into the page cache.
        trial = timed({f"JSON files, {n} workers": partial(files, num_workers=n) for n in (2, 0)}, 1)
        workers = 2 if trial["JSON files, 2 workers"] < trial["JSON files, 0 workers"] else 0
        rivals: dict[str, Callable[[], Iterable[Any]]] = {
            "Loader": partial(open_loader, shards, 24),
            "bare DataLoader": lambda: DataLoader(dataset(), 24),
            "DataLoader with Collate": lambda: DataLoader(dataset(batch_size=24), 24, collate_fn=Collate()),
        }
        took |= timed({"JSON files": partial(files, num_workers=workers), **rivals}, args.repeats)
        in_workers: dict[str, Callable[[], Iterable[Any]]] = {
            "bare DataLoader, 2 workers": lambda: DataLoader(dataset(), 24, num_workers=2),
            "torch's workers alone, with no data": lambda: DataLoader(
                Numbers(examples), 24, num_workers=2, collate_fn=as_empty_batch
            ),
        }
        took |= timed(in_workers, 1)

    print()
    for name, times in took.items():
        print(f"{name:<48} {examples / median(times):12,.0f} examples a second")
    print()
    met = [
        verdict(f"{name} against JSON files, batch 24", paired_ratio(took["JSON files"], took[name]), least=least)
        for name, least in zip(rivals, (150, 12, 12), strict=True)
    ]
    for size in (24, 256):
        ratio = paired_ratio(took[f"flat arrays, batch {size}"], took[f"Loader, batch {size}"])
        met.append(verdict(f"Loader against flat arrays, batch {size}", ratio, least=6))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()

"""One JSON file for each example, parsed by orjson. The count has a file too, which spares listing the folder."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from torch.utils.data import DataLoader, Dataset

from benchmarks.peers.padding import COLUMNS, WORKERS, Arrays, pad, tensors

SHUFFLE = "fully"
SETTINGS = WORKERS


class Files(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self.folder, self.count = str(folder), int((folder / "count").read_text())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        with open(f"{self.folder}/{index}.json", "rb", buffering=0) as file:
            return orjson.loads(file.read())


def write(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    with corpus.open("rb") as lines:
        for index, line in enumerate(lines):
            (folder / f"{index}.json").write_bytes(line)
    (folder / "count").write_text(str(index + 1))


def collate(examples: list[dict[str, list[int]]]) -> Arrays:
    columns = [np.fromiter(chain.from_iterable(x[name] for x in examples), np.int64) for name in COLUMNS]
    return pad(columns, np.array([len(x[COLUMNS[0]]) for x in examples]))


def batches(folder: Path, size: int, workers: int) -> Iterator[Any]:
    return tensors(DataLoader(Files(folder), size, shuffle=True, num_workers=workers, collate_fn=collate))

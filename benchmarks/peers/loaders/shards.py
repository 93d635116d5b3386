"""Shardio with its defaults. The time to write includes starting the command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.peers.padding import COLUMNS
from shardio import Loader, ShardDataset

SHUFFLE = "blocks, then a window, in buckets of like length"
SETTINGS: list[dict[str, Any]] = [{}]


def write(corpus: Path, folder: Path) -> None:
    common.write(corpus, folder)


def batches(folder: Path, size: int) -> Iterator[Any]:
    with Loader(ShardDataset(folder, columns=COLUMNS, batch_size=size)) as loader:
        yield from loader

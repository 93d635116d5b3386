"""Times epochs of one way to load, for `benchmarks.release`, and prints their wall and CPU seconds as JSON.

It runs against older commits too, so it imports only shardio's public names, and nothing from this folder.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

import shardio
from shardio import Collate, Loader, ShardDataset

COLUMNS = ["token_idx", "tag_idx"]
LEAST_SECONDS = 1.0  # Short epochs are repeated for this long.


def unchanged(value: Any, rng: object) -> Any:
    return value


def loader(shards: str, **options: Any) -> Iterable[Any]:
    return Loader(ShardDataset(shards, columns=COLUMNS, **options))


def bare_data_loader(shards: str) -> Iterable[Any]:
    return DataLoader(ShardDataset(shards, columns=COLUMNS), batch_size=24)


def data_loader_with_collate(shards: str, workers: int) -> Iterable[Any]:
    dataset = ShardDataset(shards, columns=COLUMNS, batch_size=24)
    return DataLoader(dataset, batch_size=24, collate_fn=Collate(), num_workers=workers)


WAYS_TO_LOAD: dict[str, Callable[[str], Iterable[Any]]] = {
    "loader-24": partial(loader, batch_size=24),
    "loader-256": partial(loader, batch_size=256),
    "bare": bare_data_loader,
    "collate": partial(data_loader_with_collate, workers=0),
    "collate-2-workers": partial(data_loader_with_collate, workers=2),
    "transform": partial(loader, batch_size=24, transform=unchanged),
    "batch-transform": partial(loader, batch_size=24, batch_transform=unchanged),
}
FIRST_BATCH = "first-batch"  # This measure stops after one batch of 24.


def cpu_seconds() -> float:
    """Returns the CPU time so far of this process and of its finished children."""
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def main(way: str, shards: str) -> None:
    if way == FIRST_BATCH:  # It is timed once, since only the first time in a process is a start.
        wall_start, cpu_start = time.perf_counter(), cpu_seconds()
        batches = iter(loader(shards, batch_size=24))
        next(batches)
        print(json.dumps({"wall": time.perf_counter() - wall_start, "cpu": cpu_seconds() - cpu_start}))
        return
    examples = len(shardio.ShardReader(shards))
    wall: list[float] = []
    cpu: list[float] = []
    while sum(wall) < LEAST_SECONDS:
        wall_start, cpu_start = time.perf_counter(), cpu_seconds()
        seen = sum(token.shape[0] for token, _tag in WAYS_TO_LOAD[way](shards))
        wall.append(time.perf_counter() - wall_start)
        cpu.append(cpu_seconds() - cpu_start)
        if seen != examples:
            raise SystemExit(f"an epoch gave {seen} of {examples} examples")
    print(json.dumps({"wall": statistics.median(wall), "cpu": statistics.median(cpu)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The time to the first batch: after a resume, and on a simulated index of a billion examples."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import arguments, in_turns, paired_ratio, rss_megabytes, verdict, workspace, write
from shardio.format.chunk import Array
from shardio.format.index import BlockTable, LengthHistogram
from shardio.format.manifest import Column, FrameFile, Manifest, ShardFile, file_name
from shardio.format.schema import INTS
from shardio.plan.layout import EpochLayout
from shardio.plan.options import PlanOptions
from shardio.plan.schedule import EpochPeriod, EpochSchedule
from shardio.read.columns import ColumnSet
from shardio.read.source import DataSource

COLUMNS = ["token_idx", "tag_idx"]
EXAMPLES, BLOCK, RANKS, FEWER_RANKS = 10**9, 1000, 1024, 1000


def open_loader(shards: Path, options: dict[str, Any]) -> Any:
    from shardio import Loader, ShardDataset  # late, to keep torch out of the memory of the simulation

    return Loader(ShardDataset(shards, columns=COLUMNS, **options))


def first_batch(shards: Path, options: dict[str, Any], state: dict[str, Any] | None) -> None:
    loader = open_loader(shards, options)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))


def resume_ratio(shards: Path, options: dict[str, Any], repeats: int) -> float:
    loader = open_loader(shards, options)
    for _ in islice(loader, len(loader) * 9 // 10):
        pass
    states = {"first batch": None, "first batch at 90%": loader.state_dict()}
    fresh, resumed = in_turns(
        {f"{name}, {options}": partial(first_batch, shards, options, state) for name, state in states.items()}, repeats
    ).values()
    return paired_ratio(resumed, fresh)


def simulated_lengths(blocks: Array) -> Array:
    return np.concatenate([1 + np.random.default_rng(block).gamma(1.7, 9.3, BLOCK).astype(int) for block in blocks])


def write_index(path: Path) -> None:
    """The manifest and block table of a billion sentences in two columns. Only the pages of lengths are left out."""
    blocks, shards, rng = EXAMPLES // BLOCK, 1000, np.random.default_rng(0)
    size = rng.integers([600, 22_000, 6_000], [800, 25_000, 8_000], (blocks, 3))
    items, crc = np.full((blocks, 2), 16 * BLOCK), rng.integers(2**32, size=(blocks, 3))
    raw = np.tile([BLOCK + 20, 32 * BLOCK + 40, 16 * BLOCK + 40], (blocks, 1))
    shard = np.arange(blocks) // (blocks // shards)
    histograms = dict.fromkeys(COLUMNS, LengthHistogram(np.array([16]), np.array([EXAMPLES])))
    frame = BlockTable(np.full(blocks, BLOCK), shard, size, raw, crc, items, histograms).encode()
    offset, digest = int(size[:, 0].sum()), "0" * 64
    index = FrameFile(file_name(0, digest, "index"), offset + len(frame.data), digest, offset, frame.raw, frame.crc)
    with (path / index.name).open("wb") as file:
        file.seek(offset)
        file.write(frame.data)
    files = tuple(
        ShardFile(file_name(number, digest, "shard"), int(total), digest, EXAMPLES // shards, blocks // shards)
        for number, total in enumerate(np.bincount(shard, size[:, 1:].sum(axis=1)))
    )
    columns = tuple(Column(name, INTS, "numbers") for name in COLUMNS)
    (path / "manifest.json").write_bytes(Manifest(EXAMPLES, columns, files, index).encode())


def plan_first_batch(path: Path, resume: bool) -> tuple[float, float]:
    """Seconds and the process's peak megabytes, for one rank to open the index and know its first batch."""
    began = time.perf_counter()
    index = replace(ColumnSet(DataSource.open(path)).length_index(), lengths=simulated_lengths)
    layout = EpochLayout(index, PlanOptions(batch_size=32), RANKS)
    done = [EpochPeriod(RANKS, layout.batches // RANKS // 2)]
    schedule = EpochSchedule(layout, 0, FEWER_RANKS, done) if resume else EpochSchedule(layout, 0, RANKS)
    task = next(schedule.tasks(rank=777))
    if len(schedule.select(task, schedule.read_lengths(task)).rows) != 32 * len(task.turns):
        raise SystemExit("the first batch is not a whole one")
    peak = rss_megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return time.perf_counter() - began, peak


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *args).result()


def main() -> None:
    args = arguments(__doc__).parse_args()
    met = []
    with workspace(args) as (scratch, corpus):
        in_new_process(write_index, scratch)
        for resume, name in ((False, f"on {RANKS:,} ranks"), (True, f"resumed on {FEWER_RANKS:,}")):
            seconds, megabytes = in_new_process(plan_first_batch, scratch, resume)
            met.append(verdict(f"a billion examples {name}: seconds to plan", seconds, most=5))
            met.append(verdict(f"a billion examples {name}: peak MB", megabytes, most=500))
        shards = write(corpus, scratch / "shards")
        for options in ({"batch_size": 24}, {"max_tokens": 4096}):
            met.append(
                verdict(f"resuming against starting, {options}", resume_ratio(shards, options, args.repeats), most=2)
            )
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()

"""The time to the first batch: after a resume, and on a simulated index of a billion examples."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import arguments, medians, verdict, workspace, write
from shardio.format.chunk import Array
from shardio.plan.epoch import Epoch
from shardio.plan.layout import Corpus, Layout
from shardio.plan.options import Options

EXAMPLES, BLOCK, RANKS, FEWER_RANKS = 10**9, 1000, 1024, 1000


def open_loader(shards: Path, options: dict[str, Any]) -> Any:
    from shardio import Loader, ShardDataset  # late, to keep torch out of the memory of the simulation

    return Loader(ShardDataset(shards, columns=["token_idx", "tag_idx"], **options))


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
    fresh, resumed = medians(
        {f"{name}, {options}": partial(first_batch, shards, options, state) for name, state in states.items()}, repeats
    ).values()
    return resumed / fresh


def simulated_lengths(blocks: Array) -> Array:
    return np.concatenate([1 + np.random.default_rng(block).gamma(1.7, 9.3, BLOCK).astype(int) for block in blocks])


def plan_first_batch(resume: bool) -> tuple[float, float]:
    """Seconds and the process's peak megabytes, for one rank to know the examples of its first batch."""
    began = time.perf_counter()
    corpus = Corpus(np.full(EXAMPLES // BLOCK, BLOCK), simulated_lengths, 16 * EXAMPLES, 50 * EXAMPLES)
    layout = Layout(corpus, Options(batch_size=32), RANKS)
    done = [(RANKS, layout.batches // RANKS // 2)]
    epoch = Epoch(layout, 0, FEWER_RANKS, done) if resume else Epoch(layout, 0, RANKS)
    job = next(job for job in epoch.jobs(rank=777) if job.turns[0] == 0)
    if epoch.select(job).sizes[0] != 32:
        raise SystemExit("the first batch is not a whole one")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - began, peak


def main() -> None:
    args = arguments(__doc__).parse_args()
    met = []
    for resume, name in ((False, f"on {RANKS:,} ranks"), (True, f"resumed on {FEWER_RANKS:,}")):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, megabytes = fresh.submit(plan_first_batch, resume).result()
        met.append(verdict(f"a billion examples {name}: seconds to plan", seconds, most=5))
        met.append(verdict(f"a billion examples {name}: peak MB", megabytes, most=500))
    with workspace(args) as (scratch, corpus):
        shards = write(corpus, scratch / "shards")
        for options in ({"batch_size": 24}, {"max_tokens": 4096}):
            met.append(
                verdict(f"resuming against starting, {options}", resume_ratio(shards, options, args.repeats), most=2)
            )
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()

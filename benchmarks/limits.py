"""Where the CPU time of an epoch goes, what its steps cost when nothing else is done, and what threads hide."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.dlpack import from_dlpack

from benchmarks.common import arguments, workspace, write
from shardio import Loader, ShardDataset
from shardio.format import frames
from shardio.format.chunk import group_by_size
from shardio.kernels import cut_into_views
from shardio.plan.randomness import make_generator
from shardio.read.files import DatasetFiles
from shardio.read.window import decode_rows, read_index
from shardio.torch.batch import _VALUES_PER_BUFFER
from shardio.torch.checkpoint import Position
from tools.make_corpus import make_corpus

COLUMNS = ["token_idx", "tag_idx"]


class EmptyExamples(IterableDataset[None]):
    """Examples that cost nothing to make, which shows what a DataLoader costs by itself."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[None]:
        return repeat(None, self.count)


def steps(dataset: ShardDataset) -> dict[str, Callable[[], object]]:
    """Each does all that the one before it does, and one thing more."""
    pipeline = dataset._pipeline
    (store,) = pipeline.columns.source.stores
    files = DatasetFiles(store.folder, cache=False)
    schedule = pipeline.schedule(Position(epoch=0, world_size=1))

    def decompress() -> None:
        for name in COLUMNS:
            number = store.frame_number(name)
            for shard, run in files.runs_to_decode(np.arange(len(store.table.examples)), number):
                frames.decompress(files.read_frames(shard, run, number))

    def decode() -> None:
        for task in schedule.tasks(rank=0):
            index = read_index(pipeline.columns, schedule.sample, task.blocks)
            chosen = schedule.select(task, index.lengths).rows
            decode_rows(pipeline.columns, index, chosen, pipeline.options, task.is_filler)

    def deliver() -> None:
        for token, _tag in Loader(dataset, workers=0):
            token.shape  # noqa: B018 - the least that a loop does

    return {"read, check, decompress": decompress, "parse, shuffle, bucket": decode, "pad, make tensors": deliver}


def bare_tensors(dataset: ShardDataset) -> Callable[[], object]:
    """The least that the loop's thread does for a batch: make two tensors of its shape, with no values to write."""
    shapes = np.array([token.shape for token, _tag in Loader(dataset)])
    sizes = shapes.prod(axis=1)
    groups = [(shapes[first:last], sizes[first:last].sum()) for first, last in group_by_size(sizes, _VALUES_PER_BUFFER)]
    buffer = np.empty(max(size for _, size in groups), np.int64)

    def make() -> None:
        for own_shapes, size in groups:
            columns = [map(from_dlpack, cut_into_views(buffer[:size], own_shapes)) for _ in COLUMNS]
            for token, _tag in zip(*columns, strict=True):
                token.shape  # noqa: B018 - the least that a loop does

    return make


def bare_padding(dataset: ShardDataset) -> Callable[[], object]:
    """The least that padding does: write every cell of both columns as int64, from values that are in the cache."""
    cells = sum(column.numel() for batch in Loader(dataset) for column in batch)
    values, buffer = np.ones(_VALUES_PER_BUFFER, np.uint16), np.empty(_VALUES_PER_BUFFER, np.int64)

    def write_cells() -> None:
        for _ in range(cells // len(buffer)):
            buffer[:] = values

    return write_cells


def bare_generators(dataset: ShardDataset) -> Callable[[], object]:
    """The least that a `batch_transform` adds: a generator of its own for each batch."""
    batches = len(Loader(dataset))

    def make() -> None:
        for number in range(batches):
            make_generator(("batch", 0, 0, number, 0, 0))

    return make


def with_threads(dataset: ShardDataset) -> dict[str, float]:
    """Times an ordinary epoch.

    It cannot be shorter than the loop's wait for windows and its own CPU time together, nor than the CPU time of all
    threads divided by the cores.
    """
    began, loop_began, all_began = time.perf_counter(), time.thread_time(), time.process_time()
    loader = Loader(dataset)
    for token, _tag in loader:
        token.shape  # noqa: B018 - the least that a loop does
    return {
        "with threads: the loop's wait": loader.stats()["wait_seconds"],
        "with threads: CPU of the loop's thread": time.thread_time() - loop_began,
        "with threads: CPU of all threads": time.process_time() - all_began,
        "with threads: the whole epoch": time.perf_counter() - began,
    }


def least_cpu_seconds(work: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Run the functions in turn, and return the least CPU time that each took."""
    best = dict.fromkeys(work, float("inf"))
    for _ in range(repeats):
        for name, step in work.items():
            began = time.process_time()
            step()
            best[name] = min(best[name], time.process_time() - began)
    return best


def profile(what: str, shards: Path, size: int, repeats: int) -> None:
    dataset = ShardDataset(shards, columns=COLUMNS, batch_size=size)
    floors = {
        "two bare tensors a batch, alone": bare_tensors(dataset),
        "writing the cells as int64, alone": bare_padding(dataset),
        "a generator a batch, alone": bare_generators(dataset),
    }
    work = steps(dataset) | floors
    best = least_cpu_seconds(work, repeats)
    alone = {name: best.pop(name) for name in floors}
    threaded = [with_threads(dataset) for _ in range(repeats)]
    alone |= {name: min(run[name] for run in threaded) for name in threaded[0]}
    whole, shares = best["pad, make tensors"], np.diff([0, *best.values()])
    print(f"{what}, batch {size}: {whole:.2f} s, {len(dataset) / whole:,.0f} examples a second")
    for name, share in (*zip(best, shares, strict=True), *alone.items()):
        print(f"  {name:<40} {share:.3f} s {share / whole:4.0%}")


def profile_data_loader(shards: Path, size: int, repeats: int) -> None:
    """Time a bare DataLoader, and two of its parts alone: making the examples, and torch's own work for each batch."""
    dataset = ShardDataset(shards, columns=COLUMNS)
    torch_alone = DataLoader(EmptyExamples(len(dataset)), size, collate_fn=len)
    work: dict[str, Callable[[], object]] = {
        "the whole epoch": lambda: deque(DataLoader(dataset, size), maxlen=0),
        "making the examples as dicts, alone": lambda: deque(dataset, maxlen=0),
        "torch's DataLoader with no data, alone": lambda: deque(torch_alone, maxlen=0),
    }
    print(f"sentences through a bare DataLoader, batch {size}")
    for name, seconds in least_cpu_seconds(work, repeats).items():
        print(f"  {name:<40} {seconds:.3f} s")


def main() -> None:
    args = arguments(__doc__).parse_args()
    with workspace(args) as (scratch, corpus):
        make_corpus(scratch / "documents.jsonl", 30_000, mean_length=1000)
        for what, source in (("sentences", corpus), ("documents", scratch / "documents.jsonl")):
            shards = write(source, scratch / what, "--fields", ",".join(COLUMNS))
            for size in (24, 256):
                profile(what, shards, size, 2 * args.repeats)
        profile_data_loader(scratch / "sentences", 24, args.repeats)


if __name__ == "__main__":
    main()

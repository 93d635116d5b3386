"""What loading costs a training loop, what processes give a slow transform, and what packing wastes."""

import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.common import arguments, in_turns, paired_ratio, seconds, verdict, workspace, write
from shardio import Batch, Loader, ShardDataset, ShardReader, derive, head, mix, split

COLUMNS = ["token", "tag"]
STEP = 0.002  # seconds
TRAINED, TRANSFORMED = 12_000, 6_000  # examples


def train(model: nn.Module, batches: Iterable[Batch]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for token, tag in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(token).flatten(0, 1), tag.flatten()).backward()
        optimizer.step()


def overhead(shards: Path, repeats: int) -> float:
    """The model is sized to this machine, so that a step takes about 2 ms on one thread.

    Epochs are short and many, so that a pair of them sees the machine at one speed. Each pays the whole start-up.
    """
    torch.set_num_threads(1)
    dataset = ShardDataset(head(shards, TRAINED), columns=COLUMNS, batch_size=24)
    dataset.set_epoch(0)
    loader, words, tags = Loader(dataset), len(dataset.vocab["token"]), len(dataset.vocab["tag"])
    ready = list(loader)
    for size in range(16, 4096, 8):
        layers = nn.Embedding(words, size, sparse=True), nn.Linear(size, size), nn.Tanh(), nn.Linear(size, tags)
        model = nn.Sequential(*layers)
        if np.median([seconds(partial(train, model, ready[:100])) for _ in range(3)]) >= STEP * len(ready[:100]):
            break
    paths = {"from Loader": partial(train, model, loader), "from memory": partial(train, model, ready)}
    times = in_turns(paths, 8 * repeats)
    print(f"a step takes {1000 * np.median(times['from memory']) / len(ready):.2f} ms")
    return paired_ratio(times["from Loader"], times["from memory"])


def heavy(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Pure Python, so it holds the GIL throughout."""
    return example | {"hash": sum(word * place % 7 for word in example["token"] for place in range(500))}


def epoch(dataset: ShardDataset, **options: Any) -> None:
    deque(Loader(dataset, **options), maxlen=0)


def speed_up(shards: Path, repeats: int) -> float:
    run = partial(epoch, ShardDataset(head(shards, TRANSFORMED), columns=COLUMNS, batch_size=24, transform=heavy))
    pools = {"one thread": (1, False), "one process": (1, True), "two processes": (2, True)}
    times = in_turns({name: partial(run, workers=n, processes=forks) for name, (n, forks) in pools.items()}, repeats)
    return paired_ratio(times["one process"], times["two processes"])


def costs(shards: Path, repeats: int) -> None:
    """Each of these reads about as many examples as the plain epoch."""
    halves, opened = split(shards, 0.5, 0.5), partial(ShardDataset, columns=COLUMNS, batch_size=24)
    datasets = {
        "plain": opened(shards),
        "memory_cache": opened(shards, memory_cache="1GB"),
        "99% split": opened(split(shards, 0.99, 0.01)[0]),
        "mixture of two halves": opened(mix(halves, [1, 1])),
        "pack_to=512": opened(shards, pack_to=512, overlong="truncate"),
        "chars=16": opened(shards, chars=16),
        "batch_transform": opened(shards, batch_transform=lambda batch, rng: batch),
    }
    times = in_turns({name: partial(epoch, dataset) for name, dataset in datasets.items()}, repeats)
    for name in list(times)[1:]:
        print(f"{name}: {paired_ratio(times['plain'], times[name]):.2f} of the plain speed")


def waste(shards: Path, width: int, scratch: Path) -> float:
    fitting = derive(shards, lambda x: x if len(x["token"]) <= width else None, version=str(width), cache_dir=scratch)
    masks = [
        batch.mask
        for batch in Loader(
            ShardDataset(fitting, columns="token", vocab=ShardReader(shards).vocab, batch_size=8, pack_to=width)
        )
    ]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--pack", type=Path, help="a real corpus to pack, in any format; else the first is packed")
    args = parser.parse_args()
    with workspace(args) as (scratch, corpus):
        shards = write(corpus, scratch / "shards")
        real = write(args.pack, scratch / "real") if args.pack else shards
        met = [verdict("training from Loader against from memory", overhead(shards, args.repeats), most=1.05)]
        met += [verdict(f"packed to {n}: % waste", 100 * waste(real, n, scratch), most=2) for n in (128, 512, 2048)]
        met.append(verdict("a heavy transform, two processes against one", speed_up(shards, args.repeats), least=1.6))
        costs(shards, args.repeats)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

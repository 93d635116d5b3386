"""Programs whose results the release fixed. They use only the public interface, and return plain JSON."""

import json
import random
import tempfile
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from shardio import Collate, Loader, ShardDataset, ShardReader, TokenStream, Vocab, head, mix, split, write_shards

STORED = Path(__file__).parent / "stored"
DATA = STORED / "dataset"


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


def summary(values):
    """Returns a long list's length, first values and checksum, which are enough to tell it from any other."""
    return {"count": len(values), "first": values[:2], "crc32": zlib.crc32(json.dumps(values).encode())}


def identities(batch):
    """Returns each example's position, plus 10,000 times its source. A filler's number is negative."""
    numbers = batch.source * 10_000 + batch.ids
    return torch.where(batch.filler, -1 - numbers, numbers).tolist()


def open_dataset(path=DATA, **options):
    return ShardDataset(path, **{"window": 100, "seed": 3, **options})


# The order of an epoch.

SMALL = head(DATA, 70)
PLANS = {
    "batch size": {"batch_size": 8},
    "default window and seed": {"batch_size": 8, "window": None, "seed": 0},
    "negative seed": {"batch_size": 8, "seed": -5},
    "no buckets": {"batch_size": 8, "bucket": False},
    "drop last": {"batch_size": 7, "drop_last": True},
    "given lanes": {"batch_size": 8, "lanes": 6},
    "stored order": {"batch_size": 8, "shuffle": False, "distributed": True},
    "fillers": {"path": head(DATA, 4), "batch_size": 1, "shuffle": False, "distributed": True},
    "token budget": {"max_tokens": 256},
    "token budget, no buckets": {"max_tokens": 256, "bucket": False},
    "token budget, stored order": {"max_tokens": 256, "shuffle": False, "distributed": True},
    "token budget, truncated": {"max_tokens": 64, "overlong": "truncate"},
    "token budget, overlong alone": {"max_tokens": 64, "overlong": "alone"},
    "token budget, padded to a multiple": {"max_tokens": 256, "pad_to": 8},
    "token budget, padded to listed widths": {"max_tokens": 256, "pad_to": [8, 32, 256]},
    "packed": {"batch_size": 2, "pack_to": 200},
    "packed, truncated": {"batch_size": 3, "pack_to": 32, "overlong": "truncate"},
    "packed, stored order": {"batch_size": 2, "pack_to": 200, "shuffle": False, "distributed": True},
    "head": {"path": SMALL, "batch_size": 8},
    "split": {"path": split(DATA, 0.6, 0.3, 0.1, seed=2)[1], "batch_size": 8},
    "head of a split": {"path": head(split(DATA, 0.9, 0.1)[0], 333), "batch_size": 8},
    "mixture": {"path": mix([DATA, SMALL]), "batch_size": 8},
    "mixture with copies and a sample": {"path": mix([DATA, SMALL], [3, 1]), "batch_size": 8},
    "mixture with a sample": {"path": mix([DATA, SMALL], [2, 1], examples=500), "batch_size": 8},
    "mixture with copies, token budget": {"path": mix([DATA, SMALL], [3, 1]), "max_tokens": 256},
    "other vocabulary": {"batch_size": 8, "vocab": {"token": Vocab(["b", "a"], fold_case=True)}},
    "chosen columns": {"batch_size": 8, "columns": ["tag", "token"], "length_column": "tag", "chars": 2},
}


def open_loader(plan, **ranks):
    options = dict(PLANS[plan])
    collate = Collate(pad_to=options.pop("pad_to", None))
    return Loader(open_dataset(**options, **ranks), collate=collate, workers=0)


def epoch_order(plan, world_size, epoch):
    batches = []
    for rank in range(world_size):
        loader = open_loader(plan, rank=rank, world_size=world_size)
        loader.set_epoch(epoch)
        batches += [identities(batch) for batch in loader]
    return summary(batches)


def epoch_orders(plan):
    return {"1 rank, epoch 0": epoch_order(plan, 1, 0), "3 ranks, epoch 2": epoch_order(plan, 3, 2)}


def data_loader_order(workers, **options):
    loader = DataLoader(open_dataset(**options), batch_size=8, num_workers=workers)
    return summary([identities(batch) for _ in range(2) for batch in loader])


def split_members(*shares, seed):
    parts = split(DATA, *shares, seed=seed)
    return [summary([example.id for example in ShardDataset(part, shuffle=False)]) for part in parts]


def shuffled_write(seed):
    with tempfile.TemporaryDirectory() as folder:
        write_shards(({"n": n} for n in range(3000)), folder, shuffle=True, seed=seed, workers=1)
        return summary([record["n"] for record in ShardReader(folder)])


ORDERS = {
    **{plan: partial(epoch_orders, plan) for plan in PLANS},
    "bare DataLoader": partial(data_loader_order, 0),
    "bare DataLoader, 2 workers": partial(data_loader_order, 2),
    "bare DataLoader, no buckets": partial(data_loader_order, 0, bucket=False),
    "members of two parts": partial(split_members, 0.9, 0.1, seed=0),
    "members of three parts": partial(split_members, 0.2, 0.5, 0.3, seed=7),
    "shuffled write": partial(shuffled_write, 5),
}


# The random numbers that transforms get.


def draw_from_rng(item, rng):
    """Reads the bit generator, whose stream numpy keeps the same in all its versions."""
    number = int(rng.bit_generator.random_raw()) >> 2
    return {"drawn": number}


def draw_from_globals(item, rng):
    return {"drawn": [random.getrandbits(62), int(np.random.randint(2**62)), torch.initial_seed() >> 2]}


def draws(open_batches, **options):
    path = mix([head(DATA, 30), head(DATA, 4)], [2, 1])  # The second source comes in several copies.
    dataset = open_dataset(path, batch_size=4, rank=1, world_size=2, **options)
    dataset.set_epoch(5)
    return summary([np.asarray(batch["drawn"]).tolist() for batch in open_batches(dataset)])


def examples_in_workers(dataset):
    return DataLoader(dataset, batch_size=4, num_workers=2)


def batches_in_workers(dataset):
    return DataLoader(dataset.batches(), batch_size=None, num_workers=2)


loader_with_processes = partial(Loader, workers=2, processes=True)
DRAWS = {
    "rng of a transform, Loader": partial(draws, Loader, transform=draw_from_rng),
    "rng of a transform, DataLoader": partial(draws, examples_in_workers, transform=draw_from_rng),
    "rng of a batch_transform, Loader": partial(draws, Loader, batch_transform=draw_from_rng),
    "rng of a batch_transform, batches()": partial(draws, batches_in_workers, batch_transform=draw_from_rng),
    "global generators, DataLoader": partial(draws, examples_in_workers, transform=draw_from_globals),
    "global generators, batches()": partial(draws, batches_in_workers, batch_transform=draw_from_globals),
    "global generators, Loader": partial(draws, loader_with_processes, transform=draw_from_globals),
}


# The states that checkpoints hold.


def advance(items, steps):
    """Takes some items, and returns the iterator so that the caller can keep it running."""
    iterator = iter(items)
    assert len(list(islice(iterator, steps))) == steps
    return iterator


def state_after(source, steps):
    source.set_epoch(1)
    iterator = advance(source, steps)
    return (source if hasattr(source, "state_dict") else iterator).state_dict()


def state_after_epoch(source):
    list(source)
    return source.state_dict()


def state_after_other_ranks():
    state = None
    for world_size, steps in ((2, 5), (3, 4), (1, 6)):
        loader = open_loader("batch size", rank=0, world_size=world_size)
        if state:
            loader.load_state_dict(state)
        state = state_after(loader, steps)
    return state


def open_stream(path=DATA, **options):
    return TokenStream(path, batch_size=3, bptt=50, **options)


STATES = {
    **{f"Loader, {plan}": lambda plan=plan: state_after(open_loader(plan), 2) for plan in PLANS},
    "Loader, unused": lambda: open_loader("batch size").state_dict(),
    "Loader, after an epoch": lambda: state_after_epoch(open_loader("head")),
    "Loader, resumed twice on other ranks": state_after_other_ranks,
    "iterator of examples": lambda: state_after(open_dataset(), 11),
    "iterator of batches": lambda: state_after(open_dataset(batch_size=8, rank=1, world_size=2).batches(), 3),
    "TokenStream": lambda: state_after(open_stream(rank=1, world_size=2), 4),
    "TokenStream, unused": lambda: open_stream().state_dict(),
    "TokenStream, after an epoch": lambda: state_after_epoch(open_stream()),
    "TokenStream, part and vocabulary": lambda: state_after(open_stream(SMALL, vocab={"token": Vocab(["b"])}), 2),
}


# The states of torchdata's StatefulDataLoader.

STATEFUL_SOURCES = {
    "examples": lambda: (open_dataset(SMALL, batch_size=8), 8),
    "examples with no batch size": lambda: (open_dataset(SMALL), 10),
    "batches": lambda: (open_dataset(SMALL, batch_size=8).batches(), None),
    "batches under a budget": lambda: (open_dataset(SMALL, max_tokens=200).batches(), None),
    "stream": lambda: (open_stream(SMALL), None),
}
STATEFUL = {
    f"{source}, {workers} workers, {point}": (source, workers, point)
    for source in STATEFUL_SOURCES
    for workers in (0, 2)
    for point in ("within an epoch", "after an epoch")
}


def open_stateful(source, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset, batch_size = STATEFUL_SOURCES[source]()
    generator = torch.Generator().manual_seed(0)
    return StatefulDataLoader(dataset, batch_size=batch_size, num_workers=workers, generator=generator)


def stateful_state(source, workers, point):
    """Returns the state after the first epoch, or three batches into the second."""
    loader = open_stateful(source, workers)
    list(loader)
    if point == "within an epoch":
        advance(loader, 3)
    return loader.state_dict()


def stateful_passes(source, workers, state):
    """Returns the two passes that follow a state."""
    loader = open_stateful(source, workers)
    loader.load_state_dict(state)
    if source == "stream":
        return [summary([zlib.crc32(x.numpy().tobytes()) for x, _ in loader]) for _ in range(2)]
    return [summary([identities(batch) for batch in loader]) for _ in range(2)]

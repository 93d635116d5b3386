"""Run every rank of a job in this process."""

from itertools import islice

from shardio import Loader, ShardDataset


def loaders(path, world, workers=0, collate=None, **options):
    options.setdefault("columns", ["token_idx"])
    datasets = (ShardDataset(path, rank=rank, world_size=world, **options) for rank in range(world))
    return [Loader(dataset, workers=workers, collate=collate) for dataset in datasets]


SOURCE = 10**6


def keys(batch):
    """One number for each example: its id, and in a mixture its source too."""
    return batch.source * SOURCE + batch.ids


def real_ids(batch):
    return keys(batch)[~batch.filler].tolist()


def take(loader, steps=None):
    return [(keys(batch).tolist(), batch.filler.tolist()) for batch in islice(loader, steps)]


def seen(ranks):
    """The ids in each rank's `take`, less the fillers."""
    return [id for rank in ranks for ids, filler in rank for id, skip in zip(ids, filler, strict=True) if not skip]

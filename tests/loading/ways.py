"""The ways to load a dataset."""

import torch
from torch.utils.data import DataLoader

from shardio import Collate, Loader, ShardDataset

BARE, COLLATE, BATCHES, LOADER = WAYS = ["bare DataLoader", "DataLoader with Collate", "ds.batches()", "Loader"]


def load(way, path, batch_size, workers=0, collate=None, **options):
    if way == BARE:
        return DataLoader(ShardDataset(path, **options), batch_size, num_workers=workers, collate_fn=collate)
    dataset = ShardDataset(path, batch_size=batch_size, **options)
    if way == COLLATE:
        return DataLoader(dataset, batch_size, num_workers=workers, collate_fn=collate or Collate())
    if way == BATCHES:
        return DataLoader(dataset.batches(collate), batch_size=None, num_workers=workers)
    return Loader(dataset, workers=workers, collate=collate)


def plain(batch):
    """All that a batch holds, in a form that compares."""
    columns = [(n, (v.dtype, v.shape, v.tolist()) if isinstance(v, torch.Tensor) else v) for n, v in batch.items()]
    return columns, batch.ids.tolist(), batch.lengths.tolist(), batch.mask.tolist()


def check_epoch(loader, records):
    """Each record comes once, with its own values and the right padding. Returns the share of padding."""
    vocab, ids, tokens, cells = getattr(loader.dataset, "dataset", loader.dataset).vocab, [], 0, 0
    for batch in loader:
        ids += batch.ids.tolist()
        tokens, cells = tokens + int(batch.lengths.sum()), cells + batch.mask.numel()
        for name, column in batch.items():
            assert column.dtype == torch.int64
            words = vocab[name].words if name in vocab else None
            for row, id, length in zip(column.tolist(), batch.ids.tolist(), batch.lengths.tolist(), strict=True):
                values = [words[code] for code in row[:length]] if words else row[:length]
                assert values == records[id][name]
                assert set(row[length:]) <= {-100 if name == "tag" else 0}
    assert sorted(ids) == list(range(len(records)))
    return 1 - tokens / cells

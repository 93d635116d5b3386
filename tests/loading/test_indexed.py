"""The map-style view of a dataset."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

from shardio import ShardDataset, UsageError, mix, select, split
from tests.loading.draws import add_draw
from tests.loading.ways import check_epoch
from tests.support import sentences, write


@pytest.mark.parametrize(
    "data",
    [
        lambda path: path,
        lambda path: split(path, 0.7, 0.3)[1],
        lambda path: mix([select(path, [1, 900]), path], [1, 99]),
    ],
)
def test_it_has_the_examples_of_a_pass_in_stored_order(shards, data):
    dataset = ShardDataset(data(shards), shuffle=False, chars=3, raw="tag")
    indexed = pickle.loads(pickle.dumps(dataset.indexed()))
    described = [(example, example.id, example.source) for example in dataset]
    assert [(example, example.id, example.source) for example in indexed] == described
    assert len(indexed) == len(described) and indexed[np.int64(-1)] == described[-1][0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffling_data_loader_pads_it(shards, records, workers):
    dataset = ShardDataset(shards, batch_size=7, rank=1, world_size=4)
    loader = DataLoader(dataset.indexed(), batch_size=50, shuffle=True, num_workers=workers)
    assert len(loader) == 20
    loader.dataset.vocab = dataset.vocab
    check_epoch(loader, records)


def test_samplers_and_torch_subsets_take_it(shards):
    indexed = ShardDataset(shards).indexed()
    sampler = WeightedRandomSampler(torch.arange(1000) == 77, 3)
    assert next(iter(DataLoader(indexed, batch_size=3, sampler=sampler))).ids.tolist() == [77] * 3
    assert next(iter(DataLoader(Subset(indexed, [900, 2]), batch_size=2))).ids.tolist() == [900, 2]


def test_examples_share_nothing_and_keep_what_is_missing(tmp_path):
    records = [{"token": [1], "meta": {"seen": []}, "weight": 1}, {"token": None, "weight": 0.5}]
    indexed = ShardDataset(write(tmp_path / "data", records)).indexed()
    first, again = indexed.__getitems__([0, 0])
    first["meta"]["seen"].append(1)
    first["token"].append(2)
    assert [again, indexed[0], indexed[1]] == [records[0], *records]


def test_a_transform_draws_anew_until_the_epoch_is_set(shards):
    dataset = ShardDataset(shards, transform=add_draw, shuffle=False)
    indexed = dataset.indexed()
    assert indexed[5] != indexed[5]
    dataset.set_epoch(4)

    assert indexed[5] == list(dataset)[5]


def test_it_keeps_a_bounded_number_of_blocks(tmp_path):
    path = write(tmp_path / "data", sentences(4000), shard_size="10KB")

    def kept(memory_cache):
        indexed = ShardDataset(path, columns="token_idx", memory_cache=memory_cache).indexed()
        indexed[0]
        tracemalloc.start()
        indexed.__getitems__(range(0, 4000, 40))
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert kept("30KB") < kept(None) / 3


def test_what_cannot_be_indexed_is_refused(shards):
    with pytest.raises(UsageError, match="under max_tokens vary in size"):
        ShardDataset(shards, max_tokens=500).indexed()
    with pytest.raises(UsageError, match="leave out examples"):
        ShardDataset(mix([shards], examples=10)).indexed()
    with pytest.raises(IndexError, match="position 1000 is outside"):
        ShardDataset(shards).indexed()[1000]
    with pytest.raises(UsageError, match="position of one example"):
        ShardDataset(shards).indexed()[:3]

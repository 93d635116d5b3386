"""Mixing, padding and the sharing of work, on data large enough to have several windows."""

import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from shardio import Loader, ShardDataset, mix
from shardio.read.store import Store
from shardio.torch.background import PrefetchDepth
from tests.epochs.runs import loaders, seen, take
from tests.loading.test_loader import settled
from tests.support import cli, english_lengths, write

COUNT = 320_000


def write_lengths(path, lengths, labels):
    lines = (
        b'{"token_idx":[%s],"label":%d}\n' % (b",".join([b"7"] * n), x) for n, x in zip(lengths, labels, strict=True)
    )
    path.with_suffix(".jsonl").write_bytes(b"".join(lines))
    assert cli("write", path.with_suffix(".jsonl"), path).exit_code == 0
    return path


@pytest.fixture(scope="module")
def by_label(tmp_path_factory):
    return write_lengths(
        tmp_path_factory.mktemp("sorted") / "label", english_lengths(COUNT), np.arange(COUNT) * 8 // COUNT
    )


@pytest.fixture(scope="module")
def by_length(tmp_path_factory):
    return write_lengths(tmp_path_factory.mktemp("sorted") / "length", sorted(english_lengths(COUNT)), [0] * COUNT)


@pytest.fixture
def decoded(monkeypatch):
    """How often each block is decoded."""
    counts, decode = Counter(), Store.column
    monkeypatch.setattr(
        Store, "column", lambda store, blocks, *rest: counts.update(blocks.tolist()) or decode(store, blocks, *rest)
    )
    return counts


def shapes(ranks):
    """[rank, step, (rows, width)]"""
    return np.array([[batch["token_idx"].shape for batch in loader] for loader in ranks])


def slowest_over_mean(shapes):
    cells = shapes.prod(axis=2)
    return cells.max(axis=0).mean() / cells.mean()


def test_a_file_sorted_by_label_mixes_to_the_end(by_label):
    for loader in loaders(by_label, 4, batch_size=32, columns=["token_idx", "label"]):
        labels = [len(set(batch["label"].tolist())) for batch in loader]
        assert np.mean(labels) >= 7 and np.mean(labels[-len(labels) // 10 :]) >= 7


@pytest.mark.parametrize(("data", "most"), [("by_label", 1.05), ("by_length", 1.12)])
def test_widths_are_alike_in_a_step_and_random_over_steps(request, data, most):
    found = shapes(loaders(request.getfixturevalue(data), 4, batch_size=32))
    assert slowest_over_mean(found) <= most
    for widths in found[:, :, 1]:
        assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.15


def test_widths_are_random_over_steps_with_several_lanes_on_a_rank(by_label):
    widths = shapes(loaders(by_label, 1, batch_size=32))[0, :, 1]
    assert max(abs(np.corrcoef(widths[lag:], widths[:-lag])[0, 1]) for lag in range(1, 9)) < 0.05


def test_ranks_that_share_a_window_get_like_widths(tmp_path):
    path = write_lengths(tmp_path / "data", [8, 512] * 800, [0] * 1600)
    assert slowest_over_mean(shapes(loaders(path, 4, batch_size=8))) == 1


@pytest.mark.parametrize("options", [{"batch_size": 32}, {"max_tokens": 512}])
def test_each_block_is_decoded_by_about_one_rank_also_after_a_resume(by_label, decoded, options):
    ranks = loaders(by_label, 4, window=20_000, **options)
    assert sorted(seen(list(map(take, ranks)))) == list(range(COUNT))
    assert decoded.total() <= 1.1 * len(decoded)

    take(ranks[0], 10)
    state = ranks[0].state_dict()
    decoded.clear()
    resumed = loaders(by_label, 3, window=20_000, **options)
    for loader in resumed:
        loader.load_state_dict(state)
    found = shapes(resumed)
    assert decoded.total() <= 1.25 * len(decoded)
    assert slowest_over_mean(found) <= 1.15


def test_resuming_decodes_only_the_windows_that_it_lands_in(by_label, decoded):
    (loader,) = loaders(by_label, 1, batch_size=32, window=8000)
    take(loader, 9000)
    blocks = len(decoded)
    loader.load_state_dict(loader.state_dict())
    decoded.clear()
    assert len(take(loader)) == 1000 and decoded.total() < blocks / 4


@pytest.mark.parametrize("options", [{"batch_size": 10}, {"max_tokens": 100}])
def test_ranks_read_other_examples_and_form_other_batches_each_epoch(tmp_path, options):
    path = write(tmp_path / "data", ({"token_idx": [1] * (1 + n % 5)} for n in range(1000)), shard_size="1KB")
    loader = loaders(path, 2, window=250, **options)[0]
    epochs = [{frozenset(ids) for ids, _ in take(loader)} for _ in range(12)]
    assert not epochs[0] & epochs[1]
    assert len(set().union(*(batch for epoch in epochs for batch in epoch))) > 950


def test_long_examples_of_unique_lengths_get_new_batch_mates(tmp_path):
    (loader,) = loaders(write_lengths(tmp_path / "data", range(1000, 1400), [0] * 400), 1, batch_size=8)
    first, second = ({frozenset(ids) for ids, _ in take(loader)} for _ in range(2))
    assert len(first & second) <= 2 and loader.stats()["padding"] < 0.02


def test_drop_last_drops_examples_of_any_length(shards, records):
    (loader,) = loaders(shards, 1, batch_size=300, drop_last=True)
    dropped = [set(range(1000)) - set(seen([take(loader)])) for _ in range(2)]
    assert len(dropped[0]) == 100 and len(dropped[0] & dropped[1]) < 30
    assert 13 < np.mean([len(records[id]["token"]) for id in dropped[0]]) < 20


@pytest.mark.parametrize("lanes", [1, 2])
def test_the_first_batch_decodes_only_the_blocks_of_its_examples(by_label, decoded, lanes):
    dataset = ShardDataset(by_label, columns="token_idx", batch_size=8, lanes=lanes)
    batches = iter(Loader(dataset, workers=0))
    ids = next(batches).ids.tolist()
    assert 1 < decoded.total() <= 8
    assert sorted(ids + [number for batch in batches for number in batch.ids.tolist()]) == list(range(COUNT))


def peak_memory(path, **options):
    loader = Loader(ShardDataset(path, **options), workers=0)
    tracemalloc.start()
    try:
        assert sum(batch.size for batch in loader) == len(loader.dataset)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_window_not_the_data(by_label):
    assert peak_memory(by_label, batch_size=32, window=4000) < peak_memory(by_label, batch_size=32, window=COUNT) / 8


@pytest.mark.parametrize("shuffle", [True, False])
def test_memory_is_bounded_in_bytes_where_long_examples_lie_together(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr("shardio.plan.layout._WINDOW_BYTES", 200_000)
    monkeypatch.setattr("shardio.plan.layout._RANK_BYTES", 400_000)
    path = write_lengths(tmp_path / "data", [2] * 60_000 + [20_000] * 200, [0] * 60_200)
    options = {"max_tokens": 20_000, "shuffle": shuffle}
    assert peak_memory(path, **options) < peak_memory(path, window=60_200, **options) / 3


def test_long_examples_that_a_mixture_repeats_among_short_ones_are_held_once(tmp_path):
    short = write_lengths(tmp_path / "short", [2] * 8_000, [0] * 8_000)
    long = write_lengths(tmp_path / "long", [20_000] * 2, [0] * 2)
    bytes_of_all_copies = 2_000 * 20_000
    assert peak_memory(mix([short, long], [0.75, 0.25]), batch_size=2, window=8_000) < bytes_of_all_copies / 8


def test_prefetching_counts_the_windows_that_a_rank_shares_with_others(by_label, decoded, monkeypatch):
    monkeypatch.setattr("shardio.torch.loader._AUTO_DEPTH", PrefetchDepth(16384, 16384, most_bytes=500_000))
    dataset = ShardDataset(by_label, columns="token_idx", batch_size=8, window=10_000, lanes=1, rank=0, world_size=32)
    with Loader(dataset) as loader:
        batches = iter(loader)
        next(batches)
        early = settled(lambda: len(decoded))
        assert len(list(batches)) == len(loader) - 1 and early < len(decoded) / 4


def test_a_pickled_dataset_is_small(by_label):
    dataset = ShardDataset(by_label, batch_size=32)
    next(iter(Loader(dataset)))
    assert len(pickle.dumps(dataset)) < 10_000

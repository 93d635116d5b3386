"""The promises of an epoch, over random datasets and options."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from shardio import Collate, ShardDataset
from tests.epochs.runs import loaders, seen, take
from tests.support import english_lengths, sentence, write

pytestmark = pytest.mark.filterwarnings("ignore:drop_last leaves no batches")
SIZES = [1, 2, 3, 5, 17, 64, 203, 600]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Lengths and folder, for each size in one block and in many small shards."""
    made = []
    for size in SIZES:
        for shard_size in ("64MB", "1KB"):
            lengths = english_lengths(size, seed=size)
            lengths[size // 2 :: 41] = [0] * len(lengths[size // 2 :: 41])
            path = tmp_path_factory.mktemp("promises") / "data"
            made.append((lengths, write(path, map(sentence, range(size), lengths), shard_size=shard_size)))
    return made.__getitem__  # hypothesis would print a whole list with every failure


which = st.integers(0, 2 * len(SIZES) - 1)
worlds = st.sampled_from([1, 2, 3, 4, 6])
common = {
    "window": st.sampled_from([None, 1, 7, 20, 50]),
    "seed": st.integers(-2, 3),
    "bucket": st.booleans(),
    "shuffle": st.sampled_from([True, True, True, False]),
}
fixed = st.fixed_dictionaries({"batch_size": st.sampled_from([1, 2, 4, 7, 24]), **common})
budget = st.fixed_dictionaries(
    {"max_tokens": st.sampled_from([20, 64, 300]), "overlong": st.sampled_from(["alone", "truncate"]), **common}
)
lanes = st.sampled_from([None, None, 1, 3, 8])


@settings(max_examples=120)
@given(which, worlds, fixed | budget, lanes, st.booleans())
def test_each_example_once_in_equal_steps_of_known_number(corpora, index, world, options, lanes, drop_last):
    lengths, path = corpora(index)
    ranks = loaders(path, world, lanes=lanes, drop_last=drop_last, **options)
    steps = len(ranks[0])
    for _ in range(2):
        batches = [list(loader) for loader in ranks]
        assert [len(loader) for loader in ranks] == [len(own) for own in batches] == [steps] * world
        everything = [batch for own in batches for batch in own]
        ids = Counter(id for batch in everything for id in batch.ids[~batch.filler].tolist())
        fillers = sum(bool(batch.filler.any()) for batch in everything)
        if drop_last:
            assert set(ids.values()) <= {1} and not fillers
            if size := options.get("batch_size"):
                assert steps == len(lengths) // (size * world) and {b.size for b in everything} <= {size}
        else:
            assert ids == Counter(range(len(lengths)))
            assert fillers == max(0, steps * world - len(lengths)) < world
        limit = options["max_tokens"] if options.get("overlong") == "truncate" else 999
        for batch in everything:
            tokens = batch["token_idx"]
            for row, id in zip(tokens.tolist(), batch.ids.tolist(), strict=True):
                wanted = sentence(id, min(lengths[id], limit))["token_idx"]
                assert row == wanted + [0] * (len(row) - len(wanted))
            assert 0 < batch.size <= options.get("batch_size", 999)
            assert tokens.numel() <= options.get("max_tokens", 9999) or (batch.size, limit) == (1, 999)
            if options["shuffle"]:
                assert batch.lengths.tolist() == sorted(batch.lengths.tolist(), reverse=True)
        if not options["shuffle"] and world == 1:
            assert [id for batch in everything for id in batch.ids.tolist()] == list(range(len(ids)))


@settings(max_examples=40)
@given(which, worlds, fixed | budget, st.sampled_from([1, 2, 3, 5]))
def test_order_on_a_rank_does_not_depend_on_workers(corpora, index, world, options, workers):
    path = corpora(index)[1]
    assert list(map(take, loaders(path, world, workers, **options))) == list(map(take, loaders(path, world, **options)))


@settings(max_examples=40)
@given(which, st.sampled_from([2, 3, 4]), fixed | budget, st.sampled_from([1, 2, 5, 8]))
def test_given_lanes_fix_the_global_order(corpora, index, world, options, lanes):
    path = corpora(index)[1]
    alone = take(loaders(path, 1, lanes=lanes, **options)[0])
    steps = list(zip(*map(take, loaders(path, world, lanes=lanes, **options)), strict=True))
    together = [ids for step in steps[:-1] for ids, _ in step]
    # Earlier batches lend examples only to a last step that has too few for the ranks.
    lent = set(seen([steps[-1]])) if len(seen([alone[len(together) :]])) < world else set()
    assert together == [[id for id in ids if id not in lent] for ids, _ in alone[: len(together)]]


@settings(max_examples=60)
@given(which, worlds, fixed, st.booleans(), st.sampled_from([1, 5, 24, 100]))
def test_dataloader_forms_keep_ranks_in_step(corpora, index, world, options, told, other_size):
    lengths, path = corpora(index)
    size = options["batch_size"] if told else other_size
    options = options | {"batch_size": size if told else None}
    datasets = [ShardDataset(path, columns=["token_idx"], rank=r, world_size=world, **options) for r in range(world)]
    ranks = [take(DataLoader(dataset, batch_size=size, collate_fn=Collate())) for dataset in datasets]
    assert len({tuple(len(ids) for ids, _ in rank) for rank in ranks}) == 1
    assert len(ranks[0]) == len(DataLoader(datasets[0], batch_size=size))
    assert sum(len(ids) for ids, _ in ranks[-1]) == len(datasets[-1])
    assert sorted(seen(ranks)) == list(range(len(lengths)))
    assert sum(sum(filler) for rank in ranks for _, filler in rank) == -len(lengths) % world


@settings(max_examples=100)
@given(which, fixed | budget, lanes, st.lists(st.tuples(worlds, st.floats(0, 1)), min_size=1, max_size=3), worlds)
def test_resuming_on_other_ranks_delivers_the_rest_once(corpora, index, options, lanes, stops, last_world):
    lengths, path = corpora(index)
    state, delivered = None, []
    for world, share in [*stops, (last_world, None)]:
        ranks = loaders(path, world, workers=world % 3, lanes=lanes, **options)
        for loader in ranks:
            if state:
                loader.load_state_dict(state)
            loader.set_epoch(2)
        taken = [take(loader, None if share is None else int(share * len(loader) * 0.6)) for loader in ranks]
        assert len(set(map(len, taken))) == 1
        assert sum(any(filler) for rank in taken for _, filler in rank) < world
        delivered += seen(taken)
        (text,) = {json.dumps(loader.state_dict()) for loader in ranks}
        state = json.loads(text)
        assert len(text) < 600
    assert sorted(delivered) == list(range(len(lengths)))


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("options", [{"batch_size": 7}, {"max_tokens": 150}, {"batch_size": 7, "drop_last": True}])
def test_resuming_after_every_step_gives_the_whole_tail(corpora, world, options):
    path = corpora(13)[1]
    options = options | {"window": 20}
    for rank, loader in enumerate(loaders(path, world, workers=2, **options)):
        states, batches = [loader.state_dict()], []
        for _ in range(2):
            for batch in loader:
                batches.append((batch.ids.tolist(), batch.filler.tolist()))
                states.append(loader.state_dict())
        for done, state in enumerate(states[: len(loader) + 2]):
            resumed = loaders(path, world, workers=done % 3, **options)[rank]
            resumed.load_state_dict(state)
            tail = take(resumed)
            tail += take(resumed) if done < len(loader) else []
            assert tail == batches[done:]


def test_an_epoch_is_a_function_of_seed_and_epoch_as_a_pair(shards):
    def order(seed, epoch):
        (loader,) = loaders(shards, 1, batch_size=8, seed=seed)
        loader.set_epoch(epoch)
        return tuple(seen([take(loader)]))

    assert order(1, 2) == order(np.int64(1), 2)
    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9

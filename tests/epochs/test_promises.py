"""The promises of an epoch, over random options and datasets, parts of datasets and mixtures."""

import json
from collections import Counter
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from shardio import Collate, ShardDataset, head, mix, select, split
from tests.epochs.runs import SOURCE, keys, loaders, real_ids, seen, take
from tests.support import english_lengths, sentence, write

pytestmark = pytest.mark.filterwarnings("ignore:drop_last leaves no batches")
SIZES = [1, 2, 3, 5, 17, 64, 203, 600]


class Case(NamedTuple):
    data: object
    lengths: dict  # of every example that may come, by key
    size: int  # of an epoch

    def wanted(self, epoch, options):
        """An epoch's examples. Which of a mixture's come once more than others is the same for all plans."""
        if self.size == len(self.lengths):
            return sorted(self.lengths)
        kind = {key: options[key] for key in ("max_tokens", "pack_to", "overlong", "shuffle") if key in options}
        (loader,) = loaders(self.data, 1, **kind, **({} if "max_tokens" in kind else {"batch_size": 50}))
        loader.set_epoch(epoch)
        found = sorted(seen([take(loader)]))
        assert len(found) == self.size and set(found) == set(self.lengths)
        return found


def part_of(data, lengths):
    ids = [example.id for example in ShardDataset(data, shuffle=False)]
    return Case(data, {id: lengths[id] for id in ids}, len(ids))


def mixture_of(cases, weights, size):
    lengths = {source * SOURCE + id: n for source, case in enumerate(cases) for id, n in case.lengths.items()}
    return Case(mix([case.data for case in cases], weights), lengths, size)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Each size in one block and in many small shards, and then parts and mixtures of those."""
    made = []
    for size in SIZES:
        for shard_size in ("64MB", "1KB"):
            lengths = english_lengths(size, seed=size)
            lengths[size // 2 :: 41] = [0] * len(lengths[size // 2 :: 41])
            path = tmp_path_factory.mktemp("promises") / "data"
            write(path, map(sentence, range(size), lengths), shard_size=shard_size)
            made.append(Case(path, dict(enumerate(lengths)), size))
    path, lengths, _ = made[15]
    made += [part_of(data, lengths) for data in (*split(path, 0.6, 0.35, 0.05), head(path, 77))]
    made.append(mixture_of([made[13], made[4], made[17]], None, 203 + 3 + 210))
    made.append(mixture_of([made[11], made[19], made[7]], [2, 1, 1], 4 * 77))
    made.append(mixture_of([made[0], made[2]], [5, 1], 12))
    made.append(part_of(select(path, np.array(list(lengths.values())) % 3 == 0), lengths))
    made.append(part_of(select(made[16].data, list(made[16].lengths)[5:90]), lengths))
    return made.__getitem__  # hypothesis would print a whole list with every failure


PART, MIXTURE, SELECTION = 17, 21, 23
which = st.integers(0, 15) | st.integers(16, 24)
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
packed = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([1, 2, 5]),
        "pack_to": st.sampled_from([20, 64, 200]),
        "overlong": st.just("truncate"),
        **common,
    }
)
lanes = st.sampled_from([None, None, 1, 3, 8])


@settings(max_examples=120)
@given(which, worlds, fixed | budget | packed, lanes, st.booleans())
def test_each_example_once_in_equal_steps_of_known_number(corpora, index, world, options, lanes, drop_last):
    case = corpora(index)
    ranks = loaders(case.data, world, lanes=lanes, drop_last=drop_last, **options)
    steps, pack_to = len(ranks[0]), options.get("pack_to")
    for epoch in range(2):
        batches = [list(loader) for loader in ranks]
        assert [len(loader) for loader in ranks] == [len(own) for own in batches] == [steps] * world
        everything = [batch for own in batches for batch in own]
        ids, wanted = (
            Counter(id for batch in everything for id in real_ids(batch)),
            Counter(case.wanted(epoch, options)),
        )
        fillers = sum(bool(batch.filler.any()) for batch in everything)
        if drop_last:
            assert ids <= wanted and not fillers
            if (size := options.get("batch_size")) and not pack_to:
                assert steps == case.size // (size * world) and {b.size for b in everything} <= {size}
        else:
            assert ids == wanted
            assert fillers == max(0, steps * world - case.size) < world
        limit = pack_to or options["max_tokens"] if options.get("overlong") == "truncate" else 999
        for batch in everything:
            tokens = batch["token_idx"]
            rows = [sentence(key % SOURCE, min(case.lengths[key], limit))["token_idx"] for key in keys(batch).tolist()]
            assert 0 < len(tokens) <= options.get("batch_size", 999)
            if pack_to:
                assert tokens.shape[1] == pack_to and torch.equal(tokens > 0, batch.segment_ids > 0)
                assert [tokens[batch.segment_ids == n + 1].tolist() for n in range(batch.size)] == rows
                continue
            assert tokens.tolist() == [row + [0] * (tokens.shape[1] - len(row)) for row in rows]
            assert tokens.numel() <= options.get("max_tokens", 9999) or (batch.size, limit) == (1, 999)
            if options["shuffle"]:
                assert batch.lengths.tolist() == sorted(batch.lengths.tolist(), reverse=True)
        if not options["shuffle"] and world == 1 and case.size == len(case.lengths):
            assert [id for batch in everything for id in real_ids(batch)] == sorted(case.lengths)[: len(ids)]


@settings(max_examples=40)
@given(which, worlds, fixed | budget | packed, st.sampled_from([1, 2, 3, 5]))
def test_order_on_a_rank_does_not_depend_on_workers(corpora, index, world, options, workers):
    path = corpora(index).data
    assert list(map(take, loaders(path, world, workers, **options))) == list(map(take, loaders(path, world, **options)))


@settings(max_examples=40)
@given(which, st.sampled_from([2, 3, 4]), fixed | budget | packed, st.sampled_from([1, 2, 5, 8]))
def test_given_lanes_fix_the_global_order(corpora, index, world, options, lanes):
    path = corpora(index).data
    alone = take(loaders(path, 1, lanes=lanes, **options)[0])
    steps = list(zip(*map(take, loaders(path, world, lanes=lanes, **options)), strict=True))
    together = [ids for step in steps[:-1] for ids, _ in step]
    # Earlier batches lend examples only to a last step that has too few for the ranks.
    lends = len(seen([alone[len(together) :]])) < world
    for ids, (whole, _) in zip(together, alone, strict=False):
        assert ids == whole or (lends and Counter(ids) < Counter(whole) <= Counter(ids + seen([steps[-1]])))


@pytest.mark.filterwarnings("ignore:the dataset does not know")
@settings(max_examples=60)
@given(which, worlds, fixed, st.booleans(), st.sampled_from([1, 5, 24, 100]))
def test_dataloader_forms_keep_ranks_in_step(corpora, index, world, options, told, other_size):
    case = corpora(index)
    path = case.data
    size = options["batch_size"] if told else other_size
    options = options | {"batch_size": size if told else None}
    datasets = [ShardDataset(path, columns=["token_idx"], rank=r, world_size=world, **options) for r in range(world)]
    ranks = [take(DataLoader(dataset, batch_size=size, collate_fn=Collate())) for dataset in datasets]
    assert len({tuple(len(ids) for ids, _ in rank) for rank in ranks}) == 1
    assert len(ranks[0]) == len(DataLoader(datasets[0], batch_size=size))
    assert sum(len(ids) for ids, _ in ranks[-1]) == len(datasets[-1])
    assert sorted(seen(ranks)) == case.wanted(0, options)
    assert sum(sum(filler) for rank in ranks for _, filler in rank) == -case.size % world


@settings(max_examples=100)
@given(
    which, fixed | budget | packed, lanes, st.lists(st.tuples(worlds, st.floats(0, 1)), min_size=1, max_size=3), worlds
)
def test_resuming_on_other_ranks_delivers_the_rest_once(corpora, index, options, lanes, stops, last_world):
    case = corpora(index)
    path = case.data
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
    assert sorted(delivered) == case.wanted(2, options)


sizes = st.fixed_dictionaries({"batch_size": st.sampled_from([1, 3, 8, 24])}) | st.fixed_dictionaries(
    {"max_tokens": st.sampled_from([20, 64, 300]), "overlong": st.sampled_from(["alone", "truncate"])}
)


@pytest.mark.integration
@settings(max_examples=150)
@given(
    which,
    st.fixed_dictionaries({**common, "lanes": lanes, "drop_last": st.sampled_from([False, False, True])}),
    st.sampled_from([{}, {}, {"pack_to": 40, "overlong": "truncate"}]),
    st.lists(st.tuples(worlds, sizes, st.floats(0, 1)), min_size=2, max_size=5),
)
def test_resuming_with_other_batches_delivers_the_rest_once(corpora, index, options, packing, periods):
    case = corpora(index)
    state, delivered, wanted = None, [], None
    for number, (world, size, share) in enumerate(periods):
        size = {"batch_size": size.get("batch_size", 2), **packing} if packing else size
        ranks = loaders(case.data, world, **size, **options)
        for loader in ranks:
            if state:
                loader.load_state_dict(state, strict=False)
            loader.set_epoch(2)
        steps = None if number == len(periods) - 1 else int(share * len(ranks[0]) * 0.5)
        batches = [list(islice(loader, steps)) for loader in ranks]
        assert len(set(map(len, batches))) == 1
        for batch in chain.from_iterable(batches):
            delivered += real_ids(batch)
            tokens = batch["token_idx"]
            assert len(tokens) <= size.get("batch_size", 999)
            assert tokens.numel() <= size.get("max_tokens", 9999) or (batch.size, size["overlong"]) == (1, "alone")
            if options["drop_last"] and not packing:
                assert batch.size == size.get("batch_size", batch.size)
        if wanted is None and (
            steps is None or any(batches)
        ):  # The first period with steps decides a mixture's sample.
            wanted = case.wanted(2, size | options)
        (text,) = {json.dumps(loader.state_dict()) for loader in ranks}
        state = json.loads(text)
        assert len(text) < 600 + 100 * number
    if options["drop_last"]:
        assert Counter(delivered) <= Counter(wanted)
    else:
        assert sorted(delivered) == wanted


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize(
    ("index", "options"),
    [
        (13, {"batch_size": 7}),
        (13, {"max_tokens": 150}),
        (13, {"batch_size": 7, "drop_last": True}),
        (13, {"batch_size": 2, "pack_to": 150}),
        (PART, {"batch_size": 16}),
        (SELECTION, {"max_tokens": 400}),
        (MIXTURE, {"batch_size": 24}),
        (MIXTURE, {"batch_size": 3, "pack_to": 150}),
    ],
)
def test_resuming_after_every_step_gives_the_whole_tail(corpora, world, index, options):
    path = corpora(index).data
    options = options | {"window": 20}
    for rank, loader in enumerate(loaders(path, world, workers=2, **options)):
        states, batches = [loader.state_dict()], []
        for _ in range(2):
            for batch in loader:
                batches.append((keys(batch).tolist(), batch.filler.tolist()))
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

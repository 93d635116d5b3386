"""Subsets from `split`, `head` and `select`."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio import Collate, Loader, ShardDataset, ShardError, ShardReader, UsageError, head, select, split
from tests.loading.ways import WAYS, load
from tests.support import files, sentence, sentences, write


def ids(data):
    return [
        id
        for b in Loader(ShardDataset(data, columns="tag_idx", batch_size=500, shuffle=False))
        for id in b.ids.tolist()
    ]


@settings(max_examples=20)
@given(st.lists(st.integers(1, 100), min_size=2, max_size=4), st.integers(-5, 5))
def test_parts_are_disjoint_whole_and_of_their_shares(shards, weights, seed):
    shares = [weight / sum(weights) for weight in weights]
    parts = list(map(ids, split(shards, *shares, seed=seed)))
    assert sorted(id for part in parts for id in part) == list(range(1000))
    assert all(abs(len(part) - 1000 * share) < 3 for part, share in zip(parts, shares, strict=True))


def test_a_split_follows_its_own_seed_alone_and_rewrites_nothing(shards):
    before, (train, valid) = files(shards), split(shards, 0.9, 0.1)
    held = ids(valid)
    assert len(held) == 100 and len({id % 10 for id in held}) == 10
    assert len(set(held) & set(ids(split(shards, 0.9, 0.1, seed=1)[1]))) < 25
    assert held == ids(split(shards, 0.1, 0.9)[0])
    for seed in range(2):
        dataset = ShardDataset(train, seed=seed)
        assert len(dataset) == 900 and not {example.id for _ in range(2) for example in dataset} & set(held)
    assert files(shards) == before


def test_held_out_examples_stay_so_when_the_data_grows_or_is_stored_otherwise(shards, records, tmp_path):
    grown = write(shutil.copytree(shards, tmp_path / "grown"), records[:55], append=True)
    held = ids(split(shards, 0.9, 0.1)[1])
    assert ids(split(grown, 0.9, 0.1)[1])[:100] == held == ids(split(write(tmp_path / "one", records), 0.9, 0.1)[1])


def test_a_split_keeps_its_meaning(shards):
    """A model must never be scored on its training data because a release drew other numbers."""
    assert ids(split(shards, 0.9, 0.1)[1])[:5] == [2, 18, 20, 38, 47]


def test_head_and_split_compose(shards):
    assert (
        ids(head(shards, 5)) == [0, 1, 2, 3, 4] and ids(head(shards, 0)) == [] and len(ids(head(shards, 10**9))) == 1000
    )
    train = split(shards, 0.5, 0.5)[0]
    assert ids(head(train, 130)) == ids(train)[:130]
    first, second = map(ids, split(train, 0.5, 0.5))
    assert sorted(first + second) == ids(train) and len(first) == 250


@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_a_parts_own_records(shards, records, way):
    valid, found = split(shards, 0.8, 0.2)[1], []
    for batch in load(way, valid, 24, workers=2):
        found += batch.ids.tolist()
        assert batch["token_idx"][batch.mask].tolist() == [v for id in batch.ids for v in records[id]["token_idx"]]
    assert sorted(found) == ids(valid)


def test_figures_and_limits_are_those_of_the_part(tmp_path):
    path = write(tmp_path / "data", map(sentence, range(5), [2, 4, 6, 8, 500]))
    assert ShardDataset(head(path, 4), batch_size=2).tokens_per_batch == 10
    assert len(list(Loader(ShardDataset(head(path, 4), batch_size=2), collate=Collate(pad_to=[8])))) == 2
    with pytest.raises(ShardError, match=r"1 example.*longest has 8"):
        ShardDataset(head(path, 4), max_tokens=7)


def test_a_state_of_another_part_is_refused(shards):
    parts = [*split(shards, 0.5, 0.5), split(shards, 0.5, 0.5, seed=1)[0], head(shards, 500), shards]
    first, *others = (Loader(ShardDataset(part, batch_size=8)) for part in parts)
    for other in others:
        with pytest.raises(ShardError, match="dataset is"):
            other.load_state_dict(first.state_dict())


@pytest.mark.parametrize("shares", [(), (0.1,), (0.5, 0.6), (90, 10), (1, 0), ([0.9, 0.1],), (float("nan"), 0.5)])
def test_bad_shares_are_refused(shards, shares):
    with pytest.raises(ShardError, match="add up to 1"):
        split(shards, *shares)


@pytest.mark.parametrize("form", [list, set, tuple, np.array, torch.tensor, iter, lambda ids: np.array(ids, np.uint16)])
def test_select_takes_stored_positions_in_any_form(shards, records, form):
    chosen = select(shards, form([999, 3, 500, 4]))
    assert len(chosen) == 4 and chosen == select(shards, [3, 4, 500, 999])
    assert list(ShardReader(chosen)) == [records[id] for id in (3, 4, 500, 999)]
    assert sorted(example.id for example in ShardDataset(chosen)) == [3, 4, 500, 999]


def test_a_mask_covers_the_examples_of_its_source_and_ids_are_stored_positions(shards, records):
    part = split(shards, 0.5, 0.5)[0]
    reader = ShardReader(part)
    assert reader.ids.tolist() == [example.id for example in ShardDataset(part, shuffle=False)]
    assert reader.lengths.tolist() == [len(records[id]["token"]) for id in reader.ids]
    assert reader[[-1, 0, 77]] == [records[id] for id in reader.ids[[-1, 0, 77]]]
    is_short = reader.lengths < 9
    assert select(part, is_short) == select(part, reader.ids[is_short]) == select(part, is_short.tolist())
    short_ids = reader.ids[is_short].tolist()
    assert ShardReader(select(part, is_short)).ids.tolist() == short_ids
    assert ShardReader(head(select(part, is_short), 5))[:] == [records[id] for id in short_ids[:5]]


def test_an_empty_selection_has_no_examples(shards):
    nothing = select(shards, [])
    assert len(nothing) == 0 and list(ShardReader(nothing)) == [] and ShardReader(nothing).lengths.tolist() == []
    assert list(Loader(ShardDataset(nothing, batch_size=4))) == []


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 1000], "no example with the id 1000"),
        ([-1], "no example with the id -1"),
        ([0, 1, 1, 0], "0, 1 more than once"),
        ([True, False], "the mask has 2 entries, but .* has 1,000 examples"),
        ([0.5], "not float64"),
        ([[1, 2]], r"shape \[1, 2\]"),
        ([[1, 2], [3]], "flat list"),
        (7, "not 7"),
    ],
)
def test_select_refuses_what_names_no_set_of_examples(shards, ids, message):
    with pytest.raises(UsageError, match=message):
        select(shards, ids)


def test_select_refuses_an_id_outside_its_subset_and_a_dataset_that_shrank(tmp_path):
    path = write(tmp_path / "data", sentences(20))
    with pytest.raises(UsageError, match="the first 5> has no example with the id 5"):
        select(head(path, 5), [4, 5])
    chosen = select(path, [2, 19])
    write(path, sentences(10), overwrite=True)
    with pytest.raises(UsageError, match="has lost examples"):
        ShardDataset(chosen)


def test_a_state_of_another_selection_is_refused(shards):
    first, second = (Loader(ShardDataset(select(shards, ids), batch_size=2)) for ids in ([1, 2, 3], [1, 2, 4]))
    with pytest.raises(UsageError, match="other data"):
        second.load_state_dict(first.state_dict())

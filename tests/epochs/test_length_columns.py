"""Budgets over several columns, and which columns truncation cuts."""

import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio import Collate, InputError, Loader, ShardDataset, ShardWarning, UsageError, select
from tests.epochs.runs import loaders, real_ids, seen, take
from tests.support import english_lengths, write

SIDES = ["src", "tgt"]
PAIRS = [
    {"src": [number * 1000 + 1 + i for i in range(src)], "tgt": [-number * 1000 - 101 - i for i in range(tgt)]}
    for number, (src, tgt) in enumerate(zip(english_lengths(300, 1), english_lengths(300, 2), strict=True))
]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write(tmp_path_factory.mktemp("pairs") / "data", PAIRS, shard_size="2KB")


@settings(max_examples=30)
@given(
    st.sampled_from([{"batch_size": 7}, {"max_tokens": 200}, {"max_tokens": 30, "overlong": "truncate"}]),
    st.fixed_dictionaries({"window": st.sampled_from([None, 40]), "shuffle": st.booleans(), "bucket": st.booleans()}),
    st.lists(st.integers(1, 4), min_size=2, max_size=2),
    st.sampled_from([range(300), range(3, 300, 4)]),
)
def test_the_promises_hold_over_several_length_columns(pairs, size, options, worlds, ids):
    options = {"columns": SIDES, "length_column": SIDES, **size, **options}
    limit = size["max_tokens"] if "overlong" in size else None
    ranks = loaders(select(pairs, ids), worlds[0], **options)
    batches = [list(loader) for loader in ranks]
    assert {len(own) for own in batches} == {len(ranks[0])}
    assert sorted(id for own in batches for batch in own for id in real_ids(batch)) == list(ids)
    for batch in batches[-1]:
        for side in SIDES:
            assert batch[side].numel() <= size.get("max_tokens", 9999)
            assert [row.tolist() for row in batch.unpad(side)] == [PAIRS[id][side][:limit] for id in batch.ids]

    before = seen([take(loader, len(loader) // 2) for loader in ranks])
    state = json.loads(json.dumps(ranks[0].state_dict()))
    ranks = loaders(select(pairs, ids), worlds[1], **options)
    for loader in ranks:
        loader.load_state_dict(state)
        loader.set_epoch(state["epoch"])
    assert sorted(before + seen(map(take, ranks))) == list(ids)


def test_a_column_of_tokens_that_the_budget_leaves_out_gets_a_warning(pairs):
    with pytest.warns(ShardWarning, match=r"longer in 'tgt'.*length_column=\['src', 'tgt'\]"):
        loader = Loader(ShardDataset(pairs, max_tokens=200))
    assert max(batch["tgt"].numel() for batch in loader) > 200


def test_unpad_must_be_told_which_side_its_values_follow(pairs):
    batch = next(iter(Loader(ShardDataset(pairs, batch_size=4, length_column=SIDES))))
    with pytest.raises(UsageError, match="several length columns"):
        batch.unpad(batch["src"] + 1)


def test_the_warning_names_an_example_that_keeps_a_column_from_being_truncated(tmp_path):
    records = [{"token": ["a"] * n, "head": [1] * (n + (n == 3))} for n in (2, 8, 3)]
    with pytest.warns(ShardWarning) as caught:
        ShardDataset(write(tmp_path / "data", records), max_tokens=5, overlong="truncate")
    assert f"Example 2 of {tmp_path / 'data'} has 4 items in 'head' for 3 tokens" in str(caught[-1].message)
    padded = write(tmp_path / "padded", [{"input_ids": [1] * n, "labels": [1] * 30} for n in (1, 2)])
    with pytest.warns(ShardWarning, match="longer in 'labels'"):
        ShardDataset(padded, max_tokens=40)


def test_each_length_column_is_held_to_the_budget(tmp_path):
    path = write(tmp_path / "data", [{"src": [1], "tgt": [1] * 9}, {"src": [1, 2], "tgt": [1]}])
    with pytest.raises(InputError, match="the longest has 9 tokens in 'tgt'"):
        ShardDataset(path, max_tokens=8, length_column=SIDES)
    with pytest.raises(UsageError, match="only one length_column"):
        ShardDataset(path, batch_size=2, pack_to=16, length_column=SIDES)
    longer = ShardDataset(path, max_tokens=18, length_column=SIDES, transform=lambda e, rng: e | {"tgt": [1] * 19})
    with pytest.raises(UsageError, match="over max_tokens=18"):
        list(Loader(longer))


@pytest.mark.parametrize("collate", [None, lambda examples: Collate()(examples)])
def test_truncation_cuts_a_column_in_all_examples_or_in_none(tmp_path, collate):
    records = [
        {"token": ["a"] * length, "embedding": [0.5] * 12, "target": ["b"] * target, "features": [1] * 12}
        | ({"heads": list(range(length))} if length != 11 else {})
        for length, target in [(12, 12), (11, 3), (3, 12), (20, 2)]
    ]
    path = write(tmp_path / "data", records)
    with pytest.warns(ShardWarning) as caught:
        dataset = ShardDataset(path, max_tokens=8, overlong="truncate", shuffle=False, chars=2)
    assert "longer in 'target', so" in str(caught[-1].message)
    batches = list(Loader(dataset, collate=collate))
    lengths = {name: [n for batch in batches for n in batch.lengths_of(name).tolist()] for name in dataset.columns}
    assert lengths == {
        "token": [8, 8, 3, 8],
        "heads": [8, 0, 3, 8],
        "chars": [8, 8, 3, 8],
        "embedding": [12] * 4,
        "features": [12] * 4,
        "target": [12, 3, 12, 2],
    }


def test_columns_whose_lengths_agree_only_in_sum_are_not_aligned(tmp_path):
    both_ways = [{"src": [1] * a, "tgt": [2] * b} for a, b in [(9, 2), (2, 9), (9, 9)]]
    with pytest.warns(ShardWarning):
        dataset = ShardDataset(write(tmp_path / "data", both_ways), max_tokens=4, overlong="truncate", shuffle=False)
    assert [n for batch in Loader(dataset) for n in batch.lengths_of("tgt").tolist()] == [2, 9, 9]


def test_truncation_says_what_it_drops(tmp_path):
    answers = [(4, 2), (10, 3), (10, 6), (12, 1), (12, 0)]
    chats = [{"input_ids": [5] * n, "labels": [-100] * (n - answer) + [5] * answer} for n, answer in answers]
    path = write(tmp_path / "data", chats)
    message = r"drops 20 of the 48 tokens in 'input_ids' \(41.7%\), from 4 example.*leaves 2 example\(s\) with no label"
    with pytest.warns(ShardWarning, match=message):
        ShardDataset(path, max_tokens=6, overlong="truncate")
    with pytest.warns(ShardWarning, match=r"drops 4 of the 14 tokens .* from 1 example\(s\)\. Under"):
        ShardDataset(select(path, np.array([0, 2])), batch_size=1, pack_to=6, overlong="truncate")
    with warnings.catch_warnings(action="error"):
        ShardDataset(path, max_tokens=12, overlong="truncate")

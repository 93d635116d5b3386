import copy
import os
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from shardio import Collate, Loader, ShardDataset, ShardError, ShardWarning
from tests.loading.ways import BARE, BATCHES, COLLATE, LOADER, WAYS, check_epoch, load, plain
from tests.support import files, write


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("workers", [0, 3])
def test_each_way_delivers_each_example_once(shards, records, way, workers):
    before = files(shards)
    loader = load(way, shards, 24, workers, window=200)
    assert check_epoch(loader, records) < 0.5
    assert len(loader) == sum(1 for _ in loader) == 42
    assert files(shards) == before


def test_ways_that_know_the_batch_size_give_the_same_batches_for_any_workers(shards):
    wanted = list(map(plain, load(LOADER, shards, 24, window=100)))
    for way, workers in [
        (COLLATE, 0),
        (COLLATE, 3),
        (COLLATE, 8),
        (BATCHES, 0),
        (BATCHES, 3),
        (BATCHES, 8),
        (LOADER, 3),
        (LOADER, 8),
        (LOADER, 1),
    ]:
        assert list(map(plain, load(way, shards, 24, workers, window=100))) == wanted


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("workers", [0, 3])
def test_without_shuffle_everything_comes_in_stored_order(shards, way, workers):
    batches = [batch.ids.tolist() for batch in load(way, shards, 7, workers, shuffle=False, window=100)]
    assert batches == [list(range(start, min(start + 7, 1000))) for start in range(0, 1000, 7)]


@pytest.mark.parametrize("way", [COLLATE, BATCHES, LOADER])
def test_drop_last_gives_full_batches_and_an_exact_len(shards, way):
    loader = load(way, shards, 24, 3, drop_last=True)
    assert [batch.size for batch in loader] == [24] * len(loader) == [24] * 41


@pytest.mark.parametrize("way", [BARE, LOADER])
def test_buckets_cut_the_padding(shards, records, way):
    assert check_epoch(load(way, shards, 8), records) < 0.06
    assert check_epoch(load(way, shards, 8, bucket=False), records) > 0.5


def collate_of_a_script(examples):
    assert all(isinstance(x, dict) and type(x["token_idx"]) is list for x in examples)
    examples.sort(key=lambda x: len(x["token_idx"]), reverse=True)
    return [pad_sequence([torch.tensor(x[name]) for x in examples], True) for name in ("token_idx", "tag_idx")]


def test_a_script_for_json_files_keeps_its_own_collate_function(shards, records):
    found = []
    for token, tag in DataLoader(ShardDataset(shards), batch_size=24, num_workers=2, collate_fn=collate_of_a_script):
        found += [(row[row > 0].tolist(), tags[row > 0].tolist()) for row, tags in zip(token, tag, strict=True)]
    assert sorted(found) == [(record["token_idx"], record["tag_idx"]) for record in records]


def test_columns_unpack_in_the_order_asked_for(shards, records):
    tag, token = next(iter(load(COLLATE, shards, 1, columns=["tag_idx", "token_idx"], shuffle=False)))
    assert [tag.tolist(), token.tolist()] == [[records[0]["tag_idx"]], [records[0]["token_idx"]]]


def test_examples_are_the_records_and_cross_from_workers(shards, records):
    dataset = ShardDataset(shards, raw=["token", "tag"])
    examples = sorted(DataLoader(dataset, batch_size=None, num_workers=2), key=lambda example: example.id)
    assert examples == records and not any(example.filler for example in examples)


def test_collate_warns_of_another_batch_size(shards):
    for size in (8, 32):
        with pytest.warns(ShardWarning, match=f"batch_size=24, but Collate got {size}"):
            next(iter(DataLoader(ShardDataset(shards, batch_size=24), batch_size=size, collate_fn=Collate())))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_copy_goes_on_from_the_same_epoch_by_itself(shards, duplicate):
    dataset = ShardDataset(shards)
    first = [example.id for example in dataset]
    twin = duplicate(dataset)
    assert [example.id for example in twin] == [example.id for example in dataset] != first


def test_a_dataset_survives_a_change_of_directory(shards, monkeypatch, tmp_path):
    monkeypatch.chdir(shards.parent)
    dataset = ShardDataset(shards.name)
    os.chdir(tmp_path)
    assert len(list(dataset)) == 1000


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_dataset_has_no_batches(tmp_path, way):
    loader = load(way, write(tmp_path / "data", []), 4)
    assert len(loader) == 0 and list(loader) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["tokn"]}, "no column 'tokn'; it has 'token', 'token_idx'"),
        ({"columns": []}, "columns is empty"),
        ({"columns": ["tag", "tag"]}, "twice"),
        ({"columns": ["tag"], "raw": ["token"]}, "raw names 'token'"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"batch_size": 2, "max_tokens": 500}, "not both"),
        ({"drop_last": True}, "drop_last needs batch_size"),
        ({"seed": None}, "seed must be"),
        ({"transform": 3}, "transform must be"),
        ({"length_column": "size"}, "no column 'size'"),
    ],
)
def test_bad_options_are_refused_at_once(shards, options, message):
    with pytest.raises(ShardError, match=message):
        ShardDataset(shards, **options)


def test_batches_need_a_size(shards):
    for make in (Loader, ShardDataset.batches):
        with pytest.raises(ShardError, match="needs batch_size or max_tokens"):
            make(ShardDataset(shards))


def lists(items):
    return st.none() | st.lists(items, max_size=4) | st.lists(items, min_size=31, max_size=70)


numbers = st.integers(0, 255) | st.integers(-(2**63), 2**63 - 1)
floats = st.floats(-1e30, 1e30)
record = st.fixed_dictionaries(
    {"token": st.lists(st.sampled_from("abc"), max_size=40), "number": numbers, "weight": floats | st.integers(0, 3)},
    optional={
        "ints": lists(numbers),
        "labels": lists(st.integers(0, 255)),
        "flags": lists(st.booleans()),
        "vectors": lists(st.tuples(floats, st.integers(0, 3))),
        "words": lists(st.text("xy", max_size=2)),
        "maybe": st.none() | st.integers(0, 5),
        "other": st.integers(0, 5) | st.text("xy", max_size=2) | st.lists(st.integers(0, 5), max_size=2),
    },
)
collates = st.builds(
    Collate,
    batch_first=st.booleans(),
    sort=st.booleans(),
    pad_to=st.sampled_from([None, 8, [4, 64]]),
    pad=st.sampled_from([None, 0, -1, 70000]),
)


@settings(max_examples=60)
@given(
    st.lists(record, min_size=1, max_size=12),
    collates,
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([[], ["token"]]),
)
@pytest.mark.filterwarnings("ignore:.* differ in length")
def test_the_tuned_path_equals_collating_examples(tmp_path_factory, records, collate, size, shuffle, raw):
    for each in records[::2]:
        each["tag"] = each["token"]
    path = write(tmp_path_factory.mktemp("any") / "data", records)
    options = {"collate": collate, "shuffle": shuffle, "raw": raw}
    wanted = list(map(plain, load(COLLATE, path, size, **options)))
    assert list(map(plain, load(LOADER, path, size, **options))) == wanted
    assert list(map(plain, load(LOADER, path, size, transform=lambda example, rng: example, **options))) == wanted


@pytest.mark.parametrize(
    ("workers", "context"), [(0, None), (2, "fork"), pytest.param(2, "spawn", marks=pytest.mark.integration)]
)
def test_a_data_loader_whose_batches_cut_across_the_plan_gets_one_warning(shards, workers, context):
    loader = DataLoader(ShardDataset(shards), 50, drop_last=True, num_workers=workers, multiprocessing_context=context)
    with pytest.warns(ShardWarning, match=r"ShardDataset\(batch_size=50\)") as caught:
        for _ in range(2):
            list(loader)
    (warning,) = [str(each.message) for each in caught if each.category is ShardWarning]
    assert ("each worker drops" in warning) == bool(workers)

"""Resuming with another size of batches, and going to any step. test_promises.py has the property tests."""

import json
from itertools import islice

import pytest

from shardio import Collate, Loader, ShardDataset, UsageError
from tests.epochs.runs import loaders, seen, take
from tests.loading.draws import add_draw
from tests.loading.ways import plain
from tests.support import ROOT, sentences, write


def state_after(path, steps, world=1, **options):
    loader = loaders(path, world, **options)[0]
    take(loader, steps)
    return json.loads(json.dumps(loader.state_dict()))


def test_another_size_is_refused_unless_it_is_asked_for_and_other_options_always_are(shards):
    state = state_after(shards, 3, batch_size=8)
    with pytest.raises(UsageError, match=r"batch_size is 8 in the state and 4 here.*strict=False"):
        loaders(shards, 1, batch_size=4)[0].load_state_dict(state)
    with pytest.raises(UsageError, match="seed is 0 in the state and 1 here"):
        loaders(shards, 1, batch_size=4, seed=1)[0].load_state_dict(state, strict=False)
    state = state_after(shards, 3, batch_size=2, pack_to=32, overlong="split")
    with pytest.raises(UsageError, match="overlong is 'split' in the state"):
        loaders(shards, 1, batch_size=2, pack_to=32, overlong="truncate")[0].load_state_dict(state, strict=False)


def test_two_ranks_of_eight_go_on_as_four_of_four_with_full_buckets(shards):
    first = loaders(shards, 2, batch_size=8, window=200)
    before = seen([take(loader, 20) for loader in first])
    second = loaders(shards, 4, batch_size=4, window=200)
    for loader in second:
        loader.load_state_dict(first[0].state_dict(), strict=False)
    after = [take(loader) for loader in second]
    assert sorted(before + seen(after)) == list(range(1000))
    assert [len(own) for own in after] == [43] * 4  # 680 examples are left, in steps of 16.
    assert second[0].step == 63 and second[0].stats()["padding"] < 0.1
    fresh = loaders(shards, 4, batch_size=4, window=200)[0]
    fresh.set_epoch(1)
    assert take(second[0]) == take(fresh)
    assert second[0].state_dict() == fresh.state_dict() and fresh.state_dict()["version"] == 1


def test_a_state_from_after_the_change_resumes_exactly_and_strictly(shards):
    def changed():
        return loaders(shards, 1, max_tokens=256, collate=Collate(pad_to=[64, 128]))[0]

    loader = changed()
    loader.load_state_dict(state_after(shards, 9, batch_size=16), strict=False)
    running = iter(loader)
    take(running, 7)
    state = json.loads(json.dumps(loader.state_dict()))
    assert (state["version"], state["step"]) == (2, 16)
    resumed = changed()
    resumed.load_state_dict(state)
    assert take(resumed) == take(running)


def test_a_stored_state_of_version_2_goes_on_with_the_same_examples():
    loader = Loader(ShardDataset(ROOT / "tests/epochs/state1/dataset", batch_size=3, window=20, rank=1, world_size=2))
    earlier = [
        [1, 2, {"batch_size": 5, "max_tokens": None, "overlong": "error", "pad_to": None}],
        [3, 1, {"batch_size": None, "max_tokens": 64, "overlong": "alone", "pad_to": 8}],
    ]
    loader.load_state_dict(loader.state_dict() | {"version": 2, "epoch": 1, "step": 4, "stages": [*earlier, [2, 1]]})
    assert seen([take(loader, 4)]) == [2000, 1990, 1985, 1419, 1415, 1408, 2290, 2287, 2285, 916, 911, 921]


def test_going_back_to_the_old_size_before_any_step_changes_nothing(shards):
    other = loaders(shards, 1, batch_size=5)[0]
    other.load_state_dict(state_after(shards, 9, batch_size=16), strict=False)
    loader = loaders(shards, 1, batch_size=16)[0]
    loader.load_state_dict(other.state_dict(), strict=False)
    assert take(loader) == take(loaders(shards, 1, batch_size=16)[0])[9:]


@pytest.mark.parametrize("stage", [[1, 3, {}], [1, 3, 7], [1, 3, dict.fromkeys(["batch_size", "max_tokens"], 0)]])
def test_a_damaged_period_is_refused(shards, stage):
    state = state_after(shards, 3, batch_size=8) | {"version": 2, "stages": [stage, [1, 0]]}
    with pytest.raises(UsageError, match="not one that state_dict"):
        loaders(shards, 1, batch_size=8)[0].load_state_dict(state)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 70, "transform": add_draw},
        {"max_tokens": 1500, "shuffle": False},
        {"batch_size": 30, "pack_to": 32, "overlong": "split", "drop_last": True},
    ],
)
def test_batch_at_and_seek_give_the_batches_of_a_pass(shards, options, world):
    loader = loaders(shards, world, workers=1, window=300, **options)[-1]
    loader.set_epoch(3)
    batches = list(map(plain, loader))
    assert [plain(loader.batch_at(step)) for step in range(len(loader))] == batches
    loader.set_epoch(0)
    assert plain(loader.batch_at(2, epoch=3)) == batches[2] and (loader.epoch, loader.step) == (0, 0)
    loader.seek(2, epoch=3)
    assert (loader.epoch, loader.step) == (3, 2)
    assert list(map(plain, loader)) == batches[2:]


def test_batch_at_within_a_loop_leaves_the_loop_as_it_is(shards):
    loader = Loader(ShardDataset(shards, batch_size=100))
    for step, batch in enumerate(loader):
        state, stats = loader.state_dict(), loader.stats()["batches"]
        assert plain(loader.batch_at(loader.step - 1)) == plain(batch)
        assert (loader.state_dict(), loader.stats()["batches"], loader.step) == (state, stats, step + 1)
    assert loader.step == 10


def test_steps_count_on_after_a_resume_with_other_batches(shards):
    loader = loaders(shards, 1, batch_size=50)[0]
    loader.load_state_dict(state_after(shards, 5, batch_size=100), strict=False)
    batches = list(map(plain, loader))
    assert plain(loader.batch_at(5)) == batches[0] and plain(loader.batch_at(14)) == batches[9]
    with pytest.raises(UsageError, match="first 5 steps of epoch 0 ran on other ranks or with other batches"):
        loader.batch_at(4)
    with pytest.raises(UsageError, match="has 15 steps"):
        loader.batch_at(15)
    loader.seek(8)
    assert list(map(plain, loader)) == batches[3:]


def test_a_step_costs_one_window(tmp_path, monkeypatch):
    from shardio.read.store import Store

    path = write(tmp_path / "data", sentences(3000), shard_size="2KB")
    decoded, column = [], Store.column
    monkeypatch.setattr(
        Store, "column", lambda store, blocks, *rest: decoded.extend(blocks) or column(store, blocks, *rest)
    )
    (loader,) = loaders(path, 1, batch_size=10, window=150)
    list(loader)
    whole_epoch = len(decoded)
    decoded.clear()
    loader.batch_at(200)
    loader.seek(200)
    list(islice(loader, 1))
    assert 0 < len(decoded) < whole_epoch / 5

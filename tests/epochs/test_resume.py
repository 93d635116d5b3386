import json
import shutil

import pytest

from shardio import Loader, ShardDataset, ShardError, ShardReader, ShardWarning
from tests.epochs.runs import loaders, seen, take
from tests.support import sentences, write


def loader_of(path, **options):
    return Loader(ShardDataset(path, **({"batch_size": 100} | options)), workers=4, prefetch=8)


def test_state_counts_batches_delivered_not_prefetched(shards):
    loader, resumed = loader_of(shards), loader_of(shards)
    running = iter(loader)
    next(running)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.epoch, resumed.step) == (loader.epoch, loader.step) == (0, 1)
    assert resumed.state_dict() == loader.state_dict()
    assert take(resumed) == take(running)


def train(loader, start, checkpoints):
    """The usual loop, with a checkpoint at every place where one could be taken."""
    delivered = []
    for epoch in range(start, 3):
        loader.set_epoch(epoch)
        checkpoints.append((len(delivered), epoch, loader.state_dict()))
        for batch in loader:
            delivered.append(batch.ids.tolist())
            checkpoints.append((len(delivered), epoch, loader.state_dict()))
        checkpoints.append((len(delivered), epoch, loader.state_dict()))
        checkpoints.append((len(delivered), epoch + 1, loader.state_dict()))
    return delivered


def test_the_usual_loop_resumes_from_anywhere_and_again_from_there(shards):
    checkpoints = []
    whole = train(loader_of(shards, batch_size=300), 0, checkpoints)
    for done, epoch, state in checkpoints:
        loader, again = loader_of(shards, batch_size=300), []
        loader.load_state_dict(state)
        assert train(loader, epoch, again) == whole[done:]
        for more, epoch, state in again[:2]:
            loader.load_state_dict(state)
            assert train(loader, epoch, []) == whole[done + more :]


def test_a_finished_epoch_leads_into_the_next_on_other_ranks_too(shards):
    (loader,) = loaders(shards, 1, batch_size=50)
    take(loader)
    resumed, fresh = loaders(shards, 3, batch_size=50), loaders(shards, 3, batch_size=50)
    for one, other in zip(resumed, fresh, strict=True):
        one.load_state_dict(loader.state_dict())
        other.set_epoch(1)
        assert take(one) == take(other) and one.epoch == 1


def test_another_epoch_drops_the_loaded_position(shards):
    loader, fresh = loader_of(shards), loader_of(shards)
    take(loader, 3)
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(4)
    fresh.set_epoch(4)
    assert loader.step == 0 and take(loader) == take(fresh)


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"batch_size": 32}, "batch_size is 100 in the state and 32 here"),
        ({"seed": 5}, "seed is 0 in the state and 5 here"),
        ({"bucket": False}, "bucket is True in the state and False here"),
        ({"window": 200}, "window is None in the state and 200 here"),
        ({"columns": ["tag"]}, r"columns is \[.*'token'.*\] in the state and \['tag'\] here"),
    ],
)
def test_a_state_from_other_options_is_refused_with_both_values(shards, options, shown):
    with pytest.raises(ShardError, match=shown):
        loader_of(shards, **options).load_state_dict(loader_of(shards).state_dict())


def test_a_state_follows_the_data_and_the_ids_not_the_path(shards, tmp_path):
    state = loader_of(shards).state_dict()
    vocab = ShardReader(shards).vocab
    loader_of(shutil.copytree(shards, tmp_path / "moved"), vocab=vocab).load_state_dict(state)
    with pytest.raises(ShardError, match=r"dataset is '\w+' in the state and '\w+' here"):
        loader_of(write(tmp_path / "other", sentences(1000, seed=1))).load_state_dict(state)
    with pytest.raises(ShardError, match="vocab is"):
        loader_of(shards, vocab={"token": vocab["token"].trim(max_size=9)}).load_state_dict(state)


@pytest.mark.parametrize(
    "change", [{"epoch": -1}, {"stages": []}, {"stages": [[0, 0]]}, {"step": 4}, {"version": 9}, {"of": 1}]
)
def test_a_mangled_state_is_refused(shards, change):
    loader = loader_of(shards)
    with pytest.raises(ShardError, match="state"):
        loader.load_state_dict(loader.state_dict() | change)


def test_a_saved_position_keeps_its_meaning(tmp_path):
    """Checkpoints of earlier releases rely on this order. To change the planner, give states a new version."""
    path = write(tmp_path / "data", ({"token_idx": [1] * (1 + n * n % 90)} for n in range(4096)))
    ends = []
    for options in ({"batch_size": 3}, {"max_tokens": 128}):
        first, second = loaders(path, 2, window=200, **options)[0], loaders(path, 3, window=200, **options)[1]
        ends += take(first, 100)[-1:]
        second.load_state_dict(first.state_dict())
        ends += take(second)[-1:]
    assert seen([ends]) == [2341, 2249, 2159, 1661, 1651, 1841, 87, 93, 92, 182, 52, 232, 1003]


def test_a_pass_after_an_abandoned_one_warns_on_several_ranks(shards):
    loader = loaders(shards, 2, batch_size=50)[0]
    take(loader, len(loader))
    next(iter(loader))
    with pytest.warns(ShardWarning, match="set_epoch"):
        next(iter(loader))
    loader.set_epoch(3)
    assert len(take(loader, 1) + take(loader, 1)) == 2


def test_a_loaded_position_outlasts_a_peek(shards):
    loader = loader_of(shards)
    loader.set_epoch(2)
    whole = take(loader)
    take(loader, 4)
    state = loader.state_dict()

    loader.load_state_dict(state)
    next(iter(loader.dataset))
    assert loader.state_dict() == state and take(loader) == whole[4:]

    loader.load_state_dict(state)
    next(iter(loader))
    loader.set_epoch(2)
    assert loader.state_dict() == state and take(loader) == whole[4:]
    assert take(loader) == whole

    loader.load_state_dict(state)
    next(iter(loader))
    with pytest.warns(ShardWarning, match=r"set_epoch\(2\)"):
        assert len(take(loader)) == 10


@pytest.mark.parametrize("lanes", [None, 2])
def test_stored_order_holds_after_a_resume_on_other_ranks(tmp_path, lanes):
    path, options = write(tmp_path / "data", sentences(13)), {"batch_size": 3, "shuffle": False, "lanes": lanes}
    before, (after,) = loaders(path, 2, **options)[0], loaders(path, 1, **options)
    take(before, 2)
    after.load_state_dict(before.state_dict())
    assert seen([take(after)]) == [11, 12]


def test_a_state_names_its_dataset_by_the_stored_checksum(shards):
    checksum = json.loads((shards / "manifest.json").read_text())["checksum"]
    assert loader_of(shards).state_dict()["of"]["dataset"] == checksum[:16]

"""Epochs and saved positions, iterated directly and in a DataLoader."""

import pickle
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from shardio import ShardWarning, TokenStream, UsageError, Vocab, head
from tests.stream.model import TOKENS, expected, plain, saved

EPOCH = expected(TOKENS, 6, 3)  # 17 steps in 6 windows
WORKERS = {"none": {}, "fresh": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def opened(path, state=None, **options):
    stream = TokenStream(path, **{"batch_size": 6, "bptt": 3, **options})
    if state:
        stream.load_state_dict(state)
    return stream


def state_after(path, steps, **options):
    """In epoch 2."""
    stream = opened(path, **options)
    stream.set_epoch(2)
    list(islice(stream, steps))
    return saved(stream)


def test_each_pass_is_the_next_epoch_until_one_is_set(text):
    stream = opened(text)
    assert (stream.epoch, stream.step) == (0, 0)
    for epoch in (0, 1):
        assert [(stream.epoch, stream.step) for _ in stream] == [(epoch, step) for step in range(1, 7)]
    batches = iter(stream)
    stream.set_epoch(7)
    assert (stream.epoch, stream.step) == (7, 0)
    assert plain(batches) == plain(stream) == EPOCH and (stream.epoch, stream.step) == (7, 6)


@pytest.mark.parametrize("step", range(7))
def test_resume_after_every_step(text, step):
    state = state_after(text, step)
    stream = opened(text, state)
    assert saved(stream) == state and (stream.epoch, stream.step) == (2, step)
    if step < 6:
        assert plain(stream) == EPOCH[step:] and (stream.epoch, stream.step) == (2, 6)
    assert plain(stream) == EPOCH and stream.epoch == 3

    stream.load_state_dict(state)
    stream.set_epoch(2)
    assert saved(stream) == state
    assert plain(stream) == EPOCH[step:] and (stream.epoch, stream.step) == (2, 6)
    assert plain(stream) == EPOCH

    stream.load_state_dict(state)
    stream.set_epoch(3)
    assert (stream.epoch, stream.step) == (3, 0) and plain(stream) == EPOCH


@pytest.mark.parametrize("world", [1, 2, 3, 6])
def test_resume_on_other_ranks_with_as_many_lanes(text, world):
    state, other = (state_after(text, 2, batch_size=3, rank=rank, world_size=2) for rank in range(2))
    assert state == other
    for rank in range(world):
        stream = opened(text, state, batch_size=6 // world, rank=rank, world_size=world)
        assert plain(stream) == expected(TOKENS, 6 // world, 3, rank, world)[2:]
        assert saved(stream) == state_after(text, 6)


def test_foreign_states_are_refused(text, shards):
    state = state_after(shards, 2)
    for options, message in [
        ({"rank": 0, "world_size": 2}, r"batch_size \* world_size is 6 in the state and 12 here"),
        ({"bptt": 4}, "bptt is 3 in the state and 4 here"),
        ({"column": "tag"}, "column is 'token' in the state and 'tag' here"),
        ({"vocab": {"token": Vocab(["w1"])}}, "vocab is None in the state and '"),
        ({"path": head(shards, 9)}, "subset is '' in the state and '9' here"),
        ({"path": text}, "dataset is '"),
        ({"state": {"step": 2}}, "not a state"),
        ({"state": {**state, "step": 10**6, "stages": [[1, 10**6]]}}, "at step 1,000,000"),
    ]:
        with pytest.raises(UsageError, match=message):
            opened(**{"path": shards, "state": state, **options})
    assert opened(shards, state, vocab=opened(shards).vocab).step == 2


def test_a_loaded_position_outlasts_a_peek_or_warns(text):
    stream = opened(text, state_after(text, 2))
    next(iter(stream))
    stream.set_epoch(2)
    assert plain(stream) == EPOCH[2:]
    stream.load_state_dict(state_after(text, 2))
    next(iter(stream))
    with pytest.warns(ShardWarning, match=r"call set_epoch\(2\)"):
        assert plain(stream) == EPOCH


def test_a_state_ends_the_running_pass(text):
    stream = opened(text)
    batches = iter(stream)
    next(batches)
    stream.load_state_dict(state_after(text, 4))
    with pytest.raises(UsageError, match="given a state during this pass"):
        next(batches)
    assert plain(pickle.loads(pickle.dumps(stream))) == plain(stream) == EPOCH[4:]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_dataloader_keeps_order_epochs_and_loaded_states(text, workers):
    stream = opened(text)
    loader = DataLoader(stream, batch_size=None, **WORKERS[workers])
    assert plain(loader) == EPOCH and len(loader) == 6 and stream.epoch == 0
    stream.load_state_dict(state_after(text, 4))
    assert plain(loader) == EPOCH[4:] and stream.epoch == 2
    assert plain(loader) == EPOCH and stream.epoch == 3
    stream.load_state_dict(state_after(text, 6))
    stream.set_epoch(2)
    assert plain(loader) == [] and plain(loader) == EPOCH and stream.epoch == 2


def test_a_state_is_right_or_refused_under_a_dataloader(text):
    stream = opened(text)
    stream.set_epoch(2)
    next(iter(DataLoader(stream, batch_size=None)))
    assert saved(stream) == state_after(text, 1)
    next(iter(DataLoader(stream, batch_size=None, num_workers=1)))
    with pytest.raises(UsageError, match="workers read ahead"):
        stream.state_dict()
    stream.set_epoch(2)
    assert saved(stream) == state_after(text, 0)


@pytest.mark.integration
def test_spawned_workers(text):
    stream = opened(text, state_after(text, 2))
    loader = DataLoader(stream, batch_size=None, multiprocessing_context="spawn", **WORKERS["persistent"])
    assert plain(loader) == EPOCH[2:] and plain(loader) == EPOCH and stream.epoch == 3


@pytest.mark.integration
@pytest.mark.parametrize("workers", WORKERS)
def test_torchdata_saves_the_position_of_its_workers(text, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader = stateful(opened(text), batch_size=None, **WORKERS[workers])
    states = [loader.state_dict() for _ in loader]
    for step, state in enumerate([*states[:-1], loader.state_dict()], 1):
        resumed = stateful(opened(text), batch_size=None, **WORKERS[workers])
        resumed.load_state_dict(state)
        assert plain(resumed) == (EPOCH[step:] or EPOCH) and plain(resumed) == EPOCH


@pytest.mark.integration
def test_a_loader_that_accelerate_prepared_is_refused(text):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    loader = prepare(DataLoader(opened(text), batch_size=None), num_processes=1, process_index=0)
    with pytest.raises(UsageError, match="Iterate over the TokenStream itself"):
        next(iter(loader))

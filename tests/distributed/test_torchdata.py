"""torchdata's StatefulDataLoader on two ranks, resumed from every point of an epoch."""

import pickle
import shutil
from itertools import product

import pytest
import torch.distributed as dist

from shardio import ShardDataset
from tests.distributed import launch
from tests.distributed.watch import (
    STEPS,
    assert_epochs,
    assert_resumed,
    each,
    flat,
    outcome,
    watch,
    watching,
    write_named,
)
from tools.recipes.common import SAVE_EVERY

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

EXAMPLES, LENGTH = 19, 3  # steps of 4 examples on 2 ranks; the last is short, and odd
WORKERS = {"none": {}, "fresh": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}
CASES = [*product(["examples", "batches"], WORKERS), ("budget", "fresh")]
NAMES = [" ".join(case) for case in CASES]


def make(path, form, seed=0, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    ds = ShardDataset(path, seed=seed, **{"max_tokens": 70} if form == "budget" else {"batch_size": 4})
    if form == "examples":
        return ds, StatefulDataLoader(ds, batch_size=4, **options)
    return ds, StatefulDataLoader(ds.batches(), batch_size=None, **options)


def ids(loader):
    return [batch.ids[~batch.filler].tolist() for batch in loader]


def rank_zeros(state):
    """Only rank 0 writes checkpoints, so every rank must be able to load its state."""
    dist.broadcast_object_list(states := [pickle.dumps(state)])
    return pickle.loads(states[0])


def resumes(path, form, **options):
    """Three epochs, and the passes that follow from each state of the second."""
    _, loader = make(path, form, **options)
    states = {"start": rank_zeros(loader.state_dict())}
    epochs = [ids(loader), []]
    for batch in loader:
        epochs[1] += ids([batch])
        states[len(epochs[1])] = rank_zeros(loader.state_dict())
    states["after"] = rank_zeros(loader.state_dict())
    epochs += [ids(loader), ids(loader)]

    result = {"epochs": epochs, "counted": {}, "set": {}}
    for point, state in states.items():
        ds, loader = make(path, form, **options)
        loader.load_state_dict(state)
        result["counted"][point] = [ids(loader), ids(loader)]

        ds, loader = make(path, form, **options)
        loader.load_state_dict(state)
        first = {"start": 0, "after": 2}.get(point, 1)
        result["set"][point] = [ds.set_epoch(epoch) or ids(loader) for epoch in (first, first + 1)]

    _, loader = make(path, form, **options)
    loader.load_state_dict(states[1])
    next(iter(loader))
    state, (_, loader) = rank_zeros(loader.state_dict()), make(path, form, **options)
    loader.load_state_dict(state)
    result["twice"] = [ids(loader), ids(loader)]
    return result


def refusal(path, state, workers, **options):
    _, loader = make(path, "batches", num_workers=workers, **options)
    loader.load_state_dict(state)
    return outcome(ids, loader)


def job(folder, path, train_path, dev_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tools.recipes import with_torchdata

    dist.init_process_group("gloo")
    result = {f"{form} {workers}": resumes(path, form, **WORKERS[workers]) for form, workers in CASES}
    for workers in (0, 2):
        state = make(path, "batches", num_workers=workers)[1].state_dict()
        result[f"other seed {workers}"] = refusal(path, state, workers, seed=1)
        one_rank = ShardDataset(path, batch_size=4, distributed=False).batches()
        state = StatefulDataLoader(one_rank, batch_size=None, num_workers=workers).state_dict()
        result[f"other ranks {workers}"] = refusal(path, state, workers)

    def keep_checkpoint(done):
        if dist.get_rank() == 0 and done and done % SAVE_EVERY == 0:
            shutil.copytree(folder / "whole", folder / str(done))

    with watching(train_path, keep_checkpoint) as result["recipe"]:
        result["recipe"]["accuracy"] = with_torchdata.main(train_path, dev_path, folder / "whole")
    for done in (2 * SAVE_EVERY, 2 * STEPS):
        result[f"recipe {done}"] = watch(with_torchdata, train_path, dev_path, folder / str(done))
    return result


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("torchdata")
    return launch.torchrun(job, folder, write_named(folder / "data", EXAMPLES), *data)


@pytest.mark.parametrize("case", NAMES)
def test_each_example_comes_once_an_epoch(ranks, case):
    assert_epochs([flat(epochs) for epochs in each(ranks, case, "epochs")], EXAMPLES, epochs=4)


@pytest.mark.parametrize("epochs_are", ["counted", "set"])
@pytest.mark.parametrize("case", NAMES)
def test_every_state_resumes_with_the_exact_tail_and_the_next_epoch(ranks, case, epochs_are):
    for result in each(ranks, case):
        epochs = result["epochs"]
        assert len(epochs[1]) >= LENGTH
        expected = {str(done): [epochs[1][done:], epochs[2]] for done in range(1, len(epochs[1]) + 1)}
        assert result[epochs_are] == {"start": epochs[:2], **expected, "after": epochs[2:]}


@pytest.mark.parametrize("case", NAMES)
def test_a_resumed_loader_can_be_saved_and_resumed(ranks, case):
    for result in each(ranks, case):
        assert result["twice"] == [result["epochs"][1][2:], result["epochs"][2]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_other_options_or_ranks_is_refused(ranks, workers):
    for result in ranks:
        assert "seed is 0 in the state and 1 here" in result[f"other seed {workers}"]["error"]
        assert "world_size is 1 in the state and 2 here" in result[f"other ranks {workers}"]["error"]


def test_the_recipe_sees_each_example_once_an_epoch(ranks):
    assert_epochs(each(ranks, "recipe", "steps"))


@pytest.mark.parametrize("done", [2 * SAVE_EVERY, 2 * STEPS], ids=["mid-epoch", "last step"])
def test_the_recipe_resumes(ranks, done):
    assert_resumed(each(ranks, "recipe"), each(ranks, f"recipe {done}"), done)

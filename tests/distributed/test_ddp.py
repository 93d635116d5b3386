"""The DDP recipe under torchrun: unbroken, killed, and resumed on two and on three processes."""

import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

from shardio import ShardDataset
from tests.distributed import launch
from tests.distributed.watch import (
    STEPS,
    TRAIN,
    accuracy_alone,
    assert_epochs,
    assert_resumed,
    each,
    flat,
    watch,
    watching,
)
from tests.support import files
from tools.recipes import with_ddp
from tools.recipes.common import SAVE_EVERY, make_tagger

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

SAVED = STEPS + SAVE_EVERY  # in the second epoch
KILLED = SAVED + 1


def train(folder, train_path, dev_path):
    dist.init_process_group("gloo")
    return watch(with_ddp, train_path, dev_path, folder)


def train_until_killed(folder, train_path, dev_path):
    def wait(done):
        if done == KILLED:
            (folder / f"waiting-{dist.get_rank()}").touch()
            time.sleep(launch.PATIENCE)

    dist.init_process_group("gloo")
    with watching(train_path, wait):
        with_ddp.main(train_path, dev_path, folder)


def model_in(folder):
    return {
        name.removeprefix("module."): value for name, value in torch.load(folder / "checkpoint.pt")["model"].items()
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, launch.torchrun(train, folder, *data)


@pytest.fixture(scope="module")
def killed(tmp_path_factory, data):
    folder, before = tmp_path_factory.mktemp("killed"), files(data[0])
    with launch.start(train_until_killed, folder, 2, *data) as processes:
        while len(list(folder.glob("waiting-*"))) < 2:
            assert all(process.poll() is None for process in processes), launch.output(folder)
            time.sleep(0.05)
        for process in processes:
            process.kill()
        assert [process.wait() for process in processes] == [-signal.SIGKILL] * 2
    assert files(data[0]) == before
    return folder


def test_each_example_comes_once_an_epoch(unbroken):
    assert_epochs(each(unbroken[1], "steps"))
    assert len(set(each(unbroken[1], "weights"))) == 1


def test_the_ranks_score_what_one_process_would(unbroken, data):
    model = make_tagger(ShardDataset(data[0]))
    untrained = accuracy_alone(model, *data)
    model.load_state_dict(model_in(unbroken[0]))
    assert each(unbroken[1], "accuracy") == [accuracy_alone(model, *data)] * 2
    assert accuracy_alone(model, *data) > untrained


def test_a_killed_run_resumes_to_the_same_weights(unbroken, killed, data, tmp_path):
    shutil.copy(killed / "checkpoint.pt", tmp_path)
    assert_resumed(unbroken[1], launch.torchrun(train, tmp_path, *data), SAVED)
    torch.testing.assert_close(model_in(tmp_path), model_in(unbroken[0]), rtol=0, atol=0)


def test_a_killed_run_resumes_on_three_processes(unbroken, killed, data, tmp_path):
    shutil.copy(killed / "checkpoint.pt", tmp_path)
    ranks = each(launch.children(train, tmp_path, 3, *data), "steps")
    before = flat(flat(steps[STEPS:SAVED]) for steps in each(unbroken[1], "steps"))
    last_epoch = -(-TRAIN // 24)
    assert len({len(steps) for steps in ranks}) == 1
    assert sorted(before + flat(flat(steps[:-last_epoch]) for steps in ranks)) == list(range(TRAIN))
    assert_epochs([steps[-last_epoch:] for steps in ranks], epochs=1)


def test_the_script_runs_as_its_docstring_says(unbroken, data, tmp_path):
    output = launch.torchrun_module(tmp_path, with_ddp.__name__, *data, tmp_path)
    assert output.count(f"accuracy {unbroken[1][0]['accuracy']:.4f}") == 2

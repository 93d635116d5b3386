"""Lightning with its own launcher, where the datasets are built before any rank is known."""

import os
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset
from tests.distributed import launch
from tests.distributed.watch import (
    STEPS,
    TRAIN,
    accuracy_alone,
    assert_epochs,
    assert_resumed,
    each,
    flat,
    outcome,
    watch,
    watching,
)
from tools.recipes.common import BATCH_SIZE, EPOCHS, make_tagger, open_data

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

# The steps that each checkpoint has behind it. Step 12 is the last of its epoch.
CHECKPOINTS = {"step=4": 4, "step=8": 8, "step=12": 2 * STEPS, "epoch=0": STEPS, "epoch=1": 2 * STEPS}
FROM_ONE_RANK = [1, 4, 8, 11]  # One rank takes 11 steps.


def job(folder, train_path, dev_path):
    from lightning import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tools.recipes import with_lightning

    if "LOCAL_RANK" not in os.environ:  # before the second rank starts
        train, _ = open_data(train_path, dev_path)
        saver = ModelCheckpoint(folder / "one", "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = Trainer(accelerator="cpu", devices=1, max_epochs=1, logger=False, callbacks=[saver])
        trainer.fit(with_lightning.Tagger(train), Loader(train))

    result = {"whole": watch(with_lightning, train_path, dev_path, folder / "whole")}
    for name in CHECKPOINTS:
        result[name] = watch(with_lightning, train_path, dev_path, folder / name, folder / "whole" / f"{name}.ckpt")

    for done in FROM_ONE_RANK:
        saved = folder / "one" / f"step={done}.ckpt"
        result[f"from one {done}"] = outcome(watch, with_lightning, train_path, dev_path, folder / str(done), saved)

    train, dev = open_data(train_path, dev_path)
    saver = ModelCheckpoint(folder / "twice", "{step}", every_n_train_steps=1, save_top_k=-1)
    two_ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
    trainer = Trainer(max_steps=5, callbacks=[saver], **two_ranks)
    trainer.fit(with_lightning.Tagger(train), Loader(train), ckpt_path=folder / "one" / "step=4.ckpt")
    saved = folder / "twice" / "step=5.ckpt"
    result["from one, twice"] = watch(with_lightning, train_path, dev_path, folder / "again", saved)

    # Each rank also plays a job of its own, which reads all the data.
    train = ShardDataset(train_path, columns=train.columns, batch_size=BATCH_SIZE, distributed=False)
    with watching(train_path) as result["on one"]:
        trainer = Trainer(max_epochs=1, enable_checkpointing=False, **two_ranks)
        trainer.fit(
            with_lightning.Tagger(train), Loader(train), Loader(dev), ckpt_path=folder / "whole" / "step=4.ckpt"
        )
    result["on one"]["validated"] = "accuracy" in trainer.callback_metrics
    with watching(train_path) as result["on one, after an epoch"]:
        trainer = Trainer(max_epochs=EPOCHS, enable_checkpointing=False, **two_ranks)
        trainer.fit(with_lightning.Tagger(train), Loader(train), ckpt_path=folder / "whole" / "step=12.ckpt")

    train, dev = open_data(train_path, dev_path)
    loaders = (DataLoader(ds, batch_size=BATCH_SIZE, num_workers=2) for ds in (train, dev))
    quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 1}
    with watching(train_path) as result["DataLoader"]:
        trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet)
        trainer.fit(with_lightning.Tagger(train), *loaders)
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def ranks(folder, data):
    return launch.alone(job, folder, *data, ranks=2)


def test_each_example_comes_once_an_epoch(ranks):
    assert_epochs(each(ranks, "whole", "steps"))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_resumes_with_the_exact_tail(ranks, name):
    assert_resumed(each(ranks, "whole"), each(ranks, name), CHECKPOINTS[name])


def batches_before(train_path, steps):
    """Returns the ids of the batches that one rank had delivered at a checkpoint."""
    return [batch.ids.tolist() for batch in islice(Loader(ShardDataset(train_path, batch_size=BATCH_SIZE)), steps)]


@pytest.mark.parametrize("done", FROM_ONE_RANK[:-1])
def test_an_epoch_that_is_resumed_on_more_ranks_is_finished(ranks, data, done):
    resumed = each(ranks, f"from one {done}")
    assert each(resumed, "warnings") == [[], []]
    later = (EPOCHS - 1) * STEPS
    steps = each(resumed, "value", "steps")
    rest = flat(flat(own[:-later]) for own in steps)
    assert sorted(flat(batches_before(data[0], done)) + rest) == list(range(TRAIN))
    assert [own[-later:] for own in steps] == [own[STEPS:] for own in each(ranks, "whole", "steps")]


def test_a_run_that_was_resumed_on_more_ranks_can_be_resumed_again(ranks):
    first = each(ranks, "from one 4", "value", "steps")
    assert each(ranks, "from one, twice", "steps") == [steps[1:] for steps in first]


def test_an_epoch_that_is_resumed_on_fewer_ranks_is_finished_and_validated(ranks):
    done = CHECKPOINTS["step=4"]
    before = flat(flat(steps[:done]) for steps in each(ranks, "whole", "steps"))
    for resumed in each(ranks, "on one"):
        assert sorted(before + flat(resumed["steps"])) == list(range(TRAIN)) and resumed["validated"]


def test_a_finished_epoch_resumes_on_fewer_ranks_with_a_whole_one(ranks):
    for steps in each(ranks, "on one, after an epoch", "steps"):
        assert sorted(flat(steps)) == list(range(TRAIN))


def test_a_finished_epoch_resumes_on_more_ranks(ranks):
    resumed = each(ranks, f"from one {FROM_ONE_RANK[-1]}")
    assert each(resumed, "warnings") == [[], []]
    assert each(resumed, "value", "steps") == [steps[STEPS:] for steps in each(ranks, "whole", "steps")]


def test_the_ranks_score_what_one_process_would(ranks, folder, data):
    model = make_tagger(ShardDataset(data[0]))
    saved = torch.load(folder / "whole" / f"epoch={EPOCHS - 1}.ckpt")["state_dict"]
    model.load_state_dict({name.removeprefix("model."): value for name, value in saved.items()})
    assert each(ranks, "whole", "accuracy") == pytest.approx([accuracy_alone(model, *data)] * 2)


def test_a_plain_dataloader_gets_new_epochs_too(ranks):
    assert_epochs(each(ranks, "DataLoader", "steps"), repeats=1)

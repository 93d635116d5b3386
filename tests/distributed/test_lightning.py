"""Lightning with its own launcher, where the datasets are built before any rank is known."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset
from tests.distributed import launch
from tests.distributed.watch import STEPS, accuracy_alone, assert_epochs, assert_resumed, each, outcome, watch, watching
from tools.recipes.common import BATCH_SIZE, EPOCHS, make_tagger, open_data

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

# The steps that each checkpoint has behind it. Step 12 is the last of its epoch.
CHECKPOINTS = {"step=4": 4, "step=8": 8, "step=12": 2 * STEPS, "epoch=0": STEPS, "epoch=1": 2 * STEPS}
FROM_ONE_RANK = [4, 11]  # of 11 steps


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


def test_an_epoch_that_lightning_cuts_short_on_more_ranks_is_warned_of(ranks):
    for (warning,) in each(ranks, f"from one {FROM_ONE_RANK[0]}", "warnings"):
        assert "epoch 0 was resumed on another number of ranks, and its last 2 step(s)" in warning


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

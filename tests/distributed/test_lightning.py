"""Lightning with its own launcher, where the datasets are built before any rank is known."""

import pytest
import torch
from torch.utils.data import DataLoader

from shardio import ShardDataset
from tests.distributed import launch
from tests.distributed.watch import STEPS, accuracy_alone, assert_epochs, assert_resumed, each, watch, watching
from tools.recipes.common import BATCH_SIZE, EPOCHS, make_tagger, open_data

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

# The steps that each checkpoint has behind it. Step 12 is the last of its epoch.
CHECKPOINTS = {"step=4": 4, "step=8": 8, "step=12": 2 * STEPS, "epoch=0": STEPS, "epoch=1": 2 * STEPS}


def job(folder, train_path, dev_path):
    from lightning import Trainer

    from tools.recipes import with_lightning

    result = {"whole": watch(with_lightning, train_path, dev_path, folder / "whole")}
    for name in CHECKPOINTS:
        result[name] = watch(with_lightning, train_path, dev_path, folder / name, folder / "whole" / f"{name}.ckpt")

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


def test_the_ranks_score_what_one_process_would(ranks, folder, data):
    model = make_tagger(ShardDataset(data[0]))
    saved = torch.load(folder / "whole" / f"epoch={EPOCHS - 1}.ckpt")["state_dict"]
    model.load_state_dict({name.removeprefix("model."): value for name, value in saved.items()})
    assert each(ranks, "whole", "accuracy") == pytest.approx([accuracy_alone(model, *data)] * 2)


def test_a_plain_dataloader_gets_new_epochs_too(ranks):
    assert_epochs(each(ranks, "DataLoader", "steps"), repeats=1)

"""Accelerate: the recipe works, and a prepared DataLoader either works or is refused on every rank."""

import shutil

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

from shardio import Collate, Loader, ShardDataset
from tests.distributed import launch
from tests.distributed.watch import STEPS, assert_epochs, assert_resumed, each, flat, outcome, watch, write_named
from tools.recipes.common import SAVE_EVERY

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

EXAMPLES, SAVED = 100, STEPS + SAVE_EVERY
WHOLE = {"distributed": False}


def only_ids(examples):
    return {"ids": torch.tensor([example.id for example in examples])}


def examples(path, size=5, collate=None, loader=None, **options):
    return DataLoader(ShardDataset(path, batch_size=size, **options), size, collate_fn=collate, **loader or {})


def batches(path, **options):
    return DataLoader(ShardDataset(path, batch_size=5, **options).batches(), batch_size=None)


def chained(path, **options):
    """A wrapper that does not pass set_epoch on."""
    return DataLoader(ChainDataset([ShardDataset(path)]), 5, collate_fn=only_ids, **options)


SPLIT_TWICE = {
    "default collate": examples,
    "own collate": lambda path: examples(path, collate=only_ids),
    "workers": lambda path: examples(path, collate=only_ids, loader={"num_workers": 2}),
    "given ranks": lambda path: examples(path, collate=only_ids, rank=torch.distributed.get_rank(), world_size=2),
    "evaluation": lambda path: examples(path, collate=only_ids, shuffle=False, distributed=True),
    "batches": batches,
    "chained, spawn": lambda path: chained(path, num_workers=1, multiprocessing_context="spawn"),
}
CHAINED = {"chained": chained, "chained, fork": lambda path: chained(path, num_workers=2)}
READ_WHOLE = {
    "default collate": lambda path: examples(path, **WHOLE),
    "Collate": lambda path: examples(path, collate=Collate(), **WHOLE),
    "own collate": lambda path: examples(path, collate=only_ids, **WHOLE),
    "batches": lambda path: batches(path, **WHOLE),
    "uneven": lambda path: examples(path, 8, only_ids, **WHOLE),
    "workers": lambda path: examples(path, 5, only_ids, {"num_workers": 2}, **WHOLE),
    "Loader": lambda path: Loader(ShardDataset(path, batch_size=5)),
}


def two_epochs(loader, epoch=None, **configuration):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
    prepared = accelerator.prepare(loader)
    if epoch is not None:
        loader.dataset.set_epoch(epoch)
    return [(batch["ids"] if isinstance(batch, dict) else batch.ids).tolist() for _ in range(2) for batch in prepared]


def read_whole(path):
    result = {}
    for dispatch in (None, False):
        for name, make in READ_WHOLE.items():
            result[f"{name} {dispatch}"] = outcome(two_epochs, make(path), dispatch_batches=dispatch)
    result["overwritten"] = outcome(two_epochs, READ_WHOLE["own collate"](path), epoch=5)
    return result


def job(folder, path, train_path, dev_path):
    from tools.recipes import with_accelerate

    result = {"whole": watch(with_accelerate, train_path, dev_path, folder / "whole"), "read whole": read_whole(path)}
    out = folder / f"resumed-{torch.distributed.get_rank()}"
    shutil.copytree(folder / "whole" / f"step-001-{SAVE_EVERY:09}", out / "step-001")
    result["resumed"] = watch(with_accelerate, train_path, dev_path, out)

    # The ranks go on together after each error, which they could not if one were left waiting for a batch.
    for dispatch in (None, False):
        for name, make in (SPLIT_TWICE if dispatch is None else SPLIT_TWICE | CHAINED).items():
            result[f"{name} {dispatch}"] = outcome(two_epochs, make(path), dispatch_batches=dispatch)
        options = {"dispatch_batches": dispatch, "use_stateful_dataloader": True}
        result[f"stateful {dispatch}"] = outcome(two_epochs, examples(path, collate=only_ids), **options)
        options = {"dispatch_batches": dispatch, "split_batches": True}
        result[f"split batches {dispatch}"] = outcome(two_epochs, examples(path, 4, only_ids), **options)
    return result


def job_alone(folder, path):
    return {**read_whole(path), "stateful": stateful(path)}


def stateful(path):
    """An unbroken run of three epochs, and one that is resumed after three steps of the second."""
    from accelerate import Accelerator, DataLoaderConfiguration

    configuration = DataLoaderConfiguration(dispatch_batches=False, use_stateful_dataloader=True)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    loader, again = accelerator.prepare(examples(path), examples(path))
    whole, resumed = [], []
    for _ in range(3):
        for batch in loader:
            whole.append(batch.ids.tolist())
            if len(whole) == len(loader) + 3:
                again.load_state_dict(loader.state_dict())
    for epoch in (1, 2):
        again.set_epoch(epoch)
        resumed += [batch.ids.tolist() for batch in again]
    return {"whole": whole, "resumed": resumed}


def job_wrapped(folder, path):
    return two_epochs(chained(path))


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    return write_named(tmp_path_factory.mktemp("hundred") / "data", EXAMPLES)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, hundred, data):
    return launch.torchrun(job, tmp_path_factory.mktemp("accelerate"), hundred, *data)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, hundred):
    return launch.alone(job_alone, tmp_path_factory.mktemp("alone"), hundred)


@pytest.fixture(params=["one process", "two processes"])
def whole(request):
    if request.param == "one process":
        return request.getfixturevalue("alone")
    return each(request.getfixturevalue("ranks"), "read whole")


def test_the_recipe_sees_each_example_once_an_epoch(ranks):
    assert_epochs(each(ranks, "whole", "steps"))


def test_the_recipe_resumes(ranks):
    assert_resumed(each(ranks, "whole"), each(ranks, "resumed"), SAVED)


@pytest.mark.parametrize(
    "case",
    [f"{name} {dispatch}" for name in [*SPLIT_TWICE, "stateful", "split batches"] for dispatch in (None, False)]
    + [f"{name} False" for name in CHAINED],
)
def test_a_second_split_is_refused_on_every_rank(ranks, case):
    for error in each(ranks, case, "error"):
        assert "split that share again" in error
        assert "Loader(ds" in error and "distributed=False" in error


@pytest.mark.parametrize(
    "case", ["default collate False", "Collate False", "own collate False", "own collate None", "Loader None"]
)
def test_what_the_errors_advise_works(whole, case):
    assert_epochs(each(whole, case, "value"), EXAMPLES, epochs=2)
    assert not flat(each(whole, case, "warnings"))


@pytest.mark.parametrize("name", ["default collate", "Collate", "batches"])
def test_the_dispatcher_is_refused_a_batch(whole, name):
    assert all("dispatch_batches=False" in error for error in each(whole, f"{name} None", "error"))


def test_ready_batches_can_be_prepared_in_one_process_only(alone, ranks):
    assert_epochs(each(alone, "batches False", "value"), EXAMPLES, epochs=2)
    assert all("ds.batches()" in error for error in each(ranks, "read whole", "batches False", "error"))


@pytest.mark.parametrize("case", ["uneven False", "workers False"])
def test_accelerates_own_repeats_are_warned_of(alone, ranks, case):
    assert not alone[0][case]["warnings"]
    for warnings in each(ranks, "read whole", case, "warnings"):
        assert warnings and all("repeating" in warning for warning in warnings)
    assert set(flat(flat(each(ranks, "read whole", case, "value")))) == set(range(EXAMPLES))


def test_a_dispatched_wrapper_that_hides_set_epoch_still_ends_the_job(hundred, tmp_path):
    with launch.start(job_wrapped, tmp_path, 2, hundred) as processes:
        assert all(process.wait(launch.PATIENCE) for process in processes)
    assert "split that share again" in (tmp_path / "output.txt").read_text()


def test_a_prepared_stateful_loader_resumes_in_one_process(alone):
    whole, resumed = alone[0]["stateful"].values()
    assert_epochs([whole], EXAMPLES)
    assert resumed == whole[EXAMPLES // 5 + 3 :]


def test_an_epoch_that_accelerate_overwrites_is_warned_of(whole):
    for (warning,) in each(whole, "overwritten", "warnings"):
        assert "set to epoch 5" in warning
